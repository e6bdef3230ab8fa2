"""NativeGraph: a forward pass recorded as a list of C++ calls, and replayed with no Python."""

from __future__ import annotations

import math
import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from minivllm.kernels.cpu import CpuKernels
from minivllm.kernels.cpu_memory import map_pages


class NotCapturableError(Exception):
    """The forward pass calls a torch op outside the C++ kernels, which a replay would skip."""


class NativeGraph:
    """The CPU counterpart of a CUDA graph. Capture runs `forward` once and computes nothing.

    Its inputs have the maximum size. Every call has one row per token, so a replay uses a prefix of
    each buffer. A torch call, such as an all-reduce, ends one recording and starts the next.
    """

    def __init__(self, kernels: CpuKernels, forward: Callable[[], Tensor]) -> None:
        self._kernels = kernels
        self._recording = kernels.module.Recording()  # the C++ calls since the last torch call
        self._pieces: list[tuple[Any, Callable[..., None], list[Tensor]]] = []
        self._guard = _ViewsOnly()
        self._free: defaultdict[int, list[NDArray[np.uint8]]] = defaultdict(list)  # size -> buffers
        self._by_address: dict[int, Tensor] = {}
        kernels.recorder = self
        kernels.native.record_into(self._recording)
        try:
            with self._guard:
                self._output = forward()
        finally:
            kernels.native.record_into(None)
            kernels.recorder = None

    def replay(self, num_tokens: int) -> Tensor:
        assert num_tokens <= len(self._output)
        for recording, step, tensors in self._pieces:
            self._kernels.native.replay(recording, num_tokens)
            step(*[tensor[:num_tokens] for tensor in tensors])
        self._kernels.native.replay(self._recording, num_tokens)
        return self._output

    def with_torch(self, step: Callable[..., None], *tensors: Tensor) -> None:
        self._pieces.append((self._recording, step, [*map(self._alias, tensors)]))
        self._recording = self._kernels.module.Recording()
        self._kernels.native.record_into(self._recording)

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Reuses a buffer once its tensor is freed, so that all layers share a few buffers."""
        size = math.prod(shape) * dtype.itemsize
        free = self._free[size]
        self._guard.is_active = False
        buffer = free.pop() if free else map_pages(size, torch.uint8).numpy()
        lease = buffer[:]  # the lease lives as long as the tensor or any view of the tensor
        weakref.finalize(lease, free.append, buffer).atexit = False
        tensor = torch.from_numpy(lease).view(dtype).view(shape)
        self._by_address[tensor.data_ptr()] = torch.from_numpy(buffer)
        self._guard.is_active = True
        return tensor

    def _alias(self, x: Tensor) -> Tensor:
        """A view of x's memory that does not keep its buffer from being reused."""
        if (buffer := self._by_address.get(x.untyped_storage().data_ptr())) is None:
            return x
        return buffer.view(x.dtype).as_strided(x.shape, x.stride(), x.storage_offset())


class _ViewsOnly(TorchDispatchMode):
    is_active = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # returning True would import torch._dynamo, which takes a second

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not self.is_active:
            return op(*args, **(kwargs or {}))
        if not op.is_view:
            raise NotCapturableError(f"the model calls {op}, which cannot be recorded.")
        result = op(*args, **(kwargs or {}))
        # reshape, flatten, to and contiguous count as views, but copy when they must.
        first = result[0] if isinstance(result, list | tuple) else result
        if first.untyped_storage().data_ptr() != args[0].untyped_storage().data_ptr():
            raise NotCapturableError(
                f"the model copies a tensor in {op}, which cannot be recorded."
            )
        return result
