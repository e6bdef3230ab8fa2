"""MRope: rotary positions with three axes (time, row, column), on kernels that take only one.

The kernels look up a token's angles in the cos/sin table by its position. Text has the same
position on every axis, so after the last image it needs only a shift. For earlier tokens, the table
has a spare row per token of the step, which is assembled from the three axes' rows.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from minivllm.kernels.step_layout import StepLayout
from minivllm.kernels.transfer import Transfer
from minivllm.layers.rotary import Rotary
from minivllm.models.causal_lm import CausalLM
from minivllm.models.qwen_vl import QwenVL
from minivllm.protocol.core import EngineInfo
from minivllm.protocol.media import MediaItem


class MRope:
    def __init__(self, model: CausalLM, transfer: Transfer, info: EngineInfo) -> None:
        (rotary,) = (module for module in model.modules() if isinstance(module, Rotary))
        self._transfer, self._first_spare = transfer, len(rotary.cos_sin)
        spare = rotary.cos_sin.new_zeros(info.max_num_batched_tokens, rotary.cos_sin.shape[1])
        self._table = rotary.cos_sin = torch.cat([rotary.cos_sin, spare])
        axes = np.tile(_axes_of_pairs(model, rotary.cos_sin.shape[1] // 2), 2)
        self._axes = transfer.upload(axes)  # each rotary table column reads one of the three axes
        self._shifts = np.zeros(info.max_num_seqs, np.int32)  # each slot's text position offset
        self._positions: dict[int, np.ndarray] = {}  # slot -> [tokens to the last image's end, 3]

    def admit(self, slot: int, media: Sequence[MediaItem]) -> None:
        positions = np.arange(media[-1].end if media else 0)[:, None].repeat(3, axis=1)
        shift = 0
        for item in (item for item in media if "grid" in item.arrays):
            rows, columns = item.arrays["grid"].numpy()
            grid = np.indices((1, rows, columns)).reshape(3, -1).T
            positions[item.start : item.end] = item.start + shift + grid
            saved = item.length - max(rows, columns)  # an image spans max(rows, columns) positions
            positions[item.end :] -= saved
            shift -= saved
        self._positions[slot], self._shifts[slot] = positions, shift

    def shift(self, positions: Tensor, layout: StepLayout) -> None:
        if (shifts := self._shifts[layout.slots]).any():
            positions += self._transfer.upload(shifts.repeat(np.diff(layout.query_start)))

    def place(self, positions: Tensor, row: int, slot: int, start: int, end: int) -> None:
        """Point a request's tokens `start` to `end`, at `row` of the step, to spare table rows."""
        first, count = self._first_spare + row, end - start
        index = self._transfer.upload(self._positions[slot][start:end]).index_select(1, self._axes)
        self._table[first : first + count] = self._table.gather(0, index)
        spare_rows = np.arange(first, first + count, dtype=np.int32)
        self._transfer.write(positions[row : row + count], spare_rows)


def _axes_of_pairs(model: CausalLM, num_pairs: int) -> np.ndarray:
    """The axis whose position rotates each pair of dimensions: 0 is time, 1 row and 2 column."""
    assert model.mrope_section
    if not (isinstance(model, QwenVL) and model.mrope_interleaved):
        return np.repeat([0, 1, 2], model.mrope_section)
    axes = np.zeros(num_pairs, np.int64)
    for axis in (1, 2):
        axes[axis : 3 * model.mrope_section[axis] : 3] = axis
    return axes
