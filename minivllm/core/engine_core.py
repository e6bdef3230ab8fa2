"""EngineCore: the loop of schedule, execute, sample and update."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Iterable
from typing import TYPE_CHECKING

from minivllm.config import VllmConfig
from minivllm.core.scheduler import Scheduler
from minivllm.protocol.core import EngineCoreOutput, EngineCoreOutputs, EngineCoreRequest
from minivllm.protocol.step import PendingOutput, SchedulerOutput

if TYPE_CHECKING:
    from minivllm.executor import Executor


class EngineCore:
    def __init__(self, config: VllmConfig, executor: Executor) -> None:
        self.executor = executor
        self.info = executor.info
        self.config = config.settled(self.info)
        self.reset()

    def step(self) -> EngineCoreOutputs:
        """Start the next forward pass, and settle the oldest step in flight."""
        depth = self.info.max_steps_in_flight
        outputs: list[EngineCoreOutput] = []
        scheduled = self.scheduler.schedule()
        if scheduled is not None:
            self.executor.execute_model(scheduled)  # on a GPU, returns at once
        # Before sampling, so that what constrains this draw may depend on the previous token.
        if self.in_flight and (scheduled is None or len(self.in_flight) == depth - 1):
            outputs = self._settle_oldest_step()
        if scheduled is not None:
            self.in_flight.append((scheduled, self.executor.sample_tokens()))
            if depth == 1:
                outputs = self._settle_oldest_step()
        return EngineCoreOutputs(outputs, self.scheduler.take_stats(), time.monotonic())

    def _settle_oldest_step(self) -> list[EngineCoreOutput]:
        scheduled, wait = self.in_flight.popleft()
        return self.scheduler.update_from_output(scheduled, wait())

    def add_request(self, request: EngineCoreRequest) -> None:
        self.scheduler.add_request(request)

    def abort_requests(self, request_ids: Iterable[str]) -> None:
        """Ids that are unknown or already finished are passed over."""
        for request_id in request_ids:
            self.scheduler.finish_request(request_id)

    def has_work(self) -> bool:
        return bool(self.scheduler.requests or self.in_flight)

    def reset_prefix_cache(self) -> bool:
        """False, and nothing is done, while running requests hold blocks."""
        return self.scheduler.kv_cache.reset_prefix_cache()

    def reset(self) -> None:
        """Forget every request and cached block. This mends a call that was cut short.

        Workers need no reset: admitting a request overwrites all that its slot held.
        """
        self.scheduler = Scheduler(self.config, self.info, self.executor.kv_cache_spec)
        self.in_flight: deque[tuple[SchedulerOutput, PendingOutput]] = deque()

    def shutdown(self) -> None:
        self.in_flight.clear()
        self.executor.shutdown()
