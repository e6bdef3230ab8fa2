"""AsyncLLM: the engine for asyncio programs and the server, with EngineCore in its own process.

There is no background task. The event loop calls back when the core has sent a step, and that one
callback detokenizes it and wakes the readers of its requests.
"""

from __future__ import annotations

import asyncio
import itertools
import logging
from collections.abc import AsyncGenerator, Iterable, Mapping
from typing import Any

from minivllm.config import EngineArgs, ModelConfig, VllmConfig
from minivllm.engine import wire
from minivllm.engine.absent import AbsentMethod, refuse_keywords
from minivllm.engine.core_client import CoreClient
from minivllm.engine.input_processor import InputProcessor, ProcessedRequest
from minivllm.engine.logs import STATUS_INTERVAL, StatusLine, configure_logging
from minivllm.engine.metrics import Metrics
from minivllm.engine.output_processor import OutputProcessor, RequestState
from minivllm.engine.renderer import Renderer
from minivllm.protocol.core import EngineCoreOutputs, SchedulerStats, UtilityRequest, UtilityResult
from minivllm.protocol.errors import EngineDeadError
from minivllm.protocol.inputs import PromptType
from minivllm.protocol.outputs import RequestOutput
from minivllm.protocol.sampling_params import SamplingParams

logger = logging.getLogger(__name__)

_MAX_MESSAGES_PER_TURN = 16  # then the rest of the event loop gets its turn


class AsyncLLM:
    """Serves many requests at once, to one event loop at a time. Public.

    Making one blocks until the model is loaded, and needs no running loop.
    """

    def __init__(
        self, vllm_config: VllmConfig, client: CoreClient | None = None, log_requests: bool = False
    ) -> None:
        configure_logging()
        self._client = client or CoreClient(vllm_config)
        try:
            self.renderer = Renderer(vllm_config.model_config)  # while the core loads the weights
            self.info = self._client.wait_until_ready()
        except BaseException:
            self._client.shutdown()
            raise
        self.tokenizer = self.renderer.tokenizer
        self.vllm_config = vllm_config.settled(self.info)
        self.model_config = self.vllm_config.model_config
        self.input_processor = InputProcessor(self.vllm_config, self.renderer)
        self.metrics = Metrics(self.vllm_config)
        self.log_requests = log_requests
        self._outputs = OutputProcessor(self.renderer.vocabulary)
        self._status = StatusLine() if vllm_config.log_stats else None
        self._status_timer: asyncio.TimerHandle | None = None
        self._streams: dict[RequestState, RequestStream] = {}  # of unfinished requests
        self._calls: dict[int, asyncio.Future[UtilityResult | None]] = {}  # None: the core died
        self._call_ids = itertools.count()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._died = asyncio.Event()
        self._cause_of_death: str | None = None

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs, usage_context: Any = None) -> AsyncLLM:
        configure_logging()
        log_requests = getattr(engine_args, "enable_log_requests", False)
        return cls(engine_args.create_engine_config(), log_requests=log_requests)

    @classmethod
    def from_vllm_config(
        cls, vllm_config: VllmConfig, usage_context: Any = None, enable_log_requests: bool = False
    ) -> AsyncLLM:
        return cls(vllm_config, log_requests=enable_log_requests)

    async def generate(
        self,
        prompt: PromptType,
        sampling_params: SamplingParams,
        request_id: str,
        *,
        priority: int = 0,
        **other: Any,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Yield the request's outputs. Cancelling or closing the generator aborts the request."""
        stream = await self.add_request(
            request_id, prompt, sampling_params, priority=priority, **other
        )
        try:
            async for output in stream:
                yield output
        finally:
            stream.abort()

    async def add_request(
        self,
        request_id: str,
        prompt: PromptType,
        params: SamplingParams,
        arrival_time: float | None = None,
        *,
        trace_headers: Mapping[str, str] | None = None,
        priority: int = 0,
        **other: Any,
    ) -> RequestStream:
        """Check the request, raising RequestError, and start it. Ids need not be unique."""
        refuse_keywords(other, ["arrival_time", "priority"])
        arguments = (request_id, prompt, params, priority, arrival_time)
        if self.input_processor.is_slow(prompt, params):
            request = await asyncio.to_thread(self.input_processor.process, *arguments)
        else:
            request = self.input_processor.process(*arguments)
        # Nothing is awaited from here on, so a cancelled caller leaves no request without a reader.
        self._listen()
        self._raise_if_dead()
        self._client.send(wire.Add(request.core))
        state = self._outputs.add(request)
        stream = self._streams[state] = RequestStream(self, state)
        if self.log_requests:
            _log_request(request)
        return stream

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """End the requests with these ids. Their last output has the finish reason "abort"."""
        self._listen()
        for state in self._outputs.find(request_id):
            self._abort(state)

    async def reset_prefix_cache(self) -> bool:
        """Forget every cached prefix. False if running requests prevent it."""
        return await self._call("reset_prefix_cache")

    async def check_health(self) -> None:
        """Raises EngineDeadError if the core is gone."""
        self._listen()
        if self._client.process.poll() is not None:
            self._on_exit()
        self._raise_if_dead()

    async def wait_until_dead(self) -> None:
        """Returns when the core has died or was shut down."""
        self._listen()
        if self._cause_of_death is None:
            await self._died.wait()

    def shutdown(self) -> None:
        """End the core's process. Open streams raise EngineDeadError. Safe to call twice."""
        cause = "The engine was shut down."
        loop = self._loop
        if loop is not None and loop.is_running() and loop is not _running_loop():
            loop.call_soon_threadsafe(self._die, cause)  # the sockets belong to that thread
            self._client.process.kill()
            self._client.process.wait()
        else:
            self._die(cause)

    @property
    def errored(self) -> bool:
        return self._cause_of_death is not None or self._client.process.poll() is not None

    @property
    def is_running(self) -> bool:
        return not self.errored

    @property
    def is_ready(self) -> bool:
        """Whether a core is serving now."""
        return not self.errored

    @property
    def dead_error(self) -> EngineDeadError:
        """What a request raises once `errored` is true."""
        return EngineDeadError(self._cause_of_death or "EngineCore has stopped.")

    @property
    def num_unfinished_requests(self) -> int:
        return len(self._streams)

    @property
    def num_waiting_requests(self) -> int:
        """The unfinished requests that have no token yet."""
        return len(self._outputs.waiting)

    def get_tokenizer(self) -> Any:
        return self.renderer.get_tokenizer()

    async def get_vllm_config(self) -> VllmConfig:
        return self.vllm_config

    async def get_model_config(self) -> ModelConfig:
        return self.model_config

    async def get_supported_tasks(self) -> tuple[str, ...]:
        return ("generate",)

    def _listen(self) -> None:
        """Have the running loop watch the core. A script may call asyncio.run more than once."""
        loop = asyncio.get_running_loop()
        if loop is self._loop or self._cause_of_death is not None:
            return
        if self._streams and self._loop is not None and self._loop.is_running():
            raise RuntimeError(
                "AsyncLLM is serving another event loop. "
                "Reach it with asyncio.run_coroutine_threadsafe."
            )
        self._stop_listening()
        self._loop, self._died = loop, asyncio.Event()
        loop.add_reader(self._client.message_fd, self._on_messages)
        loop.add_reader(self._client.death_fd, self._on_exit)
        loop.call_soon(self._on_messages)

    def _stop_listening(self) -> None:
        if self._loop is not None and not self._loop.is_closed():
            self._loop.remove_reader(self._client.message_fd)
            self._loop.remove_reader(self._client.death_fd)
        if self._status_timer is not None:
            self._status_timer.cancel()
        self._loop = self._status_timer = None

    def _on_messages(self) -> None:
        try:
            for _ in range(_MAX_MESSAGES_PER_TURN):
                if self._cause_of_death is not None or (message := self._client.receive()) is None:
                    return
                if isinstance(message, wire.Step):
                    self._on_step(message.outputs)
                elif isinstance(message, wire.Reply):
                    _resolve(self._calls.pop(message.result.call_id), message.result)
                elif isinstance(message, wire.Failed):
                    self._die(f"EngineCore failed. {message.message}", logging.ERROR)
            asyncio.get_running_loop().call_soon(self._on_messages)
        except Exception as error:  # the loop would only log it, and every reader would hang
            logger.exception("Cannot process the core's output.")
            self._die(f"The engine failed. {type(error).__name__}: {error}")

    def _on_step(self, step: EngineCoreOutputs) -> None:
        ready, stopped = self._outputs.process(step)
        if stopped:
            self._client.send(wire.Abort(stopped))
        for state in ready:
            (self._streams[state] if state.num_open_choices else self._streams.pop(state)).wake()
        stats = self._outputs.take_stats()
        self.metrics.record(step.stats, stats)
        if self._status is not None:
            self._status.record(step.stats, stats)
            if self._status_timer is None:
                loop = asyncio.get_running_loop()
                self._status_timer = loop.call_later(STATUS_INTERVAL, self._log_status)

    def _log_status(self) -> None:
        assert self._status is not None
        self._status_timer = None
        self._status.log()

    def _abort(self, state: RequestState) -> None:
        if stream := self._streams.pop(state, None):
            self._client.send(wire.Abort(self._outputs.abort(state)))
            stream.wake()
            if self.log_requests:
                logger.info("Aborted request %r.", state.request.request_id)

    async def _call(self, method: str, *args: Any) -> Any:
        self._listen()
        self._raise_if_dead()
        call_id = next(self._call_ids)
        self._client.send(wire.Call(UtilityRequest(call_id, method, list(args))))
        reply = self._calls[call_id] = asyncio.get_running_loop().create_future()
        result = await reply
        if result is None:
            raise EngineDeadError(self._cause_of_death)
        if result.error is not None:
            raise ValueError(result.error)
        return result.result

    def _on_exit(self) -> None:
        self._on_messages()  # its last words say more than its exit status
        if self._cause_of_death is None:
            self._die(self._client.describe_exit(), logging.ERROR)

    def _die(self, cause: str, log_level: int = logging.DEBUG) -> None:
        if self._cause_of_death is not None:
            return
        logger.log(log_level, "%s", cause)
        self._cause_of_death = cause
        self._stop_listening()
        self._client.shutdown()
        for stream in self._streams.values():
            stream.wake()
        for reply in self._calls.values():
            _resolve(reply, None)
        self._streams.clear()
        self._calls.clear()
        self.metrics.record(SchedulerStats(), self._outputs.take_stats())
        self._died.set()

    def _raise_if_dead(self) -> None:
        if self._cause_of_death is not None:
            raise EngineDeadError(self._cause_of_death)

    encode = AbsentMethod("pooling models")
    add_lora = AbsentMethod("LoRA")
    sleep = AbsentMethod("sleep mode")
    wake_up = AbsentMethod("sleep mode")
    pause_generation = AbsentMethod("pausing")
    resume_generation = AbsentMethod("pausing")
    collective_rpc = AbsentMethod("calls into the workers")
    init_weight_transfer_engine = AbsentMethod("weight updates")
    update_weights = AbsentMethod("weight updates")


class RequestStream:
    """The outputs of one request, for one reader. What it has not read yet comes as one output."""

    def __init__(self, engine: AsyncLLM, state: RequestState) -> None:
        self._engine = engine
        self._state = state
        self._waiter: asyncio.Future[None] | None = None

    def __aiter__(self) -> RequestStream:
        return self

    async def __anext__(self) -> RequestOutput:
        state = self._state
        while not state.has_output:
            if not state.num_open_choices:
                raise StopAsyncIteration
            self._engine._raise_if_dead()
            loop = asyncio.get_running_loop()
            if loop is not self._engine._loop:
                self._engine._listen()
            self._waiter = loop.create_future()
            await self._waiter
        return state.take_output()

    def abort(self) -> None:
        """End every choice. Safe to call twice, and after the end."""
        self._engine._abort(self._state)

    def wake(self) -> None:
        if self._waiter is not None:
            _resolve(self._waiter, None)


def _resolve(future: asyncio.Future[Any], result: Any) -> None:
    if not future.done():  # its reader may have been cancelled
        future.set_result(result)


def _running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


def _log_request(request: ProcessedRequest) -> None:
    """Never the prompt. %r keeps a caller's line breaks out of the log."""
    logger.info(
        "Received request %r: %d prompt tokens, %r.",
        request.request_id,
        len(request.core.prompt_token_ids),
        request.core.params,
    )
