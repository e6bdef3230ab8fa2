"""LFM2's gated short convolution. Its whole state is its last few inputs."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from minivllm.kernels.reference import Kernels
from minivllm.kernels.types import ForwardBatch
from minivllm.layers.cached import RecurrentLayer, TensorShape
from minivllm.layers.causal_conv import CausalConv
from minivllm.layers.linear import Linear
from minivllm.layers.parallel import RowParallelLinear
from minivllm.layers.weights import Weight, WeightedLayer


class ShortConv(nn.Module):
    """Tensor parallelism divides the channels."""

    def __init__(self, kernels: Kernels, hidden_size: int, width: int, *, bias: bool) -> None:
        super().__init__()
        own, parts = kernels.ranks.share(hidden_size), dict.fromkeys("bcx", hidden_size)
        self.in_proj = Linear(
            kernels, hidden_size, parts, bias=bias, stored_fused=True, rows=[own] * 3
        )
        conv = CausalConv(kernels, width, hidden_size, [own], bias=bias, silu=False)
        self.conv = GatedConv(kernels, conv, len(own))
        self.out_proj = RowParallelLinear(kernels, hidden_size, hidden_size, bias=bias)

    def forward(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        return self.out_proj(self.conv(*self.in_proj(x).chunk(3, dim=1), batch))


class GatedConv(RecurrentLayer, WeightedLayer):
    """The part that mixes tokens: c * conv(b * x)."""

    def __init__(self, kernels: Kernels, conv: CausalConv, channels: int) -> None:
        super().__init__()
        self.kernels, self.conv, self.out_features = kernels, conv, channels

    def run(self, b: Tensor, c: Tensor, x: Tensor, batch: ForwardBatch) -> Tensor:
        x = self.conv(self.kernels.gate(x, b, "identity"), self.cache, batch)
        return self.kernels.gate(x, c, "identity")

    def state_shapes(self, max_drafts: int) -> tuple[TensorShape, TensorShape, TensorShape]:
        """A rejected draft token's row of the ring is overwritten, so nothing needs a replay."""
        empty = (0,), torch.float32
        return self.conv.ring_shape(max_drafts), empty, empty

    def weights(self, path: str) -> dict[str, Weight]:
        return self.conv.weights(path)
