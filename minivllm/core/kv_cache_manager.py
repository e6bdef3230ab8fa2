"""KVCacheManager: paged KV cache and prefix caching. It gives each request its block tables."""

from __future__ import annotations

import bisect
import hashlib
from array import array
from collections.abc import Callable, Container
from dataclasses import dataclass

from minivllm.core.block_pool import BlockPool
from minivllm.core.request import Request, Status
from minivllm.core.resource import Resource
from minivllm.protocol.cache import NO_BLOCK, KVCacheSpec
from minivllm.protocol.core import EngineInfo
from minivllm.protocol.media import media_key
from minivllm.protocol.step import SchedulerOutput

Tables = list[list[int]]  # a block table for each KV group


@dataclass(slots=True)
class _Allocation:
    tables: Tables
    num_cached_blocks: int = 0  # the leading blocks that are already in the prefix cache
    num_writable_tokens: int = 0  # the capacity of a request's blocks; 0 until its first step


class KVCacheManager(Resource):
    """A block enters the prefix cache as soon as the step that fills it is scheduled.

    That is safe, since a scheduled step always runs, and each layer writes the KV of the whole
    step before it attends. So requests that arrive together compute a common prefix once.
    """

    def __init__(self, spec: KVCacheSpec, info: EngineInfo, *, enable_caching: bool) -> None:
        self.spec = spec
        self.groups = spec.kv_groups
        self.block_size = spec.block_size
        self.max_step_tokens = info.max_num_batched_tokens
        self.snapshot_blocks = info.snapshot_blocks
        self.enable_caching = enable_caching
        self.block_pool = BlockPool(info.num_blocks)
        self._allocations: dict[Request, _Allocation] = {}
        # The KV connector sets these callbacks, which are called with a block's key.
        self.on_full_block: Callable[[bytes], object] = lambda key: None
        self.on_forget: Callable[[bytes], object] = lambda key: None

    def get_computed_blocks(self, request: Request, parent: Request | None) -> int:
        """Give a waiting request the longest prefix that is cached. Returns its tokens."""
        num_tokens, tables = self._longest_hit(request, parent, request.max_reusable_tokens)
        for table in tables:
            for block in table:
                if block != NO_BLOCK:
                    self.block_pool.touch(block)
        self._allocations[request] = _Allocation(tables, num_tokens // self.block_size)
        return num_tokens

    def estimate_hit(self, request: Request, parent: Request | None) -> int:
        """About what `get_computed_blocks` would find, in a few lookups that take no block."""
        limit = request.max_reusable_tokens
        if parent and parent.is_decoding:
            return min(request.num_prompt_tokens - 1, limit)
        group = next((i for i, each in enumerate(self.groups) if each.keeps_every_token), 0)

        def is_missing(index: int) -> bool:
            return self.block_pool.get_cached_block(self._key(request, index, group)) is None

        if not self.enable_caching or limit < self.block_size or is_missing(0):
            return 0
        indexes = range(limit // self.block_size)  # a prefix is evicted from its end
        return bisect.bisect_left(indexes, True, key=is_missing) * self.block_size

    def share_block(self, request: Request, other: Request, position: int) -> bool:
        """Whether the request could reuse the block at `position`, once `other` has computed it."""
        index = position // self.block_size
        limit = min(request.max_reusable_tokens, len(other.token_ids) - self.spec.lookahead)
        if not self.enable_caching or index >= limit // self.block_size:
            return False
        return self._key(request, index, 0) == self._key(other, index, 0)

    def fit(self, request: Request, num_new_tokens: int) -> int:
        allocation = self._allocations[request]
        start = request.num_computed_tokens
        if start + num_new_tokens <= allocation.num_writable_tokens:
            return num_new_tokens
        self._free_blocks_behind_windows(request, allocation)
        if allocation.num_writable_tokens:
            length = -(-(start + num_new_tokens) // self.block_size)
            needed = sum(length - len(table) for table in allocation.tables)
        else:
            needed = self.blocks_to_admit(request)
        return num_new_tokens if needed <= self.block_pool.num_free_blocks else 0

    def blocks_to_admit(self, request: Request) -> int:
        """New blocks for all of the prompt, since a prefill that stopped half-way is wasted."""
        tables = self._allocations[request].tables
        held = sum(len(table) - table.count(NO_BLOCK) for table in tables)
        if request.num_computed_tokens % self.block_size:
            held -= len(tables)  # a shared partial block is copied to a new block
        return self.spec.blocks_for(request.num_tokens, self.max_step_tokens) - held

    def acquire(self, request: Request, num_new_tokens: int, step: SchedulerOutput) -> int:
        allocation = self._allocations[request]
        end = request.num_computed_tokens + num_new_tokens
        if end > allocation.num_writable_tokens:
            self.allocate_slots(request, allocation, end, step)
        if end // self.block_size > allocation.num_cached_blocks:
            self._cache_full_blocks(request, allocation, end)
        next_full = (allocation.num_cached_blocks + 1) * self.block_size
        num_drafts = max(0, end - request.num_tokens)  # their room fills no block
        return min(allocation.num_writable_tokens, next_full - 1 + num_drafts)

    def release(self, request: Request, step: SchedulerOutput) -> None:
        allocation = self._allocations.pop(request, None)
        if allocation is None:
            return
        self._cache_full_blocks(request, allocation, request.num_computed_tokens)
        if request.is_beam and request.num_computed_tokens == request.max_num_tokens - 1:
            keys = self._partial_keys(request, request.num_computed_tokens)
            for key, table in zip(keys, allocation.tables, strict=False):
                self.block_pool.cache_block(table[-1], key)
        # Free the last block first, so that a prefix is evicted from its end.
        for blocks in reversed(list(zip(*allocation.tables, strict=True))):
            for block in blocks:
                if block != NO_BLOCK:
                    self.block_pool.free_block(block)

    def forget_partial_block(self, beam: Request) -> None:
        """Uncache a finished beam's last block, after the beams that extend it have copied it."""
        for key in self._partial_keys(beam, beam.max_num_tokens - 1):
            self.block_pool.forget(key)

    def invalidate(self, request: Request) -> None:
        """If an encoder failed, the blocks that were computed from its output are wrong."""
        if request.spec.media:
            self.forget(request)

    def forget(self, request: Request) -> None:
        """Take the request's blocks out of the prefix cache."""
        for index in range(len(request.block_hashes)):
            for group in range(len(self.groups)):
                self.block_pool.forget(key := self._key(request, index, group))
                self.on_forget(key)

    def allocate_slots(
        self, request: Request, allocation: _Allocation, end: int, step: SchedulerOutput
    ) -> None:
        """Allocate blocks for the positions up to `end`. A shared partial block is copied."""
        pool = self.block_pool
        length = -(-end // self.block_size)
        is_first_step = not allocation.num_writable_tokens
        for group, table in enumerate(allocation.tables):
            num_sent = 0 if is_first_step else len(table)
            if is_first_step and request.num_computed_tokens % self.block_size:
                shared, table[-1] = table[-1], pool.get_new_block()  # a shared block is copied
                step.block_copies.append((shared, table[-1]))
                pool.free_block(shared)
            table += (pool.get_new_block() for _ in range(len(table), length))
            step.new_blocks += ((request.slot, group, i, table[i]) for i in range(num_sent, length))
        allocation.num_writable_tokens = length * self.block_size

    def missing_keys(self, request: Request) -> tuple[list[bytes], list[bytes]]:
        """The keys of the uncached prompt blocks: those of full attention, and the sliding ones."""
        size, pool = self.block_size, self.block_pool
        full: list[bytes] = []
        sliding: list[bytes] = []
        for index in range(
            request.num_computed_tokens // size, request.max_reusable_tokens // size
        ):
            for number, group in enumerate(self.groups):
                if pool.get_cached_block(key := self._key(request, index, number)) is None:
                    (full if group.keeps_every_token else sliding).append(key)
        return full, sliding

    def prefix_with(self, request: Request, keys: Container[bytes]) -> int:
        """The length of the prefix cache hit, if the blocks with these keys were cached too."""
        return self._cached_prefix(request, request.max_reusable_tokens, keys)[0]

    def shareable_length(self, request: Request) -> int:
        """The longest hit that the same prompt can get. Its last token is always recomputed."""
        return (request.num_prompt_tokens - 1) // self.block_size * self.block_size

    def visible_keys(self, request: Request, num_tokens: int) -> list[bytes]:
        """The keys of the full blocks that the token at position `num_tokens` attends to."""
        starts = [self._first_visible_block(g, num_tokens) for g in range(len(self.groups))]
        return [
            self._key(request, index, group)
            for index in range(min(starts), num_tokens // self.block_size)
            for group, start in enumerate(starts)
            if index >= start
        ]

    def _longest_hit(
        self, request: Request, parent: Request | None, limit: int
    ) -> tuple[int, Tables]:
        """At most `limit` tokens, from the prefix cache or from the first choice's blocks."""
        hits = self._cached_prefix(request, limit), self._prompt_of(parent, request, limit)
        num_tokens, tables = max(hits, key=lambda hit: hit[0])
        if request.is_beam and limit == request.max_reusable_tokens:
            return self._with_partial_block(request, num_tokens, tables)
        return num_tokens, tables

    def _cached_prefix(
        self, request: Request, limit: int, also: Container[bytes] = ()
    ) -> tuple[int, Tables]:
        """The longest prefix for which each KV group has all blocks inside its window cached."""
        found: Tables = [[] for _ in self.groups]
        last_missing = [-1] * len(found)
        length = 0
        for index in range(
            limit // self.block_size if self.enable_caching or request.is_beam else 0
        ):
            for group, table in enumerate(found):
                block = self.block_pool.get_cached_block(key := self._key(request, index, group))
                table.append(NO_BLOCK if block is None else block)
                if block is None and key not in also:
                    last_missing[group] = index
            gaps = [(g, missing) for g, missing in enumerate(last_missing) if missing >= 0]
            if any(self.groups[group].keeps_every_token for group, _ in gaps):
                break
            position = (index + 1) * self.block_size
            if all(missing < self._first_visible_block(g, position) for g, missing in gaps):
                length = index + 1
        return length * self.block_size, self._visible_part(found, length * self.block_size)

    def _prompt_of(
        self, parent: Request | None, request: Request, limit: int
    ) -> tuple[int, Tables]:
        """The parent's blocks for the prompt, if earlier steps have filled them."""
        num_tokens = min(request.num_prompt_tokens - 1, limit)
        if parent and parent.status is Status.RUNNING and parent.num_computed_tokens >= num_tokens:
            tables = self._visible_part(self._allocations[parent].tables, num_tokens)
            starts = (self._first_visible_block(g, num_tokens) for g in range(len(tables)))
            if all(NO_BLOCK not in t[start:] for t, start in zip(tables, starts, strict=True)):
                return num_tokens, tables
        return 0, []

    def _with_partial_block(
        self, beam: Request, num_tokens: int, tables: Tables
    ) -> tuple[int, Tables]:
        """Extend a cached prefix by the partial block of the beam's parent, if it is cached."""
        end, pool = beam.max_reusable_tokens, self.block_pool
        # Copy-on-write needs a spare block, which a pool sized for just one request may lack.
        most = self.spec.blocks_for(beam.num_tokens, self.max_step_tokens) + len(tables)
        if 0 < end - num_tokens < self.block_size and most <= pool.num_blocks:
            found = [pool.get_cached_block(key) for key in self._partial_keys(beam, end)]
            longer = [[*t, b] for t, b in zip(tables, found, strict=True) if b is not None]
            if len(longer) == len(tables):
                return end, self._visible_part(longer, end)
        return num_tokens, tables

    def _partial_keys(self, request: Request, end: int) -> list[bytes]:
        """The keys, by KV group, of the partial block in which the first `end` tokens end."""
        index, count = divmod(end, self.block_size)
        before = self._key(request, index - 1, 0) if index else _root_hash(request)
        digest = hashlib.sha256(b"partial" + before + _content(request, end - count, end)).digest()
        return [digest + g.to_bytes(2, "little") for g in range(len(self.groups)) if count]

    def _visible_part(self, tables: Tables, num_tokens: int) -> Tables:
        """The tables of the first `num_tokens`, less the blocks that the next token cannot see."""
        length = -(-num_tokens // self.block_size)
        starts = [self._first_visible_block(group, num_tokens) for group in range(len(tables))]
        return [[NO_BLOCK] * s + table[s:length] for s, table in zip(starts, tables, strict=True)]

    def _first_visible_block(self, group: int, position: int) -> int:
        window = self.groups[group].tokens
        position -= self.spec.lookahead  # an EAGLE head's KV lags behind the target model's
        return max(0, position - window + 1) // self.block_size if window else 0

    def _free_blocks_behind_windows(self, request: Request, allocation: _Allocation) -> None:
        for group, table in enumerate(allocation.tables):
            index = self._first_visible_block(group, request.num_computed_tokens) - 1
            while index >= 0 and table[index] != NO_BLOCK:
                self.block_pool.free_block(table[index])
                table[index] = NO_BLOCK
                index -= 1

    def _cache_full_blocks(self, request: Request, allocation: _Allocation, end: int) -> None:
        known = len(request.token_ids) - self.spec.lookahead  # tokens in flight are unknown
        length = min(end, known) // self.block_size
        if self.enable_caching or request.is_beam:
            for index in range(allocation.num_cached_blocks, length):
                for group, table in enumerate(allocation.tables):
                    if table[index] != NO_BLOCK:
                        key = self._key(request, index, group)
                        self.block_pool.cache_block(table[index], key)
                        self.on_full_block(key)
        allocation.num_cached_blocks = max(allocation.num_cached_blocks, length)

    def _key(self, request: Request, index: int, group: int) -> bytes:
        """A block's hash covers the one before it, so it stands for the whole prefix."""
        hashes = request.block_hashes
        while len(hashes) <= index:
            start = len(hashes) * self.block_size
            before = hashes[-1] if hashes else _root_hash(request)
            content = _content(request, start, start + self.block_size + self.spec.lookahead)
            hashes.append(hashlib.sha256(before + content).digest())
        return hashes[index] + group.to_bytes(2, "little")


def _content(request: Request, start: int, end: int) -> bytes:
    tokens = array("i", request.token_ids[start:end]).tobytes()
    return tokens + media_key(request.spec.media, start, end)


def _root_hash(request: Request) -> bytes:
    """Everything but the tokens that decides a block's content, or who may share it."""
    spec = request.spec
    return hashlib.sha256(ascii(("root", spec.cache_salt, spec.adapter)).encode()).digest()
