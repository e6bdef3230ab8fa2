"""The tool formats whose arguments are JSON: Hermes and Qwen, Llama 3, and Mistral's two."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass

from minivllm.engine.text.parsing import tags
from minivllm.engine.text.parsing.scanner import ParseStep, Sink, TextScanner
from minivllm.engine.text.parsing.tags import Json
from minivllm.engine.text.parsing.tool_format import NAME, Calls, ToolFormat, Tools

_WORD = re.compile(r"\w*")


@dataclass(frozen=True)
class JsonFormat(ToolFormat):
    """`opener {"name": ..., "arguments": ...} closer`. Parses one object or a list of them."""

    name: str
    opener: str
    closer: str = ""
    padding: str = ""  # the text between a tool call's markers and its JSON
    is_list: bool = False

    @property
    def markers(self) -> tuple[str, ...]:
        return self.opener, self.closer

    def read(self, scanner: TextScanner, tools: Tools) -> ParseStep[None]:
        while (yield from scanner.until((self.opener,), scanner.emit_text)):
            scanner.hold(self.opener)
            yield from scanner.span()
            yield from self._read_block(scanner)
            scanner.release()

    def _read_block(self, scanner: TextScanner) -> ParseStep[None]:
        yield from read_objects(scanner, self.closer)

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

    def read(self, scanner: TextScanner, tools: Tools) -> ParseStep[None]:
        yield from scanner.span()
        if (yield from scanner.peek()) == "{":
            yield from read_objects(scanner, "", known=tools)
            scanner.release()
        yield from super().read(scanner, tools)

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

    def _read_block(self, scanner: TextScanner) -> ParseStep[None]:
        while name := (yield from scanner.span(NAME)).strip():
            if (yield from scanner.accept("[CALL_ID]")):
                yield from scanner.span(_WORD)
            yield from scanner.accept("[ARGS]")
            if not (yield from scanner.after_spaces("{")):
                return
            scanner.open_call(name)
            if (yield from stream_arguments(scanner, self.opener)) or scanner.is_in_call:
                return
            scanner.hold(self.opener)  # the next call's opener ended the unclosed arguments
        yield from super()._read_block(scanner)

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


def read_objects(scanner: TextScanner, closer: str, known: Tools | None = None) -> ParseStep[None]:
    """Parse tool calls, in a list or not, then the closer. Text that is no call stays held."""
    is_list = yield from scanner.accept("[")
    if not (yield from scanner.after_spaces("{")):
        return
    while (yield from _read_object(scanner, closer, known)):
        yield from scanner.after_spaces(",", ";")
        if not (yield from scanner.after_spaces("{")):
            if is_list and (yield from scanner.accept("]")):
                scanner.drop()
            if (yield from scanner.after_spaces(closer)):
                scanner.drop()
            return


def stream_arguments(scanner: TextScanner, stop: str) -> ParseStep[bool]:
    """Emit arguments after their opening brace. False if `stop` or the end leaves them open."""
    scanner.emit_arguments("{")
    end = yield from _rest_of_object(scanner, scanner.emit_arguments, stop)
    scanner.is_in_call = not end
    return bool(end) and end != stop


def _read_object(scanner: TextScanner, closer: str, known: Tools | None) -> ParseStep[bool]:
    """Parse an object after its opening brace. Returns whether it was a tool call."""
    name = arguments = None
    is_out = False
    while (yield from scanner.after_spaces('"')):
        key = yield from _rest_of_string(scanner)
        if not (yield from scanner.after_spaces(":")):
            return False
        is_arguments = key in ("arguments", "parameters") and arguments is None and not is_out
        if not (is_arguments or key in ("id", "type") or (key == "name" and name is None)):
            return False
        start = yield from scanner.after_spaces('"', *(("{", "null") if is_arguments else ()))
        if start == "{" and name:
            scanner.open_call(name)
            if not (is_out := (yield from stream_arguments(scanner, closer))):
                return False
        elif start == "{":  # arguments are buffered, as the tool's name must be emitted first
            pieces = [start]
            end = yield from _rest_of_object(scanner, pieces.append, "")
            scanner.hold("".join(pieces[1:]))
            if not end:
                return False
            arguments = "".join(pieces)
        elif start == "null":
            arguments = "{}"
        elif not start or (value := (yield from _rest_of_string(scanner))) is None:
            return False
        elif is_arguments:
            arguments = value or "{}"
        elif key == "name":
            name = value
            if not name or (known is not None and name not in known):
                return False
        elif is_out:
            scanner.drop()
        yield from scanner.after_spaces(",")
    if not (name and (yield from scanner.accept("}"))):
        return is_out  # small models often omit the call's closing brace
    if not is_out:
        scanner.whole_call(name, arguments or "{}")
    scanner.drop()
    return True


def _rest_of_object(scanner: TextScanner, sink: Sink, stop: str) -> ParseStep[str]:
    end = yield from scanner.nested(sink, (stop,) if stop else (), ('"',))
    if end != stop:
        sink(end)
    return end


def _rest_of_string(scanner: TextScanner) -> ParseStep[str | None]:
    pieces: list[str] = []
    yield from scanner.string('"', pieces.append)
    scanner.hold(text := "".join(pieces))
    try:
        return json.loads(f'"{text}').encode().decode()
    except ValueError:  # the text is invalid JSON, or holds a lone surrogate
        return None
