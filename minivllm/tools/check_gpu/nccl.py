"""The stage `nccl`: tensor and pipeline parallelism with two ranks. A rehearsal uses gloo."""

from __future__ import annotations

import functools
from typing import Any

import torch

from minivllm.config import VllmConfig
from minivllm.executor import create_executor
from minivllm.tools.check_gpu.checkpoint import Checkpoint
from minivllm.tools.check_gpu.model_speed import Model
from minivllm.tools.check_gpu.report import Row
from minivllm.tools.check_gpu.running import Engine
from minivllm.tools.check_gpu.speculation import check_drafts, own_drafts
from minivllm.tools.check_gpu.stage import Failure, Skip, StageContext

TENSOR: dict[str, Any] = {"tensor_parallel_size": 2}
_LAYOUTS: dict[str, dict[str, Any]] = {
    "tp=2": TENSOR,
    "pp=2": {"pipeline_parallel_size": 2},
    "tp=2, --enable-torch-symm-mem": TENSOR | {"enable_torch_symm_mem": True},
}


def check_ranks(stage: StageContext) -> None:
    if not stage.has_packages("msgspec", "zmq"):
        return
    checkpoint = two_layers(stage)
    for name, options in _LAYOUTS.items():
        with stage.row(f"Qwen3 matches transformers: {name}") as row:
            check_layout(row, checkpoint, options)
    with stage.row("Qwen3 matches transformers: tp=2, its own drafts") as row:
        start = functools.partial(_start, checkpoint, **TENSOR)
        check_drafts(row, checkpoint, own_drafts(checkpoint), start, are_good=True)
    if not (_has_two_gpus() or stage.is_simulated):
        with stage.row("speed"):
            raise Skip("needs two GPUs")
        return
    batches, fields = stage.plan.batches[:2], stage.plan.llama
    alone = Model(stage, fields, max_num_seqs=batches[-1]).measure_alone("one GPU", batches)
    for name, options in _LAYOUTS.items():
        if "pp" in name or not _can_run(options):  # a pipeline's steps do not each give a token
            continue
        model = Model(stage, fields, max_num_seqs=batches[-1], **options)
        if engine := model.start(f"{name}: start-up", _launch):
            with engine:
                for batch in batches:
                    with stage.row(f"{name}: decode, batch {batch}") as row:
                        model.measure_decode(row, engine, batch)
                        row.beside(alone.get(batch), "one GPU")


def two_layers(stage: StageContext) -> Checkpoint:
    return Checkpoint(stage, stage.plan.qwen | {"num_hidden_layers": 2})


def check_layout(row: Row, checkpoint: Checkpoint, options: dict[str, Any]) -> None:
    if not _can_run(options):
        raise Skip("needs two GPUs that can read each other's memory")
    with _start(checkpoint, **options) as engine:
        answers = engine.generate(checkpoint.requests())
        # Without logprobs, each rank samples on its share of the vocabulary.
        plain = engine.generate(checkpoint.requests(logprobs=None, prompt_logprobs=None))
    checkpoint.compare(row, answers)
    # A rounding may tip a sample, and the rest of that answer with it.
    same = sum(a.token_ids == b.token_ids for a, b in zip(answers, plain, strict=True))
    if 2 * same < len(answers):
        raise Failure(f"Only {same} of {len(answers)} answers are the same without logprobs.")
    row.note += "; two GPUs" if _has_two_gpus() else "; both ranks on one device"


def _has_two_gpus() -> bool:
    return torch.cuda.device_count() > 1


def _can_run(options: dict[str, Any]) -> bool:
    if "enable_torch_symm_mem" not in options:
        return True
    return _has_two_gpus() and torch.cuda.can_device_access_peer(0, 1)


def _start(checkpoint: Checkpoint, **options: Any) -> Engine:
    return _launch(checkpoint.config(gpu_memory_utilization=0.4, **options))  # ranks may share one


def _launch(config: VllmConfig) -> Engine:
    if _has_two_gpus():
        return Engine(config, create_executor(config))
    # These need packages that may be missing.
    from minivllm.executor.distributed import DistributedExecutor
    from minivllm.tools.check_gpu.one_gpu import OneGpuLauncher

    return Engine(config, DistributedExecutor(config, OneGpuLauncher))
