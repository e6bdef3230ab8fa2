"""Dialect: what a chat template takes, and how its model writes tool calls and reasoning.

A template is a program, so we learn this by rendering probes and reading the prompts. Its source
text is never searched: a word in it may be prose, a comment or dead code.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from minivllm.config.reasoning import KNOWN_MARKERS, Markers
from minivllm.engine.media.chat import as_parts
from minivllm.engine.text.parsing.json_calls import JsonFormat, LlamaFormat, MistralFormat
from minivllm.engine.text.parsing.python_calls import PythonFormat
from minivllm.engine.text.parsing.tags import Json
from minivllm.engine.text.parsing.tool_format import ToolFormat
from minivllm.engine.text.parsing.xml_calls import XmlFormat

# For templates without a format that we know. SmolLM2 was trained on this one.
FALLBACK = JsonFormat("hermes", "<tool_call>", "</tool_call>", is_list=True)
# By how a prompt shows the sample's call, or an example of one. The first that matches counts.
FORMATS: dict[str, ToolFormat] = {
    r"<tool_call>\s*<function=": XmlFormat(),
    r'<tool_call>\s*\{+\s*"(name|arguments)"': JsonFormat(
        "hermes", "<tool_call>", "</tool_call>", padding="\n"
    ),
    r"<tool_call>\s*\[\s*\{": FALLBACK,
    r"\[TOOL_CALLS\]\s*\[": MistralFormat("mistral", "[TOOL_CALLS]", is_list=True),
    r"\[TOOL_CALLS\]\s*sample_tool": MistralFormat("mistral", "[TOOL_CALLS]"),
    r"\[sample_tool\(": PythonFormat(),
    r'\{"name": "sample_tool", "parameters": \{"key"': LlamaFormat("llama3_json", "<|python_tag|>"),
}
_ALIASES = {"qwen3_xml": "qwen3_coder", "llama4_json": "llama3_json", "llama4_pythonic": "pythonic"}

# The texts of probes. Digits come through trimming, escaping and changes of case.
_A, _B = "73105946", "73105957"
_USER = {"role": "user", "content": "Hi"}
_ASSISTANT = {"role": "assistant", "content": "Hello"}


@dataclass(frozen=True)
class Dialect:
    own_format: ToolFormat | None  # None if the template has none, or none that we know
    reasoning_markers: Markers | None
    roles_with_parts: frozenset[str]  # whose content it shows only as a list of parts
    knows_developer: bool
    takes_system: bool  # as the first message
    takes_several_system: bool  # at the start
    takes_later_system: bool
    takes_repeated_roles: bool
    shows_tools: bool
    shows_calls: bool
    shows_text_with_calls: bool
    takes_parallel_calls: bool

    @classmethod
    def probe(cls, apply: Callable[..., str]) -> Dialect:
        """`apply` renders a list of messages with the template."""
        probe = _Probe(apply)
        system_a, system_b = _said("system", _A), _said("system", _B)
        tools = [sample_tool()]
        offered = probe.render(_USER, tools=tools)
        called = probe.render(_USER, *_exchange(_B), tools=tools)
        prompt = called or offered or ""
        return cls(
            own_format=next((f for sign, f in FORMATS.items() if re.search(sign, prompt)), None),
            reasoning_markers=probe.reasoning_markers(),
            roles_with_parts=frozenset(probe.roles_with_parts),
            knows_developer=probe.knows_developer(),
            takes_system=probe.shows([_A], system_a, _USER),
            takes_several_system=probe.shows([_A, _B], system_a, system_b, _USER),
            takes_later_system=probe.shows([_A, _B], system_a, _USER, _ASSISTANT, system_b, _USER),
            takes_repeated_roles=probe.shows([_A, _B], _said("user", _A), _said("user", _B)),
            # A probe that raised may have lacked something that real requests have, such as a
            # variable. So these two are assumed, and each conversation is checked anyway.
            shows_tools=offered is None or "sample_tool" in offered,
            shows_calls=_B in called if called is not None else offered is None,
            shows_text_with_calls=probe.shows(
                [_A, _B], _USER, *_exchange(_B, text=_A), tools=tools
            ),
            takes_parallel_calls=called is None
            or probe.shows([_A, _B], _USER, *_exchange(_A, _B), tools=tools),
        )

    def tool_format(self, parser: str | None) -> ToolFormat | None:
        """By --tool-call-parser. None if the template teaches the model one that we cannot read."""
        found = self.own_format or (None if self.shows_tools else FALLBACK)
        name = _ALIASES.get(parser or "", parser)
        if name is None or (found is not None and found.name == name):
            return found
        return next(known for known in FORMATS.values() if known.name == name)


def wants_parts(role: str, roles_with_parts: Collection[str]) -> bool:
    """Roles that have no probe of their own are taken to be like the user's."""
    return (role if role in ("system", "assistant") else "user") in roles_with_parts


def sample_tool(name: str = "sample_tool") -> Json:
    key = {"type": "string", "description": "A key."}
    schema = {"type": "object", "properties": {"key": key}, "required": ["key"]}
    function = {"name": name, "description": "A tool.", "parameters": schema}
    return {"type": "function", "function": function}


class _Probe:
    """Renders sample conversations, with each content in the form that the template takes."""

    def __init__(self, apply: Callable[..., str]) -> None:
        self._apply = apply
        self.roles_with_parts: set[str] = set()
        for role, messages in (
            ("user", [_said("user", _A)]),
            ("system", [_said("system", _A), _USER]),
            ("assistant", [_USER, _said("assistant", _A), _USER]),
        ):
            if not self.shows([_A], *messages):
                self.roles_with_parts.add(role)
                if not self.shows([_A], *messages):
                    self.roles_with_parts.remove(role)

    def render(self, *messages: Json, **inputs: Any) -> str | None:
        """None if the template raises an error, which is how it refuses a conversation."""
        shaped = [
            m | {"content": as_parts(m["content"])}
            if wants_parts(m["role"], self.roles_with_parts)
            else m
            for m in messages
        ]
        try:
            return self._apply(shaped, **inputs)
        except Exception:
            return None

    def shows(self, texts: list[str], *messages: Json, **inputs: Any) -> bool:
        prompt = self.render(*messages, **inputs) or ""
        return all(text in prompt for text in texts)

    def knows_developer(self) -> bool:
        """Many templates print any role, so this one must be treated unlike a made-up one."""
        prompt = self.render(_said("developer", _A), _USER) or ""
        made_up = self.render(_said("bystander", _A), _USER) or ""
        return _A in prompt and prompt.lower() != made_up.lower().replace("bystander", "developer")

    def reasoning_markers(self) -> Markers | None:
        """Those that the template writes, or by which it cuts reasoning out of an earlier turn."""
        thought = _ASSISTANT | dict.fromkeys(("reasoning_content", "reasoning", "thinking"), "Hm.")
        prompts = [self.render(_USER, add_generation_prompt=True), self.render(_USER, thought)]
        for is_on in (True, False):
            switches = {"enable_thinking": is_on, "thinking": is_on}
            prompts.append(self.render(_USER, add_generation_prompt=True, **switches))
        written = "\n".join(filter(None, prompts))
        for start, end in KNOWN_MARKERS:
            if start in written or end in written:
                return start, end
            reply = _said("assistant", f"{start}{_A}{end}{_B}")
            earlier = self.render(_USER, reply, _USER, _ASSISTANT, _USER) or ""
            if _B in earlier and _A not in earlier:
                return start, end
        return None


def _said(role: str, text: str) -> Json:
    return {"role": role, "content": text}


def _exchange(*values: str, text: str = "") -> list[Json]:
    """An assistant's message with a call for each value, and then the results."""
    calls, results = [], []
    for number, value in enumerate(values):
        call_id, function = f"a{number:08}", {"name": "sample_tool", "arguments": {"key": value}}
        calls.append({"id": call_id, "type": "function", "function": function})
        results.append(_said("tool", "result") | {"name": "sample_tool", "tool_call_id": call_id})
    return [_said("assistant", text) | {"tool_calls": calls}, *results]
