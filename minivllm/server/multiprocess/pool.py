"""The hub's server: it starts the API servers, deals connections out to them, and replaces them.

Only the hub listens. With SO_REUSEPORT another program could share the port unnoticed, and of
processes that share a listening socket, one takes most connections.
"""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import logging
import mmap
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable
from typing import Any

import msgspec
from starlette.routing import Router

from minivllm.config.async_engine_args import AsyncConfig
from minivllm.config.options.server_args import ServerArgs
from minivllm.engine.supervision.supervisor import HEALTHY_SECONDS
from minivllm.ipc import children, lifeline
from minivllm.protocol.errors import EngineDeadError
from minivllm.server.admission import Admission, ledger_bytes
from minivllm.server.app import Shared
from minivllm.server.http.listener import Listener
from minivllm.server.http.server import Server
from minivllm.server.multiprocess.hub import HubLLM, Session
from minivllm.server.multiprocess.link import ENGINE_CALLS, Start
from minivllm.server.openai.response_store import Stored

logger = logging.getLogger(__name__)

_RETRY_SECONDS = 0.01
# Silence is counted in uvicorn's ticks, which stand still while the hub itself is stopped.
_TICK_SECONDS = 0.1
_STALL_SECONDS = 2  # a server that is silent for longer gets no new connection


class Pool:
    """The processes. They start at once, to import and load their tokenizers beside the core."""

    def __init__(
        self, args: ServerArgs, config: AsyncConfig, cleanup: contextlib.ExitStack
    ) -> None:
        self._args, self._config = args, config
        self._ledger = cleanup.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        self._ledger.truncate(ledger_bytes(args.api_server_count))
        self.admission = Admission(args, mmap.mmap(self._ledger.fileno(), 0))
        self.children: dict[int, _Child] = {}
        cleanup.callback(self.end)
        for index in range(args.api_server_count):
            self.start(index)

    def start(self, index: int) -> None:
        try:
            self.children[index] = _Child(self._args, self._config, index, self._ledger.fileno())
        except OSError as error:
            raise EngineDeadError(f"Cannot start a process for an API server: {error}.") from error

    def end(self) -> None:
        for child in self.children.values():
            child.end()


class PoolServer(Server):
    """Signals, the drain and the watch on the engine are those of one server."""

    engine: HubLLM

    def __init__(self, pool: Pool, engine: HubLLM, listener: Listener) -> None:
        super().__init__(Router(), engine, pool.admission, listener)
        self._pool, self._calls = pool, _calls(engine, self.args)
        self._restart_times: list[float] = []
        self._failure: EngineDeadError | None = None
        self._dealer: asyncio.Task[None] | None = None
        self._is_closing = False

    def run_until_stopped(self) -> None:
        super().run_until_stopped()
        if self._failure is not None:
            raise self._failure

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        servers = self._pool.children
        self._keepers = [asyncio.create_task(self._keep(index)) for index in servers]
        while not all(child.is_ready for child in servers.values()):
            if self.should_exit:
                return
            await asyncio.sleep(_RETRY_SECONDS)
        self.listener.open().listen(self.config.backlog)
        self._dealer = asyncio.create_task(self._deal(self.listener.socket))
        pids = ", ".join(str(child.process.pid) for child in servers.values())
        logger.info("The API servers are the processes %s.", pids)
        await super().startup(sockets)

    async def on_tick(self, counter: int) -> bool:
        limit = self.engine.vllm_config.core_freeze_timeout
        for child in self._pool.children.values():
            child.silence += _TICK_SECONDS
            if child.is_ready and child.silence > max(limit, _STALL_SECONDS):
                child.note_failure(f"It was silent for {limit:g} s (--core-freeze-timeout).")
                child.process.kill()
        return await super().on_tick(counter)

    def _sockets(self) -> list[socket.socket]:
        return []

    async def _close(self, sockets: list[socket.socket] | None) -> None:
        assert self._dealer is not None
        self._is_closing = True
        self._dealer.cancel()
        await asyncio.wait([self._dealer])
        self.listener.socket.close()
        for child in self._pool.children.values():
            child.close()
        await asyncio.wait(self._keepers)

    def _drop_connections(self) -> None:
        for child in self._pool.children.values():
            child.process.kill()

    async def _deal(self, port: socket.socket) -> None:
        """In turns. A connection waits here while no server can take it."""
        port.setblocking(False)
        servers, turns = self._pool.children, itertools.cycle(self._pool.children)
        while True:
            try:
                connection, _ = await asyncio.get_running_loop().sock_accept(port)
            except OSError:  # out of descriptors, or the client has left
                await asyncio.sleep(_RETRY_SECONDS)
                continue
            with connection:
                while not any(servers[next(turns)].take(connection) for _ in servers):
                    await asyncio.sleep(_RETRY_SECONDS)

    async def _keep(self, index: int) -> None:
        try:
            while True:
                child = self._pool.children[index]
                own: dict[str, Any] = {"beat": child.note_beat, "fail": child.note_failure}
                await Session(self.engine, self._calls | own).serve(child.link_end, child.line_end)
                cause = f"API server {index} {child.end()}"
                self.admission.forget(index)
                if self._is_closing or self.should_exit:
                    return
                self._count_restart(cause)
                self._pool.start(index)
        except EngineDeadError as error:
            self._failure, self.deadline = error, 0
            self.should_exit = self.admission.is_draining = True

    def _count_restart(self, cause: str) -> None:
        if self._dealer is None:
            raise EngineDeadError(cause)
        now, limit = time.monotonic(), self.engine.vllm_config.max_core_restarts
        self._restart_times = [ts for ts in self._restart_times if now - ts < HEALTHY_SECONDS]
        if len(self._restart_times) >= limit:
            bound = f"API servers were restarted {limit} times, the bound of --max-core-restarts."
            raise EngineDeadError(f"{cause} {bound}")
        self._restart_times.append(now)
        logger.warning("%s Restart %d of at most %d.", cause, len(self._restart_times), limit)


def _calls(engine: HubLLM, args: ServerArgs) -> dict[str, Callable[..., Any]]:
    shared, serials = Shared.of(engine, args), itertools.count()
    store, draw_seed = shared.responses, engine.input_processor.seed_for
    return {name: getattr(engine, name) for name in ENGINE_CALLS} | {
        "join": lambda: (engine.vllm_config, engine.infos, next(serials), draw_seed("")),
        "is_ready": lambda: engine.is_ready,
        "num_unfinished_requests": lambda: engine.num_unfinished_requests,
        "render_metrics": shared.render_metrics,
        "load_adapter": shared.load_adapter,
        "unload_adapter": shared.unload_adapter,
        "put_response": lambda key, *entry: store.put(key, Stored(*entry)),
        "get_response": store.get,
        "delete_response": store.delete,
    }


class _Child:
    """One process. Its sockets are pairs without a name, so no file can be left behind."""

    def __init__(self, args: ServerArgs, config: AsyncConfig, index: int, ledger: int) -> None:
        self.is_ready, self.silence, self._failure = False, 0.0, ""
        ours, theirs = zip(*(socket.socketpair() for _ in range(4)), strict=True)
        self.link_end, self.line_end, self._door, self._lifeline = ours
        self._door.setblocking(False)
        *fds, their_lifeline = (end.fileno() for end in theirs)
        start = msgspec.msgpack.encode(Start(args, config, index, [*fds, ledger]))
        self.process = children.start(
            __package__,
            stdin=subprocess.PIPE,  # and not its arguments, where all could read the API key
            pass_fds=[*fds, ledger, their_lifeline],
        )
        lifeline.signal_on_close(their_lifeline, signal.SIGKILL)
        lifeline.arm(their_lifeline, self.process.pid)
        for end in theirs:
            end.close()
        assert self.process.stdin is not None
        with contextlib.suppress(BrokenPipeError), self.process.stdin as stdin:
            stdin.write(start)

    def note_beat(self) -> None:
        self.is_ready, self.silence = True, 0.0

    def note_failure(self, cause: str) -> None:
        self._failure = f"failed. {cause}"

    def take(self, connection: socket.socket) -> bool:
        """False while it starts, and once it is dead or far behind."""
        if self.is_ready and self.silence < _STALL_SECONDS:
            with contextlib.suppress(OSError):
                return bool(socket.send_fds(self._door, [b"c"], [connection.fileno()]))
        return False

    def close(self) -> None:
        """Have it exit when its replies are sent."""
        self._door.close()
        if not self.is_ready:
            self.process.kill()

    def end(self) -> str:
        """Returns why it is gone. Safe to call twice."""
        self.process.kill()
        code = self.process.wait()
        self._door.close()
        self._lifeline.close()
        return self._failure or children.describe_exit(code)[0]
