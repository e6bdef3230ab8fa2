"""Embed texts of mixed length with minivllm, and with sentence-transformers at its best.

The peer tries each dtype on a sample, and then each batch size on all the texts, in the dtypes
that came near the best. Both are timed from strings to vectors, with the model loaded and warm.
"""

from __future__ import annotations

import argparse
import functools
import math
import random
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.compare import positive
from benchmarks.report import markdown
from benchmarks.worker import BenchmarkError, exit_status

DTYPES = ("float32", "bfloat16", "float16")
SAMPLE = 8  # texts
NEAR = 1.5  # a dtype that takes this many times as long on the sample is left out


def mixed_texts(count: int) -> list[str]:
    """Stretches of English prose, from 4 to 200 words, evenly spread in the logarithm."""
    words = Path(__file__).with_name("opticks.txt").read_text().split()
    rng, texts = random.Random(0), []
    for _ in range(count):
        length = round(math.exp(rng.uniform(math.log(4), math.log(200))))
        start = rng.randrange(len(words) - length)
        texts.append(" ".join(words[start : start + length]))
    return texts


def measure(args: argparse.Namespace) -> None:
    import torch
    from sentence_transformers import SentenceTransformer

    from minivllm import LLM

    texts, peers, trials = mixed_texts(args.texts), {}, {}
    for dtype in DTYPES:
        options = {"dtype": getattr(torch, dtype)}
        peer = peers[dtype] = SentenceTransformer(args.model, model_kwargs=options)
        trial = functools.partial(peer.encode, texts[:SAMPLE], batch_size=2)
        trials[dtype] = min(_timed(trial)[0] for _ in range(2))
    runs: dict[tuple[str, str, str], Callable[[], Any]] = {}
    for dtype in [dtype for dtype in DTYPES if trials[dtype] < NEAR * min(trials.values())]:
        embed = functools.partial(
            LLM(args.model, dtype=dtype).embed, truncate_prompt_tokens=-1, use_tqdm=False
        )
        embed(texts[:SAMPLE])
        runs["minivllm", dtype, ""] = functools.partial(embed, texts)
        for size in args.batch_sizes:
            run = functools.partial(peers[dtype].encode, texts, batch_size=size)
            runs["sentence-transformers", dtype, str(size)] = run

    results = {key: _timed(run) for key, run in runs.items()}
    seconds = {key: [result[0]] for key, result in results.items()}
    ours, theirs = (
        min((key for key in runs if key[0] == name), key=seconds.__getitem__)
        for name in ("minivllm", "sentence-transformers")
    )
    for key in [ours, theirs] * (args.repeats - 1):  # in turns, as a machine's speed drifts
        seconds[key].append(_timed(runs[key])[0])

    outputs = results[ours][1]
    a, b = np.array([output.outputs.embedding for output in outputs]), results[theirs][1]
    cosine = ((a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)).min()
    rows = [["Engine", "dtype", "Batch size", "Texts/s"]]
    rows += [[*key, ", ".join(f"{len(texts) / s:,.1f}" for s in seconds[key])] for key in runs]
    tokens = sum(len(output.prompt_token_ids) for output in outputs)
    on_sample = ", ".join(f"{dtype} {1000 * trial:,.0f} ms" for dtype, trial in trials.items())
    print(
        f"{args.model}: {len(texts):,} texts, {tokens:,} tokens. The peer's sample: {on_sample}."
        f"\n\n{markdown(rows)}\n\nBest over best: {min(seconds[theirs]) / min(seconds[ours]):.2f}×."
        f" The least cosine between their vectors is {cosine:.6f}."
    )
    if not cosine > 0.99:
        raise BenchmarkError("The two engines disagree, so their speeds mean nothing.")


def _timed(run: Callable[[], Any]) -> tuple[float, Any]:
    time.sleep(0.1)  # for the other engine's threads to stop spinning
    start = time.perf_counter()
    result = run()
    return time.perf_counter() - start, result


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.embeddings", description=__doc__)
    add, shown = parser.add_argument, "default: %(default)s"
    add("--model", default="sentence-transformers/all-MiniLM-L6-v2", help=shown)
    add("--texts", type=positive, default=1000, help=shown)
    add("--batch-sizes", type=positive, nargs="+", default=[4, 8, 16, 32, 64], help=shown)
    add("--repeats", type=positive, default=3, help="of each engine's best setting; " + shown)
    return exit_status(lambda: measure(parser.parse_args(argv)))


if __name__ == "__main__":
    sys.exit(main())
