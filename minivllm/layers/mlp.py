"""The gated feed-forward block."""

from __future__ import annotations

from torch import Tensor, nn

from minivllm.kernels.reference import Kernels
from minivllm.layers.linear import Linear


class GatedMLP(nn.Module):
    def __init__(self, kernels: Kernels, hidden_size: int, inner_size: int, *, bias: bool) -> None:
        super().__init__()
        self.kernels = kernels
        parts = {"gate_proj": inner_size, "up_proj": inner_size}
        self.gate_up_proj = Linear(kernels, hidden_size, parts, bias=bias)
        self.down_proj = Linear(kernels, inner_size, hidden_size, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(self.kernels.silu_and_mul(self.gate_up_proj(x)))
