"""Sparse attention's indexer. See IndexSpec in types.py.

The attention itself is the ordinary kernel: each token is a request of its own, whose KV blocks
are the groups that it selected. Grids depend only on the batch's shape, so graphs can hold it all.
"""

from __future__ import annotations

import math
from dataclasses import replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from minivllm.kernels.triton.op import cdiv, op, power_of_2
from minivllm.kernels.triton.pdl import pdl_trigger_and_wait, use_pdl
from minivllm.kernels.types import ForwardBatch, IndexSpec, KVCache

_MAX_SCORES = 16 << 20  # floats of scratch memory
_SCORING_PROGRAMS = 16  # for each token, so that a lone decode still fills several SMs
_KEYS, _SCORES = 32, 1024  # per loop iteration


def as_requests(
    selected: Tensor, cache: KVCache, batch: ForwardBatch, index: IndexSpec
) -> tuple[KVCache, ForwardBatch]:
    """The cache with one group to a block, and the batch with one token to a request."""
    size, data, lengths = index.group_size, cache.data, batch.positions + 1
    table, per_block = batch.block_tables[cache.group], cache.block_size // size
    groups = torch.cat([selected, lengths[:, None] // size], dim=1)  # the last is incomplete
    columns = (groups // per_block).clamp(0, table.shape[1] - 1)
    # Groups are not evenly spaced in memory, so their ids count in a unit that divides both steps.
    unit = math.gcd(data.stride(0), size * data.stride(2))
    block_step, group_step = data.stride(0) // unit, size * data.stride(2) // unit
    ids = (
        table[batch.token_slots()[:, None], columns] * block_step + groups % per_block * group_step
    )
    count = (len(data) - 1) * block_step + (per_block - 1) * group_step + 1
    data = data.as_strided((count, 2, size, *data.shape[3:]), (unit, *data.stride()[1:]))
    seen = (lengths // size).clamp(max=index.num_selected) * size + lengths % size
    tokens = torch.arange(len(lengths) + 1, dtype=torch.int32, device=data.device)
    requests = replace(
        batch,
        query_start=tokens,
        seq_lens=seen * (batch.slot_mapping[cache.group] >= 0),
        slots=tokens[:-1],
        block_tables=ids[None],
        max_query_len=1,
    )
    return KVCache(data, size, 0), requests


@op("cache")
def triton_cache_index_keys(
    cache: Tensor, k: Tensor, norm_weight: Tensor, eps: float, cos_sin: Tensor, positions: Tensor,
    slot_mapping: Tensor, group_size: int,
) -> None:  # fmt: skip
    """Two launches, since a group's last token reads what the others store."""
    tokens, dim = k.shape
    for compresses in (False, True):
        _cache_index_keys[(tokens,)](
            cache, k, norm_weight, eps, cos_sin, positions, slot_mapping, k.stride(0),
            cache.stride(0), cache.shape[1], group_size, dim, power_of_2(dim), cos_sin.shape[1],
            compresses, enable_fp_fusion=False, launch_pdl=use_pdl(k),
        )  # fmt: skip


@op("out")
def triton_select_groups(
    out: Tensor, q: Tensor, cache: Tensor, block_table: Tensor, slots: Tensor, counts: Tensor,
    group_size: int,
) -> None:  # fmt: skip
    """`slots` and `counts` [T] are each token's slot, and its number of complete groups."""
    (tokens, heads, dim), block_size, num_selected = q.shape, cache.shape[1], out.shape[1]
    most = block_table.shape[1] * block_size // group_size
    step = min(tokens, cdiv(_MAX_SCORES, most))
    scores = torch.empty(step, most, dtype=torch.float32, device=q.device)
    programs = min(_SCORING_PROGRAMS, cdiv(most, _KEYS))
    for first in range(0, tokens, step):
        count = min(step, tokens - first)
        _index_scores[count, programs](
            scores, q, cache, block_table, slots, counts, first, most, block_table.stride(0),
            cache.stride(0), block_size, group_size, num_selected, heads, dim,
            max(power_of_2(heads), 16), max(power_of_2(dim), 16), _KEYS, num_stages=2,
            launch_pdl=use_pdl(q),
        )  # fmt: skip
        _top_groups[(count,)](
            out, scores, counts, first, most, num_selected, _SCORES, launch_pdl=use_pdl(q)
        )


@triton.jit(do_not_specialize=["positions_ptr", "slot_mapping_ptr"])
def _cache_index_keys(
    cache_ptr: tl.tensor, k_ptr: tl.tensor, weight_ptr: tl.tensor, eps: float,
    cos_sin_ptr: tl.tensor, positions_ptr: tl.tensor, slot_mapping_ptr: tl.tensor, k_stride: int,
    BLOCK_STRIDE: tl.constexpr, BLOCK_SIZE: tl.constexpr, GROUP_SIZE: tl.constexpr,
    DIM: tl.constexpr, WIDTH: tl.constexpr, ROTARY_DIM: tl.constexpr, COMPRESSES: tl.constexpr,
) -> None:  # fmt: skip
    pdl_trigger_and_wait()
    token, d = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    slot, length = tl.load(slot_mapping_ptr + token), tl.load(positions_ptr + token) + 1
    if (slot < 0) | ((length % GROUP_SIZE == 0) != COMPRESSES):
        return
    k_ptr += token * k_stride
    cache_ptr += (slot // BLOCK_SIZE).to(tl.int64) * BLOCK_STRIDE + slot % BLOCK_SIZE * DIM
    if COMPRESSES:
        HALF: tl.constexpr = ROTARY_DIM // 2
        partner = tl.where(d < ROTARY_DIM, (d + HALF) % ROTARY_DIM, d)
        x = _group_mean(k_ptr, cache_ptr, d, GROUP_SIZE, DIM)
        scale = tl.rsqrt(tl.sum(x * x) / DIM + eps)
        x *= scale * tl.load(weight_ptr + d, d < DIM, 0.0)
        other = _group_mean(k_ptr, cache_ptr, partner, GROUP_SIZE, DIM)
        other *= scale * tl.load(weight_ptr + partner, d < DIM, 0.0)
        cos_sin_ptr += (length - GROUP_SIZE).to(tl.int64) * ROTARY_DIM + d % HALF
        cos = tl.load(cos_sin_ptr, d < ROTARY_DIM, 1.0)
        sin = tl.load(cos_sin_ptr + HALF, d < ROTARY_DIM, 0.0)
        tl.store(cache_ptr + d, x * cos + tl.where(d < HALF, -other, other) * sin, d < DIM)
    else:
        tl.store(cache_ptr + d, tl.load(k_ptr + d, d < DIM), d < DIM)


@triton.jit
def _group_mean(
    k_ptr: tl.tensor, row_ptr: tl.tensor, d: tl.tensor, GROUP_SIZE: tl.constexpr, DIM: tl.constexpr
) -> tl.tensor:
    """Of the group's last key, and the cached ones before its row."""
    total = tl.load(k_ptr + d, d < DIM, 0.0).to(tl.float32)
    for i in tl.static_range(1, GROUP_SIZE):
        total += tl.load(row_ptr - i * DIM + d, d < DIM, 0.0).to(tl.float32)
    return total / GROUP_SIZE


@triton.jit(do_not_specialize=["table_ptr", "first", "most", "table_stride"])
def _index_scores(
    scores_ptr: tl.tensor, q_ptr: tl.tensor, cache_ptr: tl.tensor, table_ptr: tl.tensor,
    slots_ptr: tl.tensor, counts_ptr: tl.tensor, first: int, most: int, table_stride: int,
    BLOCK_STRIDE: tl.constexpr, BLOCK_SIZE: tl.constexpr, GROUP_SIZE: tl.constexpr,
    SELECTED: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr, ROWS: tl.constexpr,
    WIDTH: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    pdl_trigger_and_wait()
    row = tl.program_id(0).to(tl.int64)
    count = tl.load(counts_ptr + first + row)
    if count <= SELECTED:
        return
    head, d = tl.arange(0, ROWS)[:, None], tl.arange(0, WIDTH)[None, :]
    q = tl.load(q_ptr + ((first + row) * HEADS + head) * DIM + d, (head < HEADS) & (d < DIM), 0.0)
    table_ptr += tl.load(slots_ptr + first + row).to(tl.int64) * table_stride
    for start in range(tl.program_id(1) * KEYS, count, tl.num_programs(1) * KEYS):
        group = start + tl.arange(0, KEYS)
        position = (group + 1) * GROUP_SIZE - 1
        block = tl.load(table_ptr + position // BLOCK_SIZE, group < count, 0).to(tl.int64)
        key_ptr = cache_ptr + block * BLOCK_STRIDE + position % BLOCK_SIZE * DIM
        k = tl.load(key_ptr[:, None] + d, (group < count)[:, None] & (d < DIM), 0.0)
        matches = tl.dot(q, tl.trans(k), input_precision="tf32x3")
        scores = tl.sum(tl.where(matches > 0, matches, 0.0), 0)
        tl.store(scores_ptr + row * most + group, scores, group < count)


@triton.jit(do_not_specialize=["first", "most"])
def _top_groups(
    out_ptr: tl.tensor, scores_ptr: tl.tensor, counts_ptr: tl.tensor, first: int, most: int,
    SELECTED: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """No score is negative, so their bits order as they do. The cutoff is found bit by bit."""
    pdl_trigger_and_wait()
    row, i = tl.program_id(0).to(tl.int64), tl.arange(0, TILE)
    count = tl.load(counts_ptr + first + row)
    out_ptr += (first + row) * SELECTED
    if count <= SELECTED:
        for start in range(0, SELECTED, TILE):
            tl.store(out_ptr + start + i, start + i, start + i < SELECTED)
        return
    scores_ptr += row * most
    least, above = 0, 0  # `above` ends as the number of scores over `least`
    for bit in range(31):
        trial, reaching = least | (1 << 30) >> bit, 0
        for start in range(0, count, TILE):
            reaching += tl.sum((_bits(scores_ptr, start + i, count) >= trial).to(tl.int32))
        least = tl.where(reaching >= SELECTED, trial, least)
        above = tl.where(reaching >= SELECTED, above, reaching)
    taken, ties = 0, 0
    for start in range(0, count, TILE):
        bits = _bits(scores_ptr, start + i, count)
        is_tie = (bits == least).to(tl.int32)
        takes_tie = (is_tie > 0) & (above + ties + tl.cumsum(is_tie, 0) <= SELECTED)
        takes = ((bits > least) | takes_tie).to(tl.int32)
        tl.store(out_ptr + taken + tl.cumsum(takes, 0) - 1, start + i, takes > 0)
        taken, ties = taken + tl.sum(takes), ties + tl.sum(is_tie)


@triton.jit
def _bits(scores_ptr: tl.tensor, i: tl.tensor, count: tl.tensor) -> tl.tensor:
    return tl.load(scores_ptr + i, i < count, -1.0).to(tl.int32, bitcast=True)
