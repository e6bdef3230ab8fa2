"""The messages between the scheduler's and the workers' KV connectors, sent with each step.

A block is identified by its prefix cache key, a hash of its content. So no message names a request,
or says whether a worker keeps a block in memory or on disk.
"""

from __future__ import annotations

from dataclasses import dataclass, field

Blocks = list[tuple[int, bytes]]  # each KV block is a (block id, cache key) pair


@dataclass(slots=True)
class KVLookup:
    """Asks a worker which of these blocks it can load."""

    lookup_id: int
    chain: list[bytes]  # full-attention keys, in order: the lookup stops at the first miss
    others: list[bytes]  # sliding-window keys, each looked up independently
    source: list[str] = field(default_factory=list)  # a prefill instance's addresses, by rank


@dataclass(slots=True)
class KVTransfers:
    """What every worker does around one step's forward pass."""

    cancels: bool = False  # the worker first cancels all pending lookups and loads
    dropped: list[bytes] = field(default_factory=list)  # keys whose stored content may be wrong
    evicted: Blocks = field(default_factory=list)  # blocks to offload before the pass reuses them
    lookups: list[KVLookup] = field(default_factory=list)
    loads: Blocks = field(default_factory=list)  # KV blocks to fill, in this step or a later one
    used: Blocks = field(default_factory=list)  # blocks the pass fills, or hit in the prefix cache
    offered: Blocks = field(default_factory=list)  # blocks kept after the pass, for remote decode
    settled: list[int] = field(default_factory=list)  # remote lookup ids that need no more loads


@dataclass(slots=True)
class KVReport:
    """What one worker has finished. It answers each lookup and load once, unless cancelled."""

    found: dict[int, list[bytes]] = field(default_factory=dict)  # the keys found, by lookup id
    loaded: dict[bytes, bool] = field(default_factory=dict)  # whether each key's load succeeded
    addresses: dict[int, str] = field(default_factory=dict)  # KV-offering workers' address by rank
