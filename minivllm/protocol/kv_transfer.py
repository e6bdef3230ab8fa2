"""The messages between the two sides of the KV connector. They ride on a step and its results.

A block is known by its key in the prefix cache, which stands for its content. So nothing here
names a request, or says whether a worker keeps a block in memory or on disk.
"""

from __future__ import annotations

from dataclasses import dataclass, field

Blocks = list[tuple[int, bytes]]  # (block id, key)


@dataclass(slots=True)
class KVLookup:
    """Which of these blocks could be loaded?"""

    lookup_id: int
    chain: list[bytes]  # of full attention, in order: none is of use after the first miss
    others: list[bytes]  # of sliding windows
    source: list[str] = field(default_factory=list)  # a prefill instance's addresses, by rank


@dataclass(slots=True)
class KVTransfers:
    """What every worker does around one step's forward pass."""

    cancels: bool = False  # first of all, drop the lookups and loads that are under way
    dropped: list[bytes] = field(default_factory=list)  # keys whose stored content may be wrong
    evicted: Blocks = field(default_factory=list)  # to keep, before the pass overwrites them
    lookups: list[KVLookup] = field(default_factory=list)
    loads: Blocks = field(default_factory=list)  # to fill, in this step or a later one
    used: Blocks = field(default_factory=list)  # filled by the pass, or hit in the prefix cache
    offered: Blocks = field(default_factory=list)  # to keep for a decode instance, after the pass
    settled: list[int] = field(default_factory=list)  # lookups of a source: no more loads follow


@dataclass(slots=True)
class KVReport:
    """What one worker has finished. It answers each lookup and load once, unless cancelled."""

    found: dict[int, list[bytes]] = field(default_factory=dict)  # by lookup_id
    loaded: dict[bytes, bool] = field(default_factory=dict)  # by key: whether it succeeded
    addresses: dict[int, str] = field(default_factory=dict)  # by its rank, if it offers blocks
