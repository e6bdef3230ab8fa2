"""vLLM's import path for the results of a beam search. The names are public."""

from minivllm.protocol.beam_search import BeamSearchOutput as BeamSearchOutput
from minivllm.protocol.beam_search import BeamSearchSequence as BeamSearchSequence
