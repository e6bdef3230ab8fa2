"""EngineCore: the loop of schedule, execute, sample and update."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any

from minivllm.config import VllmConfig
from minivllm.core.beam_search import BeamSearches
from minivllm.core.constraints import Constraints
from minivllm.core.request import Request
from minivllm.core.scheduler import Scheduler
from minivllm.executor.interface import Executor
from minivllm.protocol.core import EngineCoreOutput, EngineCoreOutputs, EngineCoreRequest
from minivllm.protocol.step import PendingOutput, SchedulerOutput


class EngineCore:
    def __init__(self, config: VllmConfig, executor: Executor) -> None:
        self.executor = executor
        self.info = executor.info
        self.config = config.settled(self.info)
        self.constraints = Constraints()
        self.reset()

    def step(self) -> EngineCoreOutputs:
        """Start the next forward pass, and collect the results of the oldest step in flight."""
        began, depth = time.monotonic(), self.info.max_steps_in_flight
        outputs: list[EngineCoreOutput] = []
        for spec, cursor in self.constraints.take_compiled(is_idle=not self.scheduler.requests):
            self.constraints.cursors[self._queue(spec)] = cursor
        newest = self.in_flight[-1][0] if self.in_flight else None
        scheduled = self.scheduler.schedule(self._lookahead, newest)
        if scheduled is not None:
            if scheduled.max_draft_tokens:
                scheduled.reads_drafts = bool(self.constraints.cursors)
                scheduled.add_drafts(self.executor.propose_drafts(scheduled))
            holders = self.scheduler.slots.holders
            get_masks = self.constraints.masks_for(
                scheduled, holders, is_settled=not self.in_flight
            )
            self.executor.execute_model(scheduled)  # a GPU runs the forward pass asynchronously
        # Finish the previous step before sampling, since the grammar masks depend on its tokens.
        if self.in_flight and (scheduled is None or len(self.in_flight) == depth - 1):
            outputs = self._finish_oldest_step()
        if scheduled is not None:
            masks, refusals = get_masks()
            self.in_flight.append((scheduled, self.executor.sample_tokens(masks), refusals))
            # A proposer on the host needs the newest tokens, so its steps do not overlap.
            if depth == 1 or (self._lookahead and not self.info.overlaps_drafts):
                while self.in_flight:
                    outputs += self._finish_oldest_step()
        stats = self.scheduler.take_stats()
        stats.num_waiting += len(self.constraints.held)
        now = time.monotonic()
        if scheduled is not None and (timer := self.scheduler.budget.timer):
            timer.learn(scheduled, now - began)
        return EngineCoreOutputs(outputs, stats, now, now - began)

    def _finish_oldest_step(self) -> list[EngineCoreOutput]:
        scheduled, wait, refusals = self.in_flight.popleft()
        result = wait()
        result.refusals |= refusals
        self._lookahead = result.lookahead
        return self.beam_searches.update(self.scheduler.update_from_output(scheduled, result))

    def add_request(self, request: EngineCoreRequest) -> None:
        if request.constraint is None:
            self._queue(request)
        else:
            self.constraints.hold(request)

    def _queue(self, request: EngineCoreRequest) -> Request:
        if request.params.use_beam_search:
            return self.beam_searches.add(request)
        return self.scheduler.add_request(request)

    def abort_requests(self, request_ids: Iterable[str]) -> None:
        """Ids that are unknown or already finished are ignored."""
        for request_id in request_ids:
            self.constraints.abort(request_id)
            self.beam_searches.abort(request_id)
            self.scheduler.finish_request(request_id)

    def has_work(self) -> bool:
        return bool(self.in_flight or self.constraints.held) or self.scheduler.has_work()

    def reset_prefix_cache(self) -> bool:
        return self.scheduler.reset_prefix_cache()

    def describe_blocks(self) -> dict[str, Any]:
        return self.scheduler.kv_cache.block_pool.describe()

    def add_lora(self, digest: str, start: int, pieces: Sequence[Any]) -> None:
        """Give the workers a packed adapter's bytes, from `start` on."""
        self.executor.collective_rpc("add_lora", (digest, start, pieces), {})

    def remove_loras(self, digests: Sequence[str]) -> None:
        """Free these adapters on the workers. No unfinished request may use them."""
        self.executor.collective_rpc("remove_loras", (digests,), {})

    def reset(self) -> None:
        """Forget every request and cached block. This recovers from an interrupted call.

        Workers need no reset: admitting a request overwrites all that its slot held.
        """
        self.scheduler = Scheduler(self.config, self.info, self.executor.kv_cache_spec)
        self.constraints.reset()
        self._lookahead = 0
        self.beam_searches = BeamSearches(self.scheduler, self.constraints)
        # The steps that the workers are running, each with its grammar errors by slot.
        self.in_flight: deque[tuple[SchedulerOutput, PendingOutput, dict[int, str]]] = deque()

    def shutdown(self) -> None:
        self.in_flight.clear()
        self.constraints.shutdown()
        self.executor.shutdown()
