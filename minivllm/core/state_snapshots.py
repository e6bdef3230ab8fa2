"""HybridKVCacheManager: prefix caching for models with recurrent layers, by state snapshots.

A recurrent layer keeps no KV. It has one state for the whole prefix, which the next token
overwrites. So a request can skip only as far as a position at which that state was saved.

A snapshot is a copy of the states of all layers, paged into ordinary blocks of the pool and cached
under the hash of its prefix. So it shares the KV cache's memory, eviction, offload and transfer.
No running request holds one: lack of room skips or evicts a snapshot, and never preempts.
"""

from __future__ import annotations

import bisect
import contextlib
import os
from collections.abc import Collection, Container
from dataclasses import dataclass, field

from minivllm.config import VllmConfig
from minivllm.core.kv_cache_manager import KVCacheManager, Tables
from minivllm.core.request import Request
from minivllm.protocol.cache import KVCacheSpec
from minivllm.protocol.core import EngineInfo
from minivllm.protocol.step import SchedulerOutput

# A chat's next turn may differ in this many last tokens of the prompt, such as "<think>\n".
HEADER_TOKENS = 8
REPLY_INTERVAL = 64  # tokens between the snapshots of a reply, of which only the last is kept
PROMPT_INTERVAL = 2048  # the fewest tokens between the periodic snapshots of a long prompt
MIN_BRANCH_TOKENS = 128  # where prompts branch, a snapshot must save at least this many tokens


@dataclass(slots=True)
class _Plan:
    """What one request restores and saves. Positions count the tokens that a state has seen."""

    kv_hit: int  # how far the cached KV matched, with or without a snapshot
    restore: list[int]  # the blocks of the snapshot to start from, until the request is admitted
    cuts: list[int]  # the positions to save at, ascending
    reply_after: int  # past this position, one rolling snapshot follows the reply
    saved: list[bytes] = field(default_factory=list)  # the keys of the snapshots taken at `cuts`
    reply: tuple[int, list[bytes]] | None = None  # the rolling snapshot's position and keys


class HybridKVCacheManager(KVCacheManager):
    """Ends a request's chunk wherever a snapshot is due. The worker saves it after that step."""

    def __init__(self, config: VllmConfig, spec: KVCacheSpec, info: EngineInfo) -> None:
        super().__init__(spec, info, enable_caching=config.cache_config.enable_prefix_caching)
        self._suffixes = [i.to_bytes(3, "little") for i in range(info.snapshot_blocks)]
        self._may_split = config.scheduler_config.enable_chunked_prefill
        self._eos_ids = config.model_config.eos_token_ids
        self._reply_interval = max(self.block_size, self._whole_blocks(REPLY_INTERVAL))
        # Periodic snapshots take at most half as much memory as the prompt's KV.
        least = 2 * info.snapshot_blocks * self.block_size
        self._prompt_interval = max(least, self._whole_blocks(PROMPT_INTERVAL))
        self._plans: dict[Request, _Plan] = {}
        self._due: dict[Request, int] = {}  # the snapshots of the step that is being scheduled
        self._deferred: list[Request] = []

    # Finding a snapshot

    def _longest_hit(
        self, request: Request, parent: Request | None, limit: int
    ) -> tuple[int, Tables]:
        """The deepest snapshot whose KV is still cached."""
        if request.spec.offers_kv:  # a decode instance will ask for the snapshot at this position
            limit = min(limit, self.shareable_length(request))
        hit, tables = super()._longest_hit(request, parent, limit)
        kv_hit = hit
        while (position := self._deepest(request, hit)) < hit:
            hit, tables = super()._longest_hit(request, parent, position)
        # The worker restores a state before it writes any block, so these need not be held.
        restore = self._refresh(self._state_keys(request, hit))
        cuts, reply_after = self._cuts(request, hit, kv_hit), request.max_num_tokens
        if self.enable_caching and not request.is_beam:
            reply_after = max(request.num_prompt_tokens, request.num_tokens - self._reply_interval)
        self._plans[request] = _Plan(kv_hit, restore, cuts, reply_after)
        return hit, tables

    def _deepest(self, request: Request, limit: int, also: Container[bytes] = ()) -> int:
        """The last position up to `limit` that has a snapshot, or 0.

        `also` has the keys that the KV connector can load. See `missing_keys`.
        """
        cached = self.block_pool.get_cached_block
        for position in (limit, *range(self._whole_blocks(limit), 0, -self.block_size)):
            if name := self._name(request, position):
                keys = (name + suffix for suffix in self._suffixes)
                if name + self._suffixes[0] in also or all(cached(k) is not None for k in keys):
                    return position
        return 0

    # Choosing where to save

    def _cuts(self, request: Request, hit: int, kv_hit: int) -> list[int]:
        """The positions in the prompt from which later requests are likely to start."""
        tail = self.shareable_length(request)  # for the next turn, and for the other choices
        cuts = {tail} if self.enable_caching or request.is_beam or request.forks else set()
        if self.enable_caching:
            shared = {self._first_message_length(request)}  # the system prompt and the tools
            shared.update(range(0, tail, self._prompt_interval))
            if kv_hit - hit >= MIN_BRANCH_TOKENS:  # two prompts branch here, so more may
                shared.add(kv_hit)
            cuts.update(self._whole_blocks(position) for position in shared if position < tail)
        if request.is_beam:  # for the beams that extend it
            cuts.add(request.num_tokens)
            if request.spec.output_token_ids:  # a beam that missed its parent's snapshot
                cuts.add(self._whole_blocks(request.num_tokens - 1))
        return sorted(position for position in cuts if position > hit)

    def shareable_length(self, request: Request) -> int:
        return self._whole_blocks(max(0, request.num_prompt_tokens - HEADER_TOKENS))

    def _first_message_length(self, request: Request) -> int:
        """Chat templates end each message with an EOS token. Returns 0 if there is none."""
        ends = []
        for eos in {*self._eos_ids, *request.spec.eos_token_ids}:
            with contextlib.suppress(ValueError):
                ends.append(request.spec.prompt_token_ids.index(eos, 1) + 1)
        return min(ends, default=0)

    def _next_cut(self, request: Request, after: int) -> int:
        plan, interval = self._plans[request], self._reply_interval
        if (index := bisect.bisect_right(plan.cuts, after)) < len(plan.cuts):
            return plan.cuts[index]
        return (max(after, plan.reply_after) // interval + 1) * interval

    # Scheduling

    def fit(self, request: Request, num_new_tokens: int) -> int:
        start = request.num_computed_tokens
        cut = self._next_cut(request, start)
        if cut < request.num_tokens and self._may_split:
            num_new_tokens = min(num_new_tokens, cut - start)
        elif start + num_new_tokens > request.num_tokens:
            # Draft tokens never enter the state, so they must stop short of the next snapshot.
            cut = self._next_cut(request, request.num_tokens)
            num_new_tokens = min(num_new_tokens, cut - 1 - start)
        return super().fit(request, num_new_tokens)

    def defers_after_lookup(self, request: Request) -> bool:
        """If this step saves a deeper snapshot for the request, it waits for the next."""
        gains = any(
            request.num_computed_tokens < position <= self._plans[request].kv_hit
            and self._name(request, position)
            and self._name(request, position) == self._name(other, position)
            for other, position in self._due.items()
        )
        if gains:
            self._deferred.append(request)
        return gains

    def take_resumed(self) -> list[Request]:
        resumed, self._deferred = self._deferred, []
        return resumed

    def acquire(self, request: Request, num_new_tokens: int, step: SchedulerOutput) -> int:
        plan = self._plans[request]
        if plan.restore:
            step.state_restores.append((request.slot, plan.restore))
            plan.restore = []
        self._name_reply(request, plan)
        end = min(request.num_computed_tokens + num_new_tokens, request.num_tokens)
        if (cut := self._next_cut(request, end - 1)) == end:
            self._due[request] = end
        return min(super().acquire(request, num_new_tokens, step), cut - 1)

    def end_step(self, step: SchedulerOutput) -> None:
        """Snapshots get what the step's KV has left, and only later steps can find them."""
        pool, taken = self.block_pool, []
        for request, position in self._due.items():
            if pool.num_free_blocks < len(self._suffixes):
                break
            if keys := self._keys_to_save(request, position):
                blocks = [pool.get_new_block() for _ in keys]
                for block, key in zip(blocks, keys, strict=True):
                    pool.cache_block(block, key)
                step.state_saves.append((request.slot, blocks))
                taken += blocks
        self._due.clear()
        for block in taken:  # freed only now, so that one snapshot cannot evict another
            pool.free_block(block)

    def _keys_to_save(self, request: Request, position: int) -> list[bytes]:
        plan = self._plans[request]
        if position > plan.reply_after:
            # The newest tokens may be in flight, so the snapshot gets its name later.
            self._drop_reply(plan)
            name = _name_from(os.urandom(32))
            plan.reply = position, [name + suffix for suffix in self._suffixes]
            return plan.reply[1]
        keys = self._state_keys(request, position)
        if self._refresh(keys):  # another request has saved it
            return []
        for key in keys:
            self.block_pool.forget(key)  # what is left of an evicted copy
            if position <= self.shareable_length(request):
                self.on_full_block(key)
        plan.saved += keys
        return keys

    def release(self, request: Request, step: SchedulerOutput) -> None:
        super().release(request, step)
        if (plan := self._plans.pop(request, None)) and plan.reply:
            if not self._name_reply(request, plan):
                self._drop_reply(plan)
            for key in plan.reply[1] if plan.reply else ():
                self.on_full_block(key)

    def _name_reply(self, request: Request, plan: _Plan) -> bool:
        """Cache the rolling snapshot under its own keys. False while its tokens are not known."""
        if not plan.reply or not (keys := self._state_keys(request, plan.reply[0])):
            return False
        position, old_keys = plan.reply
        if keys != old_keys:
            if self._refresh(keys) or not self._refresh(old_keys):  # it is a copy, or evicted
                self._drop_reply(plan)
            else:
                for old, key in zip(old_keys, keys, strict=True):
                    self.block_pool.rename(old, key)
                plan.reply = position, keys
        return True

    def forget(self, request: Request) -> None:
        super().forget(request)
        plan = self._plans[request]
        self._drop_reply(plan)
        for key in plan.saved:
            self.block_pool.forget(key)
            self.on_forget(key)

    def forget_partial_block(self, beam: Request) -> None:
        """Its snapshot goes too, unless a draft head makes later beams fall back to that one."""
        super().forget_partial_block(beam)
        if (end := beam.max_num_tokens - 1) % self.block_size or not self.spec.lookahead:
            for key in self._state_keys(beam, end):
                self.block_pool.forget(key)

    def _drop_reply(self, plan: _Plan) -> None:
        for key in plan.reply[1] if plan.reply else ():
            self.block_pool.forget(key)
        plan.reply = None

    # For the KV connector

    def missing_keys(self, request: Request) -> tuple[list[bytes], list[bytes]]:
        """A snapshot's first block, which is evicted first, stands for all of it in a lookup."""
        chain, others = super().missing_keys(request)
        start, end = self._whole_blocks(request.num_computed_tokens), request.max_reusable_tokens
        positions = range(start + self.block_size, end + 1, self.block_size)
        keys = [self._name(request, position) + self._suffixes[0] for position in positions]
        if (tail := self.shareable_length(request)) in positions:
            keys += self._state_keys(request, tail)[1:]  # a pull must name every block
        if request.spec.kv_source:  # a prefill instance offers nothing past its snapshot
            chain = [*filter(set(super().visible_keys(request, tail)).__contains__, chain)]
        return chain, others + [k for k in keys if self.block_pool.get_cached_block(k) is None]

    def prefix_with(self, request: Request, keys: Container[bytes]) -> int:
        hit = self._cached_prefix(request, request.max_reusable_tokens, keys)[0]
        while (position := self._deepest(request, hit, keys)) < hit:
            hit = self._cached_prefix(request, position, keys)[0]
        return hit

    def visible_keys(self, request: Request, num_tokens: int) -> list[bytes]:
        return super().visible_keys(request, num_tokens) + self._state_keys(request, num_tokens)

    # Keys

    def _state_keys(self, request: Request, position: int) -> list[bytes]:
        name = self._name(request, position)
        return [name + suffix for suffix in self._suffixes] if name else []

    def _name(self, request: Request, position: int) -> bytes:
        """The hash of the first tokens, or b"" if there can be no snapshot after them."""
        if position % self.block_size:
            return _name_from(self._partial_keys(request, position)[0]) if request.is_beam else b""
        if not 0 < position <= len(request.token_ids) - self.spec.lookahead:
            return b""
        return _name_from(self._key(request, position // self.block_size - 1, 0))

    def _refresh(self, keys: Collection[bytes]) -> list[int]:
        """If a snapshot is whole, mark it as just used and return its blocks."""
        pool = self.block_pool
        blocks = [block for block in map(pool.get_cached_block, keys) if block is not None]
        if len(blocks) < len(keys):
            return []
        for block in blocks:
            pool.touch(block)
            pool.free_block(block)
        return blocks

    def _whole_blocks(self, position: int) -> int:
        return position - position % self.block_size


def _name_from(block_key: bytes) -> bytes:
    """With a block's index in the snapshot, it makes 34 bytes, as the KV folder's keys are."""
    return b"state" + block_key[:26]
