"""Elementwise kernels: activations (optionally gated), gates, scaling, and the logit soft cap."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from minivllm.kernels.triton.op import cdiv, op
from minivllm.kernels.triton.pdl import pdl_trigger_and_wait, use_pdl

_TILE = 1024  # elements per program: one 16-byte load for each thread


@op("out")
def triton_activate(out: Tensor, x: Tensor, kind: str) -> None:
    """If x is twice as wide as `out`, the activated first half multiplies the second half."""
    tokens, size = out.shape
    _activate[tokens, cdiv(size, _TILE)](
        out, x, x.stride(0), size, _TILE, kind, x.shape[1] > size,
        enable_fp_fusion=False, launch_pdl=use_pdl(x),
    )  # fmt: skip


@op("out")
def triton_gate(out: Tensor, x: Tensor, gate: Tensor, other: Tensor | None, kind: str) -> None:
    tokens, size = out.shape
    _gate[tokens, cdiv(size, _TILE)](
        out, x, gate, other, x.stride(0), gate.stride(0), 0 if other is None else other.stride(0),
        size, _TILE, kind, gate.shape[1] == 1, enable_fp_fusion=False, launch_pdl=use_pdl(x),
    )  # fmt: skip


@op("residual")
def triton_scale_residual(residual: Tensor, x: Tensor, scale: Tensor) -> None:
    tokens, size = residual.shape
    _scale_residual[tokens, cdiv(size, _TILE)](
        residual, x, scale, x.stride(0), size, _TILE, launch_pdl=use_pdl(x)
    )


@op("logits")
def triton_soft_cap(logits: Tensor, cap: float) -> None:
    rows, size = logits.shape
    _soft_cap[rows, cdiv(size, _TILE)](logits, cap, logits.stride(0), size, _TILE)


@triton.jit
def activated(x: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    if KIND == "relu":
        x = tl.where(x < 0, 0.0, x)
    elif KIND == "relu2":
        x = tl.where(x < 0, 0.0, x * x)
    elif KIND == "gelu":
        x *= 0.5 + 0.5 * tl.erf(x * 0.70710678)
    elif KIND == "gelu_tanh":  # (1 + tanh(y)) / 2 is sigmoid(2y)
        x /= 1 + tl.exp(-1.59576912 * (x + 0.044715 * x * x * x))
    else:
        x /= 1 + tl.exp(-x)
    return x


@triton.jit
def gated(
    gate: tl.tensor, up: tl.tensor, KIND: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr
) -> tl.tensor:
    """A gated ExpertActivation."""
    if KIND == "clamped_swiglu":
        gate, up = tl.minimum(gate, LIMIT), tl.maximum(tl.minimum(up, LIMIT), -LIMIT) + 1
        gate /= 1 + tl.exp(-ALPHA * gate)
    else:
        gate = activated(gate, KIND)
    return gate * up


@triton.jit
def _activate(
    out_ptr: tl.tensor, x_ptr: tl.tensor, token_stride: int,
    SIZE: tl.constexpr, TILE: tl.constexpr, KIND: tl.constexpr, GATED: tl.constexpr,
) -> None:  # fmt: skip
    pdl_trigger_and_wait()
    token, i = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    x = tl.load(x_ptr + token * token_stride + i, i < SIZE).to(tl.float32)
    x = activated(x, KIND)
    if GATED:
        x *= tl.load(x_ptr + token * token_stride + SIZE + i, i < SIZE).to(tl.float32)
    tl.store(out_ptr + token * SIZE + i, x, i < SIZE)


@triton.jit
def _gate(
    out_ptr: tl.tensor, x_ptr: tl.tensor, gate_ptr: tl.tensor, other_ptr: tl.tensor,
    x_stride: int, gate_stride: int, other_stride: int,
    SIZE: tl.constexpr, TILE: tl.constexpr, KIND: tl.constexpr, ONE_GATE: tl.constexpr,
) -> None:  # fmt: skip
    pdl_trigger_and_wait()
    token, i = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    gate_ptr += token * gate_stride
    gate = (tl.load(gate_ptr) if ONE_GATE else tl.load(gate_ptr + i, i < SIZE)).to(tl.float32)
    x = tl.load(x_ptr + token * x_stride + i, i < SIZE).to(tl.float32)
    if KIND != "identity":
        gate = (gate if KIND == "silu" else 1.0) / (1 + tl.exp(-gate))
    x *= gate
    if other_ptr is not None:
        x += tl.load(other_ptr + token * other_stride + i, i < SIZE).to(tl.float32)
    tl.store(out_ptr + token * SIZE + i, x, i < SIZE)


@triton.jit
def _scale_residual(
    residual_ptr: tl.tensor, x_ptr: tl.tensor, scale_ptr: tl.tensor, x_stride: int,
    SIZE: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    pdl_trigger_and_wait()
    token, i = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    place = residual_ptr + token * SIZE + i
    x = tl.load(x_ptr + token * x_stride + i, i < SIZE).to(tl.float32)
    tl.store(place, (x + tl.load(place, i < SIZE)) * tl.load(scale_ptr), i < SIZE)


@triton.jit
def _soft_cap(
    logits_ptr: tl.tensor, cap: float, row_stride: int, SIZE: tl.constexpr, TILE: tl.constexpr
) -> None:
    i = tl.program_id(1) * TILE + tl.arange(0, TILE)
    place = logits_ptr + tl.program_id(0).to(tl.int64) * row_stride + i
    x = tl.load(place, i < SIZE)
    tl.store(place, cap * (2 / (1 + tl.exp(x * (-2 / cap))) - 1), i < SIZE)
