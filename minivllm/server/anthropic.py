"""POST /v1/messages and /v1/messages/count_tokens: the chat pipeline in Anthropic's wire format."""

from __future__ import annotations

import hashlib
import re
from typing import Any, ClassVar, Literal

from fastapi import FastAPI, Request, Response
from pydantic import BaseModel, Field

from minivllm.engine.text.parsing.scanner import Kind
from minivllm.protocol.errors import RequestError
from minivllm.server.block_writer import BlockWriter
from minivllm.server.chat_pipeline import TranslatedBody, start_chat
from minivllm.server.chat_reply import ChatReply, as_object, new_id, tool_call
from minivllm.server.errors import anthropic_error
from minivllm.server.fields import ListItem, Many, RequestObject, Unsupported
from minivllm.server.generation import Piece
from minivllm.server.http.replies import Json, json_reply
from minivllm.server.preprocessor import Preprocessor

_DELTAS = {  # a block's kind -> the type of its deltas, and their field
    "reasoning": ("thinking_delta", "thinking"),
    "content": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
_STOP_REASONS = {"length": "max_tokens", "tool_calls": "tool_use", "abort": "pause_turn"}
# Claude Code's first system block. It changes with each request, which would defeat prefix caching.
_BILLING_LINE = re.compile(r"x-anthropic-billing-header:.*\n*")


class ContentBlock(ListItem):
    type: str
    text: str = ""
    thinking: str = ""
    id: str = ""  # id, name and input belong to tool_use blocks
    name: str = ""
    input: dict[str, Any] = Field(default_factory=dict)
    tool_use_id: str = ""  # tool_use_id, content and is_error belong to tool_result blocks
    content: Any = None
    is_error: bool | None = None
    source: Any = None  # only image blocks have a source


class Turn(ListItem):
    role: Literal["user", "assistant", "system"]
    content: str | Many[ContentBlock]


class AnthropicToolChoice(RequestObject):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class ThinkingConfig(RequestObject):
    type: Literal["enabled", "adaptive", "disabled"]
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
        # Thinking is off unless requested, since clients assume that the first block is the text.
        is_thinking = thinking.type != "disabled"
        variables = (self.model_extra or {}).get("chat_template_kwargs", {})
        if isinstance(variables, dict) and "enable_thinking" not in (self.model_extra or {}):
            variables = {"enable_thinking": is_thinking} | variables
        return {
            "messages": messages,
            "continue_final_message": messages[-1]["role"] == "assistant",
            "tools": [*map(_chat_tool, self.tools)],
            "tool_choice": {"any": "required", "tool": named}.get(choice.type, choice.type),
            "parallel_tool_calls": not choice.disable_parallel_tool_use,
            "response_format": schema and {"type": "json_schema", "json_schema": schema},
            "reasoning_effort": self.output_config.effort,
            "chat_template_kwargs": variables,
            "include_reasoning": is_thinking and thinking.display != "omitted",
            "thinking_token_budget": thinking.budget_tokens if can_think else None,
        }


class MessagesBody(CountBody):
    max_tokens: int = Field(ge=1)
    stop_sequences: Many[str] | None = None

    def chat_fields(self, preprocessor: Preprocessor) -> Json:
        own = {"max_tokens": self.max_tokens, "stop": self.stop_sequences}
        return super().chat_fields(preprocessor) | own


def add_routes(app: FastAPI, preprocessor: Preprocessor) -> None:
    @app.post("/v1/messages")
    async def create_message(body: MessagesBody, request: Request) -> Response:
        context = request.state.context
        chat = await context.run(lambda: body.to_chat(body.chat_fields(preprocessor)))
        reply_id = chat.reply_id("msg_", request)
        reply = await start_chat(preprocessor, context, chat, reply_id)
        return await _MessageWriter(reply, body.stream, reply_id).respond()

    @app.post("/v1/messages/count_tokens")
    async def count_tokens(body: CountBody, request: Request) -> Response:
        context = request.state.context
        chat = await context.run(lambda: body.to_chat(body.chat_fields(preprocessor)))
        chat.check_model(preprocessor.engine)
        prompt = await preprocessor.tokenize(context, chat)
        return json_reply({"input_tokens": len(prompt["prompt_token_ids"])})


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
    texts: list[Any] = []
    results, thoughts, calls = [], [], []
    for block in turn.content:
        if block.type == "text":
            texts.append(block.text)
        elif block.type == "image":
            texts.append({"type": "image", "source": block.source})
        elif block.type == "thinking":
            thoughts.append(block.thinking)
        elif block.type == "tool_use":
            calls.append(tool_call(block.id, block.name, block.input))
        elif block.type == "tool_result":
            parts = block.content if isinstance(block.content, list) else [block.content or ""]
            parts = ["Error:", *parts] if block.is_error else parts
            results.append({"role": "tool", "tool_call_id": block.tool_use_id, "content": parts})
        elif block.type != "redacted_thinking":  # redacted thinking is encrypted, so skip it
            raise RequestError(
                f"minivllm does not support content of type {block.type!a:.80} yet. "
                "Send text, image, thinking, tool_use and tool_result blocks.",
                "messages",
            )
    thought = "\n".join(thoughts) or None
    rest = {"role": turn.role, "content": texts, "reasoning": thought, "tool_calls": calls}
    return [*results, rest] if texts or calls or not results else results


def _chat_tool(tool: Json) -> Json:
    if tool.get("type") not in (None, "custom"):
        raise RequestError(
            f"minivllm has no tools of type {tool['type']!a:.80}. "
            "Give each tool a name and an input_schema, and no type.",
            "tools",
        )
    function = {"name": tool.get("name"), "description": tool.get("description")}
    function |= {"parameters": tool.get("input_schema"), "strict": tool.get("strict")}
    return {"type": "function", "function": function}


class _MessageWriter(BlockWriter):
    def __init__(self, reply: ChatReply, is_streamed: bool, reply_id: str) -> None:
        super().__init__(reply, is_streamed)
        self._blocks: list[Json] = []
        self.result = {
            "id": reply_id,
            "type": "message",
            "role": "assistant",
            "model": reply.generation.model,
            "content": self._blocks,
            "stop_reason": None,
            "stop_sequence": None,
        }

    def begin_piece(self, piece: Piece) -> None:
        if piece.is_first:
            self.emit("message_start", message=self.result | {"usage": self._usage()})

    def open_block(self, kind: Kind, name: str) -> None:
        block: Json = {"type": "text", "text": ""}
        if kind == "reasoning":
            block = {"type": "thinking", "thinking": "", "signature": ""}
        elif kind == "call":
            block = {"type": "tool_use", "id": new_id("toolu_"), "name": name, "input": {}}
        self.emit("content_block_start", index=len(self._blocks), content_block=block)
        self._blocks.append(block)

    def add_text(self, kind: Kind, text: str) -> None:
        delta_type, field = _DELTAS[kind]
        self._emit_delta({"type": delta_type, field: text})

    def close_block(self, kind: Kind, text: str, is_cut: bool) -> None:
        block = self._blocks[-1]
        if kind == "reasoning":  # clients drop unsigned thinking; signatures are never checked
            block.update(thinking=text, signature=hashlib.sha256(text.encode()).hexdigest())
            self._emit_delta({"type": "signature_delta", "signature": block["signature"]})
        else:
            block.update({"input": as_object(text)} if kind == "call" else {"text": text})
        self.emit("content_block_stop", index=len(self._blocks) - 1)

    def finish(self, reason: str, piece: Piece) -> None:
        stop = piece.new.stop_reason if reason == "stop" else None
        end = {"stop_reason": "stop_sequence", "stop_sequence": stop}
        if not isinstance(stop, str):
            end = {"stop_reason": _STOP_REASONS.get(reason, "end_turn"), "stop_sequence": None}
        self.result.update(end, usage=self._usage())
        self.emit("message_delta", delta=end, usage=self._usage())
        self.emit("message_stop")

    def fail(self, error: Exception) -> None:
        self.emit("error", **anthropic_error(error))

    def _emit_delta(self, delta: Json) -> None:
        self.emit("content_block_delta", index=len(self._blocks) - 1, delta=delta)

    def _usage(self) -> Json:
        counts = self.generation
        usage = {
            "input_tokens": counts.num_prompt_tokens,
            "output_tokens": counts.num_output_tokens,
        }
        if counts.context.args.enable_prompt_tokens_details:
            usage["input_tokens"] -= counts.num_cached_tokens  # Anthropic's excludes cache hits
            usage["cache_read_input_tokens"] = counts.num_cached_tokens
        return usage
