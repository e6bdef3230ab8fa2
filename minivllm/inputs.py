"""vLLM's import path for the prompt types. The names are public."""

from minivllm.protocol.inputs import EmbedsPrompt, PromptType, TextPrompt, TokensPrompt

__all__ = ["EmbedsPrompt", "PromptType", "TextPrompt", "TokensPrompt"]
