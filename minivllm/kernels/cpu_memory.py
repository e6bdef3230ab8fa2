"""The C++ backend's memory: huge pages, and how a matrix on them is described to the kernels."""

from __future__ import annotations

import contextlib
import mmap

import torch
from torch import Tensor

from minivllm.kernels.scheme import ROTATED, Scheme
from minivllm.kernels.types import Matrix

_HUGE_PAGE = 2 << 20
# Each order is that of an enum in quantized_matrix.h.
_CODES = ("int4", "int5", "int6", "int8", "fp4", "nl4")
_SCALES = ("float32", "float16", "int8", "e4m3", "e8m0")


class Arena:
    """Allocates matrices back to back on huge pages, in the order that a step reads them."""

    def __init__(self) -> None:
        self._pages = torch.empty(0, dtype=torch.uint8)

    def take(self, wanted: int) -> Tensor:
        size = round_up(wanted, 64)
        if size > len(self._pages):
            self._pages = map_pages(max(size, 256 << 20), torch.uint8)
        data, self._pages = self._pages[:size], self._pages[size:]
        return data[:wanted]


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


def stored_scheme(scheme: Scheme) -> Scheme:
    """The kernels multiply integers, so FP8 is stored as int8, with a quarter of FP8's error."""
    return ROTATED["int8"] if scheme.code == "fp8" else scheme


def describe(matrix: Matrix) -> tuple[object, ...]:
    """The matrix as the tuple that the C++ kernels take: `MatrixArg` in module.cpp."""
    fields = None
    if matrix.scheme:
        scheme = stored_scheme(matrix.scheme)
        kinds = _CODES.index(scheme.code), _SCALES.index(scheme.scales)
        is_w8a8 = scheme.quantizes_inputs and not scheme.group
        flags = scheme.has_offsets, scheme.is_ordered, scheme.is_rotated, is_w8a8
        fields = (*kinds, scheme.group, scheme.block, *flags)
    return matrix.data.data_ptr(), matrix.out_features, matrix.in_features, fields
