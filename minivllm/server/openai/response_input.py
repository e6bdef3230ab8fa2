"""The request of /v1/responses, and its translation into a chat."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar, Literal

from msgspec.json import decode
from pydantic import Field

from minivllm.protocol.errors import RequestError
from minivllm.server.chat_pipeline import TranslatedBody
from minivllm.server.chat_reply import as_object, tool_call
from minivllm.server.errors import NotFoundError
from minivllm.server.fields import ListItem, Many, RequestObject, Unsupported
from minivllm.server.http.replies import Json
from minivllm.server.openai.response_store import StoredResponse

LookUp = Callable[[str, str], StoredResponse]  # takes a response id, and the param for a 404


class InputItem(ListItem):
    type: str | None = None
    id: str | None = None
    role: Literal["user", "assistant", "system", "developer"] | None = None
    content: str | Many[dict[str, Any]] | None = None
    summary: Many[dict[str, Any]] | None = None  # only reasoning items have a summary
    call_id: str = ""  # call_id and the later fields belong to function calls and their outputs
    name: str | None = None
    namespace: str | None = None
    arguments: str = ""
    output: str | Many[dict[str, Any]] = ""


class TextConfig(RequestObject):
    format: dict[str, Any] | None = None


class ReasoningConfig(RequestObject):
    effort: str | None = None


class ResponsesBody(TranslatedBody):
    unsupported: ClassVar[Unsupported] = {
        "background": ("background responses", False),
        "conversation": ("conversation objects",),
        "prompt": ("stored prompts",),
        "context_management": ("compaction", []),
        "moderation": ("moderation",),
    }
    error_fields: ClassVar[dict[str, str]] = {
        "messages": "input",
        "max_tokens": "max_output_tokens",
        "response_format": "text.format",
        "reasoning_effort": "reasoning.effort",
    }

    input: str | Many[InputItem] = Field(default_factory=list)
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    max_output_tokens: int | None = Field(None, ge=1)
    tools: Many[dict[str, Any]] = Field(default_factory=list)
    tool_choice: Literal["none", "auto", "required"] | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    text: TextConfig = Field(default_factory=TextConfig)
    reasoning: ReasoningConfig = Field(default_factory=ReasoningConfig)
    include: Many[str] = Field(default_factory=list)
    top_logprobs: int = Field(0, ge=0)
    metadata: dict[str, str] = Field(default_factory=dict)

    def conversation(self, look_up: LookUp) -> list[Json]:
        """The stored messages, then those of `input`. Earlier instructions do not carry over."""
        messages = []
        if self.previous_response_id is not None:
            messages = decode(look_up(self.previous_response_id, "previous_response_id").messages)
        if isinstance(self.input, str):
            return [*messages, {"role": "user", "content": self.input}]
        outputs: dict[str, list[Json]] = {}
        return messages + chat_messages(_resolved(item, look_up, outputs) for item in self.input)

    def chat_fields(self, conversation: list[Json]) -> Json:
        if not conversation:
            raise RequestError("input must hold at least one item.", "input")
        # Merge the leading system messages, since most templates take only one.
        system, rest = [self.instructions] if self.instructions else [], conversation[:]
        rest.reverse()
        while rest and rest[-1]["role"] in ("system", "developer"):
            content = rest.pop()["content"]
            system += [content] if isinstance(content, str) else content
        opening = [{"role": "system", "content": system}] if system else []
        form, choice = self.text.format, self.tool_choice
        if form and form.get("type") == "json_schema":
            form = {"type": "json_schema", "json_schema": _without_type(form)}
        if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
            listed = choice.get("tools")
            tools = [*_chat_tools(listed)] if isinstance(listed, list) else None
            choice = {"type": "allowed_tools", "allowed_tools": choice | {"tools": tools}}
        elif isinstance(choice, dict):
            choice = _chat_tool(choice)
        return {
            "messages": opening + rest[::-1],
            "max_tokens": self.max_output_tokens,
            "tools": [*_chat_tools(self.tools)],
            "tool_choice": choice,
            "parallel_tool_calls": self.parallel_tool_calls,
            "response_format": form,
            "reasoning_effort": self.reasoning.effort,
            "logprobs": self.top_logprobs > 0 or "message.output_text.logprobs" in self.include,
            "top_logprobs": self.top_logprobs,
        }

    def namespaced_tools(self) -> dict[str, Json]:
        """Maps the flattened name that the model sees to the tool's namespace and own name."""
        return {
            _flat_name(group["name"], tool["name"]): {
                "namespace": group["name"],
                "name": tool["name"],
            }
            for group in self.tools
            if group["type"] == "namespace"
            for tool in group["tools"]
        }


def chat_messages(items: Iterable[InputItem]) -> list[Json]:
    """Translate items to messages. A turn's reasoning, text and calls merge into one message."""
    messages: list[Json] = []

    def turn(is_new_if: str = "") -> Json:
        if not messages or messages[-1]["role"] != "assistant" or messages[-1].get(is_new_if):
            messages.append({"role": "assistant", "content": [], "tool_calls": []})
        return messages[-1]

    for item in items:
        if item.type == "function_call":
            name = _flat_name(item.namespace, item.name or "")
            call = tool_call(item.call_id, name, as_object(item.arguments))
            turn()["tool_calls"].append(call)
        elif item.type == "function_call_output":
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": item.output})
        elif item.type == "reasoning":
            parts = item.content if isinstance(item.content, list) else item.summary or []
            turn("content")["reasoning"] = "\n".join(str(p.get("text", "")) for p in parts) or None
        elif item.type not in (None, "message"):
            raise RequestError(
                f"minivllm does not support input of type {item.type!a:.80}. Send messages, "
                "reasoning, function_call and function_call_output items.",
                "input",
            )
        elif item.role is None or item.content is None:
            raise RequestError("Each message in input needs a role and content.", "input")
        elif item.role == "assistant":
            turn()["content"] += [item.content] if isinstance(item.content, str) else item.content
        else:
            messages.append({"role": item.role, "content": item.content})
    return messages


def item_id(prefix: str, response_id: str, index: int) -> str:
    """An output item's id. It embeds the response's id, so that item_reference can find it."""
    return f"{prefix}_{response_id.removeprefix('resp_')}_{index}"


def _resolved(item: InputItem, look_up: LookUp, outputs: dict[str, list[Json]]) -> InputItem:
    if not (item.type == "item_reference" or (item.id and item.type is None and not item.role)):
        return item
    key = "resp_" + (item.id or "").partition("_")[2].partition("_")[0]
    if key not in outputs:
        outputs[key] = decode(look_up(key, "input").response)["output"]
    for number, stored in enumerate(outputs[key]):
        if stored["id"] == item.id:
            # Each item resolves only once, or references could inflate the input.
            return InputItem.model_validate(outputs[key].pop(number))
    raise NotFoundError(f"The item {item.id!a:.80} is not stored, or comes twice.", "input")


def _chat_tools(tools: list[Any]) -> Iterator[Json]:
    """Translate tools for a chat, which has no namespaces, so each becomes a name prefix."""
    for tool in tools:
        match tool:
            case {"type": "namespace", "name": str(namespace), "tools": list(members)}:
                about = tool.get("description")  # a long namespace description goes on one tool
                for member in map(_chat_tool, members):
                    function = member["function"]
                    function["name"] = _flat_name(namespace, function["name"])
                    if about:
                        own = function.get("description") or ""
                        function["description"], about = f"{about}\n{own}".strip(), None
                    yield member
            case {"type": "namespace"}:
                raise RequestError("A namespace needs a name and a list of tools.", "tools")
            case _:
                yield _chat_tool(tool)


def _flat_name(namespace: str | None, name: str) -> str:
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


def _chat_tool(tool: Any) -> Json:
    kind = tool.get("type") if isinstance(tool, dict) else None
    if kind != "function":
        hint = ' In Codex, set web_search = "disabled".' if kind == "web_search" else ""
        raise RequestError(
            f"minivllm has no tools of type {kind!a:.80}. Use those of type function.{hint}",
            "tools",
        )
    if not isinstance(tool.get("name"), str):
        raise RequestError(
            'A function here has its name beside its type: {"type": "function", "name": ...}.',
            "tools",
        )
    return {"type": "function", "function": _without_type(tool)}


def _without_type(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if name != "type"}
