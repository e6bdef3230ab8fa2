"""WorkerLoop: carries out an executor's orders, in a process that holds one worker."""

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
from minivllm.ipc import curve
from minivllm.protocol.control import WeightState
from minivllm.protocol.errors import ConfigError
from minivllm.protocol.step import ModelRunnerOutput, PendingOutput
from minivllm.worker.share import take_share

logger = logging.getLogger(__name__)

_BUSY_SHARE = 0.02  # of one processor. A process that only waits stays below it.
# The arguments of Worker's methods that plain data does not bring back as they were.
_ARGUMENT_TYPES: dict[Any, Any] = {
    "wake_up": tuple[frozenset[str]],
    "restore_weight_state": tuple[WeightState],
}


class WorkerLoop:
    """Returns once every worker has joined. That comes before torch, which is slow to import."""

    def __init__(self, ticket_text: str) -> None:
        ticket = msgspec.json.decode(ticket_text, type=messages.Ticket)
        self._rank = ticket.rank
        prefix = f"%(levelname)s %(asctime)s [worker {ticket.rank}]"
        logging.basicConfig(format=f"{prefix} %(message)s", datefmt="%m-%d %X")
        logging.getLogger("minivllm").setLevel(ticket.log_level)
        context = zmq.Context()
        self._orders, self._reports = ends = [context.socket(k) for k in (zmq.SUB, zmq.PUSH)]
        self._orders.subscribe(b"")
        for end, address in zip(ends, ticket.addresses, strict=True):
            end.set_hwm(0)
            end.reconnect_ivl = -1  # it would go on without the orders that it has missed
            if ticket.secret:
                curve.secure(end, ticket.secret, messages.KEY_PURPOSE, is_server=False)
            end.connect(address)
        self._sending, self._is_busy = threading.Lock(), threading.Event()
        self._sampled: dict[int, PendingOutput] = {}
        threading.Thread(target=self._beat, args=[ticket.beat_seconds], daemon=True).start()
        self._answer(messages.HELLO, None)
        self._orders.poll()

    def run(self) -> NoReturn:
        decode = messages.decoder(tuple[int, messages.Order])
        try:
            while True:
                data = self._orders.recv()
                self._is_busy.set()
                self._obey(*decode(data))
                self._is_busy.clear()
        except ConfigError as error:
            self._send(messages.Failed(self._rank, str(error), is_config_error=True))
        except Exception as error:
            logger.exception("The worker failed.")
            self._send(messages.Failed(self._rank, f"{type(error).__name__}: {error}", False))
        while True:  # until the executor ends us. To exit would make the others fail too.
            time.sleep(60)

    def _obey(self, number: int, order: messages.Order) -> None:
        match order:
            case messages.Execute(step):
                self._worker.stepper.execute_model(step)
            case messages.Sample(masks):
                self._sampled[number] = self._worker.stepper.sample_tokens(masks)
            case messages.Settle(wanted):
                output = self._sampled[wanted]()
                # Any that are older were given up, after Ctrl-C.
                self._sampled = {n: wait for n, wait in self._sampled.items() if n > wanted}
                if self._worker.runner.kernels.ranks.tp_rank:  # the rest is the same as rank 0's
                    output = ModelRunnerOutput(errors=output.errors, kv_reports=output.kv_reports)
                self._answer(number, output)
            case messages.Propose(step):
                self._answer(number, self._worker.runner.propose_drafts(step))
            case messages.Call(packed):
                self._call(number, packed)
            case _:
                self._answer(number, self._start_up(order))

    def _start_up(self, order: messages.Order) -> Any:
        """Each step begins once all workers have finished the one before."""
        match order:
            case messages.Start(config, seats):
                gc.disable()  # collections take a seventh of the time of importing torch
                seat = seats[self._rank]
                parallel = replace(config.parallel_config, rank=self._rank)
                parallel = replace(
                    parallel, local_rank=seat.local_rank, local_world_size=seat.local_world_size
                )
                config = replace(config, parallel_config=parallel)
                self._config = take_share(config, seat.gpu, seat.num_threads)
                from minivllm.executor.rendezvous import Rendezvous

                self._rendezvous = Rendezvous(self._config, seats)
                gc.enable()
                return self._rendezvous.port
            case messages.Join(port):
                self._ranks = self._rendezvous.join(port)
            case messages.Load():
                from minivllm.worker.worker import Worker

                self._worker = Worker(self._config, self._ranks)
                return self._worker.plan_capacity(), self._worker.runner.kv_cache_spec
            case messages.Initialize(info):
                self._worker.initialize(info)
                gc.freeze()  # or a full collection would walk all of torch between two tokens
        return None

    def _call(self, number: int, packed: msgspec.Raw) -> None:
        try:
            method, args, kwargs = messages.decoder(Any)(packed)
            if method in _ARGUMENT_TYPES:
                args = msgspec.convert(args, _ARGUMENT_TYPES[method])
            self._answer(number, self._worker.run_method(method, args, kwargs))
        except Exception as error:
            known = (n for n, kind in messages.CALL_ERRORS.items() if isinstance(error, kind))
            if (name := next(known, None)) is None:
                logger.exception("A call failed.")
            self._answer(number, None, (name or type(error).__name__, str(error)))

    def _answer(self, number: int, value: Any, error: tuple[str, str] | None = None) -> None:
        self._send(messages.Answer(self._rank, number, msgspec.Raw(messages.encode(value)), error))

    def _send(self, report: messages.Report) -> None:
        with self._sending:
            self._reports.send(messages.encode(report))

    def _beat(self, seconds: float) -> NoReturn:
        """Only while there is work, so an idle worker never wakes."""
        while True:
            self._is_busy.wait()
            before = time.process_time()
            time.sleep(seconds)
            has_computed = time.process_time() - before > _BUSY_SHARE * seconds
            self._send(messages.Beat(self._rank, has_computed))
