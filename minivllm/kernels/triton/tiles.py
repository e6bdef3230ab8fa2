"""Tile sizes for each card. Nothing is tuned at run time, so a start is quick and repeatable."""

from __future__ import annotations

from typing import NamedTuple

import torch

from minivllm.kernels.gpu import GpuSpec

MAX_HEAD_DIM = 512


class Tile(NamedTuple):
    """What one program of the attention kernel takes at a time."""

    rows: int  # pairs of a token and a query head
    keys: int
    warps: int
    stages: int  # of the pipeline that loads ahead


class AttentionTiles(NamedTuple):
    short: Tile  # for requests whose new tokens fit in one such tile: decodes, and drafts
    long: Tile  # for the others


# By the largest head size that an entry serves: short, long, and the batch-invariant tile.
_SMALL_SHARED_MEMORY = {
    64: (Tile(16, 64, 4, 3), Tile(128, 64, 8, 3), Tile(64, 64, 4, 3)),
    128: (Tile(16, 64, 4, 3), Tile(128, 32, 8, 3), Tile(32, 32, 4, 3)),
    256: (Tile(16, 32, 4, 3), Tile(64, 32, 8, 2), Tile(16, 32, 4, 3)),
}
_LARGE_SHARED_MEMORY = {
    64: (Tile(16, 128, 4, 3), Tile(128, 64, 8, 3), Tile(64, 64, 4, 3)),
    128: (Tile(16, 64, 4, 3), Tile(128, 64, 8, 3), Tile(32, 32, 4, 3)),
    256: (Tile(16, 32, 4, 3), Tile(64, 32, 8, 3), Tile(16, 32, 4, 3)),
}
_TABLES = {80: _LARGE_SHARED_MEMORY, 90: _LARGE_SHARED_MEMORY, 100: _LARGE_SHARED_MEMORY}
_SMALLEST = Tile(16, 16, 8, 1)


def attention_tiles(
    gpu: GpuSpec, dtype: torch.dtype, head_dim: int, batch_invariant: bool
) -> AttentionTiles:
    if dtype == torch.float32 or head_dim > 256:
        return AttentionTiles(_SMALLEST, _SMALLEST)
    table = _TABLES.get(gpu.capability, _SMALL_SHARED_MEMORY)
    short, long, invariant = table[64 if head_dim <= 64 else 128 if head_dim <= 128 else 256]
    return AttentionTiles(invariant, invariant) if batch_invariant else AttentionTiles(short, long)
