"""PipelineStage: wraps the runner, and passes hidden states from one pipeline stage to the next."""

from __future__ import annotations

import numpy as np
import torch

from minivllm.protocol.step import PendingOutput, SchedulerOutput, TokenMasks
from minivllm.worker.model_runner import ModelRunner, Stepper


class PipelineStage:
    def __init__(self, runner: ModelRunner, inner: Stepper) -> None:
        self._runner, self._inner = runner, inner
        self._sending: torch.distributed.Work | None = None

    @torch.inference_mode()
    def execute_model(self, step: SchedulerOutput) -> None:
        runner, count = self._runner, sum(step.num_new_tokens)
        ranks, inputs = runner.kernels.ranks, runner.inputs
        assert ranks.pp_group is not None
        if count and inputs.stream is not None:
            ranks.pp_group.recv([inputs.stream[:count]], ranks.pp_rank - 1, 0).wait()
        elif count:  # the first stage gets the sampled tokens from the scheduler
            ends = np.add(step.num_computed_tokens, step.num_new_tokens, dtype=np.int32) - 1
            token_ids = runner.transfer.upload(np.array(step.last_token_ids, np.int32))
            inputs.append_tokens(np.array(step.slots, np.int32), ends, token_ids)
        self._inner.execute_model(step)
        if count and not ranks.is_last_stage:
            if self._sending:
                self._sending.wait()
            # Send a copy of the hidden states, so the next step can start before they are received.
            stream = runner.executed[1][:count].clone()
            self._sending = ranks.pp_group.send([stream], ranks.pp_rank + 1, 0)

    def sample_tokens(self, masks: TokenMasks | None = None) -> PendingOutput:
        return self._inner.sample_tokens(masks)
