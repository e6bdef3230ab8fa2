"""StatusLine: the line of throughput and queue lengths that is logged while the engine works."""

from __future__ import annotations

import logging
import time
from typing import TYPE_CHECKING

from minivllm.protocol.core import SchedulerStats

if TYPE_CHECKING:
    import asyncio

    from minivllm.engine.observability.stats import IterationStats

logger = logging.getLogger(__name__)

STATUS_INTERVAL = 10.0  # seconds
_IDLE = SchedulerStats()


class StatusLine:
    """Sums up the steps of one interval. An interval starts with a step, so idle time is silent."""

    def __init__(self, *, is_on: bool = True) -> None:
        self._is_on = is_on
        self._timer: asyncio.TimerHandle | None = None
        self._start: float | None = None
        self._num_prompt_tokens = self._num_generation_tokens = self._num_preemptions = 0
        self._cache_queries = self._cache_hits = 0  # since start-up
        self._drafts: list[tuple[int, int]] = []
        self._latest: dict[int, SchedulerStats] = {}  # by replica

    @property
    def age(self) -> float | None:
        """Seconds since the open interval began."""
        return None if self._start is None else time.monotonic() - self._start

    def begin(self) -> None:
        if self._is_on and self._start is None:
            self._start = time.monotonic()

    def start_timer(self, loop: asyncio.AbstractEventLoop | None) -> None:
        """Have the loop log the open interval at its end."""
        if self._start is not None and self._timer is None and loop and not loop.is_closed():
            self._timer = loop.call_later(STATUS_INTERVAL, self.log)

    def stop_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer = None

    def record(self, scheduler: SchedulerStats, iteration: IterationStats, rank: int = 0) -> None:
        if not self._is_on:
            return
        if scheduler == _IDLE == self._latest.get(rank, _IDLE) and not iteration.finished:
            return  # the core only answered a call, such as the dashboard's
        self.begin()
        self._latest[rank] = scheduler
        self._num_prompt_tokens += iteration.num_prompt_tokens
        self._num_generation_tokens += iteration.num_generation_tokens
        self._num_preemptions += scheduler.num_preemptions
        self._cache_queries += scheduler.prefix_cache_queries
        self._cache_hits += scheduler.prefix_cache_hits
        self._drafts += scheduler.drafts

    def log(self) -> None:
        self._timer = None
        if not (seconds := self.age):
            return
        latest = self._latest.values()
        logger.info(
            "Prompt: %.1f tokens/s, generation: %.1f tokens/s, running: %d, waiting: %d, "
            "preempted: %d, KV cache usage: %.1f%%, prefix cache hit rate: %.1f%%",
            self._num_prompt_tokens / seconds,
            self._num_generation_tokens / seconds,
            sum(stats.num_running for stats in latest),
            sum(stats.num_waiting for stats in latest),
            self._num_preemptions,
            100 * sum(stats.kv_cache_usage for stats in latest) / len(latest),
            100 * self._cache_hits / max(1, self._cache_queries),
        )
        if self._drafts:
            drafted, accepted = map(sum, zip(*self._drafts, strict=True))
            logger.info(
                "Drafts: %d, accepted: %d of %d tokens (%.1f%%), mean acceptance length: %.2f",
                *(len(self._drafts), accepted, drafted, 100 * accepted / drafted),
                1 + accepted / len(self._drafts),
            )
        self._start, self._drafts = None, []
        self._num_prompt_tokens = self._num_generation_tokens = self._num_preemptions = 0
