"""vLLM's import path for custom logits processors. The names are public."""

from minivllm.protocol.logits_processor import AdapterLogitsProcessor as AdapterLogitsProcessor
from minivllm.protocol.logits_processor import BatchUpdate as BatchUpdate
from minivllm.protocol.logits_processor import LogitsProcessor as LogitsProcessor
from minivllm.protocol.logits_processor import MoveDirectionality as MoveDirectionality
from minivllm.protocol.logits_processor import RequestLogitsProcessor as RequestLogitsProcessor
