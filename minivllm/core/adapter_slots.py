"""AdapterSlots: the Resource of the --max-loras slots in which the workers hold LoRA adapters.

A request whose adapter has no slot is deferred, so that it does not block the queue. It also
closes one slot: later requests for the adapter in that slot are deferred too. So the slot drains,
all deferred requests return, and the first in priority takes it. A backlog is thus served in full
batches, adapter by adapter, and no request starves.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Reversible
from dataclasses import dataclass, field

from minivllm.core.request import Request
from minivllm.core.resource import Resource
from minivllm.protocol.step import SchedulerOutput


@dataclass(eq=False)
class _Slot:
    index: int
    users: set[Request] = field(default_factory=set)
    waiter: Request | None = None  # the deferred request that waits for this adapter slot to drain
    last_arrival: int = 0  # the newest request's arrival number when the adapter slot closed

    def is_closed_to(self, request: Request) -> bool:
        waiter = self.waiter
        if waiter is None:
            return False
        return request.priority_key[:2] > (waiter.priority_key[0], self.last_arrival)

    def longest_wait(self) -> int:
        return max(user.max_num_tokens - user.num_computed_tokens for user in self.users)


class AdapterSlots(Resource):
    """An idle slot keeps its adapter, and the one that has been idle longest is taken first."""

    def __init__(self, num_slots: int, requests: Reversible[Request]) -> None:
        self._requests = requests  # all unfinished requests, oldest first
        self._num_slots = num_slots
        self._slots: OrderedDict[str, _Slot] = OrderedDict()  # the keys are adapter digests
        self._deferred: set[Request] = set()
        self._resumed: list[Request] = []

    def defers_before_lookup(self, request: Request) -> bool:
        adapter = request.spec.adapter
        if adapter is None:
            return False
        if slot := self._slots.get(adapter):
            if not slot.is_closed_to(request):
                return False
        elif self.fit(request, 1):
            return False
        else:
            slots = self._slots.values()
            still_open = [slot for slot in slots if slot.waiter is None]
            if still_open and not any(s.waiter and s.waiter.spec.adapter == adapter for s in slots):
                slot = min(still_open, key=_Slot.longest_wait)
                slot.waiter = request
                newest = next(reversed(self._requests))
                slot.last_arrival = max(request.priority_key[1], newest.priority_key[1])
        self._deferred.add(request)
        return True

    def take_resumed(self) -> list[Request]:
        resumed, self._resumed = self._resumed, []
        return resumed

    def fit(self, request: Request, num_new_tokens: int) -> int:
        adapter, slots = request.spec.adapter, self._slots
        has_room = adapter is None or adapter in slots or len(slots) < self._num_slots
        return num_new_tokens if has_room or self._idle() else 0

    def acquire(self, request: Request, num_new_tokens: int, step: SchedulerOutput) -> int:
        adapter, slots = request.spec.adapter, self._slots
        if adapter is not None:
            if adapter not in slots:
                is_full = len(slots) == self._num_slots
                slots[adapter] = slots.pop(self._idle()) if is_full else _Slot(len(slots))
            if request not in slots[adapter].users:
                slots[adapter].users.add(request)
                step.adapters.append((request.slot, slots[adapter].index, adapter))
        return request.max_num_tokens

    def release(self, request: Request, step: SchedulerOutput) -> None:
        adapter = request.spec.adapter
        if adapter is None:
            return
        slot = self._slots.get(adapter)
        if slot and request in slot.users:
            slot.users.remove(request)
            if not slot.users:
                self._slots.move_to_end(adapter)
                self._open(list(self._slots.values()))
        else:  # the request was aborted while it waited, or did not fit
            self._deferred.discard(request)
            if closed := [slot for slot in self._slots.values() if slot.waiter is request]:
                self._open(closed)

    def _idle(self) -> str:
        return next((adapter for adapter, slot in self._slots.items() if not slot.users), "")

    def _open(self, slots: list[_Slot]) -> None:
        for slot in slots:
            slot.waiter = None
        self._resumed += self._deferred
        self._deferred.clear()
