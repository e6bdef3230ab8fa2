"""Measure whether time grows faster than the job, in context, in concurrency and in prompts.

Each job runs at an eighth of its size and at full size. Its time is set against its floor: what
its arithmetic and its bytes take at this machine's peaks.
"""

from __future__ import annotations

import argparse
import sys
import time
from dataclasses import replace
from typing import Any

from benchmarks import compare
from benchmarks.ceilings import least_seconds, measure_machine
from benchmarks.report import OURS, markdown
from benchmarks.worker import BenchmarkError, exit_status
from benchmarks.workloads import Workload

SMALLER = 8
DECODED = 64  # tokens, after the long prompt


def measure(args: argparse.Namespace) -> None:
    from minivllm import LLM

    checkpoint = compare.find_checkpoint(args.model)
    config, machine = compare.read_config(checkpoint), measure_machine(avx2=False)
    options = compare.prepare(OURS, checkpoint, args.precision).options
    limits: Any = {"max_model_len": args.context + DECODED + 1, "max_num_seqs": args.concurrency}
    try:
        llm = LLM(checkpoint, dtype="bfloat16", **options, **limits)
    except ValueError as error:
        raise BenchmarkError(f"{error} Here, --context sets the length.") from error

    def floor(workload: Workload) -> float:
        if seconds := least_seconds(workload, config, machine, args.precision):
            return seconds
        raise BenchmarkError("roofline.cpp cannot measure this processor's peak rate.")

    def costs(divisor: int) -> dict[str, tuple[int, float, float]]:
        """Each job's size, seconds and floor."""
        context, requests, prompts = (
            max(1, size // divisor) for size in (args.context, args.concurrency, args.prompts)
        )
        long = Workload(requests=1, input_len=context, output_len=1 + DECODED)
        wide = Workload(requests, input_len=16, output_len=32)
        many = Workload(prompts, input_len=1, output_len=2)  # short, so that overhead shows
        seconds, decoding = time_workload(llm, long)
        prefill_floor = floor(replace(long, output_len=1))
        return {
            "Prefill, by context": (context, seconds - decoding, prefill_floor),
            f"{DECODED} decode steps, by context": (context, decoding, floor(long) - prefill_floor),
            "Concurrent requests": (requests, time_workload(llm, wide)[0], floor(wide)),
            "Prompts in one call": (prompts, time_workload(llm, many)[0], floor(many)),
        }

    time_workload(llm, Workload(requests=4, input_len=16, output_len=4))
    runs = [(costs(SMALLER), costs(1)) for _ in range(args.repeats)]
    rows = [["", "Size", "Seconds", "Floor, seconds", "Seconds / floor", "Growth over the job's"]]
    for name in runs[0][0]:
        small, large = (min(run[name] for run in side) for side in zip(*runs, strict=True))
        rows.append(row(name, small, large))
    print(f"{args.model} in {args.precision}, best of {args.repeats}.\n\n{markdown(rows)}")


def row(name: str, small: tuple[int, float, float], large: tuple[int, float, float]) -> list[str]:
    """The last column is 1 where time grows just as the floor does."""
    sizes, seconds, floors = zip(small, large, strict=True)
    ratios = seconds[0] / floors[0], seconds[1] / floors[1]
    spans = ["{:,.2f} → {:,.2f}".format(*pair) for pair in (seconds, floors, ratios)]
    return [name, "{:,} → {:,}".format(*sizes), *spans, f"{ratios[1] / ratios[0]:.2f}×"]


def time_workload(llm: Any, workload: Workload) -> tuple[float, float]:
    """The seconds of one `generate` call, and those that its first request spent decoding."""
    from minivllm import SamplingParams

    job = workload.fresh_job(llm.model_config.get_vocab_size())
    prompts = [{"prompt_token_ids": ids} for ids in job.suffixes]
    params = SamplingParams(temperature=0, max_tokens=job.output_len, ignore_eos=True)
    start = time.perf_counter()
    outputs = llm.generate(prompts, params, use_tqdm=False)
    seconds = time.perf_counter() - start
    if [len(output.outputs[0].token_ids) for output in outputs] != job.output_lens:
        raise BenchmarkError(f"A request of {workload} ended early, so its time means nothing.")
    return seconds, outputs[0].metrics.last_token_ts - outputs[0].metrics.first_token_ts


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scaling", description=__doc__)
    add, positive = parser.add_argument, compare.positive
    add("--model", default=compare.DEFAULT_MODEL, help="default: %(default)s")
    add("--precision", choices=compare.PRECISIONS, default="bf16", help="of the weights")
    add("--context", type=positive, default=8000, help="tokens of the long prompt (default: 8000)")
    add("--concurrency", type=positive, default=256, help="requests at once (default: 256)")
    add("--prompts", type=positive, default=10_000, help="in one call (default: 10000)")
    add("--repeats", type=positive, default=2, help="default: 2")
    return exit_status(lambda: measure(parser.parse_args(argv)))


if __name__ == "__main__":
    sys.exit(main())
