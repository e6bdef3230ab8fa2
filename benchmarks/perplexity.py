"""Measure what quantization costs in perplexity and KL divergence, here and in llama.cpp."""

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
from benchmarks.worker import BenchmarkError, Launch, Worker, exit_status
from minivllm import EngineArgs
from minivllm.config import ModelConfig
from minivllm.loading.build import weight_bytes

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
    actual = [token for window in windows for token in window[1:]]
    rows = [["", "Perplexity", "Rise over its bf16", "KL divergence from it", "Weights, MiB"]]
    for engine in args.engines:
        scores = {}
        for precision in dict.fromkeys(["bf16", *args.precisions]):
            int8_cache = precision == "int8-cache"
            weights = "bf16" if int8_cache else precision
            launch = compare.prepare(
                engine, checkpoint, weights, args.peers_dir, int8_cache=int8_cache
            )
            with (
                tempfile.NamedTemporaryFile(suffix=".log") as log,
                contextlib.closing(Worker(engine, launch, Path(log.name))) as worker,
            ):
                worker.load()
                scores[precision] = [score for part in windows for score in worker.score(part)]
            before, after = (
                [own[token] for own, token in zip(scores[name], actual, strict=True)]
                for name in ("bf16", precision)
            )
            name = precision if engine == OURS else GGUF_TYPES.get(precision, precision)
            row = [
                f"{engine} {name}",
                f"{perplexity(after):.3f}",
                "",
                "",
                f"{_size(launch) / 2**20:,.0f}",
            ]
            if precision != "bf16":
                row[2] = "{:+.2%} ± {:.2%}".format(*rise(before, after))
                row[3] = (
                    f"{statistics.fmean(map(divergence, scores['bf16'], scores[precision])):.4f}"
                )
            print(*row, file=sys.stderr)
            rows.append(row)
    print(
        f"\n{args.model} on {len(tokens):,} tokens of {args.text.name}, in windows of {WINDOW}. "
        f"± is one standard error.\n\n{markdown(rows)}"
    )


def perplexity(logprobs: list[float]) -> float:
    return math.exp(-statistics.fmean(logprobs))


def divergence(before: dict[int, float], after: dict[int, float]) -> float:
    """KL divergence, with the tokens that either side leaves out as one. So it is a lower bound."""
    pairs = [(math.exp(before[i]), math.exp(after[i])) for i in before.keys() & after.keys()]
    rest = [max(1 - sum(pair[side] for pair in pairs), 1e-9) for side in (0, 1)]
    return sum(p * math.log(p / q) for p, q in [*pairs, rest] if p)


def _size(launch: Launch) -> int:
    """That of a GGUF file, or of the weights that minivllm holds."""
    if (path := Path(launch.model)).is_file():
        return path.stat().st_size
    options = EngineArgs(
        launch.model, dtype="bfloat16", quantization=launch.options["quantization"]
    )
    return weight_bytes(ModelConfig.from_args(options))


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
    add(
        "--precisions",
        nargs="*",
        choices=[*compare.ENGINES, "int8-cache"],
        default=precisions,
        help="besides bf16",
    )
    add("--text", type=Path, default=TEXT, help="a UTF-8 file (default: from Newton's Opticks)")
    add("--tokens", type=compare.positive, default=4096, help="the most to use (default: 4096)")
    add("--peers-dir", type=Path, default=compare.PEERS_DIR, help="default: %(default)s")
    return exit_status(lambda: measure(parser.parse_args(argv)))


if __name__ == "__main__":
    sys.exit(main())
