"""vLLM's import path for the prompt types. The names are public."""

from minivllm.protocol.inputs import PromptType, TextPrompt, TokensPrompt

__all__ = ["PromptType", "TextPrompt", "TokensPrompt"]
