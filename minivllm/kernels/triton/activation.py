"""silu_and_mul: the SwiGLU activation of the gated MLP."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from minivllm.kernels.triton.op import cdiv, op, power_of_2
from minivllm.kernels.triton.pdl import pdl_trigger_and_wait, use_pdl

_TILE = 1024  # elements per program: one 16-byte load for each thread


@op("out")
def triton_silu_and_mul(out: Tensor, x: Tensor) -> None:
    tokens, size = out.shape
    width = min(power_of_2(size), _TILE)
    rows = _TILE // width
    grid = cdiv(tokens, rows), cdiv(size, width)
    _silu_and_mul[grid](
        out, x, tokens, x.stride(0), size, rows, width,
        enable_fp_fusion=False, launch_pdl=use_pdl(x),
    )  # fmt: skip


@triton.jit(do_not_specialize=["tokens"])
def _silu_and_mul(
    out_ptr: tl.tensor, x_ptr: tl.tensor, tokens: int, token_stride: int,
    SIZE: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    pdl_trigger_and_wait()
    token = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    i = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)[None, :]
    live = (token < tokens) & (i < SIZE)
    gate = tl.load(x_ptr + token * token_stride + i, live).to(tl.float32)
    up = tl.load(x_ptr + token * token_stride + SIZE + i, live).to(tl.float32)
    tl.store(out_ptr + token * SIZE + i, gate / (1 + tl.exp(-gate)) * up, live)
