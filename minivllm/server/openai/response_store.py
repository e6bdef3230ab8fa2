"""ResponseStore: the latest replies of /v1/responses, each with the conversation that it ends."""

from __future__ import annotations

import threading
from collections import OrderedDict
from typing import NamedTuple

from minivllm.server.errors import NotFoundError

_COST_OF_AN_ENTRY = 400  # Python's objects


class Stored(NamedTuple):
    """In JSON, whose size is known. It stands alone, so dropping one never breaks another."""

    user: str  # as in RequestContext. To any other user, the entry does not exist.
    response: bytes
    messages: bytes

    @property
    def size(self) -> int:
        return len(self.response) + len(self.messages) + _COST_OF_AN_ENTRY


class ResponseStore:
    """Thread-safe. When it is full, the entry that was used longest ago goes."""

    def __init__(self, max_bytes: int) -> None:
        self._free = self._max_bytes = max_bytes
        self._entries: OrderedDict[str, Stored] = OrderedDict()
        self._lock = threading.RLock()

    def put(self, response_id: str, entry: Stored) -> bool:
        """False if it alone is too large."""
        if entry.size > self._max_bytes:
            return False
        with self._lock:
            self._entries[response_id] = entry
            self._free -= entry.size
            while self._free < 0:
                self._free += self._entries.popitem(last=False)[1].size
        return True

    def get(self, response_id: str, user: str, param: str) -> Stored:
        with self._lock:
            if response_id not in self._entries or self._entries[response_id].user != user:
                raise NotFoundError(
                    f"The response {response_id!a:.80} is not stored. It had store: false, was "
                    "deleted, was made with another API key or before a restart, or gave way to "
                    "newer ones (--max-stored-response-bytes). Send the whole conversation as "
                    "input.",
                    param,
                )
            self._entries.move_to_end(response_id)
            return self._entries[response_id]

    def delete(self, response_id: str, user: str) -> None:
        with self._lock:
            self._free += self.get(response_id, user, "response_id").size
            del self._entries[response_id]
