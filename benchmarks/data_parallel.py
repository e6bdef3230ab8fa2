"""Measure what routing keeps of the prefix cache, and what a second replica adds.

Every replica has one thread. The exit status is 1 if a figure misses its target.
"""

from __future__ import annotations

import argparse
import asyncio
import contextlib
import itertools
import random
import statistics
import sys
import time
from collections.abc import Iterator

from minivllm import AsyncEngineArgs, AsyncLLM, RequestOutput, SamplingParams

HIT_RATE_TARGET = 0.9  # of one engine's
SPEED_TARGET = 0.85  # for each replica, of one alone


@contextlib.contextmanager
def start(args: argparse.Namespace, replicas: int) -> Iterator[AsyncLLM]:
    options = AsyncEngineArgs(
        args.model,
        data_parallel_size=replicas,
        num_threads=1,
        skip_tokenizer_init=True,
        disable_log_stats=True,
    )
    engine = AsyncLLM.from_engine_args(options)
    try:
        yield engine
    finally:
        engine.shutdown()


async def ask(
    engine: AsyncLLM, tokens: list[int], length: int, rank: int | None = None
) -> RequestOutput:
    params = SamplingParams(max_tokens=length, temperature=0, ignore_eos=True)
    outputs = engine.generate({"prompt_token_ids": tokens}, params, "", data_parallel_rank=rank)
    return [output async for output in outputs][-1]


def words(rng: random.Random, count: int) -> list[int]:
    return [rng.randrange(100, 1000) for _ in range(count)]


async def hit_rate(engine: AsyncLLM, args: argparse.Namespace, in_turn: bool = False) -> float:
    """Chats share a short system prompt, and pause between turns. `in_turn` bypasses the router."""
    await engine.reset_prefix_cache()
    system, seats = words(random.Random(0), 64), asyncio.Semaphore(args.concurrency)
    ranks, turns = itertools.cycle(range(len(engine.infos))), []

    async def chat(rng: random.Random) -> None:
        history = system
        async with seats:
            for _ in range(rng.randint(2, 8)):
                await asyncio.sleep(rng.random() / 2)
                history = history + words(rng, rng.randint(16, 96))
                reply = await ask(
                    engine, history, rng.randint(8, 48), next(ranks) if in_turn else None
                )
                turns.append((reply.num_cached_tokens, len(history)))
                history += reply.outputs[0].token_ids

    await asyncio.gather(*(chat(random.Random(1 + number)) for number in range(args.chats)))
    cached, total = map(sum, zip(*turns, strict=True))
    return cached / total


async def prompt_speed(engine: AsyncLLM, args: argparse.Namespace, seed: int) -> float:
    """In tokens a second. No prompt is cached."""
    prompts = [words(random.Random(f"{seed} {i}"), args.input_len) for i in range(args.prompts)]
    began = time.perf_counter()
    await asyncio.gather(*(ask(engine, prompt, args.output_len) for prompt in prompts))
    return args.prompts * args.input_len / (time.perf_counter() - began)


async def measure_chats(one: AsyncLLM, many: AsyncLLM, args: argparse.Namespace) -> bool:
    alone, routed = await hit_rate(one, args), await hit_rate(many, args)
    in_turn = await hit_rate(many, args, in_turn=True)
    print("| Multi-turn chats | Prefix hit rate | Of one engine's |\n|---|---|---|")
    for name, rate in [
        ("One engine", alone),
        (f"{args.replicas} replicas, routed", routed),
        (f"{args.replicas} replicas, taken in turn", in_turn),
    ]:
        print(f"| {name} | {rate:.1%} | {rate / alone:.1%} |")
    return routed >= HIT_RATE_TARGET * alone


async def measure_prompts(one: AsyncLLM, many: AsyncLLM, args: argparse.Namespace) -> bool:
    runs = [  # interleaved, after a round that warms up
        (await prompt_speed(one, args, seed), await prompt_speed(many, args, seed))
        for seed in range(1 + args.repeats)
    ][1:]
    print("| Long prompts | Prompt tokens/s | Range | Against one |\n|---|---|---|---|")
    speeds = list(zip(*runs, strict=True))
    alone, together = map(statistics.median, speeds)
    for name, each in zip(("One replica", f"{args.replicas} replicas"), speeds, strict=True):
        median, spread = statistics.median(each), f"{min(each):,.0f} to {max(each):,.0f}"
        print(f"| {name} | {median:,.0f} | {spread} | {median / alone:.2f} |")
    return together >= SPEED_TARGET * args.replicas * alone


def main() -> int:
    parts = {"chats": measure_chats, "prompts": measure_prompts}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--only", choices=parts)
    sizes = {"replicas": 2, "chats": 32, "concurrency": 12, "prompts": 8}
    for name, default in (sizes | {"input-len": 2048, "output-len": 8, "repeats": 3}).items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    with start(args, 1) as one, start(args, args.replicas) as many:
        chosen = [parts[args.only]] if args.only else parts.values()
        met = [asyncio.run(part(one, many, args)) for part in chosen]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
