"""Gumbel-max sampling: argmax of logit / temperature + Gumbel noise, after top-k, top-p, min-p."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from minivllm.kernels.reference import NO_TOKEN
from minivllm.kernels.triton.op import op
from minivllm.kernels.triton.truncation import find_limits, scaled
from minivllm.kernels.triton.vocabulary import (
    LAUNCH,
    NO_ENTRY,
    Chunks,
    entries_of,
    id_of,
    load_chunk,
    load_entries,
    score_of,
)

_NO_TOKEN = tl.constexpr(NO_TOKEN)


@op("out")
def triton_sample(
    out: Tensor,
    logits: Tensor,
    temperature: Tensor,
    top_k: Tensor,
    top_p: Tensor,
    min_p: Tensor,
    keys: Tensor,
    all_greedy: bool,
) -> None:
    chunks = Chunks.of(logits.shape[1])
    grid = len(logits), chunks.number
    best = sampled = logits.new_empty(grid, dtype=torch.int64)  # each chunk's best (score, id)
    _best_of_chunks[grid](best, logits, logits.stride(0), *chunks[:3], **LAUNCH)
    if not all_greedy:
        limits = find_limits(logits, best, temperature, top_k, top_p, min_p)
        sampled = torch.empty_like(best)
        _sample_in_chunks[grid](
            sampled, best, limits, logits, logits.stride(0), temperature, keys, *chunks, **LAUNCH
        )
    _pick[(len(logits),)](out, sampled, best, *chunks[2:], num_warps=1, enable_fp_fusion=False)


@triton.jit
def _best_of_chunks(
    best_ptr: tl.tensor, logits_ptr: tl.tensor, stride: int,
    VOCAB: tl.constexpr, CHUNK: tl.constexpr, CHUNKS: tl.constexpr,
) -> None:  # fmt: skip
    row, chunk = tl.program_id(0), tl.program_id(1)
    logits, ids = load_chunk(logits_ptr, row, stride, chunk, VOCAB, CHUNK)
    tl.store(best_ptr + row * CHUNKS + chunk, tl.max(entries_of(logits, ids)))


@triton.jit(do_not_specialize=["temperature_ptr", "keys_ptr"])
def _sample_in_chunks(
    sampled_ptr: tl.tensor, best_ptr: tl.tensor, limits_ptr: tl.tensor, logits_ptr: tl.tensor,
    stride: int, temperature_ptr: tl.tensor, keys_ptr: tl.tensor,
    VOCAB: tl.constexpr, CHUNK: tl.constexpr, CHUNKS: tl.constexpr, SPAN: tl.constexpr,
) -> None:  # fmt: skip
    row, chunk = tl.program_id(0), tl.program_id(1)
    top = score_of(tl.max(load_entries(best_ptr, row, CHUNKS, SPAN)))
    temperature, limit = tl.load(temperature_ptr + row), tl.load(limits_ptr + row)
    entry = tl.load(best_ptr + row * CHUNKS + chunk)
    if temperature > 0:
        if top - score_of(entry) <= limit:  # after top-k or top-p, most chunks have no token left
            logits, ids = load_chunk(logits_ptr, row, stride, chunk, VOCAB, CHUNK)
            scores = scaled(top - logits, temperature) + gumbel(tl.load(keys_ptr + row), ids)
            entry = tl.max(tl.where(top - logits <= limit, entries_of(scores, ids), NO_ENTRY))
        else:
            entry = tl.full((), NO_ENTRY, tl.int64)
    tl.store(sampled_ptr + row * CHUNKS + chunk, entry)


@triton.jit(do_not_specialize=["out_ptr"])
def _pick(
    out_ptr: tl.tensor, sampled_ptr: tl.tensor, best_ptr: tl.tensor,
    CHUNKS: tl.constexpr, SPAN: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0)
    top = score_of(tl.max(load_entries(best_ptr, row, CHUNKS, SPAN)))
    token_id = id_of(tl.max(load_entries(sampled_ptr, row, CHUNKS, SPAN)))
    tl.store(out_ptr + row, tl.where(tl.abs(top) < float("inf"), token_id, _NO_TOKEN))


@triton.jit
def gumbel(key: tl.tensor, ids: tl.tensor) -> tl.tensor:
    """Gumbel noise for one row; mirrors `gumbel` in kernels/gumbel.py."""
    bits = _mix32(ids.to(tl.uint32) ^ key.to(tl.uint32))
    bits = _mix32(tl.add(bits, (key >> 32).to(tl.uint32), sanitize_overflow=False))
    uniform = tl.minimum(((bits >> 1).to(tl.float32) + 0.5) * 2.0**-31, 1 - 2.0**-24)
    # Triton lacks log1p(-uniform). The ratio below cancels the rounding error of 1 - uniform.
    rest = 1 - uniform
    return -tl.log(uniform * tl.where(rest == 1, 1.0, tl.log(rest) / (rest - 1)))


@triton.jit
def _mix32(x: tl.tensor) -> tl.tensor:
    x = tl.mul(x ^ x >> 16, 0x21F0AAAD, sanitize_overflow=False)
    x = tl.mul(x ^ x >> 15, 0x735A2D97, sanitize_overflow=False)
    return x ^ x >> 15
