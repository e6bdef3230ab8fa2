"""The messages between an executor and its workers' processes.

Every worker gets every command, in the same order, which keeps their collectives in step.
"""

from __future__ import annotations

import functools
import pkgutil
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import msgspec

from minivllm.config import VllmConfig
from minivllm.executor.launcher import WorkerPlacement
from minivllm.ipc.rpc import Call, Failed, Heartbeat, Reply, WireMessage
from minivllm.protocol.control import WeightState
from minivllm.protocol.core import EngineInfo
from minivllm.protocol.step import SchedulerOutput, TokenMasks

HELLO = 0  # the call id of a worker's first Reply, which answers no command
KEY_PURPOSE = "workers"
_FUNCTION, _TENSOR = 1, 2  # the msgpack extension codes for functions and tensors
# Frozensets and WeightStates get extension codes, or they would arrive as a list or a dict.
_TYPE_BY_CODE: dict[int, type] = {3: frozenset, 4: WeightState}


class WorkerHandshake(msgspec.Struct):
    """All that a new process needs to find its executor."""

    rank: int
    addresses: list[str]  # the addresses of the command socket and the response socket
    secret: bytes | None  # the secret for ZMQ's CURVE encryption, used only over TCP
    heartbeat_seconds: float
    log_level: int


class Start(WireMessage):
    config: VllmConfig
    placements: list[WorkerPlacement]


class Join(WireMessage):
    port: int  # the port of the torch.distributed store that rank 0 has opened


class Load(WireMessage):
    pass


class Initialize(WireMessage):
    info: EngineInfo


class Propose(WireMessage):
    step: SchedulerOutput


class Execute(WireMessage):
    step: SchedulerOutput


class Sample(WireMessage):
    masks: TokenMasks | None


class GetOutput(WireMessage):
    number: int  # the number of the Sample command whose results are wanted


class CollectiveRpc(WireMessage):
    call: msgspec.Raw  # an encoded rpc.Call, so that a decoding error fails only the call

    @classmethod
    def of(cls, method: Any, args: Iterable[Any], kwargs: Mapping[str, Any]) -> CollectiveRpc:
        return cls(msgspec.Raw(encode(Call(method, [*map(_keep_type, args)], dict(kwargs)))))


# A command is sent with a number, the call id of its Reply. Only Execute and Sample get no Reply.
Command = Start | Join | Load | Initialize | Propose | Execute | Sample | GetOutput | CollectiveRpc
Response = tuple[int, Reply | Heartbeat | Failed]  # a response starts with the worker's rank


def encode(value: Any) -> bytes:
    """Serialize plain data, tensors, and functions by import path, or raise TypeError."""
    return msgspec.msgpack.encode(value, enc_hook=_to_extension)


@functools.cache
def decoder(kind: Any) -> Callable[[bytes | msgspec.Raw], Any]:
    return msgspec.msgpack.Decoder(kind, ext_hook=_from_extension).decode


def _keep_type(value: Any) -> Any:
    for code, kind in _TYPE_BY_CODE.items():
        if type(value) is kind:
            return msgspec.msgpack.Ext(code, encode(value))
    return value


def _to_extension(value: Any) -> Any:
    if type(value).__module__ == "numpy":
        return value.tolist()
    if "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor):
        from safetensors.torch import save

        return msgspec.msgpack.Ext(_TENSOR, save({"": value.detach().cpu().contiguous()}))
    if not callable(value):
        raise TypeError(f"a {type(value).__name__} is neither plain data nor a tensor")
    name = f"{getattr(value, '__module__', '')}:{getattr(value, '__qualname__', '<object>')}"
    if name.startswith("__main__:") or "<" in name or pkgutil.resolve_name(name) != value:
        raise TypeError(
            f"another process cannot import {name}, and nothing is pickled. Move it to the top "
            "level of a module, or make it a method of a --worker-extension-cls"
        )
    return msgspec.msgpack.Ext(_FUNCTION, name.encode())


def _from_extension(code: int, data: memoryview) -> Any:
    if code in _TYPE_BY_CODE:
        return decoder(_TYPE_BY_CODE[code])(bytes(data))
    if code == _FUNCTION:
        return pkgutil.resolve_name(bytes(data).decode())
    from safetensors.torch import load

    return load(bytes(data))[""]
