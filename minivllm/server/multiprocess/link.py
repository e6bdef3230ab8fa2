"""The messages between the hub and an API server, and the sockets that carry them."""

from __future__ import annotations

import asyncio
import logging
import socket
import threading
from collections.abc import Callable
from typing import Any

import msgspec

from minivllm.config.async_engine_args import AsyncConfig
from minivllm.config.options.server_args import ServerArgs
from minivllm.protocol.core import EngineCoreOutput, EngineCoreRequest
from minivllm.protocol.errors import EngineDeadError, EngineNotReadyError, RequestError
from minivllm.protocol.lora import LoRARequest
from minivllm.server.errors import NotFoundError, UnknownModelError

logger = logging.getLogger(__name__)

# The methods of AsyncLLM that only the hub can answer.
ENGINE_CALLS = ["sleep", "wake_up", "is_sleeping", "pause_generation", "resume_generation"]
ENGINE_CALLS += ["is_paused", "reset_prefix_cache", "collective_rpc", "start_weight_update"]
ENGINE_CALLS += ["update_weights", "finish_weight_update", "get_weight_version", "_take_snapshot"]

# Those that routes tell apart, each before its bases.
_ERRORS: list[Any] = [UnknownModelError, NotFoundError, RequestError, ValueError, OverflowError]
_ERRORS += [EngineDeadError, EngineNotReadyError, RuntimeError, asyncio.TimeoutError, Exception]
_LENGTH_BYTES = 8


class _Message(msgspec.Struct, tag=True, array_like=True):
    pass


class Start(_Message):
    args: ServerArgs
    config: AsyncConfig  # not settled yet, but enough to load the tokenizer
    index: int
    fds: list[int]  # for the Link, the Line and new connections, and of the admission ledger


class Call(_Message):
    key: str
    method: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = {}


class Add(_Message):
    key: str  # the core's id of the request
    request_id: str  # the caller's
    request: EngineCoreRequest
    queued_ts: float
    lora: LoRARequest | None
    trace_headers: dict[str, str]
    data_parallel_rank: int | None


class Cancel(_Message):
    key: str  # of a Call or an Add


class Reply(_Message):
    key: str
    result: msgspec.Raw  # only the caller knows its type
    error: tuple[int, str, str | None] | None = None  # its place in _ERRORS, message and param

    @classmethod
    def of_result(cls, key: str, result: Any) -> Reply:
        return cls(key, msgspec.Raw(_encode(result)))

    @classmethod
    def of_error(cls, key: str, error: Exception) -> Reply:
        kind = next(i for i, each in enumerate(_ERRORS) if isinstance(error, each))
        if _ERRORS[kind] is Exception:
            logger.error("A call from an API server failed.", exc_info=error)
        fields = (kind, printable(str(error)), getattr(error, "param", None))
        return cls(key, msgspec.Raw(_encode(None)), fields)

    def unwrap(self, returns: Any = Any) -> Any:
        if self.error is not None:
            kind, message, param = self.error
            raise _ERRORS[kind](message, param) if param else _ERRORS[kind](message)
        return msgspec.msgpack.decode(self.result, type=returns)


class Step(_Message):
    outputs: list[EngineCoreOutput]  # of this server's requests only
    timestamp: float


class State(_Message):
    adapters: dict[str, LoRARequest]
    cause_of_death: str | None


_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(Call | Add | Cancel | Reply | Step | State).decode


class Link(asyncio.Protocol):
    """Messages in order, both ways. A send never blocks, and is dropped once the other has gone."""

    def __init__(self, on_message: Callable[[Link, Any], None]) -> None:
        self.loop = asyncio.get_running_loop()
        self.lost = self.loop.create_future()
        self._on_message = on_message
        self._buffer = bytearray()

    async def open(self, end: socket.socket) -> Link:
        await self.loop.connect_accepted_socket(lambda: self, end)
        return self

    def send(self, message: _Message) -> None:
        if not self._transport.is_closing():
            self._transport.writelines(_framed(message))

    def connection_made(self, transport: Any) -> None:
        self._transport: asyncio.Transport = transport

    def connection_lost(self, exc: Exception | None) -> None:
        self.lost.set_result(None)

    def data_received(self, data: bytes) -> None:
        buffer = self._buffer
        buffer += data
        while len(buffer) >= (end := _LENGTH_BYTES + int.from_bytes(buffer[:_LENGTH_BYTES], "big")):
            message = _decode(buffer[_LENGTH_BYTES:end])
            del buffer[:end]
            self._on_message(self, message)


class Line:
    """Calls that block, from any thread, for what the hub answers at once."""

    def __init__(self, end: socket.socket) -> None:
        self._file, self._lock = end.makefile("rwb"), threading.Lock()

    def ask(self, method: str, *args: Any, returns: Any = Any) -> Any:
        with self._lock:
            self._file.writelines(_framed(Call("", method, args)))
            self._file.flush()
            data = self._file.read(int.from_bytes(self._file.read(_LENGTH_BYTES), "big"))
        return _decode(data).unwrap(returns)


def printable(text: str) -> str:
    """A client's text may hold lone surrogates, which msgspec cannot encode."""
    return text.encode(errors="backslashreplace").decode()


def _framed(message: _Message) -> list[bytes]:
    try:
        data = _encode(message)
    except (OverflowError, UnicodeError) as error:
        raise RequestError(f"The request holds a value out of range: {error}.") from None
    return [len(data).to_bytes(_LENGTH_BYTES, "big"), data]
