"""WorkerGroup: broadcasts commands to the workers' processes, and waits for their replies.

A wait ends with WorkerDiedError if a worker dies, fails, freezes or makes no progress.
"""

from __future__ import annotations

import contextlib
import itertools
import logging
import secrets
import shutil
import socket
import time
from collections.abc import Iterable
from typing import NoReturn
from weakref import WeakValueDictionary

import zmq

from minivllm.executor import messages
from minivllm.executor.launcher import LOOPBACK, Launcher
from minivllm.ipc import children, curve
from minivllm.ipc.liveness import Liveness
from minivllm.ipc.rpc import Failed, Heartbeat, Reply
from minivllm.protocol.errors import WorkerDiedError

# A worker's failure is reported after this delay, as another worker's death may be its real cause.
_GRACE_TICKS = 3


class Replies(dict[int, Reply]):
    """The replies to one command, by rank. They are collected only while this is referenced."""


class WorkerGroup:
    """Owns the launcher. After any failure, every worker is killed."""

    def __init__(self, launcher: Launcher, timeout: float) -> None:
        self._launcher, self._timeout, self._tick = launcher, timeout, min(1.0, timeout / 8)
        self._ranks = range(len(launcher.placements))
        self._numbers = itertools.count(messages.HELLO + 1)
        self._open: WeakValueDictionary[int, Replies] = WeakValueDictionary()
        self._exits: list[tuple[int, str, bool]] = []
        self._first_failure = ""  # the first failure that any worker has reported
        self._failure: tuple[str, bool] | None = None
        self._cleanup = contextlib.ExitStack()
        self._cleanup.callback(launcher.stop)

    def start(self) -> None:
        cleanup, host = self._cleanup, self._launcher.host
        self._death_reader, self._death_writer = map(cleanup.enter_context, socket.socketpair())
        self.death_fd = self._death_reader.fileno()
        context = cleanup.enter_context(zmq.Context())
        # One send reaches all workers, so not even Ctrl-C can leave some without a command.
        self._commands, self._responses = ends = [context.socket(k) for k in (zmq.XPUB, zmq.PULL)]
        secret = None if host == LOOPBACK else secrets.token_bytes(32)
        directory = "" if secret else children.make_socket_folder(cleanup)
        self._commands.xpub_verbose = True
        for index, end in enumerate(map(cleanup.enter_context, ends)):
            end.linger = 0
            end.set_hwm(0)  # with no high-water mark, a send neither blocks nor drops
            if secret:
                curve.secure(end, secret, messages.KEY_PURPOSE, is_server=True)
            end.bind(f"tcp://{host}:*" if secret else f"ipc://{directory}/{index}")
        self._poller = zmq.Poller()
        self._poller.register(self._responses, zmq.POLLIN)
        self._poller.register(self.death_fd, zmq.POLLIN)

        addresses = [end.getsockopt_string(zmq.LAST_ENDPOINT) for end in ends]
        rest = addresses, secret, self._tick / 2, logging.getLogger("minivllm").getEffectiveLevel()
        handshakes = [messages.encode(messages.WorkerHandshake(r, *rest)) for r in self._ranks]
        hellos = self._open[messages.HELLO] = Replies()
        self._launcher.start(handshakes, directory, self._note_exit)
        self.wait(hellos, is_joining=True)
        for _ in self._ranks:  # a worker misses the commands that precede its subscription
            if not self._commands.poll(round(1000 * self._timeout)):
                self.check_health()
                self._time_out(self._ranks, "did not all join in")
            self._commands.recv()
        # Connected sockets need no files, so deleting them now leaves nothing behind in a crash.
        shutil.rmtree(directory, ignore_errors=True)

    def ask(self, command: messages.Command) -> Replies:
        """Send a command. Returns at once; `wait` fills in the replies."""
        replies = self._open[self.tell(command)] = Replies()
        return replies

    def tell(self, command: messages.Command) -> int:
        """Send a command that gets no reply. Returns its number."""
        self.check_health()
        number = next(self._numbers)
        self._commands.send(messages.encode((number, command)))
        return number

    def wait(
        self, replies: Replies, *, may_idle: bool = False, is_joining: bool = False
    ) -> list[Reply]:
        """The replies by rank. With `may_idle`, workers may use no CPU, as during a download."""
        workers, timeout = [Liveness() for _ in self._ranks], self._timeout
        waited, grace_ticks, next_tick = 0.0, 0, time.monotonic() + self._tick
        while len(replies) < len(self._ranks):
            self.check_health()
            if self._responses in dict(self._poller.poll(round(1000 * self._tick))):
                rank, message = messages.decoder(messages.Response)(self._responses.recv())
                workers[rank].note_message()
                match message:
                    case Reply(number, _, error):
                        self._open.get(number, Replies())[rank] = message
                        if error and rank in replies:  # peers may wait for a failed rank forever
                            may_idle = False
                    case Heartbeat(used_cpu=True):
                        workers[rank].note_cpu_use()
                    case Failed(error, is_config_error=True):
                        self.close()
                        raise error.rebuild(f"{self._name([rank])}: ")
                    case Failed(error) if not self._first_failure:
                        self._first_failure = f"{self._name([rank])} failed. {error.message}"
            if time.monotonic() < next_tick:
                continue
            next_tick, waited = time.monotonic() + self._tick, waited + self._tick
            for worker in workers:
                worker.tick(self._tick)
                if may_idle:
                    worker.note_cpu_use()
            late = [rank for rank in self._ranks if rank not in replies]
            if late and is_joining and waited > timeout:
                self._time_out(late, "did not join in")
            if silent := [rank for rank in late if workers[rank].silent > timeout]:
                self._time_out(silent, "froze or lost the network, and said nothing for")
            if self._first_failure:
                grace_ticks += 1
                all_alive = all(workers[r].silent < (_GRACE_TICKS - 0.5) * self._tick for r in late)
                if grace_ticks >= _GRACE_TICKS and all_alive:
                    self._fail(self._first_failure)
            if late and all(worker.stalled > timeout for worker in workers):
                self._time_out(late, "had work, and did nothing for", from_outside=False)
        return [replies[rank] for rank in self._ranks]

    def check_health(self) -> None:
        if self._exits and not self._failure:
            rank, what, from_outside = self._exits[0]
            self._fail(f"{self._name([rank])} {what.rstrip('.')}.", from_outside)
        if self._failure:
            raise WorkerDiedError(*self._failure)

    def close(self) -> None:
        """Safe to call twice."""
        self._failure = self._failure or ("The workers were shut down.", True)
        self._cleanup.close()

    def _note_exit(self, rank: int, what: str, from_outside: bool) -> None:
        self._exits.append((rank, what, from_outside))
        with contextlib.suppress(OSError):  # the worker group may be closed already
            self._death_writer.send(b"!")

    def _time_out(self, ranks: Iterable[int], what: str, from_outside: bool = True) -> NoReturn:
        limit = f"{self._timeout:g} s (--distributed-timeout-seconds)"
        self._fail(f"{self._name(ranks)} {what} {limit}.", from_outside)

    def _fail(self, message: str, from_outside: bool = False) -> NoReturn:
        self._failure = message, from_outside
        self.close()
        raise WorkerDiedError(message, from_outside)

    def _name(self, ranks: Iterable[int]) -> str:
        hosts = {rank: self._launcher.placements[rank].host for rank in ranks}
        names = [f"{r}" if host == LOOPBACK else f"{r} (on {host})" for r, host in hosts.items()]
        return f"{'Workers' if len(names) > 1 else 'Worker'} {', '.join(names)}"
