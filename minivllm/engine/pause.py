"""Halts: what becomes of AsyncLLM's requests when the core pauses, sleeps or takes new weights."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Collection, Mapping
from typing import Any

from minivllm.engine import weight_update
from minivllm.engine.output_processor import RequestState
from minivllm.engine.supervision.replicas import Replicas
from minivllm.engine.supervision.supervisor import Supervisor
from minivllm.protocol.control import describe_missing
from minivllm.protocol.errors import EngineNotReadyError

_DRAIN_POLL_SECONDS = 0.005


class Halts:
    def __init__(
        self,
        core: Supervisor | Replicas,
        call: Callable[..., Awaitable[Any]],
        open_requests: Collection[RequestState],  # a live view
        abort: Callable[[RequestState], None],
    ) -> None:
        self._core = core
        self._call = call
        self._open_requests = open_requests
        self._abort = abort
        self._drains: list[asyncio.Event] = []  # new requests wait for each
        self._num_transfers = 0  # updates whose tensors are on their way
        self.num_restarts = 0

    async def stop(self, mode: str, method: str, argument: Any) -> None:
        """Halt the core with this call, once the open requests are dealt with as `mode` says."""
        self._drains.append(drained := asyncio.Event())
        try:
            for state in list(self._open_requests) if mode == "abort" else ():
                self._abort(state)
            while mode == "wait" and self._open_requests and not self._core.state.is_halted:
                await asyncio.sleep(_DRAIN_POLL_SECONDS)
            await self._call(method, argument)
        finally:
            self._drains.remove(drained)
            drained.set()

    async def send_tensors(self, tensors: Mapping[str, Any]) -> None:
        """The core halts from the first call until the last tensor has come."""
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
        """A new request may wait for missing weights only while somebody is bringing them."""
        state = self._core.state
        if state.weights.missing and not (state.is_held or self._num_transfers):
            raise EngineNotReadyError(state.why_halted())
