"""BlockWriter: the base of the Responses and Messages writers, whose replies are lists of blocks.

A non-streamed reply is built as a stream whose events are discarded, so the two cannot differ.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator

from fastapi import Response
from msgspec.json import encode

from minivllm.engine.text.parsing.scanner import Kind
from minivllm.server.chat_reply import ChatReply
from minivllm.server.errors import log_stream_failure
from minivllm.server.generation import Piece
from minivllm.server.http.replies import EventStream, Json, json_reply


class BlockWriter(ABC):
    def __init__(self, reply: ChatReply, is_streamed: bool) -> None:
        self.reply, self.generation = reply, reply.generation
        self.result: Json = {}  # the complete reply, as built so far
        self._is_streamed = is_streamed
        self._events: list[bytes] = []
        self._kind: Kind | None = None  # the kind of the open block, if any
        self._texts: list[str] = []

    async def respond(self) -> Response:
        if self._is_streamed:
            return EventStream(self._stream())
        (piece,) = await self.generation.whole()
        await self._write(piece)
        return json_reply(self.result | self.generation.transfer_fields([piece]))

    def emit(self, event: str, /, **fields: object) -> None:
        if self._is_streamed:
            data = encode({"type": event} | fields)
            self._events.append(b"event: %b\ndata: %b\n\n" % (event.encode(), data))

    @abstractmethod
    def begin_piece(self, piece: Piece) -> None: ...

    @abstractmethod
    def open_block(self, kind: Kind, name: str) -> None:
        """Start a block. For a tool call, `name` is the tool's name."""

    @abstractmethod
    def add_text(self, kind: Kind, text: str) -> None: ...

    @abstractmethod
    def close_block(self, kind: Kind, text: str, is_cut: bool) -> None: ...

    @abstractmethod
    def finish(self, reason: str, piece: Piece) -> None: ...

    @abstractmethod
    def fail(self, error: Exception) -> None:
        """Emit the error event that ends a stream whose HTTP status was already sent."""

    async def _stream(self) -> AsyncIterator[bytes]:
        try:
            if self._events:
                yield self._take_events()
            async for piece in self.generation:
                await self._write(piece)
                if self._events:
                    yield self._take_events()
        except Exception as error:
            log_stream_failure(error)
            self.fail(error)
            yield self._take_events()

    async def _write(self, piece: Piece) -> None:
        width = (self.generation.params.logprobs or 0) + 1
        size = len(piece.new.text) + 10 * width * len(piece.new.logprobs or ())
        await self.generation.context.run(lambda: self._write_now(piece), size)

    def _write_now(self, piece: Piece) -> None:
        self.begin_piece(piece)
        for kind, text in self.reply.parse(piece):
            block: Kind = "call" if kind == "arguments" else kind
            if kind == "call" or block != self._kind:
                self._close(is_cut=False)
                self._kind = block
                self.open_block(block, text)
            if kind != "call":
                self._texts.append(text)
                self.add_text(block, text)
        if reason := self.reply.finish_reason(piece):
            self._close(is_cut=reason in ("length", "abort"))
            self.finish(reason, piece)

    def _close(self, is_cut: bool) -> None:
        if self._kind is not None:
            self.close_block(self._kind, "".join(self._texts), is_cut)
        self._kind, self._texts = None, []

    def _take_events(self) -> bytes:
        events, self._events = self._events, []
        return b"".join(events)
