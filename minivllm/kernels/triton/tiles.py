"""Attention tile sizes for each GPU. There is no autotuning, so startup is fast and repeatable."""

from __future__ import annotations

from typing import NamedTuple

import torch

from minivllm.kernels.gpu import GpuSpec

MAX_HEAD_DIM = 512


class Tile(NamedTuple):
    """The tile shape and launch options of the attention kernel."""

    rows: int  # (token, query head) pairs per tile
    keys: int
    warps: int
    stages: int  # software pipeline stages (Triton's num_stages)
    registers: int = 0  # max registers per thread; 0 leaves it to the compiler

    def tokens(self, group: int) -> int:
        """The tokens that a tile holds, if `group` query heads share a KV head."""
        return max(self.rows // group, 1)


class AttentionTiles(NamedTuple):
    short: Tile  # the tile for decode and draft verification, where all new tokens fit in one tile
    long: Tile  # the tile for prefill: any request whose new tokens overflow a short tile


# Each table is keyed by the largest head size that an entry handles. Two constraints shaped them:
# - A key's address is itself loaded from the block table, which halves the pipeline's lookahead.
#   It takes 5 stages to load one tile of keys while computing on another.
# - Before sm_90, a tile's rows are divided among warps only if rows >= the head size.
_ANY_GPU = {  # the default tiles fit the 99 KiB of shared memory of sm_86 and sm_89
    64: AttentionTiles(Tile(16, 64, 4, 5), Tile(128, 64, 8, 5)),
    128: AttentionTiles(Tile(16, 32, 4, 5), Tile(128, 64, 8, 5)),
    256: AttentionTiles(Tile(16, 32, 4, 5), Tile(64, 32, 8, 3)),
}
_A100 = {
    64: AttentionTiles(Tile(16, 128, 4, 5), Tile(128, 64, 8, 5)),
    128: AttentionTiles(Tile(16, 64, 4, 5), Tile(128, 64, 8, 5)),
    256: AttentionTiles(Tile(16, 32, 4, 5), Tile(64, 32, 8, 5)),
}
_H100_UNLIMITED = _A100 | {256: AttentionTiles(Tile(16, 32, 4, 5), Tile(128, 32, 8, 5))}
# Measured on an H100. Two long tiles share an SM, so one's matmul overlaps the other's softmax.
_H100 = _H100_UNLIMITED | {128: AttentionTiles(Tile(16, 32, 2, 5), Tile(128, 64, 8, 3, 128))}
_B200 = _A100 | {64: AttentionTiles(Tile(16, 128, 4, 5), Tile(128, 64, 8, 5, 255))}
_BY_CAPABILITY = {80: _A100, 90: _H100, 100: _B200}
# Batch-invariant mode uses one tile for prefill and decode, so one compiled kernel computes both.
_INVARIANT = {64: Tile(32, 64, 8, 5), 128: Tile(32, 64, 8, 5), 256: Tile(16, 32, 4, 5)}
_FLOAT32 = Tile(16, 32, 8, 1)
_LARGE_HEADS = Tile(16, 16, 8, 1)


def attention_tiles(
    gpu: GpuSpec, dtype: torch.dtype, kv_dtype: torch.dtype, head_dim: int, batch_invariant: bool
) -> AttentionTiles:
    size = 64 if head_dim <= 64 else 128 if head_dim <= 128 else 256
    if head_dim > size:
        return AttentionTiles(_LARGE_HEADS, _LARGE_HEADS)
    if dtype == torch.float32:
        return AttentionTiles(_FLOAT32, _FLOAT32)
    if batch_invariant:
        return AttentionTiles(_INVARIANT[size], _INVARIANT[size])
    table = _BY_CAPABILITY.get(gpu.capability, _ANY_GPU)
    short, long = table[size]
    # fp8 KV or padded heads need more registers
    if table is _H100 and (kv_dtype.itemsize == 1 or head_dim < size):
        return _H100_UNLIMITED[size]
    # Except on the B200, dequantized fp8 keys stay in registers, so use a smaller key tile.
    if kv_dtype.itemsize == 1 and table is not _B200:
        long = long._replace(keys=32)
    return AttentionTiles(short, long)
