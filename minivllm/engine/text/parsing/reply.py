"""ReplyParser: splits one choice's text into reasoning, content and tool calls as it arrives."""

from __future__ import annotations

from minivllm.config.reasoning import Markers
from minivllm.engine.text.parsing.reader import Part, Reader, Step
from minivllm.engine.text.parsing.tool_format import ToolFormat, Tools


class ReplyParser:
    """`starts_thinking` says that the prompt has opened the reasoning already."""

    def __init__(
        self,
        markers: Markers | None = None,
        starts_thinking: bool = False,
        tool_format: ToolFormat | None = None,
        tools: Tools | None = None,
    ) -> None:
        self.has_thought = False
        self.num_calls = 0
        self._reader = Reader()
        self._steps = self._read(markers, starts_thinking, tool_format, tools or {})

    def feed(self, text: str, is_last: bool = False) -> list[Part]:
        """Returns what is now certain."""
        reader = self._reader
        reader.add(text, is_last)
        next(self._steps, None)
        parts = reader.take_parts()
        self.num_calls += sum(part.kind == "call" for part in parts)
        if is_last and (rest := reader.drop()) and (rest.strip() or not self.num_calls):
            reader.emit("content", rest)
            parts += reader.take_parts()
        return parts

    @property
    def has_complete_calls(self) -> bool:
        return self.num_calls > 0 and not self._reader.is_in_call

    def _read(
        self, markers: Markers | None, is_open: bool, tool_format: ToolFormat | None, tools: Tools
    ) -> Step[None]:
        reader = self._reader
        if markers and ((yield from reader.after_spaces(markers[0])) or is_open):
            self.has_thought = True
            yield from reader.span()
            reader.drop()
            yield from reader.until(markers[1:], lambda text: reader.say(text, "reasoning"))
            yield from reader.span()
            reader.drop()
        if tool_format is not None:
            yield from tool_format.read(reader, tools)
        else:
            yield from reader.until((), lambda text: reader.emit("content", reader.drop() + text))
