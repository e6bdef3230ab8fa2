"""The forms that a prompt can take. The names are public."""

from __future__ import annotations

from typing import Any, TypeAlias, TypedDict

from minivllm.protocol.media import MediaItem


class _Options(TypedDict, total=False):
    cache_salt: str  # only prompts with the same salt share the prefix cache
    multi_modal_data: dict[str, Any]  # {"image": one, or a list}
    mm_processor_kwargs: dict[str, Any]


class _TokensOptions(_Options, total=False):
    prompt: str  # the text of the ids, handed back in RequestOutput.prompt
    media: list[MediaItem]  # not public: images that the API server has processed


class TextPrompt(_Options):
    """Text, which the engine tokenizes. Public."""

    prompt: str


class TokensPrompt(_TokensOptions):
    """Token ids, which the engine takes as they are. Public."""

    prompt_token_ids: list[int]


class EmbedsPrompt(_Options):
    """The embeddings of a prompt's tokens, as a tensor [tokens, hidden]. Public."""

    prompt_embeds: Any


PromptType: TypeAlias = str | list[int] | TextPrompt | TokensPrompt | EmbedsPrompt
