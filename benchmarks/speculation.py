"""Measure speculative decoding against the same engine without it, on natural prompts.

The two take turns on each prompt, in alternating order, and their outputs must be identical.
They are one engine, whose drafter is taken out for the plain turns: two copies of the weights can
differ in speed by where their pages lie. Nothing is warmed up but the kernels, so what the policy
spends on learning is counted.
"""

from __future__ import annotations

import argparse
import json
import sys
import time
from statistics import median
from typing import Any, NamedTuple

from benchmarks import compare
from benchmarks.report import markdown
from benchmarks.worker import BenchmarkError, exit_status
from minivllm import LLM, SamplingParams
from minivllm.spec_decode.proposer import Draft, Proposer
from minivllm.tools.bench.acceptance import acceptance, counts_in_metrics

FILE = '''import csv
from collections import defaultdict


def read_orders(path):
    """Return the orders in a CSV file, one dictionary for each row."""
    with open(path, newline="") as handle:
        return list(csv.DictReader(handle))


def totals_by_customer(orders):
    """Add up what each customer has spent."""
    totals = defaultdict(float)
    for order in orders:
        totals[order["customer"]] += float(order["price"]) * int(order["quantity"])
    return totals


def print_report(path, limit=10):
    totals = totals_by_customer(read_orders(path))
    ranked = sorted(totals.items(), key=lambda item: item[1], reverse=True)
    for customer, amount in ranked[:limit]:
        print(f"{customer:<30} {amount:>10.2f}")
'''
EDITS = [
    f"```python\n{FILE}```\n\n{change} Reply with the whole file."
    for change in (
        "Rename the function read_orders to load_orders.",
        "Change the default limit to 25.",
        "Rename the variable totals to spending.",
        "Add a docstring to print_report.",
    )
]
QUESTIONS = [
    "Why is the sky blue?",
    "Write a Python function that checks whether a number is prime.",
    "Give me some tips for a first job interview.",
    "Write an email to my landlord about a leaking tap.",
    "What is the difference between a virus and a bacterium?",
    "A train covers 180 km in 2.5 hours. Explain how to find its speed.",
    "Plan a weekend in Lisbon for me.",
    "How do I make a simple tomato soup?",
]
STORIES = [
    f"Write a strange short story about {subject}."
    for subject in ("a lighthouse", "a lost glove", "two rival bakers", "the last tram")
]


class Workload(NamedTuple):
    prompts: list[str]
    temperature: float
    max_tokens: int
    batch: int = 1


WORKLOADS = {
    "edit": Workload(EDITS, 0, 256),
    "chat": Workload(QUESTIONS, 0, 128),
    "sampled": Workload(QUESTIONS, 0.8, 128),
    "story": Workload(STORIES, 1, 128),  # text that does not repeat
    "batch": Workload(QUESTIONS, 0.8, 64, batch=32),
}


class Run(NamedTuple):
    outputs: list[list[int]]
    seconds: float
    decode_seconds: float  # from the first token of any request


def measure(args: argparse.Namespace) -> None:
    llm = _load(args, args.speculative_config)
    [runner] = llm.collective_rpc(lambda worker: worker.runner)
    drafter = runner.drafter
    rows = [["Workload", "Plain, tokens/s", "Decoding", "Range", "With the prompt", "Accepted"]]
    rows[0].append("Tokens a draft")
    for name in args.workloads:
        workload = WORKLOADS[name]
        workload = workload._replace(max_tokens=args.max_tokens or workload.max_tokens)
        before, pairs = counts_in_metrics(llm.get_metrics()), []
        for turn in range(args.pairs):
            order, runs = -1 if turn % 2 else 1, []
            for each in (None, drafter)[::order]:
                runner.drafter = each
                runs.append(_run(llm, workload, turn))
            pairs.append(runs[::order])
        if any(a.outputs != b.outputs for a, b in pairs):
            raise BenchmarkError(f"Speculation changed an output of {name}.")
        found = acceptance(counts_in_metrics(llm.get_metrics()) - before)
        tokens = sum(len(output) - 1 for a, _ in pairs for output in a.outputs)
        decoding = [sum(pair[side].decode_seconds for pair in pairs) for side in (0, 1)]
        ratios = [a.decode_seconds / b.decode_seconds for a, b in pairs]
        rows.append(
            [
                name,
                f"{tokens / decoding[0]:.1f}",
                f"{decoding[0] / decoding[1]:.2f}×",
                f"{min(ratios):.2f} to {max(ratios):.2f}",
                f"{sum(a.seconds for a, _ in pairs) / sum(b.seconds for _, b in pairs):.2f}×",
                f"{found['spec_decode_acceptance_rate']:.0f}%" if found else "no drafts",
                f"{found['spec_decode_acceptance_length']:.2f}" if found else "",
            ]
        )
    print(
        f"{args.model} with {json.dumps(args.speculative_config)} on "
        f"{llm.llm_engine.info.device_name}, {args.pairs} pairs, all with identical outputs.\n\n"
        + markdown(rows)
    )


class Filler(Proposer):
    """Drafts of one length, which are as good as never right."""

    length = 0

    def extend(self, drafts: list[Draft]) -> None:
        for draft in drafts:
            while len(draft.token_ids) < min(self.length, draft.room):
                draft.add(draft.request.vocab_size - 1)


def measure_step_costs(args: argparse.Namespace) -> None:
    config = {"method": "custom_class", "model": f"{__name__}.Filler", "adaptive": False}
    llm = _load(args, config | {"num_speculative_tokens": max(args.step_costs)})
    times: dict[int, list[float]] = {rows: [] for rows in args.step_costs}
    engine, params = llm.llm_engine, SamplingParams(temperature=0, max_tokens=None, ignore_eos=True)
    engine.add_request("only", QUESTIONS[0], params)
    engine.step()
    for rows in args.step_costs * args.pairs:
        Filler.length, start = rows - 1, time.perf_counter()
        engine.step()
        times[rows].append(time.perf_counter() - start)
    seconds = [median(each) for each in times.values()]
    table = [["Rows", *map(str, times)], ["ms", *(f"{1000 * s:.1f}" for s in seconds)]]
    table.append(["Over the first", *(f"{s / seconds[0]:.2f}×" for s in seconds)])
    print(f"A step of {args.model} on {engine.info.device_name}.\n\n{markdown(table)}")


def _load(args: argparse.Namespace, speculative_config: dict[str, Any]) -> LLM:
    llm = LLM(
        args.model,
        speculative_config=speculative_config,
        quantization=args.quantization,
        enable_prefix_caching=False,
        max_model_len=1024,
        num_gpu_blocks_override=512,
    )
    llm.generate("Hello", SamplingParams(max_tokens=1), use_tqdm=False)
    return llm


def _run(llm: LLM, workload: Workload, turn: int) -> Run:
    numbers, prompts = range(turn * workload.batch, (turn + 1) * workload.batch), workload.prompts
    chats: Any = [[{"role": "user", "content": prompts[n % len(prompts)]}] for n in numbers]
    shared: dict[str, Any] = {
        "temperature": workload.temperature,
        "max_tokens": workload.max_tokens,
    }
    # A batch that thinned out would no longer be one.
    params = [SamplingParams(seed=n, ignore_eos=workload.batch > 1, **shared) for n in numbers]
    start = time.monotonic()
    results = llm.chat(chats, params, use_tqdm=False)
    end = time.monotonic()
    first = min(result.metrics.first_token_ts for result in results if result.metrics)
    return Run([list(result.outputs[0].token_ids) for result in results], end - start, end - first)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speculation", description=__doc__)
    add, positive = parser.add_argument, compare.positive
    add("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct", help="default: %(default)s")
    add("--quantization", help="of the target, as for the engine")
    add("--speculative-config", "-sc", type=json.loads, default={"method": "ngram"}, help="JSON")
    add("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS), help="default: all")
    add("--pairs", type=positive, default=4, help="for each workload; default: 4")
    add("--max-tokens", type=positive, help="in place of each workload's own")
    add("--step-costs", type=positive, nargs="+", metavar="ROWS", help="only time such steps")
    args = parser.parse_args(argv)
    return exit_status(lambda: (measure_step_costs if args.step_costs else measure)(args))


if __name__ == "__main__":
    sys.exit(main())
