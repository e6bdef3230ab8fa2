"""MultiprocLauncher: workers as children of this process."""

from __future__ import annotations

import os
import signal
import socket
import threading
from collections.abc import Mapping, Sequence

from minivllm.config import VllmConfig
from minivllm.executor.launcher import LOOPBACK, OnExit, Seat
from minivllm.ipc import children
from minivllm.worker.share import check_machine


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
            children.signal_group(child.process, signal.SIGSTOP)
        for child in self._children:
            child.kill()


class WorkerProcess:
    """It dies with this process."""

    def __init__(self, ticket: str, env: Mapping[str, str] | None = None) -> None:
        self._lifeline, theirs = socket.socketpair()
        with theirs:
            self._lifeline.sendall(f"{ticket}\n".encode())  # arguments are for all to see
            self.process = children.start(
                "minivllm.executor.worker_process", os.getpid(), env=env, stdin=theirs.fileno()
            )

    def wait(self) -> tuple[str, bool]:
        return children.describe_exit(self.process.wait())

    def kill(self) -> None:
        children.end(self.process)
        self._lifeline.close()
