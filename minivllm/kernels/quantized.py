"""The intermediate form of quantized weights, and their packed layout for torch and Triton.

A weight is (its code - its group's zero point) * its group's scale. Each checkpoint format is read
into QuantizedRows, which each backend stores, so formats and backends are independent.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from minivllm.kernels.types import Matrix, Scheme

STEP = 128  # the largest group size; this file's layout pads rows to a multiple of it
COUNTERS = 1024  # split-K arrival counters stored after each matrix


@dataclass(frozen=True)
class QuantizedRows:
    """A slice of n rows of a quantized weight matrix, [n, width]."""

    scheme: Scheme
    width: int
    words: Tensor  # int32 [n, width * bits / 32]: the codes in order, from the lowest bits up
    scales: Tensor  # float32 [n, groups]
    zeros: Tensor  # int32 [n, groups]: zero points, within the codes' range; 0 for fp8
    order: Tensor | None = None  # [width]: act-order, the input index that each column multiplies

    def __len__(self) -> int:
        return len(self.words)

    def __getitem__(self, rows: slice) -> QuantizedRows:
        return replace(
            self, words=self.words[rows], scales=self.scales[rows], zeros=self.zeros[rows]
        )

    @classmethod
    def quantize(cls, rows: Tensor, scheme: Scheme, order: Tensor | None = None) -> QuantizedRows:
        """Quantize by round-to-nearest. A non-finite weight gives a non-finite scale."""
        width, group = rows.shape[1], scheme.group or rows.shape[1]
        x = pad(rows if order is None else rows[:, order], group).float().unflatten(1, (-1, group))
        low, high = x.amin(-1, keepdim=True).clamp(max=0), x.amax(-1, keepdim=True).clamp(min=0)
        span = high - low if scheme.code == "int4" else torch.maximum(high, -low)
        scales = (span / {"int4": 15, "int8": 127, "fp8": 448}[scheme.code]).clamp(min=1e-30)
        x, zeros = x / scales, torch.zeros_like(scales)
        if scheme.code == "int4":
            zeros = (-low / scales).round()
            codes = x.add_(zeros).round_().clamp_(0, 15).to(torch.uint8)
        else:
            codes = x.round_().to(torch.int8) if scheme.code == "int8" else x.to(_FP8)
        words = pack(codes.view(torch.uint8).flatten(1)[:, :width], scheme.bits)
        return cls(scheme, width, words, scales[..., 0], zeros[..., 0].int(), order)

    def dequantize(self) -> Tensor:
        """Dequantize to float32 [n, width], with the columns back in input order."""
        codes = unpack(self.words, self.scheme.bits)[:, : self.width]
        values = codes.view(_FP8 if self.scheme.code == "fp8" else torch.int8).float()
        groups = torch.arange(self.width, device=codes.device) // (self.scheme.group or self.width)
        values = (values - self.zeros[:, groups]) * self.scales[:, groups]
        return values if self.order is None else values[:, self.order.argsort()]

    def headers(self) -> Tensor:
        """int32 [n, groups]: each float32 scale, with the integer zero point in its low 8 bits.

        A scale that came from fp16 or bf16 does not use those bits, so it stays exact.
        """
        bits = self.scales.contiguous().view(torch.int32)
        return bits if self.scheme.code == "fp8" else bits & ~0xFF | self.zeros & 0xFF


_FP8 = torch.float8_e4m3fn


def scheme_from(scheme: Scheme, start: int) -> Scheme | None:
    """The scheme of a shard from column `start`. Groups shrink to align; None if they cannot."""
    if not scheme.group:
        return None if start % 8 else scheme
    return None if start % 32 else replace(scheme, group=math.gcd(scheme.group, start))


def pad(x: Tensor, multiple: int) -> Tensor:
    extra = -x.shape[-1] % multiple
    return functional.pad(x, (0, extra)) if extra else x


def unpack(words: Tensor, bits: int) -> Tensor:
    """int32 [n, w] to uint8 [n, w * 32 / bits]."""
    pairs = words.contiguous().view(-1).view(torch.uint8).view(len(words), -1)
    return pairs if bits == 8 else torch.stack([pairs & 15, pairs >> 4], -1).flatten(1)


def pack(codes: Tensor, bits: int) -> Tensor:
    codes = pad(codes, 32 // bits)
    pairs = codes if bits == 8 else codes[:, ::2] | codes[:, 1::2] << 4
    return pairs.contiguous().view(-1).view(torch.int32).view(len(codes), -1)


# For torch and Triton, a quantized matrix [N, K] is one int32 buffer that holds, in order:
#   codes    8 bits: [N, padded K] bytes.
#            4 bits: [steps, N, 32] int16; nibble j holds columns 32j to 32j + 31 of the step.
#   headers  [groups, N]
#   order    [K], if the scheme has an act-order
#   counters for the programs of a split-K matmul; all zero between matmuls


def stored_words(scheme: Scheme, height: int, width: int) -> list[int]:
    steps = -(-width // STEP)
    groups = steps * STEP // scheme.group if scheme.group else 1
    codes = height * steps * STEP * scheme.bits // 32
    return [codes, groups * height, width * scheme.is_ordered, COUNTERS]


def store(matrix: Matrix, start: int, rows: QuantizedRows) -> None:
    codes, headers, order = _parts(matrix)
    place, device = slice(start, start + len(rows)), codes.device
    values = pad(unpack(rows.words.to(device), rows.scheme.bits), STEP)
    if rows.scheme.bits == 4:
        a, b, c, d = values.unflatten(1, (-1, 4, 32)).transpose(0, 1).unbind(2)
        codes[:, place] = torch.stack([a | b << 4, c | d << 4], -1)
    else:
        codes[place] = values
    headers[:, place] = pad(rows.headers().to(device), len(headers)).T
    if rows.order is not None:
        order.copy_(rows.order)


def fetch(matrix: Matrix) -> QuantizedRows:
    scheme = matrix.scheme
    assert scheme
    codes, headers, order = _parts(matrix)
    if scheme.bits == 4:
        low, high = codes.transpose(0, 1).unbind(-1)
        codes = torch.stack([low & 15, low >> 4, high & 15, high >> 4], 2).flatten(1)
    zeros = headers.T * 0 if scheme.code == "fp8" else headers.T << 24 >> 24
    scales = (headers.T - (zeros & 0xFF)).view(torch.float32)
    words = pack(codes, scheme.bits)
    return QuantizedRows(
        scheme, matrix.in_features, words, scales, zeros, order if scheme.is_ordered else None
    )


def _parts(matrix: Matrix) -> tuple[Tensor, Tensor, Tensor]:
    scheme = matrix.scheme
    assert scheme
    height = matrix.out_features
    codes, headers, order, _ = matrix.data.split(stored_words(scheme, height, matrix.in_features))
    shape = (-1, height, 32, 2) if scheme.bits == 4 else (height, -1)
    return codes.view(torch.uint8).view(shape), headers.view(-1, height), order
