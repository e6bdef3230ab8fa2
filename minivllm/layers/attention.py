"""Attention: rotate, write the new keys and values to the paged cache, and attend over it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from torch import Tensor, nn

from minivllm.kernels.reference import Kernels
from minivllm.kernels.types import AttentionSpec, ForwardBatch, KVCache
from minivllm.layers.rotary import Rotary


class Attention(nn.Module):
    cache: KVCache  # the runner sets each layer's KV cache after sizing the cache
    is_held = True  # whether this pipeline stage holds the layer
    # Under torch.compile, a custom op that calls `run`, so that the compiler does not trace it.
    opaque_op: Callable[[Tensor, Tensor, Tensor], Tensor] | None = None

    def __init__(self, kernels: Kernels, spec: AttentionSpec, rotary: Rotary) -> None:
        super().__init__()
        self.kernels = kernels
        self.spec = spec
        self.rotary = rotary

    def forward(self, q: Tensor, k: Tensor, v: Tensor, batch: ForwardBatch) -> Tensor:
        """q [T, heads, D] and k, v [T, kv_heads, D], to [T, heads * D]."""
        return self.opaque_op(q, k, v) if self.opaque_op else self.run(q, k, v, batch)

    def run(self, q: Tensor, k: Tensor, v: Tensor, batch: ForwardBatch) -> Tensor:
        # Keys are cached rotated, so a prefix hit needs no further work.
        q = self.kernels.rotate_and_cache(q, k, v, self.rotary.cos_sin, self.cache, batch)
        return self._attend(q, batch)

    def _attend(self, q: Tensor, batch: ForwardBatch) -> Tensor:
        attend = batch.attention_hook or self.kernels.paged_attention
        return attend(q, self.cache, batch, self.spec).flatten(1)


class CrossAttention(Attention):
    """Attends to the `length` keys that an encoder stored, which have their own block table."""

    block_tables: Tensor  # [1, slots, blocks]; the runner sets the cross-attention block tables
    seq_lens: Tensor  # [slots]; every request has the same number of encoder keys

    def __init__(self, kernels: Kernels, spec: AttentionSpec, rotary: Rotary, length: int) -> None:
        super().__init__(kernels, replace(spec, is_causal=False), rotary)
        self.length = length

    def run(self, q: Tensor, k: Tensor, v: Tensor, batch: ForwardBatch) -> Tensor:
        """k and v are ignored: the encoder's are in the cache already."""
        lengths = self.seq_lens[: len(batch.slots)]
        return self._attend(q, replace(batch, seq_lens=lengths, block_tables=self.block_tables))

    def store(self, k: Tensor, v: Tensor, encoder_batch: ForwardBatch) -> None:
        self.kernels.rotate_and_cache(k, k, v, self.rotary.cos_sin, self.cache, encoder_batch)

    def among(self, q: Tensor, k: Tensor, v: Tensor, encoder_batch: ForwardBatch) -> Tensor:
        """The encoder's self-attention. It uses the same blocks, and overwrites what they held."""
        return super().run(q, k, v, encoder_batch)
