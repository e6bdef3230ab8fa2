"""What a model keeps for each request between steps. Each of its layers declares a CacheGroup."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Literal

NO_BLOCK = -1  # a block table entry for a block that has left the sliding window


@dataclass(frozen=True)
class CacheGroup:
    """Layers that keep the same kind of cache.

    full: the KV of every token.
    sliding: the KV of the last `tokens` tokens.
    latent: one compressed vector for every token, which serves as the KV of all heads.
    cross: the KV of an encoder's `tokens` outputs.
    recurrent: one state of a fixed size, which every token updates.
    """

    kind: Literal["full", "sliding", "latent", "cross", "recurrent"]
    tokens: int = 0

    @classmethod
    def attending(cls, window: int | None) -> CacheGroup:
        return cls("sliding", window) if window else cls("full")

    @property
    def has_block_table(self) -> bool:
        """Whether the group takes KV blocks as the sequence grows."""
        return self.keeps_every_token or self.kind == "sliding"

    @property
    def keeps_every_token(self) -> bool:
        return self.kind in ("full", "latent")


FULL, LATENT, RECURRENT = CacheGroup("full"), CacheGroup("latent"), CacheGroup("recurrent")


@dataclass(frozen=True)
class KVCacheSpec:
    """What the model needs of the cache."""

    block_size: int  # tokens per KV block
    bytes_per_block: int  # every KV group has equally large blocks, so one pool serves them all
    groups: tuple[CacheGroup, ...]  # a kind with many layers may be split into several groups
    lookahead: int = 0  # a position's KV also depends on this many of the tokens after it

    @functools.cached_property
    def kv_groups(self) -> tuple[CacheGroup, ...]:
        """The groups with a block table. An index into these is a KV group's number."""
        return tuple(group for group in self.groups if group.has_block_table)

    @functools.cached_property
    def cross_tokens(self) -> int:
        return sum(group.tokens for group in self.groups if group.kind == "cross")

    @property
    def cross_blocks(self) -> int:
        return -(-self.cross_tokens // self.block_size)

    def blocks_for(self, num_tokens: int, max_step_tokens: int) -> int:
        """The most blocks that one request of this length holds at a time."""
        whole = -(-num_tokens // self.block_size)
        return self.cross_blocks + sum(
            min(whole, (group.tokens + max_step_tokens) // self.block_size + 2)
            if group.kind == "sliding"
            else whole
            for group in self.kv_groups
        )
