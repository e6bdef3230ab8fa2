"""Measure what workers in other processes cost, and what a full pipeline gains, on a CPU."""

from __future__ import annotations

import argparse
import sys
import time
from typing import Any

import psutil

from benchmarks import compare
from benchmarks.report import markdown
from benchmarks.scaling import time_workload
from benchmarks.worker import exit_status
from benchmarks.workloads import Workload

MODES: dict[str, dict[str, Any]] = {
    "one process": {},
    "one child": {"distributed_executor_backend": "mp"},
    "-pp 2": {"pipeline_parallel_size": 2},
    "-pp 2, one step in flight": {"pipeline_parallel_size": 2, "async_scheduling": False},
}
WORKLOADS = {
    "1 stream": Workload(requests=1, input_len=8, output_len=64),
    "32 streams": Workload(requests=32, input_len=8, output_len=32),
    "8 prompts of 256": Workload(requests=8, input_len=256, output_len=1),
}
IDLE_SECONDS = 2


def measure(args: argparse.Namespace) -> None:
    from minivllm import LLM

    rows = [["Tokens/s", *WORKLOADS, "Idle children, % of a core"]]
    for name, options in MODES.items():
        llm = LLM(args.model, device="cpu", max_num_batched_tokens=256, **options)
        rows.append([name])
        for workload in WORKLOADS.values():
            seconds = min(time_workload(llm, workload)[0] for _ in range(args.repeats))
            length = max(workload.input_len, workload.output_len)
            rows[-1].append(f"{workload.requests * length / seconds:,.0f}")
        before = children_seconds()
        time.sleep(IDLE_SECONDS)
        rows[-1].append(f"{100 * (children_seconds() - before) / IDLE_SECONDS:.1f}")
        llm.llm_engine.shutdown()
    print(f"{args.model}, best of {args.repeats}.\n\n{markdown(rows)}")


def children_seconds() -> float:
    return sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children())


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.executors", description=__doc__)
    parser.add_argument("--model", default=compare.DEFAULT_MODEL, help="default: %(default)s")
    parser.add_argument("--repeats", type=compare.positive, default=3, help="default: 3")
    return exit_status(lambda: measure(parser.parse_args(argv)))


if __name__ == "__main__":
    sys.exit(main())
