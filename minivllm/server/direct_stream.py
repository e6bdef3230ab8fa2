"""The fast path of a plain text stream: chunks go straight to the socket, bypassing ASGI.

On the normal path, each token wakes the request's task, builds a RequestOutput, and passes through
the `send` of every middleware. Here the engine's step callback writes the chunk itself, through
`RequestStream.relay_text`. The first chunk, the last one and any that meet backpressure take the
normal path. The bytes sent are the same either way. A saturated server sends 2 to 4 times as many
chunks per second this way: see Streaming in docs/performance.md.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from fastapi import Request
from msgspec.json import encode

from minivllm.server.generation import Generation, Piece
from minivllm.server.http.replies import escape_line_breaks


async def relay(
    request: Request,
    generation: Generation,
    previous: Piece,
    to_events: Callable[[Piece], bytes],
    is_parsed: bool,
) -> None:
    """Write the text that follows `previous`, until the choice ends or the client falls behind.

    `is_parsed` means that `to_events` looks for reasoning or tool calls, so it must see all text.
    """
    transport, flow = request.state.transport, request.state.flow  # Connection sets this state
    template = replace(previous, is_first=False, new=replace(previous.new, text="\0", token_ids=[]))
    if not is_parsed:
        before, _, after = escape_line_breaks(to_events(template)).rpartition(encode("\0"))

    def write(text: str) -> bool:
        """Returns whether the socket has room for more."""
        if is_parsed:
            template.new.text = text
            data = escape_line_breaks(to_events(template))
        else:
            data = before + escape_line_breaks(encode(text)) + after
        if transport.is_closing():
            return False
        transport.write(b"%x\r\n%b\r\n" % (len(data), data))  # HTTP/1.1 chunked encoding
        return not flow.write_paused

    await generation.streams[0].relay_text(write)
