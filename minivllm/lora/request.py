"""vLLM's import path for LoRARequest. The names are public."""

from minivllm.engine.absent import LoRARequest

__all__ = ["LoRARequest"]
