"""humming-kernels itself, without a GPU, if it is installed.

Its Python runs as it is, for each generation of GPU. Its repacking kernel is built for the CPU
from its own source, and NVRTC compiles its matmuls. Only their results are left to a GPU.
"""

import contextlib
import ctypes
import functools
import inspect
import json
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from minivllm.kernels.quantized import FP8, unpack
from minivllm.kernels.scheme import Scheme
from tests.kernels.paged import randn
from tests.kernels.triton.backend import DEVICE
from tests.kernels.triton.test_humming import BF16, TAKEN, W4A16, repacked, with_humming
from tests.loading.quantized.matrices import name, random_rows

# isort: split
from minivllm.kernels.triton import experts, humming, humming_experts

pytestmark = [
    pytest.mark.full,
    pytest.mark.skipif(DEVICE.type == "cuda", reason="test_humming.py runs the real kernels"),
]
# The SMs, the threads and KiB of shared memory for each, and the MiB of L2.
GPUS = {
    80: ("A100", 108, 2048, 163, 40),
    86: ("A10", 72, 1536, 99, 6),
    89: ("L40S", 142, 1536, 99, 96),
    90: ("H100", 132, 2048, 227, 50),
    100: ("B200", 148, 2048, 227, 126),
    120: ("RTX 5090", 170, 1536, 99, 96),
}
# A block's threads run one after the other, twice. The first pass fills its shared memory.
REPACK_ON_A_CPU = """
#include <cassert>
#define __device__
#define __global__
#define __forceinline__
#define __shared__ static
#define __syncthreads()
struct uint2; struct uint4;
static struct { unsigned x, y, z; } threadIdx, blockIdx, gridDim, blockDim{32};
unsigned long __cvta_generic_to_shared(void *);
#include <humming/utils/base.cuh>
#include <humming/kernel/process.cuh>
extern "C" void run(uint32_t *in, uint32_t *out, uint32_t *zeros, int e, int n, int k, int mode) {
  gridDim = {n / 64u, (k + 63) / 64u, unsigned(e)};
  for (unsigned block = 0; block < gridDim.x * gridDim.y * e; block++)
    for (int turn = 0; turn < 64; turn++) {
      blockIdx = {block / e % gridDim.x, block / e / gridDim.x, block % e};
      threadIdx.x = turn % 32;
      KERNEL(in, out, zeros, n, k, n, k, mode);
    }
}
"""


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    library, folder = pytest.importorskip("humming"), tmp_path_factory.mktemp("humming")
    (folder / "humming/utils").mkdir(parents=True)
    for header in "cuda.h", "humming/utils/all.cuh":
        (folder / header).touch()
    (folder / "repack.cpp").write_text(REPACK_ON_A_CPU)

    @functools.cache
    def build(kernel):
        output = folder / f"{build.cache_info().currsize}.so"
        includes = [f"-I{folder}", f"-I{Path(library.__file__).parent / 'include'}"]
        flags = ["-std=c++17", "-O1", "-shared", "-fPIC", f"-DKERNEL={''.join(kernel.split())}"]
        subprocess.run(["g++", *flags, *includes, folder / "repack.cpp", "-o", output], check=True)
        return ctypes.CDLL(output).run

    return build


@pytest.fixture
def library(capability, build, monkeypatch, tmp_path):
    """The library, made to see a GPU of this capability."""
    import humming as library
    from humming import device, ops, tune
    from humming.config import config
    from humming.jit.runtime import KernelRuntime
    from humming.kernel.repack_weight import RepackWeightKernel
    from humming.ops import weight

    title, sms, threads, shared, l2 = GPUS[capability]
    info = SimpleNamespace(
        index=0, name=title, is_ppu=False, sm_version=capability, sm_major=capability // 10,
        sm_count=sms, max_threads_per_block=1024, max_threads_per_sm=threads,
        max_registers_per_sm=65536, max_smem_size=shared << 10, default_smem_size=48 << 10,
        l2_cache_size=l2 << 20, l2_cache_size_mb=l2, memory_bandwidth_gbps=2000.0,
        tensorcore_tops=dict.fromkeys(["float16", "bfloat16", "float8e4m3", "int8"], 500.0),
    )  # fmt: skip
    monkeypatch.setattr(device.DeviceInfo, "__new__", lambda *_: device.current_device)
    monkeypatch.setattr(device.DeviceInfo, "_get_value", lambda _: info)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "device", lambda _: contextlib.nullcontext())
    monkeypatch.setattr(torch.Tensor, "cuda", lambda tensor: tensor)
    monkeypatch.setattr(KernelRuntime, "_instances", {})
    monkeypatch.setattr(config, "_cuda_compiler_version", lambda _: (13, 0))
    for folder in "CACHE", "TMP":
        monkeypatch.setenv(f"HUMMING_{folder}_DIR", str(tmp_path))

    def launch(self, inputs, outputs, zero_point, interleave_mode, **padded):
        assert not any(padded.values())
        tensors = [
            ctypes.c_void_p(x is not None and x.data_ptr()) for x in (inputs, outputs, zero_point)
        ]
        count, height, words = inputs.shape
        sizes = count, height, words * 32 // self.weight_bits
        build(self.kernel_expr)(*tensors, *sizes, interleave_mode)

    def repack(inputs, outputs, *options):
        inputs = inputs.as_subclass(type("OnAGpu", (torch.Tensor,), {"is_cuda": True}))
        return real_repack(inputs, outputs, *options).as_subclass(torch.Tensor)

    def unpacked(words, bits, dtype):
        return unpack(words.flatten(0, -2), bits).unflatten(0, words.shape[:-1]).to(dtype)

    def floats(codes, exponent_bits, mantissa_bits, is_signed):
        exponents, mantissas = codes >> mantissa_bits, codes % (1 << mantissa_bits)
        signs, exponents = exponents >> exponent_bits, exponents % (1 << exponent_bits)
        powers = (exponents.clamp(min=1) + 1 - (1 << exponent_bits - 1)).exp2()
        return (1 - 2 * signs) * ((exponents > 0) + mantissas / (1 << mantissa_bits)) * powers

    def to_signed(words, source, target, inplace):
        assert (source, target) == ("uint8", "int8")
        return (words.view(torch.uint8) - 128).view(torch.int32)

    real_repack = weight._repack_weight_op.__wrapped__
    monkeypatch.setattr(RepackWeightKernel, "prepare", lambda _: None)
    monkeypatch.setattr(RepackWeightKernel, "__call__", launch)
    monkeypatch.setattr(weight, "_repack_weight_op", repack)
    # These three work on single codes, so torch can say what they do.
    monkeypatch.setattr(ops, "unpack_weight", unpacked)
    monkeypatch.setattr(ops, "dequant_weight", floats)
    monkeypatch.setattr(ops, "convert_weight", to_signed)
    yield library
    humming.find_format.cache_clear()
    tune._get_heuristics_config.cache_clear()


def in_its_schema(own, height):
    """The tensors of a whole matrix, as the library would have read them from a checkpoint."""
    rows, _ = random_rows(own.scheme, height, own.width)
    if not own.num_experts:
        return own.pack(own.convert(rows))
    each = [
        own.pack(own.convert(rows[at : at + own.height])) for at in range(0, height, own.height)
    ]
    return {key: torch.stack([tensors[key] for tensors in each]) for key in each[0]}


@pytest.mark.parametrize("capability", GPUS)
@pytest.mark.parametrize("scheme", TAKEN, ids=name)
@pytest.mark.parametrize(("num_experts", "dtype"), [(0, BF16), (3, BF16), (0, torch.float16)])
def test_the_buffer_is_its_repacking_of_the_same_weights(library, scheme, num_experts, dtype):
    """The second shape needs padding on both sides."""
    kernels = with_humming(BF16 if scheme.code == "fp4" else dtype)
    for height, width in (256, 256), (448, 384 if scheme.group == 128 else 192):
        matrix, weight = repacked(kernels, scheme, height * max(num_experts, 1), width, num_experts)
        own = kernels.humming.format(matrix)
        tensors = in_its_schema(own, len(weight))
        if scheme.is_ordered:
            weight = weight[:, random_rows(scheme, *weight.shape)[0].order]
        # Each weight is exact, but for the rounding of its scale to 8 bits.
        theirs = own.schema.dequant_tensors(tensors).flatten(0, -2)
        torch.testing.assert_close(theirs.double(), weight, rtol=2**-8, atol=0)

        stored = own.tensors(matrix.data)
        expected = library.transform.transform_humming_tensors(own.config, tensors)
        assert stored.keys() == expected.keys()
        for key, tensor in expected.items():
            assert (stored[key].shape, stored[key].dtype) == (tensor.shape, tensor.dtype)
            size = None if key == "weight" else tensor.shape[-1] * height // own.config.shape_n
            ours, theirs = (x[..., :size].view(torch.uint8) for x in (stored[key], tensor))
            assert ours.equal(theirs), key


@pytest.mark.parametrize("capability", [86, 90])
@pytest.mark.parametrize("scheme", [W4A16, TAKEN[6], TAKEN[7], TAKEN[11]], ids=name)
def test_our_calls_bind_to_its_launcher(library, capability, scheme, monkeypatch):
    kernels, calls = with_humming(), []
    (dense, _), (stack, _) = (repacked(kernels, scheme, 768, 128, count) for count in (0, 3))

    def record(function, result=None):
        def call(**keywords):
            calls.append(SimpleNamespace(**inspect.signature(function).bind(**keywords).arguments))
            return result and result(keywords["inputs"])

        monkeypatch.setattr(library.ops, function.__name__, call)

    record(library.ops.humming_gemm)
    record(library.ops.process_input, lambda x: (x.to(FP8), x[:, :1].float(), x[:, :1].float()))
    x, locks = randn(5, 128, dtype=BF16), kernels.humming.locks
    kernels.linear(x, dense)
    lists, counts = torch.zeros(3, 5, dtype=torch.int32), torch.zeros(3, dtype=torch.int32)
    fields = humming.format_fields(stack)
    humming_experts.humming_grouped_linear(
        x.new_empty(10, 256), x, stack.data, locks, lists, counts, *fields
    )

    quantizes = scheme.quantizes_inputs and (scheme.code == "int8" or capability >= 89)
    assert len(calls) == (4 if quantizes else 2)
    if quantizes:
        assert calls[0].quant_group_size == (scheme.group or None)
    first, last = calls[quantizes], calls[-1]
    for call, kind, count in (first, "dense", 0), (last, "indexed", 3):
        assert json.loads(call.compute_config) == {"gemm_type": kind}
        assert json.loads(call.layer_config)["num_experts"] == count
        assert call.locks is locks
        assert (call.zero_point is not None) == (scheme == W4A16)
        assert (call.weight_scale_2 is not None) == scheme.has_blocks
    assert (last.top_k, last.valid_shape_m, last.outputs.shape) == (2, 10, (10, 256))


@pytest.mark.parametrize("capability", GPUS)
def test_the_list_of_pairs_is_the_one_that_the_library_makes(library):
    from humming.testing.data import generate_moe_tensors

    own = humming.Format(W4A16, 5, 256, 128, BF16, DEVICE)
    table = library.tune.get_heuristics_config(own.config, gemm_type="indexed")
    for low, high, kernel in table:  # the launcher takes the kernel with low < pairs <= high
        assert own.tile_rows(low + 1) == own.tile_rows(high) == kernel["block_shape"][0] <= 256
    for tokens in 1, 40, 700:
        ids, rows = randn(tokens, 5).topk(2).indices.int(), own.tile_rows(2 * tokens)
        lists, counts = ids.new_empty(5, tokens), ids.new_empty(5)
        experts.triton_list_pairs(lists, counts, ids)
        pairs, owners, length = humming_experts.tile_pairs(lists, counts, ids.numel(), rows)
        theirs = generate_moe_tensors(ids, 5, "indexed", rows)[2:]
        ours = pairs[:length], owners[: length // rows], length[0]
        assert all(map(torch.equal, ours, theirs))


# Llama-3.1-8B's down_proj, Qwen3-30B-A3B's experts and gpt-oss's, and sizes that need padding.
SHAPES = [(0, 4096, 14336), (128, 1536, 2048), (32, 2880, 2880), (0, 576, 192), (4, 192, 384)]


def tuned_kernels(library, scheme, shape, dtype=BF16):
    """The keywords of each kernel that the first matmul would compile."""
    own = humming.Format(scheme, *shape, dtype, DEVICE)
    texts = own.config.to_str(), own._compute, own._tuning[0]
    layer, compute, table = library.kernel.humming.HummingKernel._resolve_configs(*texts)
    kernels = {str(kernel): layer | compute | kernel for _, _, kernel in table}
    return [{k: v for k, v in each.items() if k != "num_sms"} for each in kernels.values()]


@pytest.fixture
def kernel_class(library, monkeypatch):
    from humming.kernel import humming as module

    monkeypatch.setattr(module, "_cuda_compiler_version", lambda _: (13, 0))
    monkeypatch.setattr(module.HummingKernel, "register_kernel", lambda _: None)
    return module.HummingKernel


@pytest.mark.parametrize("capability", GPUS)
@pytest.mark.parametrize("scheme", TAKEN, ids=name)
def test_every_kernel_passes_the_librarys_checks(library, kernel_class, scheme, monkeypatch):
    monkeypatch.setattr(kernel_class, "prepare", lambda _: None)
    cases = [(shape, BF16) for shape in SHAPES if shape[2] % max(scheme.group, 1) == 0]
    for shape, dtype in cases + [(SHAPES[0], torch.float16)] * (scheme.code != "fp4"):
        for keywords in tuned_kernels(library, scheme, shape, dtype):
            size = kernel_class(**keywords).estimated_smem_size
            assert size <= library.device.current_device.max_smem_size


@pytest.mark.parametrize(
    ("capability", "scheme"),
    [(each, W4A16) for each in GPUS if each != 90] + [(90, scheme) for scheme in TAKEN],
    ids=lambda value: name(value) if isinstance(value, Scheme) else None,
)
def test_nvrtc_compiles_the_kernels_for_few_and_for_many_tokens(library, kernel_class, scheme):
    try:
        library.utils.cuda.filter_cuda_paths(required_headers=["nvrtc.h", "cuda/std/cstdint"])
    except RuntimeError:
        pytest.skip("needs CUDA's headers: pip install 'minivllm[humming]'")
    for shape, index in (SHAPES[0], 0), (SHAPES[1 if scheme.group == 128 else 2], -1):
        kernel = kernel_class(**tuned_kernels(library, scheme, shape)[index])
        assert Path(kernel.kernel_filename).read_bytes().startswith(b"\x7fELF")
