"""Attention: rotate, write the new keys and values to the paged cache, and attend over it."""

from __future__ import annotations

from torch import Tensor, nn

from minivllm.kernels.reference import Kernels
from minivllm.kernels.types import AttentionSpec, ForwardBatch, KVCache
from minivllm.layers.rotary import Rotary


class Attention(nn.Module):
    cache: KVCache  # given by the runner, once it knows how much memory is left

    def __init__(self, kernels: Kernels, spec: AttentionSpec, rotary: Rotary) -> None:
        super().__init__()
        self.kernels = kernels
        self.spec = spec
        self.rotary = rotary

    def forward(self, q: Tensor, k: Tensor, v: Tensor, batch: ForwardBatch) -> Tensor:
        """q [T, heads, D] and k, v [T, kv_heads, D], to [T, heads * D]."""
        # Keys are cached rotated, so a prefix hit needs no further work.
        q = self.kernels.rotate_and_cache(q, k, v, self.rotary.cos_sin, self.cache, batch)
        return self.kernels.paged_attention(q, self.cache, batch, self.spec).flatten(1)
