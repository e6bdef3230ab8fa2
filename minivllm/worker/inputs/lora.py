"""LoRASlots: the adapters on the device, and the mapping from a step's tokens to adapters.

The scheduler assigns each adapter its slot. Slots and tiles (groups of tokens that share an
adapter) have fixed addresses, so one captured graph serves every mix of adapters.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from minivllm.config import LoRAConfig
from minivllm.config.units import format_bytes
from minivllm.kernels.reference import Kernels
from minivllm.kernels.step_layout import StepLayout
from minivllm.kernels.transfer import Transfer
from minivllm.kernels.types import LoRALayer
from minivllm.layers.linear import Embedding, Linear
from minivllm.models.causal_lm import CausalLM
from minivllm.protocol.core import EngineInfo
from minivllm.protocol.errors import ConfigError
from minivllm.protocol.lora import ENTRY_WORDS, RANK_STEP, TILE_TOKENS, padded, table_bytes
from minivllm.protocol.step import SchedulerOutput
from minivllm.worker.inputs.lora_share import AdapterShard, ShardSpec

_BASE = -1  # the adapter slot of a request that uses the base model
_Piece = tuple[int, Callable[[Tensor], None]]  # an adapter piece: (length in words, copy function)


class _Target(NamedTuple):
    layer: Linear
    parts: dict[str, ShardSpec]  # the checkpoint layers that are fused into the target layer
    is_head: bool = False

    @classmethod
    def of(cls, path: str, layer: Linear) -> _Target:
        depth, width = layer.in_features, layer.out_features
        if not isinstance(layer, Embedding):
            parts = zip(layer.parts(path).items(), layer.rows, strict=True)
            cuts = {name: ShardSpec(depth, n, layer.columns, rows) for (name, n), rows in parts}
            return cls(layer, cuts)
        is_head = path.rpartition(".")[2] in ("lm_head", "embed_out")
        depth, width = (depth, width) if is_head else (width, depth)
        cut = ShardSpec(depth, width, range(depth), [range(width)] if layer.is_held else [])
        return cls(layer, {path: cut}, is_head)


class LoRASlots:
    def __init__(
        self, config: LoRAConfig, model: CausalLM, kernels: Kernels, transfer: Transfer
    ) -> None:
        self._config, self._dtype, self._transfer = config, kernels.dtype, transfer
        self._layers = [
            _Target.of(path, layer)
            # Duplicate modules are kept, because an adapter may target a tied LM head.
            for path, layer in model.named_modules(remove_duplicate=False)
            if isinstance(layer, Linear) and layer.takes_lora
        ]
        cuts = {name: cut for target in self._layers for name, cut in target.parts.items()}
        self.targets = {name: (cut.depth, cut.width) for name, cut in cuts.items()}
        sizes = [cut.own_size for cut in cuts.values()]
        is_whole = all(cut.is_whole for cut in cuts.values())
        self._shard = None if is_whole else AdapterShard([*cuts.values()], self._dtype.itemsize)
        self._head: tuple[Embedding, LoRALayer] | None = None
        self._with_head: set[str] = set()  # digests of the adapters that target the LM head
        self._is_cold = True
        self._num_tiles = 0
        self._on_host: dict[str, dict[int, _Piece]] = {}  # adapter digest -> offset -> piece
        self._rank = padded(config.max_lora_rank, RANK_STEP)
        elements = self._rank * sum(padded(k) + padded(n) for k, n in sizes)
        self._slot_bytes = table_bytes(len(self.targets)) + elements * self._dtype.itemsize
        self.num_bytes = config.max_loras * self._slot_bytes

    def prepare(self, step: SchedulerOutput, layout: StepLayout) -> None:
        """Load adapters into reassigned slots, and group the step's tokens into tiles."""
        for admitted in step.admitted:
            self._slot_of_request[admitted.slot] = _BASE
        for request, slot, digest in step.adapters:
            self._slot_of_request[request] = slot
            if self._digests[slot] != digest:
                self._digests[slot] = None  # Ctrl-C during the copy must leave the slot invalid
                for start, (length, write) in self._on_host[digest].items():
                    write(self._words[slot, start : start + length])
                self._digests[slot] = digest
        slots = self._slot_of_request[layout.slots].repeat(np.diff(layout.query_start))
        tiles = make_tiles(slots, 1 + self._num_tiles)  # the last step's tiles are overwritten too
        self._num_tiles = len(tiles) - 1  # an interrupted write leaves at most this many tiles
        self._transfer.write(self._tiles[: len(tiles)], tiles)
        self._num_tiles = int(np.count_nonzero(tiles[:, 1]))

    def prepare_head(self, requests: np.ndarray) -> None:
        """Set up the LM head's LoRA for rows of these request slots, or skip it if unused."""
        if self._head is None:
            return
        layer, lora = self._head
        layer.head_lora = None
        # The first call is a GPU's warm-up, which must compile the LM head's LoRA kernels.
        if self._is_cold or not self._with_head.isdisjoint(self._digests):
            tiles = make_tiles(self._slot_of_request[requests], 1)
            layer.head_lora = replace(lora, tiles=self._transfer.upload(tiles))
        self._is_cold = False

    def add(self, digest: str, start: int, pieces: Iterable[Any]) -> None:
        """Store a packed adapter's bytes from offset `start`. A piece may be sent twice."""
        if self._shard:
            pieces = () if digest in self._on_host else self._shard.add(digest, start, pieces)
            start = 0
        for piece in pieces:
            words = np.frombuffer(piece, np.int32)
            if not start and self._head and words[ENTRY_WORDS * self._head[1].first_entry]:
                self._with_head.add(digest)
            write = self._transfer.prepare_write(words)
            self._on_host.setdefault(digest, {})[start // 4] = len(words), write
            start += words.nbytes

    def remove(self, digests: Iterable[str]) -> None:
        for digest in digests:
            self._on_host.pop(digest, None)
            self._with_head.discard(digest)
            if self._shard:
                self._shard.arriving.pop(digest, None)

    def allocate(self, info: EngineInfo) -> None:
        """Allocate the slots. On a CPU, pages are committed only as adapters fill them."""
        num_slots, transfer = self._config.max_loras, self._transfer
        if not hasattr(self, "_words"):  # on a GPU, the profiling run has allocated the slots
            try:
                words = transfer.zeros((self.num_bytes // 4 + 16,))
            except (MemoryError, torch.OutOfMemoryError) as error:
                raise ConfigError(
                    f"There is too little memory: the adapters' slots need "
                    f"{format_bytes(self.num_bytes)}. Lower --max-loras or --max-lora-rank."
                ) from error
            start = -words.data_ptr() % 64 // 4
            self._words = words[start : start + self.num_bytes // 4].view(num_slots, -1)
        self._digests: list[str | None] = [None] * num_slots
        self._slot_of_request = np.full(info.max_num_seqs, _BASE, np.int32)
        most_tiles = info.max_num_batched_tokens // TILE_TOKENS + num_slots
        self._tiles, self._num_tiles = transfer.zeros((most_tiles + 1, 2 + TILE_TOKENS)), 0
        data, first_entry = self._words.view(self._dtype), 0
        for layer, parts, is_head in self._layers:
            sizes = [cut.own_size for cut in parts.values()]
            depth, widths = sizes[0][0], [width for _, width in sizes]
            bounds = transfer.upload(np.array([0, *itertools.accumulate(widths)], np.int32))
            lora = LoRALayer(data, first_entry, depth, widths, bounds, self._rank, self._tiles)
            if is_head and isinstance(layer, Embedding):
                self._head = layer, lora
            else:
                layer.lora = lora
            first_entry += len(parts)


def make_tiles(slots: np.ndarray, min_rows: int) -> np.ndarray:
    """`LoRALayer.tiles` for tokens with these slots, and then at least one empty tile."""
    tokens = np.flatnonzero(slots != _BASE)
    tokens = tokens[np.argsort(slots[tokens], kind="stable")]
    slots = slots[tokens]
    place = (np.arange(len(slots)) - np.searchsorted(slots, slots)) % TILE_TOKENS
    tile = np.cumsum(place == 0) - 1
    counts = np.bincount(tile)
    tiles = np.zeros((max(min_rows, len(counts) + 1), 2 + TILE_TOKENS), np.int32)
    tiles[tile, 0], tiles[: len(counts), 1], tiles[tile, 2 + place] = slots, counts, tokens
    return tiles
