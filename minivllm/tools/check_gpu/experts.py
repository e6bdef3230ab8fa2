"""The stage `experts`: mixtures of experts, in the shapes of Qwen3-30B-A3B."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from minivllm.kernels.reference import Kernels
from minivllm.kernels.scheme import Scheme
from minivllm.kernels.types import ExpertActivation, ExpertProjection, RoutingSpec
from minivllm.tools.check_gpu.checkpoint import Checkpoint
from minivllm.tools.check_gpu.kernel_checks import compare
from minivllm.tools.check_gpu.model_speed import Model
from minivllm.tools.check_gpu.quantized_checks import (
    describe_matmul,
    has_fp8_inputs,
    in_float32,
    random_matrix,
)
from minivllm.tools.check_gpu.report import Row
from minivllm.tools.check_gpu.stage import Failure, StageContext

_SCHEMES = {"bf16": None, "FP8": Scheme("fp8", 128), "W4A16": Scheme("int4", 128)}
_CHECKED_EXPERTS = 16  # in the checkpoint, which transformers must save and run in float32


def check_experts(stage: StageContext) -> None:
    plan, baselines = stage.plan, {}
    for tokens in plan.matmul_tokens:
        with stage.row(f"cuBLAS's batched matmuls, evenly routed, batch {tokens:,}") as row:
            _measure_cublas(stage, row, tokens)
            baselines[tokens] = row
    for name, scheme in _SCHEMES.items():
        layer = None
        with stage.row(f"{name}: routing and experts") as row:
            layer = ExpertLayer(stage, scheme, stage.kernels())
            layer.check_all(row)
        for tokens in plan.matmul_tokens if layer else ():
            with stage.row(f"{name}: experts, batch {tokens:,}") as row:
                assert layer
                layer.measure(row, tokens)
                row.beside(baselines.get(tokens), "cuBLAS")
    del layer

    checkpoint = small_mixture(stage)
    with stage.row("Qwen3-MoE matches transformers") as row:
        checkpoint.check(row)
    model = Model(stage, plan.experts, quantization="fp8", max_num_seqs=plan.batches[-1])
    if engine := model.start("Qwen3-30B-A3B in FP8: start-up"):
        with engine:
            for batch in plan.batches:
                target = "experts" if batch == 1 else None
                with stage.row(f"Qwen3-30B-A3B in FP8: decode, batch {batch}", target) as row:
                    model.measure_decode(row, engine, batch)
    with stage.row("Qwen3-MoE matches transformers: torch.compile") as row:  # slowest check last
        checkpoint.check(row, optimization_level=2)


def small_mixture(stage: StageContext, quantization: str | None = None) -> Checkpoint:
    count = min(stage.plan.experts["num_experts"], _CHECKED_EXPERTS)
    return Checkpoint(stage, stage.plan.experts | {"num_experts": count}, quantization)


class ExpertLayer:
    """One layer's experts, with random weights."""

    def __init__(self, stage: StageContext, scheme: Scheme | None, kernels: Kernels) -> None:
        self._stage, self._kernels = stage, kernels
        self._count, top_k, self._hidden, inner = _sizes(stage)
        self._spec = RoutingSpec(top_k)
        up, down = (
            random_matrix(kernels, self._count * height, width, scheme, self._count)
            for height, width in ((2 * inner, self._hidden), (self._hidden, inner))
        )
        self._weights = ExpertProjection(up), ExpertProjection(down), ExpertActivation()
        self._bytes = up.data.nbytes + down.data.nbytes

    @functools.cached_property
    def _exact(self) -> tuple[ExpertProjection, ExpertProjection, ExpertActivation]:
        up, down = (in_float32(self._kernels, own.matrix) for own in self._weights[:2])
        return ExpertProjection(up), ExpertProjection(down), self._weights[2]

    def _inputs(self, tokens: int) -> tuple[Tensor, Tensor]:
        """The logits are evenly spaced, as rounding could break a near tie either way."""
        torch.manual_seed(tokens)
        device = self._kernels.device
        x = torch.randn(tokens, self._hidden, device=device).to(self._kernels.dtype)
        return x, torch.rand(tokens, self._count, device=device).argsort() * (4 / self._count)

    def launch(self, tokens: int) -> Tensor:
        x, logits = self._inputs(tokens)
        return self._kernels.experts(x, self._kernels.route(logits, self._spec), *self._weights)

    def check_all(self, row: Row) -> None:
        for tokens in self._stage.plan.matmul_tokens:
            self.check(row, tokens)

    def check(self, row: Row, tokens: int) -> None:
        kernels, reference = self._kernels, Kernels(self._kernels.device, torch.float32)
        x, logits = self._inputs(tokens)
        routing, exact = (each.route(logits, self._spec) for each in (kernels, reference))
        if not torch.equal(routing.ids.sort().values, exact.ids.sort().values):
            raise Failure("The chosen experts differ from the reference's.")
        expected = reference.experts(x.float(), exact, *self._exact)
        actual = kernels.experts(x, routing, *self._weights)
        # Inputs that are rounded to e4m3 for both matmuls err about as much as e5m2 does once.
        coarsest = torch.float8_e5m2 if has_fp8_inputs(self._weights[0].matrix) else None
        compare(row, f"the experts for {tokens} tokens", actual, expected, coarsest)

    def measure(self, row: Row, tokens: int) -> None:
        kernels, device, (x, _) = self._kernels, self._kernels.device, self._inputs(tokens)
        # Few tokens get several routings in turn, so that the L2 cache does not serve the experts.
        turns = max(1, self._count // (tokens * self._spec.top_k))
        logits = torch.randn(turns, tokens, self._count, device=device)
        routings = [kernels.route(each, self._spec) for each in logits]
        used = sum(len(routing.ids.unique()) for routing in routings) / turns / self._count
        seconds = self._stage.seconds(
            lambda: [kernels.experts(x, routing, *self._weights) for routing in routings]
        )
        flops = _flops(self._stage, tokens * self._spec.top_k)
        describe_matmul(self._stage, row, seconds / turns, flops, int(used * self._bytes))


def _measure_cublas(stage: StageContext, row: Row, tokens: int) -> None:
    """The two matmuls alone, with no gather, activation or sum, and equal rows for each expert."""
    (count, top_k, hidden, inner), device = _sizes(stage), stage.new_gpu().device
    used = min(count, tokens * top_k)
    turns, rows = count // used, tokens * top_k // used

    def randn(*shape: int) -> Tensor:
        return torch.randn(shape, dtype=torch.bfloat16, device=device)

    x, middle = randn(used, rows, hidden), randn(used, rows, inner)
    up, down = randn(turns, used, 2 * inner, hidden), randn(turns, used, hidden, inner)
    seconds = stage.seconds(lambda: [(x @ up[i].mT, middle @ down[i].mT) for i in range(turns)])
    read = up[0].nbytes + down[0].nbytes
    describe_matmul(stage, row, seconds / turns, _flops(stage, used * rows), read)


def _flops(stage: StageContext, rows: int) -> int:
    *_, hidden, inner = _sizes(stage)
    return 2 * rows * 3 * hidden * inner


def _sizes(stage: StageContext) -> list[int]:
    names = "num_experts", "num_experts_per_tok", "hidden_size", "moe_intermediate_size"
    return [stage.plan.experts[name] for name in names]
