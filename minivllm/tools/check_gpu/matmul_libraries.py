"""The stages `torch-mm` and `humming*`: the libraries of --linear-backend and --moe-backend."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from minivllm.kernels.reference import Kernels
from minivllm.kernels.scheme import Scheme
from minivllm.kernels.types import Matrix
from minivllm.tools.check_gpu.checkpoint import Checkpoint
from minivllm.tools.check_gpu.experts import ExpertLayer, small_mixture
from minivllm.tools.check_gpu.library import Library
from minivllm.tools.check_gpu.quantized_checks import (
    COMMON_SCHEMES,
    check_matmul,
    describe_matmul,
    in_float32,
    random_matrix,
)
from minivllm.tools.check_gpu.report import Row
from minivllm.tools.check_gpu.stage import StageContext

SCALED_MM = Library("linear_backend", "torch", "torch._scaled_mm", {"scaled_mm.QUANTIZE_ABOVE": 0})
GROUPED_MM = Library(
    "moe_backend", "torch", "torch.nn.functional.grouped_mm", {"grouped_mm.FEW_TOKENS": 0}
)
HUMMING = Library("linear_backend", "humming", "humming.forward.humming_forward")
HUMMING_EXPERTS = replace(HUMMING, option="moe_backend")
_SCHEMES = COMMON_SCHEMES | {"bf16": None, "MXFP4": Scheme("fp4", 32, scales="e8m0")}


def check_torch(stage: StageContext) -> None:
    _check_linear(stage, SCALED_MM, stage.plan.scaled_mm_schemes, "fp8")
    _check_experts(stage, GROUPED_MM, ["bf16"], None)


# Humming compiles a set of kernels for each scheme and shape, too many for one stage.


def check_humming(stage: StageContext) -> None:
    _check_linear(stage, HUMMING, ["W4A16", "W8A8 in INT8"], "int4")


def check_humming_fp8(stage: StageContext) -> None:
    _check_linear(stage, HUMMING, ["FP8 by channel", "FP8 in blocks"], "fp8")


def check_humming_experts(stage: StageContext) -> None:
    _check_experts(stage, HUMMING_EXPERTS, ["W4A16", "FP8 in blocks", "MXFP4"], "int4")


def _check_linear(
    stage: StageContext, library: Library, schemes: Sequence[str], quantization: str
) -> None:
    if library.loads(stage):
        for name in schemes:
            sweep(stage, library, Projections, name)
        build = functools.partial(Checkpoint, stage, stage.plan.qwen, quantization)
        library.check_model(stage, f"Qwen3 in {quantization}", build)


def _check_experts(
    stage: StageContext, library: Library, schemes: Sequence[str], quantization: str | None
) -> None:
    if library.loads(stage):
        for name in schemes:
            sweep(stage, library, ExpertLayer, name)
        build = functools.partial(small_mixture, stage, quantization)
        library.check_model(stage, f"Qwen3-MoE in {quantization or 'bf16'}", build)


def sweep(
    stage: StageContext, library: Library, layer: type[Projections | ExpertLayer], name: str
) -> None:
    sizes = {f"{name}, batch {tokens:,}": tokens for tokens in stage.plan.library_tokens}
    library.sweep(stage, functools.partial(layer, stage, _SCHEMES[name]), sizes)


class Projections:
    """The four matmuls of a layer of Llama."""

    def __init__(self, stage: StageContext, scheme: Scheme | None, kernels: Kernels) -> None:
        self._stage, self._kernels, model = stage, kernels, stage.plan.llama
        hidden, inner = model["hidden_size"], model["intermediate_size"]
        q, kv = (model["head_dim"] * model[f"num_{n}_heads"] for n in ("attention", "key_value"))
        shapes = (q + 2 * kv, hidden), (hidden, q), (2 * inner, hidden), (hidden, inner)
        self._matrices = [random_matrix(kernels, *shape, scheme) for shape in shapes]

    @functools.cached_property
    def _exact(self) -> list[Matrix]:
        return [in_float32(self._kernels, matrix) for matrix in self._matrices]

    def _inputs(self, tokens: int) -> list[Tensor]:
        torch.manual_seed(tokens)
        device, dtype = self._kernels.device, self._kernels.dtype
        return [torch.randn(tokens, m.in_features, device=device).to(dtype) for m in self._matrices]

    def launch(self, tokens: int) -> object:
        return [*map(self._kernels.linear, self._inputs(tokens), self._matrices)]

    def check(self, row: Row, tokens: int) -> None:
        for x, matrix, exact in zip(self._inputs(tokens), self._matrices, self._exact, strict=True):
            check_matmul(row, self._kernels, x, matrix, exact)

    def measure(self, row: Row, tokens: int) -> None:
        inputs, read = self._inputs(tokens), sum(m.data.nbytes for m in self._matrices)
        # Copies are read in turn, so that the L2 cache does not serve them.
        count = -(-self._stage.plan.copy_bytes // 4 // read)
        copies = [replace(m, data=m.data.clone()) for m in self._matrices * count]
        seconds = self._stage.seconds(lambda: [*map(self._kernels.linear, inputs * count, copies)])
        flops = 2 * tokens * sum(m.out_features * m.in_features for m in self._matrices)
        describe_matmul(self._stage, row, seconds / count, flops, read)
