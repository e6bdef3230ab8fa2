"""Tries each new grammar in a process of its own, before the engine relies on it.

Some grammars take llguidance minutes, or overflow its stack. A thread could be neither stopped nor
survived. The process serves until its input closes.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import resource
import signal
import subprocess
import sys
import threading
import weakref

from minivllm import children
from minivllm.protocol.core import TokenTable

MAX_SECONDS = 5  # of processor time, so that a busy machine refuses no more than an idle one
_MAX_VERDICTS = 4096
_STACK_BYTES = 3 << 19  # less than any thread has that will run the grammar


class GrammarTrials:
    """Thread-safe. The process starts at the first grammar, and again after one has ended it."""

    def __init__(self, table: TokenTable) -> None:
        self._table = table
        self._verdicts: dict[bytes, str] = {}
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None

    def fault_of(self, grammar: str) -> str:
        """Why the grammar cannot be enforced. Empty if it can."""
        key = hashlib.sha256(grammar.encode()).digest()
        if (verdict := self._verdicts.get(key)) is not None:
            return verdict
        with self._lock:
            if len(self._verdicts) >= _MAX_VERDICTS:
                self._verdicts.clear()
            if key not in self._verdicts:
                self._verdicts[key] = self._ask(grammar)
            return self._verdicts[key]

    def _ask(self, grammar: str, may_retry: bool = True) -> str:
        # Until the answer is read, the process is not fit for another question: Ctrl-C may land.
        process, self._process = self._process, None
        lines: list[object] = [grammar]
        if process is None:
            process, table = self._start(), self._table
            lines.insert(0, [[t.hex() for t in table.tokens], table.special_ids, table.eos_ids])
        assert process.stdin is not None
        assert process.stdout is not None
        with contextlib.suppress(BrokenPipeError):
            process.stdin.write("".join(f"{json.dumps(line)}\n" for line in lines).encode())
            process.stdin.flush()
        if answer := process.stdout.readline():
            self._process = process
            return json.loads(answer)
        status = process.wait()
        if status == -signal.SIGPROF:
            return f"Compiling it takes more than {MAX_SECONDS} seconds. Make it smaller"
        if status in (-signal.SIGSEGV, -signal.SIGABRT, -signal.SIGBUS):
            return "It has too many parts, or its references are nested too deeply"
        if may_retry:  # it may have been killed from outside
            return self._ask(grammar, may_retry=False)
        raise RuntimeError(f"The process that checks grammars ended with status {status}.")

    def _start(self) -> subprocess.Popen[bytes]:
        if hasattr(self, "_end"):
            self._end()
        process = children.start(
            __name__, MAX_SECONDS, stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        self._end: weakref.finalize = weakref.finalize(self, _end, process, os.getpid())
        return process


def _end(process: subprocess.Popen[bytes], owner_pid: int) -> None:
    if os.getpid() == owner_pid:  # and not a fork of the owner, which is exiting
        with contextlib.suppress(BrokenPipeError), process:  # closes the pipes, and waits
            process.kill()


def _serve(max_seconds: float) -> None:
    from minivllm.core.grammar import GrammarCompiler

    tokens, special_ids, eos_ids = json.loads(sys.stdin.readline())
    compiler = GrammarCompiler(TokenTable(list(map(bytes.fromhex, tokens)), special_ids, eos_ids))
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, max_seconds)  # its signal ends the process
        verdict = compiler.find_fault(json.loads(line))
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(verdict), flush=True)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(_STACK_BYTES)
    server = threading.Thread(target=_serve, args=[float(sys.argv[1])])
    server.start()
    server.join()
