"""The stage `quantized`: checks each format against the reference, and times the common ones."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from gguf import GGMLQuantizationType
from torch import Tensor

from minivllm.kernels.reference import Kernels
from minivllm.kernels.scheme import Scheme
from minivllm.kernels.triton.quantized import DEQUANTIZE_ABOVE
from minivllm.kernels.types import ExpertActivation, ExpertProjection, Matrix, RoutingSpec
from minivllm.loading.gguf.blocks import scheme_of
from minivllm.tools.check_gpu.kernel_checks import compare
from minivllm.tools.check_gpu.model_speed import Model, requests_that_fit
from minivllm.tools.check_gpu.report import Row
from minivllm.tools.check_gpu.stage import Skip, StageContext

# Between them, these have every kind of code, scale and offset.
_TYPES = ("Q4_K", "Q6_K", "MXFP4", "NVFP4", "Q8_0", "Q5_1", "IQ4_XS", "Q4_0")
_SCHEMES = {"AWQ and GPTQ": Scheme("int4", 128), "FP8": Scheme("fp8", 128)}
_SCHEMES |= {name: s for name in _TYPES if (s := scheme_of(GGMLQuantizationType[name]))}
_EXPERTS = 4
_CHUNK_ROWS = 8192  # quantizing takes several times the memory of its rows
COMMON_SCHEMES = {
    "W4A16": Scheme("int4", 128),
    "FP8 by channel": Scheme("fp8", quantizes_inputs=True),
    "FP8 in blocks": Scheme("fp8", 128, quantizes_inputs=True),
    "W8A8 in INT8": Scheme("int8", quantizes_inputs=True),
}


def check_quantized(stage: StageContext) -> None:
    check_formats(stage)
    for name, scheme in COMMON_SCHEMES.items():
        with stage.row(f"{name}: matmuls at Llama's sizes") as row:
            check_matmuls(stage, row, scheme)
    for tokens in stage.plan.matmul_tokens:
        _measure_matmuls(stage, tokens)
    _measure_models(stage)


def check_formats(stage: StageContext) -> None:
    for name, scheme in _SCHEMES.items():
        with stage.row(f"{name}: matmuls, embedding and experts") as row:
            _check_scheme(row, stage.kernels(), scheme, stage.plan.qwen["hidden_size"])


def _check_scheme(row: Row, kernels: Kernels, scheme: Scheme, size: int) -> None:
    """One matrix serves as a linear layer, as an embedding, and as both projections of experts."""
    device, reference = kernels.device, Kernels(kernels.device, torch.float32)
    matrix = random_matrix(kernels, _EXPERTS * size, size, scheme)

    def inputs(tokens: int) -> Tensor:
        return torch.randn(tokens, size, device=device).to(kernels.dtype)

    for x in inputs(3), inputs(DEQUANTIZE_ABOVE + 1):
        expected = reference.linear(x.float(), matrix)
        compare(row, f"a matmul of {len(x)} tokens", kernels.linear(x, matrix), expected)
    ids = torch.randint(matrix.out_features, (5,), dtype=torch.int32, device=device)
    compare(row, "the embedding", kernels.embedding(ids, matrix), reference.embedding(ids, matrix))
    x, both = inputs(3), ExpertProjection(matrix, None, None)
    routing = reference.route(torch.randn(3, _EXPERTS, device=device), RoutingSpec(2))
    rest = routing, both, both, ExpertActivation("relu2", is_gated=False)
    compare(row, "the experts", kernels.experts(x, *rest), reference.experts(x.float(), *rest))


def check_matmuls(stage: StageContext, row: Row, scheme: Scheme) -> None:
    """Each size that is timed, and with it each path: inputs in 16 bits, in 8, or cuBLAS."""
    kernels = stage.kernels()
    matrix = _up_projection(stage, kernels, scheme)
    exact = in_float32(kernels, matrix)
    for tokens in stage.plan.matmul_tokens:
        x = torch.randn(tokens, matrix.in_features, device=kernels.device).to(kernels.dtype)
        check_matmul(row, kernels, x, matrix, exact)


def check_matmul(row: Row, kernels: Kernels, x: Tensor, matrix: Matrix, exact: Matrix) -> None:
    coarsest = torch.float8_e4m3fn if has_fp8_inputs(matrix) else None
    expected = x.float() @ exact.data.T
    compare(row, f"a matmul of {len(x)} tokens", kernels.linear(x, matrix), expected, coarsest)


def has_fp8_inputs(matrix: Matrix) -> bool:
    return bool(matrix.scheme and matrix.scheme.quantizes_inputs and matrix.scheme.code == "fp8")


def in_float32(kernels: Kernels, matrix: Matrix) -> Matrix:
    """The weights of a `random_matrix`. The reference makes them anew, so a wrong layout shows."""
    shape = matrix.out_features, matrix.in_features
    plain = random_matrix(Kernels(kernels.device, kernels.dtype), *shape, matrix.scheme)
    return Matrix(Kernels(kernels.device, torch.float32).dense(plain).float(), *shape)


def _measure_matmuls(stage: StageContext, tokens: int) -> None:
    kernels = stage.kernels()
    x = torch.randn(tokens, stage.plan.llama["hidden_size"], device=kernels.device).bfloat16()

    def measure(row: Row, matrix: Matrix, multiply: Callable[[Matrix], object]) -> None:
        # Copies are read in turn, so that the L2 cache does not serve them.
        count = -(-stage.plan.copy_bytes // 4 // matrix.data.nbytes)
        copies = [replace(matrix, data=matrix.data.clone()) for _ in range(count)]
        seconds = stage.seconds(lambda: [multiply(each) for each in copies]) / count
        flops = 2 * tokens * matrix.out_features * matrix.in_features
        describe_matmul(stage, row, seconds, flops, matrix.data.nbytes)

    with stage.row(f"cuBLAS in bf16, batch {tokens:,}") as cublas:
        measure(cublas, _up_projection(stage, kernels), lambda matrix: x @ matrix.data.T)
    with stage.row(f"_scaled_mm on inputs already in FP8, batch {tokens:,}") as row:
        if stage.new_gpu().spec.capability < 89:
            raise Skip("needs compute capability 8.9")
        dense, codes = _up_projection(stage, kernels), x.to(torch.float8_e4m3fn)
        by_row, by_column = x.new_ones(tokens, 1).float(), x.new_ones(1, dense.out_features).float()
        measure(
            row,
            replace(dense, data=(64 * dense.data).to(codes.dtype)),
            lambda m: torch._scaled_mm(
                codes, m.data.T, by_row, by_column, out_dtype=x.dtype, use_fast_accum=True
            ),
        )
        row.beside(cublas, "cuBLAS")
    for name, scheme in COMMON_SCHEMES.items():
        with stage.row(f"{name}, batch {tokens:,}") as row:
            matrix = _up_projection(stage, kernels, scheme)
            measure(row, matrix, functools.partial(kernels.linear, x))
            row.beside(cublas, "cuBLAS")


def _measure_models(stage: StageContext) -> None:
    plan = stage.plan
    model = Model(stage, plan.llama, quantization="fp8")
    if engine := model.start("Llama in FP8: start-up"):
        with engine:
            with stage.row("Llama in FP8: decode, batch 1") as row:
                model.measure_decode(row, engine, 1)
            most, inputs, outputs = plan.workloads[0]
            count = requests_that_fit(engine, most, inputs + outputs)
            name = f"Llama in FP8: {count} requests, {inputs} in and {outputs} out"
            with stage.row(name, "fp8") as row:
                model.measure_workload(row, engine, count, inputs, outputs)
    # With one request at most, an engine captures few graphs, and starts sooner.
    few: dict[str, Any] = {
        "max_num_seqs": 1,
        "compilation_config": {"cudagraph_capture_sizes": [1]},
    }
    bf16 = Model(stage, plan.llama, **few).measure_alone("Llama in bf16").get(1)
    int4 = (
        Model(stage, plan.llama, quantization="int4", **few).measure_alone("Llama in W4A16").get(1)
    )
    with stage.row("Llama at batch 1: W4A16 over bf16", "w4a16") as row:
        if not (bf16 and bf16.value and int4 and int4.value):
            raise Skip("needs both rates")
        row.value, row.unit = int4.value / bf16.value, "x"


def describe_matmul(stage: StageContext, row: Row, seconds: float, flops: int, read: int) -> None:
    """The share is of the bandwidth, or of the bf16 matmul rate, which 8-bit inputs may exceed."""
    row.value, row.unit = flops / seconds / 1e12, "TFLOP/s"
    row.details["microseconds"] = 1e6 * seconds
    memory = stage.share("bytes_per_second", read / seconds)
    arithmetic = stage.share("flops_per_second", flops / seconds)
    row.share = max(memory, arithmetic) if memory and arithmetic else None


def _up_projection(stage: StageContext, kernels: Kernels, scheme: Scheme | None = None) -> Matrix:
    model = stage.plan.llama
    return random_matrix(kernels, 2 * model["intermediate_size"], model["hidden_size"], scheme)


def random_matrix(
    kernels: Kernels, height: int, width: int, scheme: Scheme | None, num_experts: int = 0
) -> Matrix:
    """Its values follow from its shape, so any kernels get the same ones in their own layout."""
    torch.manual_seed(height + 3 * width)
    matrix = kernels.for_matmuls(kernels.new_matrix(height, width, scheme), height, num_experts)
    for start in range(0, height, _CHUNK_ROWS):
        rows = torch.randn(min(_CHUNK_ROWS, height - start), width, device=kernels.device)
        kernels.write_rows(matrix, start, rows / width**0.5)
    return matrix
