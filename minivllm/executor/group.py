"""WorkerGroup: sends orders to the workers' processes, and waits for answers, but never for ever.

A wait counts ticks and reads no clock, so a pause of our own is not held against the workers.
"""

from __future__ import annotations

import contextlib
import itertools
import logging
import os
import secrets
import shutil
import socket
import time
from collections.abc import Iterable
from typing import NoReturn
from weakref import WeakValueDictionary

import msgspec
import zmq

from minivllm.executor import messages
from minivllm.executor.launcher import LOOPBACK, Launcher
from minivllm.ipc import children, curve
from minivllm.protocol.errors import ConfigError, WorkerDiedError

_GRACE_TICKS = 3  # in which a worker's failure may turn out to follow from another's death


class Answers(dict[int, messages.Answer]):
    """To one order, by rank. They are collected for as long as somebody holds this."""


class WorkerGroup:
    """Takes the launcher over. After any failure, it has ended every worker."""

    def __init__(self, launcher: Launcher, timeout: float) -> None:
        self._launcher, self._timeout, self._tick = launcher, timeout, min(1.0, timeout / 8)
        self._ranks = range(len(launcher.seats))
        self._numbers = itertools.count(messages.HELLO + 1)
        self._open: WeakValueDictionary[int, Answers] = WeakValueDictionary()
        self._exits: list[tuple[int, str, bool]] = []
        self._failed: messages.Failed | None = None  # the first, which may be another's doing
        self._failure: tuple[str, bool] | None = None
        self._owner_pid = os.getpid()
        self._cleanup = contextlib.ExitStack()
        self._cleanup.callback(launcher.stop)

    def start(self) -> None:
        cleanup, host = self._cleanup, self._launcher.host
        self._alarm, self._bell = map(cleanup.enter_context, socket.socketpair())
        self.death_fd = self._alarm.fileno()
        context = cleanup.enter_context(zmq.Context())
        # One send reaches all workers, so not even Ctrl-C can leave some without an order.
        self._orders, self._reports = ends = [context.socket(k) for k in (zmq.XPUB, zmq.PULL)]
        secret = None if host == LOOPBACK else secrets.token_bytes(32)
        directory = "" if secret else children.socket_folder(cleanup)
        self._orders.xpub_verbose = True
        for index, end in enumerate(map(cleanup.enter_context, ends)):
            end.linger = 0
            end.set_hwm(0)  # no limit, so a send neither blocks nor drops
            if secret:
                curve.secure(end, secret, messages.KEY_PURPOSE, is_server=True)
            end.bind(f"tcp://{host}:*" if secret else f"ipc://{directory}/{index}")
        self._poller = zmq.Poller()
        self._poller.register(self._reports, zmq.POLLIN)
        self._poller.register(self.death_fd, zmq.POLLIN)

        addresses = [end.getsockopt_string(zmq.LAST_ENDPOINT) for end in ends]
        rest = addresses, secret, self._tick / 2, logging.getLogger("minivllm").getEffectiveLevel()
        tickets = [msgspec.json.encode(messages.Ticket(r, *rest)).decode() for r in self._ranks]
        hellos = self._open[messages.HELLO] = Answers()
        self._launcher.start(tickets, self._note_exit)
        self.wait(hellos, is_joining=True)
        for _ in self._ranks:  # a worker misses the orders that precede its subscription
            if not self._orders.poll(round(1000 * self._timeout)):
                self.check_health()
                self._give_up(self._ranks, "did not all join in")
            self._orders.recv()
        # Connected sockets need no files. With these gone, no way of dying leaves anything behind.
        shutil.rmtree(directory, ignore_errors=True)

    def ask(self, order: messages.Order) -> Answers:
        """Returns at once."""
        answers = self._open[self.tell(order)] = Answers()
        return answers

    def tell(self, order: messages.Order) -> int:
        """For an order that gets no answer. Returns its number."""
        self.check_health()
        number = next(self._numbers)
        self._orders.send(messages.encode((number, order)))
        return number

    def wait(
        self, answers: Answers, *, may_idle: bool = False, is_joining: bool = False
    ) -> list[messages.Answer]:
        """By rank. With `may_idle`, the workers may rightly wait themselves, as for a download."""
        silent = dict.fromkeys(self._ranks, 0)  # ticks since each was heard from
        ticks = still = grace = 0
        limit, next_tick = self._timeout / self._tick, time.monotonic() + self._tick
        while len(answers) < len(self._ranks):
            self.check_health()
            if self._reports in dict(self._poller.poll(round(1000 * self._tick))):
                report = messages.decoder(messages.Report)(self._reports.recv())
                silent[report.rank] = 0
                match report:
                    case messages.Answer(rank, number, _, error):
                        self._open.get(number, Answers())[rank] = report
                        may_idle &= not (error and rank in answers)  # the rest may wait for it
                    case messages.Beat(_, has_computed=True):
                        still = 0
                    case messages.Failed(rank, message, is_config_error=True):
                        self.close()
                        raise ConfigError(f"{self._name([rank])}: {message}")
                    case messages.Failed():
                        self._failed = self._failed or report
            if time.monotonic() < next_tick:
                continue
            next_tick, failed = time.monotonic() + self._tick, self._failed
            ticks, still, grace = ticks + 1, 0 if may_idle else still + 1, grace + bool(failed)
            silent = {rank: count + 1 for rank, count in silent.items()}
            late = [rank for rank in self._ranks if rank not in answers]
            if late and is_joining and ticks > limit:
                self._give_up(late, "did not join in")
            if mute := [rank for rank in late if silent[rank] > limit]:
                self._give_up(mute, "froze or lost the network, and said nothing for")
            if failed and grace >= _GRACE_TICKS and all(silent[r] < _GRACE_TICKS for r in late):
                self._fail(f"{self._name([failed.rank])} failed. {failed.message}")
            if late and still > limit:
                self._give_up(late, "had work, and did nothing for", from_outside=False)
        return [answers[rank] for rank in self._ranks]

    def check_health(self) -> None:
        if self._exits and not self._failure:
            rank, what, from_outside = self._exits[0]
            self._fail(f"{self._name([rank])} {what.rstrip('.')}.", from_outside)
        if self._failure:
            raise WorkerDiedError(*self._failure)

    def close(self) -> None:
        """Safe to call twice."""
        self._failure = self._failure or ("The workers were shut down.", True)
        if self.is_ours:
            self._cleanup.close()

    @property
    def is_ours(self) -> bool:
        """Not in a fork of its owner, whose exit must leave the workers alone."""
        return os.getpid() == self._owner_pid

    def _note_exit(self, rank: int, what: str, from_outside: bool) -> None:
        self._exits.append((rank, what, from_outside))
        with contextlib.suppress(OSError):  # we have closed
            self._bell.send(b"!")

    def _give_up(self, ranks: Iterable[int], what: str, from_outside: bool = True) -> NoReturn:
        limit = f"{self._timeout:g} s (--distributed-timeout-seconds)"
        self._fail(f"{self._name(ranks)} {what} {limit}.", from_outside)

    def _fail(self, message: str, from_outside: bool = False) -> NoReturn:
        self._failure = message, from_outside
        self.close()
        raise WorkerDiedError(message, from_outside)

    def _name(self, ranks: Iterable[int]) -> str:
        hosts = {rank: self._launcher.seats[rank].host for rank in ranks}
        names = [f"{r}" if host == LOOPBACK else f"{r} (on {host})" for r, host in hosts.items()]
        return f"Worker{'s' * (len(names) > 1)} {', '.join(names)}"
