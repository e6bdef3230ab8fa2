"""The stage `kernels`: checks each kernel, compiled for this GPU, against the float32 reference."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from minivllm.kernels.reference import Kernels
from minivllm.kernels.types import AttentionSpec, KVCache, Matrix, PenaltyRows, SamplingRows
from minivllm.tools.check_gpu.paged import paged_batch, planner
from minivllm.tools.check_gpu.report import Row
from minivllm.tools.check_gpu.stage import BLOCK_SIZES, Failure, StageContext, attention_spec

# Error tolerances, relative to a row's largest magnitude: a few rounding errors of each dtype.
_TOLERANCE = {
    torch.float32: 1e-4,
    torch.float16: 6e-3,
    torch.bfloat16: 2.5e-2,
    torch.float8_e4m3fn: 0.08,
    torch.float8_e5m2: 0.15,
}


class AttentionCase(NamedTuple):
    name: str
    spec: AttentionSpec
    offset: int = 0  # the elements of the cache that come before the first block in use


def check_kernels(stage: StageContext) -> None:
    plan = stage.plan
    for dtype in plan.dtypes:
        with stage.row(f"norms, activation and products, {dtype}") as row:
            check_elementwise(stage, row, stage.kernels(dtype=dtype))
    with stage.row("penalties, sampling and logprobs") as row:
        _check_sampling(stage, row, stage.kernels())

    llama, qwen = attention_spec(plan.llama), attention_spec(plan.qwen)
    capped = replace(qwen, window=max(plan.contexts) // 3, soft_cap=5.0)
    cases: list[tuple[AttentionCase, dict[str, Any]]] = [  # each with the engine's options
        (AttentionCase("bfloat16", llama), {}),
        (AttentionCase("a cache past 2^31 elements", llama, plan.far_element), {}),
        *((AttentionCase(f"{t}, window, soft cap", capped), {"dtype": t}) for t in plan.dtypes[1:]),
        (AttentionCase("window", replace(capped, soft_cap=None)), {}),
        (AttentionCase("fp8 cache", llama), {"kv_cache_dtype": "fp8"}),
    ]
    for backend in stage.backends():
        for case, options in cases:
            if backend != "flash_attn" or not (case.spec.soft_cap or "fp8" in options.values()):
                check_attention_case(stage, backend, case, **options)


def check_attention_case(
    stage: StageContext, backend: str, case: AttentionCase, **options: Any
) -> None:
    plan = stage.plan
    longest, many = max(plan.contexts), plan.batches[-1]
    steps = [  # each request's context, and how many of its tokens are new
        (list(plan.contexts), [max(1, n // 3) for n in plan.contexts]),
        ([longest], [1]),  # too little work to fill the GPU, so the context is split
        ([1] * (many - 1) + [longest], [1] * many),  # only the last request's context is split
        ([1 + longest * i // (16 * many) for i in range(many)], [1] * many),
    ]
    with stage.row(f"{backend} attention: {case.name}") as row:
        stage.need_memory(2 * case.offset + 4 * plan.copy_bytes)
        kernels, block_size = stage.kernels(backend, **options), BLOCK_SIZES[backend]
        for contexts, new in steps:
            check_attention(stage, row, kernels, case.spec, block_size, contexts, new, case.offset)


def compare(
    row: Row, what: str, actual: Tensor, expected: Tensor, coarsest: torch.dtype | None = None
) -> None:
    """Check `actual`, and record the worst error in `row` as a percentage of the tolerance.

    `coarsest` is the least precise type on the way to `actual`, if that is not its own.
    """
    error = (actual.float() - expected).abs().amax(-1) / expected.abs().amax(-1).clamp(min=1e-6)
    worst, tolerance = error.max().item(), _TOLERANCE[coarsest or actual.dtype]
    if not worst <= tolerance:  # a NaN error also fails the check
        raise Failure(f"The error of {what} is {worst:.3g}, and may be {tolerance}.")
    row.value, row.unit = max(row.value or 0, 100 * worst / tolerance), "% of tolerance"


def check_elementwise(stage: StageContext, row: Row, kernels: Kernels) -> None:
    reference, model = Kernels(kernels.device, torch.float32), stage.plan.llama
    tokens = max(stage.plan.prompt_lens)

    def randn(*shape: int) -> Tensor:
        return torch.randn(shape, device=kernels.device).to(kernels.dtype)

    x, weight = randn(tokens, model["hidden_size"]), randn(model["hidden_size"])
    residual = randn(*x.shape).float()
    expected, expected_sum = reference.add_rms_norm(x, residual.clone(), weight, 1e-5)
    actual, actual_sum = kernels.add_rms_norm(x, residual, weight, 1e-5)
    compare(row, "add_rms_norm", actual, expected)
    compare(row, "the residual", actual_sum, expected_sum)
    heads, weight = randn(tokens, 6, model["head_dim"])[:, :4], randn(model["head_dim"])
    expected = reference.rms_norm(heads, weight, 1e-6)
    compare(row, "rms_norm", kernels.rms_norm(heads, weight, 1e-6), expected)
    x = randn(tokens, 2 * model["intermediate_size"])
    compare(row, "silu_and_mul", kernels.silu_and_mul(x), reference.silu_and_mul(x))
    x = randn(3, model["hidden_size"])
    for width in (model["hidden_size"], model["intermediate_size"]):  # test the small-batch matmul
        matrix = Matrix(randn(width, x.shape[1]), width, x.shape[1])
        compare(row, "linear", kernels.linear(x, matrix), x.float() @ matrix.data.float().T)


def _check_sampling(stage: StageContext, row: Row, kernels: Kernels) -> None:
    device, vocab_size = kernels.device, stage.plan.llama["vocab_size"]
    reference = Kernels(device, torch.float32)
    settings = [(0, 0, 1, 0), (1, 0, 1, 0), (0.7, 20, 1, 0), (1, 0, 0.8, 0), (1.5, 50, 0.9, 0.05)]
    settings *= len(stage.plan.contexts) - 1
    count = len(settings)
    logits = 3 * torch.randn(count, vocab_size, device=device)
    rows = torch.arange(count, dtype=torch.int32, device=device)
    history = torch.randint(40, (count, 32), dtype=torch.int32, device=device)
    strengths = torch.full((count,), 1.3, device=device)
    lengths = rows * 0 + 10, rows * 0 + 30
    penalties = PenaltyRows(rows, history, rows, *lengths, strengths, strengths, strengths, 32)
    actual = logits.clone()
    kernels.apply_penalties(actual, penalties)
    reference.apply_penalties(logits, penalties)
    compare(row, "the penalties", actual, logits)

    temperature, top_k, top_p, min_p = torch.tensor(settings, device=device).T.contiguous()
    keys = torch.randint(1 << 62, (count,), device=device)
    sampling = SamplingRows(temperature, top_k.int(), top_p, min_p, keys, all_greedy=False)
    tokens = reference.sample(logits, sampling)
    if wrong := int((kernels.sample(logits, sampling) != tokens).sum()):
        raise Failure(f"{wrong} of {count} sampled tokens differ from the reference's.")
    ids, logprobs, ranks = kernels.logprobs(logits, tokens, 5)
    expected_ids, expected_logprobs, expected_ranks = reference.logprobs(logits, tokens, 5)
    if not (torch.equal(ids, expected_ids) and torch.equal(ranks, expected_ranks)):
        raise Failure("The likeliest tokens or their ranks differ from the reference's.")
    compare(row, "the logprobs", logprobs, expected_logprobs)


def check_attention(
    stage: StageContext,
    row: Row,
    kernels: Kernels,
    spec: AttentionSpec,
    block_size: int,
    contexts: list[int],
    new: list[int],
    offset: int,
) -> None:
    """Check RoPE, the KV cache write and attention, with NaN in every unused cache position."""
    device, reference = kernels.device, Kernels(kernels.device, torch.float32)
    kernels.check_attention(spec, block_size)
    batch, is_cached = paged_batch(contexts, new, block_size, max(contexts), device)
    shape = kernels.kv_block_shape(spec, block_size)
    skipped = -(-offset // math.prod(shape))  # leading KV blocks are allocated but never touched
    cache = KVCache(kernels.new_kv_cache(1, skipped + len(is_cached), shape)[0], block_size, 0)
    used = cache.data[skipped:]
    earlier = torch.randn(used.shape, device=device)
    used.copy_(earlier.where(is_cached[:, None, :, None, None], torch.nan))
    moved = replace(
        batch,
        block_tables=batch.block_tables + skipped,
        slot_mapping=batch.slot_mapping + skipped * block_size,
    )
    heads = [spec.num_heads, spec.num_kv_heads, spec.num_kv_heads]
    qkv = torch.randn(sum(new), sum(heads), spec.head_dim, device=device).to(kernels.dtype)
    q, k, v = qkv.split(heads, dim=1)
    q *= 3  # sharpen attention, as an average over all keys would hide a wrong key
    angles = 7 * torch.rand(max(contexts), spec.head_dim // 2, device=device)
    cos_sin = torch.cat([angles.cos(), angles.sin()], dim=1)

    exact = KVCache(used.to(torch.float32, copy=True), block_size, 0)
    expected_q = reference.rotate_and_cache(q, k, v.float(), cos_sin, exact, batch)
    q = kernels.rotate_and_cache(q, k, v, cos_sin, cache, moved)
    compare(row, "the rotated queries", q, expected_q)
    compare(row, "the cache", used.float().nan_to_num().to(used.dtype), exact.data.nan_to_num())
    exact.data.copy_(used)
    expected = reference.paged_attention(q.float(), exact, batch, spec)
    plan = planner(stage.new_gpu(), kernels, moved, spec, block_size)
    attend = plan() if plan else kernels.paged_attention
    compare(row, "attention", attend(q, cache, moved, spec), expected)
