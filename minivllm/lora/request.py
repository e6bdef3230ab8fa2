"""vLLM's import path for LoRARequest. The names are public."""

from minivllm.protocol.lora import LoRARequest as LoRARequest
