"""CachedLayer: a layer that mixes tokens, and so keeps a cache for each request between steps."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from minivllm.kernels.types import ForwardBatch, StateCache
from minivllm.protocol.cache import RECURRENT, CacheGroup

TensorShape = tuple[tuple[int, ...], torch.dtype]


class CachedLayer(nn.Module):
    """It declares its kind of cache, and the runner gives it the memory."""

    cache_group: CacheGroup
    out_features: int
    is_held = True  # whether this pipeline stage holds the layer
    # Under torch.compile, a custom op that calls `run`, so that the compiler does not trace it.
    opaque_op: Callable[[Tensor, Tensor | None, Tensor | None], Tensor] | None = None

    def forward(self, a: Tensor, b: Tensor | None, c: Tensor | None, batch: ForwardBatch) -> Tensor:
        return self.opaque_op(a, b, c) if self.opaque_op else self.run(a, b, c, batch)

    def run(self, a: Tensor, b: Any, c: Any, batch: ForwardBatch, /) -> Tensor:
        """Update the cache from the layer's three inputs, and return [T, out_features].

        The inputs are tensors, or None for those of b and c that a layer does without.
        """
        raise NotImplementedError


class RecurrentLayer(CachedLayer):
    cache_group = RECURRENT
    cache: StateCache

    def state_shapes(self, max_drafts: int) -> tuple[TensorShape, TensorShape, TensorShape]:
        """One slot's `conv`, `state` and `draft_log`. See StateCache."""
        raise NotImplementedError


def cached_layers(model: nn.Module) -> list[CachedLayer]:
    return [module for module in model.modules() if isinstance(module, CachedLayer)]
