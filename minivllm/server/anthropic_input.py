"""The request of /v1/messages, and its translation into a chat."""

from __future__ import annotations

import base64
import hashlib
import json
import re
from typing import Any, ClassVar, Literal

from pydantic import BaseModel, Field

from minivllm.protocol.errors import RequestError
from minivllm.server.chat_pipeline import TranslatedBody
from minivllm.server.chat_reply import tool_call
from minivllm.server.fields import ListItem, Many, RequestObject, Unsupported
from minivllm.server.hosted_tools import earlier_result, hosted_type, without_hosted
from minivllm.server.http.replies import Json
from minivllm.server.preprocessor import Preprocessor

# Claude Code's first system block. It changes with each request, which would defeat prefix caching.
_BILLING_LINE = re.compile(r"x-anthropic-billing-header:.*\n*")
_CARRIES_THINKING = "minivllm1:"  # begins a signature that holds its block's text, in base64


class ContentBlock(ListItem):
    type: str
    text: str = ""
    thinking: str = ""
    signature: str = ""
    id: str = ""  # id, name and input belong to tool_use blocks
    name: str = ""
    input: dict[str, Any] = Field(default_factory=dict)
    tool_use_id: str = ""  # tool_use_id, content, is_error and status belong to tool_result blocks
    content: Any = None
    is_error: bool | None = None
    status: str | None = None
    source: Any = None  # source, title and context belong to images, documents and search results
    title: str | None = None
    context: str | None = None
    tool: dict[str, Any] | None = None  # the tool that a block adds or removes
    tool_name: str = ""  # the tool that a block refers to

    def given_fields(self) -> Json:
        return {name: getattr(self, name) for name in self.model_fields_set}


class Turn(ListItem):
    role: Literal["user", "assistant", "system"]
    content: str | Many[ContentBlock]


class AnthropicToolChoice(RequestObject):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class ThinkingConfig(RequestObject):
    type: Literal["enabled", "adaptive", "disabled", "between_tools"]
    budget_tokens: int | None = Field(default=None, ge=0)
    display: str | None = None


class OutputFormat(BaseModel):
    type: Literal["json_schema"]
    json_schema: dict[str, Any] = Field(alias="schema")


class OutputConfig(RequestObject):
    effort: str | None = None
    format: OutputFormat | None = None


class CountBody(TranslatedBody):
    unsupported: ClassVar[Unsupported] = {
        "container": ("containers",),
        "mcp_servers": ("MCP servers", []),
    }

    messages: Many[Turn] = Field(min_length=1)
    system: str | Many[dict[str, Any]] | None = None
    tools: Many[dict[str, Any]] = Field(default_factory=list)
    tool_choice: AnthropicToolChoice = Field(default_factory=AnthropicToolChoice)
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig = Field(default_factory=OutputConfig)
    output_format: OutputFormat | None = None  # older name of output_config.format

    @property
    def is_thinking(self) -> bool:
        """Thinking is off unless requested, since clients assume that the first block is text."""
        return self.thinking is not None and self.thinking.type in ("enabled", "adaptive")

    def chat_fields(self, preprocessor: Preprocessor) -> Json:
        engine, template = preprocessor.engine, preprocessor.chat_template
        engine.model_config.require_task("generate")  # a wrong task outranks a template error
        system = _without_billing_line(self.system) if self.system else None
        messages: list[Json] = [{"role": "system", "content": system}] if system else []
        messages += (message for turn in self.messages for message in _chat_messages(turn))
        choice, thinking = self.tool_choice, self.thinking or ThinkingConfig(type="disabled")
        named = {"type": "function", "function": {"name": choice.name}}
        form = self.output_config.format or self.output_format
        schema = form and {"name": "output", "schema": form.json_schema}
        can_think = engine.renderer.reasoning_markers(engine.vllm_config.reasoning_parser, template)
        variables = (self.model_extra or {}).get("chat_template_kwargs", {})
        if isinstance(variables, dict) and "enable_thinking" not in (self.model_extra or {}):
            variables = {"enable_thinking": self.is_thinking} | variables
        return {
            "messages": messages,
            "continue_final_message": messages[-1]["role"] == "assistant",
            "tools": self._chat_tools(),
            "tool_choice": {"any": "required", "tool": named}.get(choice.type, choice.type),
            "parallel_tool_calls": not choice.disable_parallel_tool_use,
            "response_format": schema and {"type": "json_schema", "json_schema": schema},
            "reasoning_effort": self.output_config.effort,
            "chat_template_kwargs": variables,
            "include_reasoning": self.is_thinking,
            "thinking_token_budget": thinking.budget_tokens if can_think else None,
        }

    def _chat_tools(self) -> list[Json]:
        choice = self.tool_choice
        if choice.type == "tool":
            without_hosted(
                [t for t in self.tools if t.get("name") == choice.name], is_required=True
            )
        # Without the hosted search, the model could not find deferred tools, so it is shown them.
        may_defer = "tool_search" not in map(hosted_type, self.tools)
        tools = [_chat_tool(t, may_defer) for t in without_hosted(self.tools, choice.type == "any")]
        # A tool that a turn defines is shown there. It replaces any earlier one of its name.
        added = {}
        for block in (b for t in self.messages if isinstance(t.content, list) for b in t.content):
            match block.type, block.tool:
                case "tool_addition", {"definition": {"name": str(name)} as tool}:
                    added[name] = _chat_tool(tool | {"defer_loading": True}, may_defer=True)
        return [*(t for t in tools if str(t["function"]["name"]) not in added), *added.values()]


class MessagesBody(CountBody):
    max_tokens: int = Field(ge=1)
    stop_sequences: Many[str] | None = None

    def chat_fields(self, preprocessor: Preprocessor) -> Json:
        own = {"max_tokens": self.max_tokens, "stop": self.stop_sequences}
        return super().chat_fields(preprocessor) | own


def signature(thinking: str, is_omitted: bool) -> str:
    """Clients drop unsigned thinking. Omitted thinking travels in the signature, to come back."""
    if is_omitted:
        return _CARRIES_THINKING + base64.b64encode(thinking.encode()).decode()
    return hashlib.sha256(thinking.encode()).hexdigest()  # it is never checked


def _thought(block: ContentBlock) -> str:
    if block.thinking or not block.signature.startswith(_CARRIES_THINKING):
        return block.thinking
    try:
        return base64.b64decode(block.signature.removeprefix(_CARRIES_THINKING)).decode()
    except ValueError:
        raise RequestError(
            "A thinking block's signature has changed. Send it back as it came.", "messages"
        ) from None


def _without_billing_line(system: str | list[Json]) -> list[Json]:
    first, *rest = [{"text": system}] if isinstance(system, str) else system
    if isinstance(text := first.get("text"), str) and (line := _BILLING_LINE.match(text)):
        first = {"text": text[line.end() :]}
        return [first, *rest] if first["text"] else rest
    return [first, *rest]


def _chat_messages(turn: Turn) -> list[Json]:
    """Translate a turn: one chat message per tool result, then one for the rest of the turn."""
    if isinstance(turn.content, str):
        return [{"role": turn.role, "content": turn.content}]
    messages, start = [], 0
    for end, block in enumerate(turn.content):
        if block.type.endswith("_tool_result"):  # a hosted tool answers within the turn
            if start < end:
                messages += _from_blocks(turn.role, turn.content[start:end])
            content, start = earlier_result(block.content), end + 1
            messages.append({"role": "tool", "tool_call_id": block.tool_use_id, "content": content})
    rest = turn.content[start:]
    return messages + _from_blocks(turn.role, rest) if rest or not messages else messages


def _from_blocks(role: str, blocks: list[ContentBlock]) -> list[Json]:
    parts: list[Any] = []
    results: list[Json] = []
    thoughts, calls = [], []
    for block in blocks:
        if block.type == "text":
            parts.append(block.text)
        elif block.type == "thinking":
            thoughts.append(_thought(block))
        elif block.type in ("tool_use", "server_tool_use", "mcp_tool_use"):
            calls.append(tool_call(block.id, block.name, block.input))
        elif block.type == "tool_result":
            content = ["Error:"] if block.is_error or block.status == "failed" else []
            content += _parts(block.content)
            results.append({"role": "tool", "tool_call_id": block.tool_use_id, "content": content})
        elif block.type == "document" and results and not parts:
            results[-1]["content"] += _parts([block.given_fields()])  # the tool has read it
        elif block.type != "redacted_thinking":  # redacted thinking is encrypted, so skip it
            parts += _parts([block.given_fields()])
    thought = "\n".join(thoughts) or None
    rest = {"role": role, "content": parts, "reasoning": thought, "tool_calls": calls}
    return [*results, rest] if parts or calls or not results else results


def _parts(content: Any) -> list[Any]:
    """Content blocks as a chat's parts. The chat takes or refuses those that are not named here."""
    parts: list[Any] = []
    blocks: list[Any] = content if isinstance(content, list) else [content or ""]
    for block in blocks:
        match block:
            case {"type": "document", "source": {"type": "text" | "content"} as source}:
                parts += filter(None, [block.get("title"), block.get("context")])
                parts += _parts(source.get("data") or source.get("content"))
            case {"type": "search_result", "source": source}:
                parts += [
                    *filter(None, [block.get("title"), source]),
                    *_parts(block.get("content")),
                ]
            case {"type": "tool_addition", "tool": {"definition": {"name": n}} | {"name": n}}:
                parts.append({"type": "tool_reference", "name": n})
            case {"type": "tool_removal", "tool": {"name": name}}:
                parts.append(f"You can no longer call the tool {name}.")
            case _:
                parts.append(block)
    return parts


def _chat_tool(tool: Json, may_defer: bool) -> Json:
    if tool.get("type") not in (None, "custom"):
        raise RequestError(
            f"minivllm has no tools of type {tool['type']!a:.80}. "
            "Give each tool a name and an input_schema, and no type.",
            "tools",
        )
    function = {"name": tool.get("name"), "description": tool.get("description")}
    function |= {"parameters": tool.get("input_schema"), "strict": tool.get("strict")}
    if examples := tool.get("input_examples"):
        listed = json.dumps(examples, ensure_ascii=False)
        function["description"] = f"{tool.get('description') or ''}\nExamples: {listed}".strip()
    function["defer_loading"] = may_defer and tool.get("defer_loading")
    return {"type": "function", "function": function}
