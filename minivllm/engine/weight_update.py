"""Reads the argument of `update_weights`, in each of its forms, for both engines."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from minivllm.protocol.control import Shapes
from minivllm.protocol.errors import RequestError

if TYPE_CHECKING:
    from torch import Tensor

_MESSAGE_BYTES = 64 << 20
_NO_TRANSPORTS = (
    "minivllm does not support vLLM's NCCL and IPC weight transfer. Give update_weights a folder "
    "or named tensors, or receive them in a --worker-extension-cls that calls load_weights."
)


def check_transfer(request: Any) -> None:
    """Accept only an empty `init_info`: updates from folders and tensors need no transport."""
    if request.get("init_info", request) if isinstance(request, Mapping) else request:
        raise RequestError(_NO_TRANSPORTS, "init_info")


def read_update(weights: Any) -> str | bytes | dict[str, Tensor]:
    """A folder's absolute path, the content of a safetensors file, or tensors by name."""
    if isinstance(weights, bytes):
        return weights
    if isinstance(weights, Mapping) and "update_info" in weights:
        info = weights["update_info"]
        if not isinstance(info, Mapping) or set(info) != {"weights_path"}:
            raise RequestError(_NO_TRANSPORTS, "update_info")
        if not isinstance(weights := info["weights_path"], str | os.PathLike):
            raise RequestError("weights_path must be a folder's path.", "update_info")
    if isinstance(weights, str | os.PathLike):
        return os.path.abspath(os.path.expanduser(weights))
    import torch

    try:
        tensors = dict(weights)
    except (TypeError, ValueError):
        tensors = {}
    if not tensors:
        raise RequestError("Give a folder, a state dict, or pairs of a name and a tensor.")
    for name, tensor in tensors.items():
        is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_meta
        is_plain = is_plain and tensor.layout is torch.strided
        if not (is_plain and (tensor.is_floating_point() or tensor.dtype == torch.int64)):
            raise RequestError(
                f"{name} must be a whole tensor of floats. Gather a sharded one first."
            )
    return tensors


def shapes_of(tensors: Mapping[str, Tensor]) -> Shapes:
    return {name: list(tensor.shape) for name, tensor in tensors.items()}


def serialized(tensors: Mapping[str, Tensor]) -> Iterator[bytes]:
    """Serialize a few tensors at a time as safetensors, so the model is never copied whole."""
    from safetensors.torch import save

    group, size = {}, 0
    for number, (name, tensor) in enumerate(tensors.items(), 1):
        group[name] = tensor.detach().to("cpu", copy=True).contiguous()  # copies untie tied weights
        size += tensor.nbytes
        if size >= _MESSAGE_BYTES or number == len(tensors):
            yield save(group)
            group, size = {}, 0
