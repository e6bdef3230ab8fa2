"""BidirectionalImages: lets an image's tokens see each other in layers with a sliding window.

A token of such an image sees from the start of its own window to the end of the image. No kernel
has that mask, so the image's rows are computed again by calls that do have it. Which call a token
gets depends only on its position, so neither the batch nor a prefix cache hit changes a bit.

The scheduler never ends a chunk inside such an image, so all of its keys are in the cache.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from torch import Tensor

from minivllm.kernels.reference import Kernels
from minivllm.kernels.transfer import Transfer
from minivllm.kernels.types import AttentionSpec, ForwardBatch, KVCache


class BidirectionalImages:
    """The images of one step. `attend` is a ForwardBatch's attention_hook."""

    def __init__(self, kernels: Kernels, transfer: Transfer) -> None:
        self._kernels, self._transfer = kernels, transfer
        self._images: list[tuple[int, int, int, int]] = []
        self._calls: dict[int, list[tuple[slice, ForwardBatch, int | None]]] = {}  # by window

    def __len__(self) -> int:
        return len(self._images)

    def add(self, slot: int, row: int, start: int, end: int) -> None:
        """A request's positions `start` to `end` finish an image, from `row` of the step on."""
        self._images.append((slot, row, start, end))

    def attend(self, q: Tensor, cache: KVCache, batch: ForwardBatch, spec: AttentionSpec) -> Tensor:
        out = self._kernels.paged_attention(q, cache, batch, spec)
        if not spec.window:
            return out
        if spec.window not in self._calls:
            self._calls[spec.window] = self._plan(batch, spec.window)
        for rows, alone, window in self._calls[spec.window]:
            own = replace(spec, window=window, is_causal=window is not None)
            out[rows] = self._kernels.paged_attention(q[rows], cache, alone, own)
        return out

    def _plan(
        self, batch: ForwardBatch, window: int
    ) -> list[tuple[slice, ForwardBatch, int | None]]:
        """For each call: its rows, a batch of only those, and its window, or None for all keys."""
        calls: list[tuple[slice, ForwardBatch, int | None]] = []
        for slot, row, start, end in self._images:
            # The tokens whose window reaches back to position 0 all see the same keys.
            if count := max(0, min(end, window) - start):
                calls.append((slice(row, row + count), self._alone(batch, slot, count, end), None))
            # Each later one stands in for the image's last token, with a window that much longer.
            last = self._alone(batch, slot, 1, end)
            for i in range(count, end - start):
                calls.append((slice(row + i, row + i + 1), last, window + end - 1 - (start + i)))
        return calls

    def _alone(self, batch: ForwardBatch, slot: int, count: int, length: int) -> ForwardBatch:
        """A batch of one request with `length` keys, whose last `count` tokens are the queries."""
        query_start, seq_lens, slots = (
            self._transfer.upload(np.array(values, np.int32))
            for values in ([0, count], [length], [slot])
        )
        return replace(
            batch,
            query_start=query_start,
            seq_lens=seq_lens,
            slots=slots,
            max_query_len=count,
            prefixes=None,
        )
