"""What the tests run in the workers' processes, which import it by its name."""

import os
import time
from unittest import mock

import torch

from minivllm.protocol.logits_processor import LogitsProcessor


class Extension:
    def describe(self, scale=1):
        return {"rank": self.rank, "pid": os.getpid(), "scaled": torch.ones(2) * self.rank * scale}

    def refuse(self, rank):
        if rank == self.rank:
            raise KeyError("rigged")


def class_name(model):
    return type(model).__name__


def rig(worker, rank, fault):
    """It befalls that rank in its next step."""

    def execute_model(step):
        if fault == "raise":
            raise RuntimeError("rigged")
        time.sleep(1000)

    if worker.rank == rank:
        worker.stepper.execute_model = execute_model


def last_tokens(worker, count):
    return worker.runner.inputs.history[0, :count].tolist()


class DiffersByProcess(LogitsProcessor):
    def __init__(self, *_):
        self._favourite = 10 + torch.distributed.get_rank()

    def is_argmax_invariant(self):
        return False

    def update_state(self, update):
        pass

    def apply(self, logits):
        logits[:, self._favourite] += 100
        return logits


class CountGathers:
    def take_gathers(self):
        """How often logits were gathered since the last call."""
        kernels = self.model_runner.kernels
        if not isinstance(kernels.gather_ranks, mock.Mock):
            kernels.gather_ranks = mock.Mock(wraps=kernels.gather_ranks)
        count = kernels.gather_ranks.call_count
        kernels.gather_ranks.reset_mock()
        return count


def spoil_draft_model(worker, rank):
    if worker.rank == rank:
        worker.runner.drafter.proposer.model.model.norm.weight.data.neg_()
