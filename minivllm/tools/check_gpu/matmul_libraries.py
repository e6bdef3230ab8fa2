"""The stage `torch-mm`: the libraries of --linear-backend and --moe-backend, beside Triton."""

from __future__ import annotations

import functools
from dataclasses import replace

import torch
from torch import Tensor

from minivllm.kernels.reference import Kernels
from minivllm.kernels.scheme import Scheme
from minivllm.tools.check_gpu.checkpoint import Checkpoint
from minivllm.tools.check_gpu.experts import ExpertLayer, small_mixture
from minivllm.tools.check_gpu.library import Library
from minivllm.tools.check_gpu.quantized_checks import (
    COMMON_SCHEMES,
    check_matmul,
    describe_matmul,
    random_matrix,
)
from minivllm.tools.check_gpu.report import Row
from minivllm.tools.check_gpu.stage import StageContext

SCALED_MM = Library("linear_backend", "torch", "torch._scaled_mm", {"scaled_mm.QUANTIZE_ABOVE": 0})
GROUPED_MM = Library(
    "moe_backend", "torch", "torch.nn.functional.grouped_mm", {"grouped_mm.FEW_TOKENS": 0}
)


def check_torch(stage: StageContext) -> None:
    if SCALED_MM.loads(stage):
        for name in stage.plan.scaled_mm_schemes:
            sweep(stage, SCALED_MM, Projections, name, COMMON_SCHEMES[name])
        SCALED_MM.check_model(
            stage, "Qwen3 in FP8", lambda: Checkpoint(stage, stage.plan.qwen, "fp8")
        )
    if GROUPED_MM.loads(stage):
        sweep(stage, GROUPED_MM, ExpertLayer, "bf16", None)
        GROUPED_MM.check_model(stage, "Qwen3-MoE", lambda: small_mixture(stage))


def sweep(
    stage: StageContext,
    library: Library,
    layer: type[Projections | ExpertLayer],
    name: str,
    scheme: Scheme | None,
) -> None:
    sizes = {f"{name}, batch {tokens:,}": tokens for tokens in stage.plan.library_tokens}
    library.sweep(stage, functools.partial(layer, stage, scheme), sizes)


class Projections:
    """The four matmuls of a layer of Llama."""

    def __init__(self, stage: StageContext, scheme: Scheme | None, kernels: Kernels) -> None:
        self._stage, self._kernels, model = stage, kernels, stage.plan.llama
        hidden, inner = model["hidden_size"], model["intermediate_size"]
        q, kv = (model["head_dim"] * model[f"num_{n}_heads"] for n in ("attention", "key_value"))
        shapes = (q + 2 * kv, hidden), (hidden, q), (2 * inner, hidden), (hidden, inner)
        torch.manual_seed(0)
        self._matrices = [random_matrix(kernels, *shape, scheme) for shape in shapes]

    def _inputs(self, tokens: int) -> list[Tensor]:
        torch.manual_seed(tokens)
        device, dtype = self._kernels.device, self._kernels.dtype
        return [torch.randn(tokens, m.in_features, device=device).to(dtype) for m in self._matrices]

    def launch(self, tokens: int) -> object:
        return [*map(self._kernels.linear, self._inputs(tokens), self._matrices)]

    def check(self, row: Row, tokens: int) -> None:
        for x, matrix in zip(self._inputs(tokens), self._matrices, strict=True):
            check_matmul(row, self._kernels, x, matrix)

    def measure(self, row: Row, tokens: int) -> None:
        inputs, read = self._inputs(tokens), sum(m.data.nbytes for m in self._matrices)
        # Copies are read in turn, so that the L2 cache does not serve them.
        count = -(-self._stage.plan.copy_bytes // 4 // read)
        copies = [replace(m, data=m.data.clone()) for m in self._matrices * count]
        seconds = self._stage.seconds(lambda: [*map(self._kernels.linear, inputs * count, copies)])
        flops = 2 * tokens * sum(m.out_features * m.in_features for m in self._matrices)
        describe_matmul(self._stage, row, seconds / count, flops, read)
