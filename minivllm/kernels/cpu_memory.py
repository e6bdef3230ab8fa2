"""Allocates the C++ backend's weight matrices, and packs quantized weights into them."""

from __future__ import annotations

import contextlib
import math
import mmap
from collections.abc import Callable

import torch
from torch import Tensor

from minivllm.kernels.quantized import STEP, QuantizedRows, pad
from minivllm.kernels.types import Matrix, Scheme

_HUGE_PAGE = 2 << 20
_CODES = ("int4", "int8", "fp8")  # the order must match `enum class Code` in quantized_linear.h


class MatrixStore:
    """Allocates matrices back to back on huge pages, in the order that a step reads them."""

    def __init__(self, matrix_bytes: Callable[[tuple[int, ...]], int], panel_rows: int) -> None:
        self._matrix_bytes = matrix_bytes
        self._panel_rows = panel_rows
        self._pages = torch.empty(0, dtype=torch.uint8)

    def new(self, rows: int, columns: int, bits: int) -> Matrix:
        size = self._matrix_bytes(describe(Matrix(self._pages, rows, columns, bits)))
        return Matrix(self._take(size), rows, columns, bits)

    def new_quantized(self, rows: int, columns: int, scheme: Scheme) -> Matrix:
        words = math.prod(self._panels(scheme, rows, columns))
        data = self._take(4 * (words + columns * scheme.is_ordered))
        return Matrix(data.view(torch.int32), rows, columns, scheme=scheme)

    def write_quantized(self, matrix: Matrix, start: int, rows: QuantizedRows) -> None:
        assert (rows.scheme, rows.width) == (matrix.scheme, matrix.in_features)
        assert start + len(rows) <= matrix.out_features
        shape = _, steps, length, height = self._panels(
            rows.scheme, matrix.out_features, rows.width
        )
        panels = matrix.data[: math.prod(shape)].view(shape)
        index = torch.arange(start, start + len(rows))
        panel, column = index // height, index % height
        panels[panel, :, 0, column] = rows.headers()
        words, codes = pad(rows.words, length - 1).contiguous(), panels[:, :, 1:]
        if rows.scheme.code == "fp8":
            words = words.view(torch.int16)
            codes = codes.view(torch.int16).view(len(panels), steps, -1, height)
        else:  # move the codes of even columns to the low half of each word
            for shift, mask in [(4, 0x00F000F0), (8, 0x0000FF00)][rows.scheme.bits == 8 :]:
                difference = (words >> shift ^ words) & mask
                words = words ^ difference ^ difference << shift
        codes[panel, :, :, column] = words.view(len(rows), steps, -1)
        if rows.order is not None:
            matrix.data[-rows.width :] = rows.order

    def _take(self, wanted: int) -> Tensor:
        size = round_up(wanted, 64)
        if size > len(self._pages):
            self._pages = map_pages(max(size, 256 << 20), torch.uint8)
        data, self._pages = self._pages[:size], self._pages[size:]
        return data[:wanted]

    def _panels(self, scheme: Scheme, rows: int, columns: int) -> tuple[int, int, int, int]:
        """The shape of a packed matrix, without its column order. See quantized_linear.h."""
        group, height = _group(scheme, columns), self._panel_rows
        return -(-rows // height), -(-columns // group), 1 + group * scheme.bits // 32, height


def map_pages(count: int, dtype: torch.dtype) -> Tensor:
    """A zero tensor whose pages are committed on first write, and unmapped when it is freed."""
    size = count * dtype.itemsize
    pages = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    everything = torch.frombuffer(pages, dtype=torch.uint8)
    start = -everything.data_ptr() % _HUGE_PAGE
    if size >= _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):  # the OS may lack transparent huge pages
            pages.madvise(mmap.MADV_HUGEPAGE, start, size // _HUGE_PAGE * _HUGE_PAGE)
    return everything[start : start + size].view(dtype)


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def _group(scheme: Scheme, columns: int) -> int:
    """The group size. A per-channel scale is repeated in groups of the size that pads least."""
    return scheme.group or (STEP if -columns % STEP < STEP // 2 else STEP // 2)


def describe(matrix: Matrix) -> tuple[int, ...]:
    """The matrix as the tuple that the C++ kernels take: `MatrixArg` in module.cpp."""
    data, columns, quantized = matrix.data, matrix.in_features, (0, 0, 0)
    if scheme := matrix.scheme:
        order = data.data_ptr() + data.nbytes - 4 * columns if scheme.is_ordered else 0
        quantized = _CODES.index(scheme.code), _group(scheme, columns), order
    return data.data_ptr(), matrix.out_features, columns, matrix.bits, *quantized
