"""CoreClient: starts the core's process, talks to it, and notices when it dies.

It imports little, so that a server can start the core first and import the rest meanwhile.
"""

from __future__ import annotations

import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import weakref

import msgspec
import zmq

from minivllm.config import VllmConfig
from minivllm.engine import wire
from minivllm.protocol.core import EngineInfo
from minivllm.protocol.errors import ConfigError, EngineDeadError

_MAX_TEMP_PATH = 70  # bytes. The whole path of a socket must fit in about 100.


class CoreClient:
    """Returns at once; `wait_until_ready` waits for the model. Use it from one thread."""

    def __init__(self, config: VllmConfig) -> None:
        self._encode = msgspec.msgpack.Encoder().encode
        self._decode = msgspec.msgpack.Decoder(wire.FromCore).decode
        try:
            start = self._encode(wire.Start(config))
        except (OverflowError, UnicodeError) as error:
            raise ConfigError(f"An option holds a value out of range: {error}.") from error
        is_short = len(os.fsencode(tempfile.gettempdir())) <= _MAX_TEMP_PATH
        directory = tempfile.mkdtemp(prefix="minivllm-", dir=None if is_short else "/tmp")  # 0700
        # Nothing is sent on the lifeline. Each side sees it close when the other dies.
        self._lifeline, theirs = socket.socketpair()
        with theirs:
            self.process = _spawn(directory, theirs.fileno())
        context = zmq.Context()
        self._to_core, self._from_core = context.socket(zmq.PUSH), context.socket(zmq.PULL)
        sockets = (self._to_core, self._from_core)
        self._close = weakref.finalize(
            self, _close, os.getpid(), self.process, directory, context, (*sockets, self._lifeline)
        )
        for end, address in zip(sockets, wire.addresses(directory), strict=True):
            end.set_hwm(0)  # no limit, so a send never blocks
            end.linger = 0
            end.reconnect_ivl = 10  # ms; the core has not bound its ends yet
            end.connect(address)
        self._to_core.send(start)

    def wait_until_ready(self) -> EngineInfo:
        """Raises ConfigError if the core cannot start as asked, and EngineDeadError if it dies."""
        poller = zmq.Poller()
        poller.register(self._from_core, zmq.POLLIN)
        poller.register(self._lifeline, zmq.POLLIN)
        try:
            # Python runs signal handlers between polls, if another thread took the signal.
            while not poller.poll(200):
                pass
            match self.receive():
                case wire.Ready(info):
                    return info
                case wire.Failed(message, is_config_error=True):
                    raise ConfigError(message)
                case wire.Failed(message):
                    raise EngineDeadError(f"EngineCore failed to start. {message}")
            raise EngineDeadError(self.describe_exit())
        except BaseException:
            self.shutdown()
            raise

    def send(self, message: wire.ToCore) -> None:
        self._to_core.send(self._encode(message))

    def receive(self) -> wire.FromCore | None:
        """The next message, if there is one."""
        if not self._from_core.get(zmq.EVENTS):  # POLLIN is the only event that it can have
            return None
        return self._decode(self._from_core.recv())

    @property
    def message_fd(self) -> int:
        """Becomes readable for a new message, but only once `receive` has returned None."""
        return self._from_core.fileno()

    @property
    def death_fd(self) -> int:
        """Becomes readable when the core's process ends."""
        return self._lifeline.fileno()

    def describe_exit(self) -> str:
        """Why the core is gone. Call it once `death_fd` is readable."""
        code = self.process.wait()
        if code >= 0:
            return f"EngineCore exited with status {code}. The log above may say why."
        message = f"EngineCore was killed by signal {-code} ({signal.strsignal(-code)})."
        if -code == signal.SIGKILL:
            message += (
                " If the system ran out of memory, lower --kv-cache-memory-bytes or use a "
                "smaller model."
            )
        return message

    def shutdown(self) -> None:
        """End the process. Safe to call twice; deleting the client or exiting does it too."""
        self._close()


def _spawn(directory: str, lifeline: int) -> subprocess.Popen[bytes]:
    """A fresh interpreter, so that the caller needs no `__main__` guard and no fork is involved."""
    arguments = [directory, str(lifeline), str(os.getpid())]
    # The child must import what we would, and not what lies in the working directory.
    path = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), "PYTHONSAFEPATH": "1"}
    return subprocess.Popen(
        [sys.executable, "-m", "minivllm.engine.core_process", *arguments],
        env=os.environ | path,
        stdin=subprocess.DEVNULL,
        pass_fds=[lifeline],
        start_new_session=True,  # out of reach of the terminal's Ctrl-C from the first instant
    )


def _close(
    owner_pid: int,
    process: subprocess.Popen[bytes],
    directory: str,
    context: zmq.Context,
    sockets: tuple[zmq.Socket | socket.socket, ...],
) -> None:
    if os.getpid() != owner_pid:  # a fork of the owner is exiting
        return
    process.kill()  # it has nothing to save
    process.wait()
    for end in sockets:
        end.close()
    context.term()
    shutil.rmtree(directory, ignore_errors=True)
