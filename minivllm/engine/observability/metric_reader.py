"""The engine's metrics as plain objects, which is how `get_metrics` gives them. Public."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import prometheus_client


@dataclass
class Metric:
    name: str
    labels: dict[str, str]


@dataclass
class Counter(Metric):
    value: int


@dataclass
class Gauge(Metric):
    value: float


@dataclass
class Vector(Metric):
    values: list[int]  # one counter for each position in a speculative draft


@dataclass
class Histogram(Metric):
    count: int
    sum: float
    buckets: dict[str, int]  # a histogram's cumulative counts, by each bucket's upper bound


def read_metrics(families: Iterable[prometheus_client.Metric]) -> list[Metric]:
    found: list[Metric] = []
    groups = (
        (family, list(samples))
        for family in families
        for _, samples in itertools.groupby(family.samples, lambda s: s.labels.get("engine"))
    )
    for family, samples in groups:
        name = family.name
        if family.type == "histogram":
            *buckets, count, total = samples
            counts = {bucket.labels["le"]: int(bucket.value) for bucket in buckets}
            found.append(Histogram(name, count.labels, int(count.value), total.value, counts))
        elif name.endswith("_per_pos"):
            labels = {key: value for key, value in samples[0].labels.items() if key != "position"}
            found.append(Vector(name, labels, [int(sample.value) for sample in samples]))
        elif family.type == "counter":
            found += (Counter(name, sample.labels, int(sample.value)) for sample in samples)
        else:
            found += (Gauge(name, sample.labels, sample.value) for sample in samples)
    return found
