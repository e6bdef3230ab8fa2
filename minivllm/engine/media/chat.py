"""Image parts in chat messages: the accepted formats, and how a chat template receives them."""

from __future__ import annotations

import uuid
from collections.abc import Mapping
from typing import Any, NamedTuple

from minivllm.protocol.errors import RequestError

IMAGE_PARTS = ("image_url", "input_image", "image", "image_pil")
# The placeholder for an image in a message's text. It is random, so that no user can type it.
IMAGE_MARK = f"\0{uuid.uuid4().hex}\0"


class LowDetail(NamedTuple):
    source: Any


def image_source(part: Mapping[str, Any], where: str) -> Any:
    """The URL or data of an image part from OpenAI, Anthropic, vLLM or transformers."""
    keys = ("image_url", "source", "image_pil", "image", "url")
    source = next((part[key] for key in keys if part.get(key) is not None), None)
    detail = part.get("detail")
    if isinstance(source, Mapping):
        detail, data = source.get("detail"), source.get("data")
        source = f"data:;base64,{data}" if isinstance(data, str) else source.get("url")
    if source is None or isinstance(source, Mapping | list | int | float):
        raise RequestError(f"An image in {where} needs a URL, or data in base64.", "messages")
    return LowDetail(source) if detail == "low" else source


def as_parts(content: str) -> list[dict[str, str]]:
    """Split a message's text at its image placeholders, into the content parts of a template."""
    first, *rest = content.split(IMAGE_MARK)
    parts = [{"type": "text", "text": first}] if first or not rest else []
    for text in rest:
        parts.append({"type": "image"})
        if text:
            parts.append({"type": "text", "text": text})
    return parts
