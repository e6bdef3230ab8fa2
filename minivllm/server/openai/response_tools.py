"""The tools of /v1/responses, as the plain functions that a chat template knows.

A namespace becomes a prefix of its tools' names, and a custom tool a function of one string.
"""

from __future__ import annotations

import functools
import json
import logging
import re
from collections.abc import Iterator
from typing import Any

from minivllm.protocol.errors import RequestError
from minivllm.server.chat_reply import as_object
from minivllm.server.hosted_tools import without_hosted
from minivllm.server.http.replies import Json

logger = logging.getLogger(__name__)

_CALL_TYPES = {
    "function": "function_call",
    "custom": "custom_tool_call",
    "tool_search": "tool_search_call",
}
_FUNCTION_FIELDS = ("description", "parameters", "output_schema", "strict", "defer_loading")
# Such a tool's own description may tell the model to write no arguments, only the text.
_HOW_TO_CALL = 'Pass the text as the one argument, "input".'


def chat_tools(tools: list[Any]) -> Iterator[tuple[Json, Json]]:
    """Each tool as a chat's function, with the fields that identify it in the item of a call."""
    for tool in without_hosted(tools, is_required=False):
        match tool:
            case {"type": "namespace", "name": str(namespace), "tools": list(members)}:
                about = tool.get("description")  # a long namespace description goes on one tool
                for function, call in map(_function, members):
                    function["name"] = flat_name(namespace, function["name"])
                    if about:
                        own = function.get("description") or ""
                        function["description"], about = f"{about}\n{own}".strip(), None
                    yield function, call | {"namespace": namespace}
            case {"type": "namespace"}:
                raise RequestError("A namespace needs a name and a list of tools.", "tools")
            case _:
                yield _function(tool)


def chat_choice(choice: str | Json, tools: list[Any]) -> str | Json:
    if isinstance(choice, str):
        without_hosted(tools, is_required=choice == "required")
        return choice
    if choice.get("type") != "allowed_tools":
        without_hosted([choice], is_required=True)
        name = _function(choice)[0]["name"]
        return {"type": "function", "function": {"name": flat_name(choice.get("namespace"), name)}}
    listed = choice.get("tools")
    if not (isinstance(listed, list) and listed):
        raise RequestError("allowed_tools needs a list of tools.", "tool_choice")
    listed = without_hosted(listed, is_required=choice.get("mode") == "required")
    allowed = [{"type": "function", "function": function} for function, _ in chat_tools(listed)]
    if not allowed:
        return "none"
    return {"type": "allowed_tools", "allowed_tools": choice | {"tools": allowed}}


def flat_name(namespace: Any, name: str) -> str:
    return f"{str(namespace).rstrip('_')}__{name}" if namespace else name


def _function(tool: Any) -> tuple[Json, Json]:
    kind = tool.get("type") if isinstance(tool, dict) else None
    if not isinstance(kind, str) or kind not in _CALL_TYPES:
        raise RequestError(
            f"minivllm has no tools of type {kind!a:.80}. Use those of type function or custom.",
            "tools",
        )
    function = {field: tool[field] for field in _FUNCTION_FIELDS if field in tool}
    if kind == "tool_search":
        return {"name": kind} | function, {"type": _CALL_TYPES[kind], "execution": "client"}
    if not isinstance(name := tool.get("name"), str):
        raise RequestError(
            f'A tool here has its name beside its type: {{"type": "{kind}", "name": ...}}.', "tools"
        )
    if kind == "custom":
        function |= _custom_fields(tool.get("format") or {"type": "text"})
        function["description"] = f"{tool.get('description') or ''} {_HOW_TO_CALL}".strip()
    return {"name": name} | function, {"type": _CALL_TYPES[kind], "name": name}


def _custom_fields(form: Any) -> Json:
    text, fields = {"type": "string", "description": "The tool's whole input, as plain text."}, {}
    match form:
        case {"type": "text"}:
            pass
        case {"type": "grammar", "syntax": "regex", "definition": str(pattern)}:
            text["pattern"], fields = f"^(?:{pattern})$", {"strict": True}
        case {"type": "grammar", "syntax": "lark", "definition": str(grammar)}:
            text["description"] += f" It must follow this Lark grammar:\n{grammar}"
            _log_lark_once()
        case _:
            raise RequestError(
                'A custom tool\'s format must be {"type": "text"}, or {"type": "grammar"} with a '
                "definition and the syntax lark or regex.",
                "tools",
            )
    schema = {"type": "object", "properties": {"input": text}, "required": ["input"]}
    return fields | {"parameters": schema}


@functools.cache
def _log_lark_once() -> None:
    """Codex sends one with every request, so a refusal would lock it out."""
    logger.warning(
        "A custom tool has a Lark grammar. It is shown to the model and not enforced, here and in "
        "later requests. A grammar with the syntax regex is enforced."
    )


class CustomInput:
    """Reads a custom tool's input out of the arguments {"input": "..."}, as they arrive."""

    _OPENING = re.compile(r'\s*\{\s*"input"\s*:\s*"')
    # Plain text, a surrogate pair, or any other escape. Nothing matches the closing quote.
    _PIECE = re.compile(r'[^"\\]+|\\u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|\\u\w{4}|\\.', re.DOTALL)
    # An escape that later text may complete, with the first half of a surrogate pair before it
    _UNFINISHED = re.compile(r"(?:\\u[dD][89abAB]\w\w)?(?:\\(?:u\w{0,3})?)?")
    _MAX_OPENING = 256

    def __init__(self) -> None:
        self._unread, self._is_open = "", False
        self._texts: list[str] = []

    def feed(self, arguments: str) -> str:
        """Add to the arguments, and return what they add to the input."""
        self._unread += arguments
        if not self._is_open:
            if not (opening := self._OPENING.match(self._unread, 0, self._MAX_OPENING)):
                return ""
            self._unread, self._is_open = self._unread[opening.end() :], True
        start, place = len(self._texts), 0
        while not self._UNFINISHED.fullmatch(self._unread, place):
            if not (piece := self._PIECE.match(self._unread, place)):
                break
            self._texts.append(_unescape(piece[0]))
            place = piece.end()
        self._unread = self._unread[place:]
        return "".join(self._texts[start:])

    def finish(self) -> tuple[str, str]:
        """What is left to send, and the whole input."""
        if self._is_open:
            # The quote that seemed to end the input was an unescaped one, if text goes on after it.
            goes_on = re.fullmatch(r'(".*)"\s*\}\s*', self._unread, re.DOTALL)
            rest = ""
            if goes_on and not re.match(r'"\s*,\s*"\w+"\s*:', self._unread):
                rest = self._PIECE.sub(lambda piece: _unescape(piece[0]), goes_on[1])
            return rest, "".join(self._texts) + rest
        # The model has given the argument another name. Anything else goes to the tool as it is.
        values = list(as_object(self._unread).values())
        text = values[0] if len(values) == 1 and isinstance(values[0], str) else self._unread
        return text, text


def _unescape(piece: str) -> str:
    try:
        return json.loads(f'"{piece}"', strict=False).encode(errors="replace").decode()
    except ValueError:  # a backslash that the model forgot to double
        return piece
