"""The checks of experts, hybrids, LoRA, drafts, ranks and the server fail on planted faults."""

import sys

import pytest
import torch

from minivllm.kernels.gpu import GPUS
from minivllm.kernels.reference import Kernels
from minivllm.kernels.triton import quantized
from minivllm.kernels.triton.backend import TritonKernels
from minivllm.spec_decode.draft_model import DraftModelProposer
from minivllm.tools.check_gpu import (
    experts,
    generations,
    hybrid,
    lora,
    nccl,
    quantized_checks,
    server,
    speculation,
)
from minivllm.tools.check_gpu.report import Row
from minivllm.tools.check_gpu.stage import Failure, Skip
from tests.tools.check_gpu.conftest import failures, notes, spoil

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="needs Triton's interpreter")
full = pytest.mark.full


def faulty_reference(stage, **methods):
    stage.kernels = lambda: type("Faulty", (Kernels,), methods)(torch.device("cpu"), torch.bfloat16)


@pytest.mark.parametrize("scheme", quantized_checks.COMMON_SCHEMES.values())
def test_a_matmul_that_is_wrong_only_for_many_tokens_is_caught(stage, scheme):
    faulty_reference(stage, linear=lambda k, x, m: Kernels.linear(k, x, m) * (1 + len(x) / 200))
    with pytest.raises(Failure, match="33 tokens"):
        quantized_checks.check_matmuls(stage, Row("test", ""), scheme)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"route": lambda k, logits, spec: Kernels.route(k, -logits, spec)}, "chosen experts"),
        ({"experts": lambda *args: Kernels.experts(*args) * 1.05}, "error of the experts"),
    ],
)
def test_wrong_experts_are_caught(stage, fault, message):
    faulty_reference(stage, **fault)
    with pytest.raises(Failure, match=message):
        experts.ExpertLayer(stage, None, stage.kernels()).check_all(Row("test", ""))


@full
def test_a_wrong_mixture_is_caught(stage, monkeypatch):
    spoil(monkeypatch, TritonKernels, "experts", lambda out, *_: out * 0.5)
    with pytest.raises(Failure, match="Logprobs are off"):
        experts.small_mixture(stage).check(Row("test", ""))


@full
def test_wrong_recurrent_layers_are_caught(stage, monkeypatch):
    for method in ("gated_delta_rule", "selective_scan"):
        spoil(monkeypatch, TritonKernels, method, lambda out, *_: out.roll(1, -1))
    hybrid.check_recurrent_layers(stage)
    assert [note[:16] for note in failures(stage).values()] == ["Logprobs are off"] * 6


@full
def test_adapters_that_do_nothing_are_caught(stage, monkeypatch):
    monkeypatch.setattr(TritonKernels, "add_lora", lambda *_: None)
    lora.check_adapters(stage)
    assert [name.partition(": ")[2] for name in failures(stage)] == ["rank 16", "rank 8"]


@full
def test_missing_drafts_and_drafts_that_change_the_logits_are_caught(stage, monkeypatch):
    monkeypatch.setattr(speculation.RepeatingProposer, "extend", lambda *_: None)
    real = DraftModelProposer.initialize

    def initialize(self):
        real(self)
        self.runner.model.model.norm.weight.data.mul_(1.5)

    monkeypatch.setattr(DraftModelProposer, "initialize", initialize)
    speculation.check_answers(stage)
    own, rejected, bits = failures(stage).values()  # the host's drafts are sound
    assert "Logprobs are off" in own
    assert "0 of 0 draft tokens" in rejected
    assert "other bits" in bits


@pytest.fixture
def in_children(monkeypatch, tmp_path):
    """Runs some code at the start of every child process."""

    def plant(code):
        (tmp_path / "sitecustomize.py").write_text(code)
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")

    return plant


@full
def test_ranks_that_do_not_sum_are_caught(stage, in_children):
    in_children("import minivllm.kernels.collectives as c\nc.Collectives.sum = lambda *_, **k: 0")
    with pytest.raises(Failure, match="Logprobs are off"):
        nccl.check_layout(Row("test", ""), nccl.two_layers(stage), nccl.TENSOR)


# torch's kernel for symmetric memory, over gloo.
SYMMETRIC_MEMORY = """
import torch, torch.distributed as dist
from torch.distributed import _symmetric_memory
from minivllm.executor import rendezvous

check, groups = rendezvous._check_symmetric_memory, dict()
rendezvous._check_symmetric_memory = lambda config, _, places: check(config, "cuda", places)
_symmetric_memory.empty = torch.empty
_symmetric_memory.rendezvous = lambda buffer, group: groups.setdefault(group.group_name, group)

def all_reduce(buffer, local, reduce_op, group_name, out):
    dist.all_reduce(buffer.copy_(local), group=groups[group_name])
    return out.copy_({result})

library = torch.library.Library("symm_mem", "FRAGMENT")
library.impl("one_shot_all_reduce_copy_out", all_reduce, "CPU")
"""


@pytest.fixture
def two_gpus(monkeypatch):
    """The stage takes its branches for two GPUs. Its workers still find none, and use gloo."""
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "can_device_access_peer", lambda *_: True)
    monkeypatch.setattr("minivllm.tools.check_gpu.one_gpu.OneGpuLauncher", None)


@full
@pytest.mark.timeout(1200)
def test_the_rows_for_two_gpus_run(stage, in_children, two_gpus):
    in_children(SYMMETRIC_MEMORY.format(result="buffer"))
    nccl.check_ranks(stage)
    assert failures(stage) == notes(stage, "skip") == {}
    passed = notes(stage, "pass")
    assert sum(note.endswith("; two GPUs") for note in passed.values()) == 3
    assert passed["tp=2, --enable-torch-symm-mem: decode, batch 2"].endswith("x one GPU")


@full
def test_wrong_sums_in_symmetric_memory_are_caught(stage, in_children, two_gpus):
    in_children(SYMMETRIC_MEMORY.format(result="local"))
    options = nccl.TENSOR | {"enable_torch_symm_mem": True}
    with pytest.raises(Failure, match="Logprobs are off"):
        nccl.check_layout(Row("test", ""), nccl.two_layers(stage), options)


def test_symmetric_memory_is_skipped_without_peer_access(two_gpus, monkeypatch):
    monkeypatch.setattr(torch.cuda, "can_device_access_peer", lambda *_: False)
    with pytest.raises(Skip, match="read each other's memory"):
        nccl.check_layout(Row("test", ""), None, {"enable_torch_symm_mem": True})


@full
def test_a_server_with_wrong_answers_is_caught(stage, monkeypatch):
    overrides = "--hf-overrides", '{"rms_norm_eps": 1.0}'
    monkeypatch.setattr(server, "_FLAGS", server._FLAGS + overrides)
    with pytest.raises(Failure, match="Logprobs are off"):
        server.check_answers(stage, Row("test", ""))


@pytest.mark.parametrize("check", [server.check_server, nccl.check_ranks])
def test_a_missing_package_skips_the_stage_by_name(stage, monkeypatch, check):
    monkeypatch.setitem(sys.modules, "zmq", None)
    check(stage)
    last = (stage.folder / "rows").read_text().splitlines()[-1]
    assert '"skip"' in last
    assert "needs the package zmq" in last


@full
@pytest.mark.parametrize("capability", GPUS)
def test_a_fault_in_one_generations_branch_fails_that_generation(stage, monkeypatch, capability):
    real = quantized.quantize_inputs
    monkeypatch.setattr(quantized, "quantize_inputs", lambda x, *a, **k: real(-x, *a, **k))
    monkeypatch.setattr(
        "minivllm.kernels.triton.backend.triton_thin_linear", lambda out, *_: out.zero_()
    )
    generations.check_generation(stage, capability)
    expected = ["sm_90: norms, activation and matmuls"] if capability == 90 else []
    expected += [f"sm_{capability}: FP8 matmuls"] if capability >= 89 else []
    assert list(failures(stage)) == expected


@full
def test_a_step_that_is_not_moved_past_accepted_drafts_is_caught(stage, monkeypatch):
    monkeypatch.setattr(TritonKernels, "skip_accepted", lambda _, batch, *__: batch.slots * 0)
    speculation.check_answers(stage)
    names = [name.rpartition(": ")[2] for name in failures(stage)]
    assert names == ["its own drafts", "some drafts accepted", "drafts change no bit"]
