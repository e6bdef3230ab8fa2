"""CrossKV: the Resource of the blocks that hold the keys and values of a request's audio."""

from __future__ import annotations

import hashlib

from minivllm.core.block_pool import BlockPool
from minivllm.core.request import Request, Status
from minivllm.protocol.step import KVCacheSpec, SchedulerOutput


class CrossKV:
    """A request takes its whole table when it is admitted. KVCacheManager sees to the room.

    The blocks are cached by the audio's digest. So the choices and beams of a request, its return
    after preemption, and other requests about the same audio all spare the encoder. Of other
    clips, a step takes as many as its token budget holds, and at least one.
    """

    def __init__(self, pool: BlockPool, spec: KVCacheSpec, token_budget: int) -> None:
        self._pool, self._num_blocks = pool, spec.cross_blocks
        self._clips_per_step = max(1, token_budget // spec.cross_tokens)
        self._encoding: list[Request] = []  # in the step that is being scheduled
        self._tables: dict[Request, list[int]] = {}

    def fit(self, request: Request, num_new_tokens: int) -> int:
        self._encoding = [each for each in self._encoding if each.status is Status.ADMITTED]
        if request in self._tables or len(self._encoding) < self._clips_per_step:
            return num_new_tokens
        return (
            0 if None in map(self._pool.get_cached_block, self._keys(request)) else num_new_tokens
        )

    def acquire(self, request: Request, num_new_tokens: int, step: SchedulerOutput) -> int:
        """It comes before the pool's other users, which could evict what `fit` found."""
        if request not in self._tables:
            table, is_whole = self._tables.setdefault(request, []), True
            for key in self._keys(request):
                if (block := self._pool.get_cached_block(key)) is None:
                    self._pool.cache_block(block := self._pool.get_new_block(), key)
                    is_whole = False
                else:
                    self._pool.touch(block)
                table.append(block)
            step.cross_tables.append((request.slot, table, is_whole))
            self._encoding += [] if is_whole else [request]
        return request.max_num_tokens

    def release(self, request: Request, step: SchedulerOutput) -> None:
        for block in self._tables.pop(request, ()):
            self._pool.free_block(block)

    def _keys(self, request: Request) -> list[bytes]:
        identity = ascii(("cross", request.spec.cache_salt, request.spec.media[0].digest))
        digest = hashlib.sha256(identity.encode()).digest()
        return [digest + index.to_bytes(2, "little") for index in range(self._num_blocks)]
