"""Scheduler: continuous batching. It spends each step's token budget on requests, by priority.

There is no prefill or decode phase. Each step gives a request some of the tokens that it has not
computed yet: a chunk of its prompt, or the one token that it sampled last.
"""

from __future__ import annotations

import bisect
import heapq
import itertools
import time
from collections import OrderedDict
from collections.abc import Iterable

from minivllm.config import VllmConfig
from minivllm.core.create_resources import create_kv_cache, create_resources
from minivllm.core.request import Request, Status
from minivllm.core.resource import LATER, Slots
from minivllm.core.step_budget import StepBudget
from minivllm.protocol.cache import KVCacheSpec
from minivllm.protocol.core import (
    EngineCoreOutput,
    EngineCoreRequest,
    EngineInfo,
    FirstOutput,
    SchedulerStats,
)
from minivllm.protocol.step import ModelRunnerOutput, SchedulerOutput

# Under the priority policy, the oldest request goes first after MAX_OVERTAKES others overtake it.
MAX_OVERTAKES = 32
_BEST_PRIORITY = -(2**63)


class Scheduler:
    def __init__(self, config: VllmConfig, info: EngineInfo, kv_cache_spec: KVCacheSpec) -> None:
        self.config = config.scheduler_config
        self.token_budget = info.max_num_batched_tokens
        self.max_chunk = self.config.long_prefill_token_threshold or self.token_budget
        self.slots = Slots(info.max_num_seqs)
        self.kv_cache = create_kv_cache(config, info, kv_cache_spec)
        # Unfinished requests need an OrderedDict: after deletions, a dict finds its oldest slowly.
        self.requests: OrderedDict[str, Request] = OrderedDict()
        self.running: list[Request] = []  # running requests are kept sorted by priority key
        self.waiting: list[Request] = []  # aborted requests stay in the heap until they surface
        self.resources = create_resources(
            config, info, self.slots, self.kv_cache, self.requests.values()
        )
        self.budget = StepBudget(
            self.config, self.max_chunk, self.slots, self.kv_cache, self.requests
        )
        self._next_step_tokens = 1 if info.overlaps_drafts else 0  # see `_reserve_lookahead`
        self._queue_moves = True  # false while the first waiting request lacks a resource
        self._arrivals = itertools.count()
        self._overtakes = 0
        self._step = SchedulerOutput()  # the next step collects slot releases until it is sent
        self._stats = SchedulerStats()

    def schedule(self, lookahead: int, in_flight: SchedulerOutput | None) -> SchedulerOutput | None:
        """The next step, or None if nothing can run until the step in flight returns."""
        if self._overtakes >= MAX_OVERTAKES and self.requests:
            self._promote_oldest()
        num_running = len(self.running)
        budget = self.token_budget
        # Prefills leave room for drafts, but not while the first running request prefills: its
        # image may need the whole budget.
        leaves_room = num_running and self.running[0].is_decoding
        if lookahead and leaves_room and self.config.enable_chunked_prefill:
            budget -= min(lookahead * num_running, max(0, budget - num_running) // 4)
        self.budget.begin(budget, self.running, self.waiting if self._queue_moves else [])
        self._schedule_running()
        if in_flight and (drafts := in_flight.drafts):
            self._step.drafts_in_flight = {
                s: len(drafts[s]) for s in self._step.slots if s in drafts
            }
        if len(self.running) == num_running:  # a step that preempted a request admits no new ones
            self._queue_moves = self._admit_waiting()
        if lookahead:
            self._reserve_lookahead(lookahead)
        if self._step.slots:
            step, self._step = self._step, SchedulerOutput()
        elif any(resource.has_work() for resource in self.resources):
            step = SchedulerOutput()  # a resource's work needs a step with no forward pass
        else:
            return None
        for resource in self.resources:
            resource.end_step(step)
        self._advance(step)
        return step

    def _schedule_running(self) -> None:
        """Give tokens to the running requests."""
        selected: Iterable[Request] = self.running
        for resource in self.resources:
            selected = resource.select(selected)
        # Preemption takes the last running request, so a victim is never already in the step.
        for request in selected:
            if request.num_tokens >= request.max_num_tokens:
                continue  # a step in flight is sampling the request's last token
            if not (wanted := self.budget.offer(request)):
                continue
            granted = wanted
            if request.num_computed_tokens + wanted > request.num_reserved_tokens:
                while not (granted := self._fit(request, wanted)):
                    victim = self.running.pop()
                    self._preempt(victim)
                    if victim is request:
                        return
                if granted == LATER:
                    continue
                self._acquire(request, granted)
            self._grant(request, granted)

    def _admit_waiting(self) -> bool:
        """Start waiting requests in order, then the short ones. False if a resource is lacking."""
        for resource in self.resources:
            for request in resource.take_resumed():
                heapq.heappush(self.waiting, request)
        while self.budget.has_room and self.waiting:
            if self.waiting[0].status is Status.FINISHED or self._admit(self.waiting[0]):
                heapq.heappop(self.waiting)
            elif self.budget.has_room:
                return False  # nothing may take the resource that it waits for, so it cannot starve
        if self.budget.overtakers:
            queued = set(self.budget.overtakers).intersection(self.waiting)
            gone = {r for r in self.budget.overtakers if r in queued and self._admit(r)}
            self.waiting = [request for request in self.waiting if request not in gone]
            heapq.heapify(self.waiting)
        return True

    def _admit(self, request: Request) -> bool:
        """Returns whether the request leaves the queue: it starts, or a resource defers it."""
        if not self.slots.num_free:  # with no free slot, skip the prefix cache lookup
            return False
        if any(resource.defers_before_lookup(request) for resource in self.resources):
            return True
        parent = self.requests.get(request.spec.parent_id or "")
        request.num_computed_tokens = self.kv_cache.get_computed_blocks(request, parent)
        missing = request.num_tokens - request.num_computed_tokens
        granted = self._fit(request, self.budget.offer(request))
        if granted <= 0 or (granted < missing and not self.config.enable_chunked_prefill):
            if granted > 0:  # it is first in the next step, which may hold all of it
                self.budget.close()
            self._release(request)
            return False
        if any(resource.defers_after_lookup(request) for resource in self.resources):
            self._release(request)
            return True
        bisect.insort(self.running, request)
        request.status = Status.ADMITTED
        if request < next(iter(self.requests.values())):
            self._overtakes += 1
        if request.first is None:
            self._note_first_admission(request)
        self._acquire(request, granted)
        self._grant(request, granted)
        return True

    def _reserve_lookahead(self, lookahead: int) -> None:
        """Reserve room for more tokens of the requests that decode, without preempting.

        The workers fill this room with guesses. A guess is not among a request's tokens until it
        is accepted, so no block that holds one can be cached, and nothing is ever rolled back.

        Where the next step is scheduled before that is known, its token gets room now too. So it
        can run however many guesses are accepted.
        """
        step = self._step
        decoding = [
            request
            for slot in itertools.compress(step.slots, step.samples)
            if (request := self.slots.holders[slot]) and request.is_decoding
        ]
        spare = self.token_budget - sum(step.num_new_tokens)
        if len(decoding) < len(step.slots):  # in a decode-only step, the workers divide the room
            spare //= max(1, len(decoding))
        most = min(lookahead, self.max_chunk - 1, spare)
        for request in decoding:
            others = step.drafts_in_flight.get(request.slot, 0) + 1 + self._next_step_tokens
            if (room := min(most, request.max_num_tokens - request.num_tokens - others)) <= 0:
                continue
            if request.num_computed_tokens + others + room > request.num_reserved_tokens:
                if (room := self._fit(request, others + room) - others) <= 0:
                    continue
                self._acquire(request, others + room)
            step.max_draft_tokens[request.slot] = room

    def _promote_oldest(self) -> None:
        """Move the oldest request to the front, so that no priority can starve a request."""
        oldest = next(iter(self.requests.values()))
        oldest.priority_key = (_BEST_PRIORITY, *oldest.priority_key[1:])
        self._overtakes = 0
        self.running.sort()
        # Drop aborted requests now: with a low priority, they may never reach the top of the heap.
        self.waiting = sorted(r for r in self.waiting if r.status is not Status.FINISHED)

    def _fit(self, request: Request, num_new_tokens: int) -> int:
        for resource in self.resources:
            num_new_tokens = resource.fit(request, num_new_tokens)
        return num_new_tokens

    def _acquire(self, request: Request, num_new_tokens: int) -> None:
        request.num_reserved_tokens = min(
            [resource.acquire(request, num_new_tokens, self._step) for resource in self.resources]
        )

    def _grant(self, request: Request, num_new_tokens: int) -> None:
        self.budget.spend(request, num_new_tokens)
        step = self._step
        step.slots.append(request.slot)
        step.epochs.append(self.slots.epochs[request.slot])
        step.num_computed_tokens.append(request.num_computed_tokens)
        step.num_new_tokens.append(num_new_tokens)
        step.samples.append(request.num_computed_tokens + num_new_tokens == request.num_tokens)

    def _advance(self, step: SchedulerOutput) -> None:
        """Count the step as done, so that the next can be scheduled while it runs."""
        holders, running = self.slots.holders, Status.RUNNING
        for slot, count, samples in zip(step.slots, step.num_new_tokens, step.samples, strict=True):
            request = holders[slot]
            assert request is not None
            request.status = running
            if not request.is_decoding:
                self._stats.num_prefill_tokens += count
            request.num_computed_tokens += count
            request.num_tokens += samples
            request.is_decoding = samples
            if samples and request.forks:
                self._queue_forks(request)
        self._stats.num_step_tokens += sum(step.num_new_tokens)

    def update_from_output(
        self, step: SchedulerOutput, result: ModelRunnerOutput
    ) -> list[EngineCoreOutput]:
        """Append the sampled tokens to their requests, and finish the requests that are done."""
        outputs = []
        self._stats.num_step_tokens += sum(map(len, step.drafts.values()))
        for resource in self.resources:
            resource.update(result)
        for slot, epoch in zip(step.slots, step.epochs, strict=True):
            request = self.slots.holders[slot]
            if request is None or epoch != self.slots.epochs[slot]:
                continue  # the request was aborted, or preempted and will sample the token again
            if draft := step.drafts.get(slot):
                self._stats.drafts.append((len(draft), len(result.token_ids.get(slot, ())[1:])))
            if request.prompt_logprobs is not None:
                request.prompt_logprobs += result.prompt_logprobs.get(slot, ())
            if slot in result.errors:
                error = result.errors[slot]
                for resource in self.resources:
                    resource.invalidate(request)
                output = EngineCoreOutput(request.spec.request_id, [], "error", error=error)
            elif slot in result.refusals:
                output = EngineCoreOutput(request.spec.request_id, [], "error")
                output.error, output.is_client_error = result.refusals[slot], True
            elif slot in result.token_ids:
                output = self._append_tokens(request, result)
            elif pooled := result.pooled.get(slot):
                output = EngineCoreOutput(request.spec.request_id, [], "stop", pooled=pooled)
                output.first = request.first
            else:
                continue
            outputs.append(output)
            if output.finish_reason:
                self.finish_request(output.request_id)
        return outputs

    def _append_tokens(self, request: Request, result: ModelRunnerOutput) -> EngineCoreOutput:
        output = EngineCoreOutput(request.spec.request_id, [])
        if len(request.token_ids) == request.num_prompt_tokens:
            assert request.first is not None
            output.first = request.first
            output.first.prompt_logprobs, request.prompt_logprobs = request.prompt_logprobs, None
        for token_id in result.token_ids[request.slot]:
            output.token_ids.append(token_id)
            output.finish_reason, output.stop_reason = request.append(token_id)
            if output.finish_reason:
                break
        if num_accepted := len(output.token_ids) - 1:  # extra tokens are accepted draft tokens
            request.num_tokens += num_accepted
            request.num_computed_tokens += num_accepted
        if request.slot in result.logprobs:
            output.logprobs = result.logprobs[request.slot][: len(output.token_ids)]
        return output

    def add_request(self, spec: EngineCoreRequest, key: tuple[int, ...] | None = None) -> Request:
        """Queue a request: a new one, or one that resumes with its output so far."""
        priority = spec.priority if self.config.policy == "priority" else 0
        key = key or (priority, next(self._arrivals))
        request = self.requests[spec.request_id] = Request(spec, key)
        parent = self.requests.get(spec.parent_id or "")
        if parent is not None and parent.num_tokens == parent.num_prompt_tokens:
            request.status = Status.FORKING
            parent.forks.append(request)
        else:
            heapq.heappush(self.waiting, request)
        return request

    def finish_request(self, request_id: str) -> None:
        """Remove a finished or aborted request, and free what it holds. Safe to call twice."""
        request = self.requests.pop(request_id, None)
        if request is None:
            return
        if request.status is Status.RUNNING:
            del self.running[bisect.bisect_left(self.running, request)]
        request.status = Status.FINISHED
        self._release(request)
        self._queue_forks(request)

    def has_work(self) -> bool:
        return bool(self.requests) or any(resource.has_work() for resource in self.resources)

    def reset_prefix_cache(self) -> bool:
        """Returns False, and does nothing, while running requests hold blocks."""
        if self.running:
            return False
        for resource in self.resources:
            resource.reset()
        return self.kv_cache.block_pool.reset_prefix_cache()

    def preempt_all(self) -> None:
        while self.running:
            self._preempt(self.running.pop())

    def _preempt(self, request: Request) -> None:
        """Preemption by recomputation: the request waits again, and keeps only its tokens."""
        self._release(request)
        request.status = Status.WAITING
        request.num_tokens = len(request.token_ids)
        heapq.heappush(self.waiting, request)
        self._stats.num_preemptions += 1

    def _release(self, request: Request) -> None:
        for resource in self.resources:
            resource.release(request, self._step)
        request.num_computed_tokens, request.is_decoding = 0, False

    def _queue_forks(self, parent: Request) -> None:
        for fork in parent.forks:
            if fork.status is Status.FORKING:
                fork.status = Status.WAITING
                heapq.heappush(self.waiting, fork)
        parent.forks = []

    def _note_first_admission(self, request: Request) -> None:
        num_cached_tokens = min(request.num_computed_tokens, request.num_prompt_tokens)
        request.first = FirstOutput(num_cached_tokens, time.monotonic())
        if self.kv_cache.enable_caching and request.spec.parent_id is None:
            self._stats.prefix_cache_queries += request.num_prompt_tokens
            self._stats.prefix_cache_hits += num_cached_tokens
            for resource in self.resources:
                resource.count_hits(request, self._stats)

    def take_stats(self) -> SchedulerStats:
        stats, self._stats = self._stats, SchedulerStats()
        stats.num_running = len(self.running)
        stats.num_waiting = len(self.requests) - len(self.running)
        stats.kv_cache_usage = self.kv_cache.block_pool.usage
        return stats
