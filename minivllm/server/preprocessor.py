"""Preprocessor: turns a route's prompts and params into requests that are ready for the engine.

It validates the params once, takes queue slots, renders and tokenizes each prompt, and charges
the memory of each step to the request context. Slow steps run in threads. A bad request raises
RequestError here, before any of its prompts has been submitted.
"""

from __future__ import annotations

import copy
import logging
from contextlib import AbstractContextManager
from typing import Any, TypeAlias

from minivllm.config.options.server_args import ServerArgs
from minivllm.engine.input_processor import ProcessedRequest
from minivllm.engine.kv_transfer_params import KEY, for_prompt
from minivllm.engine.media.prompt import need_images, read_embeds_prompt
from minivllm.engine.protocol import EngineClient
from minivllm.engine.text.renderer import jinja_fault
from minivllm.protocol.errors import RequestError
from minivllm.protocol.inputs import EmbedsPrompt, TokensPrompt
from minivllm.protocol.pooling import PoolingParams
from minivllm.protocol.sampling_params import SamplingParams
from minivllm.server import costs
from minivllm.server.admission import HUGE_WORK, SMALL_WORK, RequestContext
from minivllm.server.conversation import Conversation
from minivllm.server.errors import over_limit
from minivllm.server.fields import GenerationBody, QueuedBody
from minivllm.server.http.bodies import measure_embedded_json

logger = logging.getLogger(__name__)

RawPrompt: TypeAlias = Conversation | str | list[int] | EmbedsPrompt


class Preprocessor:
    """One for each served model. `chat_template` is the text of --chat-template."""

    def __init__(self, engine: EngineClient, args: ServerArgs, chat_template: str | None) -> None:
        self.engine, self.args, self.chat_template = engine, args, chat_template
        self.name = engine.model_config.served_model_name
        self._inputs, self._renderer = engine.input_processor, engine.renderer
        own = None if chat_template else getattr(self._renderer.tokenizer, "chat_template", None)
        for text in own.values() if isinstance(own, dict) else [own]:
            if isinstance(text, str) and (fault := jinja_fault(text)):  # plain prompts still work
                logger.warning(
                    "Chats with %s will fail, as its chat template is not valid Jinja (%a). Give "
                    "another with --chat-template.",
                    self.name,
                    fault[:200],
                )

    async def prepare(
        self,
        context: RequestContext,
        body: GenerationBody,
        request_id: str,
        prompts: list[RawPrompt],
        params: SamplingParams,
        add_special_tokens: bool = True,
    ) -> list[ProcessedRequest]:
        """One engine request per prompt, for `Generation.submit`. Normalizes `params` in place."""
        work = context.body_size if self._inputs.is_slow(None, params) else 0
        await context.run(lambda: self._validate(context, params), work)
        context.hold_queue_slots(len(prompts) * params.n)
        await context.add_salt(body.cache_salt)
        requests = []
        for index, prompt in enumerate(prompts):
            tokens = await self.tokenize(context, prompt, params, add_special_tokens)
            prompt_params = params
            if body.kv_transfer_params:
                transfer = {KEY: for_prompt(body.kv_transfer_params, index)}
                prompt_params = copy.copy(params)
                prompt_params.extra_args = (params.extra_args or {}) | transfer
            name = request_id if len(prompts) == 1 else f"{request_id}-{index}"
            requests.append(await self._process(context, body, name, tokens, prompt_params, index))
        return requests

    async def prepare_pooling(
        self,
        context: RequestContext,
        body: QueuedBody,
        request_id: str,
        prompts: list[Any],
        params: PoolingParams,
        task: str | None,
        field: str,
    ) -> tuple[list[ProcessedRequest], int]:
        """Like `prepare`, and also returns the token count. Errors in a prompt name `field`."""
        if len(prompts) > self.args.max_prompts:
            raise over_limit("inputs", len(prompts), self.args.max_prompts, "--max-prompts", field)
        params = self._inputs.pooling.checked_params(params, task=task)
        context.hold_queue_slots(len(prompts))
        await context.add_salt(body.cache_salt)
        if isinstance(prompts[0], Conversation):
            prompts = [await self.tokenize(context, prompts[0])]
        tokenized: list[Any] = []
        requests: list[ProcessedRequest] = []

        def borrow(num_text_bytes: int) -> AbstractContextManager[None]:
            return context.borrow(num_text_bytes * costs.TOKENIZING_A_BYTE, field)

        def tokenize_all() -> None:
            for prompt in self._inputs.pooling.tokenize(prompts, [params] * len(prompts), borrow):
                length = len(prompt["prompt_token_ids"])
                context.charge(costs.of_pooling(length, params, self.engine.model_config), field)
                tokenized.append(prompt)

        try:
            await context.run(tokenize_all)
            for index, prompt in enumerate(tokenized):
                name = request_id if len(prompts) == 1 else f"{request_id}-{index}"
                requests.append(await self._process(context, body, name, prompt, params, index))
        except RequestError as error:
            if error.param != "prompt" or field == "prompt":
                raise
            index = len(tokenized) if len(tokenized) < len(prompts) else len(requests)
            raise RequestError(f"Input {index}: {error}", field) from None
        return requests, sum(len(prompt["prompt_token_ids"]) for prompt in tokenized)

    async def tokenize(
        self,
        context: RequestContext,
        prompt: RawPrompt,
        params: SamplingParams | None = None,
        add_special_tokens: bool = True,
    ) -> TokensPrompt:
        """With `params`, a text far longer than the context is rejected or truncated early."""
        if isinstance(prompt, Conversation):
            return await self._tokenize_chat(context, prompt, params)
        if isinstance(prompt, str):
            return await self._tokenize_text(context, prompt, params, add_special_tokens, "prompt")
        if isinstance(prompt, list):
            return TokensPrompt(prompt_token_ids=prompt)
        assert params is not None
        context.charge(costs.EMBEDS_BYTE * len(prompt["prompt_embeds"]), "prompt_embeds")
        config = self.engine.model_config
        return await context.run(lambda: read_embeds_prompt(prompt, params, config))

    def template_for(self, context: RequestContext, chat: Conversation) -> tuple[str | None, int]:
        """The chat template to use, and the work of rendering it, as `context.run` counts it."""
        if template := chat.own_template(self.args):
            return template, context.body_size + SMALL_WORK  # even a short template may be slow
        return self.chat_template, context.body_size

    def _validate(self, context: RequestContext, params: SamplingParams) -> None:
        self._inputs.check_against_model(params)
        if given := params.structured_outputs:
            measure_embedded_json(context, [given.json, given.structural_tag], "structured_outputs")
        context.charge(costs.of_bad_words(params), "bad_words")

    async def _tokenize_chat(
        self, context: RequestContext, chat: Conversation, params: SamplingParams | None
    ) -> TokensPrompt:
        template, work = self.template_for(context, chat)
        sources: list[Any] = []

        def render() -> str:
            measure_embedded_json(context, chat.tool_call_arguments(), "messages")
            with context.borrow(context.text_bytes * costs.RENDERING_A_BYTE, "messages"):
                return chat.render(self._renderer, self.args, template, sources)

        text = await context.run(render, work)
        special = bool(chat.add_special_tokens)
        prompt = await self._tokenize_text(context, text, params, special, "messages")
        if sources or chat.mm_processor_kwargs:
            images = need_images(self._renderer.images, "mm_processor_kwargs")
            prompt["prompt_token_ids"], prompt["media"] = await images.place(
                prompt["prompt_token_ids"],
                sources,
                chat.mm_processor_kwargs or {},
                self.engine.model_config.max_model_len,
                lambda size: context.charge(size, "messages"),
                context.user,
            )
        return prompt

    async def _tokenize_text(
        self,
        context: RequestContext,
        text: str,
        params: SamplingParams | None,
        add_special_tokens: bool,
        param: str,
    ) -> TokensPrompt:
        def encode() -> TokensPrompt:
            kept = text if params is None else self._inputs.trim(text, params, param)
            with context.borrow(_utf8_size(kept) * costs.TOKENIZING_A_BYTE, param):
                ids = self._renderer.encode(
                    kept, add_special_tokens=add_special_tokens, param=param
                )
            context.charge(len(ids) * costs.TOKEN_ID, param)
            return TokensPrompt(prompt=kept, prompt_token_ids=ids)

        return await context.run(encode, _utf8_size(text[:HUGE_WORK]))

    async def _process(
        self,
        context: RequestContext,
        body: QueuedBody,
        request_id: str,
        prompt: TokensPrompt,
        params: SamplingParams | PoolingParams,
        index: int,
    ) -> ProcessedRequest:
        request = await self._inputs.process_async(
            request_id, prompt, params, body.priority, is_validated=True
        )
        request.core.cache_salt = context.cache_salt
        context.charge(costs.of_request(request, self.engine.vllm_config, is_first=index == 0))
        await context.yield_to_loop()
        return request


def _utf8_size(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode(errors="replace"))
