"""The image parts of a conversation: their spellings, and how a chat template is shown them."""

from __future__ import annotations

import contextlib
import uuid
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from minivllm.protocol.errors import RequestError

IMAGE_PARTS = ("image_url", "input_image", "image", "image_pil")
# Stands for an image while a message is text. No user can type it, as none knows it.
IMAGE_MARK = f"\0{uuid.uuid4().hex}\0"


class LowDetail(NamedTuple):
    source: Any


def image_source(part: Mapping[str, Any], where: str) -> Any:
    """Of a part in the form of OpenAI's two APIs, of Anthropic's, of vLLM or of transformers."""
    keys = ("image_url", "source", "image_pil", "image", "url")
    source = next((part[key] for key in keys if part.get(key) is not None), None)
    detail = part.get("detail")
    if isinstance(source, Mapping):
        detail, data = source.get("detail"), source.get("data")
        source = f"data:;base64,{data}" if isinstance(data, str) else source.get("url")
    if source is None or isinstance(source, Mapping | list | int | float):
        raise RequestError(f"An image in {where} needs a URL, or data in base64.", "messages")
    return LowDetail(source) if detail == "low" else source


def show_images(
    messages: list[dict[str, Any]], apply: Callable[[Any], str], token: str, in_text: str
) -> None:
    """Replace the marks with what the template takes, which `apply` tells from two samples."""

    def shows(content: Any, wanted: str) -> bool:
        with contextlib.suppress(Exception):
            return wanted in apply([{"role": "user", "content": content}])
        return False

    takes_parts, takes_text = shows([{"type": "image"}], token), shows("sample", "sample")
    has_images = any(IMAGE_MARK in message["content"] for message in messages)
    for message in messages:
        first, *rest = message["content"].split(IMAGE_MARK)
        if has_images and token in message["content"]:
            raise RequestError(
                f"A message has {token} in its text, which this model would take for the place "
                "of an image. Spell it another way.",
                "messages",
            )
        if takes_parts and (rest or not takes_text):
            parts = [{"type": "text", "text": first}] if first or not rest else []
            for text in rest:
                parts += [{"type": "image"}] + [{"type": "text", "text": text}] * bool(text)
            message["content"] = parts
        else:
            message["content"] = in_text.format(token).join([first, *rest])
