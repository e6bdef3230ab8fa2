"""The gate of the feed-forward block."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from minivllm.kernels.triton.op import cdiv, op

_BLOCK = 1024


@op("out")
def triton_silu_and_mul(out: Tensor, x: Tensor) -> None:
    tokens, size = out.shape
    _silu_and_mul[tokens, cdiv(size, _BLOCK)](out, x, x.stride(0), size, _BLOCK)


@triton.jit
def _silu_and_mul(
    out_ptr: tl.tensor,
    x_ptr: tl.tensor,
    token_stride: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    i = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(x_ptr + token * token_stride + i, i < SIZE).to(tl.float32)
    up = tl.load(x_ptr + token * token_stride + SIZE + i, i < SIZE).to(tl.float32)
    tl.store(out_ptr + token * SIZE + i, gate / (1 + tl.exp(-gate)) * up, i < SIZE)
