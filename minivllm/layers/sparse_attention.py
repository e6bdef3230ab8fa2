"""Sparse attention: a small indexer picks the groups of earlier tokens that each token sees."""

from __future__ import annotations

import math
from dataclasses import replace

from torch import Tensor, nn

from minivllm.kernels.reference import Kernels
from minivllm.kernels.types import ForwardBatch, IndexCache, IndexSpec
from minivllm.layers.attention import Attention
from minivllm.layers.linear import ExactLinear
from minivllm.layers.norm import RMSNorm
from minivllm.protocol.errors import ConfigError


class Indexer(nn.Module):
    """The indexer's weights. Every rank has all of them, so all ranks select the same groups."""

    def __init__(self, kernels: Kernels, hidden_size: int, spec: IndexSpec, eps: float) -> None:
        super().__init__()
        self.spec = spec
        self.index_qk_proj = ExactLinear(
            kernels, hidden_size, (spec.num_heads + 1) * spec.dim, bias=False
        )
        self.q_layernorm = RMSNorm(kernels, spec.dim, eps, offset=1)
        self.k_layernorm = RMSNorm(kernels, spec.dim, eps, offset=1)


class SparseAttention(Attention):
    """A KV block also holds its tokens' index keys, so they are cached and moved with it."""

    index_cache: IndexCache

    def __init__(
        self, dense: Attention, indexer: Indexer, q_norm: nn.Module, k_norm: nn.Module
    ) -> None:
        super().__init__(dense.kernels, replace(dense.spec, index=indexer.spec), dense.rotary)
        self.index, self.q_norm, self.k_norm = indexer.spec, q_norm, k_norm
        self.index_q_norm, self.index_k_norm = indexer.q_layernorm, indexer.k_layernorm

    def run(
        self, qkv: Tensor, index_qk: Tensor | None, _: Tensor | None, batch: ForwardBatch
    ) -> Tensor:
        """qkv [T, heads, D] and index_qk [T, heads, index D] are before their norms."""
        assert index_qk is not None
        kernels, spec, cos_sin = self.kernels, self.spec, self.rotary.cos_sin
        norm = self.index_k_norm
        kernels.cache_index_keys(
            index_qk[:, -1], norm.weight, norm.eps, cos_sin, self.index_cache, batch
        )
        index_q = self.index_q_norm(index_qk[:, :-1])
        index_q = kernels.rotate_queries(index_q, cos_sin, batch.positions)
        selected = kernels.select_groups(index_q, self.index_cache, batch)

        q, k, v = qkv.split([spec.num_heads, spec.num_kv_heads, spec.num_kv_heads], dim=1)
        q = kernels.rotate_and_cache(self.q_norm(q), self.k_norm(k), v, cos_sin, self.cache, batch)
        return kernels.sparse_attention(q, selected, self.cache, batch, spec).flatten(1)

    def block_shape(self, block_size: int) -> tuple[int, ...]:
        index = self.index
        if block_size % index.group_size:
            raise ConfigError(
                f"The model's sparse attention selects groups of {index.group_size} tokens, so "
                f"--block-size must be a multiple of that, and it is {block_size}."
            )
        if self.kernels.kv_dtype != self.kernels.dtype:
            raise ConfigError(
                "The model's sparse attention ranks tokens by keys that an 8-bit cache would "
                "round. Leave --kv-cache-dtype out."
            )
        return (math.prod(super().block_shape(block_size)) + block_size * index.dim,)

    def bind_cache(self, blocks: Tensor, block_size: int, group: int) -> None:
        super().bind_cache(blocks, block_size, group)
        index, start = self.index, math.prod(self.cache.data.shape[1:])
        keys = blocks.flatten(1)[:, start : start + block_size * index.dim]
        self.index_cache = IndexCache(keys.unflatten(1, (block_size, -1)), group, index)
