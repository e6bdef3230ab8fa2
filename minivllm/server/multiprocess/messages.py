"""The messages between the coordinator and an API server, besides those of `ipc.rpc`.

There are two channels. The event loop of the API server uses one. The other is for blocking calls
from any of its threads, which the coordinator answers at once.
"""

from __future__ import annotations

from minivllm.config.async_engine_args import AsyncConfig
from minivllm.config.options.server_args import ServerArgs
from minivllm.ipc.rpc import Call, Reply, WireMessage
from minivllm.protocol.core import EngineCoreOutput, EngineCoreRequest
from minivllm.protocol.lora import LoRARequest


class StartServer(WireMessage):
    args: ServerArgs
    config: AsyncConfig  # the config still lacks the engine's capacity, but can load the tokenizer
    index: int
    connections_fd: int  # the socket on which clients' connections are passed
    counters_fd: int  # the admission counters, which all servers map


class Submit(WireMessage):
    """A call of `AsyncLLM.submit`, which gets a Reply like any other."""

    call_id: int
    request_id: str  # the client's request id; the core's id is in `request`
    request: EngineCoreRequest
    queued_ts: float
    lora: LoRARequest | None
    trace_headers: dict[str, str]
    data_parallel_rank: int | None


class StepOutputs(WireMessage):
    outputs: list[EngineCoreOutput]  # an API server gets only its own requests' outputs
    timestamp: float


class EngineState(WireMessage):
    """What each API server keeps a copy of. It confirms each update with a Reply."""

    call_id: int
    adapters: dict[str, LoRARequest]
    cause_of_death: str | None


ToCoordinator = Call | Submit | Reply
ToServer = Reply | StepOutputs | EngineState
