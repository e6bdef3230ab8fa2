"""Server: uvicorn, made to announce itself and to end cleanly at a signal or the core's death."""

from __future__ import annotations

import asyncio
import gc
import json
import logging
import shlex
import socket
import time
from typing import Any

import uvicorn
from starlette.types import ASGIApp

from minivllm.config.server_args import ServerArgs
from minivllm.engine.async_llm import AsyncLLM
from minivllm.entrypoints.openai.listener import Listener
from minivllm.protocol.errors import EngineDeadError

logger = logging.getLogger(__name__)

# Longer than clients and proxies keep an idle connection, so that they never reuse a closing one.
KEEP_ALIVE_SECONDS = 75
# How long /health answers 503 after the core has died, before the process exits.
LINGER_SECONDS = 2
# How long clients get to read the error that ends their stream.
FAREWELL_SECONDS = 0.5


class Server(uvicorn.Server):
    def __init__(
        self, app: ASGIApp, engine: AsyncLLM, args: ServerArgs, listener: Listener
    ) -> None:
        super().__init__(
            uvicorn.Config(
                app,
                lifespan="off",
                ws="none",
                log_level=args.uvicorn_log_level,
                access_log=not args.disable_uvicorn_access_log,
                timeout_keep_alive=KEEP_ALIVE_SECONDS,
                ssl_certfile=args.ssl_certfile,
                ssl_keyfile=args.ssl_keyfile,
            )
        )
        self.engine, self.args, self.listener = engine, args, listener
        self.deadline = float("inf")  # when open requests are cut off
        self.engine_died = False

    def run_until_stopped(self) -> None:
        """Returns after a signal. Raises EngineDeadError if the core died first."""
        gc.freeze()  # or each full collection walks all of transformers, and stalls every stream
        self.run([self.listener.open()])
        if self.engine_died:
            raise EngineDeadError(
                "The engine core died, so the server has stopped. If the log above gives no "
                "cause, the system may have killed it for lack of memory."
            )

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self.watcher = asyncio.create_task(self._watch_engine())
        logger.info("%s", self._greeting())

    def handle_exit(self, sig: int, frame: Any) -> None:
        """The first signal gives open requests time to finish. A second one does not."""
        self.deadline = time.monotonic() + (0 if self.should_exit else self.args.shutdown_timeout)
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self.watcher.cancel()
        drained = asyncio.create_task(super().shutdown(sockets))
        while not drained.done() and time.monotonic() < self.deadline:
            await asyncio.wait([drained], timeout=0.05)
        self.engine.shutdown()  # what is still open ends with an error
        await asyncio.wait([drained], timeout=FAREWELL_SECONDS)
        for connection in list(self.server_state.connections):
            connection.transport.abort()  # a client that has stopped reading
        await drained

    async def _watch_engine(self) -> None:
        await self.engine.wait_until_dead()
        # A supervisor may send its SIGTERM to the core too.
        self.engine_died = not self.should_exit
        await asyncio.sleep(LINGER_SECONDS)
        self.should_exit, self.deadline = True, 0

    def _greeting(self) -> str:
        name = self.engine.model_config.served_model_name
        text = f"Serving {name} on {self.listener.url()}."
        if self.listener.is_loopback:
            text += " To admit other machines, or from a container, pass --host 0.0.0.0."
        tokenizer = self.engine.tokenizer
        body: dict[str, Any]
        if tokenizer is not None and (self.args.chat_template or tokenizer.chat_template):
            route, body = "chat/completions", {"messages": [{"role": "user", "content": "Hello!"}]}
        else:
            route, body = "completions", {"prompt": [1, 2, 3] if tokenizer is None else "Hello,"}
        curl = [f"curl {self.listener.url(for_client=True)}/v1/{route}"]
        if self.args.uds:
            curl.append(f"--unix-socket {shlex.quote(self.args.uds)}")
        if self.args.api_key:
            curl.append('-H "Authorization: Bearer $API_KEY"')
        curl.append("-H 'Content-Type: application/json'")
        curl.append(f"-d '{json.dumps(body | {'max_tokens': 50})}'")
        return f"{text} Try:\n  {' '.join(curl)}"
