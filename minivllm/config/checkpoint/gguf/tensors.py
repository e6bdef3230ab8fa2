"""The tensors of a GGUF file, and the steps that undo what llama.cpp's converter did to them.

The steps only describe a result. No weight is read until the loader asks for it.
"""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from gguf import dequantize

from minivllm.config.checkpoint.gguf.header import TensorInfo

Index = range | np.ndarray
Function = Callable[..., np.ndarray]

_NAME = re.compile(r"(?P<prefix>.*blk\.\d+\.|)(?P<kind>.*?)(?P<suffix>\.weight|\.bias|)")


@dataclass(frozen=True, eq=False)
class View:
    """Some rows and columns of a stored tensor, in any order. They stay quantized.

    A vector's rows are its elements. In a stack of matrices, each has the same rows picked.
    """

    stored: TensorInfo
    rows: Index
    columns: np.ndarray | None = None
    is_transposed: bool = False  # the checkpoint held the transpose of these rows and columns
    scale: View | None = None  # NVFP4 has one more factor for each matrix

    @classmethod
    def whole(cls, stored: TensorInfo) -> View:
        return cls(stored, range(stored.shape[-2:][0]))

    @property
    def shape(self) -> tuple[int, ...]:
        stored = self.stored.shape
        matrix = (len(self.rows), *stored[-2:][1:])
        return stored[:-2] + (matrix[::-1] if self.is_transposed else matrix)

    def pick_rows(self, rows: Index) -> View:
        if len(rows) and np.max(rows[-1:] if isinstance(rows, range) else rows) >= len(self.rows):
            raise ValueError(f"{self.stored.name} has only {len(self.rows)} rows")
        if isinstance(rows, range):
            return replace(self, rows=self.rows[rows.start : rows.stop : rows.step])
        return replace(self, rows=np.asarray(self.rows)[rows])

    def reorder_rows(self, order: np.ndarray) -> View:
        if len(order) != len(self.rows):
            raise ValueError(f"{self.stored.name} has {len(self.rows)} rows, not {len(order)}")
        return self.pick_rows(order)

    def reorder_columns(self, order: np.ndarray) -> View:
        if len(order) != (width := self.stored.shape[-1]):
            raise ValueError(f"{self.stored.name} has {width} columns, not {len(order)}")
        return replace(self, columns=order)

    def transposed(self) -> View:
        return replace(self, is_transposed=True)

    def map(self, function: Function, shape: tuple[int, ...] | None = None) -> Computed:
        """A function of the tensor's float32 values. Give `shape` if it changes."""
        return Computed(shape or self.shape, function, (self,))

    def reshape(self, *shape: int) -> Computed:
        if math.prod(shape) != math.prod(self.shape):
            raise ValueError(f"{self.stored.name} is {list(self.shape)}, not {list(shape)}")
        return self.map(lambda values: values.reshape(shape), shape)

    def unstack(self) -> Iterator[View]:
        stack = self.stored
        shape, size = stack.shape[1:], stack.bytes_of(stack.shape[1:])
        for index in range(stack.shape[0]):
            one = TensorInfo(stack.file, stack.name, shape, stack.type, stack.offset + index * size)
            scale = self.scale and self.scale.pick_rows(range(index, index + 1))
            yield replace(self, stored=one, scale=scale) if len(shape) > 1 else View.whole(one)

    def read_bytes(self, start: int, stop: int) -> np.ndarray:
        """uint8 [stop - start, bytes of a row]: some rows of a matrix, with all stored columns."""
        stored, rows = self.stored, np.asarray(self.rows[start:stop])
        size, first, last = stored.bytes_of(stored.shape[1:]), int(rows.min()), int(rows.max())
        data = stored.file.read(stored.offset + first * size, (last + 1 - first) * size)
        span = np.frombuffer(data, np.uint8).reshape(-1, size)
        return span if np.array_equal(rows, np.arange(first, last + 1)) else span[rows - first]

    def values(self) -> np.ndarray:
        stored = self.stored
        data = np.frombuffer(stored.file.read(stored.offset, stored.bytes_of(stored.shape)), "u1")
        values = dequantize(data.reshape(*stored.shape[:-1], -1), stored.type)
        if self.scale:
            values = values * self.scale.values().reshape(-1, *[1] * (values.ndim - 1))
        values = values.take(self.rows, axis=-min(2, values.ndim))
        values = values if self.columns is None else values[..., self.columns]
        return values.swapaxes(-1, -2) if self.is_transposed else values


@dataclass(frozen=True, eq=False)
class Computed:
    """A function of other tensors' values. It is read whole, and is not quantized in memory."""

    shape: tuple[int, ...]
    function: Function
    inputs: tuple[View | Computed, ...] = ()
    dtype: str = "F32"

    def values(self) -> np.ndarray:
        return self.function(*(each.values() for each in self.inputs))


class Interleaved(Computed):
    """Stacks of [experts, out, in] as one of [experts, in, out], in which their outputs alternate.

    gpt-oss has its experts so, and their biases. The loader reads the inputs, which stay quantized.
    """

    @classmethod
    def of(cls, *stacks: View | Computed) -> Interleaved:
        experts, outputs, *inputs = shape = stacks[0].shape
        if any(stack.shape != shape for stack in stacks):
            raise ValueError("its experts' gate and up projections differ in shape")

        def interleave(*values: np.ndarray) -> np.ndarray:
            return np.stack(values, 2).reshape(experts, -1, *inputs).swapaxes(1, -1)

        return cls((experts, *inputs, outputs * len(stacks)), interleave, stacks)

    @property
    def matrices(self) -> list[View]:
        """The stacks, unless they are biases."""
        return [each for each in self.inputs if isinstance(each, View) and len(each.shape) == 3]


class Tensors(dict[str, View | Computed]):
    """By GGUF name. A `kind` is a regex for a name without its block and suffix, such as attn_q."""

    def find(self, kind: str) -> Iterator[tuple[str, str, View]]:
        """(prefix, suffix, tensor), such as ("blk.3.", ".bias", ...). Removes each tensor."""
        for match, tensor in self._matching(kind):
            del self[match[0]]
            yield match["prefix"], match["suffix"], tensor

    def change(self, kind: str, step: Callable[[View], View | Computed]) -> None:
        for match, tensor in self._matching(kind):
            self[match[0]] = step(tensor)

    def drop(self, kind: str) -> None:
        """For tensors that the config accounts for."""
        list(self.find(kind))

    def split(self, kind: str, heights: dict[str, int]) -> None:
        """Cut each tensor into parts with these names and numbers of rows."""
        for prefix, suffix, tensor in self.find(kind):
            if len(tensor.rows) != (total := sum(heights.values())):
                raise ValueError(f"{tensor.stored.name} has {len(tensor.rows)} rows, not {total}")
            bounds = itertools.pairwise(itertools.accumulate(heights.values(), initial=0))
            for name, (start, stop) in zip(heights, bounds, strict=True):
                self[prefix + name + suffix] = tensor.pick_rows(range(start, stop))

    def join(self, kinds: Sequence[str], name: str) -> None:
        """Concatenate the rows of small tensors."""
        for prefix, suffix, first in self.find(kinds[0]):
            parts = (first, *(self.pop(prefix + kind + suffix) for kind in kinds[1:]))
            if any(part.shape[1:] != first.shape[1:] for part in parts):
                raise ValueError(f"the parts of {prefix}{name} differ in width")
            shape = (sum(part.shape[0] for part in parts), *first.shape[1:])
            self[prefix + name + suffix] = Computed(shape, lambda *x: np.concatenate(x), parts)

    def attach_scales(self) -> None:
        """An NVFP4 matrix's scale is a tensor of its own. Its inputs' scale is not needed."""
        for name, tensor in list(self.items()):
            if isinstance(tensor, View) and tensor.stored.type.name == "NVFP4":
                layer = name.removesuffix(".weight")
                self.pop(f"{layer}.input_scale", None)
                if isinstance(scale := self.pop(f"{layer}.scale", None), View):
                    if scale.shape != (tensor.shape[:-2] or (1,)):
                        raise ValueError(f"{layer}.scale is {list(scale.shape)}")
                    self[name] = replace(tensor, scale=scale)

    def rename(self, old: str, new: str) -> None:
        """Replace the start of names."""
        for name in [name for name in self if name.startswith(old)]:
            self[new + name.removeprefix(old)] = self.pop(name)

    def _matching(self, kind: str) -> Iterator[tuple[re.Match[str], View]]:
        for name, tensor in list(self.items()):
            if (match := _NAME.fullmatch(name)) and re.fullmatch(kind, match["kind"]):
                assert isinstance(tensor, View), "computing a tensor must be its last step"
                yield match, tensor


def swapped_axes(*shape: int) -> np.ndarray:
    """The order that reads rows of `shape` with its first two axes swapped."""
    return np.arange(math.prod(shape)).reshape(shape).swapaxes(0, 1).ravel()
