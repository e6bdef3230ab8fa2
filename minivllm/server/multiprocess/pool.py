"""The coordinator's server: starts the API servers, passes them connections, and restarts them.

Only the coordinator listens. With SO_REUSEPORT another program could share the port unnoticed, and
if processes share a listening socket, one of them takes most connections.
"""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import logging
import mmap
import socket
import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any

import zmq
from starlette.routing import Router

from minivllm.config.async_engine_args import AsyncConfig
from minivllm.config.options.server_args import ServerArgs
from minivllm.ipc.channel import connect_child
from minivllm.ipc.liveness import Liveness
from minivllm.ipc.restarts import RestartBudget
from minivllm.ipc.rpc import encode
from minivllm.protocol.errors import EngineDeadError
from minivllm.server.admission import Admission, counters_bytes
from minivllm.server.app import Shared
from minivllm.server.http.listener import Listener
from minivllm.server.http.server import Server
from minivllm.server.multiprocess.coordinator import STALL_SECONDS, ApiServerSession, CoordinatorLLM
from minivllm.server.multiprocess.messages import StartServer, ToCoordinator
from minivllm.server.openai.response_store import StoredResponse

logger = logging.getLogger(__name__)

_RETRY_SECONDS = 0.01
_TICK_SECONDS = 0.1  # how often uvicorn calls on_tick


class ApiServerPool:
    """The processes. They start at once, and load their tokenizers while the core loads."""

    def __init__(
        self, args: ServerArgs, config: AsyncConfig, cleanup: contextlib.ExitStack
    ) -> None:
        self._args, self._config = args, config
        self._counters = cleanup.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        self._counters.truncate(counters_bytes(args.api_server_count))
        self.admission = Admission(args, mmap.mmap(self._counters.fileno(), 0))
        self.servers: dict[int, _ApiServerProcess] = {}
        cleanup.callback(self.end)
        for index in range(args.api_server_count):
            self.start(index)

    def start(self, index: int) -> None:
        try:
            self.servers[index] = _ApiServerProcess(
                self._args, self._config, index, self._counters.fileno()
            )
        except (OSError, zmq.ZMQError) as error:
            raise EngineDeadError(f"Cannot start a process for an API server: {error}.") from error

    def end(self) -> None:
        for server in self.servers.values():
            server.end()


class CoordinatorServer(Server):
    """Serves no route itself. It handles signals, drains and watches the engine like any Server."""

    engine: CoordinatorLLM
    serves_http = False

    def __init__(self, pool: ApiServerPool, engine: CoordinatorLLM, listener: Listener) -> None:
        super().__init__(Router(), [engine], pool.admission, listener)
        self._pool, self._calls = pool, _calls(engine, self.args)
        self._restarts = RestartBudget(engine.vllm_config.max_core_restarts)
        self._dispatcher: asyncio.Task[None] | None = None

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        servers = self._pool.servers
        self._supervisors = [asyncio.create_task(self._supervise(index)) for index in servers]
        while not all(server.is_ready for server in servers.values()):
            if self.should_exit:
                return
            await asyncio.sleep(_RETRY_SECONDS)
        self.listener.open().listen(self.config.backlog)
        self._dispatcher = asyncio.create_task(self._dispatch(self.listener.socket))
        pids = ", ".join(str(server.child.process.pid) for server in servers.values())
        logger.info("The API servers are the processes %s.", pids)
        await super().startup(sockets)

    async def on_tick(self, counter: int) -> bool:
        limit = self.engine.vllm_config.core_freeze_timeout
        for server in self._pool.servers.values():
            server.liveness.tick(_TICK_SECONDS)
            if server.is_ready and server.liveness.silent > max(limit, STALL_SECONDS):
                server.note_failure(f"It was silent for {limit:g} s (--core-freeze-timeout).")
                server.child.kill()
        return await super().on_tick(counter)

    async def _close(self, sockets: list[socket.socket] | None) -> None:
        assert self._dispatcher is not None
        self._dispatcher.cancel()
        await asyncio.wait([self._dispatcher])
        self.listener.socket.close()
        for server in self._pool.servers.values():
            server.close()
        await asyncio.wait(self._supervisors)

    def _drop_connections(self) -> None:
        for server in self._pool.servers.values():
            server.child.kill()

    async def _dispatch(self, port: socket.socket) -> None:
        """Pass connections to the servers round-robin. One waits while no server can take it."""
        port.setblocking(False)
        servers, turns = self._pool.servers, itertools.cycle(self._pool.servers)
        while True:
            try:
                connection, _ = await asyncio.get_running_loop().sock_accept(port)
            except OSError:  # accept fails if file descriptors run out, or the client has left
                await asyncio.sleep(_RETRY_SECONDS)
                continue
            with connection:
                while not any(servers[next(turns)].take(connection) for _ in servers):
                    await asyncio.sleep(_RETRY_SECONDS)

    async def _supervise(self, index: int) -> None:
        try:
            while True:
                server = self._pool.servers[index]
                calls = self._calls | {"fail": server.note_failure}
                calls["heartbeat"] = server.note_heartbeat
                session = ApiServerSession(self.engine, calls)
                await session.serve(server.channels, server.child.exit_fd)
                cause = f"API server {index} {server.end()}"
                self.admission.forget(index)
                if self.should_exit:
                    return
                if self._dispatcher is None:  # a failure during start-up is not retried
                    raise EngineDeadError(cause)
                self._restarts.expire()
                logger.warning("%s", self._restarts.spend(cause))
                self._pool.start(index)
        except EngineDeadError as error:
            self.failure, self.deadline = self.failure or error, 0
            self.should_exit = self.admission.is_draining = True


def _calls(engine: CoordinatorLLM, args: ServerArgs) -> dict[str, Callable[..., Any]]:
    """What an API server can call besides the engine's own methods."""
    shared, serials = Shared.of([engine], args), itertools.count()
    store, next_seed = shared.responses, engine.input_processor.seed_for
    return {
        "join": lambda: (engine.vllm_config, engine.infos, next(serials), next_seed("")),
        "is_ready": lambda: engine.is_ready,
        "num_unfinished_requests": lambda: engine.num_unfinished_requests,
        "render_metrics": shared.render_metrics,
        "load_adapter": partial(engine.change_adapters, shared.load_adapter),
        "unload_adapter": partial(engine.change_adapters, shared.unload_adapter),
        "put_response": lambda key, *entry: store.put(key, StoredResponse(*entry)),
        "get_response": store.get,
        "delete_response": store.delete,
    }


class _ApiServerProcess:
    """The coordinator's handle on one API server."""

    def __init__(self, args: ServerArgs, config: AsyncConfig, index: int, counters_fd: int) -> None:
        self.is_ready, self.liveness, self._failure = False, Liveness(), ""
        with contextlib.ExitStack() as cleanup:
            self._connections, childs_end = map(cleanup.enter_context, socket.socketpair())
            self._connections.setblocking(False)
            with childs_end:
                fds = (childs_end.fileno(), counters_fd)
                start = encode(StartServer(args, config, index, *fds))
                self.child, self.channels = connect_child(
                    cleanup, f"{__package__}.child", start, ToCoordinator, num_channels=2, fds=fds
                )
            self._cleanup = cleanup.pop_all()

    def note_heartbeat(self) -> None:
        self.is_ready = True
        self.liveness.note_message()

    def note_failure(self, cause: str) -> None:
        self._failure = f"failed. {cause}"

    def take(self, connection: socket.socket) -> bool:
        """Pass a client's connection. False while the server starts, or is dead or stalled."""
        if self.is_ready and self.liveness.silent < STALL_SECONDS:
            with contextlib.suppress(OSError):
                return bool(socket.send_fds(self._connections, [b"c"], [connection.fileno()]))
        return False

    def close(self) -> None:
        """Have the server exit once its replies are sent."""
        self._connections.close()
        if not self.is_ready:
            self.child.kill()

    def end(self) -> str:
        """Kill the server, and return why it is gone. Safe to call twice."""
        self._cleanup.close()
        return self._failure or self.child.wait()[0]
