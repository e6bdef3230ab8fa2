"""LLMEngine: the engine in the caller's process, which the caller drives step by step."""

from __future__ import annotations

import contextlib
import gc
import sys
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

from minivllm.config import EngineArgs, ModelConfig, VllmConfig
from minivllm.engine.absent import AbsentMethod, refuse_keywords
from minivllm.engine.choices import split_into_choices
from minivllm.engine.input_processor import InputProcessor, ProcessedRequest
from minivllm.engine.logs import STATUS_INTERVAL, StatusLine, configure_logging
from minivllm.engine.output_processor import OutputProcessor
from minivllm.engine.renderer import Renderer
from minivllm.protocol.errors import EngineDeadError
from minivllm.protocol.inputs import PromptType
from minivllm.protocol.outputs import RequestOutput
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
        num_modules = len(sys.modules)
        self.renderer = Renderer(vllm_config.model_config)  # before the weights: it fails sooner
        self.tokenizer = self.renderer.tokenizer
        self._core = EngineCore(vllm_config, create_executor(vllm_config))
        self._close = weakref.finalize(self, self._core.shutdown)
        self._close.atexit = False
        self.info = self._core.info
        self.vllm_config = vllm_config.settled(self.info)
        self.model_config = self.vllm_config.model_config
        self.cache_config = self.vllm_config.cache_config
        self.scheduler_config = self.vllm_config.scheduler_config
        self.input_processor = InputProcessor(self.vllm_config, self.renderer)
        self._outputs = OutputProcessor(self.renderer.vocabulary)
        self._status = StatusLine() if vllm_config.log_stats else None
        self._is_torn = False  # a change was begun and not completed
        if len(sys.modules) > num_modules:
            # Importing torch leaves cycles of frames, which reach back to this one. They would
            # keep `self`, and so the model, alive after `del`.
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
        params: SamplingParams,
        arrival_time: float | None = None,
        lora_request: None = None,
        *,
        priority: int = 0,
        **other: Any,
    ) -> None:
        """Queue a request, or raise a ValueError that says what is wrong with it."""
        refuse_keywords({"lora_request": lora_request, **other}, ["arrival_time", "priority"])
        process = self.input_processor.process
        self.add_processed([process(request_id, prompt, params, priority, arrival_time)])

    def add_processed(self, requests: Iterable[ProcessedRequest]) -> None:
        with self._changing():
            for request in requests:
                self._outputs.add(request)
                for choice in split_into_choices(request.core):
                    self._core.add_request(choice)

    def step(self) -> list[RequestOutput]:
        """Run the model once. Returns an output for each request that has one."""
        with self._changing():
            status = self._status if self._outputs.num_unfinished_requests else None
            if status is not None:
                status.begin()
            step = self._core.step()
            ready, stopped = self._outputs.process(step)
            if stopped:
                self._core.abort_requests(stopped)
            stats = self._outputs.take_stats()
            if status is not None:
                status.record(step.stats, stats)
                is_done = not self._outputs.num_unfinished_requests
                if is_done or (status.age or 0) >= STATUS_INTERVAL:
                    status.log()
            return [state.take_output() for state in ready]

    def abort_request(self, request_ids: str | Iterable[str]) -> None:
        """Drop these requests, with no further output. Unknown and finished ids are fine."""
        with self._changing():
            for state in self._outputs.find(request_ids):
                self._core.abort_requests(self._outputs.abort(state))

    def abort_all(self) -> None:
        """Drop every request, whatever state an exception has left things in."""
        self._is_torn = True
        self._core.reset()
        self._outputs = OutputProcessor(self.renderer.vocabulary)
        self._is_torn = False

    def get_num_unfinished_requests(self) -> int:
        return 0 if self._is_torn else self._outputs.num_unfinished_requests

    def has_unfinished_requests(self) -> bool:
        return self.get_num_unfinished_requests() > 0

    def reset_prefix_cache(self) -> bool:
        """Forget every cached prefix. False if running requests prevent it."""
        with self._changing():
            return self._core.reset_prefix_cache()

    def shutdown(self) -> None:
        """Free the model and the KV cache now. Deleting the engine does so too."""
        self._close()

    def get_tokenizer(self) -> Any:
        return self.renderer.get_tokenizer()

    def get_vllm_config(self) -> VllmConfig:
        return self.vllm_config

    def get_model_config(self) -> ModelConfig:
        return self.model_config

    def get_supported_tasks(self) -> tuple[str, ...]:
        return ("generate",)

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        """Ctrl-C can land between any two bytecodes, also in a handler that cleans up after it.

        So nothing is handled: a change that does not reach its end is undone by the next one.
        """
        if not self._close.alive:
            raise EngineDeadError("The engine was shut down. Make a new one.")
        if self._is_torn:
            self.abort_all()
        self._is_torn = True
        yield
        self._is_torn = False

    add_lora = AbsentMethod("LoRA")
    sleep = AbsentMethod("sleep mode")
    wake_up = AbsentMethod("sleep mode")
    collective_rpc = AbsentMethod("calls into the workers")
    get_metrics = AbsentMethod("metrics outside AsyncLLM")
