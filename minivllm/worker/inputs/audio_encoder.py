"""AudioEncoder: runs an encoder-decoder model's encoder, and writes the cross-attention KV."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from minivllm.kernels.step_layout import StepLayout
from minivllm.kernels.transfer import Transfer
from minivllm.kernels.types import ForwardBatch
from minivllm.layers.cached import cached_layers
from minivllm.protocol.cache import KVCacheSpec
from minivllm.protocol.step import SchedulerOutput


class AudioEncoder:
    """Owns the cross-attention block tables. The encoder runs eagerly, one clip at a time."""

    def __init__(self, model: Any, spec: KVCacheSpec, num_slots: int, transfer: Transfer) -> None:
        self._model, self._spec, self._transfer = model, spec, transfer
        self._host_tables = np.zeros((num_slots, spec.cross_blocks), np.int32)
        self._tables = transfer.zeros((1, *self._host_tables.shape))
        self._lengths = transfer.zeros((num_slots,)).fill_(spec.cross_tokens)
        for layer in cached_layers(model):
            if layer.cache_group.kind == "cross":
                layer.block_tables, layer.seq_lens = self._tables, self._lengths

    def prepare(self, step: SchedulerOutput, layout: StepLayout) -> None:
        for slot, table, is_filled in step.cross_tables:
            self._host_tables[slot] = table
            self._transfer.write(self._tables[0, slot], self._host_tables[slot])
            if not is_filled:
                (clip,) = next(each.request.media for each in step.admitted if each.slot == slot)
                self._encode(slot, clip.arrays["features"].numpy())

    def warm_up(self) -> None:
        """Encode a dummy clip. This overwrites KV, so call it only while the cache is empty."""
        self._encode(0, np.zeros(self._model.features_shape, np.float32))

    def _encode(self, slot: int, features: NDArray[np.float32]) -> None:
        count, size = self._spec.cross_tokens, self._spec.block_size
        indices = np.arange(count, dtype=np.int32)
        places = self._host_tables[slot, indices // size] * size + indices % size
        bounds = np.array([0, count], np.int32)
        columns = indices, np.zeros_like(indices), bounds, np.array([slot], np.int32), places
        ids, positions, query_start, slots, mapping = self._transfer.upload_all(*columns)
        requests = query_start, self._lengths[:1], slots, self._tables
        batch = ForwardBatch(ids, positions, *requests, mapping[None], count)
        self._model.encode(self._transfer.upload(features), batch)
