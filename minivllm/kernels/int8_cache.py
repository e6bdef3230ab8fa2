"""Attention over an int8 KV cache in plain torch. It specifies csrc/cpu/int8_attention.h.

Keys, values and queries go through a Hadamard transform, which spreads their outliers. A key or a
value is then rounded to bytes with one scale. Queries and softmax weights are rounded too, with a
scale for each run of 32, chosen so that the C++ can sum the products of half a run in 16 bits.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

RUN = 32
_KEY_NORM, _QUERY_NORM, _WEIGHT_SUM = 224, 142, 250  # the limits for half a run
_SMALLEST_SCALE = 1e-30


def row_bytes(head_dim: int) -> int:
    """The size of a key or a value: its bytes, padded to a multiple of 16, and a float32 scale."""
    return head_dim + -head_dim % 16 + 4


def transform(x: Tensor) -> Tensor:
    """Pad heads to a multiple of 16, and apply a Hadamard transform, which is its own inverse.

    It works in blocks of the largest power of two that divides the padded size.
    """
    x = functional.pad(x.float(), (0, -x.shape[-1] % 16))
    size, matrix = x.shape[-1] & -x.shape[-1], x.new_ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(x.new_tensor([[1, 1], [1, -1]]), matrix)
    return (x.unflatten(-1, (-1, size)) @ matrix * size**-0.5).flatten(-2)


def quantize(k: Tensor, v: Tensor) -> Tensor:
    """[T, kv_heads, D] each, to int8 [T, 2, kv_heads, row_bytes(D)]."""
    x = transform(torch.stack([k, v], dim=1))
    scales = x.abs().amax(-1, keepdim=True) / 127
    norms = _larger_half(_runs(x[:, 0]).square()).amax(-2).sqrt()
    scales[:, 0] = torch.maximum(scales[:, 0], norms / _KEY_NORM)
    return torch.cat([_codes(x, scales).to(torch.int8), scales.view(torch.int8)], dim=-1)


def unpack(rows: Tensor) -> tuple[Tensor, Tensor]:
    """The codes [..., width] and the scales [..., 1] of cached rows, in float32."""
    return rows[..., :-4].float(), rows[..., -4:].contiguous().view(torch.float32)


def score(q: Tensor, keys: Tensor) -> Tensor:
    """q [Q, kv_heads, group, D] times cached keys [K, kv_heads, :], as [kv_heads, group, Q, K]."""
    codes, key_scales = unpack(keys)
    runs = _runs(transform(q))
    pairs = runs.abs().unflatten(-1, (-1, 2)).sum(-1).amax(-1, keepdim=True)
    scales = torch.maximum(pairs / 127, _larger_half(runs.square()).sqrt() / _QUERY_NORM)
    q = (_codes(runs, scales) * scales).flatten(-2)[..., : codes.shape[-1]]
    return torch.einsum("qhgd,khd->hgqk", q, codes * key_scales)


def weigh(weights: Tensor, values: Tensor, first_key: int) -> Tensor:
    """weights [kv_heads, group, Q, K] times cached values, as [Q, kv_heads, group, width].

    Runs lie at fixed positions in the request, and the first value is at `first_key`.
    """
    codes, value_scales = unpack(values)
    skipped = first_key % RUN
    runs = _runs(functional.pad(weights * value_scales.permute(1, 2, 0)[:, None], (skipped, 0)))
    scales = _larger_half(runs) / _WEIGHT_SUM
    weights = (_codes(runs, scales) * scales).flatten(-2)[..., skipped : skipped + len(codes)]
    return transform(torch.einsum("hgqk,khd->qhgd", weights, codes))


def _runs(x: Tensor) -> Tensor:
    return functional.pad(x, (0, -x.shape[-1] % RUN)).unflatten(-1, (-1, RUN))


def _larger_half(runs: Tensor) -> Tensor:
    """The larger of two sums: of the first two elements of every four, and of the other two."""
    return runs.unflatten(-1, (-1, 2, 2)).sum((-3, -1)).amax(-1, keepdim=True)


def _codes(x: Tensor, scales: Tensor) -> Tensor:
    return (x / scales.clamp(min=_SMALLEST_SCALE)).round()
