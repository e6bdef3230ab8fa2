"""`serve --headless`: runs cores for a front end on another machine, and relays their messages.

A core serves one connection. When either ends, a new core starts and joins again, so the front end
keeps all state that must outlive a core.
"""

from __future__ import annotations

import contextlib
import logging
import socket
import threading
import time
import uuid
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait

import msgspec
import zmq
from zmq.utils.monitor import recv_monitor_message

from minivllm.config import VllmConfig
from minivllm.config.async_engine_args import AsyncConfig, shared_settings
from minivllm.config.options.secret import cluster_secret
from minivllm.engine.supervision import wire
from minivllm.engine.supervision.core_client import POLL_INTERVAL, CoreClient, Fault, wait_readable
from minivllm.engine.supervision.remote_cores import (
    SILENCE_SECONDS,
    CoreGone,
    Hello,
    JoinReply,
    configure_socket,
)
from minivllm.engine.supervision.watchdog import Watchdog
from minivllm.ipc.rpc import Failed, encode
from minivllm.protocol.core import EngineInfo
from minivllm.protocol.errors import ConfigError, EngineDeadError

logger = logging.getLogger(__name__)

_DISCONNECTS = zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED


def run_headless(vllm_config: VllmConfig) -> None:
    """Ends only by an exception, such as KeyboardInterrupt."""
    config, stop = AsyncConfig(**vars(vllm_config)), threading.Event()
    secret = cluster_secret("--headless")
    if not (configs := config.replica_config.local_configs(config)):
        raise ConfigError("--headless needs a --data-parallel-size-local of at least 1.")
    origin = uuid.uuid4().hex
    relays = [_Relay(rank, own, secret, origin, stop) for rank, own in configs.items()]
    with ThreadPoolExecutor(len(relays)) as threads:
        try:
            tasks = [threads.submit(relay.run) for relay in relays]
            while True:  # waits are short, as Python runs signal handlers only between them
                done, running = wait(tasks, POLL_INTERVAL, FIRST_EXCEPTION)
                causes = [task.result() for task in done]
                if not running:
                    raise EngineDeadError(causes[0])
        finally:
            stop.set()


class _Relay:
    """Runs the cores of one rank, one after another, in a thread of its own."""

    def __init__(
        self, rank: int, config: AsyncConfig, secret: bytes, origin: str, stop: threading.Event
    ) -> None:
        self._config, self._secret, self._stop = config, secret, stop
        self._endpoint = config.replica_config.endpoint
        model, settings = config.model_config.source.name, shared_settings(config)
        self._hello = encode(Hello(rank, socket.gethostname(), model, settings, origin))
        self._decode = msgspec.msgpack.Decoder(wire.ToCore | JoinReply).decode
        self._label = f"Replica {rank}: "
        self._has_loaded = False

    def run(self) -> str:
        """Returns why the rank gave up. A failure before the first load raises, and ends all."""
        try:
            while not self._stop.is_set():
                with contextlib.ExitStack() as cleanup:
                    core = CoreClient(self._config)
                    cleanup.callback(core.shutdown)
                    cause = self._serve(core, cleanup.enter_context(zmq.Context()))
                if not self._stop.is_set():
                    logger.warning("%s%s Starting a new core.", self._label, cause)
        except (ConfigError, EngineDeadError) as error:
            if not self._has_loaded:
                raise type(error)(f"{self._label}{error}") from None
            logger.error("%s%s", self._label, error)
            return f"{self._label}{error}"
        return ""

    def _serve(self, core: CoreClient, context: zmq.Context[zmq.Socket[bytes]]) -> str:
        """Join the front end while the core loads, then relay. Returns why that ended."""
        place, limit = self._endpoint, self._config.replica_config.join_timeout
        deadline, info, reported = time.monotonic() + limit, None, set()
        while True:
            with context.socket(zmq.DEALER) as front, contextlib.ExitStack() as cleanup:
                configure_socket(front, self._secret, place, is_server=False)
                front.reconnect_ivl = -1  # a silent reconnect could skip messages
                kinds = _DISCONNECTS | zmq.EVENT_CONNECTED
                events = front.get_monitor_socket(kinds, f"inproc://{uuid.uuid4().hex}")
                cleanup.enter_context(events)
                cleanup.callback(front.disable_monitor)
                if (obstacle := self._join(front, events)) is None:
                    logger.info("%sJoined the front end at %s.", self._label, place)
                    return self._relay(core, info, front, events)
            if obstacle not in reported:
                reported.add(obstacle)
                logger.warning(
                    "%sWaiting for the front end at %s. %s", self._label, place, obstacle
                )
            if time.monotonic() > deadline:
                raise EngineDeadError(
                    f"Could not join the front end at {place} in {limit:g} s "
                    f"(--data-parallel-join-timeout). {obstacle}"
                )
            if self._stop.wait(POLL_INTERVAL):
                return ""
            try:
                info = self._note_ready(core.check_ready()) or info
            except EngineDeadError as error:
                if not self._has_loaded:
                    raise
                return str(error)

    def _join(self, front: zmq.Socket[bytes], events: zmq.Socket[bytes]) -> str | None:
        """Connect and send Hello. Returns why joining failed, or None if it worked."""
        try:
            front.connect(f"tcp://{self._endpoint}")
        except zmq.ZMQError as error:
            raise ConfigError(f"--data-parallel-address is no address: {error}.") from error
        with contextlib.suppress(zmq.Again):  # a send fails if the connection was already refused
            front.send(self._hello, zmq.NOBLOCK)
        obstacle, deadline = "Nothing answers there.", time.monotonic() + SILENCE_SECONDS
        while time.monotonic() < deadline and not self._stop.is_set():
            wait_readable(front, events)
            if front.poll(0):
                return _check(self._decode(front.recv()))
            if events.poll(0):
                if recv_monitor_message(events)["event"] & _DISCONNECTS:
                    break
                obstacle = "It does not complete the handshake. Check that the secret is the same."
        return obstacle

    def _relay(
        self,
        core: CoreClient,
        info: EngineInfo | None,
        front: zmq.Socket[bytes],
        events: zmq.Socket[bytes],
    ) -> str:
        def send(message: wire.FromCore | CoreGone) -> None:
            with contextlib.suppress(zmq.Again):  # the socket monitor reports any disconnect
                front.send(encode(message), zmq.NOBLOCK)

        watchdog, fault = Watchdog(core.pid, self._config), None
        next_check = time.monotonic()
        if info is not None:
            send(wire.Ready(info))
        while fault is None and not self._stop.is_set():
            has_exited = core.exit_fd in wait_readable(front, events, core.message_fd, core.exit_fd)
            while message := core.receive():
                watchdog.note_progress()
                send(message)
                if isinstance(message, wire.Ready):
                    info = self._note_ready(message.info)
                elif isinstance(message, Failed):
                    fault = Fault.of(message)
            while front.poll(0):
                if data := front.recv():  # an empty message only probes the connection
                    if isinstance(received := self._decode(data), JoinReply):
                        return _check(received) or ""
                    core.send(received)
            while events.poll(0):
                if recv_monitor_message(events)["event"] & _DISCONNECTS:
                    return "The link to the front end was lost."
            if has_exited:
                fault = fault or core.read_exit()
            elif time.monotonic() >= next_check and (info is None or not core.is_idle):
                next_check = time.monotonic() + watchdog.interval
                fault = fault or watchdog.check(is_loading=info is None)
        if fault is None:
            return ""
        send(CoreGone(fault))
        core.kill()
        self._stop.wait(2 * POLL_INTERVAL)  # closing the socket now would drop unread messages
        if not self._has_loaded:
            raise EngineDeadError(fault.message)
        return fault.message

    def _note_ready(self, info: EngineInfo | None) -> EngineInfo | None:
        if info is not None:  # restarted cores must get the first core's capacity
            self._has_loaded, self._config = True, self._config.settled(info)
        return info


def _check(reply: JoinReply) -> str | None:
    if reply.is_final:
        raise ConfigError(f"The front end refuses this engine. {reply.refusal}")
    return reply.refusal
