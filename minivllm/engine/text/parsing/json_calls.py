"""The tool formats whose arguments are JSON: Hermes and Qwen, Llama 3, and Mistral's two."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass

from minivllm.engine.text.parsing import tags
from minivllm.engine.text.parsing.reader import Reader, Sink, Step
from minivllm.engine.text.parsing.tags import Json
from minivllm.engine.text.parsing.tool_format import (
    NAME,
    Calls,
    ToolFormat,
    Tools,
    open_call,
    whole_call,
)

_WORD = re.compile(r"\w*")


@dataclass(frozen=True)
class JsonFormat(ToolFormat):
    """`opener {"name": ..., "arguments": ...} closer`. Each reads both one object and a list."""

    name: str
    opener: str
    closer: str = ""
    padding: str = ""  # between the markers and the JSON
    is_list: bool = False

    @property
    def markers(self) -> tuple[str, ...]:
        return self.opener, self.closer

    def read(self, reader: Reader, tools: Tools) -> Step[None]:
        while (yield from reader.until((self.opener,), reader.say)):
            reader.hold(self.opener)
            yield from reader.span()
            yield from self._read_block(reader)
            reader.release()

    def _read_block(self, reader: Reader) -> Step[None]:
        yield from read_objects(reader, self.closer)

    def write(self, calls: Calls) -> str:
        written = [self._head(name) + json.dumps(a, ensure_ascii=False) + "}" for name, a in calls]
        blocks = [f"[{', '.join(written)}]"] if self.is_list else written
        pad = self.padding
        return pad.join(self.opener + pad + block + pad + self.closer for block in blocks)

    def calls_grammar(self, tools: Tools, is_single: bool) -> Json:
        block = self._block(tools, is_single)
        return tags.repeated(block, self.padding, is_single or self.is_list)

    def auto_grammar(self, tools: Tools, is_single: bool) -> Json:
        return tags.triggered([self._block(tools, is_single)], is_single)

    def _block(self, tools: Tools, is_single: bool) -> Json:
        content = self._call(tools)
        if self.is_list:
            content = tags.sequence("[", tags.repeated(content, ", ", is_single), "]")
        return tags.tag(
            self.opener, tags.sequence(self.padding, content, self.padding), self.closer
        )

    def _call(self, tools: Tools) -> Json:
        return tags.one_of(
            *(tags.sequence(self._head(name), tags.json_value(s), "}") for name, s in tools.items())
        )

    def _head(self, name: str) -> str:
        return f'{{"name": "{name}", "arguments": '


class LlamaFormat(JsonFormat):
    """The opener is optional. A bare object is a call only if it comes first and names a tool."""

    def read(self, reader: Reader, tools: Tools) -> Step[None]:
        yield from reader.span()
        if (yield from reader.peek()) == "{":
            yield from read_objects(reader, "", known=tools)
            reader.release()
        yield from super().read(reader, tools)

    def write(self, calls: Calls) -> str:
        return "; ".join(self._head(n) + json.dumps(a, ensure_ascii=False) + "}" for n, a in calls)

    def calls_grammar(self, tools: Tools, is_single: bool) -> Json:
        return tags.repeated(self._call(tools), "; ", is_single)

    def auto_grammar(self, tools: Tools, is_single: bool) -> Json:
        return tags.calls_or_text(self.calls_grammar(tools, is_single), "{")

    def _head(self, name: str) -> str:
        return f'{{"name": "{name}", "parameters": '


class MistralFormat(JsonFormat):
    """`[TOOL_CALLS][{...}]` with `is_list`, and else `[TOOL_CALLS]name[ARGS]{...}`. Reads both."""

    markers = ("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]")

    def _read_block(self, reader: Reader) -> Step[None]:
        while name := (yield from reader.span(NAME)).strip():
            if (yield from reader.accept("[CALL_ID]")):
                yield from reader.span(_WORD)
            yield from reader.accept("[ARGS]")
            if not (yield from reader.after_spaces("{")):
                return
            open_call(reader, name)
            if (yield from stream_arguments(reader, self.opener)) or reader.is_in_call:
                return
            reader.hold(self.opener)  # the next call's, which came before this one was closed
        yield from super()._read_block(reader)

    def write(self, calls: Calls) -> str:
        if self.is_list:
            return super().write(calls)
        return "".join(
            f"{self.opener}{n}[ARGS]{json.dumps(a, ensure_ascii=False)}" for n, a in calls
        )

    def _call(self, tools: Tools) -> Json:
        if self.is_list:
            return super()._call(tools)
        return tags.one_of(
            *(tags.sequence(f"{name}[ARGS]", tags.json_value(s)) for name, s in tools.items())
        )


def read_objects(reader: Reader, closer: str, known: Tools | None = None) -> Step[None]:
    """One call or several, in a list or not, then the closer. What does not fit is left held."""
    is_list = yield from reader.accept("[")
    if not (yield from reader.after_spaces("{")):
        return
    while (yield from _read_object(reader, closer, known)):
        yield from reader.after_spaces(",", ";")
        if not (yield from reader.after_spaces("{")):
            if is_list and (yield from reader.accept("]")):
                reader.drop()
            if (yield from reader.after_spaces(closer)):
                reader.drop()
            return


def stream_arguments(reader: Reader, stop: str) -> Step[bool]:
    """After their brace. The stop ends arguments that are never closed, which gives False."""
    reader.emit("arguments", "{")
    end = yield from _rest_of_object(reader, lambda text: reader.emit("arguments", text), stop)
    reader.is_in_call = not end
    return bool(end) and end != stop


def _read_object(reader: Reader, closer: str, known: Tools | None) -> Step[bool]:
    """After its brace. Returns whether it was a call, after which more may come."""
    name = arguments = None
    is_out = False
    while (yield from reader.after_spaces('"')):
        key = yield from _rest_of_string(reader)
        if not (yield from reader.after_spaces(":")):
            return False
        is_arguments = key in ("arguments", "parameters") and arguments is None and not is_out
        if not (is_arguments or key in ("id", "type") or (key == "name" and name is None)):
            return False
        start = yield from reader.after_spaces('"', *(("{", "null") if is_arguments else ()))
        if start == "{" and name:
            open_call(reader, name)
            if not (is_out := (yield from stream_arguments(reader, closer))):
                return False
        elif start == "{":  # the name comes last, and must go out first
            pieces = [start]
            end = yield from _rest_of_object(reader, pieces.append, "")
            reader.hold("".join(pieces[1:]))
            if not end:
                return False
            arguments = "".join(pieces)
        elif start == "null":
            arguments = "{}"
        elif not start or (value := (yield from _rest_of_string(reader))) is None:
            return False
        elif is_arguments:
            arguments = value or "{}"
        elif key == "name":
            name = value
            if not name or (known is not None and name not in known):
                return False
        elif is_out:
            reader.drop()
        yield from reader.after_spaces(",")
    if not (name and (yield from reader.accept("}"))):
        return is_out  # small models forget this brace
    if not is_out:
        whole_call(reader, name, arguments or "{}")
    reader.drop()
    return True


def _rest_of_object(reader: Reader, sink: Sink, stop: str) -> Step[str]:
    end = yield from reader.nested(sink, (stop,) if stop else (), ('"',))
    if end != stop:
        sink(end)
    return end


def _rest_of_string(reader: Reader) -> Step[str | None]:
    pieces: list[str] = []
    yield from reader.string('"', pieces.append)
    reader.hold(text := "".join(pieces))
    try:
        return json.loads(f'"{text}').encode().decode()
    except ValueError:  # also a lone surrogate
        return None
