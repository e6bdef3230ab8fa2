"""Child: how the engine and the server start a child process, and end it.

A child is a fresh interpreter, so the caller needs no `__main__` guard and no fork is involved. It
leads its own process group, which the terminal's Ctrl-C does not reach and which is killed as one.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Callable, Mapping, Sequence

from minivllm.ipc import lifeline

_MAX_TEMP_PATH = 70  # bytes. The whole path of a socket must fit in about 100.
_OUTSIDE_SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)


class Child:
    """Runs `module.main(payload, lifeline)` in a new process, which dies with this one.

    The payload goes through stdin, since any user can read a process's arguments. The child
    inherits `fds`, and removes `socket_folder` if this process dies before the two have connected.
    """

    def __init__(
        self,
        module: str,
        payload: bytes,
        *,
        fds: Sequence[int] = (),
        socket_folder: str = "",
        env: Mapping[str, str] | None = None,
    ) -> None:
        # The child imports from this process's sys.path, and not from the working directory.
        path = os.pathsep.join(map(os.path.abspath, sys.path))
        self._lifeline, childs_end = socket.socketpair()
        self.exit_fd = self._lifeline.fileno()  # becomes readable once the child has exited
        with childs_end:
            fd = childs_end.fileno()
            # A child that must remove a folder when its parent dies is only woken, and not killed.
            lifeline.signal_on_close(fd, signal.SIGCONT if socket_folder else signal.SIGKILL)
            arguments = [module, str(fd), str(os.getpid()), socket_folder]
            self.process = subprocess.Popen(
                [sys.executable, "-m", "minivllm.ipc", *arguments],
                env={**os.environ, "PYTHONPATH": path, "PYTHONSAFEPATH": "1", **(env or {})},
                stdin=subprocess.PIPE,
                pass_fds=[fd, *fds],
                start_new_session=True,
            )
            lifeline.arm(fd, self.process.pid)
        assert self.process.stdin is not None
        with contextlib.suppress(BrokenPipeError), self.process.stdin as stdin:
            stdin.write(payload)

    def kill(self, number: int = signal.SIGKILL) -> None:
        """Signal the child and its own children. Returns at once."""
        if self.process.returncode is None:  # a child's pid cannot be reused until it is reaped
            with contextlib.suppress(ProcessLookupError, PermissionError):  # child may be a zombie
                os.killpg(self.process.pid, number)

    def wait(self) -> tuple[str, bool]:
        """How the child ended, and whether an outside signal did it, so no request is to blame."""
        if (code := self.process.wait()) >= 0:
            return f"exited with status {code}. The log above may say why.", False
        what = f"was killed by signal {-code} ({signal.strsignal(-code)})."
        if -code == signal.SIGKILL:
            what += (
                " If the system ran out of memory, lower --kv-cache-memory-bytes or use a "
                "smaller model."
            )
        return what, -code in _OUTSIDE_SIGNALS

    def close(self) -> None:
        """Kill the child, and wait until it is gone. Safe to call twice."""
        self.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):  # the child may be stuck in a driver
            self.process.wait(30)
        self._lifeline.close()


def make_socket_folder(cleanup: contextlib.ExitStack) -> str:
    """A new folder for Unix sockets, which only this user can enter."""
    is_short = len(os.fsencode(tempfile.gettempdir())) <= _MAX_TEMP_PATH
    folder = tempfile.mkdtemp(prefix="minivllm-", dir=None if is_short else "/tmp")
    cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
    return folder


def finalizer(owner: object, close: Callable[..., None], *args: object) -> weakref.finalize:
    """Like `weakref.finalize`, except that an exiting fork leaves its parent's children alone."""
    pid = os.getpid()
    return weakref.finalize(owner, lambda: close(*args) if os.getpid() == pid else None)
