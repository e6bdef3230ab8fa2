"""The stage `generations`: a rehearsal takes the branches that each kind of GPU would take."""

from __future__ import annotations

from dataclasses import replace

from minivllm.kernels.gpu import GPUS
from minivllm.kernels.scheme import Scheme
from minivllm.tools.check_gpu.experts import ExpertLayer
from minivllm.tools.check_gpu.kernel_checks import check_attention, check_elementwise
from minivllm.tools.check_gpu.quantized_checks import COMMON_SCHEMES, check_matmuls
from minivllm.tools.check_gpu.stage import BLOCK_SIZES, Skip, StageContext, attention_spec


def check_generations(stage: StageContext) -> None:
    if not stage.is_simulated:
        with stage.row("other generations"):
            raise Skip("needs --rehearse, as a GPU is of one generation")
        return
    for capability in GPUS:
        check_generation(stage, capability)


def check_generation(stage: StageContext, capability: int) -> None:
    stage.simulated_spec = replace(GPUS[capability], num_sms=2)  # programs run one at a time
    with stage.row(f"sm_{capability}: norms, activation and matmuls") as row:
        check_elementwise(stage, row, stage.kernels())
    with stage.row(f"sm_{capability}: FP8 matmuls") as row:
        check_matmuls(stage, row, COMMON_SCHEMES["FP8 by channel"])
    with stage.row(f"sm_{capability}: FP8 experts") as row:
        ExpertLayer(stage, Scheme("fp8", 128), stage.kernels()).check_all(row)
    # Tiles are tuned by generation for the common head size.
    spec, contexts = attention_spec(stage.plan.llama | {"head_dim": 128}), [*stage.plan.contexts]
    for cache in ("auto", "fp8"):
        with stage.row(f"sm_{capability}: attention, --kv-cache-dtype {cache}") as row:
            kernels = stage.kernels(kv_cache_dtype=cache)
            for new in ([max(1, n // 2) for n in contexts], [1] * len(contexts)):
                check_attention(stage, row, kernels, spec, BLOCK_SIZES["triton"], contexts, new, 0)
