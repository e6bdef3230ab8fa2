"""The messages on the two sockets between AsyncLLM and the core's process.

msgspec decodes them into these types and no others, so bytes from a socket can never run code.
"""

from __future__ import annotations

from typing import Any

import msgspec

from minivllm.config import VllmConfig
from minivllm.protocol.control import ControlState
from minivllm.protocol.core import (
    EngineCoreOutputs,
    EngineCoreRequest,
    EngineInfo,
    UtilityRequest,
    UtilityResult,
)
from minivllm.protocol.errors import RequestError
from minivllm.protocol.sampling_params import SamplingParams


class _Message(msgspec.Struct, tag=True, array_like=True):
    pass


class Start(_Message):
    config: VllmConfig


class Restore(_Message):
    state: ControlState  # of the core that this one replaces


class Add(_Message):
    request: EngineCoreRequest  # for all of its `params.n` choices
    # When it resumes: the output so far of each choice that is still open, by index.
    outputs: dict[int, list[int]] | None = None


class Abort(_Message):
    request_ids: list[str]


class Call(_Message):
    request: UtilityRequest


class Ready(_Message):
    info: EngineInfo


class Step(_Message):
    outputs: EngineCoreOutputs
    idle_after: int | None  # if no work is left, the number of messages that the core has read


class Reply(_Message):
    result: UtilityResult
    state: ControlState  # after the call


class Failed(_Message):
    """The core's last message."""

    message: str
    is_config_error: bool
    from_outside: bool = False  # a worker was killed, and no request is to blame


ToCore = Start | Restore | Add | Abort | Call
FromCore = Ready | Step | Reply | Failed


def check_sendable(params: SamplingParams) -> None:
    """These two fields may hold any object."""
    if params.logits_processors:
        raise RequestError(
            "Functions in logits_processors cannot reach an engine in another process. Wrap them "
            "in an AdapterLogitsProcessor, and start the engine with --logits-processors.",
            "logits_processors",
        )
    if params.extra_args is not None:
        try:
            msgspec.msgpack.decode(msgspec.msgpack.encode(params.extra_args), type=dict[str, Any])
        except (TypeError, ValueError, OverflowError, RecursionError, msgspec.DecodeError) as error:
            raise RequestError(f"extra_args must be plain data: {error}.", "vllm_xargs") from None


def addresses(directory: str) -> tuple[str, str]:
    """Of the socket to the core, and of the one from it."""
    return f"ipc://{directory}/in", f"ipc://{directory}/out"
