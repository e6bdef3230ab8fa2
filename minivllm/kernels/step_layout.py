"""StepLayout: the host-side counterpart of the device's ForwardBatch."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor


@dataclass(frozen=True)
class StepLayout:
    """How a step's flat token array divides among its S requests, as NumPy arrays."""

    slots: NDArray[np.int32]  # [S]
    query_start: NDArray[np.int32]  # [S + 1]
    seq_lens: NDArray[np.int32]  # [S]
    samples: NDArray[np.bool_]  # [S]: whether the request samples a token in this step
    num_tokens: int
    max_query_len: int
    num_drafts: NDArray[np.int32] | None = None  # [S], if the step has any draft tokens
    # [S], on the device. Behind a check of drafts, `seq_lens` lack the tokens that it accepts.
    offsets: Tensor | None = None

    def sample_positions(self) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
        """The slot and position of each token to sample."""
        if self.num_drafts is None:
            return self.slots[self.samples], self.seq_lens[self.samples]
        slots = self.slots.repeat(self.samples + self.num_drafts)
        return slots, self._up_to(self.seq_lens)

    def sample_rows(self) -> NDArray[np.int32]:
        """The rows whose logits are needed: a request's last token, and each of its drafts."""
        last_rows = self.query_start[1:] - 1
        return last_rows[self.samples] if self.num_drafts is None else self._up_to(last_rows)

    def _up_to(self, lasts: NDArray[np.int32]) -> NDArray[np.int32]:
        """For each request, one consecutive number for each of its samples, up to its last."""
        assert self.num_drafts is not None
        counts = self.samples + self.num_drafts
        ends = counts.cumsum(dtype=np.int32)
        return np.arange(ends[-1], dtype=np.int32) + (lasts + 1 - ends).repeat(counts)
