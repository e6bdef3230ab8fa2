"""Mixture of experts (MoE): grouped matmuls, with no host synchronization.

A pair is a token and one of its experts, numbered token * top_k + choice. Each expert has a list of
its pairs, and a program multiplies a tile of one list by that expert's weights. The grid is sized
for the worst-case routing, so it depends only on the token count; unused programs exit at once.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from minivllm.kernels.triton.op import cdiv, op, power_of_2
from minivllm.kernels.triton.pdl import pdl_trigger, pdl_trigger_and_wait, pdl_wait, use_pdl
from minivllm.kernels.triton.pointwise import activated, gated
from minivllm.kernels.triton.quantized import has_ptx, layout_arguments, matmul_tile


class _ExpertTile(NamedTuple):
    rows: int  # (token, expert) pairs per tile
    columns: int
    depth_bytes: int  # the tile's extent along K, in bytes; for unquantized weights only
    warps: int
    stages: int


# Tiles for few tokens per expert, for many, and for batch-invariant mode (one kernel for all).
_FLOATS = (
    _ExpertTile(16, 64, 256, 4, 4),
    _ExpertTile(128, 128, 128, 8, 3),
    _ExpertTile(64, 64, 128, 4, 4),
)
_CODES = _ExpertTile(16, 64, 0, 4, 4), _ExpertTile(64, 128, 0, 8, 3), _ExpertTile(32, 64, 0, 4, 3)
_FLOAT32 = _ExpertTile(16, 32, 128, 4, 1)
_BAND = 8  # a band of row tiles is scheduled together, so that their shared weights stay in L2


@op("lists", "counts")
def triton_list_pairs(lists: Tensor, counts: Tensor, ids: Tensor) -> None:
    """List each expert's pairs. [experts, tokens] suffices: no token picks an expert twice."""
    (tokens, top_k), width = ids.shape, power_of_2(ids.shape[1])
    _list_pairs[(len(counts),)](
        lists, counts, ids, tokens, top_k, min(4096 // width, 512), width,
        num_warps=8, launch_pdl=use_pdl(ids),
    )  # fmt: skip


@op("out")
def triton_grouped_linear(
    out: Tensor, x: Tensor, data: Tensor, bias: Tensor | None, weights: Tensor | None,
    lists: Tensor, counts: Tensor, ids: Tensor, orders: Tensor | None,
    updates: Tensor | None, is_adapted: Tensor | None,
    kind: str, is_gated: bool, alpha: float, limit: float,
    code: str, group: int, scales: str, has_offsets: bool, block: int,
    capability: int, invariant: bool,
) -> None:  # fmt: skip
    """Grouped matmul. `out` has a row per (token, expert) pair; x has one per pair or per token.

    LoRA's `updates` are added to the pairs that `is_adapted` marks.
    The result is scaled by the routing `weights` or, if those are None, goes through the
    ExpertActivation whose fields start at `kind`.
    The `scheme_fields` of the matrix start at `code`.
    """
    (tokens, top_k), (pairs, width), experts = ids.shape, out.shape, len(counts)
    depth, pairs_per_row = x.shape[1], 1 if len(x) == pairs else top_k
    if orders is not None:
        x, source = x.new_empty(pairs, depth), x
        _reorder[(pairs, cdiv(depth, 1024))](
            x, source, ids, orders, source.stride(0), depth, pairs_per_row, 1024
        )
        pairs_per_row = 1

    few, many, fixed = _CODES if code else _FLOATS
    if code and capability < 90:  # before sm_90, the large tile spills registers when quantized
        many = fixed
    tile = fixed if invariant else few if pairs <= few.rows * experts else many
    tile = _FLOAT32 if x.dtype == torch.float32 else tile
    row_tiles = min(pairs, (pairs + experts * (tile.rows - 1)) // tile.rows)
    is_gated &= weights is None
    width *= 1 + is_gated
    fields = code, group, scales, has_offsets, block
    _grouped_linear[(row_tiles * cdiv(width, tile.columns),)](
        out, x, data, bias, weights, lists, counts, updates, is_adapted,
        tokens, row_tiles, x.stride(0), width, depth,
        experts, power_of_2(experts), pairs_per_row, tile.rows, tile.columns,
        tile.depth_bytes // x.itemsize, _BAND, tile.stages, kind, is_gated, alpha, limit,
        *layout_arguments(fields, experts * width, depth, capability), has_ptx(),
        num_warps=tile.warps, num_stages=tile.stages, launch_pdl=use_pdl(x),
        maxnreg=255,  # without maxnreg, ptxas spills to save a few registers
    )  # fmt: skip


@op("out")
def triton_add_choices(
    out: Tensor, results: Tensor, ids: Tensor, weights: Tensor | None = None
) -> None:
    """Sum each token's pairs. Give the routing `weights` unless the results have them already."""
    (tokens, size), top_k = out.shape, ids.shape[1]
    width = min(power_of_2(size), 1024)
    _add_choices[(cdiv(tokens, 1024 // width), cdiv(size, width))](
        out, results, ids, weights, tokens, size, top_k, 1024 // width, width,
        launch_pdl=use_pdl(out),
    )  # fmt: skip


@triton.jit(do_not_specialize=["tokens"])
def _list_pairs(
    lists_ptr: tl.tensor, counts_ptr: tl.tensor, ids_ptr: tl.tensor, tokens: int,
    TOP_K: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    pdl_trigger_and_wait()
    expert, choice, count = tl.program_id(0), tl.arange(0, WIDTH)[None, :], 0
    for start in range(0, tokens, ROWS):
        token = start + tl.arange(0, ROWS)[:, None]
        pairs = token * TOP_K + choice
        ids = tl.load(ids_ptr + pairs, (token < tokens) & (choice < TOP_K), -1)
        pair = tl.max(tl.where(ids == expert, pairs, -1), 1)
        found = (pair >= 0).to(tl.int32)
        tl.store(lists_ptr + expert * tokens + count + tl.cumsum(found, 0) - 1, pair, pair >= 0)
        count += tl.sum(found, 0)
    tl.store(counts_ptr + expert, count)


@triton.jit
def _reorder(
    out_ptr: tl.tensor, x_ptr: tl.tensor, ids_ptr: tl.tensor, orders_ptr: tl.tensor, x_stride: int,
    K: tl.constexpr, PAIRS_PER_ROW: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    pair, k = tl.program_id(0).to(tl.int64), tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    order = tl.load(orders_ptr + tl.maximum(tl.load(ids_ptr + pair), 0) * K + k, k < K, 0)
    tl.store(
        out_ptr + pair * K + k, tl.load(x_ptr + pair // PAIRS_PER_ROW * x_stride + order), k < K
    )


@triton.jit(do_not_specialize=["tokens", "row_tiles"])
def _grouped_linear(
    out_ptr: tl.tensor, x_ptr: tl.tensor, data_ptr: tl.tensor, bias_ptr: tl.tensor,
    weights_ptr: tl.tensor, lists_ptr: tl.tensor, counts_ptr: tl.tensor,
    updates_ptr: tl.tensor, is_adapted_ptr: tl.tensor,
    tokens: int, row_tiles: int, x_stride: int,
    N: tl.constexpr, K: tl.constexpr, EXPERTS: tl.constexpr, WIDTH: tl.constexpr,
    PAIRS_PER_ROW: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
    BAND: tl.constexpr, STAGES: tl.constexpr,
    KIND: tl.constexpr, GATED: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr,
    starts: tl.tuple, SCHEME: tl.constexpr, HAS_FP8: tl.constexpr,
    HAS_PTX: tl.constexpr,
) -> None:  # fmt: skip
    pdl_wait()
    per_band = BAND * tl.cdiv(N, COLUMNS)
    first, within = tl.program_id(0) // per_band * BAND, tl.program_id(0) % per_band
    band = tl.minimum(row_tiles - first, BAND)
    row_tile, column_tile = first + within % band, within // band

    everyone = tl.arange(0, WIDTH)
    tiles = tl.cdiv(tl.load(counts_ptr + everyone, everyone < EXPERTS, 0), ROWS)
    earlier = tl.cumsum(tiles, 0) <= row_tile
    expert = tl.sum(earlier.to(tl.int32), 0)
    if expert >= EXPERTS:
        return
    place = (row_tile - tl.sum(tl.where(earlier, tiles, 0), 0)) * ROWS + tl.arange(0, ROWS)
    live = place < tl.load(counts_ptr + expert)
    pair = tl.load(lists_ptr + expert * tokens + place, live, 0)

    column = column_tile * COLUMNS + tl.arange(0, COLUMNS)
    if GATED:  # interleave gate and up columns, so that one tile holds both
        column = column // 2 + column % 2 * (N // 2)
    column = expert * N + tl.minimum(column, N - 1)
    x_ptr += (pair // PAIRS_PER_ROW).to(tl.int64) * x_stride
    if SCHEME is None:  # the weights are the left operand, as in thin_matmul.py
        k = tl.arange(0, DEPTH)
        data_ptr += column.to(tl.int64)[:, None] * K + k[None, :]
        total = tl.zeros((COLUMNS, ROWS), tl.float32)
        for start in range(0, K, DEPTH):
            matrix = tl.load(data_ptr + start, start + k[None, :] < K, 0.0)
            inner = start + k[:, None]
            x = tl.load(x_ptr[None, :] + inner, live[None, :] & (inner < K), 0.0)
            total = tl.dot(matrix, x, total, input_precision="tf32x3")
    else:
        total = matmul_tile(
            x_ptr, live, data_ptr, column, EXPERTS * N, K, 0, tl.cdiv(K, 128),
            starts, SCHEME, HAS_FP8, HAS_PTX, STAGES,
        )  # fmt: skip
    pdl_trigger()

    if bias_ptr is not None:
        total += tl.load(bias_ptr + column).to(tl.float32)[:, None]
    if updates_ptr is not None:
        is_adapted = tl.load(is_adapted_ptr + pair, live, 0) != 0
        updates_ptr += pair.to(tl.int64)[:, None] * N + (column - expert * N)[None, :]
        total += tl.load(updates_ptr, is_adapted[:, None], 0.0).to(tl.float32).T
    if GATED:
        gate, up = tl.split(tl.reshape(total.T, (ROWS, COLUMNS // 2, 2)))
        _store(out_ptr, gated(gate, up, KIND, ALPHA, LIMIT), pair, live, column_tile, N // 2)
    elif weights_ptr is None:
        _store(out_ptr, activated(total.T, KIND), pair, live, column_tile, N)
    else:
        _store(
            out_ptr, (total * tl.load(weights_ptr + pair)[None, :]).T, pair, live, column_tile, N
        )


@triton.jit
def _store(
    out_ptr: tl.tensor, values: tl.tensor, pair: tl.tensor, live: tl.tensor,
    column_tile: tl.tensor, N: tl.constexpr,
) -> None:  # fmt: skip
    column = column_tile * values.shape[1] + tl.arange(0, values.shape[1])[None, :]
    tl.store(
        out_ptr + pair.to(tl.int64)[:, None] * N + column, values, live[:, None] & (column < N)
    )


@triton.jit(do_not_specialize=["tokens"])
def _add_choices(
    out_ptr: tl.tensor, results_ptr: tl.tensor, ids_ptr: tl.tensor, weights_ptr: tl.tensor,
    tokens: int, SIZE: tl.constexpr, TOP_K: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    pdl_trigger_and_wait()
    token = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    i = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)[None, :]
    live = (token < tokens) & (i < SIZE)
    total = tl.zeros((ROWS, WIDTH), tl.float32)
    for choice in tl.static_range(TOP_K):
        pair = token * TOP_K + choice
        is_here = tl.load(ids_ptr + pair, token < tokens, -1) >= 0
        result = tl.load(results_ptr + pair * SIZE + i, live & is_here, 0.0).to(tl.float32)
        if weights_ptr is not None:
            result *= tl.load(weights_ptr + pair, is_here, 0.0)
        total += result
    tl.store(out_ptr + token * SIZE + i, total, live)
