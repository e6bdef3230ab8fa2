"""What happens to AsyncLLM's requests when the core pauses, sleeps or takes new weights."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from minivllm.engine import weight_update
from minivllm.engine.request_stream import OpenStreams
from minivllm.engine.supervision.replicas import Replicas
from minivllm.engine.supervision.supervisor import Supervisor
from minivllm.protocol.control import describe_missing
from minivllm.protocol.errors import EngineNotReadyError

_DRAIN_POLL_SECONDS = 0.005


class PauseController:
    def __init__(
        self,
        core: Supervisor | Replicas,
        call: Callable[..., Awaitable[Any]],
        streams: OpenStreams,
    ) -> None:
        self._core = core
        self._call = call
        self._streams = streams
        self._drains: list[asyncio.Event] = []  # one for each pause under way; new requests wait
        self._num_transfers = 0  # weight updates whose tensors are still being sent
        self.num_restarts = 0

    async def pause(self, mode: str, method: str, argument: Any) -> None:
        """Abort, drain or keep the open requests, as `mode` says. Then call the core's `method`."""
        self._drains.append(drained := asyncio.Event())
        try:
            if mode == "abort":
                for state in list(self._streams.by_request):
                    self._streams.abort(state)
            while mode == "wait" and self._streams.by_request and not self._core.state.is_blocked:
                await asyncio.sleep(_DRAIN_POLL_SECONDS)
            await self._call(method, argument)
        finally:
            self._drains.remove(drained)
            drained.set()

    async def send_tensors(self, tensors: Mapping[str, Any]) -> None:
        """The core runs no step from the first call until the last tensor has arrived."""
        self._num_transfers += 1
        try:
            await self._call("expect_weights", weight_update.shapes_of(tensors))
            before, files = self.num_restarts, weight_update.serialized(tensors)
            while data := await asyncio.to_thread(next, files, b""):
                await self._call("write_weights", data)
        finally:
            self._num_transfers -= 1
        if self.num_restarts > before and (missing := self._core.state.weights.missing):
            raise EngineNotReadyError(describe_missing(missing))

    async def wait_for_drains(self) -> None:
        while self._drains:
            await self._drains[0].wait()

    def check_weights_will_come(self) -> None:
        """A new request may wait for missing weights only while an update can be expected."""
        state = self._core.state
        if state.weights.missing and not (state.is_stopped_by_caller or self._num_transfers):
            raise EngineNotReadyError(state.why_blocked())
