"""Compiles, with no GPU, every kernel that a backend would launch. One process serves one card.

    python -m tests.kernels.triton.compiler 90 [CASE ...]

It prints a line of JSON for each kernel. TRITON_INTERPRET must not be set.
"""

import json
import re
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from minivllm.kernels.gpu import GPUS
from minivllm.kernels.scheme import Scheme
from minivllm.kernels.triton.backend import TritonKernels
from minivllm.kernels.triton.chunked_delta_rule import scatter_rows
from minivllm.kernels.triton.experts import triton_add_choices
from minivllm.kernels.triton.humming_experts import tile_pairs, triton_finish_pairs
from minivllm.kernels.triton.sampling import sample_share
from minivllm.kernels.triton.tiles import Tile
from minivllm.kernels.types import (
    AttentionSpec,
    ExpertActivation,
    ExpertProjection,
    ForwardBatch,
    KVCache,
    LoRALayer,
    Matrix,
    PenaltyRows,
    RoutingSpec,
    SamplingRows,
    SharedPrefixes,
)
from tests.kernels.experts import OTHER_ACTIVATIONS, SILU
from tests.kernels.latent import PagedLatent, latent_spec
from tests.kernels.paged import Paged, ints
from tests.kernels.qwen4 import PagedSparse, sparse_spec
from tests.kernels.recurrent import Recurrent, Sizes
from tests.loading.quantized.matrices import BLOCK_SCHEMES


def attention(gpu, head_dim, dtype="bfloat16", *options):
    """Llama-3.1-8B's heads, at this size. Options: a KV type, invariant, capped, non-causal,
    biased, sinks, group=N.
    """
    group = next((int(o[6:]) for o in options if o.startswith("group=")), 4)
    kernels = make_kernels(gpu, dtype, options)
    if "oversized" in options:  # a planted fault
        kernels.attention_tiles = lambda spec: [Tile(128, 128, 4, 5)] * 2
    soft_cap = 50.0 if "capped" in options else None
    is_causal = "non-causal" not in options
    sinks = torch.empty(8 * group) if "sinks" in options else None
    bias = torch.empty(8 * group, 1199) if "biased" in options else None
    spec = AttentionSpec(8 * group, 8, int(head_dim), 0.1, None, soft_cap, is_causal, sinks, bias)
    heads = torch.empty(2, spec.num_heads + 16, spec.head_dim, dtype=kernels.dtype)
    kernels.rms_norm(heads[:, : spec.num_heads], heads[0, 0], 1e-5)
    paged = Paged(kernels, spec, [600, 2])
    if "kv-scales" in options:
        paged.cache = replace(paged.cache, scales=torch.ones(2))
    paged.run([[599, 1], [1, 0]])


def latent(gpu, heads=128, latent_dim=512, dtype="bfloat16", *options):
    """DeepSeek-V3's. Options: a KV type, invariant, scaled."""
    kernels, spec = make_kernels(gpu, dtype, options), latent_spec(int(heads), int(latent_dim), 64)
    PagedLatent(kernels, spec, [600, 2], scales_queries="scaled" in options).run([[599, 1], [1, 0]])
    x = torch.empty(3, spec.num_heads, 128, dtype=kernels.dtype)
    kernels.headwise_linear(x, kernels.new_matrix(spec.num_heads * spec.latent_dim, 128))


def qwen4(gpu, dtype="bfloat16", *options):
    """Options: invariant."""
    kernels, spec = make_kernels(gpu, dtype, options), sparse_spec(4, 512, (24, 2), 256, 16, 256)
    PagedSparse(kernels, spec, [600, 2]).run([[599, 1], [1, 0]])
    x = torch.empty(3, 4, 2560, dtype=kernels.dtype)
    streams = kernels.add_to_streams(None, x[:, :1], 4)
    kernels.add_to_streams(streams, x[:, :1], 4, x[:, 0, :4])
    kernels.rms_norm(streams.view(x.shape), torch.empty(4, 2560), 1e-6)
    kernels.mix_streams(x, kernels.gate_by_match(x[:, 0], x, x))


def cascade(gpu, head_dim, dtype="bfloat16", *options):
    """Options: a KV type, and mixed for a step with a prompt in it."""
    kernels, spec = make_kernels(gpu, dtype, options), AttentionSpec(32, 8, int(head_dim), 0.1)
    cache = KVCache(kernels.new_kv_cache(1, 2, kernels.kv_block_shape(spec, 16))[0], 16, 0)
    i, q = ints([0, 0]), torch.empty(2, 32, spec.head_dim, dtype=kernels.dtype)
    longest = 99 if "mixed" in options else 1
    batch = ForwardBatch(
        i, i, i, i, i, i[None, None], i, longest, prefixes=SharedPrefixes(*[i] * 6)
    )
    kernels.paged_attention(q, cache, batch, spec)


def layers(gpu, dtype="bfloat16", hidden=4096, inner=14336):
    kernels, hidden = make_kernels(gpu, dtype, ["invariant"]), int(hidden)
    x = torch.empty(3, hidden, dtype=kernels.dtype)
    _, residual = kernels.add_rms_norm(x, None, x[0], 1e-5)
    kernels.add_rms_norm(x, residual, x[0], 1e-5)
    matrix = kernels.new_matrix(2 * int(inner), hidden)
    kernels.silu_and_mul(kernels.linear(x, matrix, x.new_empty(matrix.out_features)))
    kernels.logits(x, matrix)
    if (kernels := make_kernels(gpu, dtype, [])).has_thin_matmul:
        kernels.linear(x, kernels.new_matrix(hidden, hidden), x[0])
        kernels.logits(x, matrix)
    kernels.add_layer_norm(x, residual, residual[0], residual[1], 1e-5)
    kernels.activate(x, "gelu_tanh", gated=True)
    kernels.activate(x, "gelu")
    kernels.soft_cap(residual, 30.0)
    kernels.scale_residual(x, residual, torch.ones(1))
    kernels.rotate_queries(x.new_empty(3, 8, 256), torch.empty(1, 256), ints([0, 0, 0]))


def experts(gpu, dtype="bfloat16", shape="2048x768x128x8", code="", group=0, *options):
    """Qwen3-30B-A3B's, for a few tokens and for many.

    Options: invariant, ordered, few, grouped, lora, and the kind of another activation.
    """
    kernels, (hidden, inner, count, top_k) = (
        make_kernels(gpu, dtype, options),
        map(int, shape.split("x")),
    )
    scheme, data = (
        code and Scheme(code, int(group)),
        torch.empty(1, dtype=torch.int32 if code else kernels.dtype),
    )
    activation = next((each for each in OTHER_ACTIVATIONS if each.kind in options), SILU)
    shapes = (count * (1 + activation.is_gated) * inner, hidden), (count * hidden, inner)
    bias = None if activation == SILU else torch.empty(1, dtype=kernels.dtype)
    orders = ints([0]) if "ordered" in options else None
    matrices = [Matrix(data, *sizes, scheme=scheme or None) for sizes in shapes]
    up, down = (ExpertProjection(matrix, bias, orders) for matrix in matrices)
    if "lora" in options:
        slots, tiles = torch.empty(4, 1024, dtype=kernels.dtype), ints([[0] * 18])
        up, down = (
            replace(own, lora=LoRALayer(slots, 3, depth, widths, ints([0]), 16, tiles))
            for own, depth, widths in ((up, hidden, [inner] * 2), (down, inner, [hidden]))
        )
    spec = RoutingSpec(top_k)
    if "grouped" in options:
        spec = RoutingSpec(top_k, True, True, 2.5, 8, 4, *torch.empty(3, count))
    for tokens in (3,) if "few" in options else (3, 600):
        x = torch.empty(tokens, hidden, dtype=kernels.dtype)
        kernels.experts(x, kernels.route(torch.empty(tokens, count), spec), up, down, activation)


def humming(gpu):
    """Our kernels around the library's matmul, at gpt-oss's size."""
    ids, x = ints([[0] * 4] * 3), torch.empty(12, 2880, dtype=torch.bfloat16)
    tile_pairs(ints([[0] * 3] * 32), ints([0] * 32), 12, 8)
    triton_finish_pairs(x, x, x, ids, x, ids, "clamped_swiglu", 1.702, 7.0)
    triton_finish_pairs(x, x, None, ids, None, None, "silu", 1.0, 0.0)
    triton_finish_pairs(x, None, x, ids, None, None, "", 1.0, 0.0)
    triton_add_choices(x[:3], x, ids, ids.float())


def recurrent(gpu, dtype="bfloat16", shape="16x32x128x128x4", max_drafts=3):
    """Qwen3.5-9B's key heads, value heads, their two sizes, and the convolution's width."""
    kernels, sizes = make_kernels(gpu, dtype, []), Sizes(*map(int, shape.split("x")))
    Recurrent(kernels, sizes, [20, 2], int(max_drafts)).run([[19, 1], [1, 1]])
    x = torch.empty(3, 4096, dtype=kernels.dtype)
    scatter_rows(x, x, torch.zeros(3, dtype=torch.int64))
    kernels.gate(x, x, "silu")
    kernels.gate(x, x.new_empty(3, 1), "sigmoid", x)


def mamba(gpu, dtype="bfloat16", shape="8x64x128x64x4", max_drafts=3):
    """Nemotron 3 Nano's groups, heads, state and head sizes, and then LFM2's convolution."""
    kernels, sizes = make_kernels(gpu, dtype, []), Sizes(*map(int, shape.split("x")), "mamba")
    for each in sizes, Sizes(1, 1, 512, 1024, 3, "conv"):
        Recurrent(kernels, each, [20, 2], int(max_drafts)).run([[19, 1], [1, 1]])
    x = torch.empty(3, 4096, dtype=kernels.dtype)
    kernels.gate(x, x, "identity")
    kernels.rms_norm(x.view(3, 8, 512), torch.empty(8, 512), 1e-5)


def quantized(gpu, code, group, tokens, dtype="bfloat16", *options):
    """`tokens` is as in 1+40. Options: invariant, rounds."""
    kernels = make_kernels(gpu, dtype, options)
    matrix = kernels.new_matrix(256, 512, Scheme(code, int(group), False, "rounds" in options))
    for count in tokens.split("+"):
        kernels.linear(torch.zeros(int(count), 512, dtype=kernels.dtype), matrix)


def blocks(gpu, index, tokens, dtype="bfloat16", *options):
    """One of BLOCK_SCHEMES. Options: invariant, embedding, experts (of gpt-oss-20b's shape)."""
    kernels, scheme = make_kernels(gpu, dtype, options), BLOCK_SCHEMES[int(index)]
    matrix = kernels.new_matrix(256, 512, scheme)
    if "embedding" in options:
        kernels.embedding(ints([0, 1]), matrix)
    for count in map(int, tokens.split("+")):
        if "experts" not in options:
            kernels.linear(torch.zeros(count, 512, dtype=kernels.dtype), matrix)
            continue
        x = torch.empty(count, 2880, dtype=kernels.dtype)
        matrices = (Matrix(matrix.data, n * 32 * 2880, 2880, scheme) for n in (2, 1))
        up, down = (ExpertProjection(each, x[0], None) for each in matrices)
        routing = kernels.route(torch.empty(count, 32), RoutingSpec(4))
        kernels.experts(x, routing, up, down, ExpertActivation("clamped_swiglu"))


def lora(gpu, dtype="bfloat16", hidden=4096, inner=14336, rank=16):
    """The layers with the most parts and with the longest rows."""
    kernels, hidden = make_kernels(gpu, dtype, []), int(hidden)
    data, tiles = torch.empty(4, 1024, dtype=kernels.dtype), ints([[0] * 18])
    for depth, widths in [(hidden, [hidden, 1024, 1024]), (int(inner), [hidden])]:
        layer = LoRALayer(data, 3, depth, widths, ints([0]), int(rank), tiles)
        kernels.add_lora(data.new_empty(3, sum(widths)), data.new_empty(3, depth), layer)
    embedding = LoRALayer(data, 0, 151_936, [hidden], ints([0]), int(rank), tiles)
    kernels.add_lora(data.new_empty(3, hidden), ints([1, 2, 3]), embedding)


def sampling(gpu, vocab_size=151_936):
    kernels, logits = make_kernels(gpu, "bfloat16", []), torch.empty(2, int(vocab_size))
    i, f = ints([0, 1]), torch.ones(2)
    kernels.sample(logits, SamplingRows(f, i, f, f, i.long(), all_greedy=False))
    sample_share(logits, 128, SamplingRows(f, i, f, f, i.long(), False), lambda _: None)
    kernels.apply_penalties(logits, PenaltyRows(i, i.repeat(2, 8), i, i, i, f, f, f, 1))
    kernels.apply_masks(logits, i, i.repeat(2, 8))
    kernels.logprobs(logits, i, 5)
    kernels.count_accepted(i, i, i.repeat(2, 8), i.repeat(4, 1))
    batch = ForwardBatch(
        i, i, i, i, i, i.repeat(2, 2, 8), i.repeat(2, 8), 2, history=i.repeat(2, 8)
    )
    kernels.skip_accepted(batch, i, 16, 0)


def make_kernels(gpu, dtype, options):
    kv = next((option for option in options if option.startswith("fp8")), "auto")
    kernels = TritonKernels(
        torch.device("cuda"),
        getattr(torch, dtype),
        gpu,
        kv_cache_dtype=kv,
        batch_invariant="invariant" in options,
    )
    kernels.device = torch.device("cpu")  # only the types and addresses of tensors matter
    return kernels


@contextmanager
def compiling_for(capability):
    """Inside, a launch compiles and does not run. Yields the kernels, by their hash."""
    driver = SimpleNamespace(
        get_current_device=lambda: capability,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    triton.runtime.driver.set_active(driver)
    compiled, run = {}, triton.JITFunction.run

    def compile_only(self, *args, warmup, **kwargs):
        kernel = run(self, *args, warmup=True, **kwargs)
        compiled[kernel.hash] = kernel

    with mock.patch.object(triton.JITFunction, "run", compile_only):
        yield compiled


def describe(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name]
        usage = dict(re.findall(r"(\w+):(\d+)", subprocess.check_output(command, text=True)))
    ptx = kernel.asm["ptx"]
    return {
        "kernel": kernel.name,
        "warps": kernel.metadata.num_warps,
        "registers": int(usage["REG"]),
        "spilled": int(usage["STACK"]) + int(usage["LOCAL"]),
        "shared": kernel.metadata.shared,
        "matrix": sorted(set(re.findall(r"\b(mma\.sync|wgmma\.mma_async|tcgen05\.mma)", ptx))),
        "async_loads": "cp.async" in ptx,
        "operands_via_shared": "ttg.local_alloc %" in kernel.asm["ttgir"],
    }


def main(capability, *cases):
    """A case is a function of this file and its arguments, as in attention,128,float16,fp8."""
    with compiling_for(int(capability)) as compiled:
        for case in cases:
            seen, (name, *arguments) = len(compiled), case.split(",")
            globals()[name](GPUS[int(capability)], *arguments)
            for kernel in list(compiled.values())[seen:]:
                print(json.dumps({"case": case, **describe(kernel)}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
