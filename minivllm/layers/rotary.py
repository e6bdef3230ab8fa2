"""Rotary position embedding: the table of cosines and sines, for each kind of scaling."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from minivllm.protocol.errors import ConfigError

Frequencies = NDArray[np.float32]


class Rotary(nn.Module):
    """One per model. `parameters` is the config's rope_parameters."""

    cos_sin: torch.Tensor  # [positions, head_dim]: the cosines, then the sines

    def __init__(self, device: torch.device, head_dim: int, parameters: dict[str, Any]) -> None:
        super().__init__()
        self.device = device
        kind = parameters["rope_type"]
        if kind not in _SCALINGS:
            raise ConfigError(
                f"The rotary scaling {kind!r} is not supported. Supported: {', '.join(_SCALINGS)}."
            )
        if parameters.get("partial_rotary_factor", 1) != 1:
            raise ConfigError("partial_rotary_factor is not supported for this architecture.")
        if head_dim % 2:
            raise ConfigError(f"Rotary embedding turns pairs, so head_dim cannot be {head_dim}.")
        try:
            theta = np.float32(parameters.get("rope_theta", 10000))
            # In float32, as the model was trained: exact angles would be further from its own.
            exponents = np.arange(0, head_dim, 2, dtype=np.float32) / np.float32(head_dim)
            plain: Frequencies = np.reciprocal(theta**exponents)
            self.frequencies = _SCALINGS[kind](plain, parameters).astype(np.float32)
        except (KeyError, TypeError, ValueError) as error:
            raise ConfigError(
                f"The rotary settings {parameters} lack or misstate a field: {error}. "
                "Mend config.json, or pass --hf-overrides."
            ) from error

    def set_max_length(self, length: int) -> None:
        angles = np.outer(np.arange(length, dtype=np.float32), self.frequencies)
        table = np.concatenate([np.cos(angles), np.sin(angles)], axis=1)
        self.cos_sin = torch.from_numpy(table).to(self.device)


def _llama3(frequencies: Frequencies, parameters: dict[str, Any]) -> Frequencies:
    """Slow the dimensions that turned only a few times in the original context."""
    turns = frequencies * (parameters["original_max_position_embeddings"] / (2 * math.pi))
    low, high = parameters["low_freq_factor"], parameters["high_freq_factor"]
    kept = np.clip((turns - low) / (high - low), 0, 1) if high > low else turns >= low
    return frequencies * (kept + (1 - kept) / parameters["factor"])


_SCALINGS: dict[str, Callable[[Frequencies, dict[str, Any]], Frequencies]] = {
    "default": lambda frequencies, _: frequencies,
    "linear": lambda frequencies, parameters: frequencies / parameters["factor"],
    "llama3": _llama3,
}
