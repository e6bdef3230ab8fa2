"""The engine's Prometheus metrics, under vLLM's old and new names.

A step only adds to plain numbers. prometheus_client's objects, which take a lock for each
observation, are imported and made when somebody scrapes.
"""

from __future__ import annotations

import bisect
import functools
import itertools
import math
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING

from minivllm.config import VllmConfig
from minivllm.engine.output_processor import Choice, IterationStats
from minivllm.protocol.control import ControlState
from minivllm.protocol.core import SchedulerStats

if TYPE_CHECKING:
    from prometheus_client import CollectorRegistry, Metric

_Sample = tuple[str, dict[str, str], float]  # (metric name suffix, extra labels, value)
_GAUGES = {
    "num_requests_running": "Requests in the running batch.",
    "num_requests_waiting": "Requests that wait to be scheduled.",
    "kv_cache_usage_perc": "The share of KV blocks that requests hold, from 0 to 1.",
}
_COUNTERS = {
    "prompt_tokens": "Prompt tokens, cached ones included.",
    "prompt_tokens_cached": "Prompt tokens that came from the prefix cache.",
    "prompt_tokens_computed": "Prompt tokens that the model computed, counted at each step.",
    "generation_tokens": "Generated tokens.",
    "num_preemptions": "Times that a running request was preempted.",
    "prefix_cache_queries": "Tokens looked up in the prefix cache.",
    "prefix_cache_hits": "Tokens found in the prefix cache.",
    "external_prefix_cache_queries": "Tokens looked up in KV offload after a local miss.",
    "external_prefix_cache_hits": "Tokens that KV offload restored.",
    "spec_decode_num_drafts": "Drafts that were verified.",
    "spec_decode_num_draft_tokens": "Draft tokens that were verified.",
    "spec_decode_num_accepted_tokens": "Draft tokens that were accepted.",
}
_OLD_NAMES = {
    "kv_cache_usage_perc": "gpu_cache_usage_perc",
    "prefix_cache_queries": "gpu_prefix_cache_queries",
    "prefix_cache_hits": "gpu_prefix_cache_hits",
    "inter_token_latency_seconds": "time_per_output_token_seconds",
}
_SECONDS = [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1]
_SECONDS += [1.5, 2, 2.5, 5, 7.5, 10, 15, 20, 30, 40, 60, 80, 120, 240, 480, 960, 1920, 7680]
# A histogram gets time buckets if its name says seconds, and count buckets otherwise.
_HISTOGRAMS = {
    "time_to_first_token_seconds": "From arrival to the first token.",
    "inter_token_latency_seconds": "Between two outputs of a request.",
    "request_time_per_output_token_seconds": "A request's mean time per token after the first.",
    "e2e_request_latency_seconds": "From arrival to the end.",
    "request_queue_time_seconds": "From arrival until first scheduled.",
    "request_inference_time_seconds": "From first scheduled to the last token.",
    "request_prefill_time_seconds": "From first scheduled to the first token.",
    "request_decode_time_seconds": "From the first token to the last.",
    "request_prompt_tokens": "Prompt tokens per request.",
    "request_generation_tokens": "Generated tokens per choice.",
    "request_params_n": "The n of each request.",
    "request_params_max_tokens": "The max_tokens of each request.",
    "iteration_tokens_total": "Tokens computed per step.",
}


class Metrics:
    def __init__(self, config: VllmConfig, get_state: Callable[[], ControlState]) -> None:
        self._get_state = get_state
        self.replicas: list[ReplicaMetrics] = []
        self.resize(config)
        self._max_loras = config.lora_config.max_loras if config.lora_config else 0
        self.adapter_names: Callable[[], tuple[set[str], set[str]]] = lambda: (set(), set())
        # For a pooling model: by rank, the open requests of each replica that can run them.
        self.open_requests: Callable[[], dict[int, int]] = dict

    def resize(self, config: VllmConfig) -> None:
        """A replica that was removed keeps its series, as a counter must never go down."""
        self.num_replicas = config.parallel_config.data_parallel_size
        ranks = range(len(self.replicas), self.num_replicas)
        self.replicas += [ReplicaMetrics(config, rank) for rank in ranks]

    @functools.cached_property
    def registry(self) -> CollectorRegistry:
        from prometheus_client import CollectorRegistry, ProcessCollector

        registry = CollectorRegistry()  # a private registry lets two engines share a process
        registry.register(self)
        ProcessCollector(registry=registry)
        return registry

    def totals(self) -> dict[str, float]:
        """Each gauge and counter, summed over the replicas."""
        values = self._values()
        return {name: sum(each[name] for each in values) for name in (*_GAUGES, *_COUNTERS)}

    def _values(self) -> list[dict[str, float]]:
        counts = self.open_requests()
        return [each.values_with(counts.get(rank)) for rank, each in enumerate(self.replicas)]

    def collect(self) -> Iterator[Metric]:
        """Called by the registry for each scrape."""
        state = self._get_state()
        pairs = zip(self.replicas, self._values(), strict=False)
        series = (each.collect(state, values) for each, values in pairs)
        for family, *others in zip(*series, strict=True):
            family.samples += (sample for other in others for sample in other.samples)
            yield family
        running, waiting = self.adapter_names() if self._max_loras else ((), ())
        adapters = {
            "max_lora": str(self._max_loras),
            "running_lora_adapters": ",".join(sorted(running)),
            "waiting_lora_adapters": ",".join(sorted(waiting)),
        }
        now = time.time() if self._max_loras else 1  # routers read the newest LoRA metric series
        help = "The adapters in use, as labels."
        yield from _families("lora_requests_info", help, "gauge", adapters, [("", {}, now)])


class ReplicaMetrics:
    """The series of one replica."""

    def __init__(self, config: VllmConfig, rank: int) -> None:
        self._labels = {"model_name": config.model_config.served_model_name, "engine": str(rank)}
        self._cache_labels = {"engine": str(rank)} | {
            name: str(value) for name, value in vars(config.cache_config).items()
        }
        self.values: dict[str, float] = dict.fromkeys([*_GAUGES, *_COUNTERS], 0)
        self._batch_size = 1  # the requests of the last step that had any
        self._finished = Counter(dict.fromkeys(["stop", "length", "abort", "error"], 0))
        self.restarts = Counter(dict.fromkeys(["killed", "crashed", "frozen"], 0))
        speculation = config.speculative_config
        positions = range(speculation.num_speculative_tokens if speculation else 1)
        self._accepted = Counter(dict.fromkeys(map(str, positions), 0))  # keyed by draft position
        most = max(config.model_config.max_model_len, 20)
        counts = [m * 10**e for e in range(9) for m in (1, 2, 5) if m * 10**e < 2.5 * most]
        self._histograms = {
            name: _Histogram(_SECONDS if name.endswith("_seconds") else counts)
            for name in _HISTOGRAMS
        }

    def record(self, scheduler: SchedulerStats, iteration: IterationStats) -> None:
        values, histograms = self.values, self._histograms
        values["num_requests_running"] = scheduler.num_running
        values["num_requests_waiting"] = scheduler.num_waiting
        values["kv_cache_usage_perc"] = scheduler.kv_cache_usage
        values["num_preemptions"] += scheduler.num_preemptions
        values["prefix_cache_queries"] += scheduler.prefix_cache_queries
        values["prefix_cache_hits"] += scheduler.prefix_cache_hits
        values["external_prefix_cache_queries"] += scheduler.external_cache_queries
        values["external_prefix_cache_hits"] += scheduler.external_cache_hits
        values["prompt_tokens"] += iteration.num_prompt_tokens
        values["prompt_tokens_cached"] += iteration.num_cached_tokens
        values["prompt_tokens_computed"] += scheduler.num_prefill_tokens
        values["generation_tokens"] += iteration.num_generation_tokens
        for length, num_accepted in scheduler.drafts:
            values["spec_decode_num_drafts"] += 1
            values["spec_decode_num_draft_tokens"] += length
            values["spec_decode_num_accepted_tokens"] += num_accepted
            self._accepted.update(map(str, range(num_accepted)))
        histograms["time_to_first_token_seconds"].observe(iteration.first_token_latencies)
        for gap, times in Counter(iteration.inter_token_latencies).items():  # token gaps often tie
            histograms["inter_token_latency_seconds"].observe([gap], times)
        self._batch_size = scheduler.num_running + len(iteration.finished) or self._batch_size
        if scheduler.num_step_tokens:
            histograms["iteration_tokens_total"].observe([scheduler.num_step_tokens])
        self.record_ends(iteration)

    def record_ends(self, iteration: IterationStats) -> None:
        for choice in iteration.finished:
            self._finished[choice.finish_reason or "abort"] += 1
            for name, value in _observations(choice):
                self._histograms[name].observe([value])

    def values_with(self, num_open: int | None) -> dict[str, float]:
        """The core reports between steps, and a pooling request mostly ends in its first one.

        So as many of the open ones count as running as the last step held.
        """
        if num_open is None:
            return self.values
        running = min(num_open, self._batch_size)
        gauges = {"num_requests_running": running, "num_requests_waiting": num_open - running}
        return self.values | gauges

    def collect(self, state: ControlState, values: dict[str, float]) -> Iterator[Metric]:
        own = self._labels
        for name, help in _GAUGES.items():
            yield from _families(name, help, "gauge", own, [("", {}, values[name])])
        for name, help in _COUNTERS.items():
            yield from _families(name, help, "counter", own, [("_total", {}, values[name])])
        per_position = "Accepted draft tokens, by their position in the draft."
        for name, help, label, counts in (
            ("request_success", "Choices that ended.", "finished_reason", self._finished),
            ("engine_core_restarts", "Cores that were replaced.", "cause", self.restarts),
            ("spec_decode_num_accepted_tokens_per_pos", per_position, "position", self._accepted),
        ):
            samples = [("_total", {label: key}, count) for key, count in counts.items()]
            yield from _families(name, help, "counter", own, samples)
        flags = {"awake": not state.asleep} | {
            key: bool(state.asleep) and state.sleep_level == level
            for key, level in (("weights_offloaded", 1), ("discard_all", 2))
        }
        states = [("", {"sleep_state": key}, int(flag)) for key, flag in flags.items()]
        yield from _families("engine_sleep_state", "1 for the present state.", "gauge", own, states)
        for name, help in _HISTOGRAMS.items():
            yield from _families(name, help, "histogram", own, self._histograms[name].samples())
        help = "The KV cache's settings, as labels."
        yield from _families("cache_config_info", help, "gauge", self._cache_labels, [("", {}, 1)])


def _families(
    name: str, help: str, kind: str, labels: dict[str, str], samples: Iterable[_Sample]
) -> Iterator[Metric]:
    from prometheus_client import Metric

    for spelling in filter(None, [name, _OLD_NAMES.get(name)]):
        family = Metric(f"vllm:{spelling}", help, kind)
        for suffix, more_labels, value in samples:
            family.add_sample(family.name + suffix, labels | more_labels, value)
        yield family


def _observations(choice: Choice) -> Iterator[tuple[str, float]]:
    yield "e2e_request_latency_seconds", choice.finished_ts - choice.queued_ts
    yield "request_generation_tokens", len(choice.token_ids)
    if choice.index == 0:  # a request with several choices is counted once
        yield "request_prompt_tokens", len(choice.request.prompt_token_ids)
        yield "request_params_n", choice.request.params.n
        yield "request_params_max_tokens", choice.request.params.max_tokens or 0
    if choice.last_token_ts:
        decode_time = choice.last_token_ts - choice.first_token_ts
        yield "request_queue_time_seconds", choice.scheduled_ts - choice.queued_ts
        yield "request_prefill_time_seconds", choice.first_token_ts - choice.scheduled_ts
        yield "request_inference_time_seconds", choice.last_token_ts - choice.scheduled_ts
        yield "request_decode_time_seconds", decode_time
        if (num_gaps := len(choice.token_ids) - 1) > 0:
            yield "request_time_per_output_token_seconds", decode_time / num_gaps


class _Histogram:
    def __init__(self, bounds: Iterable[float]) -> None:
        self._bounds = [*bounds, math.inf]
        self._counts = [0] * len(self._bounds)
        self._sum = 0.0

    def observe(self, values: Iterable[float], times: int = 1) -> None:
        for value in values:
            self._counts[bisect.bisect_left(self._bounds, value)] += times
            self._sum += value * times

    def samples(self) -> list[_Sample]:
        from prometheus_client.utils import floatToGoString

        totals = list(itertools.accumulate(self._counts))
        buckets = zip(map(floatToGoString, self._bounds), totals, strict=True)
        return [
            *(("_bucket", {"le": bound}, total) for bound, total in buckets),
            ("_count", {}, totals[-1]),
            ("_sum", {}, self._sum),
        ]
