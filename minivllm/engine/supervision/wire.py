"""The messages between AsyncLLM and the core's process, besides those of `ipc.rpc`."""

from __future__ import annotations

from typing import Any

import msgspec

from minivllm.ipc.rpc import Call, Failed, Reply, WireMessage
from minivllm.protocol.control import ControlState
from minivllm.protocol.core import EngineCoreOutputs, EngineCoreRequest, EngineInfo
from minivllm.protocol.errors import RequestError
from minivllm.protocol.sampling_params import SamplingParams


class Restore(WireMessage):
    state: ControlState  # the control state of the dead core that the receiver replaces


class Add(WireMessage):
    request: EngineCoreRequest  # one message carries all `params.n` choices of a request
    # For a resumed request: the output so far of each choice that is still open, by index.
    outputs: dict[int, list[int]] | None = None


class Abort(WireMessage):
    request_ids: list[str]


class Ready(WireMessage):
    info: EngineInfo


class StepDone(WireMessage):
    outputs: EngineCoreOutputs
    idle_after: int | None  # if no work is left, the number of messages that the core has read


class CallDone(WireMessage):
    reply: Reply
    state: ControlState  # the core's control state after the call


ToCore = Restore | Add | Abort | Call
FromCore = Ready | StepDone | CallDone | Failed


def check_sendable(params: SamplingParams) -> None:
    """Validate the two fields that may hold objects which cannot be serialized."""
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
