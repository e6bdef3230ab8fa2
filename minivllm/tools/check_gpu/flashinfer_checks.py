"""The stages `flashinfer` and `flashinfer-fp8`: its attention, beside Triton's.

nvcc compiles a module for each type of cache, and another for a window and a soft cap. That is
slow, so the rows are ordered by module, the most common first.
"""

from __future__ import annotations

import importlib.util
import os
import shutil
from dataclasses import replace
from typing import Any

from minivllm.tools.check_gpu.attention_speed import measure_backends
from minivllm.tools.check_gpu.checkpoint import Checkpoint
from minivllm.tools.check_gpu.engine_checks import check_backend
from minivllm.tools.check_gpu.kernel_checks import AttentionCase, check_attention_case
from minivllm.tools.check_gpu.stage import Skip, StageContext, attention_spec

_BACKEND = "flashinfer"


def check_flashinfer(stage: StageContext) -> None:
    if not _can_run(stage):
        return
    plan, llama = stage.plan, attention_spec(stage.plan.llama)
    check_attention_case(stage, _BACKEND, AttentionCase("bfloat16", llama))
    far = AttentionCase("a cache past 2^31 elements", llama, plan.far_element)
    check_attention_case(stage, _BACKEND, far)
    check_backend(stage, Checkpoint(stage, plan.qwen), _BACKEND)
    measure_backends(stage, ["triton", _BACKEND])
    capped = replace(attention_spec(plan.qwen), window=max(plan.contexts) // 3, soft_cap=5.0)
    check_attention_case(stage, _BACKEND, AttentionCase("window, soft cap", capped))


def check_fp8_cache(stage: StageContext) -> None:
    if not _can_run(stage):
        return
    options: dict[str, Any] = {"kv_cache_dtype": "fp8"}
    case = AttentionCase("fp8 cache", attention_spec(stage.plan.llama))
    check_attention_case(stage, _BACKEND, case, **options)
    measure_backends(stage, ["triton", _BACKEND], **options)


def _can_run(stage: StageContext) -> bool:
    if not stage.loads(_BACKEND, _BACKEND):
        return False
    with stage.row("a compiler for FlashInfer's kernels") as row:
        if not (_has_nvcc() or importlib.util.find_spec("flashinfer_jit_cache")):
            raise Skip("needs the CUDA toolkit's nvcc, on the PATH or under CUDA_HOME")
    return row.status == "pass"


def _has_nvcc() -> bool:
    """Looks where FlashInfer does."""
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    places = [f"{home}/bin/nvcc"] if home else ["nvcc", "/usr/local/cuda/bin/nvcc"]
    return any(map(shutil.which, [*places, os.environ.get("FLASHINFER_NVCC", "")]))
