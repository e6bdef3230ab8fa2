"""Qwen3-Coder's tool format, in which a string is plain text and the schema gives its type.

    <tool_call>
    <function=NAME>
    <parameter=KEY>
    VALUE
    </parameter>
    </function>
    </tool_call>

Arguments whose schema cannot be enforced in that form are written as one JSON object instead.
"""

from __future__ import annotations

from typing import Any

from minivllm.engine.text.parsing import tags
from minivllm.engine.text.parsing.json_calls import read_objects, stream_arguments
from minivllm.engine.text.parsing.scanner import ParseStep, TextScanner
from minivllm.engine.text.parsing.tags import Json
from minivllm.engine.text.parsing.tool_format import (
    NAME,
    Calls,
    ToolFormat,
    Tools,
    dumps,
    keywords,
    literal_as_json,
    parameters,
)

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"
_FUNCTION, _END_FUNCTION = "<function=", "</function>"
_PARAMETER, _END_PARAMETER = "<parameter=", "</parameter>"
_TYPES = {"{": "object", "[": "array", "t": "boolean", "f": "boolean", "n": "null", '"': "string"}


class XmlFormat(ToolFormat):
    name = "qwen3_coder"
    markers = (_OPEN, _CLOSE)

    def read(self, scanner: TextScanner, tools: Tools) -> ParseStep[None]:
        # The model often omits <tool_call>. Then only a known tool name starts a call.
        while marker := (yield from scanner.until((_OPEN, _FUNCTION), scanner.emit_text)):
            scanner.hold(marker)
            if marker == _OPEN and not (yield from scanner.after_spaces(_FUNCTION)):
                yield from read_objects(scanner, _CLOSE)
            else:
                name = (yield from scanner.span(NAME)).strip()
                if name and (marker == _OPEN or name in tools) and (yield from scanner.accept(">")):
                    scanner.open_call(name)
                    yield from _read_function(scanner, tools.get(name, {}))
            scanner.release()

    def write(self, calls: Calls) -> str:
        def parameter(key: str, value: Any) -> str:
            text = value if isinstance(value, str) else dumps(value)
            return f"{_PARAMETER}{key}>\n{text}\n{_END_PARAMETER}\n"

        return "\n".join(
            f"{_OPEN}\n{_FUNCTION}{name}>\n{''.join(map(parameter, a, a.values()))}"
            f"{_END_FUNCTION}\n{_CLOSE}"
            for name, a in calls
        )

    def calls_grammar(self, tools: Tools, is_single: bool) -> Json:
        return tags.repeated(self._tags(tools)[0], "\n", is_single)

    def auto_grammar(self, tools: Tools, is_single: bool) -> Json:
        return tags.triggered(self._tags(tools), is_single)

    def _tags(self, tools: Tools) -> list[Json]:
        call = tags.one_of(*(tags.sequence(f"{n}>\n", _arguments(s)) for n, s in tools.items()))
        end = f"{_END_FUNCTION}\n{_CLOSE}"
        whole = tags.tag(_OPEN, tags.sequence(f"\n{_FUNCTION}", call), end)
        return [whole, tags.tag(_FUNCTION, call, end)]


def _read_function(scanner: TextScanner, schema: Json) -> ParseStep[None]:
    if (yield from scanner.after_spaces("{")):
        scanner.drop()
        if not (yield from stream_arguments(scanner, _END_FUNCTION)):
            end = "" if scanner.is_in_call else _END_FUNCTION
        else:
            end = yield from scanner.after_spaces(_END_FUNCTION)
    else:
        end = yield from _read_parameters(scanner, schema)
    if end:
        scanner.drop()
    if end == _END_FUNCTION and (yield from scanner.after_spaces(_CLOSE)):
        scanner.drop()


def _read_parameters(scanner: TextScanner, schema: Json) -> ParseStep[str]:
    """Emit the parameters as a JSON object. Returns the tag that ended them, if any."""
    emit = scanner.emit_arguments
    emit("{")
    separator, properties = "", schema.get("properties")
    while (
        end := (yield from scanner.after_spaces(_PARAMETER, _END_FUNCTION, _CLOSE))
    ) == _PARAMETER:
        key = (yield from scanner.span(NAME)).strip()
        if not (yield from scanner.accept(">")):
            return ""
        yield from scanner.accept("\n")
        scanner.drop()
        emit(f"{separator}{dumps(key)}: ")
        separator, ends = ", ", (f"\n{_END_PARAMETER}", _END_PARAMETER)
        own = properties.get(key) if isinstance(properties, dict) else None
        types = set().union(*map(_types, _alternatives(own, schema)))
        if types == {"string"}:
            emit('"')
            if (yield from scanner.until(ends, lambda text: emit(dumps(text)[1:-1]))):
                emit('"')
        else:
            pieces: list[str] = []
            is_closed = yield from scanner.until(ends, pieces.append)
            emit(_typed("".join(pieces), types) if is_closed else "".join(pieces))
    if end:
        emit("}")
        scanner.is_in_call = False
    return end


def _typed(text: str, types: set[str]) -> str:
    """A parameter's text as JSON. If strings are allowed, it is one unless another type fits."""
    value = literal_as_json(text)
    if value is not None and "string" in types:
        kind = _TYPES.get(value[0], "number")
        if kind == "string" or kind not in types:
            value = None
    return dumps(text) if value is None else value


def _alternatives(schema: Any, root: Json, depth: int = 4) -> list[Json]:
    """The members of a union schema, with $ref resolved. {} stands for an unknown schema."""
    if not isinstance(schema, dict) or not depth:
        return [{}]
    if keywords(schema) == {"$ref"} and isinstance(schema["$ref"], str):
        target: Any = root
        for step in schema["$ref"].split("/")[1:]:
            target = target.get(step) if isinstance(target, dict) else None
        return _alternatives(target, root, depth - 1)
    members = schema.get("anyOf")
    if keywords(schema) == {"anyOf"} and isinstance(members, list) and 0 < len(members) <= 16:
        return [a for member in members for a in _alternatives(member, root, depth - 1)]
    return [schema]


def _types(schema: Json) -> set[str]:
    if isinstance(values := schema.get("enum"), list) and all(isinstance(v, str) for v in values):
        return {"string"}
    given = schema.get("type", "any")
    names = given if isinstance(given, list) else [given]
    return {"number" if name == "integer" else str(name) for name in names}


def _arguments(schema: Json) -> Json:
    listed = parameters(schema)
    values = [_value(own, schema) for _, own, _ in listed or ()]
    if listed is None or None in values:
        return tags.sequence(tags.json_value(schema), "\n")
    return tags.sequence(
        *(
            tags.optional(tags.sequence(f"{_PARAMETER}{key}>\n", value or "", "\n"), is_required)
            for (key, _, is_required), value in zip(listed, values, strict=True)
        )
    )


def _value(schema: Json, root: Json) -> Json | None:
    """The grammar of a parameter's value and closing tag. None if plain text cannot express it."""
    members = _alternatives(schema, root)
    types = set().union(*map(_types, members))
    if "string" not in types:
        return tags.sequence(tags.json_value(schema), f"\n{_END_PARAMETER}")
    if types <= {"string", "null"} and all(keywords(m) == {"type"} for m in members):
        return tags.tag("", {"type": "any_text"}, _END_PARAMETER)
    choices = members[0].get("enum")
    is_enum = len(members) == 1 and keywords(members[0]) <= {"type", "enum"}
    is_enum = is_enum and isinstance(choices, list)
    if is_enum and choices and all(isinstance(c, str) and "<" not in c for c in choices):
        return tags.one_of(*(f"{choice}\n{_END_PARAMETER}" for choice in choices))
    return None
