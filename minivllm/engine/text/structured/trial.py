"""Writes and tries each new grammar in a process of its own, before the engine relies on it.

Some take minutes or gigabytes to convert or to compile, or overflow llguidance's stack. A thread
could be neither stopped nor survived. So a child process loads the vocabulary once, and forks for
each trial. A trial that fails costs no restart, and one that ends gives all its memory back.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import resource
import signal
import socket
import subprocess
import sys
import threading
import traceback
import warnings
import weakref
from collections.abc import Callable
from dataclasses import astuple
from pathlib import Path
from typing import Any

from minivllm.engine.text.json_numbers import has_too_many_numbers
from minivllm.engine.text.structured.json_schema import JsonStyle
from minivllm.engine.text.structured.lark import TOO_LONG, write_grammar
from minivllm.ipc import children
from minivllm.protocol.core import TokenTable
from minivllm.protocol.structured_outputs import MAX_GRAMMAR_LENGTH

# A grammar in Lark, and why it cannot be enforced. One of the two is empty.
Verdict = tuple[str, str]

MAX_SECONDS = 5  # of processor time, so that a busy machine refuses no more than an idle one
# The time limit of each queue, as a share of MAX_SECONDS. A grammar that runs out of time starts
# again in the next queue. Each runs one trial at a time, so a quick one waits for no slow one.
_QUEUES = (0.01, 0.1, 1)
_LONG_QUESTION = 2**14  # bytes. A longer one is seldom quick, and starts in the second queue.
_MAX_BYTES = 2**28  # that one trial may allocate
_STACK_BYTES = 3 << 19  # less than any thread has that will run the grammar
_MAX_CACHE_BYTES, _BYTES_PER_VERDICT = 2**24, 400
_MAX_FAULT_LENGTH = 1000
_TOO_LARGE = "It has too many parts, or its references are nested too deeply"


class GrammarTrials:
    """Thread-safe. The child starts at the first grammar, and again if it has been killed."""

    def __init__(
        self, table: TokenTable, added_ids: dict[str, int], special_ids: dict[str, int]
    ) -> None:
        self._table, self._names = table, [added_ids, special_ids]
        # By the question's hash and the time limit. None means that the time ran out.
        self._verdicts: dict[tuple[bytes, float], Verdict | None] = {}
        self._cache_bytes = 0
        self._queues = {share * MAX_SECONDS: threading.Lock() for share in _QUEUES}
        self._child: tuple[children.Child, socket.socket] | None = None
        self._lock = threading.Lock()

    def check(self, kind: str, value: Any, style: JsonStyle) -> Verdict:
        """Raises TypeError, ValueError or RecursionError for a value that is not JSON."""
        if has_too_many_numbers(value):
            return "", "It has too many numbers. Make it smaller"
        question = _line([kind, value, astuple(style)])
        if len(question) > 6 * MAX_GRAMMAR_LENGTH:  # even if each character was escaped
            return "", TOO_LONG
        digest = hashlib.sha256(question).digest()
        queues = list(self._queues.items())
        for seconds, queue in queues[1:] if len(question) > _LONG_QUESTION else queues:
            verdicts, key = self._verdicts, (digest, seconds)
            if key not in verdicts:
                with queue:
                    verdicts = self._verdicts  # the same may have been tried while we waited
                    if key not in verdicts:
                        verdicts[key] = self._try(question, seconds)
                        self._count(verdicts[key])
            if (verdict := verdicts[key]) is not None:
                return verdict
        return "", f"Compiling it takes more than {MAX_SECONDS} seconds. Make it smaller"

    def _count(self, verdict: Verdict | None) -> None:
        """Start a new cache when this one is full."""
        with self._lock:
            self._cache_bytes += _BYTES_PER_VERDICT + sum(map(sys.getsizeof, verdict or ()))
            if self._cache_bytes > _MAX_CACHE_BYTES:
                self._verdicts, self._cache_bytes = {}, 0

    def _try(self, question: bytes, seconds: float, may_retry: bool = True) -> Verdict | None:
        answer = None  # the verdict, or the exit status of a trial that gave none
        with contextlib.suppress(ConnectionError, ValueError), self._connect() as connection:
            connection.sendall(_line(seconds) + question)
            with connection.makefile("rb") as reader:
                answer = json.loads(reader.readline())
        if isinstance(answer, list):
            return answer[0], answer[1]
        if answer == -signal.SIGPROF:
            return None
        if answer in (-signal.SIGSEGV, -signal.SIGABRT, -signal.SIGBUS):
            return "", _TOO_LARGE
        if may_retry:  # it may have been killed from outside
            return self._try(question, seconds, may_retry=False)
        raise RuntimeError(f"The process that checks grammars ended with status {answer}.")

    def _connect(self) -> socket.socket:
        """A socket to a new fork of the child."""
        with self._lock:
            if self._child is None or self._child[0].poll() is not None:
                self._child = self._start()
            ours, theirs = socket.socketpair()
            with theirs, contextlib.suppress(ConnectionError):  # then `ours` is at its end
                socket.send_fds(self._child[1], [b"."], [theirs.fileno()])
            return ours

    def _start(self) -> tuple[children.Child, socket.socket]:
        if hasattr(self, "_end"):
            self._end()
        control, theirs = socket.socketpair()
        with theirs:
            fd = theirs.fileno()
            process = children.start(__name__, fd, stdin=subprocess.PIPE, pass_fds=[fd])
        self._end: weakref.finalize = weakref.finalize(self, _end, process, control, os.getpid())
        assert process.stdin is not None
        table = self._table
        with process.stdin as pipe:
            tokens = [token.hex() for token in table.tokens]
            pipe.write(_line([tokens, table.special_ids, table.eos_ids, self._names]))
        return process, control


def _end(process: children.Child, control: socket.socket, owner_pid: int) -> None:
    control.close()
    if os.getpid() == owner_pid:  # and not a fork of the owner, which is exiting
        children.end(process)


def _line(value: object) -> bytes:
    return f"{json.dumps(value)}\n".encode()


def _serve(control: socket.socket) -> None:
    """The child's main loop. It receives a socket for each trial, until its owner is gone."""
    from minivllm.core.grammar import GrammarCompiler

    tokens, special_ids, eos_ids, names = json.load(sys.stdin)
    compiler = GrammarCompiler(TokenTable(list(map(bytes.fromhex, tokens)), special_ids, eos_ids))

    def judge(question: bytes) -> Verdict:
        try:
            kind, value, style = json.loads(question)
            grammar = write_grammar(kind, value, JsonStyle(*style), *names)
            fault = compiler.find_fault(grammar)
        except RecursionError:
            fault = "It is nested too deeply"
        except MemoryError:
            fault = _TOO_LARGE
        except (ValueError, TypeError) as error:
            fault = str(error) or _TOO_LARGE  # the EBNF converter's MemoryError has no text
        return ("", fault[:_MAX_FAULT_LENGTH]) if fault else (grammar, "")

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(_STACK_BYTES)  # a fork runs on the stack of the thread that made it
    # Forking beside other threads is safe here, as they only wait for their own forks.
    warnings.simplefilter("ignore", DeprecationWarning)
    while fds := socket.recv_fds(control, 1, 1)[1]:
        threading.Thread(target=_supervise, args=[judge, socket.socket(fileno=fds[0])]).start()
    os.killpg(0, signal.SIGKILL)  # ourselves, and the trials that still run


def _supervise(judge: Callable[[bytes], Verdict], connection: socket.socket) -> None:
    """Run one trial in a fork. If that dies without a verdict, send its exit status."""
    with contextlib.suppress(ConnectionError), connection:
        if (pid := os.fork()) == 0:
            try:
                _run_trial(judge, connection)
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)
        if status := os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]):
            connection.sendall(_line(status))


def _run_trial(judge: Callable[[bytes], Verdict], connection: socket.socket) -> None:
    with contextlib.suppress(ConnectionError), connection.makefile("rb") as reader:
        seconds, question = reader.readline(), reader.readline()
        if not question.endswith(b"\n"):
            return  # the caller was interrupted
        with contextlib.suppress(OSError, ValueError):  # not Linux, or the limit is lower already
            pages = int(Path("/proc/self/statm").read_text().split()[5])
            limit = pages * resource.getpagesize() + _MAX_BYTES
            resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
        signal.setitimer(signal.ITIMER_PROF, float(seconds))  # its signal ends the process
        verdict = judge(question)
        signal.setitimer(signal.ITIMER_PROF, 0)
        connection.sendall(_line(verdict))


if __name__ == "__main__":
    _serve(socket.socket(fileno=int(sys.argv[1])))
