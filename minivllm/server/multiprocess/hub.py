"""The hub's side: an AsyncLLM whose requests come from API servers, and whose outputs go there.

It follows each request as it would its own, stop strings included. So metrics, traces, routing
and resuming see all requests in one place, and lose nothing when a server dies.
"""

from __future__ import annotations

import asyncio
import inspect
import socket
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from minivllm.engine.async_llm import AsyncLLM
from minivllm.engine.input_processor import ProcessedRequest
from minivllm.engine.output_processor import RequestState
from minivllm.protocol.core import EngineCoreOutput, EngineCoreOutputs, TokenTable
from minivllm.protocol.lora import LoRARequest
from minivllm.server.multiprocess import link as wire
from minivllm.server.multiprocess.link import Link


class HubLLM(AsyncLLM):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._links: set[Link] = set()
        self._owners: dict[str, tuple[Link, RequestState]] = {}  # by the core's id of a choice
        super().__init__(*args, **kwargs)

    def attach(self, link: Link) -> None:
        self._links.add(link)
        self._announce()

    def detach(self, link: Link) -> None:
        self._links.discard(link)
        for owner, state in list(self._owners.values()):
            if owner is link:
                self._abort(state)

    async def add_for(self, link: Link, add: wire.Add) -> None:
        request = ProcessedRequest(add.request_id, None, add.request, add.queued_ts)
        lora = add.lora and self.adapters.added.get(add.lora.lora_name, add.lora)
        stream = await self.submit(request, lora, add.trace_headers, add.data_parallel_rank)
        self._owners |= dict.fromkeys(add.request.choice_ids(), (link, stream._state))

    def cancel(self, core_id: str) -> None:
        if core_id in self._owners:
            self._abort(self._owners[core_id][1])

    async def add_lora(self, lora_request: LoRARequest) -> bool:
        try:
            return await super().add_lora(lora_request)
        finally:
            self._announce()

    async def remove_lora(self, lora_id: int) -> bool:
        try:
            return await super().remove_lora(lora_id)
        finally:
            self._announce()

    def _on_step(self, step: EngineCoreOutputs, rank: int = 0) -> None:
        self._forward(step.outputs, step.timestamp)
        for output in step.outputs:  # costly to follow, and of no use here
            output.logprobs = None
            if output.first is not None:
                output.first.prompt_logprobs = None
        super()._on_step(step, rank)

    def _abort(self, state: RequestState) -> None:
        ends = [EngineCoreOutput(choice.core_id, [], "abort") for choice in state.open_choices]
        self._forward(ends, time.monotonic())
        super()._abort(state)

    def _release(self, state: RequestState) -> None:
        for choice in state.choices:
            self._owners.pop(choice.core_id, None)
        super()._release(state)

    def _on_death(self) -> None:
        self._owners.clear()
        self._announce()
        super()._on_death()

    def _forward(self, outputs: list[EngineCoreOutput], timestamp: float) -> None:
        shares = defaultdict(list)
        for output in outputs:
            if owner := self._owners.get(output.request_id):
                shares[owner[0]].append(output)
        for link, share in shares.items():
            link.send(wire.Step(share, timestamp))

    def _announce(self) -> None:
        """What servers keep a copy of. It reaches all before one can tell its client."""
        cause = str(self.dead_error) if self.errored else None
        for link in self._links:
            link.send(wire.State(self.adapters.added, cause))


class Session:
    """Answers one API server, for as long as it lives."""

    def __init__(self, engine: HubLLM, calls: dict[str, Callable[..., Any]]) -> None:
        self._engine, self._calls = engine, calls
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._token_table: TokenTable | None = None

    async def serve(self, link_end: socket.socket, line_end: socket.socket) -> None:
        link = await Link(self._on_message).open(link_end)
        self._engine.attach(link)
        try:
            line = await Link(self._on_message).open(line_end)
            await asyncio.wait([link.lost, line.lost], return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in self._tasks.values():
                task.cancel()
            self._engine.detach(link)

    def _on_message(self, link: Link, message: wire.Call | wire.Add | wire.Cancel) -> None:
        key = message.key
        if isinstance(message, wire.Cancel):
            if key in self._tasks:
                self._tasks.pop(key).cancel()
            self._engine.cancel(key)
            return
        if isinstance(message, wire.Add) and (constraint := message.request.constraint):
            constraint.table = self._token_table = constraint.table or self._token_table
        self._tasks[key] = asyncio.create_task(self._answer(link, message))

    async def _answer(self, link: Link, message: wire.Call | wire.Add) -> None:
        try:
            if isinstance(message, wire.Add):
                result: Any = self._engine.add_for(link, message)
            else:
                result = self._calls[message.method](*message.args, **message.kwargs)
            value = await result if inspect.isawaitable(result) else result
            reply = wire.Reply.of_result(message.key, value)
        except Exception as error:
            reply = wire.Reply.of_error(message.key, error)
        self._tasks.pop(message.key, None)
        link.send(reply)
