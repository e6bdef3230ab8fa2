"""Latent attention's rotary embedding, fused with the write of its compressed KV cache."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from minivllm.kernels.triton.fp8 import as_stored, encode
from minivllm.kernels.triton.op import op, power_of_2
from minivllm.kernels.triton.pdl import pdl_trigger_and_wait, use_pdl


@op("out", "cache")
def triton_rotate_and_cache_latent(
    out: Tensor,
    q: Tensor,
    q_rope: Tensor,
    k: Tensor,
    k_rope: Tensor,
    cos_sin: Tensor,
    is_interleaved: bool,
    query_scales: Tensor | None,
    cache: Tensor,
    positions: Tensor,
    slot_mapping: Tensor,
) -> None:
    (tokens, heads, latent_dim), rotary_dim = q.shape, cos_sin.shape[1]
    cache, fp8 = as_stored(cache)
    _rotate_and_cache_latent[tokens, heads + 1](
        out, q, q_rope, k, k_rope, cos_sin, query_scales, cache, positions, slot_mapping,
        *q.stride()[:2], *q_rope.stride()[:2], k.stride(0), k_rope.stride(0),
        cache.stride(0), cache.shape[2], heads, latent_dim, rotary_dim,
        power_of_2(latent_dim), power_of_2(rotary_dim), is_interleaved, fp8,
        enable_fp_fusion=False, launch_pdl=use_pdl(q),
    )  # fmt: skip


@triton.jit(do_not_specialize=["positions_ptr", "slot_mapping_ptr"])
def _rotate_and_cache_latent(
    out_ptr: tl.tensor, q_ptr: tl.tensor, q_rope_ptr: tl.tensor, k_ptr: tl.tensor,
    k_rope_ptr: tl.tensor, cos_sin_ptr: tl.tensor, scales_ptr: tl.tensor, cache_ptr: tl.tensor,
    positions_ptr: tl.tensor, slot_mapping_ptr: tl.tensor,
    q_token_stride: int, q_head_stride: int, q_rope_token_stride: int, q_rope_head_stride: int,
    k_stride: int, k_rope_stride: int, BLOCK_STRIDE: tl.constexpr, BLOCK_SIZE: tl.constexpr,
    HEADS: tl.constexpr, LATENT_DIM: tl.constexpr, ROTARY_DIM: tl.constexpr,
    LATENT_WIDTH: tl.constexpr, ROTARY_WIDTH: tl.constexpr, INTERLEAVED: tl.constexpr,
    FP8: tl.constexpr,
) -> None:  # fmt: skip
    """A program handles one query head of one token. A token's last program handles its key."""
    pdl_trigger_and_wait()
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    d, r = tl.arange(0, LATENT_WIDTH), tl.arange(0, ROTARY_WIDTH)
    position = tl.load(positions_ptr + token).to(tl.int64)
    cos_sin_ptr += position * ROTARY_DIM
    if head < HEADS:
        q = tl.load(q_ptr + token * q_token_stride + head * q_head_stride + d, d < LATENT_DIM, 0.0)
        q_rope_ptr += token * q_rope_token_stride + head * q_rope_head_stride
        q_rope = _rotated(q_rope_ptr, r, cos_sin_ptr, ROTARY_DIM, INTERLEAVED)
        scale = 1.0 if scales_ptr is None else tl.load(scales_ptr + position)
        out_ptr += (token * HEADS + head) * (LATENT_DIM + ROTARY_DIM)
        tl.store(out_ptr + d, q.to(tl.float32) * scale, d < LATENT_DIM)
        tl.store(out_ptr + LATENT_DIM + r, q_rope * scale, r < ROTARY_DIM)
    else:
        slot = tl.load(slot_mapping_ptr + token)
        if slot >= 0:
            k = tl.load(k_ptr + token * k_stride + d, d < LATENT_DIM, 0.0)
            k_rope_ptr += token * k_rope_stride
            k_rope = _rotated(k_rope_ptr, r, cos_sin_ptr, ROTARY_DIM, INTERLEAVED).to(k.dtype)
            place = cache_ptr + (slot // BLOCK_SIZE).to(tl.int64) * BLOCK_STRIDE
            place += slot % BLOCK_SIZE * (LATENT_DIM + ROTARY_DIM)
            tl.store(place + d, encode(k, FP8), d < LATENT_DIM)
            tl.store(place + LATENT_DIM + r, encode(k_rope, FP8), r < ROTARY_DIM)


@triton.jit
def _rotated(
    x_ptr: tl.tensor, r: tl.tensor, cos_ptr: tl.tensor, ROTARY_DIM: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """In float32: the first dimension of every pair, and then the second ones."""
    HALF: tl.constexpr = ROTARY_DIM // 2
    pair, live = r % HALF, r < ROTARY_DIM
    first_ptr = x_ptr + pair * (2 if INTERLEAVED else 1)
    a = tl.load(first_ptr, live, 0.0).to(tl.float32)
    b = tl.load(first_ptr + (1 if INTERLEAVED else HALF), live, 0.0).to(tl.float32)
    cos, sin = tl.load(cos_ptr + pair, live, 1.0), tl.load(cos_ptr + HALF + pair, live, 0.0)
    return tl.where(r < HALF, a * cos - b * sin, b * cos + a * sin)
