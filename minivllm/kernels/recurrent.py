"""The recurrent kernels in plain torch, one token at a time. Shapes: see StateCache in types.py."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from minivllm.kernels.types import DeltaRuleSpec, ForwardBatch, StateCache

L2_NORM_EPS = 1e-6


def causal_conv(x: Tensor, weight: Tensor, cache: StateCache, batch: ForwardBatch) -> Tensor:
    out, width = torch.zeros_like(x), len(weight)
    for _, slot, start, rows in _requests(batch):
        ring, own = cache.conv[slot], x[rows]
        before = [
            ring[p % len(ring)] if p >= 0 else torch.zeros_like(ring[0])
            for p in range(start - width + 1, start)
        ]
        inputs = torch.cat([*(row[None] for row in before), own]).float()
        taps = (inputs[j : j + len(own)] * weight[j] for j in range(width))
        out[rows] = functional.silu(sum(taps, torch.zeros_like(inputs[0]))).to(x.dtype)
        for i in range(max(0, len(own) - len(ring)), len(own)):
            ring[(start + i) % len(ring)] = own[i]
    return out


def gated_delta_rule(
    qkv: Tensor, b: Tensor, a: Tensor, cache: StateCache, batch: ForwardBatch, spec: DeltaRuleSpec
) -> Tensor:
    out = qkv.new_zeros(len(qkv), spec.num_value_heads, spec.value_dim)
    inputs = torch.cat([qkv, b, a], dim=1)
    for s, slot, start, rows in _requests(batch):
        log, stored = cache.draft_log[slot], cache.state[slot]
        first, first_draft = (
            start - int(cache.num_replayed[s]),
            rows.stop - int(cache.num_drafts[s]),
        )
        state = stored.clone() if first else torch.zeros_like(stored)
        for position in range(first, start):
            state, _ = _step(state, log[position % len(log)], spec)
        for position, row in enumerate(range(rows.start, rows.stop), start):
            state, out[row] = _step(state, inputs[row], spec)
            if row < first_draft:
                stored.copy_(state)
            else:
                log[position % len(log)] = inputs[row]
    return out


def _step(state: Tensor, token: Tensor, spec: DeltaRuleSpec) -> tuple[Tensor, Tensor]:
    """The state is a linear map from keys to values. Decay it, and correct its value for k."""
    heads, keys = spec.num_value_heads, spec.num_key_heads * spec.key_dim
    q, k, v, b, a = token.float().split([keys, keys, heads * spec.value_dim, heads, heads])
    q, k = (_unit(x.view(-1, spec.key_dim), heads) for x in (q, k))
    decay = torch.exp(-spec.a_log.exp() * functional.softplus(a + spec.dt_bias))
    state = state * decay[:, None, None]
    delta = (v.view(heads, -1) - (k[:, :, None] * state).sum(1)) * b.sigmoid()[:, None]
    state = state + k[:, :, None] * delta[:, None]
    return state, (q[:, :, None] * state).sum(1) * spec.key_dim**-0.5


def _unit(x: Tensor, num_value_heads: int) -> Tensor:
    """L2-normalize each key head, and repeat it for the consecutive value heads that it serves."""
    x = x * torch.rsqrt(x.square().sum(-1, keepdim=True) + L2_NORM_EPS)
    return x.repeat_interleave(num_value_heads // len(x), dim=0)


def _requests(batch: ForwardBatch) -> Iterator[tuple[int, int, int, slice]]:
    """Each request's index, slot, first position and rows. Padding requests are skipped."""
    starts, lengths = batch.query_start.tolist(), batch.seq_lens.tolist()
    for s, slot in enumerate(batch.slots.tolist()):
        if count := starts[s + 1] - starts[s]:
            yield s, slot, lengths[s] - count, slice(starts[s], starts[s + 1])
