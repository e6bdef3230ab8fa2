"""Header: the metadata and the table of tensors at the start of a GGUF file.

gguf.GGUFReader needs the whole file on disk, takes seconds to make an array of every string in a
vocabulary, and trusts every count. So the header is parsed here, with that package's constants.
"""

from __future__ import annotations

import functools
import itertools
import math
import struct
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from gguf import (
    GGML_QUANT_SIZES,
    GGUF_DEFAULT_ALIGNMENT,
    GGMLQuantizationType,
    GGUFValueType,
    dequantize,
)

from minivllm.config.checkpoint.gguf.file import File
from minivllm.protocol.errors import ConfigError

# Far above any model's, and low enough that a header which claims more is refused at once.
_MAX_BYTES, _MAX_ENTRIES, _MAX_STRINGS = 1 << 28, 1 << 16, 1 << 22
_NUMBERS = {
    GGUFValueType[name]: np.dtype(name.lower()).newbyteorder("<")
    for name in GGUFValueType.__members__.keys() - {"STRING", "ARRAY"}
}
_UINT64 = struct.Struct("<Q")


@dataclass(frozen=True)
class TensorInfo:
    file: File
    name: str
    shape: tuple[int, ...]  # in torch's order, which is the reverse of the file's
    type: GGMLQuantizationType
    offset: int  # from the start of the file

    @property
    def is_quantized(self) -> bool:
        return GGML_QUANT_SIZES[self.type][0] > 1

    def bytes_of(self, shape: tuple[int, ...]) -> int:
        weights, size = GGML_QUANT_SIZES[self.type]
        return math.prod(shape) // weights * size


@dataclass(frozen=True)
class Strings:
    """An array of strings as the file has it. Only the tokenizer needs the large ones decoded."""

    data: bytes

    def tolist(self) -> list[str]:
        data, strings, end = self.data, [], 0
        while end < len(data):
            start, end = end + 8, end + 8 + _UINT64.unpack_from(data, end)[0]
            strings.append(data[start:end].decode(errors="replace"))
        return strings


@dataclass(frozen=True)
class Header:
    file: File
    values: dict[str, Any]  # an array is a NumPy array or Strings
    tensors: dict[str, TensorInfo]

    def get(self, key: str, default: Any = None) -> Any:
        value = self.values.get(key, default)
        return value.tolist() if isinstance(value, np.ndarray | Strings) else value


def read_header(file: File) -> Header:
    return _read_header(file, file.stamp())


@functools.lru_cache(16)
def _read_header(file: File, stamp: tuple[int, ...]) -> Header:
    return _Parser(file).header()


def damaged(file: File, sign: str) -> ConfigError:
    return ConfigError(f"{file} is truncated or damaged: {sign}. Delete it and download it again.")


@functools.cache
def _readable_type(number: int) -> GGMLQuantizationType | None:
    """The gguf package names more types than it can dequantize."""
    try:
        kind = GGMLQuantizationType(number)
        dequantize(np.zeros(GGML_QUANT_SIZES[kind][1], np.uint8), kind)
    except (ValueError, NotImplementedError):
        return None
    return kind


class _Parser:
    def __init__(self, file: File) -> None:
        self._file, self._size = file, file.size()
        self._data, self._at = bytearray(), 0

    def header(self) -> Header:
        self._check_format()
        num_tensors, num_values = (self._count(_MAX_ENTRIES, x) for x in ("tensors", "settings"))
        values: dict[str, Any] = {}
        for _ in range(num_values):
            if (key := self._string()) in values:
                raise damaged(self._file, f"it holds {key!a:.80} twice")
            values[key] = self._value(self._integer(4))
        entries = [self._tensor_entry() for _ in range(num_tensors)]
        alignment = values.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
        if not isinstance(alignment, int) or alignment < 1:
            raise damaged(self._file, f"its alignment is {alignment!a:.80}")
        start = self._at + -self._at % alignment
        tensors = [replace(entry, offset=start + entry.offset) for entry in entries]
        self._check_layout(tensors)
        return Header(self._file, values, {tensor.name: tensor for tensor in tensors})

    def _check_format(self) -> None:
        if self._size < 4 or self._bytes(4) != b"GGUF":
            if self._data.startswith(b"version https://git-lfs"):
                raise ConfigError(f"{self._file} is only a Git LFS pointer. Run `git lfs pull`.")
            raise ConfigError(
                f"{self._file} is not a GGUF file. If it should be one, download it again. For a "
                "model in .safetensors files, give the folder that holds them and config.json."
            )
        if (version := self._integer(4)) not in (2, 3):
            kind = "big-endian" if version in (2 << 24, 3 << 24) else f"of version {version}"
            raise ConfigError(
                f"{self._file} is a GGUF file that is {kind}, and minivllm reads little-endian "
                "files of versions 2 and 3. Convert the model again with llama.cpp."
            )

    def _check_layout(self, tensors: list[TensorInfo]) -> None:
        if len({tensor.name for tensor in tensors}) < len(tensors):
            raise damaged(self._file, "two of its tensors have one name")
        spans = sorted((t.offset, t.offset + t.bytes_of(t.shape)) for t in tensors)
        if spans and (end := max(stop for _, stop in spans)) > self._size:
            raise damaged(self._file, f"it has {self._size:,} bytes, and its tensors need {end:,}")
        if any(stop > start for (_, stop), (start, _) in itertools.pairwise(spans)):
            raise damaged(self._file, "two of its tensors overlap")

    def _tensor_entry(self) -> TensorInfo:
        """Its offset still counts from the end of the header."""
        name = self._string()
        if not 1 <= (rank := self._integer(4)) <= 4:
            raise damaged(self._file, f"{name!a:.80} has {rank:,} dimensions")
        shape = tuple(reversed([self._integer(8) for _ in range(rank)]))
        if (kind := _readable_type(number := self._integer(4))) is None:
            raise ConfigError(
                f"In {self._file}, {name!a:.80} has the tensor type {number}, which is not "
                "supported. It may be new, or from a fork of llama.cpp. Choose another quant, "
                "such as Q4_K_M, or upgrade the gguf package."
            )
        if 0 in shape or shape[-1] % GGML_QUANT_SIZES[kind][0]:
            raise damaged(self._file, f"{name!a:.80} cannot be {kind.name} {list(shape)}")
        return TensorInfo(self._file, name, shape, kind, self._integer(8))

    def _value(self, kind: int) -> Any:
        if kind == GGUFValueType.STRING:
            return self._string()
        if kind != GGUFValueType.ARRAY:
            number = self._numbers(kind, 1)[0]
            # By way of its shortest text, a float32 of 1e-5 becomes 1e-5 and not 9.99999975e-6.
            return float(str(number)) if kind == GGUFValueType.FLOAT32 else number.item()
        if (kind := self._integer(4)) != GGUFValueType.STRING:
            return self._numbers(kind, self._count(_MAX_BYTES, "numbers"))
        count, start = self._count(_MAX_STRINGS, "strings"), self._at
        data, at = self._data, start
        for _ in range(count):
            if at + 8 > len(data):
                self._read_to(at + 8)
            at += 8 + _UINT64.unpack_from(data, at)[0]
        return Strings(self._bytes(at - start))

    def _numbers(self, kind: int, count: int) -> np.ndarray:
        if (dtype := _NUMBERS.get(kind)) is None:  # type: ignore[call-overload]
            raise damaged(self._file, f"a setting has the unknown type {kind}")
        return np.frombuffer(self._bytes(count * dtype.itemsize), dtype)

    def _string(self) -> str:
        return self._bytes(self._integer(8)).decode(errors="replace")

    def _count(self, limit: int, what: str) -> int:
        if (count := self._integer(8)) > limit:
            raise damaged(self._file, f"its header claims {count:,} {what}")
        return count

    def _integer(self, size: int) -> int:
        return int.from_bytes(self._bytes(size), "little")

    def _bytes(self, size: int) -> bytes:
        self._at += size
        self._read_to(self._at)
        return bytes(self._data[self._at - size : self._at])

    def _read_to(self, end: int) -> None:
        if end <= (have := len(self._data)):
            return
        if end > min(self._size, _MAX_BYTES):
            sign = f"it has {self._size:,} bytes, and its header claims {end:,} or more"
            raise damaged(self._file, sign)
        self._data += self._file.read(have, min(max(end, 2 * have, 1 << 20), self._size) - have)
