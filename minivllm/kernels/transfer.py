"""Transfer: moving small arrays between the host and the device, without waiting for either."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


class Transfer:
    """For a device that is the host. The GPU runner has a subclass."""

    def zeros(self, shape: tuple[int, ...]) -> Tensor:
        """int32. NumPy's zeros touch no page until it is used."""
        return torch.from_numpy(np.zeros(shape, np.int32))

    def upload(self, array: NDArray[Any]) -> Tensor:
        """The caller must not change the array afterwards."""
        return torch.from_numpy(np.ascontiguousarray(array))

    def upload_all(self, *arrays: NDArray[Any]) -> list[Tensor]:
        """`upload` for several one-dimensional arrays, which may then travel together."""
        return [self.upload(array) for array in arrays]

    def write(self, target: Tensor, array: NDArray[Any]) -> None:
        """The caller may change the array as soon as this returns."""
        target.numpy()[...] = array

    def prepare_write(self, array: NDArray[Any]) -> Callable[[Tensor], None]:
        """`write`, for any number of later targets. The caller must not change the array."""
        return lambda target: self.write(target, array)

    def read(self, tensor: Tensor) -> Callable[[], NDArray[Any]]:
        """Start a copy of the tensor as it is now. Any thread may call the result, which waits."""
        array = tensor.numpy().copy()
        return lambda: array

    def download(self, *tensors: Tensor, as_arrays: bool = False) -> Callable[[], list[Any]]:
        """Start reading the tensors. Calling the result waits, and gives each as a list."""
        return lambda: [tensor.numpy() if as_arrays else tensor.tolist() for tensor in tensors]
