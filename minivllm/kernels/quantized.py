"""Quantized weights between a checkpoint and a back end, and the layout of torch and Triton.

A weight is (its code - its group's zero) * its group's scale. A format's reader gives
QuantizedRows, and a back end stores them, so neither knows of the other.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from minivllm.kernels.types import Matrix, Scheme

STEP = 128  # the largest group; here, rows are padded to a multiple of it
COUNTERS = 1024


@dataclass(frozen=True)
class QuantizedRows:
    """Some rows [n, width] of a matrix."""

    scheme: Scheme
    width: int
    words: Tensor  # int32 [n, width * bits / 32]: the codes in order, from the lowest bits up
    scales: Tensor  # float32 [n, groups]
    zeros: Tensor  # int32 [n, groups], within the codes' range; 0 for fp8
    order: Tensor | None = None  # [width]: the input that each column multiplies

    def __len__(self) -> int:
        return len(self.words)

    def __getitem__(self, rows: slice) -> QuantizedRows:
        return replace(
            self, words=self.words[rows], scales=self.scales[rows], zeros=self.zeros[rows]
        )

    @classmethod
    def round(cls, rows: Tensor, scheme: Scheme, order: Tensor | None = None) -> QuantizedRows:
        """To the nearest code. A weight that is not finite leaves its group's scale so."""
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

    def floats(self) -> Tensor:
        """float32 [n, width], with the columns in the order of the inputs."""
        codes = unpack(self.words, self.scheme.bits)[:, : self.width]
        values = codes.view(_FP8 if self.scheme.code == "fp8" else torch.int8).float()
        groups = torch.arange(self.width, device=codes.device) // (self.scheme.group or self.width)
        values = (values - self.zeros[:, groups]) * self.scales[:, groups]
        return values if self.order is None else values[:, self.order.argsort()]

    def headers(self) -> Tensor:
        """int32 [n, groups]: the scale's bits, of which an integer code's zero takes the last 8.

        That leaves a scale of fp16 or bf16 as it is.
        """
        bits = self.scales.contiguous().view(torch.int32)
        return bits if self.scheme.code == "fp8" else bits & ~0xFF | self.zeros & 0xFF


_FP8 = torch.float8_e4m3fn


def scheme_from(scheme: Scheme, start: int) -> Scheme | None:
    """For the columns from `start` on: smaller groups if it is within one, or None if none fit."""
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


# The layout of torch and Triton, for a matrix [N, K], is these in one run of int32:
#   codes    8 bits: [N, padded K] bytes.
#            4 bits: [steps, N, 32] int16, whose j-th nibbles are 32 neighbours in the step.
#   headers  [groups, N]
#   order    [K], if the scheme has one
#   counters for the programs that share a sum; zeros between products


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
