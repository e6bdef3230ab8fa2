"""Sparse attention and its indexer in plain torch. See IndexSpec in types.py."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from minivllm.kernels.recurrent import requests_of
from minivllm.kernels.types import AttentionSpec, ForwardBatch, IndexCache, KVCache


def cache_index_keys(
    k: Tensor, finish: Callable[[Tensor, Tensor], Tensor], cache: IndexCache, batch: ForwardBatch
) -> None:
    """`finish` takes the means of some groups and their first positions, and gives their keys."""
    size, places = cache.spec.group_size, batch.slot_mapping[cache.group]
    blocks, offsets = places // cache.block_size, places % cache.block_size
    cache.data[blocks[places >= 0], offsets[places >= 0]] = k[places >= 0]
    ends = (places >= 0) & ((batch.positions + 1) % size == 0)
    blocks, offsets = blocks[ends], offsets[ends]
    members = offsets[:, None] - torch.arange(size, device=k.device)
    means = cache.data[blocks[:, None], members].float().mean(1)
    cache.data[blocks, offsets] = finish(means, batch.positions[ends] + 1 - size).to(k.dtype)


def select_groups(q: Tensor, cache: IndexCache, batch: ForwardBatch) -> Tensor:
    size, count = cache.spec.group_size, cache.spec.num_selected
    out = torch.arange(count, dtype=torch.int32, device=q.device).repeat(len(q), 1)
    for _, slot, start, rows in requests_of(batch):
        for length, row in enumerate(range(rows.start, rows.stop), start + 1):
            if length // size > count:
                ends = torch.arange(size - 1, length, size, device=q.device)
                blocks = batch.block_tables[cache.group, slot, ends // cache.block_size]
                keys = cache.data[blocks, ends % cache.block_size]
                scores = (q[row].float() @ keys.float().T).relu().sum(0)
                out[row] = scores.argsort(descending=True, stable=True)[:count].sort().values
    return out


def sparse_attention(
    q: Tensor, selected: Tensor, cache: KVCache, batch: ForwardBatch, spec: AttentionSpec
) -> Tensor:
    assert spec.index
    out, size = torch.zeros_like(q), spec.index.group_size
    for _, slot, start, rows in requests_of(batch):
        for length, row in enumerate(range(rows.start, rows.stop), start + 1):
            positions = torch.arange(length, device=q.device)
            groups = positions // size
            seen = positions[torch.isin(groups, selected[row]) | (groups == length // size)]
            blocks = batch.block_tables[cache.group, slot, seen // cache.block_size]
            k, v = cache.data[blocks, :, seen % cache.block_size].float().unbind(1)
            grouped = q[row].float().unflatten(0, (spec.num_kv_heads, -1))
            weights = (torch.einsum("hgd,khd->hgk", grouped, k) * spec.scale).softmax(-1)
            out[row] = torch.einsum("hgk,khd->hgd", weights, v).flatten(0, 1)
    return out
