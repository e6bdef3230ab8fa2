"""Connection: uvicorn's HTTP protocol, with the bounds on a client that it lacks."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from http import HTTPStatus
from typing import Any

from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from minivllm.config.server_args import ServerArgs
from minivllm.entrypoints.openai.errors import Refusal, encode_error


class Connection(HttpToolsProtocol):
    """Drops a client that sends or reads too slowly, and refuses headers that are too large.

    To the app, a dropped client is one that has disconnected, so its request is aborted.
    """

    def __init__(self, args: ServerArgs, **uvicorns: Any) -> None:
        super().__init__(**uvicorns)
        self._timeout, self._max_header_size = args.client_timeout, args.max_header_size
        self._request_timer: asyncio.TimerHandle | None = None  # runs while we await a request
        self._reply_timer: asyncio.TimerHandle | None = None  # runs while we cannot write
        self._header_size = 0  # of the headers that are coming in

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.app_state = self.app_state | {"write_chunk": _chunk_writer(transport, self.flow)}
        self._await_request()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._stop_awaiting_request()
        if self._reply_timer is not None:
            self._reply_timer.cancel()

    def data_received(self, data: bytes) -> None:
        self._header_size += len(data)  # the parser keeps a header to itself until it is whole
        super().data_received(data)
        if self.transport.is_closing():
            return
        if self._header_size > self._max_header_size:
            self.send_400_response("")
        elif self.cycle is None or self.cycle.more_body or self.cycle.response_complete:
            self._await_request()
        else:
            self._stop_awaiting_request()

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._stop_awaiting_request()  # the request gets its full time, whatever came before it

    def on_headers_complete(self) -> None:
        self._header_size = len(self.url) + sum(len(k) + len(v) + 4 for k, v in self.headers)
        if self._header_size > self._max_header_size:
            raise ValueError  # the parser stops, and uvicorn calls send_400_response
        self._header_size = 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._header_size = 0
        super().on_body(body)

    def send_400_response(self, msg: str) -> None:
        refusal = Refusal(400, "The request is not valid HTTP.")
        if self._header_size > self._max_header_size:
            limit = f"{self._max_header_size:,} bytes"
            refusal = Refusal(431, f"The headers have over {limit}. Raise --max-header-size.")
        status, body = encode_error(refusal)
        self.transport.write(
            b"HTTP/1.1 %d %b\r\ncontent-type: application/json\r\ncontent-length: %d\r\n"
            b"connection: close\r\n\r\n%b"
            % (status, HTTPStatus(status).phrase.encode(), len(body), body)
        )
        self.transport.close()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._await_reading(unsent_before=float("inf"))

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._reply_timer is not None:
            self._reply_timer.cancel()

    def _await_request(self) -> None:
        if self._request_timer is None:
            self._request_timer = self.loop.call_later(self._timeout, self.transport.abort)

    def _stop_awaiting_request(self) -> None:
        if self._request_timer is not None:
            self._request_timer.cancel()
            self._request_timer = None

    def _await_reading(self, unsent_before: float) -> None:
        unsent = self.transport.get_write_buffer_size()
        if unsent < unsent_before:
            self._reply_timer = self.loop.call_later(self._timeout, self._await_reading, unsent)
        else:
            self.transport.abort()


def _chunk_writer(transport: asyncio.Transport, flow: FlowControl) -> Callable[[bytes], bool]:
    """For `request.state`. It spares a token the way through a task and each layer's `send`."""
    is_closing, write = transport.is_closing, transport.write

    def write_chunk(data: bytes) -> bool:
        """Add to a streamed reply that has begun. Returns whether there is room for more."""
        if is_closing():
            return False
        write(b"%x\r\n%b\r\n" % (len(data), data))
        return not flow.write_paused

    return write_chunk
