"""vLLM's import path for get_tokenizer. The names are public."""

from minivllm.engine.text.tokenizer import get_tokenizer as get_tokenizer
