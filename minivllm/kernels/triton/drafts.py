"""Counts a step's accepted draft tokens, and moves the next step's inputs past them."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from minivllm.kernels.triton.op import op

_BLOCK = 128  # a request's last token and its longest draft


@op("accepted")
def triton_count_accepted(
    accepted: Tensor, token_ids: Tensor, history: Tensor, checks: Tensor
) -> None:
    _count_accepted[(checks.shape[1],)](
        accepted, token_ids, history, history.stride(0), checks, _BLOCK, num_warps=1
    )


@op("offsets", "token_ids", "positions", "seq_lens", "slot_mapping")
def triton_skip_accepted(
    offsets: Tensor,
    token_ids: Tensor,
    positions: Tensor,
    seq_lens: Tensor,
    slot_mapping: Tensor,
    query_start: Tensor,
    slots: Tensor,
    block_tables: Tensor,
    history: Tensor,
    accepted: Tensor,
    block_size: int,
    shift: int,
) -> None:
    _skip_accepted[(len(slots),)](
        offsets, token_ids, positions, seq_lens, slot_mapping, slot_mapping.stride(0), query_start,
        slots, block_tables, block_tables.stride(0), block_tables.stride(1), history,
        history.stride(0), accepted, shift, block_size, len(block_tables), _BLOCK, num_warps=1,
    )  # fmt: skip


@triton.jit
def _count_accepted(
    accepted_ptr: tl.tensor, token_ids_ptr: tl.tensor, history_ptr: tl.tensor, history_stride: int,
    checks_ptr: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    checks_ptr += tl.program_id(0)
    stride, i = tl.num_programs(0), tl.arange(0, BLOCK)
    slot, row = tl.load(checks_ptr), tl.load(checks_ptr + stride)
    position, is_draft = tl.load(checks_ptr + 2 * stride), i < tl.load(checks_ptr + 3 * stride)
    sampled = tl.load(token_ids_ptr + row + i, is_draft, 0)
    drafted = tl.load(history_ptr + slot.to(tl.int64) * history_stride + position + i, is_draft, 0)
    tl.store(accepted_ptr + slot, tl.min(tl.where(is_draft & (sampled == drafted), BLOCK, i)))


@triton.jit(do_not_specialize=["shift"])
def _skip_accepted(
    offsets_ptr: tl.tensor, token_ids_ptr: tl.tensor, positions_ptr: tl.tensor,
    seq_lens_ptr: tl.tensor, mapping_ptr: tl.tensor, mapping_stride: int,
    query_start_ptr: tl.tensor, slots_ptr: tl.tensor, tables_ptr: tl.tensor, group_stride: int,
    table_stride: int, history_ptr: tl.tensor, history_stride: int, accepted_ptr: tl.tensor,
    shift: int, BLOCK_SIZE: tl.constexpr, GROUPS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    request = tl.program_id(0)
    slot = tl.load(slots_ptr + request).to(tl.int64)
    offset = tl.load(accepted_ptr + slot)
    tl.store(offsets_ptr + request, offset)
    if offset > 0:  # then the request decodes, so its tokens fit in one tile
        tl.store(seq_lens_ptr + request, tl.load(seq_lens_ptr + request) + offset)
        rows = tl.load(query_start_ptr + request) + tl.arange(0, BLOCK)
        mine = rows < tl.load(query_start_ptr + request + 1)
        positions = tl.load(positions_ptr + rows, mine, 0) + offset
        tl.store(positions_ptr + rows, positions, mine)
        token_ids = tl.load(history_ptr + slot * history_stride + positions + shift, mine, 0)
        tl.store(token_ids_ptr + rows, token_ids, mine)
        for group in tl.static_range(GROUPS):
            table_ptr = tables_ptr + group * group_stride + slot * table_stride
            blocks = tl.load(table_ptr + positions // BLOCK_SIZE, mine, 0)
            places = blocks * BLOCK_SIZE + positions % BLOCK_SIZE
            tl.store(mapping_ptr + group * mapping_stride + rows, places, mine)
