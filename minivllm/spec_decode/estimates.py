"""What steps have shown so far: how long a step takes, and how often a draft token is right."""

from __future__ import annotations

import itertools
import math
import operator
import statistics
from collections import Counter, defaultdict, deque

import numpy as np
from numpy.typing import NDArray

from minivllm.spec_decode.proposer import Draft

MEMORY_STEPS = 256  # what has not been seen again for this long is forgotten, and so tried anew
_LEVELS = 10  # of confidence
_PRIOR_MEAN, _PRIOR_TRIALS, _DECAY = 0.7, 3, 0.98


class StepCosts:
    """The seconds of a decoding step, by its requests and its rows.

    A size that has not been timed is taken to be as cheap as it could be, so it gets its trial.
    """

    def __init__(self) -> None:
        # By requests and then rows: when it was last seen, and its last times over `_pace`.
        self._curves: defaultdict[int, dict[int, tuple[int, deque[float]]]] = defaultdict(dict)
        self._steps: Counter[int] = Counter()
        self._pace = 1.0  # follows what slows all sizes alike: a busy machine, longer contexts
        self.row_seconds, self._fastest_rows = math.inf, 1  # the best rate that any step had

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
        """0 until two plain steps are timed, as the first of a size is often slow."""
        _, times = self._curves[num_requests].get(num_requests, (0, ()))
        return self._pace * statistics.median_low(times) if len(times) > 1 else 0.0

    def most_rows(self, num_requests: int) -> int:
        """That have been timed."""
        return max(self._curves[num_requests])

    def by_extra_rows(self, num_requests: int, max_rows: int) -> NDArray[np.float64]:
        """For 0, 1, ... rows of drafts, the step's time over that of a plain one."""
        curve, plain = self._curves[num_requests], self.plain_seconds(num_requests)
        sizes, rows = sorted(curve), np.arange(num_requests, max_rows + 1)
        times = [self._pace * statistics.median_low(curve[size][1]) for size in sizes]
        times = np.minimum.accumulate(times[::-1])[::-1].tolist()  # no smaller step takes longer
        # A step is no faster by the row than the best so far, unless it is larger than that was.
        least = self.row_seconds * np.minimum(rows, np.sqrt(rows * self._fastest_rows))
        costs = np.maximum(np.interp(rows, sizes, times), least) / plain
        costs[0] = 1
        return np.maximum(costs, 1)


class Chances:
    """Turns a proposer's confidence into the share of such tokens that were right of late."""

    def __init__(self) -> None:
        self._counts: dict[object, tuple[float, float]] = {}  # by kind: hits and trials

    @property
    def mean(self) -> float:
        return self._share("all", _PRIOR_MEAN)

    def worths(self, draft: Draft) -> list[float]:
        """For each token, the chance that it and those before it are right."""
        shares = (self._share(kind, (kind[0] + 0.5) / _LEVELS) for kind in _kinds(draft))
        return list(itertools.accumulate(shares, operator.mul))

    def learn(self, draft: Draft, drawn: list[int]) -> None:
        for kind, guess, token_id in zip(_kinds(draft), draft.token_ids, drawn, strict=False):
            for key in (kind, "all"):
                hits, trials = self._counts.get(key, (0, 0))
                self._counts[key] = _DECAY * hits + (guess == token_id), _DECAY * trials + 1

    def _share(self, kind: object, prior: float) -> float:
        hits, trials = self._counts.get(kind, (0, 0))
        return (hits + prior * _PRIOR_TRIALS) / (trials + _PRIOR_TRIALS)


def _kinds(draft: Draft) -> list[tuple[int, bool]]:
    is_greedy = draft.request.params.temperature == 0
    # NaN, from logits that overflowed, fails the comparison.
    return [
        (min(int(c * _LEVELS), _LEVELS - 1) if c > 0 else 0, is_greedy) for c in draft.confidences
    ]
