"""Drafter: the model runner's side of speculative decoding. Proposes and verifies draft tokens."""

from __future__ import annotations

import pkgutil
import time
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from minivllm.kernels.step_layout import StepLayout
from minivllm.protocol.core import EngineCoreRequest
from minivllm.protocol.errors import ConfigError
from minivllm.protocol.step import (
    AdmittedRequest,
    ModelRunnerOutput,
    PendingOutput,
    SchedulerOutput,
)
from minivllm.spec_decode.acceptance import Acceptance, DeviceAcceptance, HostAcceptance
from minivllm.spec_decode.policy import AdaptivePolicy, DraftPolicy
from minivllm.spec_decode.proposer import PENDING, Draft, Proposer
from minivllm.spec_decode.runner import Runner

_Drafts = dict[int, list[int]]  # each slot's draft tokens


class Drafter:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        assert runner.config.speculative_config is not None
        self.proposer = _find_proposer(runner.config.speculative_config.proposer_class)(runner)

    def initialize(self) -> None:
        proposer = self.proposer
        proposer.initialize()
        self.acceptance: Acceptance = HostAcceptance()
        if proposer.is_on_device:
            self.acceptance = DeviceAcceptance(self._runner)
        kind = AdaptivePolicy if proposer.config.adaptive else DraftPolicy
        self.policy = kind(proposer, self._runner.info)
        # Draft passes run collectives, so all TP ranks must decide alike: use rank 0's clock.
        self._group = self._runner.kernels.ranks.tp_group if proposer.config.adaptive else None
        if self._group and isinstance(self.policy, AdaptivePolicy):
            self.policy.clock = lambda: self._from_rank_0(time.perf_counter())[0]
        # TP ranks' shards may differ in size, so all ranks use rank 0's drafting cost.
        (proposer.relative_cost,) = self._from_rank_0(proposer.relative_cost)
        self._held: dict[int, tuple[EngineCoreRequest, list[int]]] = {}  # slot -> request, tokens
        self._settled_at = 0.0

    def admit(self, admitted: AdmittedRequest) -> None:
        self.release(admitted.slot)
        request = admitted.request
        if not request.params.logits_processors:  # logits processors rule out speculative decoding
            self._held[admitted.slot] = request, admitted.token_ids[:]
        self.proposer.admit(admitted)

    def release(self, slot: int) -> None:
        self._held.pop(slot, None)
        self.acceptance.release(slot)
        self.proposer.release(slot)

    def propose(self, step: SchedulerOutput) -> _Drafts:
        rooms, held = step.max_draft_tokens, self._held
        drafts = [Draft(slot, *held[slot], room) for slot, room in rooms.items() if slot in held]
        if self.proposer.is_on_device:
            starts = dict(zip(step.slots, step.num_computed_tokens, strict=True))
            for draft in drafts:
                draft.tokens_in_flight = starts[draft.slot] + 1 - len(draft.context)
                draft.drafts_in_flight = step.drafts_in_flight.get(draft.slot, 0)
        stop_timer = self._runner.start_timer() if self.proposer.config.adaptive else None
        chosen = self.policy.draft(drafts, len(step.slots))
        self._asked = drafts, stop_timer() if stop_timer else _no_time
        return self._read_pending(step, chosen) if step.reads_drafts else chosen

    def prepare(self, step: SchedulerOutput) -> None:
        """Write the draft tokens to the token history, before the step's inputs are built."""
        self._step, self._started_at = step, time.perf_counter()
        # A pending token is there already.
        if known := {slot: draft for slot, draft in step.drafts.items() if draft[0] != PENDING}:
            token_ids = np.array([t for draft in known.values() for t in draft], np.int32)
            slots, positions, offsets = self._places(step, known)
            uploaded = self._runner.transfer.upload(token_ids)
            self._runner.inputs.append_tokens(slots, positions, uploaded, offsets)

    def verify(self, layout: StepLayout, wait: PendingOutput) -> PendingOutput:
        """Wrap the step's pending output, to drop what follows a rejected draft token."""
        step, started_at, last_rows = self._step, self._started_at, layout.query_start[1:] - 1
        drafts, read_drafting_seconds = self._asked if step.max_draft_tokens else ([], _no_time)
        contexts = {slot: self._held[slot][1] for slot in step.slots if slot in self._held}
        self.proposer.follow(layout)
        if layout.num_drafts is not None:
            last_rows -= layout.num_drafts
        wait = self.acceptance.accept(step, wait, last_rows)
        self.proposer.observe(layout, last_rows)

        def settle() -> ModelRunnerOutput:
            output = wait()
            for slot, context in contexts.items():
                context += output.token_ids.get(slot, ())
            self.proposer.settle(drafts)
            if isinstance(policy := self.policy, AdaptivePolicy):
                now, drafting = time.perf_counter(), read_drafting_seconds()
                # Time from step to step, so that host overhead counts unless it is overlapped.
                seconds, drafting, running = self._from_rank_0(
                    now - self._settled_at - drafting, drafting, now - started_at
                )
                self._settled_at = now
                policy.learn_acceptance(drafts, step.drafts, output.token_ids)
                if _only_decodes(step):  # or else its time is mostly the prefill's
                    policy.learn_costs(drafts, output.token_ids, layout, seconds, drafting)
                policy.note_rate(layout.num_tokens, running)
            output.lookahead = policy.lookahead(len(step.slots)) if any(step.samples) else 0
            return output

        return settle

    def _read_pending(self, step: SchedulerOutput, chosen: _Drafts) -> _Drafts:
        """Wait for the tokens that are still on the device. Such a draft ends at an EOS token."""
        if not (pending := {slot: ids for slot, ids in chosen.items() if ids[0] == PENDING}):
            return chosen
        token_ids = iter(self._runner.inputs.read_tokens(*self._places(step, pending)))
        for slot, placeholders in pending.items():
            draft = Draft(slot, *self._held[slot], len(placeholders))
            for _ in placeholders:
                draft.add(next(token_ids))
            chosen[slot] = draft.token_ids
        return {slot: ids for slot, ids in chosen.items() if ids}

    def _places(
        self, step: SchedulerOutput, drafts: _Drafts
    ) -> tuple[NDArray[np.int32], NDArray[np.int32], Tensor | None]:
        """The slot, position and offset of each of these draft tokens."""
        starts = dict(zip(step.slots, step.num_computed_tokens, strict=True))
        places = [(s, starts[s] + 1 + i) for s, draft in drafts.items() for i in range(len(draft))]
        slots, positions = np.array(places, np.int32).T
        if not step.drafts_in_flight:
            return slots, positions, None
        return slots, positions, self._runner.inputs.accepted[self._runner.transfer.upload(slots)]

    def _from_rank_0(self, *values: float) -> Sequence[float]:
        """Broadcast rank 0's measurements to all tensor-parallel ranks."""
        if self._group is None:
            return values
        shared = torch.tensor(values, dtype=torch.float64, device="cpu")
        self._group.broadcast(shared, 0).wait()
        return shared.tolist()


def _only_decodes(step: SchedulerOutput) -> bool:
    num_rows = len(step.slots) + sum(map(len, step.drafts.values()))
    return not step.admitted and all(step.samples) and sum(step.num_new_tokens) == num_rows


def _no_time() -> float:
    return 0.0


def _find_proposer(path: str) -> type[Proposer]:
    try:
        kind = pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(
            f"In --speculative-config, {path} is not a class that can be imported: {error}. "
            "Write it as module.Class, with the module on PYTHONPATH."
        ) from error
    if not (isinstance(kind, type) and issubclass(kind, Proposer)):
        raise ConfigError(
            f"In --speculative-config, {path} must be a subclass of "
            "minivllm.spec_decode.proposer.Proposer. vLLM's proposers have another interface."
        )
    return kind
