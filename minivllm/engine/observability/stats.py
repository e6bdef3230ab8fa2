"""The front end's statistics for one step, which the metrics, log and timeline all read."""

from __future__ import annotations

from dataclasses import dataclass, field

from minivllm.protocol.core import EngineCoreRequest


@dataclass(slots=True)
class FinishedChoice:
    """Times are `time.monotonic()` readings, which processes on one machine share; 0 is never."""

    finish_reason: str
    request: EngineCoreRequest | None  # with choice 0 only, so that a request counts once
    num_generation_tokens: int
    queued_ts: float
    scheduled_ts: float
    first_token_ts: float
    last_token_ts: float
    finished_ts: float
    request_id: str = ""  # as the caller gave it


@dataclass(slots=True)
class IterationStats:
    num_prompt_tokens: int = 0
    num_cached_tokens: int = 0
    num_generation_tokens: int = 0
    first_token_latencies: list[float] = field(default_factory=list)
    inter_token_latencies: list[float] = field(default_factory=list)
    finished: list[FinishedChoice] = field(default_factory=list)
