"""RecurrentStates: each slot's state in the recurrent layers, and its copies to and from blocks."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from minivllm.kernels.reference import Kernels
from minivllm.kernels.step_layout import StepLayout
from minivllm.kernels.transfer import Transfer
from minivllm.kernels.types import StateCache
from minivllm.layers.cached import RecurrentLayer, TensorShape
from minivllm.protocol.core import EngineInfo
from minivllm.protocol.step import SchedulerOutput

_ALIGNMENT = 64  # bytes


class RecurrentStates:
    """A slot has one row of bytes: what a snapshot copies, and then the layers' draft logs."""

    def __init__(
        self,
        layers: Sequence[RecurrentLayer],
        kernels: Kernels,
        transfer: Transfer,
        block_bytes: int,
        max_drafts: int,
    ) -> None:
        self._kernels, self._transfer, self._block_bytes = kernels, transfer, block_bytes
        self._layers = [layer for layer in layers if layer.is_held]
        shapes = [layer.state_shapes(max_drafts) for layer in self._layers]
        self._saved = [shape for conv, state, _ in shapes for shape in (conv, state)]
        self._logs = [log for *_, log in shapes]
        self.snapshot_blocks = max(1, -(-sum(map(_size, self._saved)) // block_bytes))
        self._logs_start = _aligned(self.snapshot_blocks * block_bytes)
        self.slot_bytes = self._logs_start + sum(map(_size, self._logs))

    def allocate(self, info: EngineInfo, kv_cache: Tensor) -> None:
        # While a GPU's memory is profiled, no states are planned yet, and all slots share one row.
        slots, start = info.max_num_seqs, self._logs_start
        self.data = self._kernels.new_states(slots if info.state_bytes else 1, self.slot_bytes)
        rows = self.data.expand(slots, -1)
        saved, logs = _views(rows, 0, self._saved), _views(rows, start, self._logs)
        self._counts = self._transfer.zeros((2, slots))
        for layer, conv, state, log in zip(
            self._layers, saved[::2], saved[1::2], logs, strict=True
        ):
            layer.cache = StateCache(conv, state, log, *self._counts)
        self._blocks = kv_cache.flatten(2).view(torch.int32).transpose(0, 1)  # [blocks, layers, n]
        self._num_seen = np.zeros(slots, np.int32)  # the tokens that each slot's state has seen

    def prepare(self, step: SchedulerOutput, layout: StepLayout) -> None:
        """Tell the kernels which tokens are drafts, and how many of the last ones were accepted."""
        slots, starts = layout.slots, np.array(step.num_computed_tokens, np.int32)
        if step.admitted:
            is_new = np.isin(slots, [admitted.slot for admitted in step.admitted])
            self._num_seen[slots[is_new]] = starts[is_new]
        counts = np.zeros(self._counts.shape, np.int32)
        counts[0, : len(slots)] = starts - self._num_seen[slots]
        if layout.num_drafts is not None:
            counts[1, : len(slots)] = layout.num_drafts
        self._transfer.write(self._counts, counts)
        if layout.offsets is not None:
            self._counts[0, : len(slots)] += layout.offsets

    def advance(self, layout: StepLayout) -> None:
        """Called after the forward pass, with the true lengths. Drafts stay out of the states."""
        num_drafts = 0 if layout.num_drafts is None else layout.num_drafts
        self._num_seen[layout.slots] = layout.seq_lens - num_drafts

    def restore(self, snapshots: list[tuple[int, list[int]]]) -> None:
        for slot, blocks in snapshots:
            ids, pages = self._pages(slot, blocks)
            torch.index_select(self._blocks, 0, ids, out=pages)

    def save(self, snapshots: list[tuple[int, list[int]]]) -> None:
        for slot, blocks in snapshots:
            self._blocks.index_copy_(0, *self._pages(slot, blocks))

    def _pages(self, slot: int, blocks: list[int]) -> tuple[Tensor, Tensor]:
        """The block ids on the device, and the slot's state in the shape of as many blocks."""
        blocks = blocks[: self.snapshot_blocks]  # another pipeline stage may need more of them
        row = self.data[slot, : len(blocks) * self._block_bytes].view(torch.int32)
        ids = self._transfer.upload(np.array(blocks, np.int64))
        return ids, row.view(len(blocks), *self._blocks.shape[1:])


def _views(rows: Tensor, start: int, shapes: list[TensorShape]) -> list[Tensor]:
    """[slots, *shape] for each shape, one after another in the rows."""
    offsets = itertools.accumulate(map(_size, shapes), initial=start)
    return [
        rows[:, offset:][:, : math.prod(shape) * dtype.itemsize].view(dtype).unflatten(1, shape)
        for offset, (shape, dtype) in zip(offsets, shapes, strict=False)
    ]


def _size(shape: TensorShape) -> int:
    return _aligned(math.prod(shape[0]) * shape[1].itemsize)


def _aligned(num_bytes: int) -> int:
    return -(-num_bytes // _ALIGNMENT) * _ALIGNMENT
