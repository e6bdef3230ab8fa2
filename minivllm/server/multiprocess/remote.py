"""An API server's proxies for the engine and the stored responses, which the coordinator holds."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Mapping
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from minivllm.config.async_engine_args import AsyncConfig
from minivllm.engine.input_processor import InputProcessor, ProcessedRequest
from minivllm.engine.output_processor import OutputProcessor, RequestState
from minivllm.engine.request_stream import OpenStreams, RequestStream
from minivllm.engine.supervision.wire import check_sendable
from minivllm.engine.text.renderer import Renderer
from minivllm.ipc.channel import Channel
from minivllm.ipc.pending import PendingCalls, new_call_id
from minivllm.ipc.rpc import Call, Reply, printable
from minivllm.protocol.core import EngineCoreOutputs, EngineInfo, SchedulerStats
from minivllm.protocol.errors import RequestError
from minivllm.protocol.lora import LoRARequest
from minivllm.server.multiprocess import messages
from minivllm.server.openai.response_store import ResponseStore, StoredResponse


class RemoteLLM:
    """An EngineClient that tokenizes and detokenizes, and leaves the rest to the coordinator."""

    def __init__(self, renderer: Renderer, channel: Channel, blocking: BlockingCalls) -> None:
        joined = blocking.call("join", returns=tuple[AsyncConfig, list[EngineInfo], int, int])
        self.vllm_config, self.infos, self._serial, seed = joined
        self.model_config, self.info = self.vllm_config.model_config, self.infos[0]
        self.renderer, self.tokenizer = renderer, renderer.tokenizer
        # Each server has its own seed, or all would give their requests the same random seeds.
        seeded = replace(self.vllm_config, model_config=replace(self.model_config, seed=seed))
        self.input_processor = InputProcessor(seeded, renderer)
        self.adapters = SimpleNamespace(added={})  # mirrors the coordinator's LoRA adapters
        self._outputs = OutputProcessor(renderer.vocabulary)
        self._streams = OpenStreams(self._outputs, self._on_abort, self._on_end)
        self._channel, self._blocking, self._calls = channel, blocking, PendingCalls()
        self._has_sent_token_table = False

    async def submit(
        self,
        request: ProcessedRequest,
        lora_request: LoRARequest | None,
        trace_headers: Mapping[str, str] | None,
        rank: int | None,
    ) -> RequestStream:
        check_sendable(request.core.params)
        self._streams.raise_if_dead()
        core, request.lora_request = request.core, lora_request
        core.request_id = f"{self._serial}-{core.request_id}"
        if core.constraint and self._has_sent_token_table:  # send the 1 MB token table only once
            core.constraint = replace(core.constraint, table=None)
        headers = trace_headers or {}
        traces = {name: headers[name] for name in ("traceparent", "tracestate") if name in headers}
        name, arrival = printable(request.request_id), request.queued_ts
        submit = messages.Submit(new_call_id(), name, core, arrival, lora_request, traces, rank)
        # The stream opens first, as outputs may come right after the reply.
        stream = self._streams.open(self._outputs.add(request))
        try:
            await self._send(submit)
        except BaseException:
            stream.abort()
            raise
        self._has_sent_token_table |= core.constraint is not None
        return stream

    async def call(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        return await self._send(Call(method, list(args), kwargs, new_call_id()))

    @property
    def errored(self) -> bool:
        return self._streams.cause_of_death is not None

    @property
    def is_ready(self) -> bool:
        return self._blocking.call("is_ready")

    @property
    def num_unfinished_requests(self) -> int:
        return self._blocking.call("num_unfinished_requests")

    def on_message(self, message: messages.ToServer) -> None:
        match message:
            case messages.StepOutputs(outputs, timestamp):
                step = EngineCoreOutputs(outputs, SchedulerStats(), timestamp)
                self._streams.wake(self._outputs.process(step)[0], timestamp)
                self._outputs.take_stats()  # drop the stats, as the coordinator keeps the metrics
            case Reply():
                self._calls.resolve(message)
            case messages.EngineState(call_id, adapters, cause_of_death):
                self.adapters.added = adapters
                if cause_of_death is not None:
                    self._streams.fail_all(cause_of_death)
                self._channel.send(Reply.of_result(call_id, None))

    async def _send(self, call: Call | messages.Submit) -> Any:
        _send_call(self._channel, call)
        try:
            return (await self._calls.add(call)).unwrap()
        except asyncio.CancelledError:
            self._calls.pop(call.call_id, None)
            self._channel.send(Call("cancel", [call.call_id]))
            raise

    def _on_abort(self, state: RequestState, core_ids: list[str]) -> None:
        self._outputs.take_stats()

    def _on_end(self, state: RequestState) -> None:
        """The coordinator sees a normal end for itself, stop strings included."""
        if any(choice.finish_reason in ("abort", "error") for choice in state.choices):
            self._channel.send(Call("abort_by_core_id", [state.request.core.request_id]))


class BlockingCalls:
    """Calls from any thread, for what the coordinator answers at once."""

    def __init__(self, channel: Channel) -> None:
        self._channel, self._lock = channel, threading.Lock()

    def call(self, method: str, *args: Any, returns: Any = Any) -> Any:
        with self._lock:
            _send_call(self._channel, Call(method, list(args), call_id=new_call_id()))
            reply = self._channel.receive()
        return reply.unwrap(returns)


class RemoteStore(ResponseStore):
    def __init__(self, blocking: BlockingCalls) -> None:
        self._call = blocking.call

    def put(self, response_id: str, entry: StoredResponse) -> bool:
        return self._call("put_response", response_id, *entry)

    def get(self, response_id: str, user: str, param: str) -> StoredResponse:
        return self._call(
            "get_response", printable(response_id), user, param, returns=StoredResponse
        )

    def delete(self, response_id: str, user: str) -> None:
        self._call("delete_response", printable(response_id), user)


def _send_call(channel: Channel, call: Call | messages.Submit) -> None:
    try:
        channel.send(call)
    except (OverflowError, UnicodeError) as error:
        raise RequestError(f"The request holds a value out of range: {error}.") from None
