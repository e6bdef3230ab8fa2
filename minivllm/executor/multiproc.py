"""MultiprocLauncher: workers as children of this process."""

from __future__ import annotations

import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress

from minivllm.config import VllmConfig
from minivllm.executor.launcher import LOOPBACK, OnExit, Seat
from minivllm.worker.share import check_machine

_OUTSIDE_SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)


class MultiprocLauncher:
    host = LOOPBACK

    def __init__(self, config: VllmConfig) -> None:
        check_machine(config)
        size = config.parallel_config.world_size
        first_gpu = config.parallel_config.data_parallel_rank_local * size
        self.seats = [Seat(LOOPBACK, rank, size, first_gpu + rank) for rank in range(size)]
        self._children: list[WorkerProcess] = []

    def start(self, tickets: Sequence[str], on_exit: OnExit) -> None:
        def watch(rank: int, child: WorkerProcess) -> None:
            on_exit(rank, *child.wait())

        for rank, ticket in enumerate(tickets):
            self._children.append(child := WorkerProcess(ticket))
            threading.Thread(target=watch, args=(rank, child), daemon=True).start()

    def stop(self) -> None:
        # All at once, or the last would fill the log with their complaints about the first.
        for child in self._children:
            child.send_signal(signal.SIGSTOP)
        for child in self._children:
            child.kill()


class WorkerProcess:
    """A fresh interpreter, so the caller needs no `__main__` guard. It dies with this process."""

    def __init__(self, ticket: str, env: Mapping[str, str] | None = None) -> None:
        # The child must import what we would, and not what lies in the working directory.
        path = os.pathsep.join(map(os.path.abspath, sys.path))
        self._lifeline, theirs = socket.socketpair()
        with theirs:
            self._lifeline.sendall(f"{ticket}\n".encode())  # arguments are for all to see
            self.process = subprocess.Popen(
                [sys.executable, "-m", "minivllm.engine.worker_process", str(os.getpid())],
                env={**os.environ, "PYTHONPATH": path, "PYTHONSAFEPATH": "1", **(env or {})},
                stdin=theirs.fileno(),
                start_new_session=True,  # out of reach of the terminal's Ctrl-C
            )

    def wait(self) -> tuple[str, bool]:
        """What became of it, and whether that came from outside."""
        if (code := self.process.wait()) >= 0:
            return f"exited with status {code}. The log above may say why", False
        what = f"was killed by signal {-code} ({signal.strsignal(-code)})"
        if -code == signal.SIGKILL:
            what += ". If the system ran out of memory, lower --kv-cache-memory-bytes"
        return what, -code in _OUTSIDE_SIGNALS

    def send_signal(self, number: int) -> None:
        if self.process.returncode is None:  # until it is waited for, its id cannot be another's
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, number)

    def kill(self) -> None:
        """With its own children. Returns once it is gone."""
        self.send_signal(signal.SIGKILL)
        with suppress(subprocess.TimeoutExpired):  # stuck in a driver
            self.process.wait(30)
        self._lifeline.close()
