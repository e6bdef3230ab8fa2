"""Qwen4 and Qwen3.8-Flash-Next: Qwen3.5 with hyper-connections and sparse attention.

The MoE forms may also add hashed n-gram embeddings before some layers.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor, nn

from minivllm.kernels.gumbel import splitmix64
from minivllm.kernels.reference import Kernels
from minivllm.kernels.types import MAX_CONV_WIDTH, ForwardBatch, IndexSpec
from minivllm.layers.delta_net import GatedDeltaNet
from minivllm.layers.hyper_connection import HyperConnection
from minivllm.layers.ngram_embedding import NGramLayer, NGramShape
from minivllm.layers.rotary import Rotary
from minivllm.layers.sparse_attention import Indexer, SparseAttention
from minivllm.models.llama import LlamaModel
from minivllm.models.qwen3_5 import GatedAttention, Qwen3_5ForCausalLM, delta_net_shape, make_mlp
from minivllm.models.shape import DecoderShape, number, require, size
from minivllm.protocol.errors import ConfigError

_SPARSE_LAYER_TYPES = ("indexed_attention", "qwen_sparse_attention")  # and full_attention
_SPLITMIX_STEP = 0x9E3779B97F4A7C15


class Qwen4ForCausalLM(Qwen3_5ForCausalLM):
    """Also the text half of a checkpoint that was saved with its vision tower."""

    def __init__(self, fields: dict[str, Any], kernels: Kernels) -> None:
        if isinstance(types := fields.get("layer_types"), list):
            types = ["full_attention" if kind in _SPARSE_LAYER_TYPES else kind for kind in types]
        super().__init__(fields | {"layer_types": types}, kernels)
        self.num_streams = size(fields, "hc_count")
        with_ngrams = [layer for layer in self.model.layers if layer.ple]
        self.takes_prompt_embeds = not with_ngrams  # n-grams are looked up by token id
        # Only the first pipeline stage is told the sampled tokens.
        if any(
            (layer in self.model.stage.layers) != self.model.stage.is_first for layer in with_ngrams
        ):
            raise ConfigError(
                f"The model's n-gram embeddings are in the layers {fields['ple_layer_ids']}, which "
                "the first pipeline stage must hold. Lower --pipeline-parallel-size, or set "
                "VLLM_PP_LAYER_PARTITION."
            )

    @staticmethod
    def read_shape(fields: dict[str, Any]) -> DecoderShape:
        require(fields, "output_gate_type", "silu", "swish", "sigmoid")
        rope = {"partial_rotary_factor": 1} | fields["rope_parameters"]
        own = {"output_gate_type": None, "rope_parameters": rope}
        return Qwen3_5ForCausalLM.read_shape(fields | own)

    def make_model(self, fields: dict[str, Any]) -> LlamaModel:
        model = Qwen4Model(self.shape, self.kernels, lambda *args: self.make_layer(fields, *args))
        model.hyper_connection_mixer = self._make_connection(fields, writes=False)
        del model.norm
        return model

    def make_layer(self, fields: dict[str, Any], index: int, rotary: Rotary) -> nn.Module:
        shape, kernels, layer = self.shape, self.kernels, Qwen4Layer()
        if ngrams := _ngram_shape(fields, index):
            sizes = size(fields, "hc_count"), shape.hidden_size
            layer.ple = NGramLayer(kernels, ngrams, *sizes, shape.rms_norm_eps)
        layer.attn_hyper_connection = self._make_connection(fields)
        if self.layer_types[index] == "full_attention":
            layer.self_attn = Qwen4Attention(shape, kernels, rotary, _index_spec(fields, shape))
        else:
            gate = "sigmoid" if fields.get("output_gate_type") == "sigmoid" else "silu"
            own = replace(delta_net_shape(fields), gate=gate)
            layer.linear_attn = GatedDeltaNet(kernels, shape.hidden_size, own, shape.rms_norm_eps)
        layer.mlp_hyper_connection = self._make_connection(fields)
        layer.mlp = make_mlp(fields, shape, kernels, index)
        return layer

    def own_name(self, stored: str) -> str | None:
        is_derived = stored.endswith(("ngram_heads_vocab_sizes", "ngram_heads_offsets"))
        return None if is_derived else super().own_name(stored)

    def _make_connection(self, fields: dict[str, Any], *, writes: bool = True) -> HyperConnection:
        sizes = size(fields, "hc_count"), self.shape.hidden_size, size(fields, "hc_lowrank")
        return HyperConnection(self.kernels, *sizes, self.shape.rms_norm_eps, writes=writes)


class Qwen4Model(LlamaModel):
    hyper_connection_mixer: HyperConnection

    def forward(self, batch: ForwardBatch) -> Tensor:
        mixer, streams = self.hyper_connection_mixer, batch.stream
        if streams is None:
            x = self.embed(batch.token_ids) if batch.embeds is None else batch.embeds
            streams = self.kernels.add_to_streams(None, x[:, None], mixer.count)
        for layer in self.stage.layers:
            streams = layer(streams, batch)
        return mixer.read(streams)[0] if self.stage.is_last else streams


class Qwen4Layer(nn.Module):
    """`make_layer` adds its parts."""

    ple: NGramLayer | None
    attn_hyper_connection: HyperConnection
    mlp_hyper_connection: HyperConnection
    self_attn: nn.Module | None
    linear_attn: nn.Module
    mlp: nn.Module

    def __init__(self) -> None:
        super().__init__()
        self.ple = self.self_attn = None

    def forward(self, streams: Tensor, batch: ForwardBatch) -> Tensor:
        """`streams` is float32 [T, streams * hidden]."""
        if self.ple:
            streams = self.ple.add_to(streams, batch)
        x, gates = self.attn_hyper_connection.read(streams)
        x = (self.self_attn or self.linear_attn)(x, batch)
        streams = self.attn_hyper_connection.write(streams, x, gates)
        x, gates = self.mlp_hyper_connection.read(streams)
        return self.mlp_hyper_connection.write(streams, self.mlp(x), gates)


class Qwen4Attention(GatedAttention):
    def __init__(
        self, shape: DecoderShape, kernels: Kernels, rotary: Rotary, index: IndexSpec
    ) -> None:
        super().__init__(shape, kernels, rotary)
        self.indexer = Indexer(kernels, shape.hidden_size, index, shape.rms_norm_eps)
        dense = self.attn
        del self.attn  # a shared module is named after its first owner, which must be this one
        self.attn = SparseAttention(dense, self.indexer, self.q_norm, self.k_norm)

    def forward(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        heads, count = self.qkv_proj(x).unflatten(1, (-1, self.head_dim)), self.heads[0]
        index_qk = self.indexer.index_qk_proj(x).unflatten(1, (-1, self.indexer.spec.dim))
        out = self.attn(heads[:, count:], index_qk, None, batch)
        return self.o_proj(self.kernels.gate(out, heads[:, :count].flatten(1), "sigmoid"))


def _index_spec(fields: dict[str, Any], shape: DecoderShape) -> IndexSpec:
    require(fields, "indexer_kv_heads", 1)
    heads, dim, budget, ratio = (
        size(fields, f"indexer_{name}")
        for name in ("n_heads", "head_dim", "budget", "compress_ratio")
    )
    rotary_dim = int(shape.head_dim * shape.rope_parameters["partial_rotary_factor"])
    if budget % ratio or dim < rotary_dim:
        raise ConfigError(
            f"The model's indexer_budget ({budget}) must be a multiple of its "
            f"indexer_compress_ratio ({ratio}), and its indexer_head_dim ({dim}) at least its "
            f"{rotary_dim} rotary dimensions. Fix config.json."
        )
    return IndexSpec(heads, dim, ratio, budget // ratio)


def _ngram_shape(fields: dict[str, Any], index: int) -> NGramShape | None:
    numbers = fields.get("ple_layer_ids") or []  # they count from 1
    if not isinstance(numbers, list) or not all(isinstance(n, int) and n > 0 for n in numbers):
        raise ConfigError(f"The model's ple_layer_ids cannot be {numbers!r}. Fix config.json.")
    if index + 1 not in numbers:
        return None
    longest, conv_width = size(fields, "ngram_size", 3), size(fields, "ple_conv_kernel_size", 4)
    heads = (longest - 1) * size(fields, "heads_per_ngram", 8)
    width = size(fields, "ple_embed_dim", size(fields, "hidden_size"))
    eos = (fields.get("text_config") or fields).get("eos_token_id")  # not the outer model's
    eos = eos[0] if isinstance(eos, list) and eos else eos
    if not heads or width % heads or (conv_width - 1) * longest >= MAX_CONV_WIDTH:
        raise ConfigError(
            f"The model's ple_embed_dim ({width}) must be a multiple of its {heads} n-gram heads, "
            f"and their convolution must span at most {MAX_CONV_WIDTH} tokens. Fix config.json."
        )
    if not isinstance(eos, int):
        raise ConfigError("The model's n-gram embeddings need its eos_token_id. Fix config.json.")
    # Every head of every layer hashes to the next prime number of rows.
    primes = filter(_is_prime, itertools.count(size(fields, "ngram_vocab_size_base", 20_000_000)))
    place = sorted(set(numbers)).index(index + 1)
    head_rows = tuple(itertools.islice(primes, place * heads, (place + 1) * heads))
    rows = sum(head_rows) + -sum(head_rows) % size(
        fields, "make_ngram_vocab_size_divisible_by", 128
    )
    seed = int(number(fields, "seed", 1234)) + 10007 * place
    multipliers = _hash_multipliers(seed, longest, size(fields, "vocab_size"))
    return NGramShape(longest, head_rows, rows, multipliers, width, conv_width, eos)


def _hash_multipliers(seed: int, count: int, vocab_size: int) -> tuple[int, ...]:
    """Odd, and small enough that the product with a token id fits in an int64."""
    states = [(seed + _SPLITMIX_STEP * i) % 2**64 for i in range(1, count + 1)]
    bound = (2**63 - 1) // vocab_size // 2
    return tuple(2 * (n % bound) + 1 for n in splitmix64(np.array(states, np.uint64)).tolist())


def _is_prime(n: int) -> bool:
    return n > 1 and all(n % divisor for divisor in range(2, math.isqrt(n) + 1))
