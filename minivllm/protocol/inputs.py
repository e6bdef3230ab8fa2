"""The forms that a prompt can take. The names are public."""

from __future__ import annotations

from typing import TypeAlias, TypedDict


class _Options(TypedDict, total=False):
    cache_salt: str  # only prompts with the same salt share the prefix cache


class _TokensOptions(_Options, total=False):
    prompt: str  # the text of the ids, handed back in RequestOutput.prompt


class TextPrompt(_Options):
    """Text, which the engine tokenizes. Public."""

    prompt: str


class TokensPrompt(_TokensOptions):
    """Token ids, which the engine takes as they are. Public."""

    prompt_token_ids: list[int]


PromptType: TypeAlias = str | list[int] | TextPrompt | TokensPrompt
