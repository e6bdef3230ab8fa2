"""Stage: the decoder layers that one pipeline-parallel rank runs; all, without a pipeline."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from minivllm.config.sharding import stage_layers
from minivllm.kernels.reference import Kernels
from minivllm.kernels.types import ForwardBatch
from minivllm.layers.cached import CachedLayer
from minivllm.layers.linear import Embedding, Linear


class Stage:
    """The layers of other pipeline stages stay in the model, without weights or KV cache.

    So every rank validates a checkpoint, a weight update or an adapter against the whole model, and
    all ranks find the same KV cache groups.
    """

    def __init__(self, kernels: Kernels, layers: nn.ModuleList, hidden_size: int) -> None:
        ranks, self._all = kernels.ranks, layers
        own = stage_layers(len(layers), ranks.pp_size, ranks.layer_partition)[ranks.pp_rank]
        self.layers = list(layers)[own.start : own.stop]
        self.is_first, self.is_last = ranks.is_first_stage, ranks.is_last_stage
        self._zeros = torch.zeros(1, hidden_size, dtype=kernels.dtype, device=kernels.device)

    def resume(self, batch: ForwardBatch) -> tuple[Tensor, Tensor | None]:
        """The (x, residual) for this stage's first layer: zeros, and the previous stage's sum."""
        assert batch.stream is not None
        return self._zeros.expand(batch.stream.shape[0], -1), batch.stream

    def output(self, normed: Tensor, stream: Tensor) -> Tensor:
        return normed if self.is_last else stream

    def trim(self, model: nn.Module, *, has_logits: bool) -> None:
        """Drop the matrices that only other stages use. Call this before they are allocated."""
        own = self.layers
        others = {part for layer in self._all if layer not in own for part in layer.modules()}
        paths = list(model.named_modules(remove_duplicate=False))
        heads = {part for path, part in paths if path == "lm_head"}
        inputs = {
            part
            for path, part in paths
            if path.startswith("tower.") or (isinstance(part, Embedding) and path != "lm_head")
        }
        used = inputs if self.is_first else set()
        used = used | heads if self.is_last and has_logits else used
        for part in others | ((inputs | heads) - used):
            if isinstance(part, Linear):
                part.keep([[] for _ in part.rows], part.columns)
            elif isinstance(part, CachedLayer):
                part.is_held = False
