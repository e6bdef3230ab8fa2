"""Admission: which requests the server takes on, and what each may cost.

A request is let in while the others leave any room, however large it is, so small requests cannot
starve a large one. The totals can thus pass their limits, but only by one request for
each API server.
"""

from __future__ import annotations

import asyncio
import mmap
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import TypeVar

from minivllm.config.server_args import ServerArgs
from minivllm.entrypoints.openai.errors import Refusal, over_limit

_Result = TypeVar("_Result")

# Sizes of work, in bytes of text to parse, tokenize or write.
SMALL_WORK = 4096  # below this it takes a millisecond or two, and a thread would only add to that
_HUGE_WORK = 2**18  # from this on, one job at a time, so that the others need not wait for a thread
_TURN_SECONDS = 0.005

# A ledger is 64-bit words: whether the server drains, then these three for each API server.
_REQUESTS, _PLACES, _BYTES = _COLUMNS = (1, 2, 3)


def ledger_bytes(num_servers: int) -> int:
    return 8 * (1 + len(_COLUMNS) * num_servers)


class Admission:
    """The sums over all tickets. API servers share a ledger, and each writes only its own row."""

    def __init__(self, args: ServerArgs, ledger: mmap.mmap | None = None, index: int = 0) -> None:
        self.args = args
        self._words = memoryview(ledger or bytearray(ledger_bytes(1))).cast("q")
        self._row = len(_COLUMNS) * index
        self.threads, self.thread_for_huge_work = ThreadPoolExecutor(4), ThreadPoolExecutor(1)

    @property
    def is_draining(self) -> bool:
        return bool(self._words[0])

    @is_draining.setter
    def is_draining(self, value: bool) -> None:
        self._words[0] = value

    @property
    def num_requests(self) -> int:
        return self.total(_REQUESTS)

    def total(self, column: int) -> int:
        return sum(self._words[column :: len(_COLUMNS)])

    def add(self, column: int, amount: int) -> None:
        self._words[self._row + column] += amount

    def forget(self, index: int) -> None:
        """Give up the claims of a server that has died."""
        for column in _COLUMNS:
            self._words[len(_COLUMNS) * index + column] = 0


class Ticket:
    """One HTTP request's claims on the server. Closing `cleanup` gives up all of them.

    Whatever the request starts in the engine goes on that stack too. So a finished reply, an error
    and a disconnect, streamed or not, all release it by one path.
    """

    def __init__(
        self, admission: Admission, cleanup: ExitStack, headers: Mapping[str, str]
    ) -> None:
        self.cleanup, self.headers, self.args = cleanup, headers, admission.args
        self.body_size = 0
        self._all = admission
        self._num_places = self._num_bytes = 0
        self._turn_ends = time.monotonic() + _TURN_SECONDS

    def enter(self) -> None:
        """Before the body is read. It takes no place yet, as its client may be slow to send."""
        if self._all.is_draining:
            raise Refusal(503, "The server is shutting down. Send the request to another one.")
        self._all.add(_REQUESTS, 1)
        self.cleanup.callback(self._leave)
        self.hold_places(0)

    def hold_places(self, count: int) -> None:
        """Hold this many places in the queue from now on: one for each choice of each prompt."""
        limit = self.args.max_num_queued_reqs
        if count > limit:
            raise over_limit("prompts times n", count, limit, "--max-num-queued-reqs", "n")
        others = self._all.total(_PLACES) - self._num_places
        if others >= limit:
            raise Refusal(
                429,
                f"The server has {others:,} requests open, and takes {limit:,}. "
                "Try again shortly, or raise --max-num-queued-reqs.",
            )
        self._all.add(_PLACES, count - self._num_places)
        self._num_places = count

    def charge(self, num_bytes: int, param: str | None = None) -> None:
        """Count memory that the request is about to take, and may keep until it ends."""
        self.check_affordable(num_bytes, param)
        limit = self.args.max_queued_bytes
        if self._all.total(_BYTES) - self._num_bytes >= limit:
            raise Refusal(
                429,
                f"The open requests take all the {limit:,} bytes of memory that they may. "
                "Try again shortly, or raise --max-queued-bytes.",
            )
        self._all.add(_BYTES, num_bytes)
        self._num_bytes += num_bytes

    def check_affordable(self, num_bytes: int, param: str | None = None) -> None:
        """Enough for memory that is taken only inside `run`, which has few threads."""
        limit, own = self.args.max_queued_bytes, self._num_bytes + num_bytes
        if own > limit:
            raise over_limit("bytes of memory", own, limit, "--max-queued-bytes", param)

    async def run(self, work: Callable[[], _Result], size: int | None = None) -> _Result:
        """Do `work` without holding up the open streams. Its size is the body's, unless given."""
        size = self.body_size if size is None else size
        if size < SMALL_WORK:
            await self.take_turns()
            return work()
        threads = self._all.thread_for_huge_work if size >= _HUGE_WORK else self._all.threads
        return await asyncio.get_running_loop().run_in_executor(threads, work)

    async def take_turns(self) -> None:
        """Await it between small jobs, which add up in a request with many prompts."""
        if time.monotonic() > self._turn_ends:
            await asyncio.sleep(0)
            self._turn_ends = time.monotonic() + _TURN_SECONDS

    def _leave(self) -> None:
        self._all.add(_REQUESTS, -1)
        self._all.add(_PLACES, -self._num_places)
        self._all.add(_BYTES, -self._num_bytes)
