"""The dense feed-forward blocks."""

from __future__ import annotations

from torch import Tensor, nn

from minivllm.kernels.reference import Kernels
from minivllm.layers.linear import Linear
from minivllm.layers.parallel import RowParallelLinear


class GatedMLP(nn.Module):
    """`stored_fused` is for a checkpoint that holds gate and up as one matrix.

    `names` are the checkpoint's for the gate, up and down projections.
    """

    def __init__(
        self,
        kernels: Kernels,
        hidden_size: int,
        inner_size: int,
        *,
        bias: bool,
        activation: str = "silu",
        stored_fused: bool = False,
        names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
    ) -> None:
        super().__init__()
        self.kernels = kernels
        self.activation = activation
        parts, self._down_name = dict.fromkeys(names[:2], inner_size), names[2]
        rows = [kernels.ranks.share(inner_size)] * 2
        self.gate_up_proj = Linear(
            kernels, hidden_size, parts, bias=bias, stored_fused=stored_fused, rows=rows
        )
        self.add_module(names[2], RowParallelLinear(kernels, inner_size, hidden_size, bias=bias))

    def forward(self, x: Tensor) -> Tensor:
        x, down_proj = self.gate_up_proj(x), getattr(self, self._down_name)
        if self.activation == "silu":
            return down_proj(self.kernels.silu_and_mul(x))
        return down_proj(self.kernels.activate(x, self.activation, gated=True))


class UngatedMLP(nn.Module):
    def __init__(
        self, kernels: Kernels, hidden_size: int, inner_size: int, *, bias: bool, activation: str
    ) -> None:
        super().__init__()
        self.kernels = kernels
        self.activation = activation
        rows = [kernels.ranks.share(inner_size)]
        self.up_proj = Linear(kernels, hidden_size, inner_size, bias=bias, rows=rows)
        self.down_proj = RowParallelLinear(kernels, inner_size, hidden_size, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(self.kernels.activate(self.up_proj(x), self.activation))
