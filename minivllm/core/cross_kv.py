"""CrossKV: the Resource of the cross-attention blocks, with the KV of a request's audio."""

from __future__ import annotations

import hashlib

from minivllm.core.block_pool import BlockPool
from minivllm.core.request import Request, Status
from minivllm.core.resource import Resource
from minivllm.protocol.cache import KVCacheSpec
from minivllm.protocol.step import SchedulerOutput


class CrossKV(Resource):
    """A request gets its whole block table at admission. KVCacheManager checks that there is room.

    The blocks are cached by the audio's hash, so other choices, beams, a resumed request and other
    requests for the same audio all skip the encoder. A step encodes as many new clips as its token
    budget holds, and at least one.
    """

    def __init__(self, pool: BlockPool, spec: KVCacheSpec, token_budget: int) -> None:
        self._pool, self._num_blocks = pool, spec.cross_blocks
        self._clips_per_step = max(1, token_budget // spec.cross_tokens)
        self._encoding: list[Request] = []  # the requests whose audio the next step encodes
        self._tables: dict[Request, list[int]] = {}

    def fit(self, request: Request, num_new_tokens: int) -> int:
        self._encoding = [each for each in self._encoding if each.status is Status.ADMITTED]
        if request in self._tables or len(self._encoding) < self._clips_per_step:
            return num_new_tokens
        is_cached = None not in map(self._pool.get_cached_block, self._keys(request))
        return num_new_tokens if is_cached else 0

    def acquire(self, request: Request, num_new_tokens: int, step: SchedulerOutput) -> int:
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
            if not is_whole:
                self._encoding.append(request)
        return request.max_num_tokens

    def release(self, request: Request, step: SchedulerOutput) -> None:
        for block in self._tables.pop(request, ()):
            self._pool.free_block(block)

    def _keys(self, request: Request) -> list[bytes]:
        identity = ascii(("cross", request.spec.cache_salt, request.spec.media[0].digest))
        digest = hashlib.sha256(identity.encode()).digest()
        return [digest + index.to_bytes(2, "little") for index in range(self._num_blocks)]
