"""Rotary embedding of queries and keys, fused with the write to the KV cache."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from minivllm.kernels.triton.fp8 import as_stored, encode
from minivllm.kernels.triton.op import op, power_of_2


@op("out", "cache")
def triton_rotate_and_cache(
    out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cos_sin: Tensor,
    cache: Tensor,
    positions: Tensor,
    slot_mapping: Tensor,
) -> None:
    tokens, heads, head_dim = q.shape
    _, _, block_size, kv_heads, _ = cache.shape
    group, width = heads // kv_heads, power_of_2(head_dim)
    cache, fp8 = as_stored(cache)
    _rotate_and_cache[tokens, kv_heads](
        out, q, k, v, cos_sin, cache, positions, slot_mapping,
        *q.stride()[:2], *k.stride()[:2], *v.stride()[:2], cache.stride(0),
        kv_heads, group, power_of_2(group), head_dim, width, cos_sin.shape[1], block_size, fp8,
        num_warps=min(max(power_of_2(group) * width // 512, 1), 16),
    )  # fmt: skip


@triton.jit(do_not_specialize=["positions_ptr", "slot_mapping_ptr"])
def _rotate_and_cache(
    out_ptr: tl.tensor,
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    cos_sin_ptr: tl.tensor,
    cache_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    slot_mapping_ptr: tl.tensor,
    q_token_stride: tl.tensor,
    q_head_stride: tl.tensor,
    k_token_stride: tl.tensor,
    k_head_stride: tl.tensor,
    v_token_stride: tl.tensor,
    v_head_stride: tl.tensor,
    BLOCK_STRIDE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    ROTARY_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    FP8: tl.constexpr,
) -> None:
    """A program takes one KV head of one token, and the query heads that share it."""
    token, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    row, d = tl.arange(0, ROWS)[:, None], tl.arange(0, WIDTH)[None, :]
    slot = tl.load(slot_mapping_ptr + token).to(tl.int64)
    position = tl.load(positions_ptr + token).to(tl.int64)

    HALF: tl.constexpr = ROTARY_DIM // 2
    angle = cos_sin_ptr + position * ROTARY_DIM + d % HALF
    cos = tl.load(angle, d < ROTARY_DIM, 1.0)
    sin = tl.load(angle + HALF, d < ROTARY_DIM, 0.0) * tl.where(d < HALF, -1.0, 1.0)
    partner = (d + HALF) % ROTARY_DIM

    head = kv_head * GROUP + row
    live = (row < GROUP) & (d < HEAD_DIM)
    cached = (slot >= 0) & (d < HEAD_DIM)
    q = _rotated(q_ptr + token * q_token_stride + head * q_head_stride, d, partner, cos, sin, live)
    k_ptr += token * k_token_stride + kv_head * k_head_stride
    k = _rotated(k_ptr, d, partner, cos, sin, cached)
    v = tl.load(v_ptr + token * v_token_stride + kv_head * v_head_stride + d, cached, 0.0)

    tl.store(out_ptr + (token * KV_HEADS * GROUP + head) * HEAD_DIM + d, q, live)
    cache_ptr += slot // BLOCK_SIZE * BLOCK_STRIDE
    cache_ptr += (slot % BLOCK_SIZE * KV_HEADS + kv_head) * HEAD_DIM
    tl.store(cache_ptr + d, encode(k, FP8), cached)
    tl.store(cache_ptr + BLOCK_SIZE * KV_HEADS * HEAD_DIM + d, encode(v, FP8), cached)


@triton.jit
def _rotated(
    ptr: tl.tensor,
    d: tl.tensor,
    partner: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    live: tl.tensor,
) -> tl.tensor:
    x, other = tl.load(ptr + d, live, 0.0), tl.load(ptr + partner, live, 0.0)
    return (x.to(tl.float32) * cos + other.to(tl.float32) * sin).to(x.dtype)
