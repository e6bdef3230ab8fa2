"""The forms of a reply: one JSON body, a large one in chunks, or a stream of events.

A large reply is encoded lazily, so that it is never in memory as a whole. In the value to encode,
an iterator stands for a list and a function for its result, evaluated when the encoder gets there.
"""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterable, Iterator
from typing import Any

from fastapi import Response
from msgspec.json import encode
from starlette.types import Receive, Scope, Send

from minivllm.server.admission import SMALL_WORK, RequestContext

Json = dict[str, Any]
CHUNK_BYTES = 2**18
_SHORT_LIST = 16
_LINE_BREAKS = [(chr(code).encode(), b"\\u%04x" % code) for code in (0x85, 0x2028, 0x2029)]


def json_reply(content: Any) -> Response:
    return Response(encode(content), media_type="application/json")


async def lazy_json_reply(context: RequestContext, content: Any, work: int) -> Response:
    """A JSON reply that may be large, and is then encoded only as fast as the client reads it.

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
    # Each chunk is bounded, so even a huge reply never needs the thread for huge jobs.
    while chunk := await context.run(lambda: _next_chunk(pieces), min(work, SMALL_WORK)):
        yield chunk
        if len(chunk) < CHUNK_BYTES:
            return


def lazy_if_long(items: Iterable[Any], count: int) -> Iterable[Any]:
    """An iterator for a long sequence, and a list for a short one, which encodes faster."""
    return list(items) if count <= _SHORT_LIST else iter(items)


def fragments(value: Any) -> Iterator[bytes]:
    """Yield the JSON of `value` in fragments, each ending on a JSON token boundary."""
    try:
        whole = encode(value)
    except TypeError:  # a value that contains an iterator or a function cannot be encoded whole
        pass
    else:
        yield whole
        return
    if callable(value):
        yield from fragments(value())
    elif isinstance(value, dict):
        for index, (key, item) in enumerate(value.items()):
            yield b"%b%b:" % (b"," if index else b"{", encode(key))
            yield from fragments(item)
        yield b"}"
    else:
        yield b"["
        for index, item in enumerate(value):
            if index:
                yield b","
            yield from fragments(item)
        yield b"]"


def _next_chunk(pieces: Iterator[bytes]) -> bytes:
    """Join fragments into a chunk of at least CHUNK_BYTES. Only the last chunk is shorter."""
    taken, size = [], 0
    for piece in pieces:
        taken.append(piece)
        if (size := size + len(piece)) >= CHUNK_BYTES:
            break
    return b"".join(taken)


class _ChunkedReply(Response):
    """Like StreamingResponse, but leaves watching for a disconnect to RequestLifetime."""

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
    """Escape Unicode line breaks: valid in JSON, but clients using str.splitlines split there."""
    if not event.isascii():
        for raw, escaped in _LINE_BREAKS:
            event = event.replace(raw, escaped)
    return event
