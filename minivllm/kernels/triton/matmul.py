"""The batch-invariant matmul.

cuBLAS picks its tiles, and whether to use split-K, by the number of rows. Here one compiled kernel
handles every batch, and one program accumulates each output in the order of K.
"""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from minivllm.kernels.triton.op import cdiv, op

_ROWS, _COLUMNS = 64, 64
_DEPTH_BYTES = 128
_BAND = 16  # a band of row tiles is scheduled together, so that their shared weights stay in L2


@op("out")
def triton_linear(out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    """out [T, N] = x [T, K] @ weight [N, K].T + bias, summed in float32.

    With x [T, heads, K] and out [T, heads, N], each head has its own N rows of the weight.
    """
    tokens, depth, width = len(x), x.shape[-1], out.shape[-1]
    heads, head_stride = (x.shape[1], x.stride(1)) if x.ndim == 3 else (1, 0)
    _linear[cdiv(tokens, _ROWS) * cdiv(width, _COLUMNS), heads](
        out, x, weight, bias, tokens, x.stride(0), head_stride, width, depth, heads,
        _ROWS, _COLUMNS, _DEPTH_BYTES // x.itemsize, _BAND, num_warps=4, num_stages=4,
        enable_fp_fusion=False,
        maxnreg=255,  # without maxnreg, ptxas spills to save a few registers
    )  # fmt: skip


@triton.jit(do_not_specialize=["tokens"])
def _linear(
    out_ptr: tl.tensor,
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    tokens: tl.tensor,
    token_stride: tl.tensor,
    head_stride: tl.tensor,
    width: tl.tensor,
    depth: tl.tensor,
    HEADS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    BAND: tl.constexpr,
) -> None:
    per_band = BAND * tl.cdiv(width, COLUMNS)
    first, within = tl.program_id(0) // per_band * BAND, tl.program_id(0) % per_band
    band = tl.minimum(tl.cdiv(tokens, ROWS) - first, BAND)
    row = ((first + within % band) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    column = (within // band * COLUMNS + tl.arange(0, COLUMNS)).to(tl.int64)[None, :]
    k = tl.arange(0, DEPTH)
    head = tl.program_id(1) if HEADS > 1 else 0
    x_ptr += row * token_stride + head * head_stride + k[None, :]
    weight_ptr += (head * width + column) * depth + k[:, None]

    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, depth, DEPTH):
        x = tl.load(x_ptr + start, (row < tokens) & (start + k[None, :] < depth), 0.0)
        weight = tl.load(weight_ptr + start, (column < width) & (start + k[:, None] < depth), 0.0)
        total = tl.dot(x, weight, total, input_precision="tf32x3")
    if bias_ptr is not None:
        total += tl.load(bias_ptr + column, column < width).to(tl.float32)
    out_ptr += (row * HEADS + head) * width + column
    tl.store(out_ptr, total, (row < tokens) & (column < width))
