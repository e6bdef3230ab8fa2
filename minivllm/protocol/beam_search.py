"""What LLM.beam_search takes and returns, under vLLM's names. The names are public."""

from __future__ import annotations

from dataclasses import dataclass

from minivllm.protocol.outputs import SampleLogprobs
from minivllm.protocol.structured_outputs import StructuredOutputsParams


@dataclass
class BeamSearchParams:
    """The options of LLM.beam_search. Public. See docs/sampling.md."""

    beam_width: int
    max_tokens: int
    ignore_eos: bool = False
    temperature: float = 0.0  # temperature is ignored, as in vLLM: beam search does not sample
    length_penalty: float = 1.0
    include_stop_str_in_output: bool = False  # whether a beam's text shows the EOS token
    structured_outputs: StructuredOutputsParams | None = None


@dataclass
class BeamSearchSequence:
    """One finished beam. Public."""

    tokens: list[int]  # the prompt's token ids, followed by the output's
    logprobs: SampleLogprobs  # logprobs cover only the output tokens
    cum_logprob: float
    text: str | None  # the text covers the prompt and the output, and is None without a tokenizer
    finish_reason: str | None
    stop_reason: int | str | None = None


@dataclass
class BeamSearchOutput:
    """The beams of one prompt. Public."""

    sequences: list[BeamSearchSequence]  # the beams are sorted best first
