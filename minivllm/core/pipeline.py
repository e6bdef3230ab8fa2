"""Pipeline: spreads the running requests over the steps in flight, so that each stage has one.

A token is drawn on the last stage and embedded on the first. So a request that decodes is in one
step at a time, while the chunks of a prompt may follow each other through the stages.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from minivllm.core.request import Request
from minivllm.protocol.step import SchedulerOutput


class Turns:
    """With one stage, every running request is in every step."""

    def take(self, running: list[Request]) -> Iterable[Request]:
        """Those that the next step may take. The list may lose its end meanwhile."""
        return running

    def end_step(self, step: SchedulerOutput, holders: list[Request | None]) -> None:
        pass


class Pipeline(Turns):
    def __init__(self, depth: int) -> None:
        self._depth = depth
        self._num_steps = 0

    def take(self, running: list[Request]) -> Iterator[Request]:
        # Over `depth` steps, these shares add up to all of them.
        share = max(1, (len(running) + self._num_steps % self._depth) // self._depth)
        for request in running:
            if request.num_tokens > len(request.token_ids):
                continue  # its newest token is in flight
            if request.num_computed_tokens + 1 < request.num_tokens:
                yield request
            elif share:
                share -= 1
                yield request

    def end_step(self, step: SchedulerOutput, holders: list[Request | None]) -> None:
        self._num_steps += 1
        spans = zip(step.slots, step.num_computed_tokens, step.num_new_tokens, strict=True)
        for slot, start, count in spans:
            request = holders[slot]
            assert request is not None
            step.last_token_ids.append(request.token_ids[start + count - 1])
