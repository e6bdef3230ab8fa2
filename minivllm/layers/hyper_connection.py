"""Hyper-connections: several residual streams, which each block reads and writes through gates."""

from __future__ import annotations

from torch import Tensor, nn

from minivllm.kernels.reference import Kernels
from minivllm.layers.linear import Linear
from minivllm.layers.norm import GroupedRMSNorm


class HyperConnection(nn.Module):
    """It replaces a block's input norm and residual add. Every rank computes all of it."""

    def __init__(
        self, kernels: Kernels, count: int, size: int, rank: int, eps: float, *, writes: bool = True
    ) -> None:
        """`count` streams of `size`. The last one of a model only reads them."""
        super().__init__()
        self.kernels, self.count, self.rank = kernels, count, rank
        self.hc_norm = stream_norm(kernels, count, size, eps)
        outputs = {"input_mix_weight_down": rank} | (
            {"block_inject_weight": count} if writes else {}
        )
        self.down_proj = Linear(kernels, count * size, outputs, bias=False)
        self.input_mix_weight_up = Linear(kernels, rank, count * size, bias=False)

    def read(self, streams: Tensor) -> tuple[Tensor, Tensor]:
        """From float32 [T, count * size], the block's input [T, size] and the gates for `write`."""
        kernels, normed = self.kernels, self.hc_norm(streams)
        down = self.down_proj(normed)
        low = kernels.activate(kernels.scale_and_add(down[:, : self.rank], 1 / self.count), "silu")
        by_stream = (
            x.unflatten(1, (self.count, -1)) for x in (normed, self.input_mix_weight_up(low))
        )
        return kernels.mix_streams(*by_stream), down[:, self.rank :]

    def write(self, streams: Tensor, x: Tensor, gates: Tensor) -> Tensor:
        return self.kernels.add_to_streams(streams, x[:, None], self.count, gates)


def stream_norm(kernels: Kernels, count: int, size: int, eps: float) -> GroupedRMSNorm:
    return GroupedRMSNorm(kernels, count, size, range(count), eps, offset=1)
