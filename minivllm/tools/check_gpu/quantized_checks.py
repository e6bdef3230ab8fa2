"""The stage `quantized`: checks the kernels of each quantized format against the reference."""

from __future__ import annotations

import torch
from gguf import GGMLQuantizationType
from torch import Tensor

from minivllm.kernels.reference import Kernels
from minivllm.kernels.scheme import Scheme
from minivllm.kernels.triton.quantized import DEQUANTIZE_ABOVE
from minivllm.kernels.types import ExpertActivation, ExpertProjection, RoutingSpec
from minivllm.loading.gguf.blocks import scheme_of
from minivllm.tools.check_gpu.kernel_checks import compare
from minivllm.tools.check_gpu.report import Row
from minivllm.tools.check_gpu.stage import StageContext

# Between them, these have every kind of code, scale and offset.
_TYPES = ("Q4_K", "Q6_K", "MXFP4", "NVFP4", "Q8_0", "Q5_1", "IQ4_XS", "Q4_0")
_SCHEMES = {"AWQ and GPTQ": Scheme("int4", 128), "FP8": Scheme("fp8", 128)}
_SCHEMES |= {name: s for name in _TYPES if (s := scheme_of(GGMLQuantizationType[name]))}
_EXPERTS = 4


def check_quantized(stage: StageContext) -> None:
    for name, scheme in _SCHEMES.items():
        with stage.row(f"{name}: matmuls, embedding and experts") as row:
            _check_scheme(row, stage.kernels(), scheme, stage.plan.qwen["hidden_size"])


def _check_scheme(row: Row, kernels: Kernels, scheme: Scheme, size: int) -> None:
    """One matrix serves as a linear layer, as an embedding, and as both projections of experts."""
    device, reference = kernels.device, Kernels(kernels.device, torch.float32)
    matrix = kernels.new_matrix(_EXPERTS * size, size, scheme)
    kernels.write_rows(matrix, 0, torch.randn(_EXPERTS * size, size, device=device) / size**0.5)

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
