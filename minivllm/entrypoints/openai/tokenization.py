"""POST /tokenize and /detokenize, which give the ids that a generation would get."""

from __future__ import annotations

from fastapi import FastAPI, Request, Response
from pydantic import Field, StrictInt

from minivllm.entrypoints.openai import prompts
from minivllm.entrypoints.openai.admission import Ticket
from minivllm.entrypoints.openai.chat_pipeline import ChatPipeline, Conversation, Message
from minivllm.entrypoints.openai.fields import Body, Many
from minivllm.entrypoints.openai.replies import json_reply
from minivllm.protocol.errors import RequestError


class TokenizeBody(Conversation):
    prompt: str | None = None
    messages: Many[Message] = Field(default_factory=list)
    return_token_strs: bool = False


class DetokenizeBody(Body):
    tokens: Many[StrictInt]


def add_routes(app: FastAPI, pipeline: ChatPipeline) -> None:
    engine = pipeline.engine

    @app.post("/tokenize")
    async def tokenize(body: TokenizeBody, request: Request) -> Response:
        ticket: Ticket = request.state.ticket
        body.check_model(engine.model_config)
        if (body.prompt is not None) == bool(body.messages):
            raise RequestError("Give either prompt or messages.", "prompt")
        if body.prompt is None:
            prompt = await pipeline.render(body, ticket)
        else:
            special = body.add_special_tokens is not False
            prompt = await prompts.tokenize(
                engine, ticket, body.prompt, None, add_special_tokens=special
            )
        ids, names = prompt["prompt_token_ids"], None
        if body.return_token_strs:
            names = await ticket.run(lambda: engine.tokenizer.convert_ids_to_tokens(ids))
        limit = engine.model_config.max_model_len
        return json_reply(
            {"count": len(ids), "max_model_len": limit, "tokens": ids, "token_strs": names}
        )

    @app.post("/detokenize")
    async def detokenize(body: DetokenizeBody, request: Request) -> Response:
        body.check_model(engine.model_config)
        text = await request.state.ticket.run(lambda: engine.renderer.decode(body.tokens))
        return json_reply({"prompt": text})
