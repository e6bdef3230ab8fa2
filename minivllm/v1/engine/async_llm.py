"""vLLM's import path for AsyncLLM. The names are public."""

from minivllm.engine.async_llm import AsyncLLM as AsyncLLM
