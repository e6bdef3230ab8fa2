"""vLLM's import path for the logprob types. The names are public."""

from minivllm.engine.logprobs import FlatLogprobs
from minivllm.protocol.outputs import Logprob, PromptLogprobs, SampleLogprobs

__all__ = ["FlatLogprobs", "Logprob", "PromptLogprobs", "SampleLogprobs"]
