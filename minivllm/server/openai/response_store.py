"""ResponseStore: recent replies of /v1/responses, each with its whole conversation."""

from __future__ import annotations

import threading
from collections import OrderedDict
from typing import NamedTuple

from minivllm.server.errors import NotFoundError

_COST_OF_AN_ENTRY = 400  # bytes of Python object overhead per stored response


class StoredResponse(NamedTuple):
    """A response and its conversation as JSON. Self-contained, so eviction breaks no other."""

    user: str  # only the user who stored a response can see it
    response: bytes
    messages: bytes

    @property
    def size(self) -> int:
        return len(self.response) + len(self.messages) + _COST_OF_AN_ENTRY


class ResponseStore:
    """A thread-safe LRU cache with a limit in bytes."""

    def __init__(self, max_bytes: int) -> None:
        self._free = self._max_bytes = max_bytes
        self._entries: OrderedDict[str, StoredResponse] = OrderedDict()
        self._lock = threading.RLock()

    def put(self, response_id: str, entry: StoredResponse) -> bool:
        """Store the entry, evicting older ones. Returns False if it alone exceeds the limit."""
        if entry.size > self._max_bytes:
            return False
        with self._lock:
            self._entries[response_id] = entry
            self._free -= entry.size
            while self._free < 0:
                self._free += self._entries.popitem(last=False)[1].size
        return True

    def get(self, response_id: str, user: str, param: str) -> StoredResponse:
        with self._lock:
            if response_id not in self._entries or self._entries[response_id].user != user:
                raise NotFoundError(
                    f"The response {response_id!a:.80} is not stored. It had store: false, was "
                    "deleted, was made with another API key or before a restart, or was evicted "
                    "(--max-stored-response-bytes). Send the whole conversation as "
                    "input.",
                    param,
                )
            self._entries.move_to_end(response_id)
            return self._entries[response_id]

    def delete(self, response_id: str, user: str) -> None:
        with self._lock:
            self._free += self.get(response_id, user, "response_id").size
            del self._entries[response_id]
