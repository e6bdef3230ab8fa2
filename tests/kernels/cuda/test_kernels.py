"""The CUDA kernels' results: in the emulator under sanitizers, and on a card if there is one."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("cuda.bindings", reason="needs cuda-bindings")

from minivllm import ConfigError
from minivllm.kernels.cuda import attention
from minivllm.kernels.cuda.backend import CudaKernels
from minivllm.kernels.gpu import GPUS
from minivllm.kernels.types import AttentionSpec, ForwardBatch, KVCache
from tests.kernels.cuda.emulator import Emulator, KernelFault
from tests.kernels.paged import ints
from tests.kernels.triton.prefilled import assert_step_matches

CPU = torch.device("cpu")
F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
SMALL = AttentionSpec(num_heads=4, num_kv_heads=2, head_dim=32, scale=0.3)
SINGLE_PASS, PARTITIONED = ["decode_single_pass"], ["decode_partitioned", "merge_partitions"]
CASES = {  # dtype, KV type, block size, layer
    "fp32": (F32, "auto", 16, SMALL),
    "bf16, Llama's heads": (BF16, "auto", 16, AttentionSpec(4, 1, 128, 0.1)),
    "fp16, window": (F16, "auto", 16, AttentionSpec(2, 2, 64, 0.2, window=150)),
    "soft cap, odd sizes": (F32, "auto", 5, AttentionSpec(3, 1, 24, 0.5, soft_cap=2.0)),
    "head size 256": (BF16, "auto", 32, AttentionSpec(1, 1, 256, 0.1)),
    "e4m3, a group in two blocks": (BF16, "fp8", 16, AttentionSpec(10, 1, 16, 0.4)),
    "e5m2": (F16, "fp8_e5m2", 16, replace(SMALL, head_dim=8)),
}
LENGTHS = [300, 1, 129]


@pytest.fixture
def emulate(monkeypatch, tmp_path_factory):
    if torch.cuda.is_available():
        pytest.skip("the emulator's tests need Triton's interpreter, which is off with a card")

    def start(sanitizer, edit=None):
        return Emulator(monkeypatch, tmp_path_factory.mktemp("emulator"), sanitizer, edit)

    return start


def decode(monkeypatch, case, path, gpu=GPUS[90], device=CPU, lengths=LENGTHS):
    dtype, kv_cache_dtype, block_size, spec = CASES[case]
    if path is SINGLE_PASS:  # as if the batch filled the card
        monkeypatch.setattr(attention, "_MAX_PARTITIONS", 1)
    kernels = CudaKernels(device, dtype, gpu, kv_cache_dtype=kv_cache_dtype)
    assert_step_matches(kernels, spec, lengths, [1] * len(lengths), block_size, padding=1)


@pytest.mark.parametrize(
    ("case", "sanitizer"),
    [*((case, "address") for case in CASES), ("fp32", "thread"), ("fp16, window", "thread")],
)
def test_matches_the_reference_in_the_emulator(emulate, monkeypatch, case, sanitizer):
    emulator = emulate(sanitizer)
    decode(monkeypatch, case, PARTITIONED)
    decode(monkeypatch, case, SINGLE_PASS)
    assert [kernel for kernel, _ in emulator.launches] == PARTITIONED + SINGLE_PASS


@pytest.mark.gpu
@pytest.mark.parametrize("path", [SINGLE_PASS, PARTITIONED], ids=["single pass", "partitioned"])
@pytest.mark.parametrize("case", CASES)
def test_matches_the_reference_on_a_card(monkeypatch, case, path):
    major, minor = torch.cuda.get_device_capability()
    gpu = replace(GPUS[90], capability=10 * major + minor)
    decode(monkeypatch, case, path, gpu, torch.device("cuda"), [*LENGTHS, 20_000])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sanitizer", "edit", "error", "message"),
    [
        ("thread", ("  __syncthreads();", ""), KernelFault, "data race"),
        ("address", ("end - a.window", "end - a.window - 16"), KernelFault, "AddressSanitizer"),
        ("address", ("team, end - 1)", "team, end)"), AssertionError, "nan"),
        ("address", ("[first + p] - peak", "[first] - peak"), AssertionError, "not close"),
    ],
    ids=["no barrier", "reads a freed block", "reads past the end", "wrong merge"],
)
def test_a_planted_fault_is_caught(emulate, monkeypatch, sanitizer, edit, error, message):
    emulate(sanitizer, edit)
    with pytest.raises(error, match=message):
        decode(monkeypatch, "fp16, window", PARTITIONED, lengths=[300])


def test_a_grid_that_is_too_small_is_caught(emulate, monkeypatch):
    emulator = emulate("address")
    launch = emulator.cuLaunchKernel
    emulator.cuLaunchKernel = lambda f, x, y, z, *rest: launch(f, x, y, 1, *rest)
    with pytest.raises(AssertionError, match="nan"):
        decode(monkeypatch, "fp16, window", PARTITIONED, lengths=[300])


@pytest.mark.parametrize("kv_cache_dtype", ["fp8", "fp8_e5m2"])
def test_every_fp8_number_is_read_exactly(emulate, kv_cache_dtype):
    emulate("address")
    kernels = CudaKernels(CPU, F32, GPUS[80], kv_cache_dtype=kv_cache_dtype)
    data = torch.zeros(1, 2, 1, 1, 256, dtype=torch.uint8)
    data[0, 1, 0, 0] = torch.arange(256)  # attention over one key returns its value
    data = data.view(kernels.kv_dtype)
    batch = ForwardBatch(*map(ints, ([0], [0], [0, 1], [1], [0], [[[0]]], [[0]])), 1)

    out = kernels.paged_attention(
        torch.ones(1, 1, 256), KVCache(data, 1, 0), batch, AttentionSpec(1, 1, 256, 1.0)
    )

    expected = data[0, 1, 0, 0].float()
    assert torch.equal(out[0, 0][expected.isfinite()], expected[expected.isfinite()])


@pytest.mark.parametrize(
    ("num_seqs", "context", "window", "grid"),
    [
        (256, 131072, None, (8, 256, 1)),
        (32, 131072, None, (8, 32, 5)),
        (1, 131072, None, (8, 1, 64)),
        (1, 131072, 512, (8, 1, 4)),
        (1, 128, None, (8, 1, 1)),
    ],
)
def test_the_grid_follows_from_shapes_alone(emulate, monkeypatch, num_seqs, context, window, grid):
    grids = []
    module = SimpleNamespace(launch=lambda kernel, grid, *_: grids.append(grid))
    monkeypatch.setattr(attention, "load", lambda *_: module)
    zeros, table = ints([0] * num_seqs), ints([[[0] * (context // 16)]])
    batch = ForwardBatch(zeros, zeros, ints([0] * (num_seqs + 1)), zeros, zeros, table, zeros, 1)
    q, cache = torch.empty(num_seqs, 32, 128), KVCache(torch.empty(1, 2, 16, 8, 128), 16, 0)
    spec = AttentionSpec(32, 8, 128, 1.0, window)

    CudaKernels(CPU, F32, GPUS[90]).paged_attention(q, cache, batch, spec)

    assert grids[0] == grid


def test_a_step_with_a_prompt_goes_to_triton(emulate):
    emulator = emulate("address")
    kernels = CudaKernels(CPU, F32, replace(GPUS[90], num_sms=1))
    assert_step_matches(kernels, SMALL, [20, 9], [1, 5], 16)
    assert emulator.launches == []


def test_refusals(emulate):
    with pytest.raises(ConfigError, match="not batch-invariant"):
        CudaKernels(CPU, BF16, GPUS[90], batch_invariant=True)
    kernels = CudaKernels(CPU, BF16, GPUS[90])
    for head_dim in (20, 512):
        with pytest.raises(ConfigError, match=f"multiple of 8, up to 256.*is {head_dim}"):
            kernels.check_attention(replace(SMALL, head_dim=head_dim), 16)
    with pytest.raises(ConfigError, match="cuda has no attention sinks"):
        kernels.check_attention(replace(SMALL, sinks=torch.zeros(SMALL.num_heads)), 16)
    with pytest.raises(ConfigError, match="only on a CUDA device"):
        kernels.check_attention(SMALL, 16)
