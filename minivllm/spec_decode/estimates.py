"""Online estimates for adaptive speculation: step times and draft acceptance rates."""

from __future__ import annotations

import itertools
import math
import operator
import statistics
from collections import Counter, defaultdict, deque

import numpy as np
from numpy.typing import NDArray

from minivllm.spec_decode.proposer import Draft

MEMORY_STEPS = 256  # an estimate that is not refreshed for this many steps expires
_LEVELS = 10  # the number of buckets that draft confidences are sorted into
_PRIOR_MEAN, _PRIOR_TRIALS, _DECAY = 0.7, 3, 0.98


class StepCosts:
    """Estimates a decode step's seconds from its number of requests and of rows (tokens).

    A size that has not been timed is assumed to be as cheap as possible, so that it gets tried.
    """

    def __init__(self) -> None:
        # Request count -> row count -> (step when last seen, recent step times divided by `_pace`).
        self._curves: defaultdict[int, dict[int, tuple[int, deque[float]]]] = defaultdict(dict)
        self._steps: Counter[int] = Counter()
        self._pace = 1.0  # the pace tracks slowdowns of all batch sizes: load, longer contexts
        self.row_seconds, self._fastest_rows = math.inf, 1  # the best time per row in any step

    def record(self, num_requests: int, num_rows: int, seconds: float) -> None:
        curve = self._curves[num_requests]
        self._steps[num_requests] = now = self._steps[num_requests] + 1
        _, times = curve.get(num_rows) or (now, deque(maxlen=5))
        if len(times) > 2:
            surprise = seconds / self._pace / statistics.median_low(times)
            self._pace *= min(max(surprise, 0.8), 1.25) ** 0.25
        times.append(max(seconds, 1e-6) / self._pace)
        curve[num_rows] = now, times
        for rows in [rows for rows, (seen, _) in curve.items() if seen < now - MEMORY_STEPS]:
            del curve[rows]

    def note_rate(self, num_rows: int, seconds: float) -> None:
        if seconds / num_rows < self.row_seconds:
            self.row_seconds, self._fastest_rows = seconds / num_rows, num_rows

    def plain_seconds(self, num_requests: int) -> float:
        """The time of a step without drafts. 0 until two are timed, as the first is often slow."""
        _, times = self._curves[num_requests].get(num_requests, (0, ()))
        return self._pace * statistics.median_low(times) if len(times) > 1 else 0.0

    def most_rows(self, num_requests: int) -> int:
        """The largest number of rows that has been timed with this many requests."""
        return max(self._curves[num_requests])

    def by_extra_rows(self, num_requests: int, max_rows: int) -> NDArray[np.float64]:
        """For 0, 1, ... draft tokens, the step's time relative to a step without drafts."""
        curve, plain = self._curves[num_requests], self.plain_seconds(num_requests)
        sizes, rows = sorted(curve), np.arange(num_requests, max_rows + 1)
        times = [self._pace * statistics.median_low(curve[size][1]) for size in sizes]
        times = np.minimum.accumulate(times[::-1])[::-1].tolist()  # time never falls as rows grow
        # Lower bound: no step beats the best time per row so far, unless it has more rows.
        least = self.row_seconds * np.minimum(rows, np.sqrt(rows * self._fastest_rows))
        costs = np.maximum(np.interp(rows, sizes, times), least) / plain
        costs[0] = 1
        return np.maximum(costs, 1)


class AcceptanceRates:
    """Calibrates a proposer's confidence: maps it to the recent acceptance rate at that level."""

    def __init__(self) -> None:
        self._counts: dict[object, tuple[float, float]] = {}  # draft kind -> (accepted, proposed)

    @property
    def mean(self) -> float:
        return self._share("all", _PRIOR_MEAN)

    def accept_probs(self, draft: Draft) -> list[float]:
        """For each draft token, the probability that it and all before it are accepted."""
        if draft.is_pending:  # waiting for its confidences would leave the device idle
            return [self.mean ** (index + 1) for index in range(len(draft.token_ids))]
        shares = (self._share(kind, (kind[0] + 0.5) / _LEVELS) for kind in _kinds(draft))
        return list(itertools.accumulate(shares, operator.mul))

    def learn(self, draft: Draft, num_checked: int, sampled: list[int]) -> None:
        if draft.is_pending:  # every sample but the last shows an accepted token
            for index in range(min(num_checked, len(sampled))):
                self._count("all", index + 1 < len(sampled))
        # Even an unchecked draft token can be compared with the sample, if the host has it.
        for kind, guess, token_id in zip(_kinds(draft), draft.token_ids, sampled, strict=False):
            for key in (kind, "all"):
                self._count(key, guess == token_id)

    def _count(self, kind: object, is_accepted: bool) -> None:
        hits, trials = self._counts.get(kind, (0, 0))
        self._counts[kind] = _DECAY * hits + is_accepted, _DECAY * trials + 1

    def _share(self, kind: object, prior: float) -> float:
        hits, trials = self._counts.get(kind, (0, 0))
        return (hits + prior * _PRIOR_TRIALS) / (trials + _PRIOR_TRIALS)


def _kinds(draft: Draft) -> list[tuple[int, bool]]:
    is_greedy = draft.request.params.temperature == 0
    # A NaN confidence, from logits that overflowed, fails `c > 0` and lands in bucket 0.
    return [
        (min(int(c * _LEVELS), _LEVELS - 1) if c > 0 else 0, is_greedy) for c in draft.confidences
    ]
