"""One of several API servers: the usual app, on the connections that the hub hands it."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import logging
import mmap
import os
import socket
import traceback
from typing import Any, NoReturn

import msgspec
import uvicorn

from minivllm.config.logs import configure_logging
from minivllm.engine.text.renderer import Renderer, load_chat_template
from minivllm.engine.text.tokenizer import torch_hidden_if_safe
from minivllm.protocol.errors import ConfigError
from minivllm.server.admission import Admission
from minivllm.server.app import Shared, build_app
from minivllm.server.http.server import prepare_process, uvicorn_config
from minivllm.server.multiprocess.link import Call, Line, Start, printable
from minivllm.server.multiprocess.remote import RemoteLLM, RemoteStore


def main(data: bytes) -> NoReturn:
    start = msgspec.msgpack.decode(data, type=Start)
    line = Line(socket.socket(fileno=start.fds[1]))
    try:
        configure_logging()
        server = _Server(start, line)
        prepare_process()
        server.run([])
    except Exception as error:  # the hub says it, and once for all servers
        cause = str(error) if isinstance(error, ConfigError) else traceback.format_exc()
        with contextlib.suppress(OSError, msgspec.DecodeError):
            line.ask("fail", printable(cause))
        os._exit(1)
    os._exit(0)


class _Server(uvicorn.Server):
    """It knows no deadline: the hub waits for the drain, and then ends it."""

    def __init__(self, start: Start, line: Line) -> None:
        args, config = start.args, start.config
        with torch_hidden_if_safe(config):
            self._engine = engine = RemoteLLM(Renderer(config.model_config), line)
        shared = Shared(
            RemoteStore(line),
            functools.partial(engine.call_hub, "load_adapter"),
            functools.partial(engine.call_hub, "unload_adapter"),
            functools.partial(line.ask, "render_metrics"),
        )
        admission = Admission(args, mmap.mmap(start.fds[3], 0), start.index)
        template = load_chat_template(args.chat_template) if args.chat_template else None
        super().__init__(uvicorn_config(build_app(engine, admission, template, shared), args))
        # The hub says when it starts and stops.
        logging.getLogger("uvicorn.error").addFilter(lambda entry: entry.levelno != logging.INFO)
        self._link_end = socket.socket(fileno=start.fds[0])
        self._door = socket.socket(fileno=start.fds[2])
        self._handshakes: set[asyncio.Task[None]] = set()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._link = await self._engine.connect(self._link_end)
        self._link.lost.add_done_callback(lambda _: os._exit(1))
        self._door.setblocking(False)
        self._link.loop.add_reader(self._door, self._take_connections)

    async def on_tick(self, counter: int) -> bool:
        if counter % 5 == 0:  # twice a second
            self._link.send(Call("beat", "beat", ()))
        return await super().on_tick(counter)

    def handle_exit(self, sig: int, frame: Any) -> None:
        """Signals are the hub's to act on."""

    def _take_connections(self) -> None:
        with contextlib.suppress(BlockingIOError):
            while (message := socket.recv_fds(self._door, 1, 1))[0]:
                for fd in message[1]:
                    task = asyncio.create_task(self._serve_connection(socket.socket(fileno=fd)))
                    self._handshakes.add(task)
                    task.add_done_callback(self._handshakes.remove)
            asyncio.get_running_loop().remove_reader(self._door)  # the hub has closed it
            self.should_exit = True

    async def _serve_connection(self, connection: socket.socket) -> None:
        config, loop = self.config, asyncio.get_running_loop()
        state = {"server_state": self.server_state, "app_state": self.lifespan.state}
        protocol = functools.partial(config.http_protocol_class, config=config, **state)  # type: ignore[call-arg]
        with contextlib.suppress(OSError):  # a client that has left, or speaks no TLS
            await loop.connect_accepted_socket(protocol, connection, ssl=config.ssl)
