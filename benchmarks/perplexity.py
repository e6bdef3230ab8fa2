"""Measure how quantization raises perplexity, in minivllm and llama.cpp, on the same tokens."""

from __future__ import annotations

import argparse
import contextlib
import math
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks import compare
from benchmarks.peers import GGUF_TYPES
from benchmarks.report import OURS, markdown
from benchmarks.worker import BenchmarkError, Worker, exit_status

# Public domain: the start of Query 31 of Isaac Newton's Opticks, fourth edition, 1730.
TEXT = Path(__file__).with_name("opticks.txt")
WINDOW = 512  # tokens that are scored together, with nothing before them


def measure(args: argparse.Namespace) -> None:
    checkpoint = compare.find_checkpoint(args.model)
    text = args.text.read_text(encoding="utf-8-sig", errors="replace")
    tokens = compare.load_tokenizer(checkpoint).encode(text).ids[: args.tokens]
    windows = [tokens[start : start + WINDOW] for start in range(0, len(tokens) - 1, WINDOW)]
    if len(tokens) < 3:
        raise BenchmarkError("Three tokens are the least. Give a longer --text, or more --tokens.")
    rows = [["", "Perplexity", "Rise over its bf16", "File, MiB"]]
    for engine in args.engines:
        scores = {}
        for precision in dict.fromkeys(["bf16", *args.precisions]):
            launch = compare.prepare(engine, checkpoint, precision, args.peers_dir)
            with (
                tempfile.NamedTemporaryFile(suffix=".log") as log,
                contextlib.closing(Worker(engine, launch, Path(log.name))) as worker,
            ):
                worker.load()
                scores[precision] = [score for part in windows for score in worker.score(part)]
            row = [f"{engine} {precision}", f"{perplexity(scores[precision]):.3f}", "", ""]
            if precision != "bf16":
                row[2] = "{:+.2%} ± {:.2%}".format(*rise(scores["bf16"], scores[precision]))
            if engine != OURS:
                row[0] = f"{engine} {GGUF_TYPES.get(precision, precision)}"
                row[3] = f"{Path(launch.model).stat().st_size / 2**20:,.0f}"
            print(*row, file=sys.stderr)
            rows.append(row)
    print(
        f"\n{args.model} on {len(tokens):,} tokens of {args.text.name}, in windows of {WINDOW}. "
        f"± is one standard error.\n\n{markdown(rows)}"
    )


def perplexity(logprobs: list[float]) -> float:
    return math.exp(-statistics.fmean(logprobs))


def rise(before: list[float], after: list[float]) -> tuple[float, float]:
    """The relative rise in perplexity, and its standard error, from each token's change."""
    losses = [old - new for old, new in zip(before, after, strict=True)]
    factor = math.exp(statistics.fmean(losses))
    return factor - 1, factor * statistics.stdev(losses) / math.sqrt(len(losses))


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.perplexity", description=__doc__)
    add, engines, precisions = parser.add_argument, [OURS, "llama.cpp"], list(GGUF_TYPES)
    add("--model", default=compare.DEFAULT_MODEL, help="default: %(default)s")
    add("--engines", nargs="+", choices=engines, default=engines)
    add("--precisions", nargs="*", choices=precisions, default=precisions, help="besides bf16")
    add("--text", type=Path, default=TEXT, help="a UTF-8 file (default: from Newton's Opticks)")
    add("--tokens", type=compare.positive, default=4096, help="the most to use (default: 4096)")
    add("--peers-dir", type=Path, default=compare.PEERS_DIR, help="default: %(default)s")
    return exit_status(lambda: measure(parser.parse_args(argv)))


if __name__ == "__main__":
    sys.exit(main())
