"""Gated DeltaNet: linear attention, which keeps a matrix for each head in place of a KV cache."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from minivllm.kernels.reference import Kernels
from minivllm.kernels.types import DeltaRuleSpec, ForwardBatch
from minivllm.layers.cached import RecurrentLayer, TensorShape
from minivllm.layers.causal_conv import CausalConv
from minivllm.layers.linear import ExactLinear, Linear
from minivllm.layers.norm import RMSNorm
from minivllm.layers.parallel import RowParallelLinear
from minivllm.layers.weights import Weight, WeightedLayer, rows_by_part, sharded_weight
from minivllm.protocol.errors import ConfigError


@dataclass(frozen=True)
class DeltaNetShape:
    """Unsharded sizes. Each key head serves as many consecutive value heads."""

    num_key_heads: int
    num_value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int
    # Qwen3-Next stores q, k, v and z as one matrix, and b and a as another, by key head.
    is_interleaved: bool = False
    gate: str = "silu"  # the activation of the output gate


class GatedDeltaNet(nn.Module):
    """Tensor parallelism divides the key heads, each with its value heads."""

    def __init__(
        self, kernels: Kernels, hidden_size: int, shape: DeltaNetShape, eps: float
    ) -> None:
        super().__init__()
        self.kernels, self.gate = kernels, shape.gate
        count, group = shape.num_key_heads, shape.num_value_heads // shape.num_key_heads
        if count % kernels.ranks.tp_size:
            raise ConfigError(
                f"--tensor-parallel-size {kernels.ranks.tp_size} cannot divide the model's {count} "
                "linear attention key heads. Choose a divisor, or use --pipeline-parallel-size."
            )
        own = kernels.ranks.share(count, unit=1)
        keys, values = shape.key_dim, group * shape.value_dim  # the widths of one key head

        def rows(*widths: int) -> list[range]:
            """This rank's rows of a matrix with parts of these widths for each key head."""
            if not shape.is_interleaved:
                return rows_by_part(count, own, widths)
            parts = zip(itertools.accumulate(widths, initial=0), widths, strict=False)
            spans = ((head * sum(widths) + at, n) for at, n in parts for head in own)
            return [range(start, start + n) for start, n in spans]

        qkv, z, b = count * (2 * keys + values), count * values, count * group
        if shape.is_interleaved:
            self.in_proj_qkvz = Linear(kernels, hidden_size, qkv + z, bias=False)
            self.in_proj_ba = ExactLinear(kernels, hidden_size, 2 * b, bias=False)
            shards = [rows(keys, keys, values, values)], [rows(group, group)]
        else:
            parts = {"in_proj_qkv": qkv, "in_proj_z": z}, {"in_proj_b": b, "in_proj_a": b}
            self.in_proj_qkvz = Linear(kernels, hidden_size, parts[0], bias=False)
            self.in_proj_ba = ExactLinear(kernels, hidden_size, parts[1], bias=False)
            shards = [rows(keys, keys, values), rows(values)], [rows(group), rows(group)]
        self.in_proj_qkvz.keep(shards[0], range(hidden_size))
        self.in_proj_ba.keep(shards[1], range(hidden_size))
        self.recurrence = DeltaRule(kernels, shape, own)
        self.norm = RMSNorm(kernels, shape.value_dim, eps)
        self.out_proj = RowParallelLinear(kernels, z, hidden_size, values, bias=False)

    def forward(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        spec = self.recurrence.spec
        qkv, z = self.in_proj_qkvz(x).split([spec.qkv_width, self.recurrence.out_features], dim=1)
        b, a = self.in_proj_ba(x).chunk(2, dim=1)
        out = self.recurrence(qkv, b, a, batch).unflatten(1, (-1, spec.value_dim))
        return self.out_proj(self.kernels.gate(self.norm(out).flatten(1), z, self.gate))


class DeltaRule(RecurrentLayer, WeightedLayer):
    """The part that mixes tokens: a short causal convolution, and then the gated delta rule."""

    def __init__(self, kernels: Kernels, shape: DeltaNetShape, key_heads: range) -> None:
        super().__init__()
        self.kernels, self._num_heads = kernels, shape.num_value_heads
        count, group = shape.num_key_heads, shape.num_value_heads // shape.num_key_heads
        self._heads, heads = rows_by_part(count, key_heads, [group]), len(key_heads) * group
        a_log, dt_bias = (
            torch.empty(heads, dtype=torch.float32, device=kernels.device) for _ in range(2)
        )
        dims = shape.key_dim, shape.value_dim
        self.spec = DeltaRuleSpec(len(key_heads), heads, *dims, a_log, dt_bias)
        widths = shape.key_dim, shape.key_dim, group * shape.value_dim
        channels = count * sum(widths), rows_by_part(count, key_heads, widths)
        self.conv = CausalConv(kernels, shape.conv_width, *channels)
        self.out_features = heads * shape.value_dim

    def run(self, qkv: Tensor, b: Tensor, a: Tensor, batch: ForwardBatch) -> Tensor:
        qkv = self.conv(qkv, self.cache, batch)
        return self.kernels.gated_delta_rule(qkv, b, a, self.cache, batch, self.spec).flatten(1)

    def state_shapes(self, max_drafts: int) -> tuple[TensorShape, TensorShape, TensorShape]:
        spec, dtype = self.spec, self.kernels.dtype
        return (
            self.conv.ring_shape(max_drafts),
            (self.kernels.state_shape(spec), torch.float32),
            ((2 * max_drafts + 1, spec.qkv_width + 2 * spec.num_value_heads), dtype),
        )

    def weights(self, path: str) -> dict[str, Weight]:
        parent = path.rpartition(".")[0]
        return self.conv.weights(f"{parent}.conv1d") | {
            f"{parent}.A_log": sharded_weight(self.spec.a_log, self._num_heads, self._heads),
            f"{parent}.dt_bias": sharded_weight(self.spec.dt_bias, self._num_heads, self._heads),
        }
