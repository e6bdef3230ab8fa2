"""KVConnector, the scheduler's side: refills the prefix cache from what the workers have stored.

A request that is about to be admitted, and lacks part of its prefix, steps out of the queue. The
workers look its blocks up, and load those that they have into free blocks, which then enter the
prefix cache. The request comes back and finds them there. So a block that fails to load is a miss
like any other, and an abort has nothing to undo: the blocks belong to the fetch.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from minivllm.config import VllmConfig
from minivllm.core.kv_cache_manager import KVCacheManager
from minivllm.core.request import Request, Status
from minivllm.core.resource import Slots
from minivllm.protocol.core import SchedulerStats
from minivllm.protocol.kv_transfer import KVLookup, KVReport, KVTransfers
from minivllm.protocol.step import SchedulerOutput


@dataclass(slots=True)
class _Fetch:
    request: Request
    num_local_tokens: int  # that the prefix cache had
    num_reserved: int  # free blocks that those who overtake it must leave
    held: list[int] = field(default_factory=list)  # the blocks of its prefix
    answers: list[list[bytes]] = field(default_factory=list)  # to its lookup, one for each worker
    awaited: list[bytes] | None = None  # the keys being loaded, once all have answered


class KVConnector:
    """A Resource, which keeps a slot and blocks free for each request that has stepped out."""

    def __init__(self, config: VllmConfig, kv_cache: KVCacheManager, slots: Slots) -> None:
        self._kv_cache, self._pool, self._slots = kv_cache, kv_cache.block_pool, slots
        self.returning: list[Request] = []  # for the scheduler to queue again
        self._lookup_ids = itertools.count()
        self._fetches: dict[int, _Fetch] = {}  # by lookup_id
        self._loading: dict[bytes, tuple[int, list[bool]]] = {}  # a block, and the workers' answers
        # Its length when it last asked. It asks again only if it has grown, so every request ends.
        self._asked: WeakKeyDictionary[Request, int] = WeakKeyDictionary()
        self._restored: WeakKeyDictionary[Request, range] = WeakKeyDictionary()  # positions
        self._used: dict[bytes, None] = {}
        self._next = KVTransfers()
        self._may_load = self._shares = False
        if options := config.kv_transfer_config:
            extra, parallel = options.kv_connector_extra_config, config.parallel_config
            self._num_workers = parallel.tensor_parallel_size * parallel.pipeline_parallel_size
            self._may_load = options.kv_role != "kv_producer" or extra["cpu_bytes_to_use"] > 0
            self._shares = options.kv_role != "kv_consumer" and bool(extra["shared_storage_path"])
            self._next.cancels = True  # the workers may have served another scheduler
            self._pool.on_evict = lambda block, key: self._next.evicted.append((block, key))
            kv_cache.on_forget = lambda key: self._next.dropped.append(key)
            if self._shares:
                kv_cache.on_full_block = self._used.setdefault

    def sets_aside(self, request: Request) -> bool:
        """Whether a request that fits, and has its cached prefix, leaves the queue for now."""
        if not self._may_load or self._asked.get(request) == len(request.token_ids):
            return False
        kv_cache, lookup_id = self._kv_cache, next(self._lookup_ids)
        chain, others = kv_cache.missing_keys(request)
        if not chain and not others:
            return False
        self._asked[request] = len(request.token_ids)
        self._next.lookups.append(KVLookup(lookup_id, chain, others))
        fetch = _Fetch(request, request.num_computed_tokens, kv_cache.blocks_to_admit(request))
        fetch.held = self._hold(kv_cache.visible_keys(request, request.num_computed_tokens))
        self._fetches[lookup_id] = fetch
        return True

    def fit(self, request: Request, num_new_tokens: int) -> int:
        if not self._fetches or request.status is not Status.WAITING:
            return num_new_tokens
        room = self._pool.num_free_blocks - sum(f.num_reserved for f in self._fetches.values())
        has_slot = len(self._fetches) < self._slots.num_free
        return num_new_tokens if has_slot and self._kv_cache.blocks_to_admit(request) <= room else 0

    def acquire(self, request: Request, num_new_tokens: int, step: SchedulerOutput) -> int:
        if self._shares and request.status is Status.ADMITTED:  # or a hot prefix would age on disk
            keys = self._kv_cache.visible_keys(request, request.num_computed_tokens)
            self._used.update(dict.fromkeys(keys))
        return request.max_num_tokens

    def release(self, request: Request, step: SchedulerOutput) -> None:
        pass

    def count_hits(self, request: Request, num_cached_tokens: int, stats: SchedulerStats) -> None:
        """At its first admission. What was loaded for it is no hit of the prefix cache."""
        if self._may_load:
            span = self._restored.get(request, range(0))
            hits = len(range(span.start, min(span.stop, num_cached_tokens)))
            stats.prefix_cache_hits -= hits
            stats.external_cache_hits += hits
            stats.external_cache_queries += request.num_prompt_tokens - num_cached_tokens + hits

    def has_work(self) -> bool:
        unsent = self._used or self._next.evicted or self._next.dropped
        return bool(self._fetches or self._loading or unsent)

    def send(self, step: SchedulerOutput | None) -> SchedulerOutput | None:
        """Add the transfers to a step. If there is none, they get one that computes nothing."""
        if not self.has_work() and not (step and self._next.cancels):
            return step
        step = step or SchedulerOutput()
        step.kv_transfers, self._next = self._next, KVTransfers()
        blocks = ((self._pool.get_cached_block(key), key) for key in self._used)
        step.kv_transfers.used = [(block, key) for block, key in blocks if block is not None]
        self._used.clear()
        return step

    def update(self, reports: list[KVReport]) -> None:
        """Answers to what was cancelled are passed over."""
        for report in reports:
            for key in filter(self._loading.__contains__, report.loaded):
                block, answers = self._loading[key]
                answers.append(report.loaded[key])
                if len(answers) == self._num_workers:
                    del self._loading[key]
                    if all(answers):
                        self._pool.cache_block(block, key)
                    self._pool.free_block(block)
            for lookup_id in filter(self._fetches.__contains__, report.found):
                self._fetches[lookup_id].answers.append(report.found[lookup_id])
        for lookup_id, fetch in list(self._fetches.items()) if reports else ():
            if fetch.awaited is None and len(fetch.answers) == self._num_workers:
                self._start_loads(fetch)
            if fetch.awaited is not None and self._loading.keys().isdisjoint(fetch.awaited):
                self._end(lookup_id)

    def cancel(self) -> None:
        """Give every block back. A worker writes to one only in a step, and the next says stop."""
        for lookup_id in list(self._fetches):
            self._end(lookup_id)
        self._free([block for block, _ in self._loading.values()])
        for each in (self._loading, self._asked, self._restored, self._used):
            each.clear()
        # What was evicted is not kept: the weights that made it may be gone.
        self._next = KVTransfers(self._may_load, self._next.dropped)

    def _start_loads(self, fetch: _Fetch) -> None:
        request, pool, fetch.awaited = fetch.request, self._pool, []
        if request.status is Status.FINISHED:
            return
        stored = set(fetch.answers[0]).intersection(*fetch.answers[1:])
        num_tokens = self._kv_cache.prefix_with(request, stored)
        keys = self._kv_cache.visible_keys(request, num_tokens)
        self._free(fetch.held)
        fetch.held = self._hold(keys)
        wanted = [key for key in keys if self._block_of(key) is None]
        if len(wanted) > pool.num_free_blocks:
            if self._slots.num_free < len(self._slots.holders):  # those that run have grown
                del self._asked[request]
            return
        for key in wanted:
            block = pool.get_new_block()
            self._loading[key] = block, []
            self._next.loads.append((block, key))
        held, fetch.held = fetch.held, self._hold(keys)
        self._free(held)
        fetch.awaited = [key for key in keys if key in self._loading]
        fetch.num_reserved = max(0, fetch.num_reserved - len(fetch.awaited))
        if fetch.awaited:
            self._restored[request] = range(fetch.num_local_tokens, num_tokens)

    def _end(self, lookup_id: int) -> None:
        fetch = self._fetches.pop(lookup_id)
        self._free(fetch.held)
        if fetch.request.status is not Status.FINISHED:
            self.returning.append(fetch.request)

    def _block_of(self, key: bytes) -> int | None:
        """Requests with a common prefix share its load."""
        return self._loading[key][0] if key in self._loading else self._pool.get_cached_block(key)

    def _hold(self, keys: list[bytes]) -> list[int]:
        blocks = [block for block in map(self._block_of, keys) if block is not None]
        for block in blocks:
            self._pool.touch(block)
        return blocks

    def _free(self, blocks: list[int]) -> None:
        for block in reversed(blocks):  # so that the end of a prefix is evicted first
            self._pool.free_block(block)
