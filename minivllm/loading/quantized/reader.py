"""QuantizedReader: reads one layer of a quantized checkpoint."""

from __future__ import annotations

import abc
import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from minivllm.kernels.quantized import SCALE_DTYPES, QuantizedRows, unpack
from minivllm.kernels.quantized_layout import STEP
from minivllm.kernels.scheme import Scheme

SCALE_TYPES = ("F16", "BF16", "F32", "F8_E8M0")
Get = Callable[[str], Tensor]  # maps a tensor's name in a layer to a view of the checkpoint file


class Expected(NamedTuple):
    dtypes: Collection[str]
    shapes: Collection[tuple[int, ...]]


@dataclass(frozen=True)
class QuantizedReader(abc.ABC):
    code: str  # the weight type: "int4", "int8", "fp8" or "fp4"
    group: int  # the group size in the checkpoint; 0 is a whole row
    is_ordered: bool = False  # activation order, GPTQ's desc_act
    quantizes_inputs: bool = False

    # A tensor is named by its suffix after the layer's name, such as "weight_scale".
    marker: ClassVar[str]  # a tensor that only a quantized layer has
    group_ids: ClassVar[str] = ""  # the tensor that gives each input column's group
    aliases: ClassVar[dict[str, str]] = {}  # alternative tensor name -> the name in `expected`

    @abc.abstractmethod
    def expected(self, height: int, width: int) -> dict[str, Expected]:
        """The tensors of a layer [height, width]."""

    @abc.abstractmethod
    def read(self, get: Get, rows: slice, columns: slice) -> tuple[Tensor, Tensor, Tensor]:
        """The words, scales and zeros of some rows, whose bounds are multiples of 8 or the end.

        Words hold packed codes, as `unpack` takes them, of `columns`, which start at a multiple of
        8. Scales and zeros are of all columns. Groups and column order are the checkpoint's own.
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
        scheme = self.scheme.from_column(columns.start)
        assert scheme
        words, scales, zeros = self.read(get, rows, slice(columns.start, columns.stop))
        codes = unpack(words, scheme.bits)[:, : len(columns)]
        codes = codes if order is None else codes.index_select(1, order)
        scales, zeros = scales.to(SCALE_DTYPES[scheme.scales]), zeros.int().expand(scales.shape)
        if scheme.group:
            stored = torch.tensor(columns[:: scheme.group], device=scales.device) // self.group
            scales, zeros = scales[:, stored], zeros[:, stored]
        zero_points = zeros if scheme.has_zero_points else None
        return QuantizedRows(scheme, codes, scales, zero_points, order=order)

    def signed(self, words: Tensor, zeros: Tensor) -> tuple[Tensor, Tensor]:
        """Convert unsigned codes and zeros to the kernels': unsigned int4, but signed int8."""
        return (words, zeros) if self.code == "int4" else (words ^ -0x7F7F7F80, zeros.int() - 128)


# Maps a layer's name and its class in transformers to its reader, or to None if not quantized.
Format = Callable[[str, str], QuantizedReader | None]
