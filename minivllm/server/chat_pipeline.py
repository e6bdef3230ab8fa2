"""ChatPipeline: from a conversation to its generated pieces, whatever the wire format.

An API with other shapes translates its request into a ChatBody, and the pieces into its reply.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Literal

from msgspec.json import encode
from pydantic import ConfigDict, Field

from minivllm.config.options.server_args import ServerArgs
from minivllm.engine.async_llm import AsyncLLM
from minivllm.engine.media.prompt import need_images
from minivllm.engine.text.parsing.dialect import FALLBACK
from minivllm.engine.text.parsing.tags import Json
from minivllm.engine.text.parsing.tool_format import ToolFormat
from minivllm.protocol.errors import RequestError
from minivllm.protocol.inputs import TokensPrompt
from minivllm.protocol.sampling_params import SamplingParams
from minivllm.server.admission import SMALL_WORK, Ticket
from minivllm.server.chat_reply import ChatReply
from minivllm.server.errors import validated
from minivllm.server.fields import Absent, Body, GenerationBody, ListItem, Many
from minivllm.server.generation import Generation
from minivllm.server.http.bodies import measure_embedded_json
from minivllm.server.prompts import tokenize
from minivllm.server.tool_choice import ToolChoice
from minivllm.server.unknown_fields import Synonyms

_COST_OF_A_SCHEMA_BYTE = 500  # at worst, in the grammar of a format that lists each parameter
_COPIES_TO_RENDER = 3  # of the conversation's text, while a template joins it
# Fields that add to the reply of a chat, with the values that do not.
_CHAT_ONLY = {"n": 1, "echo": False, "logprobs": False, "prompt_logprobs": None}
_CHAT_ONLY |= {"return_token_ids": False}


class Message(ListItem):
    model_config = ConfigDict(extra="allow")  # name, tool_call_id and the like go to the template

    role: str
    content: str | Many[dict[str, Any] | str] | None = None
    tool_calls: Many[dict[str, Any]] | None = None

    def given_fields(self) -> dict[str, Any]:
        return {name: value for name, value in self if name in self.model_fields_set}


class Conversation(Body):
    """The fields that decide a chat's prompt."""

    messages: Many[Message] = Field(min_length=1)
    tools: Many[dict[str, Any]] | None = None
    tool_choice: Literal["none", "auto", "required"] | dict[str, Any] | None = None
    documents: Many[dict[str, Any]] | None = None
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = (
        None
    )
    enable_thinking: bool | None = Field(None, description="Short for that template variable.")
    add_generation_prompt: bool | None = Field(None, description="Default: unless continuing.")
    continue_final_message: bool = False
    add_special_tokens: bool | None = Field(None, description="Default: false for messages.")
    mm_processor_kwargs: dict[str, Any] | None = None

    @property
    def opens_new_message(self) -> bool:
        if self.add_generation_prompt is None:
            return not self.continue_final_message
        return self.add_generation_prompt


class ChatBody(GenerationBody, Conversation):
    synonyms: ClassVar[Synonyms] = GenerationBody.synonyms | {"think": "enable_thinking"}
    absent: ClassVar[Absent] = GenerationBody.absent | {
        "thinking": ("this spelling of enable_thinking and thinking_token_budget",),
        "reasoning": ("this spelling of reasoning_effort", {}),
        "functions": ("the forerunner of tools", []),
        "function_call": ("the forerunner of tool_choice", "none"),
        "web_search_options": ("web search",),
        "modalities": ("replies in audio", ["text"], []),
        "audio": ("replies in audio",),
        "prompt_embeds": ("embeddings in a chat",),
    }

    max_completion_tokens: int | None = Field(None, ge=1, description="Beats max_tokens.")
    max_tokens: int | None = Field(None, description="Default: the room left in the context.")
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=-1)
    parallel_tool_calls: bool = True
    include_reasoning: bool = True


class TranslatedBody(Body):
    """Another API's request. Fields that it lacks, such as seed, mean what they mean in a chat."""

    model_config = ConfigDict(extra="allow")
    also_takes: ClassVar[frozenset[str]] = frozenset(ChatBody.model_fields)
    chat_names: ClassVar[dict[str, str]] = {}  # a chat's field -> this API's, for errors

    stream: bool = False
    temperature: float | None = None
    top_p: float | None = None

    def to_chat(self, translated: Json) -> ChatBody:
        fields = {name: getattr(self, name) for name in TranslatedBody.model_fields}
        for name, value in (self.model_extra or {}).items():
            if name in _CHAT_ONLY and value != _CHAT_ONLY[name]:
                raise RequestError(f"This API's reply has no place for {name}. Leave it out.", name)
            fields[name] = value
        fields |= {name: value for name, value in translated.items() if value is not None}
        return validated(ChatBody, fields)

    def own_field_names(self) -> contextlib.AbstractContextManager[None]:
        return _renaming(self.chat_names)


class ChatPipeline:
    def __init__(self, engine: AsyncLLM, args: ServerArgs, chat_template: str | None) -> None:
        self.engine, self.args, self.chat_template = engine, args, chat_template
        self._parser = engine.vllm_config.reasoning_parser

    @property
    def can_think(self) -> bool:
        return self.engine.renderer.reasoning_markers(self._parser, self.chat_template) is not None

    async def start(self, body: ChatBody, request_id: str, ticket: Ticket) -> ChatReply:
        """Raises RequestError before anything runs. The generation ends with the ticket."""
        body.check_model(self.engine)
        body.check_limits(self.args)
        renderer, template = self.engine.renderer, self._template(body)
        markers = await ticket.run(  # which probes a template that is new
            lambda: renderer.reasoning_markers(self._parser, template, bool(body.tools)),
            0 if template is self.chat_template else SMALL_WORK,
        )
        choice = tool_format = None
        if body.tools or body.tool_choice:
            size = self._work_to_render(template, ticket)
            choice, tool_format = await ticket.run(
                lambda: self._tools(body, template, ticket), size
            )

        def make_params() -> SamplingParams:
            params = self._sampling_params(body)
            params.reasoning_markers, params.kept_special_tokens = markers, markers or ()
            if choice and tool_format:
                params.kept_special_tokens += tool_format.markers
                own = params.structured_outputs
                params.structured_outputs = choice.constraint(tool_format, own)
            return params

        # The engine knows these by other names.
        with _renaming({"prompt": "messages", "logprobs": "top_logprobs"}):
            params = await Generation.admit(self.engine, ticket, 1, make_params)
            prompt = await self.render(body, ticket, params)
            generation = await Generation.start(
                self.engine, request_id, [prompt], params, body, ticket
            )
        assert renderer.vocabulary is not None
        return ChatReply(
            generation, renderer.vocabulary, tool_format, choice, body.include_reasoning
        )

    async def render(
        self, chat: Conversation, ticket: Ticket, params: SamplingParams | None = None
    ) -> TokensPrompt:
        variables = dict(self.args.default_chat_template_kwargs or {})
        if effort := chat.reasoning_effort:
            variables |= {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        if chat.enable_thinking is not None:
            variables["enable_thinking"] = chat.enable_thinking
        variables |= chat.chat_template_kwargs or {}
        variables.pop("chat_template", None)
        template, sources = self._template(chat), list[Any]()

        def apply_template() -> str:
            measure_embedded_json(ticket, _arguments(chat.messages), "messages")
            with ticket.borrow(ticket.text_bytes * _COPIES_TO_RENDER, "messages"):
                return self.engine.renderer.chat_text(
                    [message.given_fields() for message in chat.messages],
                    chat_template=template,
                    add_generation_prompt=chat.opens_new_message,
                    continue_final_message=chat.continue_final_message,
                    tools=self._shown_tools(chat, template),
                    documents=chat.documents,
                    chat_template_kwargs=variables,
                    tool_call_parser=self.args.tool_call_parser,
                    images=sources,
                )

        text = await ticket.run(apply_template, self._work_to_render(template, ticket))
        special = bool(chat.add_special_tokens)
        prompt = await tokenize(
            self.engine, ticket, text, params, add_special_tokens=special, param="messages"
        )
        if sources or chat.mm_processor_kwargs:
            images = need_images(self.engine.renderer.images, "mm_processor_kwargs")
            prompt["prompt_token_ids"], prompt["media"] = await images.place(
                prompt["prompt_token_ids"],
                sources,
                chat.mm_processor_kwargs or {},
                self.engine.model_config.max_model_len,
                lambda size: ticket.charge(size, "messages"),
                ticket.user,
            )
        return prompt

    def _tools(
        self, body: ChatBody, template: str | None, ticket: Ticket
    ) -> tuple[ToolChoice | None, ToolFormat | None]:
        choice = ToolChoice.of(body.tools, body.tool_choice, body.parallel_tool_calls)
        if choice is None:
            return None, None
        ticket.check_room(len(encode(choice.schemas)) * _COST_OF_A_SCHEMA_BYTE, "tools")
        found = self.engine.renderer.dialect(template, True).tool_format(self.args.tool_call_parser)
        if not choice.is_forced and not (found and self.args.enable_auto_tool_choice):
            cause = "The server was started with --no-enable-auto-tool-choice."
            if found is None:
                cause = (
                    "minivllm cannot read the tool calls that this model's chat template asks "
                    "for. If one of its parsers fits, name it with --tool-call-parser."
                )
            remedy = 'A tool_choice that is "required", a named function or "none" works.'
            raise RequestError(f"{cause} {remedy}", "tool_choice")
        return choice, found or FALLBACK

    def _shown_tools(self, chat: Conversation, template: str | None) -> list[Json] | None:
        if not chat.tools:
            return None
        if chat.tool_choice == "none" and (
            self.args.exclude_tools_when_tool_choice_none
            or not self.engine.renderer.dialect(template, True).shows_tools  # we would invite calls
        ):
            return None
        return [_without_nulls(tool) for tool in chat.tools]

    def _work_to_render(self, template: str | None, ticket: Ticket) -> int:
        """A request's own template may run long, however short it is."""
        return ticket.body_size + (0 if template is self.chat_template else SMALL_WORK)

    def _template(self, chat: Conversation) -> str | None:
        nested = (chat.chat_template_kwargs or {}).get("chat_template")
        return self._request_template(chat.chat_template, nested) or self.chat_template

    def _request_template(self, template: str | None, nested: Any) -> str | None:
        if template is None and nested is None:
            return None
        param = "chat_template_kwargs" if template is None else "chat_template"
        if not self.args.trust_request_chat_template:
            raise RequestError(
                "A request may bring a chat_template only if the server was started with "
                "--trust-request-chat-template.",
                param,
            )
        if template is None and not isinstance(nested, str):
            raise RequestError("chat_template must be a string.", param)
        return template or nested

    def _sampling_params(self, body: ChatBody) -> SamplingParams:
        if body.top_logprobs and not body.logprobs:
            raise RequestError("top_logprobs needs logprobs: true.", "top_logprobs")
        logprobs = body.top_logprobs if body.logprobs else None
        echoed = body.echo and not body.stream and body.prompt_logprobs is None
        return body.sampling_params(
            self.engine.model_config,
            max_tokens=body.max_completion_tokens or body.max_tokens,
            logprobs=logprobs,
            prompt_logprobs=logprobs if echoed else body.prompt_logprobs,
        )


@contextlib.contextmanager
def _renaming(names: Mapping[str, str]) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        field = re.split(r"[.\[]", error.param or "")[0]
        error.param = names.get(field, error.param)
        raise


def _arguments(messages: list[Message]) -> Iterator[Any]:
    for message in messages:
        for call in message.tool_calls or ():
            if isinstance(function := call.get("function"), dict):
                yield function.get("arguments")


def _without_nulls(tool: Json) -> Json:
    """A template that finds a description would print None, or fail to join it to a string."""
    if not isinstance(function := tool.get("function"), dict):
        return tool
    return tool | {"function": {key: value for key, value in function.items() if value is not None}}
