"""Hyper-connections: kernels over a token's several residual streams."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from minivllm.kernels.triton.op import cdiv, op, power_of_2
from minivllm.kernels.triton.pdl import pdl_trigger_and_wait, use_pdl

_TILE = 1024  # elements per program: one 16-byte load for each thread


@op("streams")
def triton_add_to_streams(
    streams: Tensor, x: Tensor, gates: Tensor | None, count: int, starts: bool
) -> None:
    tokens, _, size = x.shape
    _add_to_streams[tokens, count, cdiv(size, _TILE)](
        streams, x, gates, x.stride(0), x.stride(1) if x.shape[1] > 1 else 0,
        0 if gates is None else gates.stride(0), count, size, _TILE, starts,
        enable_fp_fusion=False, launch_pdl=use_pdl(x),
    )  # fmt: skip


@op("out")
def triton_mix_streams(out: Tensor, x: Tensor, gates: Tensor) -> None:
    """x and gates are contiguous."""
    tokens, count, size = x.shape
    _mix_streams[tokens, cdiv(size, _TILE)](
        out, x, gates, count, size, _TILE, enable_fp_fusion=False, launch_pdl=use_pdl(x)
    )


@op("out")
def triton_gate_by_match(out: Tensor, value: Tensor, q: Tensor, k: Tensor) -> None:
    """q and k are contiguous."""
    tokens, count, size = q.shape
    _gate_by_match[tokens, count](
        out, value, q, k, value.stride(0), count, size, power_of_2(size), size**-0.5,
        num_warps=8, enable_fp_fusion=False, launch_pdl=use_pdl(q),
    )  # fmt: skip


@triton.jit
def _add_to_streams(
    streams_ptr: tl.tensor, x_ptr: tl.tensor, gates_ptr: tl.tensor, token_stride: int,
    stream_stride: int, gate_stride: int, COUNT: tl.constexpr, SIZE: tl.constexpr,
    TILE: tl.constexpr, STARTS: tl.constexpr,
) -> None:  # fmt: skip
    pdl_trigger_and_wait()
    token, stream = tl.program_id(0).to(tl.int64), tl.program_id(1)
    i = tl.program_id(2) * TILE + tl.arange(0, TILE)
    x = tl.load(x_ptr + token * token_stride + stream * stream_stride + i, i < SIZE).to(tl.float32)
    if gates_ptr is not None:
        gate = tl.load(gates_ptr + token * gate_stride + stream).to(tl.float32)
        x *= 2 / (1 + tl.exp(-gate / COUNT))
    place = streams_ptr + (token * COUNT + stream) * SIZE + i
    if not STARTS:
        x += tl.load(place, i < SIZE)
    tl.store(place, x, i < SIZE)


@triton.jit
def _mix_streams(
    out_ptr: tl.tensor, x_ptr: tl.tensor, gates_ptr: tl.tensor, COUNT: tl.constexpr,
    SIZE: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    pdl_trigger_and_wait()
    token, i = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    total = tl.zeros((TILE,), tl.float32)
    for stream in tl.static_range(COUNT):
        place = (token * COUNT + stream) * SIZE + i
        gate = tl.load(gates_ptr + place, i < SIZE).to(tl.float32)
        total += tl.load(x_ptr + place, i < SIZE).to(tl.float32) / (1 + tl.exp(-gate))
    tl.store(out_ptr + token * SIZE + i, total / COUNT, i < SIZE)


@triton.jit
def _gate_by_match(
    out_ptr: tl.tensor, value_ptr: tl.tensor, q_ptr: tl.tensor, k_ptr: tl.tensor, value_stride: int,
    COUNT: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr, SCALE: tl.constexpr,
) -> None:  # fmt: skip
    pdl_trigger_and_wait()
    token, i = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    place = (token * COUNT + tl.program_id(1)) * SIZE + i
    q = tl.load(q_ptr + place, i < SIZE, 0.0).to(tl.float32)
    score = tl.sum(q * tl.load(k_ptr + place, i < SIZE, 0.0).to(tl.float32)) * SCALE
    sign = (score > 0).to(tl.float32) - (score < 0).to(tl.float32)
    root = sign * tl.sqrt(tl.maximum(tl.abs(score), 1e-6))
    value = tl.load(value_ptr + token * value_stride + i, i < SIZE).to(tl.float32)
    tl.store(out_ptr + place, value / (1 + tl.exp(-root)), i < SIZE)
