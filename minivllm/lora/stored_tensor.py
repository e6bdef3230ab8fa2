"""Reads .safetensors files into NumPy. The library's reader lacks bfloat16 and holds the GIL."""

from __future__ import annotations

import json
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors import safe_open

FLOAT_TYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2"}
_CHUNK = 1 << 20  # tensor elements per chunk


@dataclass(frozen=True)
class StoredTensor:
    file: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]

    def read(self) -> np.ndarray:
        return self._floats(0, math.prod(self.shape)).reshape(self.shape)

    def equals(self, other: StoredTensor) -> bool:
        """Whether the tensors are equal, up to rounding to 16 bits."""
        if self.shape != other.shape or other.dtype not in FLOAT_TYPES:
            return False
        size = math.prod(self.shape)
        chunks = ((start, min(_CHUNK, size - start)) for start in range(0, size, _CHUNK))
        return all(np.allclose(self._floats(*c), other._floats(*c), 2**-7, 1e-7) for c in chunks)

    def _floats(self, start: int, count: int) -> np.ndarray:
        kind = np.dtype(FLOAT_TYPES[self.dtype])
        values = np.fromfile(self.file, kind, count, offset=self.offset + start * kind.itemsize)
        return (values.astype(np.uint32) << 16).view(np.float32) if kind.kind == "u" else values


def read_header(file: Path) -> dict[str, StoredTensor]:
    with safe_open(file, "np"), file.open("rb") as stream:  # safe_open validates the header
        size = int.from_bytes(stream.read(8), "little")
        header = json.loads(stream.read(size))
    header.pop("__metadata__", None)
    return {
        name: StoredTensor(file, 8 + size + t["data_offsets"][0], t["dtype"], tuple(t["shape"]))
        for name, t in header.items()
    }
