"""The process in which EngineCore runs under AsyncLLM. CoreClient starts it.

It handles token ids only, and imports transformers only for the transformers backend.
"""

from __future__ import annotations

import gc
import logging
import os
import time
from dataclasses import replace
from typing import TYPE_CHECKING, NoReturn

import msgspec

from minivllm.config import VllmConfig
from minivllm.config.logs import configure_logging
from minivllm.core.control import Control
from minivllm.engine.choices import split_into_choices
from minivllm.engine.supervision import wire
from minivllm.ipc import rpc
from minivllm.ipc.channel import Channel, accept_parent
from minivllm.ipc.lifeline import Lifeline
from minivllm.protocol.errors import ConfigError, RequestError, WorkerDiedError

if TYPE_CHECKING:
    from minivllm.core.engine_core import EngineCore

logger = logging.getLogger(__name__)

# The methods of EngineCore that the front end may call, besides the verbs of Control.
UTILITY_METHODS = frozenset({"add_lora", "remove_loras", "describe_blocks"})


def main(payload: bytes, lifeline: Lifeline) -> NoReturn:
    (channel,) = accept_parent(lifeline, wire.ToCore)
    try:
        configure_logging()
        core = load_core(msgspec.msgpack.decode(payload, type=VllmConfig))
        weights, *_ = core.executor.collective_rpc("get_weight_state", (), {})
        channel.send(wire.Ready(replace(core.info, weights_identity=weights.identity)))
        run_busy_loop(Control(core), channel)
    except Exception as error:
        channel.send(rpc.Failed.of(error, "EngineCore"))
    # Exiting now could drop the failure message. The parent kills the core on reading it.
    time.sleep(5)
    os._exit(1)


def load_core(config: VllmConfig) -> EngineCore:
    thresholds = gc.get_threshold()
    gc.set_threshold(1_000_000)  # garbage collection takes a seventh of the time to import torch
    from minivllm.core.engine_core import EngineCore
    from minivllm.executor import create_executor

    core = EngineCore(config, create_executor(config))
    gc.set_threshold(*thresholds)
    gc.freeze()  # unfrozen, a full garbage collection would walk all of torch between two tokens
    return core


def run_busy_loop(control: Control, channel: Channel) -> NoReturn:
    """A step follows every message, even with nothing to run, so an abort shows in the stats."""
    executor, num_received = control.core.executor, 0
    while True:
        if control.has_work():
            message = channel.poll()
        elif executor.death_fd is None:
            message = channel.receive()
        else:  # an idle core sleeps until a message arrives or a worker dies
            while (message := channel.poll()) is None:
                executor.check_health()
                channel.wait(executor.death_fd)
        while message is not None:
            num_received += 1
            handle(control, channel, message)
            message = channel.poll()
        outputs = control.step()
        channel.send(wire.StepDone(outputs, None if control.has_work() else num_received))


def handle(control: Control, channel: Channel, message: wire.ToCore) -> None:
    core = control.core
    match message:
        case wire.Add(request, outputs):
            for choice in split_into_choices(request, outputs):
                core.add_request(choice)
        case wire.Abort(request_ids):
            core.abort_requests(request_ids)
        case rpc.Call():
            channel.send(wire.CallDone(call_utility(control, message), control.state))
        case wire.Restore(state):
            control.restore(state)


def call_utility(control: Control, call: rpc.Call) -> rpc.Reply:
    """Bad arguments give the caller a ValueError, and any other failure a RuntimeError."""
    name, is_verb = call.method, control.has_verb(call.method)
    failure: Exception
    try:
        if not is_verb and name not in UTILITY_METHODS:
            raise RequestError(f"{name!r} is not a utility method.")
        result = getattr(control if is_verb else control.core, name)(*call.args, **call.kwargs)
        return rpc.Reply.of_result(call.call_id, result)
    except WorkerDiedError:
        raise
    except (RequestError, ConfigError) as error:
        failure = error
    except (TypeError, ValueError) as error:
        failure = ValueError(f"{name} failed: {error}")
    except Exception as error:
        if not is_verb:  # only Control keeps its state consistent through any failure
            raise
        logger.exception("%s failed.", name)
        failure = RuntimeError(f"{name} failed. {type(error).__name__}: {error}")
    return rpc.Reply.of_error(call.call_id, failure)
