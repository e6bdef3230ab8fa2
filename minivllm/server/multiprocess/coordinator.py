"""The coordinator's AsyncLLM, which takes requests from API servers and sends them the outputs.

It tracks each request like one of its own, stop strings included. So metrics, traces, load
balancing and resuming see all requests in one place, and lose nothing when an API server dies.
"""

from __future__ import annotations

import asyncio
import inspect
import logging
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from minivllm.engine.async_llm import AsyncLLM
from minivllm.engine.input_processor import ProcessedRequest
from minivllm.engine.output_processor import RequestState
from minivllm.engine.request_stream import RequestStream
from minivllm.ipc.channel import Channel
from minivllm.ipc.pending import PendingCalls, new_call_id
from minivllm.ipc.rpc import NO_REPLY, Call, Reply
from minivllm.protocol.core import EngineCoreOutput, EngineCoreOutputs, TokenTable
from minivllm.server.multiprocess import messages

logger = logging.getLogger(__name__)

STALL_SECONDS = 2  # the coordinator stops waiting for an API server that is silent this long


class CoordinatorLLM(AsyncLLM):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._servers: dict[Channel, PendingCalls] = {}  # API server -> its unconfirmed states
        self._owners: dict[str, tuple[Channel, RequestStream]] = {}  # keyed by core request id
        super().__init__(*args, **kwargs)

    def attach(self, server: Channel, unconfirmed: PendingCalls) -> None:
        self._servers[server] = unconfirmed
        self._send_state(server)

    def detach(self, server: Channel) -> None:
        del self._servers[server]
        for owner, stream in list(self._owners.values()):
            if owner is server:
                stream.abort()

    async def submit_for(self, server: Channel, sent: messages.Submit) -> None:
        request = ProcessedRequest(sent.request_id, None, sent.request, sent.queued_ts)
        lora = sent.lora and self.adapters.added.get(sent.lora.lora_name, sent.lora)
        stream = await self.submit(request, lora, sent.trace_headers, sent.data_parallel_rank)
        self._owners |= dict.fromkeys(sent.request.choice_ids(), (server, stream))

    def abort_by_core_id(self, core_id: str) -> None:
        if core_id in self._owners:
            self._owners[core_id][1].abort()

    async def change_adapters(self, change: Callable[..., Awaitable[None]], *args: Any) -> None:
        """Every server must know of a change before one of them reports it to its client."""
        try:
            await change(*args)
        finally:
            if confirmations := [self._send_state(server) for server in self._servers]:
                await asyncio.wait(confirmations, timeout=STALL_SECONDS)

    def _on_step(self, step: EngineCoreOutputs, rank: int = 0) -> None:
        self._forward(step.outputs, step.timestamp)
        # Logprobs are costly to process, and only the API servers need them.
        for output in step.outputs:
            output.logprobs = None
            if output.first is not None:
                output.first.prompt_logprobs = None
        super()._on_step(step, rank)

    def _on_abort(self, state: RequestState, core_ids: list[str]) -> None:
        self._forward([EngineCoreOutput(id_, [], "abort") for id_ in core_ids], time.monotonic())
        super()._on_abort(state, core_ids)

    def _on_end(self, state: RequestState) -> None:
        for choice in state.choices:
            self._owners.pop(choice.core_id, None)
        super()._on_end(state)

    def _on_death(self) -> None:
        self._owners.clear()
        for server in self._servers:
            self._send_state(server)
        super()._on_death()

    def _forward(self, outputs: list[EngineCoreOutput], timestamp: float) -> None:
        by_server = defaultdict(list)
        for output in outputs:
            if owner := self._owners.get(output.request_id):
                by_server[owner[0]].append(output)
        for server, own in by_server.items():
            server.send(messages.StepOutputs(own, timestamp))

    def _send_state(self, server: Channel) -> asyncio.Future[Reply]:
        cause = str(self.dead_error) if self.errored else None
        server.send(state := messages.EngineState(new_call_id(), self.adapters.added, cause))
        return self._servers[server].add(state)


class ApiServerSession:
    """Answers the messages of one API server, for as long as that process lives.

    A Call runs the function of that name in `calls`, or else the engine's method. One that wants no
    reply runs at once, and the others as tasks, which the server can cancel.
    """

    def __init__(self, engine: CoordinatorLLM, calls: dict[str, Callable[..., Any]]) -> None:
        self._engine, self._calls = engine, calls | {"cancel": self._cancel}
        self._tasks: dict[int, asyncio.Task[None]] = {}  # call id -> the task that runs the call
        self._unconfirmed = PendingCalls()
        self._token_table: TokenTable | None = None

    async def serve(self, channels: list[Channel], exit_fd: int) -> None:
        """Returns when the process has exited, or has sent a message that cannot be handled."""
        loop, ended = asyncio.get_running_loop(), asyncio.Event()
        self._engine.attach(channels[0], self._unconfirmed)
        try:
            loop.add_reader(exit_fd, ended.set)
            for channel in channels:
                channel.listen(loop, partial(self._on_message, channel), ended.set)
            await ended.wait()
        finally:
            loop.remove_reader(exit_fd)
            for channel in channels:
                channel.stop_listening()
            for task in self._tasks.values():
                task.cancel()
            self._engine.detach(channels[0])

    def _on_message(self, channel: Channel, message: messages.ToCoordinator) -> None:
        match message:
            case messages.Submit(call_id, request=request):
                if constraint := request.constraint:
                    constraint.table = self._token_table = constraint.table or self._token_table
                self._tasks[call_id] = asyncio.create_task(self._answer(channel, message))
            case Call(call_id=call_id) if call_id != NO_REPLY:
                self._tasks[call_id] = asyncio.create_task(self._answer(channel, message))
            case Call():
                self._run(message)
            case Reply():
                self._unconfirmed.resolve(message)

    def _run(self, call: Call) -> Any:
        function = self._calls.get(call.method) or getattr(self._engine, call.method)
        return function(*call.args, **call.kwargs)

    def _cancel(self, call_id: int) -> None:
        if task := self._tasks.pop(call_id, None):
            task.cancel()

    async def _answer(self, channel: Channel, call: Call | messages.Submit) -> None:
        try:
            if isinstance(call, messages.Submit):
                result: Any = self._engine.submit_for(channel, call)
            else:
                result = self._run(call)
            value = await result if inspect.isawaitable(result) else result
            reply = Reply.of_result(call.call_id, value)
        except Exception as error:
            if not isinstance(error, ValueError | OverflowError | RuntimeError | TimeoutError):
                logger.exception("A call from an API server failed.")
            reply = Reply.of_error(call.call_id, error)
        self._tasks.pop(call.call_id, None)
        channel.send(reply)
