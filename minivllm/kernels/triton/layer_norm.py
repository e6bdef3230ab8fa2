"""LayerNorm, fused with the add to the residual stream."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from minivllm.kernels.triton.op import op, power_of_2
from minivllm.kernels.triton.pdl import pdl_trigger_and_wait, use_pdl


@op("out", "residual")
def triton_layer_norm(
    out: Tensor, x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, eps: float,
    add: bool, replaces: bool,
) -> None:  # fmt: skip
    """Set `residual` to x, or with `add` add x to it. With `replaces`, it ends as the output."""
    tokens, size = x.shape
    width = power_of_2(size)
    _layer_norm[(tokens,)](
        out, x, residual, weight, bias, eps, x.stride(0), size, width, add, replaces,
        num_warps=min(max(width // 256, 1), 16), enable_fp_fusion=False, launch_pdl=use_pdl(x),
    )  # fmt: skip


@triton.jit
def _layer_norm(
    out_ptr: tl.tensor, x_ptr: tl.tensor, residual_ptr: tl.tensor, weight_ptr: tl.tensor,
    bias_ptr: tl.tensor, eps: float, token_stride: int,
    SIZE: tl.constexpr, WIDTH: tl.constexpr, ADD: tl.constexpr, REPLACES: tl.constexpr,
) -> None:  # fmt: skip
    pdl_trigger_and_wait()
    token, i = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    live, place = i < SIZE, token * SIZE + i
    x = tl.load(x_ptr + token * token_stride + i, live, 0.0).to(tl.float32)
    if ADD:
        x += tl.load(residual_ptr + place, live, 0.0)
    centred = tl.where(live, x - tl.sum(x, 0) / SIZE, 0.0)
    scale = tl.rsqrt(tl.sum(centred * centred, 0) / SIZE + eps)
    norm = centred * scale * tl.load(weight_ptr + i, live) + tl.load(bias_ptr + i, live)
    tl.store(residual_ptr + place, norm if REPLACES else x, live)
    tl.store(out_ptr + place, norm, live)
