"""Rewrites a conversation into one that a chat template accepts. Text is moved, never dropped.

Each rewrite looks only at a message and its neighbors, so one turn's prompt stays a prefix of the
next. No rewrite modifies the messages that it is given.
"""

from __future__ import annotations

import hashlib
import itertools
import json
import re
from collections.abc import Sequence
from typing import Any

from minivllm.engine.text.parsing.dialect import FALLBACK, Dialect
from minivllm.engine.text.parsing.json_calls import MistralFormat
from minivllm.engine.text.parsing.tags import Json
from minivllm.engine.text.parsing.tool_format import ToolFormat

# The tool prompt for templates without tool support. It mentions no tag for tool results, because
# small models that are told of such a tag start to write it themselves.
_TOOL_PROMPT = """\
You have access to the following tools:
<tools>{tools}</tools>

If no tool is needed, answer in plain text. To call tools, reply in exactly this format:
{example}"""
_RESULT = "The tool {name} returned: {content}"
_AFTER_RESULTS = "Use this to answer me in plain text, unless you need another tool."
_SYSTEM_ROLES = ("system", "developer")


def fit(
    messages: list[Json],
    tools: Sequence[Any] | None,
    dialect: Dialect,
    parser: str | None,
    *,
    keeps_turns: bool = False,
    tools_as_text: bool = False,
) -> list[Json]:
    """Rewrite the conversation so that it uses nothing that the template's dialect lacks.

    `keeps_turns` leaves system messages, repeated roles and the text beside tool calls unchanged.
    `tools_as_text` writes tool calls and results as plain turns, even if the template supports
    them.
    """
    if not dialect.knows_developer:
        messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]

    tool_format = dialect.tool_format(parser) or FALLBACK
    needs_tool_prompt = bool(tools) and not dialect.shows_tools
    if tools_as_text or needs_tool_prompt or not dialect.shows_calls:
        has_tools = tools or any("tool_calls" in message for message in messages)
        if tools_as_text or (has_tools and not dialect.shows_tools):
            messages = _results_as_user_turns(messages)
        messages = [_calls_as_text(message, tool_format) for message in messages]
    if needs_tool_prompt:
        messages = _with_tool_prompt(messages, tools, tool_format, dialect)

    if not keeps_turns:
        messages = _fit_system_messages(messages, dialect)
        if not dialect.takes_repeated_roles:
            messages = _merge_repeated_roles(messages)
        if not dialect.shows_text_with_calls:
            messages = [each for message in messages for each in _text_before_calls(message)]

    if not dialect.takes_parallel_calls:
        messages = [each for message in messages for each in _single_calls(message)]
    if isinstance(dialect.own_format, MistralFormat):
        messages = [_with_short_ids(message) for message in messages]
    return messages


def _fit_system_messages(messages: list[Json], dialect: Dialect) -> list[Json]:
    """Turn each system message that the template cannot render into a user message, in place."""

    def as_user(message: Json) -> Json:
        return message | {"role": "user"} if message["role"] in _SYSTEM_ROLES else message

    opening = list(itertools.takewhile(lambda m: m["role"] in _SYSTEM_ROLES, messages))
    rest = messages[len(opening) :]
    if opening and not dialect.takes_several_system:
        opening = [_merged(opening) | {"role": opening[0]["role"]}]
    if not dialect.takes_system:
        opening = [as_user(message) for message in opening]
    if not dialect.takes_later_system:
        rest = [as_user(message) for message in rest]
    return opening + rest


def _merge_repeated_roles(messages: list[Json]) -> list[Json]:
    turns: list[Json] = []
    for role, run in itertools.groupby(messages, lambda message: message["role"]):
        if role in ("user", "assistant"):
            turns.append(_merged(list(run)))
        else:
            turns += run
    return turns


def _merged(messages: list[Json]) -> Json:
    merged = {key: value for message in messages for key, value in message.items()}
    for key in merged.keys() & {"content", "reasoning", "reasoning_content"}:
        merged[key] = _joined(*(m[key] for m in messages if isinstance(m.get(key), str)))
    if "tool_calls" in merged:
        merged["tool_calls"] = [call for m in messages for call in m.get("tool_calls", ())]
    return merged


def _with_tool_prompt(
    messages: list[Json], tools: Any, tool_format: ToolFormat, dialect: Dialect
) -> list[Json]:
    example = tool_format.write([("tool_name", {"argument": "value"})])
    listed = json.dumps(tools, ensure_ascii=False, default=_schema_of_function)
    tool_prompt, (first, *rest) = _TOOL_PROMPT.format(tools=listed, example=example), messages
    if first["role"] == "system":
        return [first | {"content": _joined(first["content"], tool_prompt)}, *rest]
    # A vision model's template, which takes content parts, has no real system role.
    if dialect.takes_system and "system" not in dialect.roles_with_parts:
        return [{"role": "system", "content": tool_prompt}, *messages]
    return [first | {"content": _joined(tool_prompt, first["content"])}, *rest]


def _calls_as_text(message: Json, tool_format: ToolFormat) -> Json:
    if "tool_calls" not in message:
        return message
    message = dict(message)
    calls = [(c["function"]["name"], c["function"]["arguments"]) for c in message.pop("tool_calls")]
    return message | {"content": _joined(message["content"], tool_format.write(calls))}


def _text_before_calls(message: Json) -> list[Json]:
    if "tool_calls" not in message or not message["content"].strip():
        return [message]
    text = {key: value for key, value in message.items() if key != "tool_calls"}
    return [text, {"role": message["role"], "content": "", "tool_calls": message["tool_calls"]}]


def _results_as_user_turns(messages: list[Json]) -> list[Json]:
    """Merge consecutive tool results into one user turn, with the next user message if any."""
    names: dict[Any, str] = {}  # tool names by call id
    turns, results = [], []
    for message, after in zip(messages, [*messages[1:], {"role": None}], strict=True):
        names |= {c.get("id"): c["function"]["name"] for c in message.get("tool_calls", ())}
        if message["role"] == "tool":
            name = names.get(message.get("tool_call_id"), message.get("name", "call"))
            results.append(_RESULT.format(name=name, content=message["content"]))
            if after["role"] in ("tool", "user"):
                continue
            message = {"role": "user", "content": _AFTER_RESULTS}
        turns.append(message | {"content": _joined(*results, message["content"])})
        results = []
    return turns


def _single_calls(message: Json) -> list[Json]:
    first, *others = message.get("tool_calls") or [None]
    if not others:
        return [message]
    rest = ({"role": "assistant", "content": "", "tool_calls": [call]} for call in others)
    return [message | {"tool_calls": [first]}, *rest]


def _with_short_ids(message: Json) -> Json:
    """Shorten tool call ids: Mistral's templates require exactly nine letters or digits."""

    def short(given: Any) -> str:
        is_good = re.fullmatch("[a-zA-Z0-9]{9}", text := str(given))
        return text if is_good else hashlib.sha256(text.encode()).hexdigest()[:9]

    if calls := message.get("tool_calls"):
        message = message | {"tool_calls": [c | {"id": short(c.get("id"))} for c in calls]}
    if message["role"] == "tool":
        message = message | {"tool_call_id": short(message.get("tool_call_id"))}
    return message


def _joined(*paragraphs: str) -> str:
    return "\n\n".join(filter(None, paragraphs))


def _schema_of_function(function: Any) -> Json:
    """Offline, a tool may be a Python function, as transformers allows."""
    from transformers.utils import get_json_schema

    return get_json_schema(function)
