"""RMSNorm and LayerNorm. Their weights and the residual stream are float32 in every dtype."""

from __future__ import annotations

import torch
from torch import Tensor

from minivllm.kernels.reference import Kernels
from minivllm.layers.weights import Weight, WeightedLayer, vector_weight


class RMSNorm(WeightedLayer):
    """The norm weight is the checkpoint's value plus `offset`, which is 1 for Gemma."""

    def __init__(self, kernels: Kernels, size: int, eps: float, offset: float = 0) -> None:
        super().__init__()
        self.kernels = kernels
        self.eps = eps
        self.offset = offset
        self.weight = torch.empty(size, dtype=torch.float32, device=kernels.device)

    def forward(self, x: Tensor) -> Tensor:
        return self.kernels.rms_norm(x, self.weight, self.eps)

    def add(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        """Add x to the residual stream. Returns the normalized sum and the new residual."""
        return self.kernels.add_rms_norm(x, residual, self.weight, self.eps)

    def weights(self, path: str) -> dict[str, Weight]:
        def write(start: int, values: Tensor) -> None:
            self.weight[start : start + len(values)].copy_(values).add_(self.offset)

        return {f"{path}.weight": Weight(tuple(self.weight.shape), write, not self.offset)}


class LayerNorm(WeightedLayer):
    def __init__(self, kernels: Kernels, size: int, eps: float) -> None:
        super().__init__()
        self.kernels = kernels
        self.eps = eps
        self.weight = torch.empty(size, dtype=torch.float32, device=kernels.device)
        self.bias = torch.empty_like(self.weight)

    def add(
        self, x: Tensor, residual: Tensor | None, *, replaces: bool = False
    ) -> tuple[Tensor, Tensor]:
        """As `RMSNorm.add`. With `replaces` (post-norm), the output becomes the new residual."""
        return self.kernels.add_layer_norm(x, residual, self.weight, self.bias, self.eps, replaces)

    def weights(self, path: str) -> dict[str, Weight]:
        norm_weight = vector_weight(self.weight, is_norm_weight=True)
        return {f"{path}.weight": norm_weight, f"{path}.bias": vector_weight(self.bias)}
