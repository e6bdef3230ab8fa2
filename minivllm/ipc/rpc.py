"""The envelope of a call into another process: Call, Reply, and errors that keep their type.

Messages are msgpack. msgspec decodes them into declared types only, so unlike pickle, bytes from a
socket can never run code.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from minivllm.protocol.errors import (
    ConfigError,
    EngineDeadError,
    EngineNotReadyError,
    RequestError,
    WorkerDiedError,
)

logger = logging.getLogger(__name__)

NO_REPLY = -1  # the id of a call whose reply nobody waits for
encode = msgspec.msgpack.Encoder().encode
# A serialized error is raised again as its nearest base class listed here. Subclasses of
# minivllm's errors keep their own type too, if the receiver has imported them.
_MINIVLLM_ERRORS = (RequestError, ConfigError, EngineDeadError, EngineNotReadyError)
_BUILTIN_ERRORS = (TypeError, ValueError, OverflowError, TimeoutError, RuntimeError, Exception)


class SerializedError(msgspec.Struct, array_like=True):
    types: list[str]  # the names of the error's class and all its base classes, nearest first
    message: str
    fields: dict[str, str | bool | None]

    @classmethod
    def of(cls, error: Exception) -> SerializedError:
        fields: dict[str, str | bool | None] = {}
        if isinstance(error, RequestError):
            fields["param"] = error.param and printable(error.param)
        elif isinstance(error, WorkerDiedError):
            fields["from_outside"] = error.from_outside
        return cls([kind.__name__ for kind in type(error).__mro__], printable(str(error)), fields)

    def rebuild(self, prefix: str = "") -> Exception:
        kinds: list[type[Exception]] = [*_BUILTIN_ERRORS, *_family(*_MINIVLLM_ERRORS)]
        known = {kind.__name__: kind for kind in kinds}
        kind = next(known[name] for name in self.types if name in known)
        error = kind.__new__(kind, prefix + self.message)  # skip __init__, whose arguments vary
        vars(error).update(self.fields)
        return error


class WireMessage(msgspec.Struct, tag=True, array_like=True):
    """The base of all messages. The class name is the tag that selects the type to decode."""


class Call(WireMessage):
    method: Any  # a method's name, or for a worker also a function, sent by its import path
    args: list[Any] = []
    kwargs: dict[str, Any] = {}
    call_id: int = NO_REPLY


class Reply(WireMessage):
    call_id: int
    result: msgspec.Raw  # the result stays encoded, as only the caller knows its type
    error: SerializedError | None = None

    @classmethod
    def of_result(cls, call_id: int, result: Any, encode: Callable[[Any], bytes] = encode) -> Reply:
        """Raises TypeError for a result that cannot be serialized."""
        return cls(call_id, msgspec.Raw(encode(result)))

    @classmethod
    def of_error(cls, call_id: int, error: Exception) -> Reply:
        return cls(call_id, msgspec.Raw(encode(None)), SerializedError.of(error))

    def unwrap(self, returns: Any = Any, *, error_prefix: str = "") -> Any:
        """Return the result as the type `returns`, or raise the error."""
        if self.error is not None:
            raise self.error.rebuild(error_prefix)
        return msgspec.msgpack.decode(self.result, type=returns)


class Heartbeat(WireMessage):
    used_cpu: bool = True  # whether the process used the CPU since the previous heartbeat


class Failed(WireMessage):
    """The last message of a process that cannot go on. It then waits for its parent to kill it."""

    error: SerializedError

    @classmethod
    def of(cls, error: Exception, process_name: str) -> Failed:
        """An unexpected error is also logged here, where its traceback is."""
        if not isinstance(error, ConfigError | WorkerDiedError):
            logger.error("%s failed.", process_name, exc_info=error)
            error = RuntimeError(f"{type(error).__name__}: {error}")
        return cls(SerializedError.of(error))

    @property
    def is_config_error(self) -> bool:
        return ConfigError.__name__ in self.error.types


def printable(text: str) -> str:
    """Escape the lone surrogates that a client's text may hold, which msgspec cannot encode."""
    return text.encode(errors="backslashreplace").decode()


def _family(*kinds: type[Exception]) -> Iterator[type[Exception]]:
    for kind in kinds:
        yield kind
        yield from _family(*kind.__subclasses__())
