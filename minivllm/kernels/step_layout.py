"""StepLayout: the host-side counterpart of the device's ForwardBatch."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class StepLayout:
    """How a step's flat token array divides among its S requests, as NumPy arrays."""

    slots: NDArray[np.int32]  # [S]
    query_start: NDArray[np.int32]  # [S + 1]
    seq_lens: NDArray[np.int32]  # [S]
    samples: NDArray[np.bool_]  # [S]: whether the request samples a token in this step
    num_tokens: int
    max_query_len: int
    has_drafts: bool = False

    def sample_positions(self) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
        """The slot and position of each token to sample. With drafts, every row samples one."""
        if not self.has_drafts:
            return self.slots[self.samples], self.seq_lens[self.samples]
        counts = np.diff(self.query_start)
        shifts = (self.seq_lens - self.query_start[1:] + 1).repeat(counts)
        return self.slots.repeat(counts), np.arange(self.num_tokens, dtype=np.int32) + shifts
