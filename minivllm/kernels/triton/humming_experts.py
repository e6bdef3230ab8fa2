"""--moe-backend humming: one projection of all experts, in the library's indexed matmul.

The library gathers its inputs by a list of pairs (see experts.py), in which each expert's are
padded to whole tiles. It only multiplies, so a kernel of ours adds the rest.
"""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from minivllm.kernels.triton.humming import find_format, format_fields
from minivllm.kernels.triton.op import cdiv, op, power_of_2
from minivllm.kernels.triton.pdl import pdl_trigger_and_wait, use_pdl
from minivllm.kernels.triton.pointwise import activated, gated
from minivllm.kernels.types import ExpertActivation, ExpertProjection

_TILE = 1024


def project(
    out: Tensor, x: Tensor, own: ExpertProjection, locks: Tensor,
    lists: Tensor, counts: Tensor, ids: Tensor, updates: Tensor | None, is_adapted: Tensor | None,
    activation: ExpertActivation | None,
) -> None:  # fmt: skip
    """As `triton_grouped_linear`, but with no activation the routing weights are left out."""
    matrix, sums = own.matrix, out
    if activation and activation.is_gated:
        sums = out.new_empty(out.shape[0], 2 * out.shape[1])
    humming_grouped_linear(sums, x, matrix.data, locks, lists, counts, *format_fields(matrix))
    if activation or own.bias is not None or updates is not None:
        fields = (activation.kind, activation.alpha, activation.limit) if activation else ("", 1, 0)
        wide = None if sums is out else sums
        triton_finish_pairs(out, wide, own.bias, ids, updates, is_adapted, *fields)


@op("out")
def humming_grouped_linear(
    out: Tensor, x: Tensor, data: Tensor, locks: Tensor, lists: Tensor, counts: Tensor,
    code: str, group: int, scales: str, quantizes_inputs: bool, num_experts: int,
) -> None:  # fmt: skip
    """`out` has a row per pair; x has one per pair or per token. Unlisted pairs are not written."""
    (pairs, height), fields = out.shape, (code, group, scales, quantizes_inputs, num_experts)
    own = find_format(*fields, height, x.shape[1], x.dtype, x.device)
    tiles, experts, length = tile_pairs(lists, counts, pairs, own.tile_rows(pairs))
    own.matmul(
        out, x, data, locks, sorted_ids=tiles, expert_ids=experts, num_tokens_padded=length,
        top_k=pairs // len(x), valid_shape_m=pairs,
    )  # fmt: skip


def tile_pairs(lists: Tensor, counts: Tensor, pairs: int, rows: int) -> tuple[Tensor, ...]:
    """The padded list, each tile's expert, and the list's length. Gaps hold `pairs`."""
    experts, tokens = lists.shape
    most = min(pairs, (pairs + experts * (rows - 1)) // rows)
    outputs = lists.new_empty(most * rows), lists.new_empty(most), lists.new_empty(1)
    # `rows` is no constant, as the library has dozens of tile heights. All are 256 or less.
    _tile_pairs[(most,)](*outputs, lists, counts, tokens, pairs, rows, experts, power_of_2(experts))
    return outputs


@op("out")
def triton_finish_pairs(
    out: Tensor, wide: Tensor | None, bias: Tensor | None, ids: Tensor,
    updates: Tensor | None, is_adapted: Tensor | None, kind: str, alpha: float, limit: float,
) -> None:  # fmt: skip
    """Add the bias and LoRA's updates, and apply the activation, if `kind` is one.

    That is in place, unless the activation is gated: `wide` then has the gate and up halves.
    """
    pairs, size = out.shape
    _finish_pairs[pairs, cdiv(size, _TILE)](
        out, wide, bias, ids.contiguous(), updates, is_adapted, size, _TILE, kind, alpha, limit,
        launch_pdl=use_pdl(out),
    )  # fmt: skip


@triton.jit(do_not_specialize=["tokens", "pairs", "rows"])
def _tile_pairs(
    tiles_ptr: tl.tensor, experts_ptr: tl.tensor, length_ptr: tl.tensor,
    lists_ptr: tl.tensor, counts_ptr: tl.tensor, tokens: int, pairs: int, rows: int,
    EXPERTS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    tile, everyone, row = tl.program_id(0), tl.arange(0, WIDTH), tl.arange(0, 256)
    tiles = tl.cdiv(tl.load(counts_ptr + everyone, everyone < EXPERTS, 0), rows)
    if tile == 0:
        tl.store(length_ptr, tl.sum(tiles, 0) * rows)
    earlier = (tl.cumsum(tiles, 0) <= tile) & (everyone < EXPERTS - 1)
    expert = tl.sum(earlier.to(tl.int32), 0)  # spare tiles are empty ones of the last expert
    place = (tile - tl.sum(tl.where(earlier, tiles, 0), 0)) * rows + row
    pair = tl.load(lists_ptr + expert * tokens + place, place < tl.load(counts_ptr + expert), pairs)
    tl.store(tiles_ptr + tile * rows + row, pair, row < rows)
    tl.store(experts_ptr + tile, expert)


@triton.jit
def _finish_pairs(
    out_ptr: tl.tensor, wide_ptr: tl.tensor, bias_ptr: tl.tensor, ids_ptr: tl.tensor,
    updates_ptr: tl.tensor, is_adapted_ptr: tl.tensor, SIZE: tl.constexpr, TILE: tl.constexpr,
    KIND: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr,
) -> None:  # fmt: skip
    pdl_trigger_and_wait()
    pair, i = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    expert = tl.load(ids_ptr + pair)
    live = (i < SIZE) & (expert >= 0)
    if wide_ptr is None:
        x = _sum(out_ptr, bias_ptr, updates_ptr, is_adapted_ptr, pair, expert, i, live, SIZE)
        if KIND != "":
            x = activated(x, KIND)
    else:
        N: tl.constexpr = 2 * SIZE
        gate = _sum(wide_ptr, bias_ptr, updates_ptr, is_adapted_ptr, pair, expert, i, live, N)
        up = _sum(wide_ptr, bias_ptr, updates_ptr, is_adapted_ptr, pair, expert, SIZE + i, live, N)
        x = gated(gate, up, KIND, ALPHA, LIMIT)
    tl.store(out_ptr + pair * SIZE + i, x, i < SIZE)


@triton.jit
def _sum(
    x_ptr: tl.tensor, bias_ptr: tl.tensor, updates_ptr: tl.tensor, is_adapted_ptr: tl.tensor,
    pair: tl.tensor, expert: tl.tensor, column: tl.tensor, live: tl.tensor, N: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    x = tl.load(x_ptr + pair * N + column, live, 0.0).to(tl.float32)
    if bias_ptr is not None:
        x += tl.load(bias_ptr + expert * N + column, live, 0.0).to(tl.float32)
    if updates_ptr is not None:
        is_adapted = live & (tl.load(is_adapted_ptr + pair) != 0)
        x += tl.load(updates_ptr + pair * N + column, is_adapted, 0.0).to(tl.float32)
    return x
