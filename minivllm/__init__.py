"""minivllm: a small, fast LLM inference engine with vLLM's interface. These names are public.

Each is imported on first use, so `import minivllm` loads neither torch nor transformers.
"""

import importlib
from typing import TYPE_CHECKING, Any

from minivllm.version import __version__ as __version__

_NAMES = {
    "config": ["AsyncEngineArgs", "EngineArgs"],
    "config.model_registry": ["ModelRegistry"],
    "engine.pooling_outputs": [
        "ClassificationOutput",
        "ClassificationRequestOutput",
        "EmbeddingOutput",
        "EmbeddingRequestOutput",
        "PoolingOutput",
        "PoolingRequestOutput",
        "ScoringOutput",
        "ScoringRequestOutput",
    ],
    "engine.async_llm_engine": ["AsyncLLM", "AsyncLLMEngine"],
    "engine.llm_engine": ["LLMEngine"],
    "entrypoints.llm": ["LLM"],
    "protocol.errors": ["ConfigError", "EngineDeadError", "EngineNotReadyError", "RequestError"],
    "protocol.inputs": ["EmbedsPrompt", "PromptType", "TextPrompt", "TokensPrompt"],
    "protocol.outputs": ["CompletionOutput", "RequestOutput"],
    "protocol.pooling": ["PoolingParams"],
    "protocol.sampling_params": ["SamplingParams"],
}
_MODULE_OF = {name: module for module, names in _NAMES.items() for name in names}

if TYPE_CHECKING:
    from minivllm.config import AsyncEngineArgs as AsyncEngineArgs
    from minivllm.config import EngineArgs as EngineArgs
    from minivllm.config.model_registry import ModelRegistry as ModelRegistry
    from minivllm.engine.async_llm_engine import AsyncLLM as AsyncLLM
    from minivllm.engine.async_llm_engine import AsyncLLMEngine as AsyncLLMEngine
    from minivllm.engine.llm_engine import LLMEngine as LLMEngine
    from minivllm.entrypoints.llm import LLM as LLM
    from minivllm.inputs import *  # noqa: F403
    from minivllm.outputs import *  # noqa: F403
    from minivllm.protocol.errors import ConfigError as ConfigError
    from minivllm.protocol.errors import EngineDeadError as EngineDeadError
    from minivllm.protocol.errors import EngineNotReadyError as EngineNotReadyError
    from minivllm.protocol.errors import RequestError as RequestError
    from minivllm.protocol.pooling import PoolingParams as PoolingParams
    from minivllm.protocol.sampling_params import SamplingParams as SamplingParams
else:  # the lazy imports are hidden from type checkers, which would otherwise accept any name
    __all__ = sorted(_MODULE_OF)

    def __getattr__(name: str) -> Any:
        if name not in _MODULE_OF:
            raise AttributeError(f"module 'minivllm' has no attribute {name!r}")
        return getattr(importlib.import_module(f"minivllm.{_MODULE_OF[name]}"), name)

    def __dir__() -> list[str]:
        return sorted([*globals(), *_MODULE_OF])
