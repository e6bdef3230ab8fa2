"""The messages between an executor and its workers' processes.

Every worker gets every order, in the same sequence, which is what keeps their collectives in step.
"""

from __future__ import annotations

import functools
import pkgutil
import sys
from collections.abc import Callable
from typing import Any

import msgspec

from minivllm.config import VllmConfig
from minivllm.executor.launcher import Seat
from minivllm.protocol.core import EngineInfo
from minivllm.protocol.errors import ConfigError, RequestError
from minivllm.protocol.step import SchedulerOutput, TokenMasks

HELLO = 0  # the number of the first answer, which follows no order
KEY_PURPOSE = "workers"
# The errors of a call that are raised again as what they were, the most special first.
CALL_ERRORS = {e.__name__: e for e in (RequestError, ConfigError, TypeError, ValueError)}
_FUNCTION, _TENSOR = 1, 2


class Ticket(msgspec.Struct):
    """All that a new process needs to find its executor."""

    rank: int
    addresses: list[str]  # of the orders, and of the reports
    secret: bytes | None  # if they are TCP
    beat_seconds: float
    log_level: int


class _Message(msgspec.Struct, tag=True, array_like=True):
    pass


class Start(_Message):
    config: VllmConfig
    seats: list[Seat]


class Join(_Message):
    port: int  # of the store that rank 0 has opened


class Load(_Message):
    pass


class Initialize(_Message):
    info: EngineInfo


class Propose(_Message):
    step: SchedulerOutput


class Execute(_Message):
    step: SchedulerOutput


class Sample(_Message):
    masks: TokenMasks | None


class Settle(_Message):
    number: int  # of the Sample whose results are wanted


class Call(_Message):
    packed: msgspec.Raw  # the method, args and kwargs. What cannot be unpacked fails only the call.


class Answer(_Message):
    """To any order but Execute and Sample."""

    rank: int
    number: int
    value: msgspec.Raw
    error: tuple[str, str] | None = None  # of a Call: its class and its text


class Beat(_Message):
    """From a worker that is busy with an order."""

    rank: int
    has_computed: bool


class Failed(_Message):
    rank: int
    message: str
    is_config_error: bool


Order = Start | Join | Load | Initialize | Propose | Execute | Sample | Settle | Call
Report = Answer | Beat | Failed


def encode(value: Any) -> bytes:
    """Plain data, tensors, and functions by their names. Raises TypeError for anything else."""
    return msgspec.msgpack.encode(value, enc_hook=_to_extension)


@functools.cache
def decoder(kind: Any) -> Callable[[bytes | msgspec.Raw], Any]:
    return msgspec.msgpack.Decoder(kind, ext_hook=_from_extension).decode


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
    if code == _FUNCTION:
        return pkgutil.resolve_name(bytes(data).decode())
    from safetensors.torch import load

    return load(bytes(data))[""]
