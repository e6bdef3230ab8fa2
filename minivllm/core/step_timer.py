"""StepTimer: learns how long a CPU's steps take, and so how many prompt tokens a step should hold.

Streams get one token in each step, so steps should be short. But each step reads all the weights,
so the prompt tokens in it should take several times as long as that does.
"""

from __future__ import annotations

import math

from minivllm.config.resolved import UNTIMED_TOKENS
from minivllm.protocol.step import SchedulerOutput

TARGET_SECONDS = 0.1  # the time for a step's prompt tokens, unless the model is too slow for it
# On a slow model they take this many times as long as a lone decode step. It is half of that while
# streams run, which wait for the step and need the weights read anyway.
OVERHEAD_RATIO = 16
TILE = 16  # chunks are multiples of this, which fills the kernels' tiles

# A step's time is a sum of five terms, each a count times a rate. These are the rates' usual
# proportions: for the step itself, a decoding request, each token in its context, a prompt token,
# and each pair of a prompt token and one that it attends to.
_USUAL_RATES = (12.0, 1.5, 1 / 400, 1.0, 1 / 4000)
_PAIRS_PER_READ = 6  # reading a token's KV takes about as long as this many tokens attending to it
_WARM_UP_STEPS = 3  # the first steps are slow to touch new pages, so each sets the scale anew
_MAX_ERROR = 2.0  # a step that the system stalled counts as no more than this much too slow


class StepTimer:
    def __init__(self) -> None:
        self._num_measured = 0
        self._rates = [rate * TARGET_SECONDS / (4 * TILE) for rate in _USUAL_RATES]  # in seconds

    def allowance(self, start: int, decode_contexts: list[int]) -> float:
        """The seconds for the prompts of a step, of which the first is at position `start`."""
        step, decode, context, _, pair = self._rates
        if not self._num_measured:
            return self.seconds_for(0, 4 * TILE)
        ratio = OVERHEAD_RATIO / 2 if decode_contexts else OVERHEAD_RATIO
        # The rate `context` is known only once a stream has run that deep, so `pair` stands in.
        overhead = step + decode + _PAIRS_PER_READ * pair * start
        efficient = min(ratio * overhead, self.seconds_for(start, UNTIMED_TOKENS))
        # However many streams there are, prompts get as much time as they do.
        decoding = decode * len(decode_contexts) + context * sum(decode_contexts)
        return max(TARGET_SECONDS, efficient, decoding)

    def seconds_for(self, start: int, count: int) -> float:
        """The time that `count` prompt tokens from position `start` on add to a step."""
        *_, token, pair = self._rates
        return count * (token + pair * (start + count / 2))

    def tokens_in(self, start: int, seconds: float) -> int:
        """The inverse of `seconds_for`, rounded up to whole tiles."""
        *_, token, pair = self._rates
        first = token + pair * start
        count = 2 * seconds / (first + math.sqrt(first**2 + 2 * pair * seconds))
        return TILE * math.ceil(count / TILE)

    def learn(self, step: SchedulerOutput, seconds: float) -> None:
        """Correct each rate by the estimate's error, as far as its term is part of the estimate."""
        encodes = step.to_encode or not all(is_filled for *_, is_filled in step.cross_tables)
        if encodes or not step.slots or seconds <= 0:
            return
        counts = [1.0, 0.0, 0.0, 0.0, 0.0]
        spans = zip(step.slots, step.num_computed_tokens, step.num_new_tokens, strict=True)
        for slot, start, count in spans:
            if count == 1 or slot in step.drafts:
                counts[1] += count
                counts[2] += start
            else:
                counts[3] += count
                counts[4] += count * (start + count / 2)
        terms = [count * rate for count, rate in zip(counts, self._rates, strict=True)]
        estimate = sum(terms)
        error = seconds / estimate
        self._num_measured += 1
        if self._num_measured > _WARM_UP_STEPS:
            error = min(error, _MAX_ERROR)
            factors = [error ** (term / estimate) for term in terms]
        else:
            factors = [error] * len(terms)
        rates = [rate * factor for rate, factor in zip(self._rates, factors, strict=True)]
        # A rate near zero would be no part of any estimate, and could never be corrected again.
        scale = max(rate / usual for rate, usual in zip(rates, _USUAL_RATES, strict=True))
        self._rates = [max(r, u * scale / 64) for r, u in zip(rates, _USUAL_RATES, strict=True)]
