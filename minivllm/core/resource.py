"""Resource: whatever limits how much can run. The simplest one, the runner's slots, is here too."""

from __future__ import annotations

from typing import Protocol

from minivllm.core.request import NO_SLOT, Request
from minivllm.protocol.step import AdmittedRequest, SchedulerOutput

LATER = -1  # from the last resource's `fit`: no room in this step, and preempting would make none


class Resource(Protocol):
    def fit(self, request: Request, num_new_tokens: int) -> int:
        """How many of the request's next tokens there is room for."""

    def acquire(self, request: Request, num_new_tokens: int, step: SchedulerOutput) -> int:
        """Take that room, and note in `step` what the workers must know.

        Returns the length to which the request may grow without another call of `fit` or this.
        """

    def release(self, request: Request, step: SchedulerOutput) -> None:
        """Give back all that the request holds, which may be nothing."""


class Slots:
    """The rows of the runner's state. A request keeps its row while it runs."""

    def __init__(self, num_slots: int) -> None:
        self._free = list(reversed(range(num_slots)))
        self.holders: list[Request | None] = [None] * num_slots
        # Raised on release, so a result that arrives for an earlier holder is recognised.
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
