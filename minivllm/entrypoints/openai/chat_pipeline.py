"""ChatPipeline: from a conversation to its generated pieces, whatever the wire format.

An API with other shapes translates its request into a ChatBody, and the pieces into its reply.
"""

from __future__ import annotations

from typing import Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field

from minivllm.config.server_args import ServerArgs
from minivllm.engine.async_llm import AsyncLLM
from minivllm.entrypoints.openai.admission import SMALL_WORK, Ticket
from minivllm.entrypoints.openai.fields import Absent, Body, GenerationBody, Many, not_supported
from minivllm.entrypoints.openai.generation import Generation
from minivllm.entrypoints.openai.prompts import tokenize
from minivllm.protocol.errors import RequestError
from minivllm.protocol.inputs import TokensPrompt
from minivllm.protocol.sampling_params import SamplingParams


class Message(BaseModel):
    model_config = ConfigDict(extra="allow")  # name, tool_call_id and the like go to the template

    role: str
    content: str | Many[dict[str, Any] | str] | None = None
    tool_calls: Many[dict[str, Any]] | None = None

    def model_post_init(self, context: Any) -> None:
        """Being Python, this lets other threads run while pydantic checks a very long list."""

    def given_fields(self) -> dict[str, Any]:
        return {name: value for name, value in self if name in self.model_fields_set}


class Conversation(Body):
    """The fields that decide a chat's prompt."""

    messages: Many[Message] = Field(min_length=1)
    tools: Many[dict[str, Any]] | None = None
    documents: Many[dict[str, Any]] | None = None
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = (
        None
    )
    add_generation_prompt: bool | None = Field(None, description="Default: unless continuing.")
    continue_final_message: bool = False
    add_special_tokens: bool | None = Field(None, description="Default: false for messages.")

    @property
    def opens_new_message(self) -> bool:
        if self.add_generation_prompt is None:
            return not self.continue_final_message
        return self.add_generation_prompt


class ChatBody(GenerationBody, Conversation):
    absent: ClassVar[Absent] = GenerationBody.absent | {
        "functions": ("tool calls", []),
        "function_call": ("tool calls", "none"),
        "include_reasoning": ("reasoning parsers", True),
        "web_search_options": ("web search",),
        "modalities": ("images or audio", ["text"], []),
        "audio": ("images or audio",),
        "mm_processor_kwargs": ("images or audio", {}),
    }

    max_completion_tokens: int | None = Field(None, ge=1, description="Beats max_tokens.")
    max_tokens: int | None = Field(None, description="Default: the room left in the context.")
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=-1)
    tool_choice: Literal["none", "auto", "required"] | dict[str, Any] | None = None
    parallel_tool_calls: bool = True


class ChatPipeline:
    def __init__(self, engine: AsyncLLM, args: ServerArgs, chat_template: str | None) -> None:
        self.engine, self.args, self.chat_template = engine, args, chat_template

    async def start(self, body: ChatBody, request_id: str, ticket: Ticket) -> Generation:
        """Raises RequestError before anything runs. The generation ends with the ticket."""
        body.check_model(self.engine.model_config)
        body.check_limits(self.args)
        _refuse_tool_calls(body)
        try:
            params = await Generation.admit(
                self.engine, ticket, 1, lambda: self._sampling_params(body)
            )
            try:
                prompt = await self.render(body, ticket, params)
            except RequestError as error:
                if error.param != "tools":
                    raise
                # The template has no place for tools, and tool_choice says that none may be called.
                prompt = await self.render(body.model_copy(update={"tools": None}), ticket, params)
            return await Generation.start(self.engine, request_id, [prompt], params, body, ticket)
        except RequestError as error:
            # The engine knows these by other names.
            names = {"prompt": "messages", "logprobs": "top_logprobs"}
            error.param = names.get(error.param or "", error.param)
            raise

    async def render(
        self, chat: Conversation, ticket: Ticket, params: SamplingParams | None = None
    ) -> TokensPrompt:
        variables = dict(self.args.default_chat_template_kwargs or {})
        if effort := chat.reasoning_effort:
            variables |= {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        variables |= chat.chat_template_kwargs or {}
        nested = variables.pop("chat_template", None)
        own_template = self._request_template(chat.chat_template, nested)
        text = await ticket.run(
            lambda: self.engine.renderer.chat_text(
                [message.given_fields() for message in chat.messages],
                chat_template=own_template or self.chat_template,
                add_generation_prompt=chat.opens_new_message,
                continue_final_message=chat.continue_final_message,
                tools=chat.tools or None,
                documents=chat.documents,
                chat_template_kwargs=variables,
            ),
            ticket.body_size + (SMALL_WORK if own_template else 0),  # a short one may run long
        )
        special = bool(chat.add_special_tokens)
        return await tokenize(
            self.engine, ticket, text, params, add_special_tokens=special, param="messages"
        )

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


def _refuse_tool_calls(body: ChatBody) -> None:
    """With tool_choice none, the template shows the tools and nothing needs parsing."""
    if body.tool_choice not in (None, "none", "auto"):
        raise not_supported("tool calls", "tool_choice", ', or set it to "none"')
    if body.tools and body.tool_choice != "none":
        raise not_supported("tool calls", "tools", ', or set tool_choice to "none"')
