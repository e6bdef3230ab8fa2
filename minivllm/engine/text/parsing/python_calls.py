"""The pythonic tool format: a reply that starts `[name(key=value, ...), ...]`.

Prose can start the same way, so a call is emitted only once it is complete. Arguments whose schema
cannot be enforced one by one are written as `name(**{...})`.
"""

from __future__ import annotations

from minivllm.engine.text.parsing import tags
from minivllm.engine.text.parsing.scanner import ParseStep, TextScanner
from minivllm.engine.text.parsing.tags import Json
from minivllm.engine.text.parsing.tool_format import (
    NAME,
    Calls,
    ToolFormat,
    Tools,
    dumps,
    literal_as_json,
    parameters,
)

_OPENERS = ("<|python_start|>", "<|python_tag|>", "<|tool_call_start|>")
_CLOSERS = ("<|python_end|>", "<|tool_call_end|>")
_QUOTES = ('"""', "'''", '"', "'")


class PythonFormat(ToolFormat):
    name = "pythonic"
    markers = ()  # a list of calls parses without its special tokens, so they may be skipped

    def read(self, scanner: TextScanner, tools: Tools) -> ParseStep[None]:
        yield from scanner.after_spaces(*_OPENERS)
        if (yield from scanner.after_spaces("[")):
            while (yield from _read_call(scanner, tools)):
                yield from scanner.after_spaces(",")
                if (yield from scanner.after_spaces("]")):
                    scanner.drop()
                    if (yield from scanner.after_spaces(*_CLOSERS)):
                        scanner.drop()
                    break
        scanner.release()
        yield from scanner.until((), scanner.emit_text)

    def write(self, calls: Calls) -> str:
        written = (f"{n}({', '.join(f'{k}={v!r}' for k, v in a.items())})" for n, a in calls)
        return f"[{', '.join(written)}]"

    def calls_grammar(self, tools: Tools, is_single: bool) -> Json:
        call = tags.one_of(*(tags.sequence(f"{n}(", _arguments(s), ")") for n, s in tools.items()))
        return tags.sequence("[", tags.repeated(call, ", ", is_single), "]")

    def auto_grammar(self, tools: Tools, is_single: bool) -> Json:
        return tags.calls_or_text(self.calls_grammar(tools, is_single), "[")


def _read_call(scanner: TextScanner, tools: Tools) -> ParseStep[bool]:
    yield from scanner.span()
    name = (yield from scanner.span(NAME)).strip()
    if name not in tools or not (yield from scanner.accept("(")):
        return False
    pairs: list[str] = []
    end = yield from scanner.after_spaces(")")
    while end != ")":
        key = (yield from scanner.span(NAME)).strip()
        is_spread = key == "**" and (yield from scanner.peek()) == "{"
        if not (is_spread or (key and (yield from scanner.accept("=")))):
            return False
        pieces: list[str] = []
        end = yield from scanner.nested(pieces.append, (",",), _QUOTES)
        scanner.hold("".join(pieces) + end)
        if end not in (",", ")") or (value := literal_as_json("".join(pieces))) is None:
            return False
        pairs.append(value[1:-1].strip() if is_spread else f"{dumps(key)}: {value}")
        if end == ",":
            end = yield from scanner.after_spaces(")")
    scanner.whole_call(name, f"{{{', '.join(filter(None, pairs))}}}")
    return True


def _arguments(schema: Json) -> Json | str:
    if (listed := parameters(schema)) is None:
        return tags.sequence("**", tags.json_value(schema))
    pairs = [(tags.sequence(f"{key}=", tags.json_value(own)), must) for key, own, must in listed]
    chains = []  # the grammar has an alternative for each parameter that may come first (no comma)
    for i, (first, is_required) in enumerate(pairs):
        rest = (tags.optional(tags.sequence(", ", pair), must) for pair, must in pairs[i + 1 :])
        chains.append(tags.sequence(first, *rest))
        if is_required:
            return tags.one_of(*chains)
    return tags.optional(tags.one_of(*chains)) if chains else ""
