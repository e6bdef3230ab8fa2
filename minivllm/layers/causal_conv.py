"""CausalConv: the short depthwise convolution over time that every recurrent layer has."""

from __future__ import annotations

import torch
from torch import Tensor

from minivllm.kernels.reference import Kernels
from minivllm.kernels.types import ForwardBatch, StateCache
from minivllm.layers.cached import TensorShape
from minivllm.layers.weights import Weight, sharded_weight


class CausalConv:
    """A part of a RecurrentLayer, which passes on its cache and declares the weights."""

    def __init__(
        self,
        kernels: Kernels,
        width: int,
        num_channels: int,
        own: list[range],
        *,
        bias: bool = False,
        silu: bool = True,
        dilation: int = 1,
    ) -> None:
        """This rank keeps the `own` channels, in that order. Dilation adds taps of zero."""
        self._kernels, self._num_channels, self._own, self._silu = kernels, num_channels, own, silu
        channels = sum(map(len, own))
        span, self._dilation = (width - 1) * dilation + 1, dilation
        self._weight = torch.zeros(span, channels, dtype=torch.float32, device=kernels.device)
        self._bias = self._weight.new_empty(channels) if bias else None

    def __call__(self, x: Tensor, cache: StateCache, batch: ForwardBatch) -> Tensor:
        return self._kernels.causal_conv(x, self._weight, cache, batch, self._bias, self._silu)

    def ring_shape(self, max_drafts: int) -> TensorShape:
        """One slot of `StateCache.conv`."""
        width, channels = self._weight.shape
        return (max(1, width - 1 + max_drafts), channels), self._kernels.dtype

    def weights(self, path: str) -> dict[str, Weight]:
        shards = {"weight": self._weight[:: self._dilation].T[:, None]}  # [channels, 1, width]
        if self._bias is not None:
            shards["bias"] = self._bias
        return {
            f"{path}.{name}": sharded_weight(shard, self._num_channels, self._own)
            for name, shard in shards.items()
        }
