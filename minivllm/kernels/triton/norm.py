"""RMSNorm: of a token, of each of its heads, or fused with the add to the residual stream."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from minivllm.kernels.triton.op import cdiv, op, power_of_2


@op("out", "residual")
def triton_rms_norm(
    out: Tensor, x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, add: bool
) -> None:
    """x is [T, N] or [T, heads, N]. `residual` becomes x, or with `add` grows by x."""
    size = x.shape[-1]
    heads, head_stride = (x.shape[1], x.stride(1)) if x.ndim == 3 else (1, 0)
    width = power_of_2(size)
    rows = min(power_of_2(heads), max(1, 1024 // width))
    # No program sees two tokens, so the order of a sum never depends on the batch.
    _rms_norm[len(x), cdiv(heads, rows)](
        out, x, residual, weight, eps, x.stride(0), head_stride if heads > 1 else 0,
        heads, size, rows, width, add, num_warps=min(max(rows * width // 256, 1), 16),
    )  # fmt: skip


@triton.jit
def _rms_norm(
    out_ptr: tl.tensor,
    x_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    eps: float,
    token_stride: tl.tensor,
    HEAD_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    ADD: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    i = tl.arange(0, WIDTH)[None, :]
    live = (head < HEADS) & (i < SIZE)
    place = (token * HEADS + head) * SIZE + i
    x = tl.load(x_ptr + token * token_stride + head * HEAD_STRIDE + i, live, 0.0).to(tl.float32)
    weight = tl.load(weight_ptr + i, i < SIZE).to(tl.float32)
    if ADD:
        x += tl.load(residual_ptr + place, live, 0.0)
    scale = tl.rsqrt(tl.sum(x * x, 1) / SIZE + eps)
    if residual_ptr is not None:
        tl.store(residual_ptr + place, x, live)
    tl.store(out_ptr + place, x * scale[:, None] * weight, live)
