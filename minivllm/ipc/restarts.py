"""RestartBudget: `--max-core-restarts`, for engine cores and for API servers."""

from __future__ import annotations

import time

from minivllm.protocol.errors import EngineDeadError

HEALTHY_SECONDS = 600  # after this much uptime, a restart can stop counting against the limit


class RestartBudget:
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._times: list[float] = []  # the times of the restarts that count against the limit

    def spend(self, cause: str) -> str:
        """Count a restart, and return the line to log. Raises EngineDeadError past the limit."""
        if len(self._times) >= self._limit:
            bound = f"It has been restarted {self._limit} times, the bound of --max-core-restarts."
            raise EngineDeadError(f"{cause} {bound}" if self._limit else cause)
        self._times.append(time.monotonic())
        return f"{cause} Restart {len(self._times)} of at most {self._limit}."

    def refund(self, count: int) -> None:
        del self._times[:count]

    def expire(self) -> None:
        """Stop counting the restarts that are older than HEALTHY_SECONDS."""
        self._times = [when for when in self._times if is_recent(when)]


def is_recent(timestamp: float) -> bool:
    return time.monotonic() - timestamp < HEALTHY_SECONDS
