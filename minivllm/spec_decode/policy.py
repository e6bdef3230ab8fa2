"""Chooses how many tokens to draft, to maximize tokens per second by the measurements so far."""

from __future__ import annotations

import math
import statistics
import time
from collections import deque
from collections.abc import Mapping
from weakref import WeakSet

import numpy as np
from numpy.typing import NDArray

from minivllm.kernels.step_layout import StepLayout
from minivllm.protocol.core import EngineInfo
from minivllm.sampling.logprobs import PROMPT_ROWS
from minivllm.spec_decode.estimates import MEMORY_STEPS, AcceptanceRates, StepCosts
from minivllm.spec_decode.proposer import Draft, Proposer

ALLOWANCE = 0.01  # the fraction of time that unprofitable drafting may waste
MAX_CREDIT = 4.0  # the time that drafting may lose before it is paused, in plain decode steps
HORIZON = 128  # the remaining output tokens assumed for a request that has just started
_OPTIMISTIC_ACCEPTANCE = 0.9  # the acceptance rate assumed for a proposer that costs nothing


class DraftPolicy:
    """The fixed policy: always drafts as many tokens as there is room for."""

    def __init__(self, proposer: Proposer, info: EngineInfo) -> None:
        self._proposer = proposer
        # Each draft token needs a row of logits, and memory is reserved for this many rows.
        self._max_rows = min(info.max_num_batched_tokens, max(info.max_num_seqs, PROMPT_ROWS))

    def lookahead(self, num_requests: int) -> int:
        """The draft tokens to reserve per request in the next step. 0 skips the proposer."""
        config = self._proposer.config
        most = min(self._max_rows - 1, config.disable_by_batch_size or math.inf)
        return config.num_speculative_tokens if num_requests <= most else 0

    def draft(self, drafts: list[Draft], num_requests: int) -> dict[int, list[int]]:
        """Have the proposer fill `drafts`. Returns, by slot, the draft tokens to verify.

        They may still be PENDING, so that the step is launched behind the proposer's passes.
        """
        spare = max(0, self._max_rows - num_requests)
        for index, draft in enumerate(reversed(drafts)):
            draft.room = min(draft.room, (spare + index) // len(drafts))
        growing = [d for d in drafts if d.room and self._proposer.backlog(d) < math.inf]
        while growing:
            growing = self._extend(growing)
        return {draft.slot: draft.token_ids for draft in drafts if draft.token_ids}

    def _extend(self, drafts: list[Draft]) -> list[Draft]:
        """Run one proposer pass. Returns the drafts that may grow further."""
        before = [len(draft.token_ids) for draft in drafts]
        self._proposer.extend(drafts)
        return [d for d, n in zip(drafts, before, strict=True) if n < len(d.token_ids) < d.room]


class AdaptivePolicy(DraftPolicy):
    """Weighs each draft token's probability of acceptance against the cost of one more row.

    Estimates may be wrong, so `_credit` also tracks the time that drafting has really saved, and
    drafting pauses while it is negative. Times are in plain steps: steps of the same requests
    without draft tokens.
    """

    clock = staticmethod(time.perf_counter)

    def __init__(self, proposer: Proposer, info: EngineInfo) -> None:
        super().__init__(proposer, info)
        self._forfeits_overlap = info.max_steps_in_flight > 1 and not info.overlaps_drafts
        self._costs = StepCosts()
        self._credit = MAX_CREDIT
        self._behind: WeakSet[Draft] = WeakSet()  # their first pass also catches up the draft KV
        self._outlooks: dict[int, tuple[NDArray, float, int]] = {}  # batch size -> cached outlook
        self._forget()

    def _forget(self) -> None:
        self._acceptance = AcceptanceRates()
        self._pass_costs: deque[float] = deque(maxlen=9)
        self._idle_steps = 0

    def lookahead(self, num_requests: int) -> int:
        room = super().lookahead(num_requests)
        if room and self._credit > 0 and self._costs.plain_seconds(num_requests):
            return room if self._outlook(num_requests)[1] > 1 else 0
        return 0

    def draft(self, drafts: list[Draft], num_requests: int) -> dict[int, list[int]]:
        if not drafts or not self.lookahead(num_requests):  # the batch size may have changed
            return {}
        proposer, plain = self._proposer, self._costs.plain_seconds(num_requests)
        costs, gain, num_extra_rows = self._outlook(num_requests)
        # Catching up the draft KV must pay off before the request is expected to end.
        saving = (1 - 1 / gain) / num_requests  # the saving per output token of one request
        row_cost = proposer.relative_cost * self._costs.row_seconds / plain
        backlogs = {draft: proposer.backlog(draft) for draft in drafts}
        growing = [d for d in drafts if backlogs[d] * row_cost <= saving * _tokens_ahead(d)]
        is_behind = any(backlogs[draft] for draft in growing)
        trial = growing[:num_extra_rows]
        if is_behind and num_requests + len(trial) > self._costs.most_rows(num_requests):
            # Time a step of this size with dummy draft tokens before catching up the draft KV.
            return {draft.slot: [0] for draft in trial}

        self._behind.update(draft for draft in growing if backlogs[draft])
        spent = 0.0
        while growing:
            if is_behind or proposer.is_on_device:  # a catch-up is not typical
                growing, is_behind = self._extend(growing), False
            else:
                started, growing = self.clock(), self._extend(growing)
                self._pass_costs.append((self.clock() - started) / plain)
            spent += self._pass_cost()
            growing = growing and self._worth_a_pass(growing, drafts, num_requests, costs + spent)
        tokens = [(draft.slot, token_id) for draft in drafts for token_id in draft.token_ids]
        chosen: dict[int, list[int]] = {}
        if tokens:
            probs = [prob for draft in drafts for prob in self._acceptance.accept_probs(draft)]
            for index in _best_rows(probs, num_requests, costs + spent)[1]:
                chosen.setdefault(tokens[index][0], []).append(tokens[index][1])
        return chosen

    def learn_costs(
        self,
        drafts: list[Draft],
        sampled: Mapping[int, list[int]],
        layout: StepLayout,
        seconds: float,
        drafting_seconds: float,
    ) -> None:
        """Record a decode-only step. `drafts` is empty if the proposer was skipped."""
        self._idle_steps = 0 if any(d.token_ids for d in drafts) else self._idle_steps + 1
        if self._idle_steps > MEMORY_STEPS:  # reset the estimates, so that drafting is retried
            self._forget()

        num_requests, num_rows = len(layout.slots), layout.num_tokens
        if num_rows > num_requests or not self._idle_steps % 16:  # idle estimates change slowly
            self._outlooks.clear()
        is_plain = num_rows == num_requests and not (drafts and self._forfeits_overlap)
        if is_plain or num_rows > num_requests:
            self._costs.record(num_requests, num_rows, seconds)
        if drafts and (plain := self._costs.plain_seconds(num_requests)):
            # The device's passes are timed together, and only once they have run.
            passes = max((len(d.token_ids) for d in drafts if d.is_pending), default=0)
            if passes and self._behind.isdisjoint(drafts):
                self._pass_costs.append(drafting_seconds / passes / plain)
            cost = (drafting_seconds + (plain if is_plain else seconds)) / plain
            gain = sum(map(len, sampled.values())) / num_requests - cost
            self._credit += max(gain, -1)  # losing over one step is a one-off stall or catch-up
        # Acceptance varies less in a larger batch, so a smaller loss there pauses drafting.
        self._credit = min(self._credit + ALLOWANCE, max(1, MAX_CREDIT / math.sqrt(num_requests)))

    def learn_acceptance(
        self,
        drafts: list[Draft],
        checked: Mapping[int, list[int]],
        sampled: Mapping[int, list[int]],
    ) -> None:
        for draft in drafts:
            num_checked = len(checked.get(draft.slot, ()))
            self._acceptance.learn(draft, num_checked, sampled.get(draft.slot, []))

    def note_rate(self, num_rows: int, seconds: float) -> None:
        """Record the time of any step, prefill included."""
        self._costs.note_rate(num_rows, seconds)

    def _pass_cost(self) -> float:
        least = 2 if self._proposer.is_on_device else 1  # its first passes may compile kernels
        if len(self._pass_costs) < least:
            return self._proposer.relative_cost
        return statistics.median_low(self._pass_costs)

    def _outlook(self, num_requests: int) -> tuple[NDArray, float, int]:
        """Step costs by extra rows, and the speedup and rows used with one-token drafts."""
        if num_requests not in self._outlooks:
            costs = self._costs.by_extra_rows(num_requests, self._max_rows)
            is_free = not self._proposer.relative_cost
            probs = [_OPTIMISTIC_ACCEPTANCE if is_free else self._acceptance.mean] * num_requests
            rate, best = _best_rows(probs, num_requests, costs + self._pass_cost())
            self._outlooks[num_requests] = costs, rate / num_requests, len(best)
        return self._outlooks[num_requests]

    def _worth_a_pass(
        self, growing: list[Draft], drafts: list[Draft], num_requests: int, costs: NDArray
    ) -> list[Draft]:
        """The drafts whose next token would be verified, or none if another pass does not pay."""
        probs = {draft: self._acceptance.accept_probs(draft) for draft in drafts}
        known = [prob for each in probs.values() for prob in each]
        hoped = [probs[draft][-1] * self._acceptance.mean for draft in growing]
        rate, best = _best_rows(hoped + known, num_requests, costs + self._pass_cost())
        if rate <= _best_rows(known, num_requests, costs)[0]:
            return []
        return [growing[index] for index in sorted(best) if index < len(growing)]


def _best_rows(probs: list[float], num_requests: int, costs: NDArray) -> tuple[float, NDArray]:
    """The best tokens per unit cost, and the draft tokens that reach it, likeliest first."""
    values = np.array(probs)
    order = np.argsort(-values, kind="stable")[: len(costs) - 1]
    rates = np.cumsum([num_requests, *values[order]]) / costs[: len(order) + 1]
    count = rates.argmax()
    return rates[count], order[:count]


def _tokens_ahead(draft: Draft) -> int:
    """The expected remaining output. A request that has run long will likely run on."""
    request = draft.request
    done = len(draft.context) - len(request.prompt_token_ids)
    return min((request.params.max_tokens or 0) - done, max(done, HORIZON))
