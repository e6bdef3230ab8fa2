"""RMSNorm, alone or fused with the residual stream."""

from __future__ import annotations

import torch
from torch import Tensor

from minivllm.kernels.reference import Kernels
from minivllm.layers.weights import Weight, WeightedLayer, vector_weight


class RMSNorm(WeightedLayer):
    def __init__(self, kernels: Kernels, size: int, eps: float) -> None:
        super().__init__()
        self.kernels = kernels
        self.eps = eps
        self.weight = torch.empty(size, dtype=kernels.dtype, device=kernels.device)

    def forward(self, x: Tensor) -> Tensor:
        return self.kernels.rms_norm(x, self.weight, self.eps)

    def add(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        """Add x to the residual stream, which is float32. Returns its norm, and the stream."""
        return self.kernels.add_rms_norm(x, residual, self.weight, self.eps)

    def weights(self, path: str) -> dict[str, Weight]:
        return {f"{path}.weight": vector_weight(self.weight, is_gain=True)}
