"""Liveness: tells a frozen process from a slow one, which is silent too but still uses the CPU."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(slots=True)
class Liveness:
    """Two timers for a watched process, in seconds.

    They advance by the watcher's ticks and read no clock. So time during which the watcher itself
    was stopped or busy never counts against the process.
    """

    silent: float = 0.0  # seconds since the last message from the process
    stalled: float = 0.0  # seconds since the process last used the CPU

    def tick(self, seconds: float) -> None:
        self.silent += seconds
        self.stalled += seconds

    def note_message(self) -> None:
        self.silent = 0.0

    def note_cpu_use(self) -> None:
        self.stalled = 0.0
