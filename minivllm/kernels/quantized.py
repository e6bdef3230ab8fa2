"""QuantizedRows: the one form that every quantized format is read into, and every backend stores.

So formats and backends are independent of each other. scheme.py says what the parts mean.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from minivllm.kernels.scheme import TABLES, Scheme

FP8 = torch.float8_e4m3fn
SCALE_DTYPES = {
    "float32": torch.float32,
    "float16": torch.float16,
    "int8": torch.int8,
    "e4m3": FP8,
    "e8m0": torch.float8_e8m0fnu,
}
BLOCK_DTYPES = {"int8": torch.float16, "e4m3": torch.float32}  # by Scheme.scales
_BY_GROUP, _BY_BLOCK = ("scales", "zeros", "offsets"), ("block_scales", "block_offsets")


@dataclass(frozen=True)
class QuantizedRows:
    """Some rows of a quantized matrix. A part that the scheme lacks is None."""

    scheme: Scheme
    codes: Tensor  # uint8 [n, width]
    scales: Tensor  # [n, groups], of the type in SCALE_DTYPES
    zeros: Tensor | None = None  # int32 [n, groups]: zero points, within the codes' range
    offsets: Tensor | None = None  # like `scales`
    block_scales: Tensor | None = None  # [n, blocks], of the type in BLOCK_DTYPES
    block_offsets: Tensor | None = None  # like `block_scales`
    order: Tensor | None = None  # [width]: the index of the input that each column multiplies

    @property
    def width(self) -> int:
        return self.codes.shape[1]

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: slice | Tensor) -> QuantizedRows:
        parts = self._parts(("codes", *_BY_GROUP, *_BY_BLOCK))
        return replace(self, **{name: part[rows] for name, part in parts.items()})

    def shard(self, columns: range) -> QuantizedRows:
        """These columns alone, in `Scheme.from_column`, which must exist for their start."""
        if len(columns) == self.width:
            return self
        scheme = self.scheme.from_column(columns.start)
        assert scheme
        return self.pick_columns(slice(columns.start, columns.stop), scheme)

    def pick_columns(self, columns: slice | Tensor, scheme: Scheme) -> QuantizedRows:
        """Each group and block of the new scheme must lie within one of the old."""
        assert self.order is None
        picked: dict[str, Any] = {"codes": self.codes[:, columns]}
        sources = torch.arange(self.width)[columns]
        sizes = (self.scheme.group, scheme.group), (self.scheme.block, scheme.block)
        for names, (old, new) in zip((_BY_GROUP, _BY_BLOCK), sizes, strict=True):
            index = sources[::new] // old if old else slice(None)
            picked |= {name: part[:, index] for name, part in self._parts(names).items()}
        return replace(self, scheme=scheme, **picked)

    def dequantize(self) -> Tensor:
        """float32 [n, width], with the columns back in input order."""
        scheme, codes = self.scheme, self.codes
        if scheme.code in TABLES:
            values = torch.tensor(TABLES[scheme.code], device=codes.device).float()[codes.int()]
        else:
            values = codes.view(FP8 if scheme.code == "fp8" else torch.int8).float()
        values = pad(values, scheme.group or 1).unflatten(1, (-1, scheme.group or self.width))
        values -= scheme.fixed_zero_point if self.zeros is None else self.zeros[..., None]
        values *= self._times_blocks(self.scales, self.block_scales)[..., None]
        if self.offsets is not None:
            values += self._times_blocks(self.offsets, self.block_offsets)[..., None]
        values = values.flatten(1)[:, : self.width]
        return values if self.order is None else values[:, self.order.argsort()]

    @classmethod
    def quantize(cls, rows: Tensor, scheme: Scheme, order: Tensor | None = None) -> QuantizedRows:
        """Quantize by round-to-nearest. A non-finite weight gives a non-finite scale."""
        width, group = rows.shape[1], scheme.group or rows.shape[1]
        x = pad(rows if order is None else rows[:, order], group).float().unflatten(1, (-1, group))
        low, high = x.amin(-1).clamp(max=0), x.amax(-1).clamp(min=0)
        is_asymmetric = scheme.has_offsets or (scheme.has_zero_points and scheme.bits < 8)
        span = high - low if is_asymmetric else torch.maximum(high, -low)
        largest = {"fp8": 448, "fp4": 6, "nl4": 113}.get(scheme.code)
        largest = largest or (1 << scheme.bits - (not is_asymmetric)) - 1
        scales, block_scales = _stored((span / largest).clamp(min=1e-30), scheme)
        found = cls(scheme, x.new_empty(0, width), scales, block_scales=block_scales, order=order)
        if scheme.has_offsets:
            offsets, blocks = _stored(low, scheme)
            found = replace(found, offsets=offsets, block_offsets=blocks)
            x = x - found._times_blocks(offsets, blocks)[..., None]
        steps = found._times_blocks(scales, block_scales).clamp(min=1e-30)
        x = x / steps[..., None] + scheme.fixed_zero_point
        if scheme.has_zero_points:
            zeros = (-low / steps * is_asymmetric).round()
            found, x = replace(found, zeros=zeros.int()), x + zeros[..., None]
        return replace(found, codes=_nearest_codes(x, scheme).flatten(1)[:, :width])

    def headers(self) -> Tensor:
        """What a backend stores for each group's scale. A zero point takes its low 8 bits.

        A scale that came from fp16 or bf16 does not use those bits, so it stays exact.
        """
        if self.zeros is None:
            return self.scales
        bits = self.scales.contiguous().view(torch.int32)
        return (bits & ~0xFF | self.zeros & 0xFF).view(torch.float32)

    def _parts(self, names: tuple[str, ...]) -> dict[str, Any]:
        return {name: part for name in names if (part := getattr(self, name)) is not None}

    def _times_blocks(self, groups: Tensor, blocks: Tensor | None) -> Tensor:
        if blocks is None:
            return groups.float()
        per_block = self.scheme.block // self.scheme.group or groups.shape[1]
        return groups.float() * blocks.float().repeat_interleave(per_block, 1)[:, : groups.shape[1]]


def _stored(values: Tensor, scheme: Scheme) -> tuple[Tensor, Tensor | None]:
    """The groups' scales or offsets [n, groups] in the scheme's type, and the blocks' floats."""
    if scheme.scales == "e8m0":
        values = values.log2().ceil().exp2()
    if not scheme.has_blocks:
        return values.to(SCALE_DTYPES[scheme.scales]), None
    count, limit = values.shape[1], 127 if scheme.scales == "int8" else 448
    values = pad(values, per_block := scheme.block // scheme.group or count)
    values = values.unflatten(1, (-1, per_block))
    blocks = (values.abs().amax(-1) / limit + 2**-24).to(BLOCK_DTYPES[scheme.scales])
    values = (values / blocks[..., None]).clamp(-limit, limit).flatten(1)[:, :count]
    return values.round().to(torch.int8) if scheme.scales == "int8" else values.to(FP8), blocks


def _nearest_codes(x: Tensor, scheme: Scheme) -> Tensor:
    if scheme.code in TABLES:
        levels, codes = torch.tensor(TABLES[scheme.code], device=x.device).float().sort(stable=True)
        middles = (levels[1:] + levels[:-1]) / 2
        return codes.to(torch.uint8)[torch.bucketize(x.contiguous(), middles)]
    if scheme.code == "fp8":
        return x.to(FP8).view(torch.uint8)
    low, high = (-127, 127) if scheme.bits == 8 else (0, (1 << scheme.bits) - 1)
    return x.round_().clamp_(low, high).to(torch.int8).view(torch.uint8)


def pad(x: Tensor, multiple: int) -> Tensor:
    extra = -x.shape[-1] % multiple
    return functional.pad(x, (0, extra)) if extra else x


def unpack(words: Tensor, bits: int) -> Tensor:
    """Codes of 4 or 8 bits, packed along each row from the lowest bits up, as a uint8 each."""
    pairs = words.contiguous().view(-1).view(torch.uint8).view(len(words), -1)
    return pairs if bits == 8 else torch.stack([pairs & 15, pairs >> 4], -1).flatten(1)
