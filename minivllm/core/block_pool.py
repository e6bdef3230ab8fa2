"""BlockPool: allocates KV blocks, counts their references, and evicts cached ones in LRU order."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

MAP_CELLS = 768


class BlockPool:
    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self.ref_counts = [0] * num_blocks
        # Free blocks with nothing cached. A stack, so that touched memory pages are reused first.
        self._empty = list(reversed(range(num_blocks)))
        # Free blocks that are still in the prefix cache. The least recently used comes first.
        self._evictable: OrderedDict[int, None] = OrderedDict()
        self._num_touched = 0  # block ids from this number up have never been used
        self._block_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}
        self.on_evict: Callable[[int, bytes], object] = lambda block, key: None

    @property
    def num_free_blocks(self) -> int:
        return len(self._empty) + len(self._evictable)

    @property
    def usage(self) -> float:
        return 1 - self.num_free_blocks / self.num_blocks

    def get_new_block(self) -> int:
        """Take an empty block, or else evict the least recently used one."""
        if self._empty:
            block = self._empty.pop()
            self._num_touched = max(self._num_touched, block + 1)
        else:
            block = self._evict()
        self.ref_counts[block] = 1
        return block

    def _evict(self) -> int:
        block, _ = self._evictable.popitem(last=False)
        key = self._key_of.pop(block)
        del self._block_of[key]
        self.on_evict(block, key)
        return block

    def touch(self, block: int) -> None:
        """Add a reference to a cached or shared block, which protects it from eviction."""
        if self.ref_counts[block] == 0:
            del self._evictable[block]
        self.ref_counts[block] += 1

    def free_block(self, block: int) -> None:
        assert self.ref_counts[block] > 0
        self.ref_counts[block] -= 1
        if self.ref_counts[block] == 0:
            if block in self._key_of:
                self._evictable[block] = None
            else:
                self._empty.append(block)

    def get_cached_block(self, key: bytes) -> int | None:
        return self._block_of.get(key)

    def cache_block(self, block: int, key: bytes) -> None:
        """Add a block to the prefix cache. It replaces a copy that no request holds."""
        if self._block_of.get(key) in self._evictable:
            self.forget(key)
        if key not in self._block_of:
            self._block_of[key] = block
            self._key_of[block] = key

    def rename(self, old: bytes, new: bytes) -> None:
        self.forget(new)
        block = self._block_of[new] = self._block_of.pop(old)
        self._key_of[block] = new

    def forget(self, key: bytes) -> None:
        """Take a block out of the prefix cache, so that it is reused before any is evicted."""
        if (block := self._block_of.pop(key, None)) is not None:
            del self._key_of[block]
            if block in self._evictable:
                del self._evictable[block]
                self._empty.append(block)

    def reset_prefix_cache(self) -> bool:
        if self.num_free_blocks < self.num_blocks:
            return False
        self._empty += self._evictable
        self._evictable.clear()
        self._block_of.clear()
        self._key_of.clear()
        return True

    def describe(self) -> dict[str, Any]:
        """For the dashboard: exact counts, and a map that samples the part which has been used.

        A block is in (u)se by one request, (s)hared by several, (c)ached for later, or (f)ree.
        """
        counts = {"u": self.ref_counts.count(1), "c": len(self._evictable), "f": len(self._empty)}
        counts["s"] = self.num_blocks - sum(counts.values())
        stride = max(1, -(-self._num_touched // MAP_CELLS))
        cells = "".join(
            "c" if block in self._evictable else "fus"[min(2, self.ref_counts[block])]
            for block in range(0, self.num_blocks, stride)[:MAP_CELLS]
        )
        return {"counts": counts, "cells": cells, "blocks_per_cell": stride}
