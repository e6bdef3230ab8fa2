"""How many draft tokens were accepted during a benchmark, from the engine's counters."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

_PREFIX = "vllm:spec_decode_num_"
_SAMPLE = re.compile(rf"^{_PREFIX}(\w+)_total(\{{.*\}})? (\d[\d.e+]*)$", re.MULTILINE)
Counts = Counter[str | int]  # counters are keyed by metric name suffix, or by draft position


def counts_in_text(text: str) -> Counts:
    """The speculative decoding counters of a /metrics page, summed over its engines."""
    counts = Counts()
    for name, labels, value in _SAMPLE.findall(text):
        position = re.search(r'position="(\d+)"', labels)
        counts[int(position[1]) if position else name] += int(float(value))
    return counts


def counts_in_metrics(metrics: Iterable[Any]) -> Counts:
    ours = {m.name.removeprefix(_PREFIX): m for m in metrics if m.name.startswith(_PREFIX)}
    by_position = dict(enumerate(ours.pop("accepted_tokens_per_pos").values))
    return Counts(by_position | {name: metric.value for name, metric in ours.items()})


def acceptance(counts: Counts) -> dict[str, Any]:
    """Acceptance statistics under vLLM's result keys. Empty if there were no drafts."""
    drafts, drafted, accepted = counts["drafts"], counts["draft_tokens"], counts["accepted_tokens"]
    if not drafts or not drafted:
        return {}
    positions = range(1 + max((key for key in counts if isinstance(key, int)), default=0))
    return {
        "spec_decode_acceptance_rate": 100 * accepted / drafted,
        "spec_decode_acceptance_length": 1 + accepted / drafts,
        "spec_decode_num_drafts": drafts,
        "spec_decode_draft_tokens": drafted,
        "spec_decode_accepted_tokens": accepted,
        "spec_decode_per_position_acceptance_rates": [counts[p] / drafts for p in positions],
    }


def print_acceptance(result: dict[str, Any]) -> None:
    if "spec_decode_num_drafts" in result:
        print(
            "Speculative decoding: {spec_decode_accepted_tokens} of {spec_decode_draft_tokens} "
            "draft tokens accepted ({spec_decode_acceptance_rate:.1f}%), in "
            "{spec_decode_num_drafts} drafts. Acceptance length: "
            "{spec_decode_acceptance_length:.2f}".format_map(result)
        )
