"""EngineClient: what the server needs of an engine.

AsyncLLM is one. With `--api-server-count`, each API server has a RemoteLLM instead.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Protocol

from minivllm.config import ModelConfig
from minivllm.config.async_engine_args import AsyncConfig
from minivllm.engine.input_processor import InputProcessor, ProcessedRequest
from minivllm.engine.request_stream import RequestStream
from minivllm.engine.text.renderer import Renderer
from minivllm.protocol.core import EngineInfo
from minivllm.protocol.lora import LoRARequest


class LoadedAdapters(Protocol):
    added: dict[str, LoRARequest]  # the LoRA adapters that requests can name, by name


class EngineClient(Protocol):
    vllm_config: AsyncConfig
    model_config: ModelConfig
    info: EngineInfo  # the engine info of replica 0
    infos: list[EngineInfo]  # the engine info of each replica
    renderer: Renderer
    tokenizer: Any  # the tokenizer is None with --skip-tokenizer-init
    input_processor: InputProcessor

    async def submit(
        self,
        request: ProcessedRequest,
        lora_request: LoRARequest | None,
        trace_headers: Mapping[str, str] | None,
        rank: int | None,
    ) -> RequestStream:
        """Start a request that `input_processor` has made. `rank` pins it to a replica."""

    async def call(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        """Await a method of the AsyncLLM, in whichever process that is. Takes plain data."""

    @property
    def adapters(self) -> LoadedAdapters: ...

    @property
    def errored(self) -> bool:
        """Whether the engine is dead for good. A restart does not count."""

    @property
    def is_ready(self) -> bool: ...

    @property
    def num_unfinished_requests(self) -> int: ...
