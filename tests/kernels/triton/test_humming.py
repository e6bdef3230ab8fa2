"""humming-kernels behind the kernel interface: against a mock, or on a GPU the library itself."""

import sys
from dataclasses import replace

import pytest
import torch

from minivllm.kernels.scheme import Scheme
from minivllm.layers.linear import Embedding, Linear
from minivllm.protocol.errors import ConfigError
from minivllm.worker import selection
from tests.kernels.experts import OTHER_ACTIVATIONS, SILU, Mixture
from tests.kernels.paged import randn
from tests.kernels.triton.backend import DEVICE, triton_kernels
from tests.loading.quantized.matrices import error, name, random_rows
from tests.worker.gpu.test_gpu_options import configure

# isort: split
from minivllm.kernels.triton import humming
from tests.kernels.triton import fake_humming

BF16, W4A16 = torch.bfloat16, Scheme("int4", 128)
TAKEN = [
    W4A16,
    Scheme("int4", 32, is_ordered=True),
    Scheme("int4"),
    Scheme("int8", 64),
    Scheme("fp8"),
    Scheme("fp8", 0, quantizes_inputs=True),
    Scheme("fp8", 128, quantizes_inputs=True),
    Scheme("int8", 0, quantizes_inputs=True),
    Scheme("int4", 32, scales="float16"),
    Scheme("int8", 32, scales="float16"),
    Scheme("fp4", 32, scales="e8m0"),
    Scheme("fp4", 16, scales="e4m3"),
]
simulated = pytest.mark.skipif(DEVICE.type == "cuda", reason="counts the calls of a mock")


@pytest.fixture
def calls(monkeypatch):
    """The kind of each of the mock's matmuls."""
    if DEVICE.type == "cuda":
        pytest.importorskip("humming")
    yield fake_humming.install(monkeypatch) if DEVICE.type == "cpu" else None
    humming.find_format.cache_clear()


def with_humming(dtype=BF16, linear="humming", moe="humming", **options):
    kernels = triton_kernels(dtype, **options)
    kernels.use_libraries(linear, moe)
    return kernels


def repacked(kernels, scheme, height, width, num_experts=0):
    """The matrix and its weights. Its two halves are written in turns, in chunks of 24 rows."""
    rows, weight = random_rows(scheme, height, width)
    matrix = kernels.for_matmuls(kernels.new_matrix(height, width, scheme), 64, num_experts)
    assert matrix.is_repacked
    middle = height // 128 * 64
    for start in range(0, height, 24):
        for part in range(middle), range(middle, height):
            if chunk := part[start : start + 24]:
                kernels.write_quantized(matrix, chunk.start, rows[chunk.start : chunk.stop])
    return matrix, weight


def check_linear(kernels, scheme, height, width, *batches):
    matrix, weight = repacked(kernels, scheme, height, width)
    bias = randn(height, dtype=kernels.dtype, seed=1)
    for tokens in batches:
        x = randn(tokens, width + 16, dtype=kernels.dtype)
        ours = kernels.linear(x.to(DEVICE)[:, :width], matrix, bias.to(DEVICE))
        limit = 0.05 if scheme.quantizes_inputs and DEVICE.type == "cuda" else 0.01
        assert error(ours, x[:, :width].double() @ weight.T + bias) < limit
    rows = torch.tensor([height - 1, 3], dtype=torch.int32)  # DoRA reads rows
    assert error(kernels.embedding(rows.to(DEVICE), matrix), weight[rows]) < 0.01


def repacked_mixture(kernels, *shape, scheme=W4A16, activation=SILU, which=(0, 1)):
    mixture = Mixture(kernels, *shape, True, scheme, activation)
    for index in which:
        own = mixture.projections[index]
        sizes = own.matrix.out_features, own.matrix.in_features, mixture.experts
        mixture.projections[index] = replace(own, matrix=repacked(kernels, scheme, *sizes)[0])
    return mixture


@pytest.mark.parametrize("scheme", TAKEN, ids=name)
def test_matmuls(calls, scheme):
    check_linear(with_humming(), scheme, 256, 384, 3)


@simulated
@pytest.mark.parametrize(
    ("scheme", "outputs", "width", "dtype"),
    [
        (None, 256, 128, BF16),
        (W4A16, {"q": 224, "k": 32}, 128, BF16),
        (W4A16, 256, 192, BF16),
        (Scheme("int8"), 256, 96, BF16),
        (Scheme("int6", 16, scales="int8", block=256), 256, 256, BF16),
        (Scheme("int4", 32, scales="float16", has_offsets=True), 256, 256, BF16),
        (Scheme("fp4", 32, scales="e8m0"), 256, 128, torch.float16),
        (Scheme("fp4", 32, scales="e8m0"), 64, 128, BF16),
    ],
    ids=["floats", "parts", "groups", "width", "K-quant", "offsets", "fp16", "no room"],
)
def test_other_matrices_stay_on_triton(calls, scheme, outputs, width, dtype):
    layer = Linear(with_humming(dtype), width, outputs, bias=False)
    layer.allocate(scheme)
    layer(randn(1, width, dtype=dtype))
    assert not layer.matrix.is_repacked
    assert not calls


def test_each_flag_takes_its_own_layers_and_neither_an_embedding(calls):
    for flag in "linear", "moe":
        kernels = with_humming(**{flag: "triton"})
        matrix = kernels.new_matrix(512, 128, W4A16)
        taken = [kernels.for_matmuls(matrix, 64, experts).is_repacked for experts in (0, 2)]
        assert taken == [flag == "moe", flag == "linear"]
    (embedding := Embedding(kernels, 256, 128)).allocate(W4A16)
    assert not embedding.matrix.is_repacked


def test_an_update_that_was_cut_short_leaves_no_rows_behind(calls):
    kernels = with_humming()
    matrix, weight = repacked(kernels, W4A16, 192, 128)
    rows, _ = random_rows(W4A16, 192, 128)
    kernels.write_rows(matrix, 0, torch.ones(100, 128))
    for start in 0, 100:
        kernels.write_quantized(matrix, start, rows[start : start + 100])
    assert error(kernels.dense(matrix), weight) < 0.01


@simulated
@pytest.mark.parametrize(
    ("activation", "which"),
    [(SILU, [0, 1]), (SILU, [0]), (SILU, [1]), *((each, [0, 1]) for each in OTHER_ACTIVATIONS)],
)
def test_experts(calls, activation, which):
    """3 tokens end the mock's first range of tiles, and 4 begin its second."""
    options = {"scheme": Scheme("int4", 64), "activation": activation, "which": which}
    repacked_mixture(with_humming(), 192, 192, 3, 2, **options).check(3, 4)
    assert calls == ["indexed"] * 2 * len(which)


def test_other_ranks_experts_and_a_padding_token_spoil_nothing(calls):
    mixture = repacked_mixture(with_humming(), 256, 128, 4, 2, activation=OTHER_ACTIVATIONS[0])
    plain = Mixture(triton_kernels(BF16), 256, 128, 4, 2, True, W4A16, mixture.activation)
    x, logits = mixture.inputs(5)
    x[-1] = torch.nan
    routing = mixture.kernels.route(logits, mixture.spec)
    for is_elsewhere in routing.ids == 1, routing.ids >= 0:
        own = replace(routing, ids=routing.ids.masked_fill(is_elsewhere, -1))
        ours, theirs = (
            each.kernels.experts(x, own, *each.projections, each.activation)[:-1]
            for each in (mixture, plain)
        )
        assert (ours - theirs).norm() <= 0.02 * theirs.norm()


@pytest.mark.parametrize("flag", ["linear", "moe"])
@pytest.mark.parametrize(
    ("options", "version", "message"),
    [
        ({}, None, r"needs humming-kernels .* 'minivllm\[humming\]'"),
        ({}, "0.2.0", r"needs humming-kernels 0.1.22, .*\(0.2.0 is installed\)"),
        ({"dtype": "float32"}, None, "needs --dtype bfloat16 or float16"),
        ({"batch_invariant": True}, None, "cannot honour --batch-invariant"),
        ({"device": "cpu", "attention_backend": "auto"}, None, "is for a GPU"),
    ],
)
def test_refusals(tiny_llama, monkeypatch, flag, options, version, message):
    fake_humming.install(monkeypatch)
    sys.modules["humming"].__version__ = version
    if not version:
        monkeypatch.setitem(sys.modules, "humming", None)
    options = {"attention_backend": "triton", "dtype": "bfloat16"} | options
    with pytest.raises(ConfigError, match=f"--{flag}-backend humming {message}"):
        selection.create_runner(configure(tiny_llama, **options, **{f"{flag}_backend": "humming"}))


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", TAKEN, ids=name)
def test_matmuls_on_a_gpu(calls, scheme):
    check_linear(with_humming(), scheme, 1024, 4096, 1, 33, 700, 9000)
    if scheme.group < 128:  # gpt-oss's size, which the library's tiles do not divide
        check_linear(with_humming(), scheme, 2880, 2880, 1, 700)
    if scheme.code != "fp4":
        check_linear(with_humming(torch.float16), scheme, 1024, 4096, 1, 700)


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", [TAKEN[index] for index in (0, 6, 10, 11)], ids=name)
def test_experts_on_a_gpu_and_in_a_graph(calls, scheme):
    kernels = with_humming(num_sms=132)
    mixture = repacked_mixture(kernels, 512, 256, 32, 4, scheme=scheme)
    plain = Mixture(triton_kernels(BF16), 512, 256, 32, 4, True, scheme)
    for x, logits in map(mixture.inputs, (1, 33, 700)):
        mixture(x, logits)  # compiles
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            routing = kernels.route(logits, mixture.spec)
            out = kernels.experts(x, routing, *mixture.projections, SILU)
        logits.neg_()
        graph.replay()
        assert error(out, plain(x, logits).double()) < (0.1 if scheme.quantizes_inputs else 0.02)
