"""Packs an adapter's matrices into the bytes of a slot, as protocol/lora.py describes them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from minivllm.protocol.errors import RequestError
from minivllm.protocol.lora import ENTRY_WORDS, PANEL, RANK_STEP, padded, table_bytes


class LoRAWeights(NamedTuple):
    """One layer's LoRA matrices. For an embedding, the input is the token's one-hot row."""

    module: str
    a: np.ndarray  # [rank, K]
    b: np.ndarray  # [N, rank]
    scale: float


def pack(updates: Sequence[LoRAWeights | None], dtype: str) -> np.ndarray:
    """`updates` has one item per LoRA target of the model: None if the adapter skips it."""
    table = np.zeros(table_bytes(len(updates)) // 4, np.int32)
    chunks: list[np.ndarray] = [table]
    start = table.nbytes // (4 if dtype == "float32" else 2)
    for entry, update in zip(table.reshape(-1, ENTRY_WORDS), updates, strict=False):
        if update is not None:
            a, b = (_padded(_converted(x, dtype, update.module)) for x in (update.a, update.b.T))
            entry[:3] = len(a), start // PANEL, np.float32(update.scale).view(np.int32)
            chunks += a, b.reshape(len(b), -1, PANEL).swapaxes(0, 1)
            start += a.size + b.size
    return np.concatenate([chunk.ravel().view(np.uint8) for chunk in chunks])


def _converted(stored: np.ndarray, dtype: str, module: str) -> np.ndarray:
    """Cast to the model's dtype. NumPy has no bfloat16, so those bits are held in uint16."""
    with np.errstate(over="ignore"):
        values = stored.astype(np.float16 if dtype == "float16" else np.float32, order="C")
    if not np.isfinite(values).all():
        raise RequestError(
            f"has values in {module} that are not finite in {dtype}. Take an earlier checkpoint."
        )
    if dtype != "bfloat16":
        return values
    bits = values.view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)  # round to nearest even


def _padded(matrix: np.ndarray) -> np.ndarray:
    rank, width = matrix.shape
    return np.pad(matrix, [(0, padded(rank, RANK_STEP) - rank), (0, padded(width) - width)])
