"""The process of one worker, which runs the commands that its executor broadcasts."""

from __future__ import annotations

import gc
import logging
import threading
import time
from dataclasses import replace
from typing import Any, NoReturn

import msgspec
import zmq

from minivllm.executor import messages
from minivllm.ipc import curve, rpc
from minivllm.ipc.lifeline import Lifeline
from minivllm.protocol.step import ModelRunnerOutput, PendingOutput
from minivllm.worker.share import take_share

logger = logging.getLogger(__name__)

_BUSY_SHARE = 0.02  # a process that only waits uses less than this share of one CPU


def main(payload: bytes, lifeline: Lifeline) -> NoReturn:
    loop = WorkerLoop(msgspec.msgpack.decode(payload, type=messages.WorkerHandshake))
    lifeline.remove_socket_folder()
    loop.run()


class WorkerLoop:
    """The constructor returns once every worker has connected, before the slow import of torch."""

    def __init__(self, handshake: messages.WorkerHandshake) -> None:
        self._rank = handshake.rank
        prefix = f"%(levelname)s %(asctime)s [worker {handshake.rank}]"
        logging.basicConfig(format=f"{prefix} %(message)s", datefmt="%m-%d %X")
        logging.getLogger("minivllm").setLevel(handshake.log_level)
        context = zmq.Context()
        self._commands, self._responses = ends = [context.socket(k) for k in (zmq.SUB, zmq.PUSH)]
        self._commands.subscribe(b"")
        for end, address in zip(ends, handshake.addresses, strict=True):
            end.set_hwm(0)
            end.reconnect_ivl = -1  # after a reconnect, the worker would have missed commands
            if handshake.secret:
                curve.secure(end, handshake.secret, messages.KEY_PURPOSE, is_server=False)
            end.connect(address)
        self._sending, self._is_busy = threading.Lock(), threading.Event()
        self._sampled: dict[int, PendingOutput] = {}
        interval = handshake.heartbeat_seconds
        threading.Thread(target=self._send_heartbeats, args=[interval], daemon=True).start()
        self._reply(messages.HELLO, None)
        self._commands.poll()

    def run(self) -> NoReturn:
        decode = messages.decoder(tuple[int, messages.Command])
        try:
            while True:
                data = self._commands.recv()
                self._is_busy.set()
                self._execute(*decode(data))
                self._is_busy.clear()
        except Exception as error:
            self._send(rpc.Failed.of(error, "The worker"))
        while True:  # a failed worker waits to be killed, as its exit would fail the other workers
            time.sleep(60)

    def _execute(self, number: int, command: messages.Command) -> None:
        match command:
            case messages.Execute(step):
                self._worker.stepper.execute_model(step)
            case messages.Sample(masks):
                self._sampled[number] = self._worker.stepper.sample_tokens(masks)
            case messages.GetOutput(wanted):
                output = self._sampled[wanted]()
                # Older outputs were abandoned after a Ctrl-C, so they are dropped too.
                self._sampled = {n: wait for n, wait in self._sampled.items() if n > wanted}
                if self._worker.runner.kernels.ranks.tp_rank:  # only TP rank 0 sends the tokens
                    output = ModelRunnerOutput(errors=output.errors, kv_reports=output.kv_reports)
                self._reply(number, output)
            case messages.Propose(step):
                self._reply(number, self._worker.propose_drafts(step))
            case messages.CollectiveRpc(call):
                self._call(number, call)
            case _:
                self._reply(number, self._start_up(command))

    def _start_up(self, command: messages.Command) -> Any:
        """Each phase of start-up begins once all workers have finished the one before."""
        match command:
            case messages.Start(config, placements):
                gc.disable()  # garbage collection takes a seventh of the time to import torch
                placement = placements[self._rank]
                parallel = replace(
                    config.parallel_config,
                    rank=self._rank,
                    local_rank=placement.local_rank,
                    local_world_size=placement.local_world_size,
                )
                config = replace(config, parallel_config=parallel)
                self._config = take_share(config, placement.gpu, placement.num_threads)
                from minivllm.executor.rendezvous import Rendezvous

                self._rendezvous = Rendezvous(self._config, placements)
                gc.enable()
                return self._rendezvous.port
            case messages.Join(port):
                self._ranks = self._rendezvous.join(port)
            case messages.Load():
                from minivllm.worker.worker import create_worker

                self._worker = create_worker(self._config, self._ranks)
                return self._worker.plan_capacity(), self._worker.runner.kv_cache_spec
            case messages.Initialize(info):
                self._worker.initialize(info)
                gc.freeze()  # unfrozen, a full GC would walk all of torch between two tokens
        return None

    def _call(self, number: int, encoded: msgspec.Raw) -> None:
        try:
            call = messages.decoder(rpc.Call)(encoded)
            self._reply(number, self._worker.run_method(call.method, call.args, call.kwargs))
        except (TypeError, ValueError) as error:  # bad RPC arguments are the caller's fault
            self._send(rpc.Reply.of_error(number, error))
        except Exception as error:
            logger.exception("A call failed.")
            failure = RuntimeError(f"Worker {self._rank} raised {type(error).__name__}: {error}")
            self._send(rpc.Reply.of_error(number, failure))

    def _reply(self, number: int, value: Any) -> None:
        self._send(rpc.Reply.of_result(number, value, messages.encode))

    def _send(self, message: rpc.WireMessage) -> None:
        with self._sending:
            self._responses.send(rpc.encode((self._rank, message)))

    def _send_heartbeats(self, seconds: float) -> NoReturn:
        """Heartbeats are sent only during a command, so an idle worker never wakes."""
        while True:
            self._is_busy.wait()
            before = time.process_time()
            time.sleep(seconds)
            used_cpu = time.process_time() - before > _BUSY_SHARE * seconds
            self._send(rpc.Heartbeat(used_cpu))
