"""Launcher: what differs between the executors that have their workers in other processes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

LOOPBACK = "127.0.0.1"

# An exit callback takes (rank, how the worker ended, whether the cause lay outside any request).
OnExit = Callable[[int, str, bool], None]


@dataclass(frozen=True)
class WorkerPlacement:
    """Where one worker runs."""

    host: str = LOOPBACK  # the IP address at which the other workers reach this worker
    local_rank: int = 0  # the worker's index among the engine's workers that share its host
    local_world_size: int = 1
    gpu: int = 0  # the index among the GPUs that the worker's process sees
    num_threads: int | None = None  # by default, a worker gets an equal share of the host's cores


class Launcher(Protocol):
    """Made from a VllmConfig. It raises ConfigError if there is no room for the workers."""

    placements: list[WorkerPlacement]  # each worker's placement, by rank
    host: str  # the IP address at which workers reach this process. LOOPBACK means Unix sockets.

    def start(self, handshakes: Sequence[bytes], socket_folder: str, on_exit: OnExit) -> None:
        """Call `multiproc.start_worker` for each rank, on that rank's host. Returns at once.

        A handshake holds a secret. Any thread may call `on_exit`, at any time. The workers must
        end with this process, however it dies.
        """

    def stop(self) -> None:
        """End the processes, and wait until they are gone. Called once, even without `start`."""
