"""Hashed n-gram embeddings: a large table that each token's last few token ids look up."""

from __future__ import annotations

import functools
import itertools
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from minivllm.kernels.reference import Kernels
from minivllm.kernels.types import ForwardBatch
from minivllm.layers.cached import RecurrentLayer, TensorShape
from minivllm.layers.causal_conv import CausalConv
from minivllm.layers.hyper_connection import stream_norm
from minivllm.layers.linear import Embedding, Linear
from minivllm.layers.weights import Weight, WeightedLayer, vector_weight


@dataclass(frozen=True)
class NGramShape:
    """There are equally many heads for 2-grams, 3-grams and so on. Each has its own rows."""

    longest: int  # the largest n
    head_rows: tuple[int, ...]  # a prime for each head
    num_rows: int  # of the table, with padding
    multipliers: tuple[int, ...]  # the hash's, from the config's seed; a checkpoint has its own
    width: int  # of all heads together
    conv_width: int
    eos_token_id: int  # an n-gram does not reach past it


class NGramLayer(RecurrentLayer, WeightedLayer):
    """Gates the embeddings into each residual stream, and smooths them with a convolution."""

    def __init__(
        self, kernels: Kernels, shape: NGramShape, count: int, size: int, eps: float
    ) -> None:
        """There are `count` streams of `size`."""
        super().__init__()
        self.kernels, self.count, self.out_features = kernels, count, count * size
        self.ple_embedding = NGramEmbedding(kernels, shape)
        outputs = {"key_proj": count * size, "value_proj": size}
        self.kv_proj = Linear(kernels, shape.width, outputs, bias=False)
        self.norm_key, self.norm_query, self.norm_conv = (
            stream_norm(kernels, count, size, eps) for _ in range(3)
        )
        channels = self.out_features, [range(self.out_features)]
        self.conv = CausalConv(kernels, shape.conv_width, *channels, dilation=shape.longest)

    def add_to(self, streams: Tensor, batch: ForwardBatch) -> Tensor:
        x = self(self.norm_query(streams), None, None, batch)
        return self.kernels.add_to_streams(streams, x.unflatten(1, (self.count, -1)), self.count)

    def run(self, q: Tensor, b: None, c: None, batch: ForwardBatch) -> Tensor:
        kv, by_stream = self.kv_proj(self.ple_embedding(batch)), (self.count, -1)
        k, v = self.norm_key(kv[:, : self.out_features]), kv[:, self.out_features :]
        x = self.kernels.gate_by_match(v, q.unflatten(1, by_stream), k.unflatten(1, by_stream))
        x = x.flatten(1)
        return self.kernels.scale_and_add(self.conv(self.norm_conv(x), self.cache, batch), 1, x)

    def state_shapes(self, max_drafts: int) -> tuple[TensorShape, TensorShape, TensorShape]:
        empty = (0,), torch.float32
        return self.conv.ring_shape(max_drafts), empty, empty

    def weights(self, path: str) -> dict[str, Weight]:
        return self.conv.weights(f"{path}.conv1d")


class NGramEmbedding(WeightedLayer):
    def __init__(self, kernels: Kernels, shape: NGramShape) -> None:
        super().__init__()
        self.kernels, self.shape = kernels, shape
        dim = shape.width // len(shape.head_rows)
        self.ngram_embedding = Embedding(kernels, shape.num_rows, dim)
        self.ngram_embedding.takes_lora = False
        tensor = functools.partial(torch.tensor, dtype=torch.int64, device=kernels.device)
        self._multipliers = tensor(shape.multipliers)
        firsts = [0, *itertools.accumulate(shape.head_rows[:-1])]
        self._sizes, self._firsts = (
            tensor(each).view(shape.longest - 1, -1) for each in (shape.head_rows, firsts)
        )

    def forward(self, batch: ForwardBatch) -> Tensor:
        """[T, width]"""
        rows = self.kernels.allocate((len(batch.positions), self._sizes.numel()), torch.int32)
        self.kernels.with_torch(functools.partial(self._hash, batch), rows, batch.positions)
        return self.ngram_embedding.look_up(rows).flatten(1)

    def _hash(self, batch: ForwardBatch, rows: Tensor, positions: Tensor) -> None:
        """Integer arithmetic, so plain torch is exact on every backend."""
        assert batch.history is not None
        eos = self.shape.eos_token_id
        earlier = positions[:, None] - torch.arange(self.shape.longest, device=rows.device)
        slots = replace(batch, positions=positions).token_slots()
        tokens = batch.history[slots[:, None], earlier.clamp(min=0)].long()  # [T, n], newest first
        is_cut = ((tokens == eos) | (earlier < 0))[:, 1:].cumsum(1) > 0
        terms = tokens[:, 1:].masked_fill(is_cut, eos) * self._multipliers[1:]
        mixed = itertools.accumulate(
            terms.unbind(1), torch.bitwise_xor, initial=tokens[:, 0] * self._multipliers[0]
        )
        hashes = torch.stack([*mixed][1:], dim=1)  # of the 2-gram, the 3-gram and so on
        rows.copy_((hashes[:, :, None] % self._sizes + self._firsts).flatten(1))

    def weights(self, path: str) -> dict[str, Weight]:
        multipliers = replace(vector_weight(self._multipliers), is_integer=True)
        return {f"{path}.layer_multipliers": multipliers}
