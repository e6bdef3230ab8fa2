"""Repetition, frequency and presence penalties, applied only to tokens in a request's history."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from minivllm.kernels.triton.op import op

MAX_PROGRAMS = 64  # the cap bounds scratch memory: a program needs a counter per vocabulary token
_BLOCK = 1024


@op("logits")
def triton_apply_penalties(
    logits: Tensor,
    rows: Tensor,
    history: Tensor,
    slots: Tensor,
    prompt_lens: Tensor,
    seq_lens: Tensor,
    repetition: Tensor,
    frequency: Tensor,
    presence: Tensor,
) -> None:
    programs = min(len(rows), MAX_PROGRAMS)
    counters = logits.new_empty(programs, logits.shape[1], dtype=torch.int32)
    _penalise[(programs,)](
        logits, logits.stride(0), counters, logits.shape[1], _BLOCK, len(rows), rows,
        history, history.stride(0), slots, prompt_lens, seq_lens, repetition, frequency, presence,
        num_warps=8, enable_fp_fusion=False,
    )  # fmt: skip


@triton.jit(do_not_specialize=range(5, 15))  # arguments from num_rows on are not specialized
def _penalise(
    logits_ptr: tl.tensor, stride: int, counters_ptr: tl.tensor, VOCAB: tl.constexpr,
    BLOCK: tl.constexpr, num_rows: int, rows_ptr: tl.tensor, history_ptr: tl.tensor,
    history_stride: int, slots_ptr: tl.tensor, prompt_lens_ptr: tl.tensor, seq_lens_ptr: tl.tensor,
    repetition_ptr: tl.tensor, frequency_ptr: tl.tensor, presence_ptr: tl.tensor,
) -> None:  # fmt: skip
    """A token's counter is twice its count in the output, plus 1 once its logit is penalized."""
    counters_ptr += tl.program_id(0) * VOCAB
    for p in range(tl.program_id(0), num_rows, tl.num_programs(0)):
        row_ptr = logits_ptr + tl.load(rows_ptr + p).to(tl.int64) * stride
        tokens_ptr = history_ptr + tl.load(slots_ptr + p).to(tl.int64) * history_stride
        prompt_len, seq_len = tl.load(prompt_lens_ptr + p), tl.load(seq_lens_ptr + p)
        repetition = tl.load(repetition_ptr + p)
        frequency, presence = tl.load(frequency_ptr + p), tl.load(presence_ptr + p)
        first = tl.where(repetition == 1, prompt_len, 0)  # only repetition counts prompt tokens

        for start in range(first, seq_len, BLOCK):
            i = start + tl.arange(0, BLOCK)
            tl.store(counters_ptr + tl.load(tokens_ptr + i, i < seq_len, 0), 0, i < seq_len)
        tl.debug_barrier()
        for start in range(prompt_len, seq_len, BLOCK):
            i = start + tl.arange(0, BLOCK)
            ids = tl.load(tokens_ptr + i, i < seq_len, 0)
            tl.atomic_add(counters_ptr + ids, 2, i < seq_len, sem="relaxed")
        tl.debug_barrier()
        for start in range(first, seq_len, BLOCK):
            i = start + tl.arange(0, BLOCK)
            ids = tl.load(tokens_ptr + i, i < seq_len, 0)
            counter = tl.atomic_or(counters_ptr + ids, 1, i < seq_len, sem="relaxed")
            mine = (i < seq_len) & (counter % 2 == 0)  # one lane wins each distinct token id
            x = tl.load(row_ptr + ids, mine, 0.0)
            x = tl.where(x > 0, x / repetition, x * repetition)
            x -= tl.where(counter > 0, (counter // 2) * frequency + presence, 0.0)
            tl.store(row_ptr + ids, x, mine)
        tl.debug_barrier()
