"""Measure how fast one stream reads its weights, against a plain read timed in turns with it."""

from __future__ import annotations

import argparse
import statistics
import sys
from typing import Any

from benchmarks.ceilings import measure_machine
from benchmarks.compare import DEFAULT_MODEL, positive
from benchmarks.scaling import time_workload
from benchmarks.worker import BenchmarkError, exit_status
from benchmarks.workloads import Workload
from minivllm import LLM
from minivllm.loading.build import weight_bytes

STREAM = Workload(requests=1, input_len=4, output_len=33)


def measure(args: argparse.Namespace) -> None:
    options: Any = {"device": "cpu", "quantization": args.quantization, "spec_method": "none"}
    llm = LLM(args.model, max_model_len=64, **options)
    config = llm.llm_engine.model_config
    if not config.hf_fields.get("tie_word_embeddings") or any(
        "expert" in k for k in config.hf_fields
    ):
        raise BenchmarkError(
            "A token must read all weights. Give a dense model with tied embeddings."
        )
    gigabytes, shares = weight_bytes(config) * (STREAM.output_len - 1) / 1e9, []
    time_workload(llm, STREAM)
    for _ in range(args.rounds):
        plain = measure_machine(avx2=False)["read_gb_s"]
        # The plain read is the best of several, so the stream gets a few turns too.
        ours = gigabytes / min(time_workload(llm, STREAM)[1] for _ in range(3))
        shares.append(ours / plain)
        print(f"{ours:.1f} GB/s of {plain:.1f}: {shares[-1]:.0%}", flush=True)
    print(f"Median: {statistics.median(shares):.0%}")


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.bandwidth", description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="default: %(default)s")
    parser.add_argument("--quantization", help="as for the engine")
    parser.add_argument("--rounds", type=positive, default=5, help="default: 5")
    return exit_status(lambda: measure(parser.parse_args(argv)))


if __name__ == "__main__":
    sys.exit(main())
