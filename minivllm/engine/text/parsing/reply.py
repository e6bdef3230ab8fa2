"""ReplyParser: splits one choice's text into reasoning, content and tool calls as it arrives."""

from __future__ import annotations

from typing import Literal

from minivllm.config.reasoning import Markers
from minivllm.engine.text.parsing.scanner import ParseStep, Part, TextScanner
from minivllm.engine.text.parsing.tool_format import ToolFormat, Tools
from minivllm.engine.text.tokenizer import Vocabulary


class ReplyParser:
    """`is_open` means that the prompt already ends inside a reasoning block."""

    def __init__(
        self, markers: Markers | None, is_open: bool, tool_format: ToolFormat | None, tools: Tools
    ) -> None:
        self.has_thought = False
        self.num_calls = 0
        self._scanner = TextScanner()
        self._steps = self._read(markers, is_open, tool_format, tools)

    def feed(self, text: str, is_last: bool = False) -> list[Part]:
        """Add text, and return the parts that later text can no longer change."""
        scanner = self._scanner
        scanner.add(text, is_last)
        next(self._steps, None)
        parts = scanner.take_parts()
        self.num_calls += sum(part.kind == "call" for part in parts)
        if is_last and (rest := scanner.drop()) and (rest.strip() or not self.num_calls):
            scanner.emit("content", rest)
            parts += scanner.take_parts()
        return parts

    @property
    def has_complete_calls(self) -> bool:
        return self.num_calls > 0 and not self._scanner.is_in_call

    def _read(
        self, markers: Markers | None, is_open: bool, tool_format: ToolFormat | None, tools: Tools
    ) -> ParseStep[None]:
        scanner = self._scanner
        if markers and ((yield from scanner.after_spaces(markers[0])) or is_open):
            self.has_thought = True
            yield from scanner.span()
            scanner.drop()
            yield from scanner.until(markers[1:], lambda text: scanner.emit_text(text, "reasoning"))
            yield from scanner.span()
            scanner.drop()
        if tool_format is not None:
            yield from tool_format.read(scanner, tools)
        else:
            emit, drop = scanner.emit, scanner.drop
            yield from scanner.until((), lambda text: emit("content", drop() + text))


def thinking_state(
    vocabulary: Vocabulary, prompt_token_ids: list[int], markers: Markers
) -> Literal["not begun", "open", "over"]:
    """Where a prompt leaves the model's reasoning. The grammar and the parser must agree on it.

    Only the model's own turn is searched, since a user may quote the reasoning markers.
    """
    (start, end), first = markers, len(prompt_token_ids)
    while first:
        name = vocabulary.added_tokens.get(prompt_token_ids[first - 1], "").strip()
        if name and name not in start and name not in end:
            break
        first -= 1
    turn = vocabulary.backend.decode(prompt_token_ids[first:], False)
    if turn.rfind(end) > turn.rfind(start):
        return "over"
    return "open" if start in turn else "not begun"
