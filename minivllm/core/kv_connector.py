"""KVConnector, the scheduler's side: refills the prefix cache from what the workers have stored.

A request that is about to be admitted, and lacks part of its prefix, is deferred. The workers look
its blocks up, and load those that they have into free blocks, which then enter the prefix cache.
The request returns to the queue and finds them there. So a block that fails to load is an ordinary
cache miss, and an abort has nothing to undo, since the fetch owns the blocks.

A prefill instance offers a prompt's blocks: its workers copy them out as they are filled, so no
block stays held. A decode instance treats the prefill instance as one more place to look.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from minivllm.config import VllmConfig
from minivllm.core.kv_cache_manager import KVCacheManager
from minivllm.core.request import Request, Status
from minivllm.core.resource import Resource, Slots
from minivllm.protocol.core import SchedulerStats
from minivllm.protocol.kv_transfer import Blocks, KVLookup, KVTransfers
from minivllm.protocol.step import ModelRunnerOutput, SchedulerOutput

MAX_REPULLS = 4
STEP_OFFER_BYTES = 256 << 20  # one step offers at most this much KV that was already cached


@dataclass(slots=True)
class _Fetch:
    request: Request
    num_local_tokens: int  # the request's hit in the local prefix cache, before the fetch
    num_reserved: int  # the free blocks that later requests must leave for the fetching request
    held: list[int] = field(default_factory=list)  # cached prefix blocks, safe from eviction
    answers: list[list[bytes]] = field(default_factory=list)  # the keys that each worker found
    awaited: list[bytes] | None = None  # the keys being loaded or offered, once the lookup ends


class KVConnector(Resource):
    """Keeps a slot and enough blocks free for each request that it has deferred."""

    def __init__(self, config: VllmConfig, kv_cache: KVCacheManager, slots: Slots) -> None:
        self._kv_cache, self._pool, self._slots = kv_cache, kv_cache.block_pool, slots
        self._resumed: list[Request] = []
        self._lookup_ids = itertools.count()
        self._fetches: dict[int, _Fetch] = {}  # the keys are lookup ids
        self._loading: dict[bytes, tuple[int, list[bool]]] = {}  # block key -> (block, answers)
        # A request is looked up again only if longer than at its last lookup, so it cannot loop.
        self._asked: WeakKeyDictionary[Request, int] = WeakKeyDictionary()
        self._restored: WeakKeyDictionary[Request, range] = WeakKeyDictionary()  # loaded positions
        self._repulls: WeakKeyDictionary[Request, int] = WeakKeyDictionary()
        self._used: dict[bytes, None] = {}  # the block keys to write to disk, or to touch there
        self._unoffered: WeakKeyDictionary[Request, set[bytes]] = WeakKeyDictionary()
        self._offers: Blocks = []  # offered blocks are held until the step that fills them is sent
        self._backlog: dict[bytes, None] = {}  # cached blocks wait here to be offered, a few a step
        self._offers_per_step = max(1, STEP_OFFER_BYTES // kv_cache.spec.bytes_per_block)
        # The first step cancels all transfers, as workers may have some from before a reset.
        self._next = KVTransfers(cancels=True)
        options = config.kv_transfer_config
        assert options is not None
        extra, role = options.kv_connector_extra_config, options.kv_role
        self._num_workers = config.parallel_config.world_size
        has_folder = bool(extra["shared_storage_path"])
        self._may_load = (has_folder and role != "kv_producer") or extra["cpu_bytes_to_use"] > 0
        self._shares = has_folder and role != "kv_consumer"
        self._receives = bool(options.link and options.link.receives)
        self._addresses = [""] * self._num_workers
        self._pool.on_evict = lambda block, key: self._next.evicted.append((block, key))
        kv_cache.on_forget = lambda key: self._next.dropped.append(key)
        if self._shares:
            kv_cache.on_full_block = self._used.setdefault

    def defers_after_lookup(self, request: Request) -> bool:
        spec, length = request.spec, len(request.token_ids)
        may_pull = length == request.num_prompt_tokens and not spec.parent_id
        source = spec.kv_source if may_pull else []
        # In a full pool, pulled blocks may be evicted before their request is admitted.
        is_lost = request.num_computed_tokens < self._restored.get(request, range(0)).stop
        if source and is_lost and (count := self._repulls.get(request, 0)) < MAX_REPULLS:
            self._repulls[request] = count + 1
            self._asked.pop(request, None)
        if (self._may_load or source) and self._asked.get(request) != length:
            chain, others = self._kv_cache.missing_keys(request)
            if chain or others:
                self._asked[request] = length
                self._next.lookups.append(KVLookup(self._defer(request), chain, others, source))
                return True
        if spec.offers_kv and (keys := self._new_offers(request, request.num_computed_tokens)):
            self._backlog.update(dict.fromkeys(keys))
            if len(self._backlog) > self._offers_per_step:  # defer until the blocks are offered
                self._defer(request, keys)
                return True
        return False

    def take_resumed(self) -> list[Request]:
        resumed, self._resumed = self._resumed, []
        return resumed

    def fit(self, request: Request, num_new_tokens: int) -> int:
        if request.status is not Status.WAITING:
            return num_new_tokens
        extra = self._snapshot_room(request)
        if not self._fetches and not extra:
            return num_new_tokens
        room = self._pool.num_free_blocks - sum(f.num_reserved for f in self._fetches.values())
        has_slot = len(self._fetches) < self._slots.num_free
        needed = self._kv_cache.blocks_to_admit(request) + extra
        return num_new_tokens if has_slot and needed <= room else 0

    def _snapshot_room(self, request: Request) -> int:
        """A lookup may load a recurrent state too. It waits for that room while others run."""
        is_asked = self._asked.get(request) == len(request.token_ids)
        others_run = self._slots.num_free < len(self._slots.holders)
        may_load = self._may_load or request.spec.kv_source
        return self._kv_cache.snapshot_blocks if may_load and others_run and not is_asked else 0

    def acquire(self, request: Request, num_new_tokens: int, step: SchedulerOutput) -> int:
        if self._shares and request.status is Status.ADMITTED:  # hits keep disk blocks fresh
            keys = self._kv_cache.visible_keys(request, request.num_computed_tokens)
            self._used.update(dict.fromkeys(keys))
        if request.spec.offers_kv and request.first:
            keys = self._new_offers(request, request.num_computed_tokens + num_new_tokens)
            for block, key in self._cached(keys):  # the cached block may be an older, unheld copy
                self._pool.touch(block)
                self._offers.append((block, key))
            request.first.kv_source = self._addresses  # the workers report their addresses later
        return request.max_num_tokens

    def count_hits(self, request: Request, stats: SchedulerStats) -> None:
        """Loaded tokens count as hits of the external cache, and not of the prefix cache."""
        if request.first and (self._may_load or self._receives):
            num_cached_tokens = request.first.num_cached_tokens
            span = self._restored.get(request, range(0))
            hits = len(range(span.start, min(span.stop, num_cached_tokens)))
            stats.prefix_cache_hits -= hits
            stats.external_cache_hits += hits
            stats.external_cache_queries += request.num_prompt_tokens - num_cached_tokens + hits

    def has_work(self) -> bool:
        unsent = self._used or self._next.evicted or self._next.dropped or self._next.settled
        return bool(self._fetches or self._loading or unsent or self._offers or self._backlog)

    def end_step(self, step: SchedulerOutput) -> None:
        if not self.has_work() and not self._next.cancels:
            return
        step.kv_transfers, self._next = self._next, KVTransfers()
        due = list(itertools.islice(self._backlog, self._offers_per_step))
        for key in due:
            del self._backlog[key]
        step.kv_transfers.used = self._cached(self._used)
        step.kv_transfers.offered = self._cached(due) + self._offers
        self._free([block for block, _ in self._offers])
        self._used.clear()
        self._offers.clear()

    def update(self, result: ModelRunnerOutput) -> None:
        """Apply the workers' reports. Reports of cancelled lookups and loads are ignored."""
        reports = result.kv_reports
        for report in reports:
            for rank, address in report.addresses.items():
                self._addresses[rank] = address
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
                if fetch.request.spec.kv_source:
                    self._next.settled.append(lookup_id)
            keys, pending = fetch.awaited, (self._loading, self._backlog)
            if keys is not None and all(each.keys().isdisjoint(keys) for each in pending):
                self._end(lookup_id)

    def reset(self) -> None:
        """Free every block. Workers write blocks only in a step, and the next step cancels that."""
        for lookup_id in list(self._fetches):
            self._end(lookup_id)
        self._free([block for block, _ in self._loading.values()])
        for each in (self._loading, self._asked, self._restored, self._used):
            each.clear()
        self._unoffered.clear()
        self._backlog.clear()
        # Evicted blocks are not offloaded, since the weights that computed them may have changed.
        self._next = KVTransfers(True, self._next.dropped)

    def _defer(self, request: Request, awaited: list[bytes] | None = None) -> int:
        kv_cache, num_tokens = self._kv_cache, request.num_computed_tokens
        num_reserved = kv_cache.blocks_to_admit(request) + kv_cache.snapshot_blocks
        fetch = _Fetch(request, num_tokens, num_reserved, awaited=awaited)
        fetch.held = self._hold(kv_cache.visible_keys(request, num_tokens))
        self._fetches[lookup_id := next(self._lookup_ids)] = fetch
        return lookup_id

    def _new_offers(self, request: Request, num_tokens: int) -> list[bytes]:
        """Of the blocks that the decode instance needs, the new ones within `num_tokens`."""
        kv_cache, end = self._kv_cache, self._kv_cache.shareable_length(request)
        if request not in self._unoffered and not request.spec.parent_id:
            self._unoffered[request] = set(kv_cache.visible_keys(request, end))
        if not (wanted := self._unoffered.get(request)):
            return []
        visible = kv_cache.visible_keys(request, min(num_tokens, end))
        keys = [key for _, key in self._cached(filter(wanted.__contains__, visible))]
        wanted.difference_update(keys)
        return keys

    def _cached(self, keys: Iterable[bytes]) -> Blocks:
        blocks = ((self._pool.get_cached_block(key), key) for key in keys)
        return [(block, key) for block, key in blocks if block is not None]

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
            if self._slots.num_free < len(self._slots.holders):  # retry once running requests end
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
            earlier = self._restored.get(request, range(num_tokens, 0))
            self._restored[request] = range(min(earlier.start, fetch.num_local_tokens), num_tokens)

    def _end(self, lookup_id: int) -> None:
        fetch = self._fetches.pop(lookup_id)
        self._free(fetch.held)
        if fetch.request.status is not Status.FINISHED:
            self._resumed.append(fetch.request)

    def _block_of(self, key: bytes) -> int | None:
        """Requests with a common prefix share its load."""
        return self._loading[key][0] if key in self._loading else self._pool.get_cached_block(key)

    def _hold(self, keys: list[bytes]) -> list[int]:
        blocks = [block for block in map(self._block_of, keys) if block is not None]
        for block in blocks:
            self._pool.touch(block)
        return blocks

    def _free(self, blocks: list[int]) -> None:
        for block in reversed(blocks):  # a prefix is evicted from its end, so free the end first
            self._pool.free_block(block)
