"""The stages `attention` and `tiles`: one layer of Llama's attention against the ceilings."""

from __future__ import annotations

import functools
import itertools
import statistics
import time
from dataclasses import dataclass

import torch
from torch.nn import functional

from minivllm.kernels.reference import Kernels
from minivllm.kernels.types import AttentionHook, KVCache
from minivllm.tools.check_gpu.paged import paged_batch, planner
from minivllm.tools.check_gpu.report import Row
from minivllm.tools.check_gpu.stage import BLOCK_SIZES, Skip, StageContext, attention_spec

_FILLED_BLOCKS = 256


@dataclass(frozen=True)
class _Step:
    """A batch of requests of one length, which all decode or all prefill."""

    stage: StageContext
    requests: int
    context: int
    is_decode: bool
    itemsize: int = 2  # of the KV cache

    def __str__(self) -> str:
        if self.is_decode:
            return f"decode {self.requests} x {self.context:,}"
        return f"prefill {self.context:,}"

    @property
    def kv_bytes(self) -> int:
        spec = attention_spec(self.stage.plan.llama)
        return self.requests * self.context * 2 * spec.num_kv_heads * spec.head_dim * self.itemsize

    @property
    def layers(self) -> int:
        """Decodes take turns on this many caches, so that none is found in L2."""
        return -(-self.stage.plan.copy_bytes // 4 // self.kv_bytes) if self.is_decode else 1

    def time(self, row: Row, kernels: Kernels, block_size: int) -> float:
        model = self.stage.plan.llama
        spec, new = attention_spec(model), 1 if self.is_decode else self.context
        padding = max(1, block_size / self.context)
        self.stage.need_memory(1.1 * self.layers * self.kv_bytes * padding)
        kernels.check_attention(spec, block_size)
        lengths = [self.context] * self.requests, [new] * self.requests
        # Block tables are as wide as a server's, since backends size their grids by them.
        width = model["max_position_embeddings"]
        torch.manual_seed(0)  # every backend gets the same inputs, as far as its blocks allow
        batch, blocks = paged_batch(*lengths, block_size, width, kernels.device)
        shape = kernels.kv_block_shape(spec, block_size)
        data = kernels.new_kv_cache(self.layers, len(blocks), shape)
        for part in data.flatten(0, 1).split(_FILLED_BLOCKS):  # torch has no normal_ in fp8
            part.copy_(torch.randn(part.shape, dtype=kernels.dtype, device=part.device))
        caches = [KVCache(layer, block_size, 0) for layer in data]
        rows = self.requests * new, spec.num_heads, spec.head_dim
        q = torch.randn(rows, dtype=kernels.dtype, device=kernels.device)
        attend: AttentionHook = kernels.paged_attention
        if plan := planner(gpu := self.stage.new_gpu(), kernels, batch, spec, block_size):
            times = []
            for _ in range(5):  # the first plan may compile the kernel
                started, attend = time.perf_counter(), plan()
                times.append(time.perf_counter() - started)
                gpu.record_event()()
            row.details["plan_microseconds"] = 1e6 * statistics.median(times)

        def run() -> None:
            for cache in caches:
                attend(q, cache, batch, spec)

        return self.stage.seconds(run) / self.layers

    @functools.cached_property
    def sdpa_seconds(self) -> float:
        """torch's attention on its best layout: no blocks, and a KV head's queries together."""
        spec, device = attention_spec(self.stage.plan.llama), self.stage.new_gpu().device
        shape = (self.layers, 2, self.requests, spec.num_kv_heads, self.context, spec.head_dim)
        data = torch.randn(shape, dtype=torch.bfloat16, device=device)
        decodes = spec.num_kv_heads, spec.num_heads // spec.num_kv_heads
        rows = decodes if self.is_decode else (spec.num_heads, self.context)
        q = data.new_empty(self.requests, *rows, spec.head_dim).normal_()
        is_prefill = not self.is_decode

        def run() -> None:
            for k, v in data:
                functional.scaled_dot_product_attention(
                    q, k, v, is_causal=is_prefill, enable_gqa=is_prefill
                )

        return self.stage.seconds(run) / self.layers

    def describe(self, row: Row, seconds: float) -> None:
        row.details["microseconds"] = seconds * 1e6
        if self.is_decode:
            rate = self.kv_bytes / seconds
            row.value, row.unit = rate / 1e9, "GB/s"
            row.share = self.stage.share("bytes_per_second", rate)
        else:
            spec, pairs = attention_spec(self.stage.plan.llama), self.context * (self.context + 1)
            rate = 2 * pairs * spec.num_heads * spec.head_dim / seconds  # causal: half the matrix
            row.value, row.unit = rate / 1e12, "TFLOP/s"
            row.share = self.stage.share("flops_per_second", rate)


def measure_attention(stage: StageContext) -> None:
    measure_backends(stage, stage.backends(), has_target=True)


def measure_backends(
    stage: StageContext, backends: list[str], has_target: bool = False, kv_cache_dtype: str = "auto"
) -> None:
    """Triton comes first, as the others are put beside it. SDPA has no fp8 cache."""
    plan, itemsize = stage.plan, 2 if kv_cache_dtype == "auto" else 1
    steps = [_Step(stage, *sizes, True, itemsize) for sizes in plan.decodes]
    steps += [_Step(stage, 1, length, False, itemsize) for length in plan.prefills]
    on_triton: dict[_Step, Row] = {}
    for backend, step in itertools.product(backends, steps):
        if backend == "cuda" and not step.is_decode:
            continue  # the cuda backend prefills with the Triton kernel, which is already timed
        is_large = step.is_decode and (step.requests, step.context) == plan.large_decode
        is_target = has_target and backend == "triton" and is_large
        with stage.row(f"{backend}: {step}", "attention" if is_target else None) as row:
            kernels = stage.kernels(backend, kv_cache_dtype=kv_cache_dtype)
            seconds = step.time(row, kernels, BLOCK_SIZES[backend])
            step.describe(row, seconds)
            row.beside(on_triton.get(step), "Triton")
            notes = [row.note]
            if backend == "triton":
                on_triton[step] = row
            if itemsize == 2:
                row.details["ratio_to_sdpa"] = ratio = step.sdpa_seconds / seconds
                notes.append(f"{ratio:.2f} x torch SDPA")
            if planning := row.details.get("plan_microseconds"):
                notes.append(f"the host plans a step in {planning:,.0f} us")
            row.note = "; ".join(filter(None, notes))


def sweep_tiles(stage: StageContext) -> None:
    """The table's tiles, and then each with one of its four numbers changed."""
    from triton.runtime.errors import OutOfResources

    from minivllm.kernels.triton.backend import TritonKernels

    kernels = stage.kernels()
    assert isinstance(kernels, TritonKernels)
    usual = kernels.attention_tiles(attention_spec(stage.plan.llama))
    decode = _Step(stage, *stage.plan.large_decode, is_decode=True)
    prefill = _Step(stage, 1, stage.plan.prefills[-1], is_decode=False)
    short = {"keys": (32, 64, 128), "warps": (2, 4, 8), "stages": (3, 5)}
    long = {"rows": (64, 128)} | short | {"warps": (4, 8)}
    for step, kind, choices in ((decode, "short", short), (prefill, "long", long)):
        base = getattr(usual, kind)
        changes = [{name: n} for name in choices for n in choices[name]]
        others = (base._replace(registers=0, **change) for change in changes)
        for tile in dict.fromkeys([base, *others]):
            kernels.fixed_tiles = usual._replace(**{kind: tile})
            with stage.row(f"{step}: {tile}") as row:
                row.note = "in use" if tile == base else ""
                try:
                    step.describe(row, step.time(row, kernels, BLOCK_SIZES["triton"]))
                except OutOfResources as error:
                    raise Skip(f"needs more {error.name} than the GPU has") from error
