"""Pipeline: splits the running requests into microbatches, so that every pipeline stage is busy.

A token is sampled on the last stage and embedded on the first. So a decoding request is in one
step at a time, while the chunks of a prompt may follow each other through the stages.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from minivllm.core.request import Request
from minivllm.core.resource import Resource, Slots
from minivllm.protocol.step import SchedulerOutput


class Pipeline(Resource):
    def __init__(self, depth: int, slots: Slots) -> None:
        self._depth, self._slots = depth, slots
        self._num_steps = 0

    def select(self, running: Iterable[Request]) -> Iterator[Request]:
        # Each step takes a share of the decodes, so that `depth` steps cover all running requests.
        num_running = len(self._slots.holders) - self._slots.num_free
        share = max(1, (num_running + self._num_steps % self._depth) // self._depth)
        for request in running:
            if request.num_tokens > len(request.token_ids):
                continue  # a step in flight is still sampling the request's newest token
            if request.num_computed_tokens + 1 < request.num_tokens:
                yield request
            elif share:
                share -= 1
                yield request

    def end_step(self, step: SchedulerOutput) -> None:
        if step.slots:
            self._num_steps += 1
        spans = zip(step.slots, step.num_computed_tokens, step.num_new_tokens, strict=True)
        for slot, start, count in spans:
            request = self._slots.holders[slot]
            assert request is not None
            step.last_token_ids.append(request.token_ids[start + count - 1])
