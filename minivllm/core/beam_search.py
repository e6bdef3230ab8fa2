"""BeamSearches: runs each search in rounds, in which every beam is a request for one token.

So beams are scheduled and preempted like any request, and hold no blocks between rounds. They share
KV through the prefix cache, where a beam also leaves its last, partial block to its children.

One beam may supply all n beams of the next round, but n candidates per beam is quadratic work. So
lower-ranked beams request fewer logprobs, and are rerun with the full count if those run out.
"""

from __future__ import annotations

import copy
import heapq
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from minivllm.core.constraints import Constraints
from minivllm.core.request import Request
from minivllm.core.scheduler import Scheduler
from minivllm.protocol.core import EngineCoreOutput, EngineCoreRequest, FirstOutput, TokenLogprobs
from minivllm.protocol.sampling_params import SamplingParams

_MIN_CANDIDATES = 32  # the fewest next-token candidates that a beam asks for, if it can use them
_Candidate = tuple[float, str, int]  # (sequence logprob, beam id, rank of the next token)


@dataclass(slots=True)
class _Beam:
    steps: list[TokenLogprobs]  # the logprobs at each position, with the chosen token first
    logprob: float

    @property
    def token_ids(self) -> list[int]:
        return [step.token_ids[0] for step in self.steps]


@dataclass
class _Search:
    spec: EngineCoreRequest
    stop_ids: frozenset[int]
    beams: dict[str, tuple[Request, _Beam]] = field(default_factory=dict)  # the live beams
    parents: list[Request] = field(default_factory=list)  # the previous round's beam requests
    results: dict[str, TokenLogprobs] = field(default_factory=dict)
    finished: list[tuple[float, _Beam]] = field(default_factory=list)  # best finished beam first
    first: FirstOutput | None = None
    params: dict[int, SamplingParams] = field(default_factory=dict)  # keyed by logprob count

    @property
    def max_candidates(self) -> int:
        """The most candidates that one beam can need: its stop tokens, plus n continuations."""
        return min(self.spec.params.n + len(self.stop_ids), self.spec.vocab_size)

    def best_candidates(self) -> list[_Candidate]:
        """The candidates, best first, up to the last one that `choose` can use."""
        width = self.spec.params.n
        candidates = [
            (beam.logprob + logprob, name, rank)
            for name, (_, beam) in self.beams.items()
            for rank, logprob in enumerate(self.results[name].logprobs[1:], start=1)
        ]
        candidates.sort(key=lambda candidate: -candidate[0])
        num_beams = 0
        for place, (logprob, name, rank) in enumerate(candidates):
            if num_beams == width or logprob == -math.inf:
                return candidates[:place]
            # In the last round every candidate finishes, so the best n are enough.
            num_beams += self._is_last_round(name) or not self._is_stop(name, rank)
        return candidates

    def used_up(self, candidates: list[_Candidate]) -> list[str]:
        """The beams whose last candidate is among the best, and so must be rerun with more."""
        return [
            name
            for _, name, rank in candidates
            if rank == len(self.results[name].logprobs) - 1 and rank < self.max_candidates
        ]

    def choose(self, candidates: list[_Candidate]) -> list[tuple[Request, _Beam]]:
        """The next round's beams, each with its parent. None are left when the search is over."""
        params, width = self.spec.params, self.spec.params.n
        assert params.max_tokens is not None
        chosen: list[tuple[Request, _Beam]] = []
        for place, (logprob, name, rank) in enumerate(candidates):
            (parent, beam), found = self.beams[name], self.results[name]
            is_stop = self._is_stop(name, rank)
            if not is_stop and not self._is_last_round(name):
                chosen.append((parent, self._extended(beam, found, rank)))
            elif place < width:  # as in transformers, only the top n candidates may finish
                score = self._score(logprob, len(beam.steps) + 1 - is_stop)
                self.finished.append((score, self._extended(beam, found, rank)))
        self.finished = heapq.nlargest(width, self.finished, key=lambda entry: entry[0])
        if chosen and len(self.finished) == width:
            best = chosen[0][1]  # logprobs only fall, so the best beam bounds all future scores
            reach = (self._score(best.logprob, n) for n in (len(best.steps), params.max_tokens))
            if max(reach) <= self.finished[-1][0]:
                return []
        return chosen

    def outputs(self) -> Iterator[EngineCoreOutput]:
        """One output per choice, best first. If fewer than n sequences finished, they repeat."""
        for name, (_, beam) in zip(self.spec.choice_ids(), itertools.cycle(self.finished)):
            output = EngineCoreOutput(name, beam.token_ids, "length", first=self.first)
            if (last := output.token_ids[-1]) in self.stop_ids:
                output.finish_reason = "stop"
                output.stop_reason = None if last in self.spec.eos_token_ids else last
            output.logprobs = None if self.spec.params.logprobs is None else beam.steps
            yield output

    def params_for(self, beam: _Beam, num_candidates: int) -> SamplingParams:
        """Params shared by the beams of a round, because the lists in them may be long."""
        count = max(num_candidates, self.spec.params.logprobs or 0)
        if count not in self.params:
            own = self.params[count] = copy.copy(self.spec.params)  # a copy skips revalidation
            own.temperature, own.max_tokens, own.logprobs = 0.0, len(beam.steps) + 1, count
        return self.params[count]

    def _is_stop(self, name: str, rank: int) -> bool:
        return self.results[name].token_ids[rank] in self.stop_ids

    def _is_last_round(self, name: str) -> bool:
        return len(self.beams[name][1].steps) + 1 == self.spec.params.max_tokens

    def _extended(self, beam: _Beam, found: TokenLogprobs, rank: int) -> _Beam:
        places = [rank, *range(1, (self.spec.params.logprobs or 0) + 1)]
        ids, logprobs = [found.token_ids[p] for p in places], [found.logprobs[p] for p in places]
        return _Beam([*beam.steps, TokenLogprobs(ids, logprobs, rank)], beam.logprob + logprobs[0])

    def _score(self, logprob: float, num_tokens: int) -> float:
        """vLLM's rule: the length counts the prompt, and not EOS."""
        length = len(self.spec.prompt_token_ids) + num_tokens
        return logprob / length**self.spec.params.length_penalty


class BeamSearches:
    def __init__(self, scheduler: Scheduler, constraints: Constraints) -> None:
        self._scheduler, self._constraints = scheduler, constraints
        self._searches: dict[str, _Search] = {}  # keyed by the request id of the first choice
        self._search_of: dict[str, _Search] = {}  # maps a beam's request id to its search

    def add(self, spec: EngineCoreRequest) -> Request:
        """Start a search for all `params.n` choices. Returns the request for its prompt."""
        if not self._scheduler.kv_cache.enable_caching:  # a cache salt keeps the blocks private
            spec = replace(spec, cache_salt=f"\0beam search {spec.request_id}")
        stop_ids = frozenset([*spec.eos_token_ids, *(spec.params.stop_token_ids or ())])
        search = self._searches[spec.request_id] = _Search(spec, stop_ids)
        return self._add_beam(search, _Beam([], 0.0), None, 0, search.max_candidates)

    def update(self, outputs: list[EngineCoreOutput]) -> list[EngineCoreOutput]:
        """Consume the beams' outputs from a step's, and add the outputs of finished searches."""
        if not self._searches:
            return outputs
        kept: list[EngineCoreOutput] = []
        # Look up all searches first, because a failed search removes all its beams.
        for output, search in [(o, self._search_of.get(o.request_id)) for o in outputs]:
            if search is None:
                kept.append(output)
            elif search.spec.request_id in self._searches:
                kept += self._take(search, output)
        return kept

    def abort(self, request_id: str) -> None:
        if search := self._searches.pop(request_id, None):
            self._end_round(search)
            self._end_round(search)  # the second call releases the beams that became parents

    def _take(self, search: _Search, output: EngineCoreOutput) -> list[EngineCoreOutput]:
        if output.error is not None:
            self.abort(search.spec.request_id)
            return [replace(output, request_id=name) for name in search.spec.choice_ids()]
        assert output.logprobs is not None
        search.first = search.first or output.first
        search.results[output.request_id] = output.logprobs[0]
        if len(search.results) < len(search.beams):
            return []
        candidates = search.best_candidates()
        if used_up := search.used_up(candidates):
            for name in used_up:
                request, beam = search.beams[name]
                del search.results[name]
                index = int(name.rpartition("/")[2])
                self._add_beam(search, beam, request, index, search.max_candidates)
            return []
        chosen = search.choose(candidates)
        self._end_round(search)
        most = search.max_candidates
        for index, (parent, beam) in enumerate(chosen):
            # Later beams ask for fewer candidates, by halves, so a step has few distinct counts.
            count = max(most >> (index // 2).bit_length(), min(most, _MIN_CANDIDATES))
            self._add_beam(search, beam, parent, index, count)
        if chosen:
            return []
        self.abort(search.spec.request_id)
        return list(search.outputs())

    def _add_beam(
        self, search: _Search, beam: _Beam, parent: Request | None, index: int, num_candidates: int
    ) -> Request:
        """Submit a beam as a one-token request. On a rerun, `parent` is its earlier request."""
        spec = search.spec
        one_token = replace(
            spec,
            request_id=f"{spec.request_id}/{len(beam.steps)}/{index}",
            params=search.params_for(beam, num_candidates),
            output_token_ids=beam.token_ids,
            parent_id=None if parent is None else spec.request_id,  # hit rates ignore child beams
        )
        # A beam inherits its parent's priority key, so the search keeps its place in the queue.
        key = None if parent is None else (*parent.priority_key[:2], index)
        request = self._scheduler.add_request(one_token, key)
        if parent is not None:
            request.block_hashes = parent.block_hashes[:]
            if cursor := self._constraints.cursors.get(parent):
                self._constraints.cursors[request] = cursor.fork()
        search.beams[one_token.request_id] = request, beam
        self._search_of[one_token.request_id] = search
        return request

    def _end_round(self, search: _Search) -> None:
        for name in search.beams:
            self._scheduler.finish_request(name)
            del self._search_of[name]
        for parent in search.parents:
            self._scheduler.kv_cache.forget_partial_block(parent)
        search.parents = [request for request, _ in search.beams.values()]
        search.beams, search.results, search.params = {}, {}, {}
