"""Time `minivllm serve` until it is healthy, and `minivllm --help`, and weigh an idle server.

The yardstick is a program that only imports torch and loads the tokenizer with transformers.
"""

from __future__ import annotations

import argparse
import subprocess
import sys
import time
from statistics import median

from benchmarks.compare import DEFAULT_MODEL, find_checkpoint, positive
from benchmarks.servers import SERVE, Server, running
from benchmarks.worker import ROOT, BenchmarkError, exit_status

# It skips Python's own exit, which is slow after torch and is no part of a start.
YARDSTICK = (
    "import os, torch, transformers; transformers.AutoTokenizer.from_pretrained({!r}); os._exit(0)"
)
HELLO = {"messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 1}


def report(model: str, flags: list[str], repeats: int, idle_seconds: float) -> None:
    checkpoint = str(find_checkpoint(model))
    rounds = []
    for number in range(repeats):
        times = {"Import torch and load the tokenizer": _time("-c", YARDSTICK.format(checkpoint))}
        start = time.perf_counter()
        with running([*SERVE, checkpoint, *flags]) as server:
            times["`minivllm serve`, until healthy"] = time.perf_counter() - start
            reply = server.post("/v1/chat/completions", HELLO)
            if reply.status_code != 200:
                raise BenchmarkError(f"The server answered {reply.status_code}: {reply.text}")
            times["`minivllm serve`, until its first token"] = time.perf_counter() - start
            if number == repeats - 1:
                idle = _share_of_a_core(server, idle_seconds)
        times["`minivllm --help`"] = _time("-m", "minivllm", "--help")
        times["`minivllm serve --help`"] = _time("-m", "minivllm", "serve", "--help")
        rounds.append(times)

    medians = {name: median(times[name] for times in rounds) for name in rounds[0]}
    yardstick = next(iter(medians.values()))
    print(f"| {model}, median of {repeats} | Seconds | Ratio |\n| --- | ---: | ---: |")
    for name, seconds in medians.items():
        print(f"| {name} | {seconds:.2f} | {seconds / yardstick:.2f}× |")
    print(f"\nIdle for {idle_seconds:g} seconds, the server used {idle:.2%} of a core.")


def _time(*arguments: str) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, *arguments], cwd=ROOT, check=True, capture_output=True)
    return time.perf_counter() - start


def _share_of_a_core(server: Server, seconds: float) -> float:
    def used() -> float:
        return sum(sum(process.cpu_times()[:2]) for process in server.processes())

    before = used()
    time.sleep(seconds)
    return (used() - before) / seconds


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.startup",
        description=__doc__,
        epilog="Other flags go to `minivllm serve`.",
        allow_abbrev=False,
    )
    parser.add_argument("--model", default=DEFAULT_MODEL, help="default: %(default)s")
    parser.add_argument("--repeats", type=positive, default=5, help="default: %(default)s")
    parser.add_argument("--idle-seconds", type=float, default=20, help="default: %(default)s")
    args, flags = parser.parse_known_args(argv)
    if not args.idle_seconds > 0:
        parser.error("--idle-seconds must be above 0.")
    return exit_status(lambda: report(args.model, flags, args.repeats, args.idle_seconds))


if __name__ == "__main__":
    sys.exit(main())
