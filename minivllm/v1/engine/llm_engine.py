"""vLLM's import path for LLMEngine. The names are public."""

from minivllm.engine.llm_engine import LLMEngine as LLMEngine
