"""Each check fails on a planted fault, and the figures are computed as the docs say."""

from dataclasses import replace

import pytest
import torch

from minivllm.kernels.reference import Kernels
from minivllm.kernels.triton.backend import TritonKernels
from minivllm.loading.build import weight_bytes
from minivllm.tools.check_gpu import (
    attention_speed,
    engine_checks,
    kernel_checks,
    model_speed,
    plan,
    quantized_checks,
)
from minivllm.tools.check_gpu.checkpoint import Checkpoint
from minivllm.tools.check_gpu.report import Row
from minivllm.tools.check_gpu.roofline import Roofline
from minivllm.tools.check_gpu.stage import Failure
from minivllm.worker.gpu import graphs
from minivllm.worker.gpu.simulated_device import SimulationError
from tests.tools.check_gpu.conftest import failures, spoil

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="needs Triton's interpreter")


def attend_without_the_window(self, q, cache, batch, spec):
    return Kernels.paged_attention(self, q, cache, batch, replace(spec, window=None))


def write_nothing_past_32_bits(self, q, k, v, cos_sin, cache, batch):
    places = batch.slot_mapping * cache.data[0].numel() // cache.block_size
    is_far = places >= plan.PLANS["rehearsal"].far_element
    batch = replace(batch, slot_mapping=batch.slot_mapping.masked_fill(is_far, -1))
    return Kernels.rotate_and_cache(self, q, k, v, cos_sin, cache, batch)


@pytest.mark.parametrize(
    ("method", "fault", "caught_by"),
    [
        (None, None, None),
        ("silu_and_mul", lambda self, x: Kernels.silu_and_mul(self, x) * 1.05, "activation"),
        ("sample", lambda self, logits, rows: logits.argmax(-1).int(), "sampling"),
        ("apply_penalties", lambda self, logits, rows: None, "penalties"),
        ("paged_attention", attend_without_the_window, "window"),
        ("paged_attention", lambda self, q, *_: q * torch.nan, "attention: bfloat16"),
        ("rotate_and_cache", write_nothing_past_32_bits, "2^31"),
    ],
)
def test_the_kernel_checks_catch_a_fault(stage, monkeypatch, method, fault, caught_by):
    faulty = type("Faulty", (Kernels,), {method: fault} if method else {})
    cpu = torch.device("cpu")
    stage.backends = lambda: ["triton"]
    stage.kernels = lambda *_, dtype="bfloat16", **__: faulty(cpu, getattr(torch, dtype))

    kernel_checks.check_kernels(stage)

    found = failures(stage)
    assert any(caught_by in name for name in found) if method else not found
    assert all("The error of" in note or "differ" in note for note in found.values())


@pytest.mark.parametrize("method", [None, "linear", "embedding", "experts"])
def test_the_quantized_checks_catch_a_fault(stage, method):
    def fault(self, *args):
        return getattr(Kernels, method)(self, *args) * 1.05

    faulty = type("Faulty", (Kernels,), {method: fault} if method else {})
    stage.kernels = lambda: faulty(torch.device("cpu"), torch.bfloat16)
    quantized_checks.check_formats(stage)
    assert len(failures(stage)) == (10 if method else 0)


@pytest.fixture
def model(stage):
    return Checkpoint(stage, stage.plan.qwen)


@pytest.mark.full
def test_a_wrong_model_is_caught(model, monkeypatch):
    spoil(monkeypatch, TritonKernels, "paged_attention", lambda out, *_: out * 0.8)
    with pytest.raises(Failure, match="Logprobs are off"):
        model.check(Row("test", ""), enforce_eager=True)


@pytest.mark.full
def test_a_wait_for_the_device_is_caught(model, monkeypatch):
    spoil(monkeypatch, TritonKernels, "sample", lambda tokens, *_: tokens.cpu())
    with pytest.raises(SimulationError, match="wait for the device"):
        engine_checks.check_no_sync(model)


@pytest.mark.full
def test_a_graph_that_differs_from_eager_is_caught(model, monkeypatch):
    spoil(monkeypatch, graphs.StepGraphs, "replay", lambda x, _: x if x is None else x * 1.01)
    with pytest.raises(Failure, match="other bits than graphs"):
        engine_checks.check_invariance(model)


@pytest.mark.full
def test_bits_that_depend_on_the_batch_are_caught(model, monkeypatch):
    spoil(monkeypatch, TritonKernels, "logits", lambda out, *_: out * (1 + 1e-6 * len(out)))
    with pytest.raises(Failure, match="other bits alone"):
        engine_checks.check_invariance(model)


@pytest.mark.slow
def test_a_model_runs_in_graphs_on_the_cuda_back_end(model, monkeypatch, tmp_path):
    pytest.importorskip("cuda.bindings", reason="needs cuda-bindings")
    from tests.kernels.cuda.emulator import Emulator

    emulator = Emulator(monkeypatch, tmp_path / "emulator", "address")
    engine_checks.check_in_graphs(Row("test", ""), model, attention_backend="cuda")
    assert {grid[1] for _, grid in emulator.launches} == {1, 3}  # the captured batch sizes


@pytest.mark.parametrize(
    ("fields", "parameters"),
    [(plan.LLAMA, 8_030_261_248), (plan.QWEN, 596_049_920), (plan.EXPERTS, 30_532_122_624)],
)
def test_the_built_in_shapes_have_the_published_sizes(stage, fields, parameters):
    assert weight_bytes(stage.config(fields).model_config) == 2 * parameters


def test_ceilings_of_llama_on_a_card_of_3_tb_and_800_tflop_per_second(stage):
    stage.plan = plan.PLANS["default"]
    least_seconds = Roofline(stage, plan.LLAMA, stage.config(plan.LLAMA)).seconds
    assert 1 / least_seconds(1, 1, 1, 0) == pytest.approx(200, rel=0.01)
    assert 8192 / least_seconds(1, 8192, 1, 0) == pytest.approx(57_000, rel=0.01)

    decode, prefill = Row("test", ""), Row("test", "")
    attention_speed._Step(stage, 256, 2048, is_decode=True).describe(decode, 1e-3)
    attention_speed._Step(stage, 1, 8192, is_decode=False).describe(prefill, 1e-3)
    assert decode.share == pytest.approx(2**31 / 3e9)  # 4 KiB a token
    assert prefill.value == pytest.approx(549.8, rel=0.001)


def test_the_ceiling_of_a_mixture_counts_the_experts_that_are_chosen(stage):
    roofline = Roofline(stage, plan.EXPERTS, stage.config(plan.EXPERTS))
    assert roofline.seconds(1, 1, 1, 0) * 3e12 == pytest.approx(2 * 3.04e9, rel=0.01)
    assert roofline.seconds(1, 256, 256, 0) * 3e12 == pytest.approx(2 * 30.2e9, rel=0.01)


def test_idle_time_counts_overlapping_kernels_once():
    assert model_speed.idle_share([(8, 10), (0, 5), (1, 2), (4, 7)]) == pytest.approx(0.1)
