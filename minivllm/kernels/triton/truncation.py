"""min-p, top-k and top-p, without sorting the vocabulary.

A token's gap is the row's max logit minus its own. Each option keeps the tokens up to some gap, so
all three reduce to one limit per row. For top-k and top-p the limit is found in three steps, of
which only the last is serial, and it usually reads only a few hundred tokens:

1. Build a histogram of gaps for each chunk of the vocabulary. Its bins are called levels.
2. From the counts, find a level that bounds all kept tokens, and copy the tokens up to it.
3. Bisect over those candidates, or over the whole row if there are too many to copy.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from minivllm.kernels.triton.vocabulary import LAUNCH, Chunks, load_chunk, load_entries, score_of

MAX_CANDIDATES = 16384
_LEVELS = tl.constexpr(64)  # the number of histogram bins; the last bin takes all larger logit gaps
_LEVEL_GAP = tl.constexpr(0.5)
_INFINITY_BITS = tl.constexpr(0x7F800000)
_OPTIONS = ["temperature_ptr", "top_k_ptr", "top_p_ptr", "min_p_ptr"]


def find_limits(
    logits: Tensor, best: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor
) -> Tensor:
    """Return the largest gap that each row keeps. `best` holds each chunk's max entry."""
    chunks = Chunks.of(logits.shape[1])
    rows, room = len(logits), min(MAX_CANDIDATES, chunks.number * chunks.size)
    grid = rows, chunks.number
    counts = logits.new_empty((*grid, _LEVELS.value), dtype=torch.int32)
    masses, limits = logits.new_empty(grid), logits.new_empty(rows)
    candidates, plans = logits.new_empty(rows, room), logits.new_empty(rows, 2, dtype=torch.int32)
    common = (logits, logits.stride(0), best, temperature, top_k, top_p, min_p, masses, *chunks)
    _count_levels[grid](*common, counts, **LAUNCH)
    _copy_candidates[grid](*common, counts, candidates, plans, room, **LAUNCH)
    _find_limits[(rows,)](*common, candidates, plans, room, limits, **LAUNCH)
    return limits


@triton.jit(do_not_specialize=_OPTIONS)
def _count_levels(
    logits_ptr: tl.tensor, stride: int, best_ptr: tl.tensor, temperature_ptr: tl.tensor,
    top_k_ptr: tl.tensor, top_p_ptr: tl.tensor, min_p_ptr: tl.tensor, masses_ptr: tl.tensor,
    VOCAB: tl.constexpr, CHUNK: tl.constexpr, CHUNKS: tl.constexpr, SPAN: tl.constexpr,
    counts_ptr: tl.tensor,
) -> None:  # fmt: skip
    row, chunk = tl.program_id(0), tl.program_id(1)
    truncates, top, temperature, _, _, limit = _row_options(
        best_ptr, temperature_ptr, top_k_ptr, top_p_ptr, min_p_ptr, VOCAB, CHUNKS, SPAN
    )
    if truncates:
        gaps = top - load_chunk(logits_ptr, row, stride, chunk, VOCAB, CHUNK)[0]
        counts = tl.histogram(_level(gaps, limit), _LEVELS)
        tl.store(counts_ptr + (row * CHUNKS + chunk) * _LEVELS + tl.arange(0, _LEVELS), counts)
        mass = tl.sum(tl.where(gaps <= limit, tl.exp(scaled(gaps, temperature)), 0.0))
        tl.store(masses_ptr + row * CHUNKS + chunk, mass)


@triton.jit(do_not_specialize=_OPTIONS)
def _copy_candidates(
    logits_ptr: tl.tensor, stride: int, best_ptr: tl.tensor, temperature_ptr: tl.tensor,
    top_k_ptr: tl.tensor, top_p_ptr: tl.tensor, min_p_ptr: tl.tensor, masses_ptr: tl.tensor,
    VOCAB: tl.constexpr, CHUNK: tl.constexpr, CHUNKS: tl.constexpr, SPAN: tl.constexpr,
    counts_ptr: tl.tensor, candidates_ptr: tl.tensor, plans_ptr: tl.tensor, ROOM: tl.constexpr,
) -> None:  # fmt: skip
    """Compact the candidate logits. A row's plan is (number of candidates, their last level)."""
    row, chunk = tl.program_id(0), tl.program_id(1)
    truncates, top, temperature, top_k, top_p, limit = _row_options(
        best_ptr, temperature_ptr, top_k_ptr, top_p_ptr, min_p_ptr, VOCAB, CHUNKS, SPAN
    )
    if not truncates:
        return
    other, level = tl.arange(0, SPAN)[:, None], tl.arange(0, _LEVELS)
    by_chunk = tl.load(counts_ptr + (row * CHUNKS + other) * _LEVELS + level, other < CHUNKS, 0)
    counts = tl.sum(by_chunk, 0)
    if top_k > 0:
        last = tl.sum((tl.cumsum(counts) < top_k).to(tl.int32))
    else:
        # A level's smallest gap bounds its tokens' probabilities, and so the mass of each tail.
        tails = tl.cumsum(counts * tl.exp(scaled(level * _LEVEL_GAP, temperature)), reverse=True)
        spare = (1 - top_p) * _total(masses_ptr, CHUNKS, SPAN)
        last = tl.sum(((tails > spare) & (level > 0)).to(tl.int32))
    if limit < (_LEVELS - 1) * _LEVEL_GAP:  # the last histogram bin holds only tokens min-p drops
        last = tl.minimum(last, _LEVELS - 2)

    by_chunk = tl.where(level <= last, by_chunk, 0)
    number = tl.sum(by_chunk)
    if chunk == 0:
        tl.store(plans_ptr + 2 * row, number)
        tl.store(plans_ptr + 2 * row + 1, last)
    if (number <= ROOM) & (tl.sum(tl.where(other == chunk, by_chunk, 0)) > 0):
        logits = load_chunk(logits_ptr, row, stride, chunk, VOCAB, CHUNK)[0]
        copied = _level(top - logits, limit) <= last
        before = tl.sum(tl.where(other < chunk, by_chunk, 0))
        place = row * ROOM + before + tl.cumsum(copied.to(tl.int32)) - 1
        tl.store(candidates_ptr + place, logits, copied)


@triton.jit(do_not_specialize=_OPTIONS)
def _find_limits(
    logits_ptr: tl.tensor, stride: int, best_ptr: tl.tensor, temperature_ptr: tl.tensor,
    top_k_ptr: tl.tensor, top_p_ptr: tl.tensor, min_p_ptr: tl.tensor, masses_ptr: tl.tensor,
    VOCAB: tl.constexpr, CHUNK: tl.constexpr, CHUNKS: tl.constexpr, SPAN: tl.constexpr,
    candidates_ptr: tl.tensor, plans_ptr: tl.tensor, ROOM: tl.constexpr, limits_ptr: tl.tensor,
) -> None:  # fmt: skip
    row = tl.program_id(0)
    truncates, top, temperature, top_k, top_p, limit = _row_options(
        best_ptr, temperature_ptr, top_k_ptr, top_p_ptr, min_p_ptr, VOCAB, CHUNKS, SPAN
    )
    if truncates:
        number, last = tl.load(plans_ptr + 2 * row), tl.load(plans_ptr + 2 * row + 1)
        source = candidates_ptr + row * ROOM
        if number > ROOM:
            source, number = logits_ptr + row.to(tl.int64) * stride, tl.full((), VOCAB, tl.int32)
        # Gaps are never negative, so their float bits compare as integers in the same order.
        high = limit.to(tl.int32, bitcast=True)
        if last < _LEVELS - 1:
            high = tl.minimum(high, ((last + 1) * _LEVEL_GAP).to(tl.int32, bitcast=True) - 1)
        mass = _total(masses_ptr, CHUNKS, SPAN)
        if top_k > 0:
            high = _bisect(source, number, top, None, high, top_k.to(tl.float32), CHUNK)
            mass = _weigh(source, number, top, temperature, high, CHUNK)[0]
        if top_p < 1:
            high = _bisect(source, number, top, temperature, high, top_p * mass, CHUNK)
        limit = high.to(tl.float32, bitcast=True)
    tl.store(limits_ptr + row, limit)


@triton.jit
def _bisect(
    source: tl.tensor, number: int, top: float, temperature: float | None, high: int,
    target: float, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The float bits of the smallest gap whose tokens reach mass `target`, or else `high`."""
    low = high * 0
    while low < high:
        # Both bisection bounds snap to logit gaps that occur, giving about log2(tokens) steps.
        middle = low + (high - low) // 2
        weight, below, above = _weigh(source, number, top, temperature, middle, BLOCK)
        low = tl.where(weight >= target, low, above)
        high = tl.where(weight >= target, below, high)
    return high


@triton.jit
def _weigh(
    source: tl.tensor, number: int, top: float, temperature: float | None, limit: int,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """The mass (count, if no temperature) up to gap `limit`, and the nearest gap on each side."""
    weight, below = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.int32)
    above = tl.full((BLOCK,), _INFINITY_BITS, tl.int32)
    for start in range(0, number, BLOCK):
        i = start + tl.arange(0, BLOCK)
        gaps = top - tl.load(source + i, i < number, float("-inf"))
        bits = gaps.to(tl.int32, bitcast=True)
        inside = bits <= limit
        weight += tl.where(
            inside, 1.0 if temperature is None else tl.exp(scaled(gaps, temperature)), 0.0
        )
        below = tl.maximum(below, tl.where(inside, bits, 0))
        above = tl.minimum(above, tl.where(inside, _INFINITY_BITS, bits))
    return tl.sum(weight), tl.max(below), tl.min(above)


@triton.jit
def _row_options(
    best_ptr: tl.tensor, temperature_ptr: tl.tensor, top_k_ptr: tl.tensor, top_p_ptr: tl.tensor,
    min_p_ptr: tl.tensor, VOCAB: tl.constexpr, CHUNKS: tl.constexpr, SPAN: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Return whether top-k or top-p applies, the max logit, the options, and min-p as a gap."""
    row = tl.program_id(0)
    top = score_of(tl.max(load_entries(best_ptr, row, CHUNKS, SPAN)))
    temperature, top_k = tl.load(temperature_ptr + row), tl.load(top_k_ptr + row)
    top_p, min_p = tl.load(top_p_ptr + row), tl.load(min_p_ptr + row)
    top_k = tl.where(top_k < VOCAB, top_k, 0)
    truncates = (temperature > 0) & ((top_k > 0) | (top_p < 1)) & (tl.abs(top) < float("inf"))
    return truncates, top, temperature, top_k, top_p, tl.abs(tl.log(min_p)) * temperature


@triton.jit
def scaled(gaps: tl.tensor, temperature: float) -> tl.tensor:
    """(logit - max logit) / temperature, from a token's gap."""
    return gaps * (-1 / tl.maximum(temperature, 1e-30))


@triton.jit
def _level(gaps: tl.tensor, limit: float) -> tl.tensor:
    level = tl.minimum(gaps * (1 / _LEVEL_GAP), _LEVELS - 1)
    return tl.where(gaps <= limit, level, _LEVELS - 1).to(tl.int32)


@triton.jit
def _total(masses_ptr: tl.tensor, CHUNKS: tl.constexpr, SPAN: tl.constexpr) -> tl.tensor:
    chunk = tl.arange(0, SPAN)
    return tl.sum(tl.load(masses_ptr + tl.program_id(0) * CHUNKS + chunk, chunk < CHUNKS, 0.0))
