"""Mamba2: a state-space layer, which keeps a matrix for each head in place of a KV cache."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from minivllm.kernels.reference import Kernels
from minivllm.kernels.types import ForwardBatch, ScanSpec
from minivllm.layers.cached import RecurrentLayer, TensorShape
from minivllm.layers.causal_conv import CausalConv
from minivllm.layers.linear import Linear
from minivllm.layers.norm import GroupedRMSNorm
from minivllm.layers.parallel import RowParallelLinear
from minivllm.layers.weights import Weight, WeightedLayer, rows_by_part, sharded_weight
from minivllm.protocol.errors import ConfigError


@dataclass(frozen=True)
class Mamba2Shape:
    """Unsharded sizes. A group is consecutive heads, which share B, C and a norm."""

    num_groups: int
    num_heads: int
    state_dim: int
    head_dim: int
    conv_width: int
    conv_bias: bool
    bias: bool  # whether the two projections have one

    @property
    def group_heads(self) -> int:
        return self.num_heads // self.num_groups

    @property
    def group_widths(self) -> tuple[int, int, int]:
        """One group's x, B and C."""
        return self.group_heads * self.head_dim, self.state_dim, self.state_dim


class Mamba2(nn.Module):
    """Tensor parallelism divides the groups."""

    def __init__(self, kernels: Kernels, hidden_size: int, shape: Mamba2Shape, eps: float) -> None:
        super().__init__()
        self.kernels = kernels
        count, inner = shape.num_groups, shape.group_widths[0]
        if count % kernels.ranks.tp_size:
            raise ConfigError(
                f"--tensor-parallel-size {kernels.ranks.tp_size} cannot divide the model's {count} "
                "groups of Mamba heads. Choose a divisor, or use --pipeline-parallel-size."
            )
        own = kernels.ranks.share(count, unit=1)
        widths = inner, *shape.group_widths, shape.group_heads  # z, x, B, C and dt
        self.in_proj = Linear(kernels, hidden_size, count * sum(widths), bias=shape.bias)
        self.in_proj.keep([rows_by_part(count, own, widths)], range(hidden_size))
        self.recurrence = SelectiveScan(kernels, shape, own)
        self.norm = GroupedRMSNorm(kernels, count, inner, own, eps)
        self.out_proj = RowParallelLinear(
            kernels, count * inner, hidden_size, inner, bias=shape.bias
        )

    def forward(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        spec = self.recurrence.spec
        widths = [self.recurrence.out_features, spec.xbc_width, spec.num_heads]
        z, xbc, dt = self.in_proj(x).split(widths, dim=1)
        out = self.recurrence(xbc, dt, None, batch)
        return self.out_proj(self.norm(self.kernels.gate(out, z, "silu")))


class SelectiveScan(RecurrentLayer, WeightedLayer):
    """The part that mixes tokens: a short causal convolution, and then the recurrence."""

    def __init__(self, kernels: Kernels, shape: Mamba2Shape, groups: range) -> None:
        super().__init__()
        self.kernels, self._num_heads = kernels, shape.num_heads
        count, widths = shape.num_groups, shape.group_widths
        self._heads = rows_by_part(count, groups, [shape.group_heads])
        heads = len(groups) * shape.group_heads
        vectors = (torch.empty(heads, dtype=torch.float32, device=kernels.device) for _ in range(3))
        self.spec = ScanSpec(len(groups), heads, shape.state_dim, shape.head_dim, *vectors)
        channels = count * sum(widths), rows_by_part(count, groups, widths)
        self.conv = CausalConv(kernels, shape.conv_width, *channels, bias=shape.conv_bias)
        self.out_features = heads * shape.head_dim

    def run(self, xbc: Tensor, dt: Tensor, _: None, batch: ForwardBatch) -> Tensor:
        xbc = self.conv(xbc, self.cache, batch)
        return self.kernels.selective_scan(xbc, dt, self.cache, batch, self.spec).flatten(1)

    def state_shapes(self, max_drafts: int) -> tuple[TensorShape, TensorShape, TensorShape]:
        spec = self.spec
        return (
            self.conv.ring_shape(max_drafts),
            (self.kernels.state_shape(spec), torch.float32),
            ((2 * max_drafts + 1, spec.xbc_width + spec.num_heads), self.kernels.dtype),
        )

    def weights(self, path: str) -> dict[str, Weight]:
        spec, parent = self.spec, path.rpartition(".")[0]
        vectors = {"A_log": spec.a_log, "dt_bias": spec.dt_bias, "D": spec.skip}
        return self.conv.weights(f"{parent}.conv1d") | {
            f"{parent}.{name}": sharded_weight(vector, self._num_heads, self._heads)
            for name, vector in vectors.items()
        }
