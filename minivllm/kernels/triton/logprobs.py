"""Logprobs, ranks and the top-k tokens, in one pass over the logits and without copying them."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from minivllm.kernels.triton.op import op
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

MAX_SELECTED = 128  # top tokens are selected one at a time; for more than 128, a sort is faster


@op("ids", "logprobs", "ranks")
def triton_logprobs(
    ids: Tensor, logprobs: Tensor, ranks: Tensor, logits: Tensor, token_ids: Tensor
) -> None:
    """ids and logprobs are [R, 1 + k], as Kernels.logprobs returns them."""
    (rows, width), chunks = ids.shape, Chunks.of(logits.shape[1])
    grid = rows, chunks.number
    best, sums = logits.new_empty(grid, dtype=torch.int64), logits.new_empty(grid)
    likelier, log_sums = logits.new_empty(grid, dtype=torch.int32), logits.new_empty(rows, 1)
    common = (logits, logits.stride(0), token_ids, best, sums, likelier, *chunks)
    selected = width - 1 if width - 1 <= MAX_SELECTED else 0
    _summarise_chunks[grid](*common, **LAUNCH)
    _logprobs[(rows,)](*common, ids, logprobs, ranks, log_sums, width, selected, **LAUNCH)
    if selected < width - 1:
        values, order = logits.sort(dim=-1, descending=True, stable=True)
        ids[:, 1:] = order[:, : width - 1]
        logprobs[:, 1:] = values[:, : width - 1] - values[:, :1] - log_sums


@triton.jit(do_not_specialize=["token_ids_ptr"])
def _summarise_chunks(
    logits_ptr: tl.tensor, stride: int, token_ids_ptr: tl.tensor,
    best_ptr: tl.tensor, sums_ptr: tl.tensor, likelier_ptr: tl.tensor,
    VOCAB: tl.constexpr, CHUNK: tl.constexpr, CHUNKS: tl.constexpr, SPAN: tl.constexpr,
) -> None:  # fmt: skip
    row, chunk = tl.program_id(0), tl.program_id(1)
    logits, ids = load_chunk(logits_ptr, row, stride, chunk, VOCAB, CHUNK)
    given = tl.load(logits_ptr + row.to(tl.int64) * stride + tl.load(token_ids_ptr + row))
    best = tl.max(entries_of(logits, ids))
    weights = tl.where(logits == float("-inf"), 0.0, tl.exp(logits - score_of(best)))
    tl.store(best_ptr + row * CHUNKS + chunk, best)
    tl.store(sums_ptr + row * CHUNKS + chunk, tl.sum(weights))
    tl.store(likelier_ptr + row * CHUNKS + chunk, tl.sum((logits > given).to(tl.int32)))


@triton.jit(do_not_specialize=["token_ids_ptr", "width", "selected"])
def _logprobs(
    logits_ptr: tl.tensor, stride: int, token_ids_ptr: tl.tensor,
    best_ptr: tl.tensor, sums_ptr: tl.tensor, likelier_ptr: tl.tensor,
    VOCAB: tl.constexpr, CHUNK: tl.constexpr, CHUNKS: tl.constexpr, SPAN: tl.constexpr,
    ids_ptr: tl.tensor, logprobs_ptr: tl.tensor, ranks_ptr: tl.tensor, log_sums_ptr: tl.tensor,
    width: int, selected: int,
) -> None:  # fmt: skip
    row, chunk = tl.program_id(0), tl.arange(0, SPAN)
    ids_ptr += row.to(tl.int64) * width
    logprobs_ptr += row.to(tl.int64) * width
    best = load_entries(best_ptr, row, CHUNKS, SPAN)
    top = score_of(tl.max(best))
    sums = tl.load(sums_ptr + row * CHUNKS + chunk, chunk < CHUNKS, 0.0)
    log_sum = tl.log(tl.sum(tl.where(chunk < CHUNKS, sums * tl.exp(score_of(best) - top), 0.0)))
    likelier = tl.load(likelier_ptr + row * CHUNKS + chunk, chunk < CHUNKS, 0)
    token_id = tl.load(token_ids_ptr + row)
    given = tl.load(logits_ptr + row.to(tl.int64) * stride + token_id)
    tl.store(log_sums_ptr + row, log_sum)
    tl.store(ranks_ptr + row, tl.sum(likelier) + 1)
    tl.store(ids_ptr, token_id)
    tl.store(logprobs_ptr, given - top - log_sum)

    # Select the top tokens: take the best chunk maximum, then replace it by that chunk's next best.
    for place in range(1, selected + 1):
        entry = tl.max(best)
        tl.store(ids_ptr + place, id_of(entry))
        tl.store(logprobs_ptr + place, score_of(entry) - top - log_sum)
        logits, ids = load_chunk(logits_ptr, row, stride, id_of(entry) // CHUNK, VOCAB, CHUNK)
        entries = entries_of(logits, ids)
        best = tl.where(best == entry, tl.max(tl.where(entries < entry, entries, NO_ENTRY)), best)
