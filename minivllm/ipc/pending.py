"""PendingCalls: the calls that an event loop has sent to another process, and still awaits."""

from __future__ import annotations

import asyncio
import itertools
from typing import Any

from minivllm.ipc.rpc import Reply

_call_ids = itertools.count()


def new_call_id() -> int:
    """Unique in this process, so that one call can go to several replicas under one id."""
    return next(_call_ids)


class PendingCalls(dict[int, tuple[Any, asyncio.Future[Any]]]):
    """Each call, and the future of its Reply, by call id. A caller may cancel its future."""

    def add(self, call: Any) -> asyncio.Future[Reply]:
        """`call` is any message with a `call_id`."""
        future = asyncio.get_running_loop().create_future()
        self[call.call_id] = (call, future)
        return future

    def resolve(self, reply: Reply) -> None:
        _, future = self.pop(reply.call_id, (None, None))
        if future is not None and not future.done():
            future.set_result(reply)

    def fail_all(self, error: Exception) -> None:
        for _, future in self.values():
            if not future.done():
                future.set_exception(error)
        self.clear()
