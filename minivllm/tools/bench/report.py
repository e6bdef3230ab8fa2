"""Computes vLLM's metrics from the replies of `bench serve`, and prints them as vLLM does."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from minivllm.tools.bench.client import RequestResult

METRICS = {
    "ttft": "Time to First Token",
    "tpot": "Time per Output Token (excl. 1st token)",
    "itl": "Inter-token Latency",
    "e2el": "End-to-end Latency",
}
_LABELS = {
    "completed": "Successful requests",
    "failed": "Failed requests",
    "max_concurrency": "Maximum request concurrency",
    "request_rate": "Request rate configured (RPS)",
    "duration": "Benchmark duration (s)",
    "total_input_tokens": "Total input tokens",
    "total_output_tokens": "Total generated tokens",
    "request_throughput": "Request throughput (req/s)",
    "request_goodput": "Request goodput (req/s)",
    "output_throughput": "Output token throughput (tok/s)",
    "max_output_tokens_per_s": "Peak output token throughput (tok/s)",
    "max_concurrent_requests": "Peak concurrent requests",
    "total_token_throughput": "Total token throughput (tok/s)",
}


def summarize(
    replies: list[RequestResult],
    duration: float,
    percentiles: Sequence[float],
    goals: dict[str, float],
) -> dict[str, Any]:
    """Failed requests count towards the duration, and towards nothing else."""
    import numpy as np

    good = [reply for reply in replies if not reply.error]
    input_tokens = sum(reply.input_len or 0 for reply in good)
    output_tokens = sum(reply.output_len or 0 for reply in good)
    times = [_milliseconds(reply) for reply in good]
    on_time = sum(meets(reply, goals) for reply in good)
    result: dict[str, Any] = {
        "duration": duration,
        "completed": len(good),
        "failed": len(replies) - len(good),
        "failures": dict(Counter(reply.error for reply in replies if reply.error).most_common()),
        "total_input_tokens": input_tokens,
        "total_output_tokens": output_tokens,
        "request_throughput": len(good) / duration,
        "request_goodput": on_time / duration if goals else None,
        "output_throughput": output_tokens / duration,
        "total_token_throughput": (input_tokens + output_tokens) / duration,
        "max_output_tokens_per_s": _peak_tokens_per_second(good),
        "max_concurrent_requests": _peak_concurrency(good),
    }
    for name in METRICS:
        values = np.array([value for own in times for value in own[name]] or [0.0])
        figures = {"mean": values.mean(), "median": np.median(values), "std": values.std()}
        figures |= {f"p{p:g}": np.percentile(values, p) for p in percentiles}
        result |= {f"{figure}_{name}_ms": float(value) for figure, value in figures.items()}
    return result


def meets(reply: RequestResult, goals: dict[str, float]) -> bool:
    if reply.error:
        return False
    times = _milliseconds(reply) if goals else {}
    return all(time <= limit for name, limit in goals.items() for time in times[name])


def details(replies: list[RequestResult]) -> dict[str, list[Any]]:
    """Per-request lists for --save-detailed. Times are in seconds."""
    return {
        "input_lens": [reply.input_len for reply in replies],
        "output_lens": [0 if reply.error else reply.output_len for reply in replies],
        "start_times": [reply.start for reply in replies],
        "ttfts": [reply.arrivals[0] - reply.start if reply.arrivals else 0.0 for reply in replies],
        "itls": [[b - a for a, b in itertools.pairwise(reply.arrivals)] for reply in replies],
        "generated_texts": ["".join(reply.pieces) for reply in replies],
        "errors": [reply.error for reply in replies],
    }


def print_report(
    result: dict[str, Any], metrics: Sequence[str], percentiles: Sequence[float]
) -> None:
    def row(label: str, value: float) -> None:
        print(f"{label + ':':<40} {value if isinstance(value, int) else format(value, '.2f')}")

    print(" Serving Benchmark Result ".center(50, "="))
    for key, label in _LABELS.items():
        if result[key] not in (None, "inf"):
            row(label, result[key])
    for name in metrics if result["completed"] else ():
        print(METRICS[name].center(50, "-"))
        for figure in ("mean", "median", *(f"p{p:g}" for p in percentiles)):
            row(f"{figure.capitalize()} {name.upper()} (ms)", result[f"{figure}_{name}_ms"])
    print("=" * 50)
    for cause, count in list(result["failures"].items())[:10]:
        print(f"{count} failed: {cause}")
    if len(result["failures"]) > 10:
        print(f"There are {len(result['failures']) - 10} more causes. --save-result keeps all.")


def _milliseconds(reply: RequestResult) -> dict[str, list[float]]:
    """Each metric's values for one request. A reply of one token has no TPOT and no ITL."""
    first, later_tokens = reply.arrivals[0], (reply.output_len or 0) - 1
    return {
        "ttft": [1000 * (first - reply.start)],
        "tpot": [1000 * (reply.end - first) / later_tokens] if later_tokens > 0 else [],
        "itl": [1000 * (b - a) for a, b in itertools.pairwise(reply.arrivals)],
        "e2el": [1000 * (reply.end - reply.start)],
    }


def _peak_tokens_per_second(replies: list[RequestResult]) -> float:
    """A chunk may hold several tokens, so a reply's tokens are spread over its chunks."""
    start = min((reply.start for reply in replies), default=0.0)
    tokens: dict[int, float] = {}
    for reply in replies:
        per_chunk = (reply.output_len or 0) / len(reply.arrivals)
        for second, chunks in Counter(int(time - start) for time in reply.arrivals).items():
            tokens[second] = tokens.get(second, 0.0) + chunks * per_chunk
    return max(tokens.values(), default=0.0)


def _peak_concurrency(replies: list[RequestResult]) -> int:
    changes = sorted([(r.start, 1) for r in replies] + [(r.end, -1) for r in replies])
    return max(itertools.accumulate(change for _, change in changes), default=0)
