"""An engine in a process of its own, which takes jobs and answers with one JSON line each."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.engines import load_engine
from benchmarks.workloads import Job
from minivllm.protocol.errors import ConfigError

ROOT = Path(__file__).parent.parent  # where any Python finds this package
NO_USAGE_REPORTS = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "VLLM_NO_USAGE_STATS": "1",
}


class BenchmarkError(Exception):
    """A failure that is printed without a traceback."""


@dataclass(frozen=True)
class Launch:
    """How to start one engine."""

    python: str
    model: str  # in the engine's own format
    options: dict[str, Any] = field(default_factory=dict)
    environment: dict[str, str] = field(default_factory=dict)


class Worker:
    """The parent's end. Between jobs the process is frozen, so no thread pool of its can spin."""

    def __init__(self, name: str, launch: Launch, log: Path) -> None:
        self.name, self.launch, self.log = name, launch, log
        with log.open("w") as stderr:
            # A process group covers an engine's children too. Should we be killed, the system
            # wakes and ends a stopped group, which it would not do for a session.
            self.process = subprocess.Popen(
                [launch.python, "-m", "benchmarks.worker"],
                cwd=ROOT,
                env=os.environ | NO_USAGE_REPORTS | launch.environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=stderr,
                bufsize=0,
                preexec_fn=os.setpgrp,
            )

    def load(self) -> str:
        """Load the model, and return the engine's version."""
        return self._ask(name=self.name, model=self.launch.model, options=self.launch.options)

    def run(self, job: Job) -> tuple[float, Any]:
        """The seconds that the job took, and each request's tokens, if the engine tells them."""
        seconds, generated = self._ask(job=asdict(job))
        if generated is not None and (lengths := [*map(len, generated)]) != job.output_lens:
            raise BenchmarkError(
                f"{self.name} generated {lengths} tokens where {job.output_lens} "
                "were asked for, so its time means nothing. Is the model's context too short?"
            )
        return seconds, generated

    def score(self, tokens: list[int]) -> list[dict[int, float]]:
        """For each token after the first: its logprob, and those of the likeliest in its place."""
        return [{int(i): x for i, x in own.items()} for own in self._ask(score=tokens)]

    def close(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.communicate()

    def _ask(self, **message: Any) -> Any:
        assert self.process.stdin
        assert self.process.stdout
        os.killpg(self.process.pid, signal.SIGCONT)
        with contextlib.suppress(BrokenPipeError):
            self.process.stdin.write(json.dumps(message).encode() + b"\n")
        if not (line := self.process.stdout.readline()):
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(30)  # its traceback comes after the pipe closes
            raise BenchmarkError(f"{self.name} stopped. {end_of_log(self.log)}")
        os.killpg(self.process.pid, signal.SIGSTOP)
        return json.loads(line)


def exit_status(benchmark: Callable[[], None]) -> int:
    try:
        benchmark()
    except (BenchmarkError, ConfigError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def end_of_log(log: Path) -> str:
    return "\n  ".join([f"{log} ends with:", *log.read_text(errors="replace").splitlines()[-8:]])


def main() -> None:
    # Engines print, also from native code. That goes to the log, and only replies to the parent.
    with os.fdopen(os.dup(1), "w", buffering=1) as replies:
        os.dup2(2, 1)
        engine: Any = load_engine(**json.loads(sys.stdin.readline()))
        print(json.dumps(engine.version), file=replies)
        for message in map(json.loads, sys.stdin):
            if "score" in message:
                reply = engine.score(message["score"])
            elif hasattr(engine, "time"):
                reply = engine.time(Job(**message["job"])), None
            else:
                job = Job(**message["job"])
                if hasattr(engine, "prepare"):
                    engine.prepare(job)
                start = time.perf_counter()
                generated = engine.run(job)
                reply = time.perf_counter() - start, [list(ids) for ids in generated]
            print(json.dumps(reply), file=replies)


if __name__ == "__main__":
    main()
