"""The forms of a reply: one JSON body, a large one in chunks, or a stream of events."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterator
from typing import Any

from fastapi import Response
from msgspec.json import encode
from starlette.types import Receive, Scope, Send

from minivllm.server.admission import SMALL_WORK, RequestContext
from minivllm.server.http.lazy_json import CHUNK_BYTES, fragments, next_chunk

Json = dict[str, Any]
_LINE_BREAKS = [(chr(code).encode(), b"\\u%04x" % code) for code in (0x85, 0x2028, 0x2029)]


def json_reply(content: Any) -> Response:
    return Response(encode(content), media_type="application/json")


async def lazy_json_reply(context: RequestContext, content: Any, work: int) -> Response:
    """For a reply that may be large, which is then encoded only as fast as its client reads it.

    `work` is the size of the job, as `RequestContext.run` counts it.
    """
    chunks = chunks_of(context, fragments(content), work)
    first = await anext(chunks)
    if len(first) < CHUNK_BYTES:
        return Response(first, media_type="application/json")
    return _ChunkedReply(chunks, first)


async def chunks_of(
    context: RequestContext, pieces: Iterator[bytes], work: int
) -> AsyncIterator[bytes]:
    # One chunk is never huge work, whatever the whole reply is.
    while chunk := await context.run(lambda: next_chunk(pieces), min(work, SMALL_WORK)):
        yield chunk
        if len(chunk) < CHUNK_BYTES:
            return


class _ChunkedReply(Response):
    """Leaner than StreamingResponse, as RequestLifetime sees disconnects."""

    media_type = "application/json"

    def __init__(
        self, chunks: AsyncIterator[bytes], first: bytes = b"", headers: Json | None = None
    ) -> None:
        self.chunks, self.first, self.status_code, self.background = chunks, first, 200, None
        self.init_headers(headers)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        if self.first:
            await send({"type": "http.response.body", "body": self.first, "more_body": True})
        async for chunk in self.chunks:
            chunk = escape_line_breaks(chunk)
            await send({"type": "http.response.body", "body": chunk, "more_body": True})
        await send({"type": "http.response.body", "body": b""})


class EventStream(_ChunkedReply):
    """Server-sent events."""

    media_type = "text/event-stream"

    def __init__(self, events: AsyncIterator[bytes]) -> None:
        super().__init__(events, headers={"Cache-Control": "no-cache", "X-Accel-Buffering": "no"})


def escape_line_breaks(event: bytes) -> bytes:
    """JSON lets these stand in a string, but clients that use str.splitlines would cut there."""
    if not event.isascii():
        for raw, escaped in _LINE_BREAKS:
            event = event.replace(raw, escaped)
    return event
