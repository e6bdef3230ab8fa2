"""The front end's side of `--headless`: its TCP port, and a RemoteCore for each engine that joins.

A connection lasts for the life of one core. Only a peer with the shared secret can connect.
"""

from __future__ import annotations

import contextlib
import logging
import socket
import threading
import time
import weakref
from collections import deque
from dataclasses import replace
from typing import Any

import msgspec
import zmq

from minivllm.config.async_engine_args import AsyncConfig, shared_settings
from minivllm.config.options.secret import cluster_secret
from minivllm.engine.supervision import wire
from minivllm.engine.supervision.core_client import (
    POLL_INTERVAL,
    CoreConnection,
    Fault,
    wait_readable,
)
from minivllm.ipc.curve import secure
from minivllm.ipc.rpc import WireMessage, encode
from minivllm.protocol.errors import ConfigError

logger = logging.getLogger(__name__)

SILENCE_SECONDS = 10  # either side disconnects after this long without a heartbeat
_ADVICE = "Start one with --headless, that rank and the same secret."


class Hello(msgspec.Struct):
    """An engine's first message. Keep it compatible, so that a version mismatch is reported."""

    rank: int
    host: str
    model: str  # the model's name or path on the remote host
    settings: dict[str, str]
    origin: str = ""  # a random id of the headless process


class JoinReply(WireMessage):
    """The answer to Hello. With a refusal, it also ends a connection later on."""

    refusal: str | None = None
    is_final: bool = False  # a refusal is final if retrying cannot help


class CoreGone(WireMessage):
    fault: Fault


def configure_socket(
    end: zmq.Socket[bytes], secret: bytes, endpoint: str, *, is_server: bool
) -> None:
    secure(end, secret, "data parallel", is_server=is_server)
    end.set_hwm(0)
    end.linger, end.ipv6 = 0, endpoint.startswith("[")
    end.heartbeat_ivl, end.heartbeat_timeout = 1000, 1000 * SILENCE_SECONDS


class HeadlessListener:
    """A thread owns the socket, so engines can join whether or not an event loop runs."""

    def __init__(self, config: AsyncConfig, ranks: range) -> None:
        secret, place = cluster_secret("An engine on another machine"), config.replica_config
        self._ranks, self._settings = ranks, shared_settings(config)
        self._cores: dict[int, RemoteCore] = {}  # the newest core of each rank
        self._peers: dict[bytes, RemoteCore] = {}
        self._socket = zmq.Context().socket(zmq.ROUTER)
        configure_socket(self._socket, secret, place.endpoint, is_server=True)
        self._socket.router_mandatory = True  # a send must fail once its peer is gone
        try:
            address = place.endpoint  # ZMQ cannot bind to a host name
            if ":" not in place.address:
                address = f"{socket.gethostbyname(place.address)}:{place.rpc_port}"
            self._socket.bind(f"tcp://{address}")
        except (OSError, UnicodeError, zmq.ZMQError) as error:
            self._socket.context.destroy()
            raise ConfigError(
                f"Cannot listen for engines on {place.endpoint}: {error}. Give an address of "
                "this machine as --data-parallel-address, and a free --data-parallel-rpc-port."
            ) from error
        logger.info("Waiting on %s for the engines of ranks %s.", address, list(ranks))
        self.outbox = Mailbox()  # the outbox holds (peer, message), or None to end the thread
        self._thread = threading.Thread(target=self._run, name="headless", daemon=True)
        self._thread.start()

    def next_core(self, rank: int, config: AsyncConfig) -> CoreConnection:
        """Returns at once. The next engine that joins with this rank will run the core."""
        self._cores[rank] = RemoteCore(self.outbox, config, is_first=rank not in self._cores)
        return self._cores[rank]

    def close(self) -> None:
        self.outbox.put(None)
        self._thread.join()

    def _run(self) -> None:
        next_probe = 0.0
        with self._socket.context, self._socket, contextlib.closing(self.outbox):
            while True:
                wait_readable(self._socket, self.outbox.fd)
                while self._socket.poll(0):
                    peer, data, *_ = self._socket.recv_multipart()
                    if core := self._peers.get(peer):
                        core.inbox.put(data)
                    else:
                        self._handle_hello(peer, data)
                for item in self.outbox:
                    if item is None:
                        return
                    self._send(*item)
                if time.monotonic() > next_probe:
                    next_probe = time.monotonic() + POLL_INTERVAL / 2
                    self._probe()

    def _probe(self) -> None:
        """Find lost peers by sending them an empty message, and time out ranks that never join."""
        for peer, core in list(self._peers.items()):
            self._send(
                peer, encode(JoinReply("The front end ended the core.")) if core.fault else b""
            )
        for core in list(self._cores.values()):
            if core.peer is None and not core.fault and time.monotonic() > core.deadline:
                core.end(Fault("absent", core.describe_absence(), from_outside=True))

    def _send(self, peer: bytes, data: bytes) -> None:
        try:
            self._socket.send_multipart([peer, data], zmq.NOBLOCK)
        except zmq.ZMQError:
            if core := self._peers.pop(peer, None):
                message = f"The link to the engine on {core.host} was lost."
                core.end(Fault("lost", message, from_outside=True))

    def _handle_hello(self, peer: bytes, data: bytes) -> None:
        try:
            hello = msgspec.msgpack.decode(data, type=Hello)
        except (msgspec.DecodeError, UnicodeError):
            return
        core = self._cores.get(hello.rank)
        if refusal := self._validate(hello):
            logger.error("Refused rank %d from %s. %s", hello.rank, hello.host, refusal)
            if core:
                core.refusal = refusal
            self._send(peer, encode(JoinReply(refusal, is_final=True)))
        elif core is None or core.peer is not None or core.fault:
            refusal = f"Another engine has rank {hello.rank}, or the front end has given it up."
            self._send(peer, encode(JoinReply(refusal)))
        else:
            logger.info("Replica %d has joined from %s.", hello.rank, hello.host)
            core.peer, core.host, core.model = peer, hello.host, hello.model
            core.origin, core.has_joined = hello.origin, True
            self._peers[peer] = core
            self._send(peer, encode(JoinReply()))

    def _validate(self, hello: Hello) -> str:
        """Why this engine cannot join, or an empty string."""
        ours, theirs = self._settings, hello.settings
        if ours["the checkpoint"] == "no weights":  # the first engine's checkpoint sets the norm
            ours = ours | {"the checkpoint": theirs.get("the checkpoint", "")}
        differences = [
            f"{name} is {theirs.get(name)!s:.80} on the engine, and {ours.get(name)!s:.80} on the "
            "front end"
            for name in ours | theirs
            if ours.get(name) != theirs.get(name)
        ]
        if differences:
            return f"Start both with the same model and flags: {'; '.join(differences[:8])}."
        if hello.rank not in self._ranks:
            return (
                f"The front end runs rank {hello.rank} itself. Pass a --data-parallel-start-rank "
                f"from {self._ranks[0]} to {self._ranks[-1]}."
            )
        self._settings = ours
        return ""


class RemoteCore(CoreConnection):
    """The next core of one rank on another host, where a headless process starts and watches it."""

    has_joined = False

    def __init__(self, outbox: Mailbox, config: AsyncConfig, is_first: bool) -> None:
        self._decode = msgspec.msgpack.Decoder(wire.FromCore | CoreGone).decode
        self._outbox, self._config, self._is_first = outbox, config, is_first
        self.inbox, self._death = Mailbox(), Mailbox()
        self.message_fd, self.exit_fd = self.inbox.fd, self._death.fd
        self._close = weakref.finalize(self, _close_all, self.inbox, self._death)
        self.deadline = time.monotonic() + config.replica_config.join_timeout
        self.peer: bytes | None = None
        self.fault: Fault | None = None
        self.host = self.model = self.refusal = ""

    def _write(self, message: WireMessage) -> None:
        self._outbox.put((self.peer, encode(message)))

    def _read(self) -> wire.FromCore | None:
        if (data := next(self.inbox, None)) is None:
            return None
        message = self._decode(data)
        ours = self._config.model_config
        match message:
            case CoreGone(fault):
                self.fault = replace(fault, message=f"On {self.host}: {fault.message}")
                self.kill()
                return None
            case wire.StepDone(step):  # a remote step's timestamps are converted to the local clock
                shift = time.monotonic() - step.timestamp
                step.timestamp += shift
                for first in filter(None, (output.first for output in step.outputs)):
                    first.scheduled_time += shift
            case wire.CallDone(_, state) if state.weights.folder == self.model:
                weights = replace(state.weights, folder=ours.source.name)
                message.state = replace(state, weights=weights)
            case wire.Ready(info) if (
                not self._is_first and info.max_model_len != ours.max_model_len
            ):
                refusal = (
                    f"The engine on {self.host} has a context of {info.max_model_len} tokens, and "
                    f"the others of {ours.max_model_len}. Give it as much memory as they have."
                )
                self._write(JoinReply(refusal, is_final=True))
                self.end(Fault("lost", refusal, from_outside=True))
                return None
        return message

    def end(self, fault: Fault) -> None:
        self.fault = self.fault or fault
        self._death.put(None)

    def describe_absence(self) -> str:
        place = self._config.replica_config
        advice = f"One was refused. {self.refusal}" if self.refusal else _ADVICE
        return (
            f"No engine has joined on {place.endpoint} in {place.join_timeout:g} s "
            f"(--data-parallel-join-timeout). {advice}"
        )

    def read_exit(self) -> Fault:
        assert self.fault is not None
        return self.fault

    def kill(self, *, wait: bool = False) -> None:
        self.end(Fault("killed", f"EngineCore on {self.host} was ended.", from_outside=True))

    def shutdown(self) -> None:
        self.kill()
        super().shutdown()


class Mailbox:
    """A queue between two threads. Its `fd` is readable while the queue is not empty."""

    def __init__(self) -> None:
        self._items: deque[Any] = deque()
        self._reader, self._writer = socket.socketpair()
        self._reader.setblocking(False)
        self._writer.setblocking(False)
        self._lock = threading.Lock()
        self.fd = self._reader.fileno()

    def put(self, item: Any) -> None:
        with self._lock, contextlib.suppress(OSError):  # a closed mailbox drops the item
            if not self._items:
                self._writer.send(b"!")
            self._items.append(item)

    def __iter__(self) -> Mailbox:
        return self

    def __next__(self) -> Any:
        with self._lock:
            if not self._items:
                raise StopIteration
            if len(self._items) == 1:
                self._reader.recv(1)
            return self._items.popleft()

    def close(self) -> None:
        with self._lock:
            self._items.clear()
            self._reader.close()
            self._writer.close()


def _close_all(*boxes: Mailbox) -> None:
    for box in boxes:
        box.close()
