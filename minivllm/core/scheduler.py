"""Scheduler: spends each step's token budget on the requests, best rank first."""

from __future__ import annotations

import bisect
import heapq
import itertools
import time
from collections import OrderedDict

from minivllm.config import VllmConfig
from minivllm.core.adapter_slots import AdapterSlots
from minivllm.core.cross_kv import CrossKV
from minivllm.core.encoder_budget import EncoderBudget
from minivllm.core.kv_cache_manager import KVCacheManager
from minivllm.core.kv_connector import KVConnector
from minivllm.core.pipeline import Pipeline, Turns
from minivllm.core.request import Request, Status
from minivllm.core.resource import LATER, Resource, Slots
from minivllm.protocol.core import (
    EngineCoreOutput,
    EngineCoreRequest,
    EngineInfo,
    FirstOutput,
    SchedulerStats,
)
from minivllm.protocol.step import KVCacheSpec, ModelRunnerOutput, SchedulerOutput

# Under the priority policy, the oldest request goes first once this many others have overtaken it.
MAX_OVERTAKES = 32
_BEST_PRIORITY = -(2**63)


class Scheduler:
    def __init__(self, config: VllmConfig, info: EngineInfo, kv_cache_spec: KVCacheSpec) -> None:
        self.config = config.scheduler_config
        self.token_budget = info.max_num_batched_tokens
        self.max_chunk = self.config.long_prefill_token_threshold or self.token_budget
        self.slots = Slots(info.max_num_seqs)
        self.kv_cache = KVCacheManager(
            kv_cache_spec, info, enable_caching=config.cache_config.enable_prefix_caching
        )
        self.resources: list[Resource] = [self.slots, self.kv_cache]
        if kv_cache_spec.cross_blocks:
            cross = CrossKV(self.kv_cache.block_pool, kv_cache_spec, self.token_budget)
            self.resources.insert(1, cross)
        self.adapters = AdapterSlots(config.lora_config.max_loras if config.lora_config else 0)
        if config.lora_config:
            self.resources.append(self.adapters)
        self.connector = KVConnector(config, self.kv_cache, self.slots)
        if config.kv_transfer_config:
            self.resources.append(self.connector)
        self.encoder = EncoderBudget(
            self.token_budget, may_split=self.config.enable_chunked_prefill
        )
        self.resources.append(self.encoder)
        has_stages = config.parallel_config.pipeline_parallel_size > 1
        self.turns = Pipeline(info.max_steps_in_flight) if has_stages else Turns()

        # All that have not finished. A plain dict is slow to find its oldest after many deletions.
        self.requests: OrderedDict[str, Request] = OrderedDict()
        self.running: list[Request] = []  # sorted by rank
        self.waiting: list[Request] = []  # a heap; aborted requests stay until they reach the top
        self._arrivals = itertools.count()
        self._overtakes = 0
        self._step = SchedulerOutput()  # the next one; gathers releases until it is sent
        self._stats = SchedulerStats()

    def schedule(self, lookahead: int = 0) -> SchedulerOutput | None:
        """The next step, or None if nothing can run until a step in flight settles."""
        if self._overtakes >= MAX_OVERTAKES and self.requests:
            self._promote_oldest()
        num_running = len(self.running)
        budget = self._schedule_running(self.token_budget)
        if len(self.running) == num_running:  # after a preemption there is no room to spare
            self._admit_waiting(budget)
        if lookahead:
            self._make_room_for_drafts(lookahead)
        if not self._step.slots:
            return self.connector.send(None)
        step, self._step = self._step, SchedulerOutput()
        self.encoder.end_step(step)
        self.turns.end_step(step, self.slots.holders)
        self._advance(step)
        return self.connector.send(step)

    def _schedule_running(self, budget: int) -> int:
        # Preemption shortens the list from its end, so a victim is never already in the step.
        for request in self.turns.take(self.running):
            if request.num_tokens >= request.max_num_tokens:
                continue  # its last token is in flight
            wanted = min(request.num_tokens - request.num_computed_tokens, self.max_chunk, budget)
            if not wanted:
                break
            granted = wanted
            if request.num_computed_tokens + wanted > request.num_covered_tokens:
                while not (granted := self._fit(request, wanted)):
                    victim = self.running.pop()
                    self._preempt(victim)
                    if victim is request:
                        return budget
                if granted == LATER:
                    continue
                self._acquire(request, granted)
            self._grant(request, granted)
            budget -= granted
        return budget

    def _admit_waiting(self, budget: int) -> None:
        for returning in (self.adapters.returning, self.connector.returning):
            while returning:
                heapq.heappush(self.waiting, returning.pop())
        while budget and self.waiting:
            request = self.waiting[0]
            if request.status is Status.FINISHED:
                heapq.heappop(self.waiting)
                continue
            if not self.slots.fit(request, 1):  # spares the search of the cache
                return
            if self.adapters.sets_aside(request, self.requests.values()):
                heapq.heappop(self.waiting)
                continue
            parent = self.requests.get(request.spec.parent_id or "")
            request.num_computed_tokens = self.kv_cache.get_computed_blocks(request, parent)
            missing = request.num_tokens - request.num_computed_tokens
            granted = self._fit(request, min(missing, self.max_chunk, budget))
            if granted <= 0 or (granted < missing and not self.config.enable_chunked_prefill):
                self._release(request)
                return  # nobody overtakes, so a long prompt cannot starve
            heapq.heappop(self.waiting)
            if self.connector.sets_aside(request):
                self._release(request)
                continue
            bisect.insort(self.running, request)
            request.status = Status.ADMITTED
            self._overtakes += request < next(iter(self.requests.values()))
            if request.first is None:
                self._note_first_admission(request)
            self._acquire(request, granted)
            self._grant(request, granted)
            budget -= granted

    def _make_room_for_drafts(self, lookahead: int) -> None:
        """Only if the step has no prompt to compute, and only from what is free.

        Drafts are not among a request's tokens, so no block that holds one can be cached.
        """
        step = self._step
        if step.admitted or not all(step.samples) or sum(step.num_new_tokens) > len(step.slots):
            return
        most = min(lookahead, self.max_chunk - 1, self.token_budget - len(step.slots))
        for slot in step.slots:
            request = self.slots.holders[slot]
            assert request is not None
            room = min(most, request.max_num_tokens - request.num_tokens - 1)
            if room <= 0 or request.num_tokens == request.num_prompt_tokens:
                continue
            if request.num_tokens + room > request.num_covered_tokens:
                if self._fit(request, 1 + room) <= room:
                    continue
                self._acquire(request, 1 + room)
            step.draft_rooms[slot] = room

    def _promote_oldest(self) -> None:
        """Every request becomes the oldest in time, so none starves."""
        oldest = next(iter(self.requests.values()))
        oldest.rank, self._overtakes = (_BEST_PRIORITY, *oldest.rank[1:]), 0
        self.running.sort()
        # Aborted requests of a poor rank might never reach the top.
        self.waiting = sorted(r for r in self.waiting if r.status is not Status.FINISHED)

    def _fit(self, request: Request, num_new_tokens: int) -> int:
        for resource in self.resources:
            num_new_tokens = resource.fit(request, num_new_tokens)
        return num_new_tokens

    def _acquire(self, request: Request, num_new_tokens: int) -> None:
        request.num_covered_tokens = min(
            [resource.acquire(request, num_new_tokens, self._step) for resource in self.resources]
        )

    def _grant(self, request: Request, num_new_tokens: int) -> None:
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
            request.num_computed_tokens += count
            request.num_tokens += samples
            if samples and request.forks:
                self._queue_forks(request)
        self._stats.num_step_tokens += sum(step.num_new_tokens)

    def update_from_output(
        self, step: SchedulerOutput, result: ModelRunnerOutput
    ) -> list[EngineCoreOutput]:
        outputs = []
        for slot, draft in step.drafts.items():
            self._stats.drafts.append((len(draft), len(result.token_ids.get(slot, ())[1:])))
            self._stats.num_step_tokens += len(draft)
        self.connector.update(result.kv_reports)
        for slot, epoch in zip(step.slots, step.epochs, strict=True):
            request = self.slots.holders[slot]
            if request is None or epoch != self.slots.epochs[slot]:
                continue  # it ended, or was preempted and will draw the same token again
            if request.prompt_logprobs is not None:
                request.prompt_logprobs += result.prompt_logprobs.get(slot, ())
            if slot in result.errors:
                error = result.errors[slot]
                if request.spec.media:  # what a failed encoder left is of no use to others
                    self.encoder.forget(request.spec.media)
                    self.kv_cache.forget(request)
                output = EngineCoreOutput(request.spec.request_id, [], "error", error=error)
            elif slot in result.refusals:
                output = EngineCoreOutput(request.spec.request_id, [], "error")
                output.error, output.is_callers_fault = result.refusals[slot], True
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
        if num_accepted := len(output.token_ids) - 1:  # drafts count once they prove right
            request.num_tokens += num_accepted
            request.num_computed_tokens += num_accepted
        if request.slot in result.logprobs:
            output.logprobs = result.logprobs[request.slot][: len(output.token_ids)]
        return output

    def add_request(self, spec: EngineCoreRequest, rank: tuple[int, ...] | None = None) -> Request:
        """Queue a request: a new one, or one that resumes with its output so far."""
        priority = spec.priority if self.config.policy == "priority" else 0
        rank = rank or (priority, next(self._arrivals))
        request = self.requests[spec.request_id] = Request(spec, rank)
        parent = self.requests.get(spec.parent_id or "")
        if parent is not None and parent.num_tokens == parent.num_prompt_tokens:
            request.status = Status.FORKING
            parent.forks.append(request)
        else:
            heapq.heappush(self.waiting, request)
        return request

    def finish_request(self, request_id: str) -> None:
        """The one way out, from any state and for any reason. Safe to call twice."""
        request = self.requests.pop(request_id, None)
        if request is None:
            return
        if request.status is Status.RUNNING:
            del self.running[bisect.bisect_left(self.running, request)]
        request.status = Status.FINISHED
        self._release(request)
        self._queue_forks(request)

    def preempt_all(self) -> None:
        while self.running:
            self._preempt(self.running.pop())

    def _preempt(self, request: Request) -> None:
        """It comes back like a new request, with its output so far as part of the prompt."""
        self._release(request)
        request.status = Status.WAITING
        request.num_tokens = len(request.token_ids)
        heapq.heappush(self.waiting, request)
        self._stats.num_preemptions += 1

    def _release(self, request: Request) -> None:
        for resource in self.resources:
            resource.release(request, self._step)
        request.num_computed_tokens = 0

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
            self.connector.count_hits(request, num_cached_tokens, self._stats)

    def take_stats(self) -> SchedulerStats:
        stats, self._stats = self._stats, SchedulerStats()
        stats.num_running = len(self.running)
        stats.num_waiting = len(self.requests) - len(self.running)
        stats.kv_cache_usage = self.kv_cache.block_pool.usage
        return stats
