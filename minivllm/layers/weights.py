"""How a layer says which checkpoint tensors it needs, and where they go."""

from __future__ import annotations

import abc
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn


@dataclass(frozen=True)
class Weight:
    """One tensor of a checkpoint. A matrix's rows come as a Tensor, or as QuantizedRows."""

    shape: tuple[int, ...]
    write: Callable[[int, Any], None]  # stores some of its rows, given the first one's index
    is_gain: bool = False  # multiplies its input, so its neutral value is 1
    transposed: bool = False  # the checkpoint holds a matrix the other way round
    is_integer: bool = False
    spans: Sequence[range] | None = None  # the rows that `write` keeps, if it may drop some


class WeightedLayer(nn.Module, abc.ABC):
    @abc.abstractmethod
    def weights(self, path: str) -> dict[str, Weight]:
        """By checkpoint name, for a layer that has this dotted path in its model."""


def vector_weight(vector: Tensor, *, is_gain: bool = False) -> Weight:
    def write(start: int, values: Tensor) -> None:
        vector[start : start + len(values)].copy_(values)

    return Weight(tuple(vector.shape), write, is_gain)
