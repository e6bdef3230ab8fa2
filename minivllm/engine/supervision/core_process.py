"""The process in which EngineCore runs under AsyncLLM. CoreClient starts it with `python -m`.

It knows no text, and imports transformers only for a model that runs on its classes.
"""

from __future__ import annotations

import faulthandler
import gc
import logging
import os
import shutil
import signal
import sys
import threading
import time
from dataclasses import replace
from typing import TYPE_CHECKING, NoReturn

import msgspec
import zmq

from minivllm.config.logs import configure_logging
from minivllm.core.control import Control
from minivllm.engine.choices import resume_choices, split_into_choices
from minivllm.engine.supervision import wire
from minivllm.ipc import children
from minivllm.ipc.lifeline import exit_with_parent, signal_on_close
from minivllm.protocol.core import UtilityRequest, UtilityResult
from minivllm.protocol.errors import ConfigError, RequestError, WorkerDiedError

if TYPE_CHECKING:
    from minivllm.core.engine_core import EngineCore

logger = logging.getLogger(
    "minivllm.engine.supervision.core_process"
)  # __name__ is "__main__" here

UTILITY_METHODS = frozenset({"add_lora", "remove_loras", "describe_blocks"})  # of EngineCore
CONTROL_METHODS = frozenset(
    {"reset_prefix_cache", "pause", "resume", "sleep", "wake_up", "call_workers"}
    | {"start_weight_update", "expect_weights", "write_weights", "finish_weight_update"}
    | {"flush_stored_kv"}
)


def main(directory: str, lifeline: int, parent_pid: int) -> NoReturn:
    children.leave_signals_to_parent()
    os.set_inheritable(lifeline, False)  # so that it closes when this process ends
    faulthandler.enable()  # a native crash leaves its Python stack in the log
    channel = Channel(directory)
    threading.Thread(
        target=exit_with_parent, args=(directory, lifeline, parent_pid), daemon=True
    ).start()
    channel.wait_until_connected()
    # Connected sockets need no files. With these gone, no way of dying leaves anything behind.
    shutil.rmtree(directory, ignore_errors=True)
    signal_on_close(lifeline, signal.SIGKILL)
    try:
        configure_logging()
        core = load_core(channel.receive())
        weights, *_ = core.executor.collective_rpc("get_weight_state", (), {})
        channel.send(wire.Ready(replace(core.info, weights_identity=weights.identity)))
        serve(Control(core), channel)
    except ConfigError as error:
        channel.send(wire.Failed(str(error), is_config_error=True))
    except WorkerDiedError as error:
        channel.send(wire.Failed(str(error), False, from_outside=error.from_outside))
    except Exception as error:
        logger.exception("EngineCore failed.")
        channel.send(wire.Failed(f"{type(error).__name__}: {error}", is_config_error=False))
    time.sleep(5)  # the parent ends us once it has the message, which must not lose the race
    os._exit(1)


def load_core(start: wire.ToCore) -> EngineCore:
    thresholds = gc.get_threshold()
    gc.set_threshold(1_000_000)  # collections take a seventh of the time of importing torch
    from minivllm.core.engine_core import EngineCore
    from minivllm.executor import create_executor

    assert isinstance(start, wire.Start)
    core = EngineCore(start.config, create_executor(start.config))
    gc.set_threshold(*thresholds)
    gc.freeze()  # or a full collection would walk all of torch between two tokens
    return core


def serve(control: Control, channel: Channel) -> NoReturn:
    """A step follows every message, even with nothing to run, so an abort shows in the stats."""
    executor = control.core.executor
    while True:
        if not control.has_work():
            while executor.death_fd is not None and not channel.wait(executor.death_fd):
                executor.check_health()
            handle(control, channel, channel.receive())  # sleeps until there is one
        while channel.has_message():
            handle(control, channel, channel.receive())
        outputs = control.step()
        channel.send(wire.Step(outputs, None if control.has_work() else channel.num_received))


def handle(control: Control, channel: Channel, message: wire.ToCore) -> None:
    core = control.core
    match message:
        case wire.Add(request, None):
            for choice in split_into_choices(request):
                core.add_request(choice)
        case wire.Add(request, dict(outputs)):
            for choice in resume_choices(request, outputs):
                core.add_request(choice)
        case wire.Abort(request_ids):
            core.abort_requests(request_ids)
        case wire.Call(call):
            channel.send(wire.Reply(call_utility(control, call), control.state))
        case wire.Restore(state):
            control.restore(state)


def call_utility(control: Control, call: UtilityRequest) -> UtilityResult:
    if call.method not in UTILITY_METHODS | CONTROL_METHODS:
        return UtilityResult(call.call_id, error=f"{call.method!r} is not a utility method.")
    owner = control if call.method in CONTROL_METHODS else control.core
    try:
        result = getattr(owner, call.method)(*call.args)
        msgspec.msgpack.encode(result)  # an extension may return what cannot be sent
        return UtilityResult(call.call_id, result)
    except WorkerDiedError:
        raise
    except (RequestError, ConfigError) as error:
        return UtilityResult(call.call_id, error=str(error))
    except (TypeError, ValueError) as error:
        return UtilityResult(call.call_id, error=f"{call.method} failed: {error}")
    except Exception as error:
        if owner is not control:  # whose state is true whatever fails
            raise
        logger.exception("%s failed.", call.method)
        message = f"{call.method} failed. {type(error).__name__}: {error}"
        return UtilityResult(call.call_id, error=message, is_callers_fault=False)


class Channel:
    """The core's ends of the sockets. Neither has a limit, so a send never stalls a step."""

    def __init__(self, directory: str) -> None:
        context = zmq.Context()
        self._inbox, self._outbox = context.socket(zmq.PULL), context.socket(zmq.PUSH)
        sockets = (self._inbox, self._outbox)
        for socket, address in zip(sockets, wire.addresses(directory), strict=True):
            socket.set_hwm(0)
            socket.bind(address)
        self._encode = msgspec.msgpack.Encoder().encode
        self._decode = msgspec.msgpack.Decoder(wire.ToCore).decode
        self.num_received = 0

    def wait_until_connected(self) -> None:
        self._inbox.poll(flags=zmq.POLLIN)  # the parent has sent Start
        self._outbox.poll(flags=zmq.POLLOUT)

    def has_message(self) -> bool:
        return bool(self._inbox.get(zmq.EVENTS))  # POLLIN is the only event that it can have

    def wait(self, alarm_fd: int) -> bool:
        """Sleep until there is a message, or else until the descriptor is readable."""
        zmq.zmq_poll([(self._inbox, zmq.POLLIN), (alarm_fd, zmq.POLLIN)], -1)
        return self.has_message()

    def receive(self) -> wire.ToCore:
        self.num_received += 1
        return self._decode(self._inbox.recv())

    def send(self, message: wire.FromCore) -> None:
        self._outbox.send(self._encode(message))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
