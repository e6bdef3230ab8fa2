"""Validates a client's chat message, and normalizes its many formats into one."""

from __future__ import annotations

import itertools
import json
from collections.abc import Mapping
from typing import Any

from minivllm.engine.media.chat import IMAGE_MARK, IMAGE_PARTS, image_source
from minivllm.protocol.errors import RequestError

# The type of a content part -> the key that holds its text
_TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}


def read_message(message: Any, where: str, images: list[Any] | None) -> dict[str, Any]:
    """A copy of the message as templates expect it: string content, and parsed tool arguments."""
    if hasattr(message, "model_dump"):  # a message may be an object from the openai client
        message = message.model_dump()
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise RequestError(f"{where} must be an object with a role and content.", "messages")
    if message["role"] != "assistant" and "content" not in message:
        raise RequestError(f"{where} has no content.", "messages")
    plain = {key: value for key, value in message.items() if value is not None}
    if "reasoning" in plain:  # chat templates know `reasoning` as `reasoning_content`
        plain.setdefault("reasoning_content", plain["reasoning"])
    if plain.get("function_call"):
        raise RequestError(
            f"{where} has function_call, which is deprecated. Send tool_calls.", "messages"
        )
    content = plain.get("content", "")
    parts = content if isinstance(content, list | tuple) else [content]
    if refusal := plain.get("refusal"):  # templates render only content, so a refusal goes there
        parts = [*parts, refusal] if content else [refusal]
    texts = (_part_text(part, f"{where}.content", images) for part in parts)
    runs = itertools.groupby(texts, IMAGE_MARK.__eq__)
    plain["content"] = "".join(("" if are_images else "\n").join(run) for are_images, run in runs)
    if calls := plain.pop("tool_calls", None):
        try:
            plain["tool_calls"] = [_tool_call(call) for call in calls]
        except (TypeError, KeyError, ValueError, AttributeError, RecursionError):
            raise RequestError(
                f"Each of {where}.tool_calls must have a function, with its name and arguments.",
                "messages",
            ) from None
    return plain


def _part_text(part: Any, where: str, images: list[Any] | None) -> str:
    if isinstance(part, Mapping):
        kind = part.get("type", next((name for name in IMAGE_PARTS if name in part), "text"))
        if kind in IMAGE_PARTS and images is not None:
            images.append(image_source(part, where))
            return IMAGE_MARK
        if not isinstance(kind, str) or kind not in _TEXT_PARTS:
            raise RequestError(
                f"This engine takes no content of type {kind!a:.80}. "
                f"Send only text{'' if images is None else ' and images'} in {where}.",
                "messages",
            )
        part = part.get(_TEXT_PARTS[kind])
    if not isinstance(part, str):
        raise RequestError(f"{where} must be a string or a list of text parts.", "messages")
    return part


def _tool_call(call: Mapping[str, Any]) -> dict[str, Any]:
    arguments = call["function"].get("arguments") or {}
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except ValueError:  # arguments of a truncated reply must not fail later turns
            arguments = {"INVALID_JSON": arguments}
    if not isinstance(call["function"]["name"], str):
        raise TypeError("The name is not a string.")
    return {**call, "function": {**call["function"], "arguments": arguments}}
