"""RMSNorm, per token or per head, optionally fused with the residual add."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from minivllm.kernels.triton.op import cdiv, op, power_of_2
from minivllm.kernels.triton.pdl import pdl_trigger_and_wait, use_pdl


@op("out", "residual")
def triton_rms_norm(
    out: Tensor, x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, add: bool
) -> None:
    """x is [T, N] or [T, heads, N]. Set `residual` to x, or with `add` add x to it."""
    size = x.shape[-1]
    heads = x.shape[1] if x.ndim == 3 else 1
    # The tile depends only on N, so the order of a row's sum is batch-invariant.
    width = power_of_2(size)
    rows = max(1024 // width, 1)
    _rms_norm[(cdiv(len(x) * heads, rows),)](
        out, x, residual, weight, eps, len(x), x.stride(0), x.stride(1) if heads > 1 else 0,
        heads, size, rows, width, add, weight.ndim == 2,
        num_warps=min(rows * width // 256, 16), enable_fp_fusion=False, launch_pdl=use_pdl(x),
    )  # fmt: skip


@triton.jit(do_not_specialize=["tokens"])
def _rms_norm(
    out_ptr: tl.tensor, x_ptr: tl.tensor, residual_ptr: tl.tensor, weight_ptr: tl.tensor,
    eps: float, tokens: int, token_stride: int, HEAD_STRIDE: tl.constexpr, HEADS: tl.constexpr,
    SIZE: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr, ADD: tl.constexpr,
    WEIGHT_BY_HEAD: tl.constexpr,
) -> None:  # fmt: skip
    pdl_trigger_and_wait()
    row, i = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, WIDTH)[None, :]
    live = (row < tokens * HEADS) & (i < SIZE)
    place = row.to(tl.int64) * SIZE + i
    x_ptr += (row // HEADS).to(tl.int64) * token_stride + row % HEADS * HEAD_STRIDE
    x = tl.load(x_ptr + i, live, 0.0).to(tl.float32)
    if WEIGHT_BY_HEAD:
        weight_ptr += row % HEADS * SIZE
    weight = tl.load(weight_ptr + i, i < SIZE).to(tl.float32)
    if ADD:
        x += tl.load(residual_ptr + place, live, 0.0)
    scale = tl.rsqrt(tl.sum(x * x, 1) / SIZE + eps)
    if residual_ptr is not None:
        tl.store(residual_ptr + place, x, live)
    tl.store(out_ptr + place, x * scale[:, None] * weight, live)
