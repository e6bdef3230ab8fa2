"""Applies token bitmasks: sets a logit to -inf if its bit is 0, without reading the logits."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from minivllm.kernels.triton.op import cdiv, op

_BLOCK = 4096


@op("logits")
def triton_apply_masks(logits: Tensor, rows: Tensor, masks: Tensor) -> None:
    vocab_size = logits.shape[1]
    _apply_masks[(len(rows), cdiv(vocab_size, _BLOCK))](
        logits, logits.stride(0), vocab_size, _BLOCK, rows, masks, masks.shape[1], num_warps=8
    )


@triton.jit(do_not_specialize=["rows_ptr", "masks_ptr", "num_words"])
def _apply_masks(
    logits_ptr: tl.tensor, stride: int, VOCAB: tl.constexpr, BLOCK: tl.constexpr,
    rows_ptr: tl.tensor, masks_ptr: tl.tensor, num_words: int,
) -> None:  # fmt: skip
    index, ids = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    words = tl.load(masks_ptr + index * num_words + ids // 32, ids // 32 < num_words, 0)
    is_banned = (((words >> (ids % 32)) & 1) == 0) & (ids < VOCAB)
    row_ptr = logits_ptr + tl.load(rows_ptr + index).to(tl.int64) * stride
    tl.store(row_ptr + ids, float("-inf"), is_banned)
