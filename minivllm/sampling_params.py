"""vLLM's import path for the sampling options. The names are public."""

from minivllm.engine.absent import BeamSearchParams, GuidedDecodingParams, StructuredOutputsParams
from minivllm.protocol.sampling_params import RequestOutputKind, SamplingParams

__all__ = [
    "BeamSearchParams",
    "GuidedDecodingParams",
    "RequestOutputKind",
    "SamplingParams",
    "StructuredOutputsParams",
]
