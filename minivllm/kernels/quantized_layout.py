"""How torch and Triton store a quantized matrix [N, K]: one int32 buffer, which holds in order

codes     8 bits: [N, padded K] bytes.
          Fewer: the low 4 bits, [steps, N, 32] int16. Nibble j has the step's column 32j + i.
high      5 bits: [steps, N, 16] bytes. Bit j has the step's column 16j + i.
          6 bits: [steps, N, 32] bytes. Bits 2j and 2j + 1 have the step's column 32j + i.
scales    [words, N] int32. A word has one, two or four of a row's consecutive groups, since a GPU
          prefetches nothing smaller. With the zero points: see QuantizedRows.headers
offsets   like the scales
blocks    [blocks, N] int32: a float32 scale, or a float16 scale and a float16 offset
order     [K]
counters  for the programs of a split-K matmul; all zero between matmuls

A part that the scheme lacks is empty, and each is padded to a multiple of 16 bytes.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import replace

import torch
from torch import Tensor

from minivllm.kernels.quantized import BLOCK_DTYPES, SCALE_DTYPES, QuantizedRows, pad
from minivllm.kernels.scheme import Scheme
from minivllm.kernels.types import Matrix

STEP = 128  # the largest group size; rows are padded to a multiple of it
COUNTERS = 1024
_BY_GROUP, _BY_BLOCK = ("scales", "offsets"), ("block_scales", "block_offsets")

Layout = dict[str, tuple[torch.dtype, tuple[int, ...]]]


def layout(scheme: Scheme, height: int, width: int) -> Layout:
    """The type and the shape of each part that the scheme has."""
    steps, bits = -(-width // STEP), scheme.bits
    parts: Layout = {"codes": (torch.uint8, (height, steps * STEP))}
    if bits < 8:
        parts["codes"] = torch.uint8, (steps, height, 32, 2)
    if 4 < bits < 8:
        parts["high"] = torch.uint8, (steps, height, 16 * (bits - 4))
    groups, blocks = (-(-steps * STEP // n) if n else 1 for n in (scheme.group, scheme.block))
    for name in _BY_GROUP[: 1 + scheme.has_offsets]:
        dtype = SCALE_DTYPES[scheme.scales]
        parts[name] = dtype, (-(-groups * dtype.itemsize // 4), height, 4 // dtype.itemsize)
    if scheme.has_blocks:
        dtype = BLOCK_DTYPES[scheme.scales]
        parts["blocks"] = dtype, (blocks, height, 4 // dtype.itemsize)
    if scheme.is_ordered:
        parts["order"] = torch.int32, (width,)
    return parts | {"counters": (torch.int32, (COUNTERS,))}


def stored_words(parts: Layout) -> list[int]:
    return [-(-math.prod(shape) * dtype.itemsize // 16) * 4 for dtype, shape in parts.values()]


def byte_starts(parts: Layout) -> dict[str, int]:
    starts = itertools.accumulate((4 * words for words in stored_words(parts)), initial=0)
    return dict(zip(parts, starts, strict=False))


def views(data: Tensor, parts: Layout) -> dict[str, Tensor]:
    pieces = zip(parts.items(), data.split(stored_words(parts)), strict=True)
    return {
        name: words.view(dtype)[: math.prod(shape)].view(shape)
        for (name, (dtype, shape)), words in pieces
    }


def store(matrix: Matrix, start: int, rows: QuantizedRows) -> None:
    parts = _parts(matrix)
    place, device = slice(start, start + len(rows)), matrix.data.device
    codes, bits = pad(rows.codes.to(device), STEP), rows.scheme.bits
    if bits == 8:
        parts["codes"][place] = codes
    else:
        steps = codes.unflatten(1, (-1, STEP)).transpose(0, 1)
        a, b, c, d = (steps & 15).unflatten(2, (4, 32)).unbind(2)
        parts["codes"][:, place] = torch.stack([a | b << 4, c | d << 4], -1)
        if bits > 4:
            high = (steps >> 4).unflatten(2, (8 // (bits - 4), -1))
            parts["high"][:, place] = (high << _shifts(bits, device)).sum(2, dtype=torch.uint8)
    rows = replace(rows, scales=rows.headers())
    for name in parts.keys() & _BY_GROUP:
        values = getattr(rows, name).to(device, parts[name].dtype)
        values = values.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)
        words = pad(values.view(len(rows), -1), 4).unflatten(1, (-1, 4)).transpose(0, 1)
        parts[name].view(torch.uint8)[: len(words), place] = words
    for half, values in enumerate([rows.block_scales, rows.block_offsets]):
        if values is not None:
            parts["blocks"][: values.shape[1], place, half] = values.T.to(device)
    if rows.order is not None:
        parts["order"].copy_(rows.order)


def fetch(matrix: Matrix, index: Tensor | slice = slice(None)) -> QuantizedRows:
    """The rows at `index`."""
    scheme, parts, width = matrix.scheme, _parts(matrix), matrix.in_features
    assert scheme
    if scheme.bits == 8:
        codes = parts["codes"][index]
    else:
        low, high = parts["codes"][:, index].unbind(-1)
        codes = torch.cat([low & 15, low >> 4, high & 15, high >> 4], 2)
        if scheme.bits > 4:
            high = parts["high"][:, index, None] >> _shifts(scheme.bits, codes.device)
            codes |= (high.flatten(2) & (1 << scheme.bits - 4) - 1) << 4
        codes = codes.transpose(0, 1).flatten(1)
    groups, blocks = (-(-width // (size or width)) for size in (scheme.group, scheme.block))
    headers = {
        name: parts[name][:, index].transpose(0, 1).flatten(1)[:, :groups]
        for name in parts.keys() & _BY_GROUP
    }
    for half, name in enumerate(_BY_BLOCK[: scheme.has_blocks * (1 + scheme.has_offsets)]):
        headers[name] = parts["blocks"][:blocks, index, half].T
    if scheme.has_zero_points:
        bits = headers["scales"].view(torch.int32)
        headers |= {"scales": (bits & ~0xFF).view(torch.float32), "zeros": bits << 24 >> 24}
    return QuantizedRows(scheme, codes[:, :width], order=parts.get("order"), **headers)


def _parts(matrix: Matrix) -> dict[str, Tensor]:
    assert matrix.scheme
    return views(matrix.data, layout(matrix.scheme, matrix.out_features, matrix.in_features))


def _shifts(bits: int, device: torch.device) -> Tensor:
    return torch.arange(0, 8, bits - 4, dtype=torch.uint8, device=device)[:, None]
