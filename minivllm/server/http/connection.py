"""Connection: uvicorn's HTTP/1.1 protocol, plus timeouts and size limits for clients."""

from __future__ import annotations

import asyncio
from http import HTTPStatus
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from minivllm.config.options.server_args import ServerArgs
from minivllm.server.errors import Refusal, encode_error

# How much a client may send behind a request that is not answered yet (HTTP pipelining).
MAX_PIPELINED_BYTES, MAX_PIPELINED_REQUESTS = 2**20, 256


class Connection(HttpToolsProtocol):
    """Drops a client that sends or reads too slowly, and rejects headers that are too large.

    The app sees a dropped client as a disconnect, so the client's request is aborted.
    """

    def __init__(self, args: ServerArgs, **uvicorns: Any) -> None:
        super().__init__(**uvicorns)
        self._timeout, self._max_header_size = args.client_timeout, args.max_header_size
        self._request_timer: asyncio.TimerHandle | None = None  # timeout for receiving a request
        self._reply_timer: asyncio.TimerHandle | None = None  # timeout for a blocked write
        self._header_size = 0  # bytes received of the current request's headers
        self._active: RequestResponseCycle | None = None  # the request being answered
        self._pipelined_bytes = 0
        self._drops_input = False

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        # direct_stream.py finds the transport and its flow control in `request.state`.
        self.app_state = self.app_state | {"transport": transport, "flow": self.flow}
        self._await_request()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if self._active is not None and not self._active.response_complete:
            self._active.disconnected = True
            self._active.message_event.set()
        self._stop_awaiting_request()
        if self._reply_timer is not None:
            self._reply_timer.cancel()

    def data_received(self, data: bytes) -> None:
        if self._drops_input:
            return  # keep reading and discarding input, or a disconnect would go unnoticed
        self._header_size += len(data)  # count raw bytes, as the parser buffers partial headers
        self._unset_keepalive_if_required()
        try:
            self._parse(data)
        except httptools.HttpParserError:
            self.logger.warning("Invalid HTTP request received.")
            self.send_400_response("")
        if self.transport.is_closing():
            return
        self._bound_pipeline(len(data))
        if self._header_size > self._max_header_size:
            self.send_400_response("")
        elif self.pipeline:
            self._stop_awaiting_request()
        elif self.cycle is None or self.cycle.more_body or self.cycle.response_complete:
            self._await_request()
        else:
            self._stop_awaiting_request()

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._stop_awaiting_request()  # restart the timeout for each new request

    def on_headers_complete(self) -> None:
        self._header_size = len(self.url) + sum(len(k) + len(v) + 4 for k, v in self.headers)
        if self._header_size > self._max_header_size:
            raise ValueError  # raising stops the HTTP parser, and uvicorn sends a 400
        self._header_size = 0
        if not self.parser.should_upgrade():  # `_parse` parses an upgrade request again
            super().on_headers_complete()

    def on_message_complete(self) -> None:
        if not self.parser.should_upgrade():
            super().on_message_complete()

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

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        self._active = cycle
        if cycle.more_body:  # a pipelined request had no timeout while it was queued
            self._await_request()
        super()._start_asgi_task(cycle, app)

    def _parse(self, data: bytes) -> None:
        """Parse input, ignoring any Upgrade header, such as h2c from `curl --http2`.

        The parser treats everything after such headers as the new protocol, including the body. So
        the request is fed to a new parser again, without the Upgrade header.
        """
        while True:
            try:
                return self.parser.feed_data(data)
            except httptools.HttpParserUpgrade as upgrade:
                method, version = self.parser.get_method(), self.parser.get_http_version()
                if method == b"CONNECT":  # the parser treats every CONNECT request as an upgrade
                    raise httptools.HttpParserError from None
                lines = [b"%b %b HTTP/%b" % (method, self.url, version.encode())]
                lines += [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
                data = b"\r\n".join([*lines, b"", data[upgrade.args[0] :]])
                self.parser = httptools.HttpRequestParser(self)

    def _bound_pipeline(self, num_bytes: int) -> None:
        """Keep reading behind pipelined requests, as uvicorn would pause and miss a disconnect.

        Past the limit, the connection closes after the last complete request, and the client must
        resend the others, as HTTP allows.
        """
        self._pipelined_bytes = self._pipelined_bytes + num_bytes if self.pipeline else 0
        if self.pipeline:
            self.flow.resume_reading()
        if (
            self._pipelined_bytes > MAX_PIPELINED_BYTES
            or len(self.pipeline) > MAX_PIPELINED_REQUESTS
        ):
            self._drops_input = True
            if self.cycle.more_body:
                self.pipeline.popleft()  # drop the newest request, which is incomplete
            while len(self.pipeline) > MAX_PIPELINED_REQUESTS:
                self.pipeline.popleft()
            assert self._active is not None
            self.cycle = self.pipeline[0][0] if self.pipeline else self._active
            self.cycle.keep_alive = False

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
