"""RMSNorm and LayerNorm. Their weights and the residual stream are float32 in every dtype."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from minivllm.kernels.reference import Kernels
from minivllm.layers.weights import Weight, WeightedLayer, vector_weight


class RMSNorm(WeightedLayer):
    """The norm weight is the checkpoint's value plus `offset` (1 for Gemma), times `scale`."""

    def __init__(
        self, kernels: Kernels, size: int, eps: float, offset: float = 0, scale: float = 1
    ) -> None:
        super().__init__()
        self.kernels = kernels
        self.eps = eps
        self.offset = offset
        self.scale = scale
        self.weight = torch.empty(size, dtype=torch.float32, device=kernels.device)

    def forward(self, x: Tensor) -> Tensor:
        return self.kernels.rms_norm(x, self.weight, self.eps)

    def add(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        """Add x to the residual stream. Returns the normalized sum and the new residual."""
        return self.kernels.add_rms_norm(x, residual, self.weight, self.eps)

    def weights(self, path: str) -> dict[str, Weight]:
        def write(start: int, values: Tensor) -> None:
            rows = self.weight[start : start + len(values)]
            rows.copy_(values).add_(self.offset).mul_(self.scale)

        return {f"{path}.weight": Weight(tuple(self.weight.shape), write, not self.offset)}


class UnweightedRMSNorm(nn.Module):
    def __init__(self, kernels: Kernels, size: int, eps: float) -> None:
        super().__init__()
        self.kernels = kernels
        self.eps = eps
        self._ones = torch.ones(size, dtype=torch.float32, device=kernels.device)

    def forward(self, x: Tensor) -> Tensor:
        return self.kernels.rms_norm(x, self._ones, self.eps)


class LayerScale(WeightedLayer):
    """Multiplies the residual stream by one learned number.

    The number stays in a tensor, so that a captured graph sees a weight update. The kernel is
    RMSNorm's: beside an eps of 2^80 the mean square rounds away, so it divides by exactly 2^40.
    """

    _DIVISOR = 2.0**40

    def __init__(self, kernels: Kernels, size: int) -> None:
        super().__init__()
        self.kernels = kernels
        self.weight = torch.empty(size, dtype=torch.float32, device=kernels.device)

    def forward(self, x: Tensor, residual: Tensor) -> Tensor:
        """(x + residual) * the number, in the model's dtype. It may overwrite `residual`."""
        return self.kernels.add_rms_norm(x, residual, self.weight, self._DIVISOR**2)[0]

    def weights(self, path: str) -> dict[str, Weight]:
        def write(start: int, value: Tensor) -> None:
            self.weight.copy_(value).mul_(self._DIVISOR)

        return {path: Weight((1,), write, is_norm_weight=True)}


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
