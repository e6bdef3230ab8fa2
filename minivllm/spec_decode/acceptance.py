"""Acceptance: which of a step's samples are kept, given its draft tokens.

The target samples each draft position exactly as it would in a step of its own, because the Gumbel
noise depends on the position and not on the step. Draft tokens are accepted while they equal the
target's samples, so the output is unchanged.
"""

from __future__ import annotations

import abc
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from minivllm.kernels.step_layout import StepLayout
from minivllm.protocol.step import ModelRunnerOutput, PendingOutput, SchedulerOutput
from minivllm.spec_decode.runner import Runner

_Failure = tuple[str, str]  # an error or else a refusal, as in ModelRunnerOutput


class Acceptance(abc.ABC):
    """The methods are called for each step, in this order."""

    def begin(self, step: SchedulerOutput) -> None:  # noqa: B027
        """Called before any input is prepared."""

    def release(self, slot: int) -> None: ...  # noqa: B027

    def true_layout(self, layout: StepLayout) -> StepLayout:
        """The layout with each request's true length, for sampling."""
        return layout

    def compare(self, layout: StepLayout, token_ids: Tensor) -> None:  # noqa: B027
        """Called with a step's samples, before they replace its drafts in the token history."""

    @abc.abstractmethod
    def accept(
        self, step: SchedulerOutput, wait: PendingOutput, last_rows: NDArray[np.int32]
    ) -> PendingOutput:
        """The output without rejected tokens. Adds the counts that it knows to `last_rows`."""


class HostAcceptance(Acceptance):
    """For drafts that the host makes. It needs the new tokens for the next ones, so it waits."""

    def accept(
        self, step: SchedulerOutput, wait: PendingOutput, last_rows: NDArray[np.int32]
    ) -> PendingOutput:
        if not step.drafts:
            return wait
        output = wait()
        for index, slot in enumerate(step.slots):
            if draft := step.drafts.get(slot):
                # Accepting stops short of a failed sample, which then recurs in the next step.
                count, most = 0, min(_count_valid(output, slot) - 1, len(draft))
                while count < most and output.token_ids[slot][count] == draft[count]:
                    count += 1
                _keep(output, slot, count + 1)
                last_rows[index] += count
        return lambda: output


class DeviceAcceptance(Acceptance):
    """For drafts that stay on the device, which counts the accepted ones in `inputs.accepted`.

    The next step is scheduled meanwhile, as if none were accepted, and the device adds the counts
    to its positions. The host needs them only to sample that step, after its forward pass has
    been launched. So the device always has work queued.
    """

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._read_counts: Callable[[], list[Any]] = list  # waits for the last check's, by slot
        self._exact_slots: list[int] = []  # those of this step that have no drafts in flight
        # A failure after accepted tokens comes in the request's next output. By slot.
        self._failures: dict[int, _Failure] = {}
        self._released: set[int] = set()  # since the last step was sampled

    def begin(self, step: SchedulerOutput) -> None:
        """Clears the counts that the step's positions include already."""
        behind, runner = step.drafts_in_flight, self._runner
        self._exact_slots = [slot for slot in step.slots if slot not in behind] if behind else []
        if self._exact_slots:
            runner.transfer.fill_rows(runner.inputs.accepted, np.array(self._exact_slots), 0)

    def release(self, slot: int) -> None:
        self._released.add(slot)
        self._failures.pop(slot, None)

    def true_layout(self, layout: StepLayout) -> StepLayout:
        if layout.offsets is None:
            return layout
        counts = self._read_counts()[0].copy()
        counts[self._exact_slots] = 0
        return replace(layout, seq_lens=layout.seq_lens + counts[layout.slots], offsets=None)

    def compare(self, layout: StepLayout, token_ids: Tensor) -> None:
        if (num_drafts := layout.num_drafts) is None:
            return
        runner, num_rows = self._runner, layout.samples + num_drafts
        firsts = num_rows.cumsum() - num_rows, layout.seq_lens - num_drafts
        checks = runner.transfer.upload(np.array([layout.slots, *firsts, num_drafts], np.int32))
        accepted, history = runner.inputs.accepted, runner.inputs.history
        runner.kernels.count_accepted(accepted, token_ids, history, checks)
        self._read_counts = runner.transfer.download(accepted, as_arrays=True)

    def accept(
        self, step: SchedulerOutput, wait: PendingOutput, last_rows: NDArray[np.int32]
    ) -> PendingOutput:
        read_counts = self._read_counts if step.drafts else None
        released = self._released = set()  # the next step fills this before `finish` reads it

        def finish() -> ModelRunnerOutput:
            output, failures = wait(), self._failures
            due = {slot: failures.pop(slot) for slot in step.slots if slot in failures}
            counts = read_counts()[0] if read_counts else {}
            for slot in step.drafts:
                if (failure := _keep(output, slot, counts[slot] + 1)) and slot not in released:
                    failures[slot] = failure
            for slot, (error, refusal) in due.items():
                output.errors.pop(slot, None)
                (output.errors if error else output.refusals)[slot] = error or refusal
            return output

        return finish


def _keep(output: ModelRunnerOutput, slot: int, count: int) -> _Failure | None:
    """Keep a request's first `count` samples. Errors stay only if the very first has failed.

    If another of them has, it keeps those before it, and returns that failure.
    """
    if not (num_valid := _count_valid(output, slot)):
        return None
    kept = min(count, num_valid)
    del output.token_ids[slot][kept:], output.logprobs.get(slot, [])[kept:]
    failure = output.errors.pop(slot, ""), output.refusals.pop(slot, "")
    return None if kept == count else failure


def _count_valid(output: ModelRunnerOutput, slot: int) -> int:
    """The number of a request's samples before the first that failed."""
    count = len(output.token_ids.get(slot, ()))
    if slot not in output.errors:
        return count
    logprobs = enumerate(output.logprobs.get(slot, ()))
    return min([count, *(index for index, entry in logprobs if math.isnan(entry.logprobs[0]))])
