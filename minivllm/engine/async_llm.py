"""AsyncLLM: the engine for asyncio programs and the server, with EngineCore in its own process.

There is no background task. The event loop calls back when the core has sent a step, and that one
callback detokenizes it and wakes the readers of its requests.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
from collections.abc import AsyncGenerator, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from minivllm.config import EngineArgs, VllmConfig
from minivllm.config.async_engine_args import AsyncConfig
from minivllm.config.logs import configure_logging
from minivllm.engine import weight_update
from minivllm.engine.absent import refuse_keywords
from minivllm.engine.adapters import AsyncAdapters
from minivllm.engine.input_processor import InputProcessor, ProcessedRequest
from minivllm.engine.observability.metric_reader import Metric, read_metrics
from minivllm.engine.observability.metrics import Metrics
from minivllm.engine.observability.recent import Recent
from minivllm.engine.observability.snapshot import take_snapshot
from minivllm.engine.observability.status_line import StatusLine
from minivllm.engine.observability.timeline import Timeline
from minivllm.engine.observability.tracing import Tracer
from minivllm.engine.output_processor import OutputProcessor, RequestState
from minivllm.engine.pause import PauseController
from minivllm.engine.pooling_outputs import PoolingOutput, PoolingRequestOutput
from minivllm.engine.request_stream import OpenStreams, RequestStream
from minivllm.engine.supervision.core_client import Fault
from minivllm.engine.supervision.launch import Cores, start_cores
from minivllm.engine.supervision.replicas import Replicas
from minivllm.engine.supervision.scaling import Scaler
from minivllm.engine.supervision.supervisor import CorePhase, Supervisor, SupervisorEvents
from minivllm.engine.supervision.wire import check_sendable
from minivllm.engine.text.renderer import Renderer
from minivllm.protocol.control import check_pause_mode
from minivllm.protocol.core import EngineCoreOutputs, EngineInfo, SchedulerStats
from minivllm.protocol.errors import EngineDeadError, RequestError
from minivllm.protocol.inputs import PromptType
from minivllm.protocol.lora import LoRARequest
from minivllm.protocol.outputs import RequestOutput
from minivllm.protocol.pooling import PoolingParams
from minivllm.protocol.sampling_params import SamplingParams

logger = logging.getLogger(__name__)


class AsyncLLM:
    """Serves many requests at once, to one event loop at a time. Public.

    The constructor blocks until the model is loaded, and needs no running loop.
    """

    def __init__(
        self, vllm_config: VllmConfig, cores: Cores | None = None, log_requests: bool = False
    ) -> None:
        configure_logging()
        config = AsyncConfig(**vars(vllm_config))  # a config from EngineArgs gains async defaults
        cores = cores or start_cores(config)
        try:
            endpoint = config.otlp_traces_endpoint
            self._tracer = Tracer(endpoint, config.model_config) if endpoint else None
            self._timeline = Timeline(config.trace)
            self.renderer, self.infos = _load(cores, config)  # `infos` is indexed by replica rank
        except BaseException:
            cores.shutdown()
            raise
        self.info = self.infos[0]
        self.tokenizer = self.renderer.tokenizer
        # A restarted core must have the same capacity, as open requests were admitted under it.
        self.vllm_config = config.settled(self.info)
        self.model_config = self.vllm_config.model_config
        self.input_processor = InputProcessor(self.vllm_config, self.renderer)
        self.metrics = Metrics(self.vllm_config, lambda: self._core.state)
        self.log_requests = log_requests or config.enable_log_requests
        self._outputs = OutputProcessor(self.renderer.vocabulary)
        self._recent = Recent()
        self._status = StatusLine(self.metrics, is_on=config.log_stats)
        self._streams = OpenStreams(self._outputs, self._on_abort, self._on_end, self._listen)
        self._died = asyncio.Event()
        events = SupervisorEvents(self._on_step, self._on_restart, self._on_death)
        self._core = self._supervise(cores, events)
        self._scaler = Scaler(
            config, self.infos, lambda: self._as_replicas(cores, events), self._on_resize
        )
        self._pauses = PauseController(self._core, self._call, self._streams)
        standing_calls = self._core.standing_calls
        self.adapters = AsyncAdapters(self.vllm_config, self.info, self._call, standing_calls)
        self.metrics.adapter_names = self._outputs.adapter_names
        if self.model_config.pooling:
            self.metrics.open_requests = self._open_requests

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs, usage_context: Any = None) -> AsyncLLM:
        configure_logging()
        return cls(engine_args.create_engine_config())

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
        lora_request: LoRARequest | None = None,
        priority: int = 0,
        **other: Any,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Yield the request's outputs. Cancelling or closing the generator aborts the request."""
        stream = await self.add_request(
            request_id, prompt, sampling_params, None, lora_request, priority=priority, **other
        )
        try:
            async for output in stream:
                yield output
        finally:
            stream.abort()

    async def encode(
        self,
        prompt: PromptType,
        pooling_params: PoolingParams,
        request_id: str,
        lora_request: LoRARequest | None = None,
        *,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        **other: Any,
    ) -> AsyncGenerator[PoolingRequestOutput[PoolingOutput], None]:
        """Like `generate`, with one output. A request that fails or is aborted raises."""
        params = self.input_processor.pooling.checked_params(pooling_params, tokenization_kwargs)
        stream = await self.add_request(request_id, prompt, params, None, lora_request, **other)
        try:
            output: Any = await anext(stream)
            yield output.checked()
        finally:
            stream.abort()

    async def add_request(
        self,
        request_id: str,
        prompt: PromptType,
        params: SamplingParams | PoolingParams,
        arrival_time: float | None = None,
        lora_request: LoRARequest | None = None,
        *,
        trace_headers: Mapping[str, str] | None = None,
        priority: int = 0,
        data_parallel_rank: int | None = None,
        **other: Any,
    ) -> RequestStream:
        """Start the request, or raise RequestError if it is invalid. Ids need not be unique."""
        refuse_keywords(other, ["arrival_time", "lora_request", "priority", "trace_headers"])
        request = await self.input_processor.process_async(
            request_id, prompt, params, priority, arrival_time
        )
        return await self.submit(request, lora_request, trace_headers, data_parallel_rank)

    async def submit(
        self,
        request: ProcessedRequest,
        lora_request: LoRARequest | None,
        trace_headers: Mapping[str, str] | None,
        rank: int | None,
    ) -> RequestStream:
        check_sendable(request.core.params)
        if rank is not None and (type(rank) is not int or not 0 <= rank < len(self.infos)):
            raise RequestError(
                f"data_parallel_rank must be from 0 to {len(self.infos) - 1}, got {rank!r:.40}.",
                "data_parallel_rank",
            )
        if lora_request is not None:
            request.use_adapter(lora_request, await self.adapters.get(lora_request))
        await self._pauses.wait_for_drains()
        # Nothing is awaited from here on, so a cancelled caller leaves no request without a reader.
        self._listen()
        self._streams.raise_if_dead()
        self._pauses.check_weights_will_come()
        state = self._outputs.add(request)
        stream = self._streams.open(state)
        self._core.add(state, rank)
        self._recent.record_queue(self._outputs.num_open_choices)
        if self._tracer is not None:
            self._tracer.start(state, trace_headers or {})
        if self.log_requests:  # Prompts are never logged. %r escapes an id's line breaks.
            facts = request.request_id, len(request.core.prompt_token_ids), request.core.params
            logger.info("Received request %r: %d prompt tokens, %r.", *facts)
        return stream

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """End the requests with these ids. Their last output has the finish reason "abort"."""
        self._listen()
        for state in self._outputs.find(request_id):
            self._streams.abort(state)

    async def reset_prefix_cache(
        self, reset_running_requests: bool = False, reset_connector: bool = False
    ) -> bool:
        """Evict every cached prefix. False while requests run, unless those are reset too."""
        return await self._call("reset_prefix_cache", reset_running_requests, reset_connector)

    async def flush_to_disk(self) -> None:
        """Wait until pending KV blocks and weights are on disk. `shutdown` would drop them."""
        if self.vllm_config.writes_to_disk and not self.errored:
            with contextlib.suppress(EngineDeadError):
                await self._call("flush_to_disk")

    async def scale_elastic_ep(
        self, new_data_parallel_size: int, drain_timeout: float = 120
    ) -> int:
        """Add or remove replicas while requests go on, and return their number.

        `drain_timeout` bounds the wait, in seconds, for a replica that stays to be serving.
        """
        await self.check_health()
        await self._scaler.scale(self._core, new_data_parallel_size, drain_timeout)
        return new_data_parallel_size

    async def is_scaling_elastic_ep(self) -> bool:
        return self._scaler.is_scaling

    # Methods for RL training loops, described in docs/rl.md.

    async def pause_generation(
        self,
        *,
        mode: str = "abort",
        wait_for_inflight_requests: bool = False,
        clear_cache: bool = True,
    ) -> None:
        mode = "wait" if wait_for_inflight_requests else mode
        check_pause_mode(mode)
        await self.check_health()
        await self._pauses.pause(mode, "pause", clear_cache)

    async def resume_generation(self) -> None:
        await self._call("resume")

    async def is_paused(self) -> bool:
        return self._core.state.is_paused

    async def sleep(self, level: int = 1, mode: str = "abort") -> None:
        check_pause_mode(mode, level)
        await self.check_health()
        await self._pauses.pause(mode, "sleep", level)

    async def wake_up(self, tags: Sequence[str] | None = None) -> None:
        await self._call("wake_up", tags)

    async def is_sleeping(self) -> bool:
        return bool(self._core.state.asleep)

    async def init_weight_transfer_engine(self, request: Any = None) -> None:
        weight_update.check_transfer(request)

    async def start_weight_update(self) -> None:
        await self._call("start_weight_update")

    async def update_weights(self, weights: Any) -> None:
        update = weight_update.read_update(weights)
        if isinstance(update, str):
            await self.collective_rpc("reload_weights", args=[update])
        elif isinstance(update, bytes):
            await self._call("write_weights", update)
        else:
            await self._pauses.send_tensors(update)

    async def finish_weight_update(self, weight_version: str | None = None) -> None:
        await self._call("finish_weight_update", weight_version)

    async def get_weight_version(self) -> str:
        return self._core.state.weight_version

    async def collective_rpc(
        self,
        method: str,
        timeout: float | None = None,
        args: Sequence[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
    ) -> list[Any]:
        if not isinstance(method, str):
            raise RequestError(
                "A function would have to be pickled to reach the core's process. Make it a "
                "method of a --worker-extension-cls, and give its name.",
                "method",
            )
        call = self._call("call_workers", method, list(args or ()), dict(kwargs or {}))
        return await asyncio.wait_for(call, timeout)

    async def call(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        """Await one of these methods by its name, as the server does through EngineClient."""
        return await getattr(self, method)(*args, **kwargs)

    def get_metrics(self) -> list[Metric]:
        return read_metrics(self.metrics.collect())

    async def dashboard_snapshot(self) -> dict[str, Any]:
        self._listen()
        return await take_snapshot(self._core, self.infos, self._recent)

    async def add_lora(self, lora_request: LoRARequest) -> bool:
        """Load the adapter now. Later changes to its files count only if it is added again."""
        await self.adapters.load(lora_request)
        return True

    async def remove_lora(self, lora_id: int) -> bool:
        """Open requests still finish with the adapter. False if there is no such adapter."""
        return await self.adapters.remove(lora_id)

    async def pin_lora(self, lora_id: int) -> bool:
        """Never evict this adapter from memory. False if there is no such adapter."""
        return await self.adapters.pin(lora_id)

    async def list_loras(self) -> set[int]:
        return self.adapters.ids()

    async def check_health(self) -> None:
        """Raises EngineDeadError if the engine is dead for good. A restart does not count."""
        self._listen()
        self._streams.raise_if_dead()

    async def wait_until_dead(self) -> None:
        """Returns when the core has died once too often, or the engine was shut down."""
        self._listen()
        if not self.errored:
            await self._died.wait()

    def shutdown(self) -> None:
        """End the core's process. Open streams raise EngineDeadError. Safe to call twice."""
        self._core.shutdown()
        self._scaler.shutdown()
        self._timeline.close()

    @property
    def errored(self) -> bool:
        return self._core.phase is CorePhase.DEAD

    @property
    def is_running(self) -> bool:
        return not self.errored

    @property
    def is_ready(self) -> bool:
        """False while the engine restarts or sleeps (requests then wait), or lacks weights."""
        state = self._core.state
        return self._core.phase is CorePhase.SERVING and not (state.asleep or state.weights.missing)

    @property
    def dead_error(self) -> EngineDeadError:
        """What a request raises once `errored` is true."""
        return EngineDeadError(self._core.cause_of_death)

    @property
    def num_unfinished_requests(self) -> int:
        return len(self._streams.by_request)

    @property
    def num_waiting_requests(self) -> int:
        """The unfinished requests that have no token yet."""
        return 0 if self.errored else len(self._outputs.waiting)

    def get_tokenizer(self) -> Any:
        return self.renderer.get_tokenizer()

    async def get_supported_tasks(self) -> tuple[str, ...]:
        return self.model_config.supported_tasks

    async def is_tracing_enabled(self) -> bool:
        return self._tracer is not None

    def _supervise(self, cores: Cores, events: SupervisorEvents) -> Supervisor | Replicas:
        if cores.is_single:
            return Supervisor(cores.clients[0], self.vllm_config, events)
        return Replicas(cores, self.infos, events)

    def _as_replicas(self, cores: Cores, events: SupervisorEvents) -> Replicas:
        if not isinstance(self._core, Replicas):
            self._core = self._pauses.core = Replicas(cores, self.infos, events, self._core)
        return self._core

    def _on_resize(self) -> None:
        parallel = replace(self.vllm_config.parallel_config, data_parallel_size=len(self.infos))
        self.vllm_config = replace(self.vllm_config, parallel_config=parallel)
        self.metrics.resize(self.vllm_config)

    def _listen(self) -> None:
        """Have the running loop watch the core. A script may call asyncio.run more than once."""
        loop, before = asyncio.get_running_loop(), self._core.loop
        if loop is before or self.errored:
            return
        if self._streams.by_request and before is not None and before.is_running():
            raise RuntimeError(
                "AsyncLLM is serving another event loop. "
                "Reach it with asyncio.run_coroutine_threadsafe."
            )
        self._status.stop_timer()
        self._died = asyncio.Event()
        self._core.listen(loop)

    def _open_requests(self) -> dict[int, int]:
        core = self._core
        return {
            each.rank: each.num_requests
            for each in (core.supervisors if isinstance(core, Replicas) else [core])
            if each.phase is CorePhase.SERVING and not core.state.is_blocked
        }

    def _on_step(self, step: EngineCoreOutputs, rank: int) -> None:
        ready, stopped = self._outputs.process(step)
        stats = self._outputs.take_stats()
        if stopped:
            self._core.abort(stopped)
        self._streams.wake(ready, step.timestamp)
        self.metrics.replicas[rank].record(step.stats, stats)
        self._timeline.record(step, stats, rank)
        self._recent.record(step, stats, rank)
        self._recent.record_queue(self._outputs.num_open_choices)
        self._status.start_timer(self._core.loop, step.duration)

    def _on_abort(self, state: RequestState, core_ids: list[str]) -> None:
        self._core.abort(core_ids)
        self._recent.record_queue(self._outputs.num_open_choices)
        if isinstance(self._core, Replicas):  # the aborted request's replica may not step next
            stats = self._outputs.take_stats()
            self.metrics.replicas[self._core.rank_of(state)].record_ends(stats)
            self._timeline.record(None, stats)
            self._recent.record_ends(stats)
        if self.log_requests:
            logger.info("Aborted request %r.", state.request.request_id)

    def _on_end(self, state: RequestState) -> None:
        self._core.remove(state)
        if self._tracer is not None:
            self._tracer.end(state)

    async def _call(self, method: str, *args: Any) -> Any:
        await self.check_health()
        return await self._core.call(method, *args)

    def _on_restart(self, fault: Fault, rank: int) -> None:
        self.metrics.replicas[rank].restarts[fault.kind] += 1
        self._recent.totals["restarts"] += 1
        self._pauses.num_restarts += 1

    def _on_death(self) -> None:
        self._status.stop_timer()
        self._recent.totals["failed"] += self.num_unfinished_requests
        self._recent.record_queue(0)
        self._streams.fail_all(str(self.dead_error))
        for replica in self.metrics.replicas:
            replica.record(SchedulerStats(), self._outputs.take_stats())
        self._died.set()
        if self._tracer is not None:
            self._tracer.shutdown(str(self.dead_error))


def _load(cores: Cores, config: AsyncConfig) -> tuple[Renderer, list[EngineInfo]]:
    """Load the tokenizer while the cores load the weights. Raises the first failure."""
    thread = ThreadPoolExecutor(1)
    renderer = thread.submit(Renderer, config.model_config)
    thread.shutdown(wait=False)

    def check() -> None:
        if renderer.done():
            renderer.result()

    infos = cores.wait_until_ready(check)
    return renderer.result(), infos
