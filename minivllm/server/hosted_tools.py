"""Hosted tools, such as web search, which OpenAI and Anthropic run on their own servers.

minivllm runs no tools. Agents offer these by default and work without them, so an offer is left out
of the prompt. A request that must call one is refused. Earlier calls, which another provider ran,
become ordinary calls and results.
"""

from __future__ import annotations

import functools
import json
import logging
import re
from typing import Any

from minivllm.protocol.errors import RequestError

logger = logging.getLogger(__name__)

# How their types begin. Many end in a date.
_TYPES = re.compile(
    "web_search|web_fetch|file_search|tool_search|code_interpreter|code_execution"
    "|image_generation|programmatic_tool_calling|mcp|advisor|clock|video_read"
)


def hosted_type(tool: Any) -> str | None:
    """The type of a hosted tool, without its version. None for any other tool."""
    if not isinstance(tool, dict) or tool.get("execution") == "client":
        return None
    match = _TYPES.match(str(tool.get("type")))
    return match and match[0]


def without_hosted(tools: list[Any], is_required: bool) -> list[Any]:
    """`is_required` means that the reply must call one of these tools."""
    kinds = [kind for kind in map(hosted_type, tools) if kind]
    if kinds and is_required and len(kinds) == len(tools):
        raise RequestError(
            f"tool_choice demands a call of {kinds[0]}, a hosted tool that minivllm cannot run. "
            "Offer a tool that the client runs instead.",
            "tool_choice",
        )
    for kind in kinds:
        _log_once(kind)
    return [tool for tool in tools if not hosted_type(tool)]


def earlier_result(result: Any) -> str:
    """What a hosted tool gave, as text. The parts that only its provider can read are left out."""

    def readable(fields: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in fields.items() if not key.startswith("encrypted_")}

    if isinstance(result, str):
        return result
    return json.dumps(json.loads(json.dumps(result), object_hook=readable), ensure_ascii=False)


@functools.cache
def _log_once(kind: str) -> None:
    logger.warning(
        "A request offers %s, a hosted tool that minivllm cannot run. It is left out of this "
        "prompt and of later ones.",
        kind,
    )
