"""The forms that a prompt can take. The names are public."""

from __future__ import annotations

from typing import Any, NotRequired, TypeAlias, TypedDict

from minivllm.protocol.media import MediaItem


class _Options(TypedDict, total=False):
    cache_salt: str  # only prompts with the same salt share the prefix cache
    multi_modal_data: dict[str, Any]  # the "image" key holds one image or a list of images
    mm_processor_kwargs: dict[str, Any]


class TextPrompt(_Options):
    """Text, which the engine tokenizes. Public."""

    prompt: str


class TokensPrompt(_Options):
    """Token ids, which the engine takes as they are. Public."""

    prompt_token_ids: list[int]
    prompt: NotRequired[str]  # the token ids' text, which is handed back in RequestOutput.prompt
    media: NotRequired[list[MediaItem]]  # an internal field for images the API server processed


class EmbedsPrompt(_Options):
    """The embeddings of a prompt's tokens, as a tensor [tokens, hidden]. Public."""

    prompt_embeds: Any


PromptType: TypeAlias = str | list[int] | TextPrompt | TokensPrompt | EmbedsPrompt
