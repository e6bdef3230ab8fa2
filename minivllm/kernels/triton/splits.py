"""Split-KV scheduling: maps each attention program to a tile, and to a part of that tile's keys.

By default the grid has a program for each tile, plus `splits` spare programs for each KV head. A
tile gets one spare for each time that its keys exceed an even share of the step's keys. So one long
context among short ones does not finish last, and the grid, which a CUDA graph fixes, does not
depend on the lengths.

In batch-invariant mode all tiles are split equally: the grid is [tiles, splits].
"""

from __future__ import annotations

import triton
import triton.language as tl

MAX_SPLITS = tl.constexpr(32)
_REQUESTS = tl.constexpr(256)  # requests scanned per loop iteration
_LEAST_LONG_SHARE = tl.constexpr(8)  # min key tiles per split: prefill partial results are large


@triton.jit
def assignment(
    query_start_ptr: tl.tensor, seq_lens_ptr: tl.tensor, num_seqs: int, skipped: int, window: int,
    splits: int, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, tile_rows: int, tile_keys: int,
    BY_LENGTH: tl.constexpr, IS_MERGE: tl.constexpr,
) -> tuple[int, ...]:  # fmt: skip
    """Return the program's request, tile, heads, split, split count, and partials' row and offset.

    A merge program runs as split 1. An idle program gets split MAX_SPLITS.
    """
    packed = tl.minimum(GROUP, tile_rows)
    tokens, per_tile = tile_rows // packed, KV_HEADS * tl.cdiv(GROUP, packed)
    step = (query_start_ptr, seq_lens_ptr, num_seqs, skipped, window, tokens, tile_keys)
    # Programs run in reverse: spare ones and a prompt's last tiles (the most keys) start first.
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    index, heads = program // per_tile, program % per_tile

    is_spare, share = index < 0, tl.full((), 1 << 30, tl.int32)
    if BY_LENGTH:
        first_spare = tl.num_programs(0) // per_tile - splits
        is_spare = index >= first_spare
        index -= tl.where(is_spare, first_spare, 0)
        total = 0
        for base in range(0, num_seqs, _REQUESTS):
            tiles, steps = _work(base + tl.arange(0, _REQUESTS), *step)
            total += tl.sum(tiles * steps)
        share = tl.maximum(tl.cdiv(total, splits), tl.where(skipped < 0, 1, _LEAST_LONG_SHARE))

    # Programs go to requests in order. An unsplit short tile's index is its request's index.
    seq, within, first_part, is_idle = index, 0, 0, index < 0
    if is_spare | (skipped >= 0) | (_work(index, *step)[1] > share):
        seq, within, taken = 0, index, 0
        for base in range(0, num_seqs, _REQUESTS):
            tiles, steps = _work(base + tl.arange(0, _REQUESTS), *step)
            spares = tiles * _extra(steps, share)
            programs = tl.where(is_spare, spares, tl.where(skipped < 0, 1, tiles))
            is_before = taken + tl.cumsum(programs, 0) <= index
            seq += tl.sum(is_before.to(tl.int32))
            within -= tl.sum(tl.where(is_before, programs, 0))
            first_part += tl.sum(tl.where(is_before & (spares > 0), tiles + spares, 0))
            taken += tl.sum(programs)
        seq, is_idle = tl.minimum(seq, num_seqs - 1), index >= taken

    if BY_LENGTH:
        extra = _extra(_work(seq, *step)[1], share)
        tile = tl.where(is_spare, within // tl.maximum(extra, 1), within)
        split, splits = tl.where(is_spare, within - tile * extra + 1, 0), extra + 1
        owner, first_part = heads, first_part + tile * splits
    else:
        tile, split, owner = within, 1 if IS_MERGE else tl.program_id(1), program
    return seq, tile, heads, tl.where(is_idle, MAX_SPLITS, split), splits, owner, first_part


@triton.jit
def _work(
    s: tl.tensor, query_start_ptr: tl.tensor, seq_lens_ptr: tl.tensor, num_seqs: int, skipped: int,
    window: int, tokens: int, tile_keys: int,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Return request s's query tiles in this launch, and about how many key tiles each reads."""
    exists = s < num_seqs
    count = tl.load(query_start_ptr + s + 1, exists, 0) - tl.load(query_start_ptr + s, exists, 0)
    keys = tl.minimum(tl.load(seq_lens_ptr + s, exists, 0), window)
    is_served = tl.where(skipped < 0, count <= tokens, count > skipped)
    return tl.where(is_served, tl.cdiv(count, tokens), 0), tl.cdiv(keys, tile_keys)


@triton.jit
def _extra(steps: tl.tensor, share: int) -> tl.tensor:
    return tl.minimum(tl.maximum(steps - 1, 0) // share, MAX_SPLITS - 1)
