"""The request of /v1/responses, and its translation into a chat."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, ClassVar, Literal

from msgspec.json import decode
from pydantic import Field

from minivllm.protocol.errors import RequestError
from minivllm.server.chat_pipeline import TranslatedBody
from minivllm.server.chat_reply import as_object, tool_call
from minivllm.server.errors import NotFoundError
from minivllm.server.fields import ListItem, Many, RequestObject, Unsupported
from minivllm.server.hosted_tools import earlier_result
from minivllm.server.http.replies import Json
from minivllm.server.openai.response_store import StoredResponse
from minivllm.server.openai.response_tools import chat_choice, chat_tools, flat_name

_HOSTED_CALLS = (
    "web_search_call",
    "file_search_call",
    "code_interpreter_call",
    "image_generation_call",
    "mcp_call",
)
LookUp = Callable[[str, str], StoredResponse]  # takes a response id, and the param for a 404


class InputItem(ListItem):
    type: str | None = None
    id: str | None = None
    role: Literal["user", "assistant", "system", "developer"] | None = None
    content: str | Many[dict[str, Any]] | None = None
    summary: Many[dict[str, Any]] | None = None  # only reasoning items have a summary
    call_id: str | None = ""  # call_id and the later fields belong to tool calls and their outputs
    name: str | None = None
    namespace: str | None = None
    arguments: str | dict[str, Any] = ""  # a tool search's are an object
    input: str = ""  # a custom tool has this in place of arguments
    tools: Many[dict[str, Any]] = Field(default_factory=list)
    output: str | Many[dict[str, Any]] | None = ""
    action: Any = None  # action, queries and code are what a hosted tool was asked
    queries: Any = None
    code: Any = None
    results: Any = None  # results, outputs, error and status are what came of that
    outputs: Any = None
    error: Any = None
    status: Any = None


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

    def chat_fields(self, conversation: list[Json], tools: list[tuple[Json, Json]]) -> Json:
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        messages = [_without(m, "tools") for m in conversation if m["role"] != "tools"]
        if not messages:
            raise RequestError("input must hold at least one message.", "input")
        form = self.text.format
        if form and form.get("type") == "json_schema":
            form = {"type": "json_schema", "json_schema": _without(form, "type")}
        return {
            "messages": system + messages,
            "max_tokens": self.max_output_tokens,
            "tools": [{"type": "function", "function": function} for function, _ in tools],
            "tool_choice": chat_choice(self.tool_choice, self.tools + _added_tools(conversation)),
            "parallel_tool_calls": self.parallel_tool_calls,
            "response_format": form,
            "reasoning_effort": self.reasoning.effort,
            "logprobs": self.top_logprobs > 0 or "message.output_text.logprobs" in self.include,
            "top_logprobs": self.top_logprobs,
        }

    def all_tools(self, conversation: list[Json]) -> list[tuple[Json, Json]]:
        """The `chat_tools` of the request, and of the tool searches in its conversation."""
        added = {f["name"]: (f, call) for f, call in chat_tools(_added_tools(conversation))}
        tools = [tool for tool in chat_tools(self.tools) if tool[0]["name"] not in added]
        tools += added.values()  # a later definition replaces an earlier one
        if all(call["type"] != "tool_search_call" for _, call in tools):  # nothing could find them
            tools = [(_without(function, "defer_loading"), call) for function, call in tools]
        names = {function["name"] for function, _ in tools}
        found = [tool for m in conversation if m["role"] == "tool" for tool in m.get("tools", ())]
        for function, call in chat_tools(found):
            if function["name"] not in names:
                names.add(function["name"])
                tools.append((function | {"defer_loading": True}, call))
        return tools


def _added_tools(conversation: list[Json]) -> list[Json]:
    """The tools of additional_tools items. They are listed like the request's own."""
    return [tool for m in conversation if m["role"] == "tools" for tool in m["tools"]]


def chat_messages(items: Iterable[InputItem]) -> list[Json]:
    """Translate items to messages. A turn's reasoning, text and calls merge into one message.

    Tools that an item brings stay with its message, so that they are stored with the conversation.
    """
    messages: list[Json] = []

    def turn(is_new_if: str = "") -> Json:
        if not messages or messages[-1]["role"] != "assistant" or messages[-1].get(is_new_if):
            messages.append({"role": "assistant", "content": [], "tool_calls": []})
        return messages[-1]

    for item in items:
        name = flat_name(item.namespace, item.name or "")
        result = {"role": "tool", "tool_call_id": item.call_id}
        if item.type in ("function_call", "tool_search_call"):
            name = name if item.type == "function_call" else "tool_search"
            given = item.arguments
            arguments = as_object(given) if isinstance(given, str) else given
            turn()["tool_calls"].append(tool_call(item.call_id or "", name, arguments))
        elif item.type == "custom_tool_call":
            turn()["tool_calls"].append(tool_call(item.call_id or "", name, {"input": item.input}))
        elif item.type in ("function_call_output", "custom_tool_call_output"):
            messages.append(result | {"content": item.output or ""})
        elif item.type == "tool_search_output":
            found = [
                {"type": "tool_reference", "name": f["name"]} for f, _ in chat_tools(item.tools)
            ]
            messages.append(result | {"content": found or "No tools found.", "tools": item.tools})
        elif item.type == "additional_tools":
            messages.append({"role": "tools", "tools": item.tools})
        elif item.type == "reasoning":
            parts = item.content if isinstance(item.content, list) else item.summary or []
            own = turn("content")
            texts = own.get("reasoning"), *(str(p.get("text", "")) for p in parts)
            own["reasoning"] = "\n".join(filter(None, texts)) or None
        elif item.type in _HOSTED_CALLS:  # one item holds the call and its result
            call_id, given = item.id or "", item.arguments
            asked = as_object(given) if isinstance(given, str) else given
            asked |= {
                key: value for key in ("action", "queries", "code") if (value := getattr(item, key))
            }
            turn()["tool_calls"].append(
                tool_call(call_id, name or item.type.removesuffix("_call"), asked)
            )
            gave = item.error or item.output or item.results or item.outputs or item.status or ""
            messages.append(result | {"tool_call_id": call_id, "content": earlier_result(gave)})
        elif item.type in ("mcp_list_tools", "mcp_approval_request", "mcp_approval_response"):
            continue  # these are about the offer of a hosted tool, which is left out too
        elif item.type not in (None, "message"):
            raise RequestError(
                f"minivllm does not support input of type {item.type!a:.80}. Send messages, "
                "reasoning, and the calls and outputs of function and custom tools.",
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


def _without(fields: Json, key: str) -> Json:
    return {name: value for name, value in fields.items() if name != key}
