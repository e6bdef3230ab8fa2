"""Gumbel noise for sampling, as a hash of (seed, choice index, position, token id).

Sampling is thus stateless: the noise is the same in any batch, after preemption and on any device.
The host hashes the first three into a 64-bit key for each row; kernels mix in the token id.
"""

from __future__ import annotations

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_LOW = 0xFFFFFFFF


def row_keys(
    seeds: NDArray[np.int64], choices: NDArray[np.int32], positions: NDArray[np.int32]
) -> NDArray[np.int64]:
    place = choices.astype(np.uint64) << np.uint64(32) | positions.astype(np.uint64)
    return splitmix64(splitmix64(seeds.view(np.uint64)) ^ splitmix64(~place)).view(np.int64)


def gumbel(keys: Tensor, vocab_size: int) -> Tensor:
    """Standard Gumbel noise [R, V] in float32, for the int64 keys [R]."""
    token_ids = torch.arange(vocab_size, device=keys.device)
    bits = _mix32(token_ids ^ (keys & _LOW)[:, None])
    bits = _mix32((bits + (keys >> 32 & _LOW)[:, None]) & _LOW)
    # A rare token is sampled only when `uniform` is tiny, where float32 keeps all 31 bits.
    uniform = (((bits >> 1).float() + 0.5) * 2.0**-31).clamp(max=1 - 2.0**-24)
    return -torch.log(-torch.log1p(-uniform))


def splitmix64(x: NDArray[np.uint64]) -> NDArray[np.uint64]:
    x = x + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return x ^ x >> np.uint64(31)


def _mix32(x: Tensor) -> Tensor:
    """Chris Wellons's public-domain 32-bit mixer, on int64 as torch has no unsigned arithmetic."""
    x = (x ^ x >> 16) * 0x21F0AAAD & _LOW
    x = (x ^ x >> 15) * 0x735A2D97 & _LOW
    return x ^ x >> 15
