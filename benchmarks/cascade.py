"""Measure decoding for requests that share a long prefix, with cascade attention and without.

Two engines hold the same requests and take turns, a step at a time. Only steps in which every
request decodes are timed. On the C++ kernels, their tokens and logprobs must be identical.
"""

from __future__ import annotations

import argparse
import random
import sys
import time
from statistics import median, quantiles
from typing import Any

from benchmarks import compare
from benchmarks.report import markdown
from benchmarks.worker import BenchmarkError, exit_status


def measure(args: argparse.Namespace) -> None:
    engines = [_engine(args, is_off) for is_off in (True, False)]
    rng = random.Random(0)
    vocabulary = range(engines[0].model_config.get_vocab_size())
    prefix = rng.choices(vocabulary, k=args.prefix_len)
    rows = [["Requests", "Without, tokens/s", "With", "Ratio", "Its quartiles"]]
    for batch in args.batches:
        prompts = [prefix + rng.choices(vocabulary, k=args.input_len) for _ in range(batch)]
        for engine in engines:
            _start(engine, prompts)
        seconds: list[list[float]] = [[], []]
        answers: list[Any] = [None, None]
        for turn in range(args.steps):
            for side in (turn % 2, 1 - turn % 2):
                start = time.perf_counter()
                answers[side] = engines[side].step()
                seconds[side].append(time.perf_counter() - start)
                if len(answers[side]) != batch:
                    raise BenchmarkError("Not every request decoded, so the time means nothing.")
            if engines[0].info.kernels.startswith("C++") and _bits(answers[0]) != _bits(answers[1]):
                raise BenchmarkError("Cascade attention changed an answer.")
        for engine in engines:
            engine.abort_request([str(index) for index in range(batch)])
        low, middle, high = quantiles([a / b for a, b in zip(*seconds, strict=True)])
        rates = [f"{batch / median(side):,.1f}" for side in seconds]
        rows.append([str(batch), *rates, f"{middle:.2f}", f"{low:.2f} to {high:.2f}"])
    print(
        f"{args.model}{f' cut to {args.layers} layers' if args.layers else ''} "
        f"in {args.dtype} on {engines[0].info.device_name}, {args.prefix_len:,} "
        f"shared tokens and {args.input_len} of each request's own, medians of {args.steps} pairs "
        f"of steps.\n\n{markdown(rows)}"
    )


def _engine(args: argparse.Namespace, is_off: bool) -> Any:
    from minivllm import LLM

    own = args.input_len + args.steps + 64
    return LLM(
        args.model,
        dtype=args.dtype,
        load_format="dummy" if args.layers else "auto",
        hf_overrides={"num_hidden_layers": args.layers} if args.layers else None,
        skip_tokenizer_init=True,
        max_model_len=args.prefix_len + own,
        max_num_seqs=max(args.batches),
        num_gpu_blocks_override=(args.prefix_len + max(args.batches) * own) // 16 + 1,
        async_scheduling=False,  # so that a step's time is its own
        disable_cascade_attn=is_off,
    ).llm_engine


def _start(engine: Any, prompts: list[list[int]]) -> None:
    """Runs until every request has its first token."""
    from minivllm import SamplingParams

    params = SamplingParams(temperature=0, max_tokens=None, ignore_eos=True, logprobs=0)
    for index, prompt in enumerate(prompts):
        engine.add_request(str(index), {"prompt_token_ids": prompt}, params)
    while len(engine.step()) < len(prompts) and engine.has_unfinished_requests():
        pass


def _bits(results: list[Any]) -> dict[str, Any]:
    return {r.request_id: (r.outputs[0].token_ids, r.outputs[0].logprobs) for r in results}


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cascade", description=__doc__)
    add, positive = parser.add_argument, compare.positive
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="default: %(default)s")
    add("--dtype", default="bfloat16", help="default: %(default)s")
    add("--layers", type=positive, help="keep only so many, with random weights, to start sooner")
    add("--batches", type=positive, nargs="+", default=[2, 8, 32], help="default: 2 8 32")
    add("--prefix-len", type=positive, default=4000, help="default: 4000")
    add("--input-len", type=positive, default=16, help="tokens after the prefix; default: 16")
    add("--steps", type=positive, default=32, help="at least 2; default: 32")
    args = parser.parse_args(argv)
    if args.steps < 2:
        parser.error("--steps must be at least 2, to show a spread")
    return exit_status(lambda: measure(args))


if __name__ == "__main__":
    sys.exit(main())
