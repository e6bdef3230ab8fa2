"""vLLM's import path for the engine's options. The names are public."""

from minivllm.config import AsyncEngineArgs, EngineArgs

__all__ = ["AsyncEngineArgs", "EngineArgs"]
