"""Server: uvicorn with a start-up message, and a graceful shutdown on a signal or engine death."""

from __future__ import annotations

import asyncio
import functools
import gc
import json
import logging
import re
import shlex
import socket
import time
from collections.abc import Callable, Sequence
from typing import Any

import uvicorn
from starlette.types import ASGIApp

from minivllm.config.options.server_args import ServerArgs
from minivllm.engine.async_llm import AsyncLLM
from minivllm.protocol.errors import EngineDeadError
from minivllm.server.admission import Admission
from minivllm.server.http import heap
from minivllm.server.http.connection import Connection
from minivllm.server.http.listener import Listener, allow_many_connections

logger = logging.getLogger(__name__)

# The keep-alive outlasts those of clients and proxies, so they never reuse a closing connection.
KEEP_ALIVE_SECONDS = 75
# How long /health answers 503 after the engine has died for good, before the process exits.
LINGER_SECONDS = 2
# How long clients get to read the error that ends their stream.
FINAL_FLUSH_SECONDS = 0.5
LOOPBACK_HINT = " To admit other machines, or from a container, pass --host 0.0.0.0."
_SECRETS = re.compile(r"\?.*|(?<=resp_)\w+", re.DOTALL)


class Server(uvicorn.Server):
    serves_http = True  # False if a subclass takes the listener's connections itself

    def __init__(
        self, app: ASGIApp, engines: Sequence[AsyncLLM], admission: Admission, listener: Listener
    ) -> None:
        super().__init__(uvicorn_config(app, admission.args))
        self.engine, self.args, self.listener = engines[0], admission.args, listener
        self.engines = engines  # the server runs until all are dead
        self.admission = admission
        self.deadline = float("inf")  # the time at which shutdown aborts the remaining requests
        self.failure: EngineDeadError | None = None

    def run_until_stopped(self) -> None:
        """Returns after a signal. Raises EngineDeadError if the engine died first."""
        prepare_process()
        self.run([self.listener.open()] if self.serves_http else [])
        if self.failure is not None:
            raise self.failure

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self.watcher = asyncio.create_task(self._watch_engine())
        logger.info("%s", self._greeting())

    def handle_exit(self, sig: int, frame: Any) -> None:
        """The first signal gives open requests time to finish. A second one does not."""
        self.deadline = time.monotonic() + (0 if self.should_exit else self.args.shutdown_timeout)
        self.should_exit = self.admission.is_draining = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """The port stays open while requests drain, so that probes can tell this from a crash."""
        self.watcher.cancel()
        if self.admission.num_requests and not all(each.errored for each in self.engines):
            logger.info(
                "Waiting up to %g seconds for %d open requests. Signal again to end them now.",
                self.args.shutdown_timeout,
                self.admission.num_requests,
            )
        await self._wait_while(lambda: self.admission.num_requests > 0)
        closed = asyncio.create_task(self._close(sockets))
        flushed = asyncio.gather(*(each.flush_to_disk() for each in self.engines))
        # Wait for the ends of replies to be sent, and for stored KV blocks to be written.
        await self._wait_while(lambda: not (closed.done() and flushed.done()))
        for engine in self.engines:
            engine.shutdown()  # requests that are still open end with an error
        await asyncio.wait([closed], timeout=FINAL_FLUSH_SECONDS)
        self._drop_connections()
        await closed

    async def _close(self, sockets: list[socket.socket] | None) -> None:
        await super().shutdown(sockets)

    def _drop_connections(self) -> None:
        for connection in list(self.server_state.connections):
            connection.transport.abort()  # only clients that stopped reading remain

    async def _wait_while(self, is_busy: Callable[[], bool]) -> None:
        while is_busy() and time.monotonic() < self.deadline:
            await asyncio.sleep(0.02)

    async def _watch_engine(self) -> None:
        await asyncio.gather(*(each.wait_until_dead() for each in self.engines))
        # A process manager may SIGTERM the core too. A death during shutdown is not a failure.
        if not self.should_exit:
            self.failure = self.engine.dead_error
        await asyncio.sleep(LINGER_SECONDS)
        self.should_exit, self.deadline = True, 0

    def _greeting(self) -> str:
        names = ", ".join(each.model_config.served_model_name for each in self.engines)
        text = f"Serving {names} on {self.listener.url()}."
        if self.listener.is_loopback:
            text += LOOPBACK_HINT
        if not self.args.uds:
            text += f" The dashboard is at {self.listener.url(for_client=True)}/dashboard."
        return f"{text} Try:\n  {self._example_request()}"

    def _example_request(self) -> str:
        tokenizer = self.engine.tokenizer
        body: dict[str, Any]
        tasks = self.engine.model_config.supported_tasks
        hello = "Hello!" if tokenizer else [1, 2, 3]
        if self.engine.model_config.pooling:
            route, body = "v1/embeddings" if "embed" in tasks else "pooling", {"input": hello}
        elif self.engine.model_config.speech:
            route, body = "v1/audio/transcriptions", {}
        elif tokenizer is not None and (self.args.chat_template or tokenizer.chat_template):
            messages = [{"role": "user", "content": hello}]
            route, body = "v1/chat/completions", {"messages": messages, "max_tokens": 50}
        else:
            route, body = "v1/completions", {"prompt": hello, "max_tokens": 50}
        curl = [f"curl {self.listener.url(for_client=True)}/{route}"]
        if self.args.uds:
            curl.append(f"--unix-socket {shlex.quote(self.args.uds)}")
        if self.args.api_key:
            curl.append('-H "Authorization: Bearer $API_KEY"')
        name = self.engine.model_config.served_model_name
        named = {"model": name} if len(self.engines) > 1 else {}
        if body:
            data = shlex.quote(json.dumps(named | body))
            curl.append(f"-H 'Content-Type: application/json' -d {data}")
        else:
            curl.append("-F file=@speech.wav")
            curl += [f"--form-string {shlex.quote(f'model={name}')}"] if named else []
        return " ".join(curl)


def uvicorn_config(app: ASGIApp, args: ServerArgs) -> uvicorn.Config:
    config = uvicorn.Config(
        app,
        http=functools.partial(Connection, args),  # type: ignore[arg-type]
        lifespan="off",
        ws="none",
        log_level=args.uvicorn_log_level,
        access_log=not args.disable_uvicorn_access_log,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        ssl_certfile=args.ssl_certfile,
        ssl_keyfile=args.ssl_keyfile,
    )
    for name in ("uvicorn.access", "uvicorn.asgi"):
        logging.getLogger(name).addFilter(_hide_secrets)
    if paths := args.disable_access_log_for_endpoints:
        quiet = {path.strip() for path in paths.split(",")}
        # The arguments of an access line are the client, the method, the path and more.
        logging.getLogger("uvicorn.access").addFilter(
            lambda record: str(tuple(record.args or ())[2]).partition("?")[0] not in quiet
        )
    return config


def _hide_secrets(record: logging.LogRecord) -> bool:
    """Keep query strings, which may hold API keys, and stored responses' ids out of the log."""

    def hidden(value: Any) -> Any:
        if isinstance(value, dict):  # uvicorn's trace level logs ASGI scopes and messages
            return {k: hidden(v) for k, v in value.items() if k in ("type", "path", "status")}
        return _SECRETS.sub("", value) if isinstance(value, str) else value

    if isinstance(record.args, tuple):
        record.args = tuple(map(hidden, record.args))
    return True


def prepare_process() -> None:
    gc.freeze()  # unfrozen, each full GC would scan all of transformers, and stall streams
    gc.set_threshold(20_000)  # a high GC threshold lets a step's outputs be freed first
    heap.limit_spare_memory()
    allow_many_connections()
