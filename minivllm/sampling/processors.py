"""Runs custom logits processors: engine-wide classes, and per-request functions.

Processors read the output tokens on the host. That adds no wait, because a step is sampled only
after the previous step's results have arrived.
"""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from minivllm.config import VllmConfig
from minivllm.config.sampling import load_logits_processors
from minivllm.kernels.transfer import Transfer
from minivllm.protocol.core import EngineCoreRequest
from minivllm.protocol.errors import ConfigError
from minivllm.protocol.logits_processor import BatchUpdate, MoveDirectionality, bind_token_ids
from minivllm.protocol.step import AdmittedRequest, ModelRunnerOutput
from minivllm.sampling.logprobs import OutputCallback

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class _TrackedRequest:
    slot: int
    request: EngineCoreRequest
    output_ids: list[int]  # logits processors alias the output list, so append to it in place
    functions: list[Callable[[Tensor], Tensor]] = field(default_factory=list)


class LogitsProcessors:
    def __init__(self, config: VllmConfig, device: Any, transfer: Transfer) -> None:
        self._upload = transfer.upload
        self._instances = []
        for kind in load_logits_processors(config.logits_processors):
            try:
                self._instances.append(kind(config, device, device.type == "cuda"))
            except Exception as error:
                raise ConfigError(f"The logits processor {kind} failed: {error!r}") from error
        self._late = [each for each in self._instances if each.is_argmax_invariant()]
        self._early = [each for each in self._instances if each not in self._late]
        self.held: dict[int, _TrackedRequest] = {}  # slot -> request that uses a logits processor
        self._batch: list[_TrackedRequest] = []  # the processors' batch has stable rows and no gaps
        self._errors: dict[int, str] = {}

    def admit(self, admitted: AdmittedRequest) -> None:
        self.release(admitted.slot)
        request, functions = admitted.request, admitted.request.params.logits_processors
        if self._instances or functions:
            prompt_ids = request.prompt_token_ids
            held = _TrackedRequest(admitted.slot, request, admitted.token_ids[len(prompt_ids) :])
            for function in functions or ():
                own = function.clone() if hasattr(function, "clone") else function
                held.functions.append(bind_token_ids(own, prompt_ids, held.output_ids))
            self.held[admitted.slot] = held

    def release(self, slot: int) -> None:
        self.held.pop(slot, None)

    def apply(self, logits: Tensor, slots: list[int]) -> None:
        """Apply every processor except the argmax-invariant classes, in place."""
        if self._instances:
            update = self._update_batch(slots)
            for instance in self._instances:
                try:
                    instance.update_state(update)
                except Exception as error:
                    self._fail(slots, error)
            self._apply_classes(self._early, logits, slots)
        for row, slot in enumerate(slots):
            try:
                for function in self.held[slot].functions if slot in self.held else ():
                    logits[row] = function(logits[row])
            except Exception as error:
                self._fail([slot], error)

    def apply_after_temperature(
        self, logits: Tensor, slots: list[int], temperature: Tensor
    ) -> None:
        """Apply the argmax-invariant classes to the logits divided by the temperature.

        The division is then undone, because the sampling kernel applies the temperature itself.
        """
        if self._late:
            scale = temperature.where(temperature > 0, 1.0)[:, None]
            scaled = logits / scale
            changed = scaled.clone()
            self._apply_classes(self._late, changed, slots)
            # Logits that no processor changed keep their exact bits.
            logits.copy_(logits.where(changed == scaled, changed * scale))

    def reader(self, slots: list[int]) -> OutputCallback:
        """Reports the step's processor errors, and appends its tokens to each `output_ids`."""
        sampled = [self.held[slot] for slot in slots if slot in self.held]
        errors, self._errors = self._errors, {}

        def read_into(output: ModelRunnerOutput) -> None:
            output.errors |= errors
            for held in sampled:
                held.output_ids += output.token_ids.get(held.slot, ())

        return read_into

    def _update_batch(self, slots: list[int]) -> BatchUpdate | None:
        """Add requests that sample for the first time to the batch, and remove finished ones.

        New requests fill the freed rows first. The last rows then move into any remaining gaps.
        """
        batch, known = self._batch, set(self._batch)
        gaps = [row for row, held in enumerate(batch) if self.held.get(held.slot) is not held]
        added, moved = [], []
        for held in (self.held[slot] for slot in slots if self.held[slot] not in known):
            row = gaps.pop(0) if gaps else len(batch)
            batch[row : row + 1] = [held]
            added.append((row, held.request.params, held.request.prompt_token_ids, held.output_ids))
        for row in reversed(gaps):
            last = batch.pop()
            if row < len(batch):
                batch[row] = last
                moved.append((len(batch), row, MoveDirectionality.UNIDIRECTIONAL))
        return BatchUpdate(len(batch), gaps[::-1], added, moved) if gaps or added else None

    def _apply_classes(self, instances: list[Any], logits: Tensor, slots: list[int]) -> None:
        if not instances:
            return
        row_of = {held.slot: row for row, held in enumerate(self._batch)}
        rows = self._upload(np.array([row_of[slot] for slot in slots]))
        # A request that does not sample in this step gets a row of zeros.
        batch = logits.new_zeros(len(self._batch), logits.shape[1]).index_copy_(0, rows, logits)
        try:
            for instance in instances:
                batch = instance.apply(batch)
                errors = getattr(instance, "row_errors", {})
                while errors:
                    row, error = errors.popitem()
                    self._fail([self._batch[row].slot], error)
            logits.copy_(batch[rows])
        except Exception as error:  # a processor's error names no request, so the whole batch fails
            self._fail(slots, error)

    def _fail(self, slots: list[int], error: Exception) -> None:
        logger.error("A logits processor failed.", exc_info=error)
        self._errors |= dict.fromkeys(slots, f"A logits processor raised {error!a:.300}.")
