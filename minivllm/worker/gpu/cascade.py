"""Cascade: plans cascade attention, in which requests read a shared prefix's KV only once.

Requests that hold the same block have the same tokens up to its end. So one block in every
UNIT tokens is enough to compare them.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from minivllm.kernels.step_layout import StepLayout
from minivllm.kernels.transfer import Transfer
from minivllm.kernels.types import ForwardBatch, SharedPrefixes
from minivllm.protocol.cache import KVCacheSpec
from minivllm.protocol.core import EngineInfo
from minivllm.worker.input_batch import InputBatch

UNIT = 256  # a shared prefix is a multiple of this many tokens, rounded up to whole blocks
LEAST_GROUP = 4
MOST_NEW_TOKENS = 16  # a longer prefill chunk fills its attention tiles without cascading
# Estimated costs: reading a prefix for a group takes as long as for two single requests, and the
# extra launches of a layer about as long as reading half of LEAST_SAVED_BYTES.
READS_PER_GROUP = 2
LEAST_SAVED_BYTES = 128 << 20


class Cascade:
    def __init__(
        self,
        info: EngineInfo,
        spec: KVCacheSpec,
        layers_per_group: int,
        inputs: InputBatch,
        transfer: Transfer,
        is_allowed: bool,
    ) -> None:
        self.is_on = False  # whether the current step uses cascade attention
        self._info, self._inputs, self._transfer = info, inputs, transfer
        self._full_groups = [
            g for g, group in enumerate(spec.kv_groups) if is_allowed and group.keeps_every_token
        ]
        self._unit_blocks = -(-UNIT // spec.block_size)
        self._unit = self._unit_blocks * spec.block_size
        token_bytes = spec.bytes_per_block / spec.block_size / layers_per_group
        self._least_saved = LEAST_SAVED_BYTES / token_bytes
        seqs, groups = info.max_num_seqs, info.max_num_seqs // LEAST_GROUP
        ends = np.cumsum([info.max_num_batched_tokens, groups + 1, groups, groups, seqs, seqs])
        self._host_buffer = np.zeros(ends[-1], np.int32)
        self._buffer = transfer.zeros(self._host_buffer.shape)
        self._host_fields = np.split(self._host_buffer, ends[:-1])
        self._fields = self._buffer.tensor_split(ends[:-1].tolist())

    def plan(self, layout: StepLayout) -> None:
        """Decide whether this step cascades, and if so, fill the inputs."""
        self.is_on, slots = False, layout.slots
        if not self._can_pay(len(slots)) or layout.seq_lens.sum() < self._least_saved:
            return
        counts = np.diff(layout.query_start)
        reach = np.where(counts <= MOST_NEW_TOKENS, (layout.seq_lens - counts) // self._unit, 0)
        table = self._inputs.host_block_tables[self._full_groups[0]]
        marks = table[:, self._unit_blocks - 1 :: self._unit_blocks]
        firsts = marks[slots[reach > 0], :1].ravel().tolist()
        if len(firsts) - len(set(firsts)) < LEAST_GROUP - 1:
            return

        # Where prefixes are nested, each request takes the one that saves it the most.
        depths = np.arange(1, reach.max() + 1)
        marks = np.where(depths <= reach[:, None], marks[slots, : len(depths)], -1)
        _, inverse, holders = np.unique(marks, return_inverse=True, return_counts=True)
        holders = holders[inverse].reshape(marks.shape)
        gains = (marks >= 0) * (holders >= LEAST_GROUP) * depths * (1 - READS_PER_GROUP / holders)
        best = gains.argmax(1)
        chosen = np.where(gains.any(1), marks[np.arange(len(slots)), best], -1)
        blocks, leaders, group, sizes = np.unique(
            chosen, return_index=True, return_inverse=True, return_counts=True
        )
        kept = (blocks >= 0) & (sizes >= LEAST_GROUP)
        lengths = kept * depths[best[leaders]] * self._unit
        if lengths @ (sizes - READS_PER_GROUP) < self._least_saved:
            return

        query_start = np.cumsum([0, *np.bincount(group, counts)[kept]])
        skipped_blocks = lengths[group] // self._unit * self._unit_blocks
        contents: tuple[np.ndarray, ...] = (
            np.argsort(np.where(kept[group], group, len(kept)).repeat(counts), kind="stable"),
            query_start,
            lengths[kept],
            slots[leaders[kept]],
            layout.seq_lens - lengths[group],
            slots * table.shape[1] + skipped_blocks,
        )
        self._host_buffer[:] = 0
        self._host_fields[1][:] = query_start[-1]
        for field, content in zip(self._host_fields, contents, strict=True):
            field[: len(content)] = content
        self._transfer.write(self._buffer, self._host_buffer)
        if layout.offsets is not None:
            self._fields[4][: len(slots)] += layout.offsets  # the lengths past the shared prefixes
        self.is_on = True

    def attach(self, batch: ForwardBatch) -> ForwardBatch:
        """The batch with views of the plan, padded as far as the batch is."""
        seqs = len(batch.slots)
        tokens, groups = min(len(batch.token_ids), seqs * MOST_NEW_TOKENS), seqs // LEAST_GROUP
        sizes = (tokens, groups + 1, groups, groups, seqs, seqs)
        views = (field[:size] for field, size in zip(self._fields, sizes, strict=True))
        return replace(batch, prefixes=SharedPrefixes(*views))

    def graph_sizes(self, sizes: list[int]) -> list[int]:
        """Every third size: the padding costs less than capturing them all at start-up."""
        most = self._info.max_num_seqs
        return sorted(size for size in sizes[::-3] if self._can_pay(min(size, most)))

    def warm_up(self, forward: Callable[[ForwardBatch], object]) -> None:
        """Compiles the kernels on empty inputs, and leaves the plan empty for a capture."""
        most = self._info.max_num_batched_tokens
        if self._can_pay(min(self._info.max_num_seqs, most)):
            self._buffer.zero_()
            forward(self.attach(self._inputs.batch(LEAST_GROUP, LEAST_GROUP, most)))

    def _can_pay(self, num_seqs: int) -> bool:
        most_saved = (num_seqs - READS_PER_GROUP) * self._info.max_model_len
        is_possible = bool(self._full_groups) and num_seqs >= LEAST_GROUP
        return is_possible and most_saved >= self._least_saved
