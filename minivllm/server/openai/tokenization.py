"""POST /tokenize and /detokenize, which give the ids of a generation, and GET /tokenizer_info."""

from __future__ import annotations

from collections import Counter
from typing import Any

from fastapi import FastAPI, Request, Response
from pydantic import Field, StrictInt

from minivllm.protocol.errors import RequestError
from minivllm.server import costs, prompts
from minivllm.server.admission import Ticket
from minivllm.server.chat_pipeline import ChatPipeline, Conversation, Message
from minivllm.server.fields import Body, Many
from minivllm.server.http.replies import json_reply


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
        body.check_model(engine)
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
            ticket.charge(len(ids) * costs.DECODING_A_TOKEN, "return_token_strs")
            names = await ticket.run(lambda: engine.tokenizer.convert_ids_to_tokens(ids))
        limit = engine.model_config.max_model_len
        return json_reply(
            {"count": len(ids), "max_model_len": limit, "tokens": ids, "token_strs": names}
        )

    @app.post("/detokenize")
    async def detokenize(body: DetokenizeBody, request: Request) -> Response:
        body.check_model(engine)
        ticket: Ticket = request.state.ticket

        def decode() -> Response:
            counts = Counter(body.tokens).items()
            size = sum(count * len(engine.renderer.token_bytes(token)) for token, count in counts)
            cost = len(body.tokens) * costs.DECODING_A_TOKEN + size * costs.DECODING_A_BYTE
            ticket.charge(cost, "tokens")
            return json_reply({"prompt": engine.renderer.decode(body.tokens)})

        return await ticket.run(decode)

    async def tokenizer_info() -> Response:
        if engine.tokenizer is None:
            raise RequestError("This server loaded no tokenizer (--skip-tokenizer-init).")
        return json_reply(_describe(engine.tokenizer, pipeline.chat_template))

    if pipeline.args.enable_tokenizer_info_endpoint:
        app.get("/tokenizer_info")(tokenizer_info)


def _describe(tokenizer: Any, chat_template: str | None) -> dict[str, Any]:
    """The fields of tokenizer_config.json that clients read, and none of the server's paths."""
    template = chat_template or tokenizer.chat_template
    return {
        "tokenizer_class": type(tokenizer).__name__,
        "chat_template": template.get("default") if isinstance(template, dict) else template,
        "model_max_length": min(tokenizer.model_max_length, 2**53),  # 1e30 means no limit
        **{f"{kind}_token": None for kind in ("bos", "eos", "pad", "unk")},
        **tokenizer.special_tokens_map,
    }
