"""The rows of each library run against its mock, and fail when the mock is wrong or waits."""

import functools
import pkgutil
import sys
from dataclasses import replace

import pytest
import torch
from torch.nn import functional

from minivllm.kernels import flash_attn, flashinfer
from minivllm.kernels.gpu import GPUS
from minivllm.kernels.triton import chunked_delta_rule
from minivllm.tools.check_gpu import (
    attention_speed,
    engine_checks,
    fla_checks,
    flashinfer_checks,
    kernel_checks,
    matmul_libraries,
    plan,
)
from minivllm.tools.check_gpu.checkpoint import Checkpoint
from minivllm.tools.check_gpu.report import Row
from minivllm.tools.check_gpu.stage import Failure
from minivllm.worker.gpu.simulated_device import SimulationError
from tests.kernels.triton import fake_flash_attn, fake_flashinfer, fake_humming
from tests.kernels.triton.test_chunked_delta_rule import MODULE
from tests.kernels.triton.test_chunked_delta_rule import calls as fla_calls  # noqa: F401
from tests.kernels.triton.test_humming import calls as humming_calls  # noqa: F401
from tests.kernels.triton.test_libraries import calls as torch_calls  # noqa: F401
from tests.tools.check_gpu.conftest import failures, notes

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="needs Triton's interpreter")
slow, full = pytest.mark.slow, pytest.mark.full


def plant(monkeypatch, owner, name, change):
    """`change` is given the function's result, and its keywords."""
    real = getattr(owner, name)

    @functools.wraps(real)
    def wrong(*args, **keywords):
        return change(real(*args, **keywords), **keywords)

    monkeypatch.setattr(owner, name, wrong)


def run(stage, name):
    pkgutil.resolve_name(f"{plan.__package__}.{plan.STAGES[name].function}")(stage)


def assert_verdicts(stage, is_wrong, count):
    """`count` rows compare results. All of them pass, or else all fail by their comparison."""
    passed = [name for name in notes(stage, "pass") if not name.endswith("loads")]
    assert notes(stage, "skip") == {}
    for note in failures(stage).values():
        assert note.startswith(("The error of", "Logprobs are off"))
    assert (len(passed), len(failures(stage))) == ((0, count) if is_wrong else (count, 0))


@pytest.mark.parametrize(
    ("check", "package", "extra"),
    [
        (matmul_libraries.check_humming, "humming", "humming"),
        (matmul_libraries.check_humming_fp8, "humming", "humming"),
        (matmul_libraries.check_humming_experts, "humming", "humming"),
        (fla_checks.check_fla, MODULE, "fla"),
        (flashinfer_checks.check_flashinfer, "flashinfer", "flashinfer"),
        (flashinfer_checks.check_fp8_cache, "flashinfer", "flashinfer"),
    ],
)
def test_a_missing_library_is_skipped_with_its_command(stage, monkeypatch, check, package, extra):
    monkeypatch.setitem(sys.modules, package, None)
    check(stage)
    (note,) = notes(stage, "skip").values()
    assert f"pip install 'minivllm[{extra}]'" in note
    assert notes(stage, "pass") == failures(stage) == {}


# torch's matmuls


@full
@pytest.mark.parametrize("is_wrong", [False, True])
def test_torchs_matmuls(stage, monkeypatch, torch_calls, is_wrong):  # noqa: F811
    if is_wrong:
        plant(monkeypatch, torch, "_scaled_mm", lambda _, /, out, **__: out.neg_())
        plant(monkeypatch, functional, "grouped_mm", lambda out, **_: 2 * out)
    stage.plan = replace(stage.plan, scaled_mm_schemes=plan.PLANS["default"].scaled_mm_schemes)
    matmul_libraries.check_torch(stage)
    assert_verdicts(stage, is_wrong, 8)
    if not is_wrong:
        passed = notes(stage, "pass")
        for name in "linear-backend torch: FP8 in blocks", "moe-backend torch: bf16":
            assert passed[f"--{name}, batch 4"].endswith("x Triton, below the flag's threshold")
            assert passed[f"--{name}, batch 37"].endswith("x Triton")


def test_a_gpu_that_cannot_run_them_is_skipped(stage):
    stage.simulated_spec = GPUS[80]
    matmul_libraries.check_torch(stage)
    assert ["needs compute capability" in x for x in notes(stage, "skip").values()] == [True] * 2


def test_triton_is_never_taken_for_the_library(stage):
    stage.simulated_spec = replace(GPUS[100], num_sms=2)  # torch has no scales in blocks there
    stage.plan = replace(stage.plan, library_tokens=[4])
    library = matmul_libraries.SCALED_MM
    matmul_libraries.sweep(stage, library, matmul_libraries.Projections, "FP8 in blocks")
    assert [*notes(stage, "skip").values()] == ["the flag leaves this to Triton"]


@full
def test_an_engine_that_never_calls_the_library_is_caught(stage):
    matmul_libraries.SCALED_MM.check_model(stage, "", lambda: Checkpoint(stage, stage.plan.qwen))
    assert [*failures(stage).values()] == ["The engine never called the library."]


@pytest.mark.parametrize("layer", [matmul_libraries.Projections, matmul_libraries.ExpertLayer])
def test_the_library_and_triton_get_the_same_weights_and_inputs(stage, layer):
    first, second = (layer(stage, None, stage.kernels()) for _ in range(2))
    torch.testing.assert_close(first.launch(2), second.launch(2), rtol=0, atol=0)


@full
@pytest.mark.parametrize("quantization", ["fp8", "int4"])
def test_the_references_have_the_weights_that_the_engine_quantizes(stage, quantization):
    row = Row("test", "")
    checkpoint = matmul_libraries.small_mixture(stage, quantization)
    checkpoint.check(row, dtype="float32", enforce_eager=True)
    assert row.value < 1e-4


# Humming


@pytest.fixture
def with_humming(stage, humming_calls):  # noqa: F811
    """The library takes panels of 64 outputs, and whole groups of 128 inputs."""
    sizes = dict.fromkeys(["hidden_size", "intermediate_size"], 128) | {"head_dim": 64}
    models = {name: getattr(stage.plan, name) | sizes for name in ("llama", "qwen", "experts")}
    models["experts"]["moe_intermediate_size"] = 128
    stage.plan = replace(stage.plan, library_tokens=[3], **models)


@full
@pytest.mark.parametrize("is_wrong", [False, True])
@pytest.mark.parametrize(("name", "rows"), [("humming", 3), ("humming-fp8", 3), ("humming-moe", 4)])
def test_humming(stage, monkeypatch, with_humming, is_wrong, name, rows):
    if is_wrong:
        plant(monkeypatch, fake_humming, "_dequantized", lambda weights: weights.roll(1, 0))
    run(stage, name)
    assert_verdicts(stage, is_wrong, rows)


def test_weights_that_humming_repacks_wrongly_are_caught(stage, monkeypatch, with_humming):
    """The reference must not read them back from the library."""
    library, layer = matmul_libraries.HUMMING, matmul_libraries.Projections
    matmul_libraries.sweep(stage, library, layer, "W4A16")
    assert not failures(stage)
    plant(monkeypatch, fake_humming, "_transform", lambda x: {k: x[k].flip(0) for k in x})
    monkeypatch.setattr(
        sys.modules["humming"], "transform_humming_tensors", fake_humming._transform
    )
    matmul_libraries.sweep(stage, library, layer, "W4A16")
    assert [note[:12] for note in failures(stage).values()] == ["The error of"]


# flash-linear-attention


@pytest.fixture
def fla(stage, monkeypatch, fla_calls):  # noqa: F811
    monkeypatch.setattr(chunked_delta_rule, "LEAST_TOKENS", 8)
    return sys.modules[MODULE]


@full
@pytest.mark.parametrize("is_wrong", [False, True])
def test_flash_linear_attention(stage, monkeypatch, fla, is_wrong):
    if is_wrong:
        plant(monkeypatch, fla, "chunk_gated_delta_rule", lambda out, **_: (-out[0], out[1]))
    fla_checks.check_delta_rule(stage)
    assert_verdicts(stage, is_wrong, 5)


def test_a_wrong_final_state_is_caught(stage, monkeypatch, fla):
    plant(monkeypatch, fla, "chunk_gated_delta_rule", lambda out, **_: (out[0], 1.05 * out[1]))
    layer = fla_checks.DeltaRuleLayer(stage, stage.kernels(**fla_checks.FLA.options))
    with pytest.raises(Failure, match="error of the states"):
        layer.check(Row("test", ""), [8])


def test_a_rehearsal_does_not_tune_it(stage, fla):
    fla_checks.check_fla(stage)
    assert [note[:11] for note in notes(stage, "skip").values()] == ["needs a GPU"]


@slow
def test_transformers_does_not_check_it_with_itself(stage, monkeypatch):
    """transformers wraps its plain torch in a function that prefers the library."""
    from transformers.models.qwen3_5 import modeling_qwen3_5

    plant(monkeypatch, modeling_qwen3_5, "torch_chunk_gated_delta_rule", lambda *_, **__: 1 / 0)
    Checkpoint(stage, stage.plan.delta_net).check(Row("test", ""), enforce_eager=True)


# FlashInfer

WRAPPER = fake_flashinfer.BatchPrefillWithPagedKVCacheWrapper


@pytest.fixture
def with_flashinfer(stage, monkeypatch):
    monkeypatch.setitem(sys.modules, "flashinfer", fake_flashinfer)
    monkeypatch.setattr(flashinfer, "_check_device", lambda device: None)
    monkeypatch.setenv("FLASHINFER_NVCC", sys.executable)
    models = {name: getattr(stage.plan, name) | {"head_dim": 64} for name in ("llama", "qwen")}
    stage.plan = replace(stage.plan, **models)


@pytest.mark.parametrize("is_wrong", [False, pytest.param(True, marks=full)])
@pytest.mark.parametrize(("name", "checks"), [("flashinfer", 4), ("flashinfer-fp8", 1)])
def test_flashinfer(stage, monkeypatch, with_flashinfer, is_wrong, name, checks):
    if is_wrong:
        plant(monkeypatch, WRAPPER, "run", lambda out, /, **_: out.neg_())
    run(stage, name)

    assert notes(stage, "skip") == {}
    assert len(failures(stage)) == (checks if is_wrong else 0)
    assert all(x.startswith(("The error of att", "Logprobs")) for x in failures(stage).values())
    for step in "decode 2 x 20", "prefill 12":
        note = notes(stage, "pass")[f"flashinfer: {step}"]
        assert "x Triton" in note
        assert "the host plans a step in" in note


@full
def test_a_plan_that_waits_for_the_device_is_caught(stage, monkeypatch, with_flashinfer):
    plant(monkeypatch, WRAPPER, "plan", lambda *_, **__: torch.zeros(1).tolist())
    with pytest.raises(SimulationError, match="wait for the device"):
        engine_checks.check_in_graphs(
            Row("test", ""), Checkpoint(stage, stage.plan.qwen), attention_backend="flashinfer"
        )


def test_flashinfer_is_skipped_without_a_compiler(stage, monkeypatch, with_flashinfer):
    monkeypatch.delenv("FLASHINFER_NVCC")
    monkeypatch.setenv("CUDA_HOME", str(stage.folder))
    monkeypatch.setitem(sys.modules, "flashinfer_jit_cache", None)
    flashinfer_checks.check_flashinfer(stage)
    assert ["nvcc" in note for note in notes(stage, "skip").values()] == [True]


# FlashAttention


@pytest.fixture
def with_flash_attn(stage, monkeypatch):
    if torch.__version__ < (2, 13):
        pytest.skip("needs torch 2.13")
    monkeypatch.setattr(flash_attn, "_check_device", lambda device: None)
    assert stage.loads("flash_attn", "flash_attn")
    with fake_flash_attn.installed():
        yield


def test_the_kernels_stage_checks_flash_attn(stage, monkeypatch, with_flash_attn):
    real = flash_attn.varlen.varlen_attn

    def without_the_window(*args, window_size, **options):
        return real(*args, window_size=(-1, window_size[1]), **options)

    monkeypatch.setattr(flash_attn.varlen, "varlen_attn", without_the_window)
    stage.backends = lambda: ["flash_attn"]
    kernel_checks.check_kernels(stage)
    assert list(failures(stage)) == ["flash_attn attention: window"]


def test_the_attention_stage_times_flash_attn_beside_triton(stage, with_flash_attn):
    attention_speed.measure_attention(stage)
    assert not failures(stage)
    for step in "decode 2 x 20", "prefill 12":
        assert "x Triton; " in notes(stage, "pass")[f"flash_attn: {step}"]


@pytest.mark.parametrize("is_wrong", [False, pytest.param(True, marks=full)])
def test_the_engine_stage_runs_flash_attn(stage, monkeypatch, with_flash_attn, is_wrong):
    if is_wrong:
        plant(monkeypatch, flash_attn.varlen, "varlen_attn", lambda out, **_: -out)
    engine_checks.check_backend(stage, Checkpoint(stage, stage.plan.qwen), "flash_attn")
    assert_verdicts(stage, is_wrong, 1)
