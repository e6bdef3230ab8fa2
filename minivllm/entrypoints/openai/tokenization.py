"""POST /tokenize and /detokenize, which give the ids that a generation would get."""

from __future__ import annotations

import asyncio

from fastapi import FastAPI, Response
from pydantic import Field, StrictInt

from minivllm.entrypoints.openai.chat_pipeline import ChatPipeline, Conversation, Message
from minivllm.entrypoints.openai.fields import Body
from minivllm.entrypoints.openai.replies import json_reply
from minivllm.protocol.errors import RequestError


class TokenizeBody(Conversation):
    prompt: str | None = None
    messages: list[Message] = Field(default_factory=list)
    return_token_strs: bool = False


class DetokenizeBody(Body):
    tokens: list[StrictInt]


def add_routes(app: FastAPI, pipeline: ChatPipeline) -> None:
    engine = pipeline.engine

    @app.post("/tokenize")
    async def tokenize(body: TokenizeBody) -> Response:
        body.check_model(engine.model_config)
        if (body.prompt is not None) == bool(body.messages):
            raise RequestError("Give either prompt or messages.", "prompt")
        if body.prompt is None:
            ids = (await pipeline.render(body))["prompt_token_ids"]
        else:
            special = body.add_special_tokens is not False
            encode = engine.renderer.encode
            ids = await asyncio.to_thread(encode, body.prompt, add_special_tokens=special)
        names = None
        if body.return_token_strs:
            names = await asyncio.to_thread(engine.tokenizer.convert_ids_to_tokens, ids)
        limit = engine.model_config.max_model_len
        return json_reply(
            {"count": len(ids), "max_model_len": limit, "tokens": ids, "token_strs": names}
        )

    @app.post("/detokenize")
    async def detokenize(body: DetokenizeBody) -> Response:
        body.check_model(engine.model_config)
        try:
            text = await asyncio.to_thread(engine.renderer.decode, body.tokens)
        except RequestError as error:
            raise RequestError(str(error), "tokens") from error
        return json_reply({"prompt": text})
