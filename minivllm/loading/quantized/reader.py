"""QuantizedReader: reads one layer of a quantized checkpoint. Also the formats' shared helpers."""

from __future__ import annotations

import abc
import math
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, NoReturn

import torch
from torch import Tensor

from minivllm.kernels.quantized import STEP, QuantizedRows, pack, scheme_from, unpack
from minivllm.kernels.types import Scheme
from minivllm.protocol.errors import ConfigError

SUPPORTED = (
    "AWQ (4 bits, GEMM), GPTQ (4 or 8 bits), FP8 (per tensor, channel or block), and "
    "compressed-tensors (W4A16, W8A16, and W8A8 in INT8 or FP8), in groups of a multiple of 32"
)
SCALE_TYPES = ("F16", "BF16", "F32", "F8_E8M0")
Get = Callable[[str], Tensor]  # a tensor of the layer, as a view of its file


class Expected(NamedTuple):
    dtypes: Collection[str]
    shapes: Collection[tuple[int, ...]]


@dataclass(frozen=True)
class QuantizedReader(abc.ABC):
    code: str  # as in Scheme
    group: int  # the group size in the checkpoint; 0 is a whole row
    is_ordered: bool = False  # activation order, GPTQ's desc_act
    quantizes_inputs: bool = False

    # Tensors are named by what follows the layer's name.
    marker: ClassVar[str]  # a tensor that only a quantized layer has
    group_ids: ClassVar[str] = ""  # the tensor that gives each input column's group
    aliases: ClassVar[dict[str, str]] = {}  # other names of the tensors in `expected`

    @abc.abstractmethod
    def expected(self, height: int, width: int) -> dict[str, Expected]:
        """The tensors of a layer [height, width]."""

    @abc.abstractmethod
    def read(self, get: Get, rows: slice, columns: slice) -> tuple[Tensor, Tensor, Tensor]:
        """The words, scales and zeros of some rows, whose bounds are multiples of 8 or the end.

        As in QuantizedRows, but in the checkpoint's own groups and order of columns. Scales and
        zeros are of all columns, and words only of `columns`, which start at a multiple of 8.
        """

    @property
    def scheme(self) -> Scheme:
        group = self.group and math.gcd(self.group, STEP)
        return Scheme(self.code, group, self.is_ordered, self.quantizes_inputs)

    def groups(self, width: int) -> int:
        return -(-width // (self.group or width))

    def words(self, count: int) -> int:
        return -(-count * self.scheme.bits // 32)

    def words_of(self, columns: slice) -> slice:
        return slice(self.words(columns.start), self.words(columns.stop))

    def rows(self, get: Get, rows: slice, columns: range, order: Tensor | None) -> QuantizedRows:
        scheme = scheme_from(self.scheme, columns.start)
        assert scheme
        words, scales, zeros = self.read(get, rows, slice(columns.start, columns.stop))
        if order is not None:
            words = pack(unpack(words, scheme.bits).index_select(1, order), scheme.bits)
        scales, zeros = scales.float(), zeros.int().expand(scales.shape)
        if scheme.group:
            stored = torch.tensor(columns[:: scheme.group], device=scales.device) // self.group
            scales, zeros = scales[:, stored], zeros[:, stored]
        return QuantizedRows(scheme, len(columns), words, scales, zeros, order)


# Maps a layer's name and its class in transformers to its reader, or to None if not quantized.
Format = Callable[[str, str], QuantizedReader | None]


def signed(words: Tensor, zeros: Tensor, code: str) -> tuple[Tensor, Tensor]:
    """Convert unsigned codes and zero points to the kernels': unsigned int4, but signed int8."""
    return (words, zeros) if code == "int4" else (words ^ -0x7F7F7F80, zeros.int() - 128)


def refuse(what: str) -> NoReturn:
    raise ConfigError(
        f"The checkpoint is quantized with {what}, which is not supported. Choose the model's "
        f"bf16 or fp16 checkpoint, or one in {SUPPORTED}."
    )


def setting(config: dict[str, Any], method: str, key: str, *allowed: Any) -> Any:
    """The value of `key`, which must be one of `allowed`. The first of those is the default."""
    value = config.get(key)
    value = allowed[0] if value is None else value.lower() if isinstance(value, str) else value
    if value not in allowed:
        refuse(f"{method} with {key}={value!r}")
    return value


def group_size(method: str, size: Any) -> int:
    if size != -1 and not (isinstance(size, int) and size > 0 and size % 32 == 0):
        refuse(f"{method} in groups of {size!r}")
    return max(size, 0)


def naming(patterns: list[str] | None) -> Callable[[str], Any]:
    """A test of whether any pattern matches consecutive whole parts of a layer's dotted name."""
    choices = "|".join(f"(?:{pattern.removesuffix('.')})" for pattern in patterns or ["(?!)"])
    return re.compile(rf"(?:^|\.)(?:{choices})(?:\.|$)").search
