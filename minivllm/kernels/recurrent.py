"""The recurrent kernels in plain torch, one token at a time. Shapes: see StateCache in types.py."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn import functional

from minivllm.kernels.types import DeltaRuleSpec, ForwardBatch, ScanSpec, StateCache

L2_NORM_EPS = 1e-6


def causal_conv(
    x: Tensor,
    weight: Tensor,
    cache: StateCache,
    batch: ForwardBatch,
    bias: Tensor | None,
    silu: bool,
) -> Tensor:
    out, width = torch.zeros_like(x), len(weight)
    for _, slot, start, rows in requests_of(batch):
        ring, own = cache.conv[slot], x[rows]
        before = [
            ring[p % len(ring)] if p >= 0 else torch.zeros_like(ring[0])
            for p in range(start - width + 1, start)
        ]
        inputs = torch.cat([*(row[None] for row in before), own]).float()
        taps = (inputs[j : j + len(own)] * weight[j] for j in range(width))
        total = sum(taps, torch.zeros_like(inputs[0]) if bias is None else bias)
        out[rows] = (functional.silu(total) if silu else total).to(x.dtype)
        for i in range(max(0, len(own) - len(ring)), len(own)):
            ring[(start + i) % len(ring)] = own[i]
    return out


def gated_delta_rule(
    qkv: Tensor, b: Tensor, a: Tensor, cache: StateCache, batch: ForwardBatch, spec: DeltaRuleSpec
) -> Tensor:
    out = qkv.new_zeros(len(qkv), spec.num_value_heads, spec.value_dim)
    _recur(out, torch.cat([qkv, b, a], dim=1), cache, batch, functools.partial(_delta_step, spec))
    return out


def selective_scan(
    xbc: Tensor, dt: Tensor, cache: StateCache, batch: ForwardBatch, spec: ScanSpec
) -> Tensor:
    out = xbc.new_zeros(len(xbc), spec.num_heads, spec.head_dim)
    _recur(out, torch.cat([xbc, dt], dim=1), cache, batch, functools.partial(_scan_step, spec))
    return out


def _recur(
    out: Tensor,
    inputs: Tensor,
    cache: StateCache,
    batch: ForwardBatch,
    step: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]],
) -> None:
    """`step` takes a state and a token's inputs, and returns the next state and the output."""
    for s, slot, start, rows in requests_of(batch):
        log, stored = cache.draft_log[slot], cache.state[slot]
        first, first_draft = (
            start - int(cache.num_replayed[s]),
            rows.stop - int(cache.num_drafts[s]),
        )
        state = stored.clone() if first else torch.zeros_like(stored)
        for position in range(first, start):
            state, _ = step(state, log[position % len(log)])
        for position, row in enumerate(range(rows.start, rows.stop), start):
            state, out[row] = step(state, inputs[row])
            if row < first_draft:
                stored.copy_(state)
            else:
                log[position % len(log)] = inputs[row]


def _delta_step(spec: DeltaRuleSpec, state: Tensor, token: Tensor) -> tuple[Tensor, Tensor]:
    """The state is a linear map from keys to values. Decay it, and correct its value for k."""
    heads, keys = spec.num_value_heads, spec.num_key_heads * spec.key_dim
    q, k, v, b, a = token.float().split([keys, keys, heads * spec.value_dim, heads, heads])
    q, k = (_unit(x.view(-1, spec.key_dim), heads) for x in (q, k))
    decay = torch.exp(-spec.a_log.exp() * functional.softplus(a + spec.dt_bias))
    state = state * decay[:, None, None]
    delta = (v.view(heads, -1) - (k[:, :, None] * state).sum(1)) * b.sigmoid()[:, None]
    state = state + k[:, :, None] * delta[:, None]
    return state, (q[:, :, None] * state).sum(1) * spec.key_dim**-0.5


def _scan_step(spec: ScanSpec, state: Tensor, token: Tensor) -> tuple[Tensor, Tensor]:
    """Decay the state, add the outer product of B and x, and read the result with C."""
    heads, groups = spec.num_heads, spec.num_groups
    x, bc, dt = token.float().split([heads * spec.head_dim, 2 * groups * spec.state_dim, heads])
    b, c = bc.view(2, groups, -1, 1).repeat_interleave(heads // groups, dim=1)
    x, step = x.view(heads, 1, -1), functional.softplus(dt + spec.dt_bias)[:, None, None]
    state = state * torch.exp(-spec.a_log.exp()[:, None, None] * step) + b * (x * step)
    return state, (c * state).sum(1) + spec.skip[:, None] * x[:, 0]


def _unit(x: Tensor, num_value_heads: int) -> Tensor:
    """L2-normalize each key head, and repeat it for the consecutive value heads that it serves."""
    x = x * torch.rsqrt(x.square().sum(-1, keepdim=True) + L2_NORM_EPS)
    return x.repeat_interleave(num_value_heads // len(x), dim=0)


def requests_of(batch: ForwardBatch) -> Iterator[tuple[int, int, int, slice]]:
    """Each request's index, slot, first position and rows. Padding requests are skipped."""
    starts, lengths = batch.query_start.tolist(), batch.seq_lens.tolist()
    for s, slot in enumerate(batch.slots.tolist()):
        if count := starts[s + 1] - starts[s]:
            yield s, slot, lengths[s] - count, slice(starts[s], starts[s + 1])
