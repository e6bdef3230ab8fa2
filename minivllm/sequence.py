"""vLLM's import path for the logprob types, up to 0.11. The names are public."""

from minivllm.protocol.outputs import Logprob, PromptLogprobs, SampleLogprobs

__all__ = ["Logprob", "PromptLogprobs", "SampleLogprobs"]
