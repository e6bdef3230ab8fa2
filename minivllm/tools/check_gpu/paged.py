"""Makes the inputs of one attention step, on shuffled blocks."""

from __future__ import annotations

import itertools
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from minivllm.kernels.reference import Kernels
from minivllm.kernels.step_layout import StepLayout
from minivllm.kernels.types import AttentionHook, AttentionSpec, ForwardBatch
from minivllm.worker.gpu.cuda_device import CudaDevice
from minivllm.worker.gpu.pinned_transfer import PinnedTransfer


def paged_batch(
    contexts: list[int], new: list[int], block_size: int, width: int, device: torch.device
) -> tuple[ForwardBatch, Tensor]:
    """Request i has `contexts[i]` tokens, the last `new[i]` of them in this step.

    Block tables hold `width` tokens. Also returns a [blocks, block_size] mask of cached tokens.
    """
    counts = [-(-context // block_size) for context in contexts]
    tables = torch.zeros(len(contexts), -(-width // block_size), dtype=torch.int32)
    is_cached = torch.zeros(sum(counts) * block_size, dtype=torch.bool)
    positions, cache_slots = [], []
    for slot, blocks in enumerate(torch.randperm(sum(counts)).split(counts)):
        tables[slot, : len(blocks)] = blocks
        own = (blocks[:, None] * block_size + torch.arange(block_size)).flatten()
        first, end = contexts[slot] - new[slot], contexts[slot]
        is_cached[own[:first]] = True
        positions.append(torch.arange(first, end))
        cache_slots.append(own[first:end])

    def put(values: Tensor | list[int]) -> Tensor:
        return torch.as_tensor(values).to(device, torch.int32)

    batch = ForwardBatch(
        token_ids=put([0] * sum(new)),
        positions=put(torch.cat(positions)),
        query_start=put([0, *itertools.accumulate(new)]),
        seq_lens=put(contexts),
        slots=put(torch.arange(len(contexts))),
        block_tables=put(tables[None]),
        slot_mapping=put(torch.cat(cache_slots)[None]),
        max_query_len=max(new),
    )
    return batch, is_cached.view(-1, block_size).to(device)


def planner(
    gpu: CudaDevice, kernels: Kernels, batch: ForwardBatch, spec: AttentionSpec, block_size: int
) -> Callable[[], AttentionHook] | None:
    """For a backend that plans each step on the host. A decode is planned as for its graph."""
    fields = batch.block_tables, batch.slots, batch.query_start, batch.seq_lens
    tables, slots, starts, lengths = (x.cpu().numpy() for x in fields)
    plan = kernels.attention_planner(
        [(0, spec)], tables, block_size, len(slots), PinnedTransfer(gpu)
    )
    samples, tokens = np.ones(len(slots), bool), len(batch.token_ids)
    layout = StepLayout(slots, starts, lengths, samples, tokens, batch.max_query_len)
    return (lambda: plan(layout, tokens if batch.max_query_len == 1 else None)) if plan else None
