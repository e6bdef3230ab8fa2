"""vLLM's import path for the sampling options. The names are public."""

from minivllm.protocol.beam_search import BeamSearchParams as BeamSearchParams
from minivllm.protocol.sampling_params import RequestOutputKind as RequestOutputKind
from minivllm.protocol.sampling_params import SamplingParams as SamplingParams
from minivllm.protocol.structured_outputs import GuidedDecodingParams as GuidedDecodingParams
from minivllm.protocol.structured_outputs import StructuredOutputsParams as StructuredOutputsParams
