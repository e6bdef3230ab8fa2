"""vLLM's import path and older name for AsyncLLM. The names are public."""

from minivllm.engine.async_llm import AsyncLLM

AsyncLLMEngine = AsyncLLM

__all__ = ["AsyncLLM", "AsyncLLMEngine"]
