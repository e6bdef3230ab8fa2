"""LLMEngine: the engine in the caller's process, which the caller drives step by step."""

from __future__ import annotations

import contextlib
import functools
import gc
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

from minivllm.config import EngineArgs, VllmConfig
from minivllm.config.logs import configure_logging
from minivllm.core.control import Control
from minivllm.engine import weight_update
from minivllm.engine.absent import refuse_keywords
from minivllm.engine.adapters import Adapters
from minivllm.engine.choices import split_into_choices
from minivllm.engine.input_processor import InputProcessor, ProcessedRequest
from minivllm.engine.observability.metric_reader import Metric, read_metrics
from minivllm.engine.observability.metrics import Metrics
from minivllm.engine.observability.status_line import STATUS_INTERVAL, StatusLine
from minivllm.engine.observability.timeline import Timeline
from minivllm.engine.output_processor import OutputProcessor
from minivllm.engine.text.renderer import Renderer
from minivllm.protocol.control import check_pause_mode
from minivllm.protocol.errors import ConfigError, EngineDeadError, EngineNotReadyError, RequestError
from minivllm.protocol.inputs import PromptType
from minivllm.protocol.lora import LoRARequest
from minivllm.protocol.outputs import RequestOutput
from minivllm.protocol.pooling import PoolingParams
from minivllm.protocol.sampling_params import SamplingParams


class LLMEngine:
    """Add requests, and call `step` until none is unfinished. Public.

    An exception inside a step, such as Ctrl-C, drops every open request and leaves the engine
    usable. Use it from one thread at a time.
    """

    def __init__(self, vllm_config: VllmConfig) -> None:
        from minivllm.core.engine_core import EngineCore
        from minivllm.executor import create_executor

        configure_logging()
        parallel = vllm_config.parallel_config
        if parallel.data_parallel_size > 1:
            raise ConfigError(
                f"data_parallel_size is {parallel.data_parallel_size}, but LLM and LLMEngine run "
                "one engine. Use `minivllm serve`, `minivllm run-batch` or AsyncLLM, or give each "
                "of several processes an LLM and a part of the prompts."
            )
        self._has_worker_processes = parallel.distributed_executor_backend != "uni"
        self._timeline = Timeline(vllm_config.trace)
        num_modules = len(sys.modules)
        self.renderer = Renderer(vllm_config.model_config)  # a bad tokenizer fails before weights
        self.tokenizer = self.renderer.tokenizer
        self._core = EngineCore(vllm_config, create_executor(vllm_config))
        self._close = weakref.finalize(self, self._core.shutdown)
        self._close.atexit = False
        self._control = control = Control(self._core)
        self.model_executor = self._core.executor
        self.info = self._core.info
        self.vllm_config = vllm_config.settled(self.info)
        self.model_config = self.vllm_config.model_config
        self.cache_config = self.vllm_config.cache_config
        self.scheduler_config = self.vllm_config.scheduler_config
        self.input_processor = InputProcessor(self.vllm_config, self.renderer)
        self._outputs = OutputProcessor(self.renderer.vocabulary)
        self._metrics = Metrics(self.vllm_config, lambda: control.state)
        self._metrics.adapter_names = self._outputs.adapter_names
        self._adapters = Adapters(self.vllm_config, self._core)
        self._status = StatusLine(self._metrics, is_on=vllm_config.log_stats)
        self._is_inconsistent = False  # True while a change to the engine's state is incomplete
        self._background_rpc: threading.Thread | None = None  # runs a timed collective_rpc
        if len(sys.modules) > num_modules:
            # Importing torch leaves frame cycles that would keep the model alive after `del llm`.
            gc.collect()

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs, usage_context: Any = None) -> LLMEngine:
        configure_logging()
        return cls(engine_args.create_engine_config(offline=True))

    @classmethod
    def from_vllm_config(cls, vllm_config: VllmConfig, usage_context: Any = None) -> LLMEngine:
        return cls(vllm_config)

    def add_request(
        self,
        request_id: str,
        prompt: PromptType,
        params: SamplingParams | PoolingParams,
        arrival_time: float | None = None,
        lora_request: LoRARequest | None = None,
        *,
        priority: int = 0,
        **other: Any,
    ) -> None:
        """Queue a request, or raise a ValueError that says what is wrong with it."""
        refuse_keywords(other, ["arrival_time", "lora_request", "priority"])
        request = self.input_processor.process(request_id, prompt, params, priority, arrival_time)
        if lora_request is not None:
            request.use_adapter(lora_request, self.adapters.get(lora_request))
        self.add_processed([request])

    def add_processed(self, requests: Iterable[ProcessedRequest]) -> None:
        if self._has_worker_processes:
            from minivllm.engine.supervision.wire import check_sendable

            for request in (requests := list(requests)):
                check_sendable(request.core.params)
        with self._changing():
            for request in requests:
                self._outputs.add(request)
                for choice in split_into_choices(request.core):
                    self._core.add_request(choice)

    def step(self) -> list[RequestOutput]:
        """Run the model once. Returns an output for each request that has one.

        A pooling model's outputs are PoolingRequestOutputs.
        """
        self._call(self._control.refresh)  # a trainer may have changed the weights directly
        if self._control.state.is_blocked and self.has_unfinished_requests():
            raise EngineNotReadyError(self._control.state.why_blocked())
        with self._changing():
            if self._outputs.num_unfinished_requests:
                self._status.begin()
            step = self._control.step()
            ready, stopped = self._outputs.process(step)
            if stopped:
                self._core.abort_requests(stopped)
            stats = self._outputs.take_stats()
            self._metrics.replicas[0].record(step.stats, stats)
            self._timeline.record(step, stats)
            if not self._outputs.num_unfinished_requests or self._status.age >= STATUS_INTERVAL:
                self._status.log()
            return [state.take_output() for state in ready]

    def abort_request(self, request_ids: str | Iterable[str]) -> None:
        """Drop these requests, with no further output. Unknown and finished ids are fine."""
        with self._changing():
            for state in self._outputs.find(request_ids):
                self._core.abort_requests(self._outputs.abort(state))

    def abort_all(self) -> None:
        """Drop every request, whatever state an exception has left things in."""
        self._join_background_rpc()
        self._is_inconsistent = True
        self._core.reset()
        self._outputs = OutputProcessor(self.renderer.vocabulary)
        self._metrics.adapter_names = self._outputs.adapter_names
        self._is_inconsistent = False

    def get_num_unfinished_requests(self) -> int:
        return 0 if self._is_inconsistent else self._outputs.num_unfinished_requests

    def has_unfinished_requests(self) -> bool:
        return self.get_num_unfinished_requests() > 0

    def reset_prefix_cache(
        self, reset_running_requests: bool = False, reset_connector: bool = False
    ) -> bool:
        """Evict every cached prefix. False while requests run, unless those are reset too."""
        return self._call(self._control.reset_prefix_cache, reset_running_requests, reset_connector)

    # Methods for RL training loops, described in docs/rl.md.

    def sleep(self, level: int = 1, mode: str = "abort") -> None:
        check_pause_mode(mode, level)
        if mode == "wait" and self.has_unfinished_requests():
            raise RequestError("Only you can step this engine. Do so until it is idle.", "mode")
        if mode == "abort" and self.has_unfinished_requests():
            self.abort_all()
        self._call(self._control.sleep, level)

    def wake_up(self, tags: Sequence[str] | None = None) -> None:
        self._call(self._control.wake_up, tags)

    def is_sleeping(self) -> bool:
        return bool(self._control.state.asleep)

    def start_weight_update(self) -> None:
        self._call(self._control.start_weight_update)

    def update_weights(self, weights: Any) -> None:
        update = weight_update.read_update(weights)
        if isinstance(update, str):
            self.collective_rpc("reload_weights", args=[update])
        elif self._has_worker_processes and not isinstance(update, bytes):
            self._call(self._control.expect_weights, weight_update.shapes_of(update))
            for data in weight_update.serialized(update):
                self._call(self._control.write_weights, data)
        else:
            self._call(self._control.write_weights, update)

    def finish_weight_update(self, weight_version: str | None = None) -> None:
        self._call(self._control.finish_weight_update, weight_version)

    def get_weight_version(self) -> str:
        return self._control.state.weight_version

    def collective_rpc(
        self,
        method: str | Callable[..., Any],
        timeout: float | None = None,
        args: Sequence[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
    ) -> list[Any]:
        """After `timeout` seconds, raises TimeoutError. The next use waits for the call to end."""
        call = functools.partial(self._control.call_workers, method, args or (), {**(kwargs or {})})
        if timeout is None:
            return self._call(call)
        result: Future[list[Any]] = Future()

        def run() -> None:
            try:
                result.set_result(call())
            except BaseException as error:
                result.set_exception(error)

        deadline = time.monotonic() + timeout
        if self._join_background_rpc(timeout):
            with self._changing():
                self._background_rpc = threading.Thread(
                    target=run, name="collective_rpc", daemon=True
                )
                self._background_rpc.start()
            if self._join_background_rpc(deadline - time.monotonic()):
                return result.result()
        raise TimeoutError(
            f"collective_rpc did not end in {timeout:g} s. The workers are still busy."
        )

    def apply_model(self, func: Callable[[Any], Any]) -> list[Any]:
        return self._call(self._control.collective_rpc, "apply_model", func)

    def get_metrics(self) -> list[Metric]:
        stats = self._outputs.take_stats()
        self._metrics.replicas[0].record(self._core.scheduler.take_stats(), stats)
        self._timeline.record(None, stats)
        return read_metrics(self._metrics.collect())

    def add_lora(self, lora_request: LoRARequest) -> bool:
        """Load the adapter now. Later changes to its files count only if it is added again."""
        self.adapters.load(lora_request)
        return True

    def remove_lora(self, lora_id: int) -> bool:
        """Open requests still finish with the adapter. False if there is no such adapter."""
        return self.adapters.remove(lora_id)

    def pin_lora(self, lora_id: int) -> bool:
        """Never evict this adapter from memory. False if there is no such adapter."""
        return self.adapters.pin(lora_id)

    def list_loras(self) -> set[int]:
        return self.adapters.ids()

    @property
    def adapters(self) -> Adapters:
        # Loading happens outside `_changing`, so that a bad adapter does not drop open requests.
        with self._changing():
            return self._adapters

    def shutdown(self) -> None:
        """Free the model and the KV cache now. Deleting the engine does so too."""
        self._join_background_rpc()
        self._close()
        self._timeline.close()

    def get_tokenizer(self) -> Any:
        return self.renderer.get_tokenizer()

    def get_supported_tasks(self) -> tuple[str, ...]:
        return self.model_config.supported_tasks

    def _call(self, method: Callable[..., Any], *args: Any) -> Any:
        """Call a control method. If it raises, the open requests are kept."""
        with self._changing():
            try:
                return method(*args)
            except Exception:
                self._is_inconsistent = False
                raise

    def _join_background_rpc(self, timeout: float | None = None) -> bool:
        """False at the timeout. A worker's method cannot be interrupted, or run beside a step."""
        if self._background_rpc is not None:
            self._background_rpc.join(timeout)
            if self._background_rpc.is_alive():
                return False
            self._background_rpc = None
        return True

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        """Wraps each change to the engine's state. After an interrupted one, the next resets all.

        There is no `except`, as Ctrl-C can land between any two bytecodes, also in a handler.
        """
        if not self._close.alive:
            raise EngineDeadError("The engine was shut down. Make a new one.")
        self._join_background_rpc()
        if self._is_inconsistent:
            self.abort_all()
        self._is_inconsistent = True
        yield
        self._is_inconsistent = False
