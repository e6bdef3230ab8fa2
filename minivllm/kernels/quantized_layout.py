"""How torch and Triton store a quantized matrix [N, K]: one int32 buffer, which holds in order

codes     8 bits: [N, padded K] bytes.
          Fewer: the low 4 bits, [steps, N, 32] int16. Nibble j has the step's column 32j + i.
high      5 bits: [steps, N, 16] bytes. Bit j has the step's column 16j + i.
          6 bits: [steps, N, 32] bytes. Bits 2j and 2j + 1 have the step's column 32j + i.
scales    [groups, N], with the zero points: see QuantizedRows.headers
offsets   [groups, N]
block_scales, block_offsets   [blocks, N] each
order     [K]
counters  for the programs of a split-K matmul; all zero between matmuls

A part that the scheme lacks is empty, and each is padded to a multiple of 16 bytes.
"""

from __future__ import annotations

import math
from dataclasses import replace

import torch
from torch import Tensor

from minivllm.kernels.quantized import BLOCK_DTYPES, SCALE_DTYPES, QuantizedRows, pad
from minivllm.kernels.scheme import Scheme
from minivllm.kernels.types import Matrix

STEP = 128  # the largest group size; rows are padded to a multiple of it
COUNTERS = 1024
_HEADERS = ("scales", "offsets", "block_scales", "block_offsets")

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
    for name in ("scales", "offsets")[: 1 + scheme.has_offsets]:
        parts[name] = SCALE_DTYPES[scheme.scales], (groups, height)
    for name in ("block_scales", "block_offsets")[: scheme.has_blocks * (1 + scheme.has_offsets)]:
        parts[name] = BLOCK_DTYPES[scheme.scales], (blocks, height)
    if scheme.is_ordered:
        parts["order"] = torch.int32, (width,)
    return parts | {"counters": (torch.int32, (COUNTERS,))}


def stored_words(parts: Layout) -> list[int]:
    return [-(-math.prod(shape) * dtype.itemsize // 16) * 4 for dtype, shape in parts.values()]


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
    for name in parts.keys() & _HEADERS:
        values = getattr(rows, name)
        parts[name][: values.shape[1], place] = values.T.to(device)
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
    headers = {}
    for name in parts.keys() & _HEADERS:
        size = scheme.block if name.startswith("block") else scheme.group
        headers[name] = parts[name][: -(-width // (size or width)), index].T
    if scheme.has_zero_points:
        bits = headers["scales"].view(torch.int32)
        headers |= {"scales": (bits & ~0xFF).view(torch.float32), "zeros": bits << 24 >> 24}
    return QuantizedRows(scheme, codes[:, :width], order=parts.get("order"), **headers)


def _parts(matrix: Matrix) -> dict[str, Tensor]:
    assert matrix.scheme
    return views(matrix.data, layout(matrix.scheme, matrix.out_features, matrix.in_features))


def _shifts(bits: int, device: torch.device) -> Tensor:
    return torch.arange(0, 8, bits - 4, dtype=torch.uint8, device=device)[:, None]
