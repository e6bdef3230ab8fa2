"""AdapterShard: slices packed adapters (protocol/lora.py) to one parallel rank's shard."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from minivllm.protocol.lora import ENTRY_WORDS, PANEL, padded, table_bytes


class ShardSpec(NamedTuple):
    """A LoRA target's full size, and the input columns and output rows on this rank."""

    depth: int
    width: int
    columns: range
    rows: Sequence[range]

    @property
    def own_size(self) -> tuple[int, int]:
        return len(self.columns) if self.rows else 0, sum(map(len, self.rows))

    @property
    def is_whole(self) -> bool:
        """Whether the rank holds every column and row, in the checkpoint's order."""
        is_ordered = all(a.stop == b.start for a, b in itertools.pairwise(self.rows))
        return is_ordered and self.own_size == (self.depth, self.width)


class AdapterShard:
    def __init__(self, cuts: Sequence[ShardSpec], itemsize: int) -> None:
        self._cuts, self._itemsize = cuts, itemsize
        self._table_bytes = table_bytes(len(cuts))
        self.arriving: dict[str, bytearray] = {}  # partly received adapters, keyed by digest

    def add(self, digest: str, start: int, pieces: Iterable[Any]) -> list[np.ndarray]:
        """Buffer the pieces. Returns [] until the adapter is complete, and then [its shard]."""
        data = self.arriving.setdefault(digest, bytearray())
        for piece in map(bytes, pieces):
            data[start : start + len(piece)] = piece
            start += len(piece)
        if len(data) < self._table_bytes:
            return []
        table = np.frombuffer(data[: self._table_bytes], np.int32).reshape(-1, ENTRY_WORDS)
        pairs = zip(table[:, 0].tolist(), self._cuts, strict=False)
        elements = sum(rank * (padded(cut.depth) + padded(cut.width)) for rank, cut in pairs)
        if len(data) < self._table_bytes + elements * self._itemsize:
            return []
        return [self._shard(table, np.frombuffer(self.arriving.pop(digest), f"u{self._itemsize}"))]

    def _shard(self, table: np.ndarray, whole: np.ndarray) -> np.ndarray:
        chunks, end = [table], self._table_bytes // self._itemsize
        for entry, cut in zip(table, self._cuts, strict=False):
            rank, start = int(entry[0]) * bool(cut.rows), int(entry[1]) * PANEL
            entry[:2] = rank, end // PANEL
            if rank:
                a, b = np.split(whole[start:], [rank * padded(cut.depth)])
                b = b[: rank * padded(cut.width)].reshape(-1, rank, PANEL).swapaxes(0, 1)
                a = _take(a.reshape(rank, -1), [cut.columns])
                b = _take(b.reshape(rank, -1), cut.rows)
                chunks += a, b.reshape(rank, -1, PANEL).swapaxes(0, 1)
                end += a.size + b.size
        return np.concatenate([chunk.ravel().view(np.uint8) for chunk in chunks])


def _take(matrix: np.ndarray, spans: Sequence[range]) -> np.ndarray:
    taken = np.hstack([matrix[:, span.start : span.stop] for span in spans])
    return np.pad(taken, ((0, 0), (0, -taken.shape[1] % PANEL)))
