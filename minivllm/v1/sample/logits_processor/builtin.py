"""vLLM's import path for a helper of custom logits processors. The name is public."""

from minivllm.protocol.logits_processor import process_dict_updates as process_dict_updates
