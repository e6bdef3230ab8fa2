"""What a request returns, under vLLM's names. The names are public."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, TypeAlias

from minivllm.protocol.lora import LoRARequest


@dataclass
class Logprob:
    """One candidate token at one position. Public."""

    logprob: float
    rank: int | None = None  # the most likely token has rank 1
    decoded_token: str | None = None  # a token has no text without a tokenizer or detokenization


# For each position: the actual token, then the most likely tokens in descending order.
SampleLogprobs: TypeAlias = list[dict[int, Logprob]]
PromptLogprobs: TypeAlias = list[dict[int, Logprob] | None]  # the first prompt token has None


@dataclass
class CompletionOutput:
    """One of a request's `n` choices. Public."""

    index: int
    text: str
    token_ids: list[int]  # the token ids include those of a stop string that was cut from the text
    cumulative_logprob: float | None  # the sum is None unless the request asked for logprobs
    logprobs: SampleLogprobs | None
    finish_reason: str | None = None  # a choice ends with "stop", "length", "abort" or "error"
    stop_reason: int | str | None = None  # the stop token or string, or the error; None for EOS
    lora_request: LoRARequest | None = None

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass
class RequestStateStats:
    """A request's timings. Each `_ts` is `time.monotonic()`, or 0 if not reached. Public."""

    arrival_time: float  # the request's arrival time, from time.time()
    queued_ts: float
    scheduled_ts: float = 0.0
    first_token_ts: float = 0.0
    last_token_ts: float = 0.0
    first_token_latency: float = 0.0  # the time to first token, in seconds
    num_generation_tokens: int = 0  # generated tokens are summed over all choices


@dataclass
class RequestOutput:
    """A request's progress: all of it or what is new, by `SamplingParams.output_kind`. Public."""

    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]  # the prompt's token ids after truncation
    prompt_logprobs: PromptLogprobs | None
    outputs: list[CompletionOutput]  # the choices are sorted by index
    finished: bool  # every choice has ended, and this output is the last
    metrics: RequestStateStats | None = None  # only a request's last output has metrics
    lora_request: LoRARequest | None = None
    num_cached_tokens: int = 0  # prompt tokens that came from the prefix cache
    kv_transfer_params: dict[str, Any] | None = None  # a prefill instance's params for decode
