"""CoreClient: starts the core's process, talks to it, and notices when it dies.

It imports little, so that a server can start the core first and import the rest meanwhile.
"""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import subprocess
import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

import msgspec
import zmq

from minivllm.config import VllmConfig
from minivllm.config.sampling import importable_names
from minivllm.engine.supervision import wire
from minivllm.ipc import children, lifeline
from minivllm.protocol.core import EngineInfo
from minivllm.protocol.errors import ConfigError, EngineDeadError

POLL_INTERVAL = 0.2  # seconds


@dataclass(frozen=True)
class Fault:
    """Why a core is gone."""

    kind: Literal["killed", "crashed", "frozen", "lost", "absent"]  # the last two are a link's
    message: str
    from_outside: bool = False  # and so no request's doing

    @classmethod
    def of(cls, failure: wire.Failed) -> Fault:
        message, from_outside = f"EngineCore failed. {failure.message}", failure.from_outside
        return cls("killed" if from_outside else "crashed", message, from_outside)


class CoreClient:
    """Returns at once; `wait_until_ready` waits for the model. Use it from one thread."""

    pid: int | None = None  # None on another machine
    weights_identity = ""  # of what the core holds, once it has loaded

    def __init__(self, config: VllmConfig) -> None:
        self._prepare(wire.FromCore)
        config = replace(config, logits_processors=importable_names(config.logits_processors))
        try:
            start = self._encode(wire.Start(config))
        except (OverflowError, UnicodeError) as error:
            raise ConfigError(f"An option holds a value out of range: {error}.") from error
        try:
            with contextlib.ExitStack() as cleanup:
                self._open(cleanup)
                self._close = weakref.finalize(self, _close, os.getpid(), cleanup.pop_all())
        except (OSError, zmq.ZMQError) as error:
            raise EngineDeadError(f"Cannot start a process for EngineCore: {error}.") from error
        self.pid = self.process.pid
        self._write(start)

    def _prepare(self, replies: Any) -> None:
        self._encode = msgspec.msgpack.Encoder().encode
        self._decode = msgspec.msgpack.Decoder(replies).decode
        self._has_token_table = False
        self._num_sent = 1  # Start
        self.is_idle = True  # it has read all that was sent, and has no work

    def _open(self, cleanup: contextlib.ExitStack) -> None:
        directory = children.socket_folder(cleanup)
        self._lifeline, theirs = socket.socketpair()
        cleanup.callback(self._lifeline.close)
        with theirs:
            # The child must be awake to remove the directory. After that, it asks for SIGKILL.
            lifeline.signal_on_close(theirs.fileno(), signal.SIGCONT)
            self.process = _spawn(directory, theirs.fileno())
            cleanup.callback(children.end, self.process)
            lifeline.arm(theirs.fileno(), self.process.pid)
        context = cleanup.enter_context(zmq.Context())
        self._to_core = cleanup.enter_context(context.socket(zmq.PUSH))
        self._from_core = cleanup.enter_context(context.socket(zmq.PULL))
        sockets = (self._to_core, self._from_core)
        for end, address in zip(sockets, wire.addresses(directory), strict=True):
            end.set_hwm(0)  # no limit, so a send never blocks
            end.linger = 0
            end.reconnect_ivl = 10  # ms; the core has not bound its ends yet
            end.connect(address)

    def wait_until_ready(self, meanwhile: Callable[[], None] = lambda: None) -> EngineInfo:
        """Raises ConfigError if the core cannot start as asked, and EngineDeadError if it dies.

        `meanwhile` is called a few times a second, and may end the wait by raising.
        """
        poller = zmq.Poller()
        poller.register(self._from_core, zmq.POLLIN)
        poller.register(self._lifeline, zmq.POLLIN)
        try:
            # Python runs signal handlers between polls, if another thread took the signal.
            while not poller.poll(round(1000 * POLL_INTERVAL)):
                meanwhile()
            info = self.check_ready()
            assert info is not None
            return info
        except BaseException:
            self.shutdown()
            raise

    def check_ready(self) -> EngineInfo | None:
        """The same without waiting. None while the core loads."""
        has_exited = zmq.zmq_poll([(self.fds[1], zmq.POLLIN)], 0)
        match self.receive():
            case wire.Ready(info):
                return info
            case wire.Failed(message, is_config_error=True):
                raise ConfigError(message)
            case wire.Failed(message):
                raise EngineDeadError(f"EngineCore failed to start. {message}")
        if has_exited:
            raise EngineDeadError(self.read_exit().message)
        return None

    def send(self, message: wire.ToCore) -> None:
        if isinstance(message, wire.Add) and (constraint := message.request.constraint):
            if self._has_token_table:  # a megabyte, which the core keeps
                request = replace(message.request, constraint=replace(constraint, table=None))
                message = wire.Add(request, message.outputs)
            self._has_token_table = True
        self._write(self._encode(message))
        self._num_sent += 1
        self.is_idle = False

    def check_sendable(self, message: wire.ToCore) -> None:
        """Raises TypeError, as `send` would, if it holds anything but plain data."""
        self._encode(message)

    def receive(self) -> wire.FromCore | None:
        """The next message, if there is one."""
        if (data := self._read()) is None:
            return None
        message = self._decode(data)
        if isinstance(message, wire.Step):
            self.is_idle = message.idle_after == self._num_sent
        elif isinstance(message, wire.Ready):
            self.weights_identity = message.info.weights_identity
        elif isinstance(message, wire.Reply) and message.state.weights.identity:
            self.weights_identity = message.state.weights.identity
        return message

    def _write(self, data: bytes) -> None:
        self._to_core.send(data)

    def _read(self) -> bytes | None:
        # POLLIN is the only event that it can have.
        return self._from_core.recv() if self._from_core.get(zmq.EVENTS) else None

    @property
    def has_joined(self) -> bool:
        return True

    @property
    def is_open(self) -> bool:
        return self._close.alive

    @property
    def fds(self) -> tuple[int, int]:
        """Readable for a new message, once `receive` has returned None; and for the core's end."""
        return self._from_core.fileno(), self._lifeline.fileno()

    def read_exit(self) -> Fault:
        """Why the core is gone. Call it once the second of `fds` is readable."""
        self.kill()  # its children
        what, from_outside = children.describe_exit(self.process.wait())
        return Fault("killed" if from_outside else "crashed", f"EngineCore {what}", from_outside)

    def kill(self) -> None:
        """Returns at once. The core has nothing to save."""
        children.signal_group(self.process, signal.SIGKILL)

    def wait(self) -> None:
        self.process.wait()

    def shutdown(self) -> None:
        """End the process. Safe to call twice; deleting the client or exiting does it too."""
        self._close()


def _spawn(directory: str, lifeline_fd: int) -> children.Child:
    command = ("minivllm.engine.supervision.core_process", directory, lifeline_fd, os.getpid())
    return children.start(*command, stdin=subprocess.DEVNULL, pass_fds=[lifeline_fd])


def _close(owner_pid: int, cleanup: contextlib.ExitStack) -> None:
    if os.getpid() == owner_pid:  # and not a fork of the owner, which is exiting
        cleanup.close()
