"""Resource: anything that limits what a step can run. The runner's slots are the simplest one."""

from __future__ import annotations

from collections.abc import Iterable

from minivllm.core.request import NO_SLOT, Request
from minivllm.protocol.core import SchedulerStats
from minivllm.protocol.step import AdmittedRequest, ModelRunnerOutput, SchedulerOutput

# The last resource's `fit` returns LATER if the step has no room and preemption cannot help.
LATER = -1


class Resource:
    """The scheduler calls these on every resource, in order. The defaults do nothing."""

    def fit(self, request: Request, num_new_tokens: int) -> int:
        """How many of the request's next tokens there is room for."""
        return num_new_tokens

    def acquire(self, request: Request, num_new_tokens: int, step: SchedulerOutput) -> int:
        """Take the room that `fit` found, and record in `step` what the workers must know.

        Returns the length that the request may reach before `fit` and `acquire` are needed again.
        """
        return request.max_num_tokens

    def release(self, request: Request, step: SchedulerOutput) -> None:
        """Free all that a finished or preempted request holds, which may be nothing."""

    def select(self, running: Iterable[Request]) -> Iterable[Request]:
        """The running requests that may take part in the next step."""
        return running

    # A deferred request leaves the waiting queue, so that it does not block the requests behind it.

    def defers_before_lookup(self, request: Request) -> bool:
        """Whether to defer the head of the queue, before its prefix is looked up in the cache."""
        return False

    def defers_after_lookup(self, request: Request) -> bool:
        """Whether to defer the head of the queue, which has its cached prefix and would fit."""
        return False

    def take_resumed(self) -> Iterable[Request]:
        """The deferred requests that should now return to the waiting queue."""
        return ()

    def has_work(self) -> bool:
        """Whether the workers need a step for this resource, even if no request can run."""
        return False

    def end_step(self, step: SchedulerOutput) -> None:
        """Last call before the step is sent to the workers."""

    def update(self, result: ModelRunnerOutput) -> None:
        """Called with the result of each step."""

    def count_hits(self, request: Request, stats: SchedulerStats) -> None:
        """Add to the cache metrics, when a request is admitted for the first time."""

    def invalidate(self, request: Request) -> None:
        """Drop what was cached for a request whose forward pass failed."""

    def reset(self) -> None:
        """Drop all that is cached. Called before the prefix cache is reset, when nothing runs."""


class Slots(Resource):
    """The rows of the runner's persistent batch. A request keeps its row while it runs."""

    def __init__(self, num_slots: int) -> None:
        self._free = list(reversed(range(num_slots)))
        self.holders: list[Request | None] = [None] * num_slots
        # A slot's epoch rises on release, so that a late result for its last request is dropped.
        self.epochs = [0] * num_slots

    @property
    def num_free(self) -> int:
        return len(self._free)

    def fit(self, request: Request, num_new_tokens: int) -> int:
        return num_new_tokens if request.slot != NO_SLOT or self._free else 0

    def acquire(self, request: Request, num_new_tokens: int, step: SchedulerOutput) -> int:
        if request.slot == NO_SLOT:
            request.slot = self._free.pop()
            self.holders[request.slot] = request
            step.admitted.append(
                AdmittedRequest(
                    request.slot, request.spec, request.token_ids[:], request.prompt_logprobs_from
                )
            )
        return request.max_num_tokens

    def release(self, request: Request, step: SchedulerOutput) -> None:
        if request.slot != NO_SLOT:
            step.released.append(request.slot)
            self.epochs[request.slot] += 1
            self.holders[request.slot] = None
            self._free.append(request.slot)
            request.slot = NO_SLOT
