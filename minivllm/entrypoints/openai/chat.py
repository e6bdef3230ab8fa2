"""POST /v1/chat/completions: the chat pipeline in OpenAI's wire format."""

from __future__ import annotations

from fastapi import FastAPI, Request, Response

from minivllm.config.server_args import ServerArgs
from minivllm.entrypoints.openai.chat_pipeline import ChatBody, ChatPipeline
from minivllm.entrypoints.openai.generation import Piece
from minivllm.entrypoints.openai.logprobs import LogprobWriter
from minivllm.entrypoints.openai.replies import Envelope, Json


def add_routes(app: FastAPI, pipeline: ChatPipeline, args: ServerArgs) -> None:
    engine = pipeline.engine

    @app.post("/v1/chat/completions")
    async def create_chat_completion(body: ChatBody, request: Request) -> Response:
        reply_id = body.reply_id("chatcmpl-", request)
        generation = await pipeline.start(body, reply_id, request.state.ticket)
        writer = _Writer(body, args.response_role, LogprobWriter(engine, args, body))
        kind = "chat.completion.chunk" if body.stream else "chat.completion"
        envelope = Envelope(reply_id, kind, engine.model_config.served_model_name, generation, args)
        if body.stream:
            return envelope.stream(writer.chunks, body, request)
        return await envelope.whole(writer.whole)


class _Writer:
    def __init__(self, body: ChatBody, role: str, logprobs: LogprobWriter) -> None:
        self.body, self.logprobs = body, logprobs
        last = body.messages[-1]
        self.role = role if body.opens_new_message else last.role
        # echo repeats the last message if the reply is in the same role.
        parts = (last.content or "") if body.echo and last.role == self.role else ""
        if not isinstance(parts, str):
            parts = "\n".join(p if isinstance(p, str) else p.get("text", "") for p in parts)
        self.echoed = parts

    def whole(self, pieces: list[Piece]) -> Json:
        prompt = pieces[0].request
        message = {"role": self.role, "refusal": None, "reasoning": None, "reasoning_content": None}
        return {
            "choices": [
                self._choice(p, "message", message | {"content": self.echoed + p.new.text})
                for p in pieces
            ],
            "prompt_logprobs": self.logprobs.for_prompt(prompt.prompt_logprobs),
            "prompt_token_ids": prompt.prompt_token_ids if self.body.return_token_ids else None,
        }

    def chunks(self, piece: Piece) -> list[Json]:
        text = self.echoed + piece.new.text if piece.is_first else piece.new.text
        chunk = {"choices": [self._choice(piece, "delta", {"content": text})]}
        # The role waits for the first token, as clients time that token by the first chunk.
        return [self._opening(piece), chunk] if piece.is_first else [chunk]

    def _opening(self, piece: Piece) -> Json:
        delta = {"role": self.role, "content": ""}
        choice = {"index": piece.index, "delta": delta, "logprobs": None, "finish_reason": None}
        chunk: Json = {"choices": [choice]}
        if self.body.return_token_ids:
            chunk["prompt_token_ids"] = piece.request.prompt_token_ids
        return chunk

    def _choice(self, piece: Piece, key: str, content: Json) -> Json:
        new, body = piece.new, self.body
        choice: Json = {
            "index": piece.index,
            key: content,
            "logprobs": None,
            "finish_reason": new.finish_reason,
        }
        if new.logprobs is not None:
            top = body.top_logprobs
            choice["logprobs"] = self.logprobs.for_chat(new.token_ids, new.logprobs, top)
        if new.finish_reason:
            choice["stop_reason"] = new.stop_reason
        if body.return_token_ids:
            choice["token_ids"] = new.token_ids
        return choice
