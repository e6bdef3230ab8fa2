"""KVCacheLayout: sorts a model's attention layers into KV groups, and gives each its memory."""

from __future__ import annotations

import math

import torch
from torch import Tensor, nn

from minivllm.kernels.reference import Kernels
from minivllm.kernels.types import KVCache
from minivllm.layers.attention import Attention, CrossAttention
from minivllm.protocol.step import KVCacheSpec


class KVCacheLayout:
    """Every group has the same number of layers, so any block can serve any group.

    The i-th layers of all groups share one tensor, in which each reads only its own blocks. A
    layer with smaller heads than the others uses the start of a block. The groups are the whole
    model's on every stage of a pipeline, and a stage spreads its own layers over them.
    """

    def __init__(self, model: nn.Module, kernels: Kernels, block_size: int) -> None:
        self._kernels = kernels
        layers = [module for module in model.modules() if isinstance(module, Attention)]
        for spec in dict.fromkeys(layer.spec for layer in layers):
            kernels.check_attention(spec, block_size)
        shapes = (kernels.kv_block_shape(layer.spec, block_size) for layer in layers)
        self._shape = max(shapes, key=math.prod)
        by_window: dict[int | None, list[Attention]] = {}
        # Cross attention is an extra KV group, whose block table is not in the ForwardBatch.
        cross = [layer for layer in layers if isinstance(layer, CrossAttention)]
        self._cross: list[Attention] = [*cross]
        for layer in layers:
            if layer not in self._cross:
                by_window.setdefault(layer.spec.window, []).append(layer)
        depth = min(map(len, by_window.values()))
        counts = {window: -(-len(alike) // depth) for window, alike in by_window.items()}
        held = {window: [m for m in alike if m.is_held] for window, alike in by_window.items()}
        self._depth = depth = max(-(-len(held[window]) // n) for window, n in counts.items())
        groups = [(window, i) for window, count in counts.items() for i in range(count)]
        self._groups = [held[window][i * depth : (i + 1) * depth] for window, i in groups]
        self.spec = KVCacheSpec(
            block_size=block_size,
            bytes_per_block=self._depth * math.prod(self._shape) * kernels.kv_dtype.itemsize,
            windows=tuple(window for window, _ in groups),
            cross_tokens=cross[0].length if cross else 0,
        )

    def allocate(self, num_blocks: int) -> Tensor:
        """The whole cache, [layers per group, blocks, ...]. Each layer gets a view of it."""
        cache = self._kernels.new_kv_cache(self._depth, num_blocks, self._shape)
        for group, layers in [*enumerate(self._groups), (0, self._cross)]:
            for layer, data in zip(layers, cache, strict=False):
                shape = self._kernels.kv_block_shape(layer.spec, self.spec.block_size)
                own = data.flatten(1)[:, : math.prod(shape)].unflatten(1, shape)
                layer.cache = KVCache(own, self.spec.block_size, group)
        return cache.view(torch.uint8) if cache.itemsize == 1 else cache  # few torch ops accept fp8
