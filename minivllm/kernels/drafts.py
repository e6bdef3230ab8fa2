"""Accepting draft tokens on the device, in plain torch. See `Kernels.count_accepted`."""

from __future__ import annotations

import torch
from torch import Tensor

from minivllm.kernels.types import ForwardBatch


def count_accepted(accepted: Tensor, token_ids: Tensor, history: Tensor, checks: Tensor) -> None:
    slots, rows, positions, num_drafts = checks[:, :, None]
    index = torch.arange(len(token_ids), device=checks.device)
    sampled = token_ids[(rows + index).clamp(max=len(token_ids) - 1)]
    drafted = history[slots, (positions + index).clamp(max=history.shape[1] - 1)]
    matches = (sampled == drafted) & (index < num_drafts)
    accepted[slots[:, 0]] = matches.cumprod(1).sum(1, dtype=torch.int32)


def skip_accepted(batch: ForwardBatch, accepted: Tensor, block_size: int, shift: int) -> Tensor:
    assert batch.history is not None
    slots, positions = batch.token_slots(), batch.positions
    positions += accepted[slots]
    batch.token_ids.copy_(batch.history[slots, positions + shift])
    blocks = batch.block_tables[:, slots, positions // block_size]
    batch.slot_mapping.copy_(blocks * block_size + positions % block_size)
    batch.seq_lens.add_(offsets := accepted[batch.slots])
    return offsets
