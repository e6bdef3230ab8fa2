"""An API server's side: stand-ins for the engine and the stored responses, which the hub has."""

from __future__ import annotations

import asyncio
import functools
import itertools
import random
import socket
from collections.abc import Mapping
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from minivllm.config.async_engine_args import AsyncConfig
from minivllm.engine.async_llm import AsyncLLM
from minivllm.engine.input_processor import InputProcessor, ProcessedRequest
from minivllm.engine.output_processor import OutputProcessor, RequestState
from minivllm.engine.request_stream import RequestStream
from minivllm.engine.supervision.wire import check_sendable
from minivllm.engine.text.renderer import Renderer
from minivllm.protocol.core import EngineCoreOutputs, EngineInfo, SchedulerStats
from minivllm.protocol.errors import EngineDeadError
from minivllm.protocol.lora import LoRARequest
from minivllm.server.multiprocess import link as wire
from minivllm.server.multiprocess.link import Line, Link
from minivllm.server.openai.response_store import ResponseStore, Stored


class RemoteLLM(AsyncLLM):
    """What the routes use of AsyncLLM. Text is handled here, and all else in the hub."""

    def __init__(self, renderer: Renderer, line: Line) -> None:
        settled = line.ask("join", returns=tuple[AsyncConfig, list[EngineInfo], int, int])
        self.vllm_config, self.infos, self._serial, seed = settled
        self.model_config, self.info = self.vllm_config.model_config, self.infos[0]
        self.renderer, self.tokenizer = renderer, renderer.tokenizer
        self.input_processor = InputProcessor(self.vllm_config, renderer)
        seeds = random.Random(seed)  # or all servers would draw the same
        self.input_processor.seed_for = lambda request_id: seeds.getrandbits(63)
        self.adapters: Any = SimpleNamespace(added={})
        self._outputs, self._streams = OutputProcessor(renderer.vocabulary), {}
        self._line, self._keys = line, itertools.count()
        self._replies: dict[str, asyncio.Future[wire.Reply]] = {}
        self._cause_of_death: str | None = None
        self._has_sent_token_table = False
        for name in wire.ENGINE_CALLS:
            setattr(self, name, functools.partial(self.call_hub, name))

    async def connect(self, end: socket.socket) -> Link:
        self._core: Any = Link(self._on_message)
        return await self._core.open(end)

    async def call_hub(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        return await self._send(wire.Call(str(next(self._keys)), method, args, kwargs))

    @property
    def errored(self) -> bool:
        return self._cause_of_death is not None

    @property
    def dead_error(self) -> EngineDeadError:
        return EngineDeadError(self._cause_of_death)

    @property
    def is_ready(self) -> bool:
        return self._line.ask("is_ready")

    @property
    def num_unfinished_requests(self) -> int:
        return self._line.ask("num_unfinished_requests")

    async def submit(
        self,
        request: ProcessedRequest,
        lora_request: LoRARequest | None,
        trace_headers: Mapping[str, str] | None,
        rank: int | None,
    ) -> RequestStream:
        check_sendable(request.core.params)
        self._raise_if_dead()
        core, request.lora_request = request.core, lora_request
        core.request_id = key = f"{self._serial}-{core.request_id}"
        if core.constraint and self._has_sent_token_table:  # a megabyte, which the hub keeps
            core.constraint = replace(core.constraint, table=None)
        headers = trace_headers or {}
        traces = {name: headers[name] for name in ("traceparent", "tracestate") if name in headers}
        name, arrival = wire.printable(request.request_id), request.queued_ts
        state = self._outputs.add(request)  # first, as outputs may come with the reply
        stream = self._streams[state] = RequestStream(self, state)
        try:
            await self._send(wire.Add(key, name, core, arrival, lora_request, traces, rank))
        except BaseException:
            stream.abort()
            raise
        self._has_sent_token_table |= core.constraint is not None
        return stream

    async def _send(self, message: wire.Call | wire.Add) -> Any:
        self._core.send(message)
        reply = self._replies[message.key] = self._core.loop.create_future()
        try:
            return (await reply).unwrap()
        except asyncio.CancelledError:
            self._core.send(wire.Cancel(message.key))
            raise
        finally:
            del self._replies[message.key]

    def _on_message(self, _: Link, message: Any) -> None:
        match message:
            case wire.Step(outputs, timestamp):
                step = EngineCoreOutputs(outputs, SchedulerStats(), timestamp)
                self._wake(self._outputs.process(step)[0], timestamp)
                self._outputs.take_stats()  # the hub counts
            case wire.Reply(key) if key in self._replies and not self._replies[key].done():
                self._replies[key].set_result(message)
            case wire.State(added, cause):
                self.adapters.added, self._cause_of_death = added, cause
                for stream in self._streams.values() if cause else ():
                    stream.wake()

    def _abort(self, state: RequestState) -> None:
        if stream := self._streams.get(state):
            self._outputs.abort(state)
            self._outputs.take_stats()
            stream.wake()
            self._release(state)

    def _release(self, state: RequestState) -> None:
        del self._streams[state]
        if any(choice.finish_reason in ("abort", "error") for choice in state.choices):
            self._core.send(wire.Cancel(state.request.core.request_id))

    def _listen(self) -> None:
        """There is only one event loop."""


class RemoteStore(ResponseStore):
    def __init__(self, line: Line) -> None:
        self._ask = line.ask

    def put(self, response_id: str, entry: Stored) -> bool:
        return self._ask("put_response", response_id, *entry)

    def get(self, response_id: str, user: str, param: str) -> Stored:
        return self._ask("get_response", wire.printable(response_id), user, param, returns=Stored)

    def delete(self, response_id: str, user: str) -> None:
        self._ask("delete_response", wire.printable(response_id), user)
