"""Launcher: what differs between the executors that have their workers in other processes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

LOOPBACK = "127.0.0.1"

# Takes a rank, what became of it ("was killed by signal 9"), and whether that came from outside,
# so that no request is to blame.
OnExit = Callable[[int, str, bool], None]


@dataclass(frozen=True)
class Seat:
    """Where one worker runs."""

    host: str = LOOPBACK  # the IP address at which the other workers reach it
    local_rank: int = 0  # among this engine's workers on that machine, which divide it
    local_world_size: int = 1
    gpu: int = 0  # among those that its process sees
    num_threads: int | None = None  # default: its part of the machine's cores


class Launcher(Protocol):
    """Made from a VllmConfig. It raises ConfigError if there is no room for the workers."""

    seats: list[Seat]  # by rank
    host: str  # the IP address at which they reach this process. LOOPBACK stands for IPC.

    def start(self, tickets: Sequence[str], on_exit: OnExit) -> None:
        """Start a `multiproc.WorkerProcess` for each rank, on its machine. Returns at once.

        A ticket is a secret. Any thread may call `on_exit`, at any time. The processes must end
        with this one, however it dies.
        """

    def stop(self) -> None:
        """End the processes, and wait until they are gone. Called once, with `start` or without."""
