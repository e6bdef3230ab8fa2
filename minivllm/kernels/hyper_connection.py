"""The kernels of hyper-connections in plain torch. C is a token's number of residual streams."""

from __future__ import annotations

import torch
from torch import Tensor


def add_to_streams(streams: Tensor | None, x: Tensor, count: int, gates: Tensor | None) -> Tensor:
    x = x.float().expand(-1, count, -1)
    if gates is not None:
        x = x * (2 * torch.sigmoid(gates.float() / count))[:, :, None]
    return x.flatten(1).clone() if streams is None else streams + x.flatten(1)


def mix_streams(x: Tensor, gates: Tensor) -> Tensor:
    return (x.float() * gates.float().sigmoid()).mean(1).to(x.dtype)


def gate_by_match(value: Tensor, q: Tensor, k: Tensor) -> Tensor:
    score = (q.float() * k.float()).sum(-1, keepdim=True) / q.shape[-1] ** 0.5
    gate = torch.sigmoid(score.sign() * score.abs().clamp(min=1e-6).sqrt())
    return (gate * value[:, None]).to(value.dtype)
