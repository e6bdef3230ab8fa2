"""Attention: rotate, write the new keys and values to the paged cache, and attend over it."""

from __future__ import annotations

from dataclasses import replace

from torch import Tensor, nn

from minivllm.kernels.reference import Kernels
from minivllm.kernels.types import AttentionSpec, ForwardBatch, KVCache
from minivllm.layers.rotary import Rotary


class Attention(nn.Module):
    cache: KVCache  # given by the runner, once it knows how much memory is left
    is_held = True  # by this stage of a pipeline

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


class CrossAttention(Attention):
    """Over the `length` keys that an encoder stored for each request, in a table of their own."""

    block_tables: Tensor  # [1, slots, blocks], given by the runner
    seq_lens: Tensor  # [slots], all `length`

    def __init__(self, kernels: Kernels, spec: AttentionSpec, still: Rotary, length: int) -> None:
        super().__init__(kernels, replace(spec, is_causal=False), still)
        self.length = length

    def forward(self, q: Tensor, k: Tensor, v: Tensor, batch: ForwardBatch) -> Tensor:
        """k and v are not read. They give it the signature that torch.compile's op has."""
        lengths = self.seq_lens[: len(batch.slots)]
        own = replace(batch, seq_lens=lengths, block_tables=self.block_tables)
        return self.kernels.paged_attention(q, self.cache, own, self.spec).flatten(1)

    def store(self, k: Tensor, v: Tensor, encoder_batch: ForwardBatch) -> None:
        self.kernels.rotate_and_cache(k, k, v, self.rotary.cos_sin, self.cache, encoder_batch)

    def among(self, q: Tensor, k: Tensor, v: Tensor, encoder_batch: ForwardBatch) -> Tensor:
        """An encoder's own attention, which overwrites what was stored."""
        return super().forward(q, k, v, encoder_batch)
