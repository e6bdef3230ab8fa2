"""Helpers for the kernels that read logits: vocabulary chunks, and the argmax of each chunk.

A row of logits is cut into chunks, one per program, so that even one row keeps many SMs busy.
Chunks depend only on the vocabulary size, which makes every result batch-invariant.

A score and its token id are packed into one int64, called an entry. The largest entry has the
highest score and, among equal scores, the lowest id.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from minivllm.kernels.triton.op import cdiv, power_of_2

_CHUNK = 4096
# No fused multiply-add, so that every kernel rounds a token's score identically.
LAUNCH = {"num_warps": 8, "enable_fp_fusion": False}
NO_ENTRY = tl.constexpr(-(2**63) + 1)  # the sentinel is smaller than any packed (score, id) entry


class Chunks(NamedTuple):
    """How the vocabulary is chunked. Kernels take the fields as VOCAB, CHUNK, CHUNKS and SPAN."""

    vocab_size: int
    size: int
    number: int
    span: int  # the number of chunks, rounded up to a power of 2

    @classmethod
    def of(cls, vocab_size: int) -> Chunks:
        size = min(max(power_of_2(vocab_size), 256), _CHUNK)
        return cls(vocab_size, size, cdiv(vocab_size, size), power_of_2(cdiv(vocab_size, size)))


@triton.jit
def load_chunk(
    logits_ptr: tl.tensor, row: tl.tensor, stride: int, chunk: int,
    VOCAB: tl.constexpr, CHUNK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Load a chunk's logits (-inf past the end of the vocabulary) and their token ids."""
    ids = chunk * CHUNK + tl.arange(0, CHUNK)
    return tl.load(logits_ptr + row.to(tl.int64) * stride + ids, ids < VOCAB, float("-inf")), ids


@triton.jit
def load_entries(ptr: tl.tensor, row: int, CHUNKS: tl.constexpr, SPAN: tl.constexpr) -> tl.tensor:
    """Load one row of an array [R, chunks] of packed (score, id) entries."""
    chunk = tl.arange(0, SPAN)
    return tl.load(ptr + row * CHUNKS + chunk, chunk < CHUNKS, NO_ENTRY)


@triton.jit
def entries_of(scores: tl.tensor, ids: tl.tensor) -> tl.tensor:
    """Pack scores and ids into entries. NaN becomes +inf, so it wins the max and is detected."""
    bits = tl.where(scores == scores, scores, float("inf")).to(tl.int32, bitcast=True)
    ordered = tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)  # -0 and 0 compare equal
    return ordered.to(tl.int64) << 32 | (0x7FFFFFFF - ids).to(tl.int64)


@triton.jit
def score_of(entry: tl.tensor) -> tl.tensor:
    ordered = (entry >> 32).to(tl.int32)
    size = tl.abs(ordered).to(tl.float32, bitcast=True)
    return tl.where(ordered < 0, -size, size)


@triton.jit
def id_of(entry: tl.tensor) -> tl.tensor:
    return 0x7FFFFFFF - (entry & 0x7FFFFFFF).to(tl.int32)
