"""torch's matmuls in place of Triton's. Without a GPU, mocks make the checks of its CUDA code."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch._dynamo.utils import counters
from torch.nn import functional

from minivllm import SamplingParams
from minivllm.kernels.gpu import GPUS
from minivllm.kernels.scheme import Scheme
from minivllm.protocol.errors import ConfigError
from minivllm.worker import selection
from minivllm.worker.kernel_libraries import log_libraries
from tests.checkpoints import QWEN3_MOE, save_tiny
from tests.generation import bits, generate, random_prompt
from tests.kernels.experts import OTHER_ACTIVATIONS, SILU, Mixture
from tests.kernels.paged import randn
from tests.kernels.triton.backend import DEVICE, triton_kernels
from tests.kernels.triton.test_model import HEADS, load_triton
from tests.loading.quantized.matrices import error, random_matrix
from tests.worker.gpu.simulate import runner_of
from tests.worker.gpu.test_gpu_options import configure

# isort: split
from minivllm.kernels.triton import grouped_mm, scaled_mm

BF16 = torch.bfloat16
CHANNELS, BLOCKS = (Scheme("fp8", group, quantizes_inputs=True) for group in (0, 128))
simulated = pytest.mark.skipif(DEVICE.type == "cuda", reason="counts the calls of a mock")


@pytest.fixture
def calls(monkeypatch):
    """The number of rows in each call to a library."""
    rows, real_scaled_mm, real_grouped_mm = [], torch._scaled_mm, functional.grouped_mm

    def scaled(a, b, scale_a, scale_b, bias=None, *, out_dtype, use_fast_accum=False, out):
        (m, k), n = a.shape, b.shape[1]
        real_scaled_mm(*(x.to("meta") for x in (a, b, scale_a, scale_b)), out_dtype=out_dtype)
        assert (a.stride(), b.stride(), out.stride()) == ((k, 1), (1, k), (n, 1))
        assert (out.shape, out.dtype, k % 16, n % 16) == ((m, n), out_dtype, 0, 0)
        assert all(x.data_ptr() % 16 == 0 for x in (a, b, scale_a, scale_b, out))
        assert bias is None or bias.dtype == out_dtype
        if scale_a.shape[1] == 1:
            assert scale_a.is_contiguous()
            assert scale_b.is_contiguous()
        else:
            assert (scale_a.stride(), scale_b.stride(), m % 4) == ((1, m), (n, 1), 0)
            assert not use_fast_accum
        size = k // scale_a.shape[1]
        a = a.float() * scale_a.repeat_interleave(size, 1)
        b = b.float() * scale_b.repeat_interleave(size, 0)
        out.copy_(a @ b + (0 if bias is None else bias))
        rows.append(m)

    def grouped(a, b, *, offs):
        assert a.dtype == b.dtype == BF16
        assert offs[-1] < len(a)
        out = real_grouped_mm(a, b, offs=offs)  # on a CPU it checks strides as on a GPU
        out[offs[-1] :] = torch.nan
        rows.append(len(a))
        return out

    if DEVICE.type == "cpu":
        monkeypatch.setattr(torch, "_scaled_mm", scaled)
        monkeypatch.setattr(functional, "grouped_mm", grouped)
    return rows


def with_torch(**options):
    kernels = triton_kernels(BF16, **options)
    kernels.use_libraries("torch", "torch" if kernels.gpu.capability in (90, 100) else "triton")
    return kernels


def check_linear(kernels, scheme, height, width, tokens):
    matrix, weight = random_matrix(kernels, scheme, height, width)
    x, bias = randn(tokens, width + 16, dtype=BF16), randn(height, dtype=BF16, seed=1)
    x[:, width:] = torch.nan
    x[::2, :128] *= 8  # so that the scales differ by token and by block
    ours = kernels.linear(x.to(DEVICE)[:, :width], matrix, bias.to(DEVICE))
    assert error(ours, x[:, :width].double() @ weight.T + bias) < 0.05
    zeros = x.new_zeros(tokens, width, device=DEVICE)
    assert kernels.linear(zeros, matrix, bias.to(DEVICE)).cpu().equal(bias.expand(tokens, -1))


@simulated
@pytest.mark.parametrize(
    ("scheme", "capability", "height", "tokens", "expected"),
    [
        (CHANNELS, 89, 32, 33, [33]),
        (BLOCKS, 90, 32, 39, [36]),
        (BLOCKS, 90, 32, 3, []),
        (BLOCKS, 100, 32, 36, []),
        (CHANNELS, 90, 24, 33, []),
        (Scheme("fp8"), 90, 32, 33, []),
    ],
)
def test_fp8_matmuls(calls, scheme, capability, height, tokens, expected):
    check_linear(with_torch(capability=capability), scheme, height, 300, tokens)
    assert calls == expected * 2


@simulated
def test_no_library_is_a_default(calls):
    check_linear(triton_kernels(BF16), CHANNELS, 32, 128, 33)
    Mixture(triton_kernels(BF16), 16, 8, 3, 2, True).check(30)
    assert not calls


def test_block_scales_need_cuda_12_9(monkeypatch):
    for cuda, has_blocks in ("12.8", False), ("12.10", True), ("13.0", True):
        monkeypatch.setattr(torch.version, "cuda", cuda)
        assert (BLOCKS in scaled_mm.supported_schemes(GPUS[90], BF16)) == has_blocks


@simulated
@pytest.mark.parametrize(
    ("shape", "tokens", "expected"),
    [
        ((48, 24, 4, 2, True), 33, [67, 67]),
        ((48, 24, 4, 2, True), 3, []),
        ((48, 20, 3, 2, True), 25, []),
        ((32, 32, 3, 2, True, CHANNELS), 25, []),
        ((16, 8, 3, 2, True, None, OTHER_ACTIVATIONS[0]), 25, []),
    ],
    ids=["many", "few", "unaligned", "quantized", "biases"],
)
def test_experts(calls, shape, tokens, expected):
    Mixture(with_torch(), *shape).check(tokens)
    assert calls == expected


@simulated
def test_experts_without_a_gate(calls):
    mixture = Mixture(with_torch(), 16, 8, 3, 2, True, None, OTHER_ACTIVATIONS[2])
    for projections in mixture.projections, mixture.floats:
        projections[:] = [replace(each, bias=None) for each in projections]
    mixture.check(25)
    assert calls == [51, 51]


@simulated
def test_other_ranks_experts_and_a_padding_token_spoil_nothing(calls):
    mixture = Mixture(with_torch(), 16, 8, 4, 2, True)
    x, logits = mixture.inputs(34)
    x[-1] = torch.nan
    routing = mixture.kernels.route(logits, mixture.spec)
    routing = replace(routing, ids=routing.ids.masked_fill(routing.ids == 1, -1))
    ours, theirs = (
        kernels.experts(x, routing, *mixture.projections, SILU)[:-1]
        for kernels in (mixture.kernels, triton_kernels(BF16))
    )
    assert calls
    assert error(ours, theirs.double()) < 0.02


def test_sorting_the_pairs_needs_no_value_on_the_host(monkeypatch):
    """Tensors on the meta device have no values to read."""
    x, up, down = (torch.empty(n, 16, dtype=BF16, device="meta") for n in (40, 128, 64))
    ids = torch.empty(40, 2, dtype=torch.int32, device="meta")
    launch = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)  # not the op's fake
    arguments = torch.empty_like(x), x, ids, ids.float(), up, down, 4, "silu", True, 90
    monkeypatch.setattr(functional, "grouped_mm", spy := mock.Mock(wraps=functional.grouped_mm))
    grouped_mm.torch_grouped_experts.redispatch(launch, *arguments)
    assert spy.call_count == 2


@pytest.mark.parametrize("flag", ["linear_backend", "moe_backend"])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "cpu", "attention_backend": "auto"}, "torch is for a GPU"),
        ({"batch_invariant": True}, "torch cannot honour --batch-invariant"),
        ({"dtype": "float16"}, "torch needs .* bfloat16"),
    ],
)
def test_refusals(tiny_llama, flag, options, message):
    options = {"attention_backend": "triton", "dtype": "bfloat16", flag: "torch"} | options
    with pytest.raises(ConfigError, match=message):
        selection.create_runner(configure(tiny_llama, **options))


@simulated
@pytest.mark.parametrize(("option", "capability"), [("linear", 86), ("moe", 89), ("moe", 120)])
def test_other_generations_are_refused(option, capability):
    with pytest.raises(ConfigError, match=f"--{option}-backend torch needs compute capability"):
        triton_kernels(BF16, capability=capability).use_libraries(**{option: "torch"})


def test_the_other_kernels_of_vllm_get_a_warning(tiny_llama, log):
    config = configure(tiny_llama, moe_backend="marlin", linear_backend="triton")
    assert not config.device_config.kernel_libraries
    assert "Ignoring --moe-backend marlin" in log.text
    assert "--linear-backend" not in log.text


def test_kernel_config_chooses_libraries_too(tiny_llama, log):
    keys = {"moe_backend": "Humming", "linear_backend": "auto", "enable_flashinfer_autotune": True}
    config = configure(tiny_llama, kernel_config=keys, linear_backend="torch")
    assert (config.device_config.linear_backend, config.device_config.moe_backend) == (
        "torch",
        "humming",
    )
    assert "Ignoring enable_flashinfer_autotune of --kernel-config" in log.text
    with pytest.raises(ConfigError, match=r"--moe-backend or --kernel-config\.moe_backend"):
        configure(tiny_llama, kernel_config=keys, moe_backend="torch")


@simulated
@pytest.mark.parametrize(
    ("flag", "fields", "quantization", "counts"),
    [
        ("linear", {}, None, "0 of 0"),
        ("linear", {}, "int8", "0 of 4"),
        ("linear", {}, "fp8", "4 of 4"),
        ("moe", {}, None, "0 of 0"),
        ("moe", QWEN3_MOE, "fp8", "0 of 1"),
        ("moe", QWEN3_MOE | {"moe_intermediate_size": 32}, None, "1 of 1"),
    ],
)
def test_a_library_that_takes_nothing_gets_a_warning(
    tmp_path, log, flag, fields, quantization, counts
):
    model = save_tiny(tmp_path, **fields | HEADS | {"num_hidden_layers": 1})
    options = {"attention_backend": "triton", "dtype": "bfloat16", f"{flag}_backend": "torch"}
    config = configure(model, quantization=quantization, **options)
    log.set_level("INFO", "minivllm")
    log_libraries(selection.create_runner(config).build_model(), config)
    levels = {r.levelname for r in log.records if f"backend torch takes {counts}" in r.message}
    assert levels == {"WARNING" if counts.startswith("0") else "INFO"}


@simulated
@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{"moe_backend": "torch"}, {"linear_backend": "torch", "quantization": "fp8"}]
)
def test_a_compiled_model_in_graphs_and_after_sleep(tmp_path, calls, monkeypatch, options):
    monkeypatch.setattr(grouped_mm, "FEW_TOKENS", 0)
    monkeypatch.setattr(scaled_mm, "QUANTIZE_ABOVE", 2)  # few tokens to interpret
    fields = QWEN3_MOE | {"moe_intermediate_size": 32} if "moe_backend" in options else {}
    model = save_tiny(tmp_path / "model", **fields | HEADS | {"num_hidden_layers": 1})
    options = options | {"max_num_seqs": 1, "max_num_batched_tokens": 3, "dtype": "bfloat16"}
    options["num_gpu_blocks_override"] = 8

    def run(llm):
        calls.clear()
        with runner_of(llm).gpu.forbid_syncs():
            params = SamplingParams(temperature=0, max_tokens=1, logprobs=0)
            (result,) = generate(llm, [random_prompt(3)], params)
        assert calls
        return bits(result)

    expected = run(load_triton(model, **options))
    graphs = {"cudagraph_capture_sizes": [3], "mode": 3, "backend": "eager", "cache_dir": tmp_path}
    counters.clear()
    llm = load_triton(model, enforce_eager=False, compilation_config=graphs, **options)
    llm.sleep()
    llm.wake_up()
    assert run(llm) == expected
    assert not counters["graph_break"]


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [33, 700, 1023])
def test_on_a_gpu(tokens):
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs FP8")
    kernels = with_torch(num_sms=132)
    for scheme in CHANNELS, BLOCKS:
        check_linear(kernels, scheme, 1008, 4160, tokens)
    mixture = Mixture(kernels, 512, 192, 32, 4, True)
    mixture.check(tokens)
    x, logits = mixture.inputs(tokens)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        routing = kernels.route(logits, mixture.spec)
        out = kernels.experts(x, routing, *mixture.projections, SILU)
    logits.neg_()
    graph.replay()
    assert error(out, mixture(x, logits).double()) < 0.01
