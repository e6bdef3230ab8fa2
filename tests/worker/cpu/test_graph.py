"""Replaying a recorded step, and what happens when one cannot be recorded."""

import importlib.metadata
import os
import subprocess
import sys
import sysconfig

import pytest
import torch

from minivllm.kernels.cpu import CpuKernels, native_module
from minivllm.layers.mlp import GatedMLP
from minivllm.models.llama import LlamaLayer
from minivllm.worker.cpu import model_runner as cpu_model_runner
from tests import ROOT
from tests.checkpoints import save_tiny
from tests.generation import load, our_logprobs, random_prompt


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("model"), "qwen3", num_hidden_layers=6)


def answer(llm):
    return our_logprobs(llm, random_prompt(50))[1].tolist()


def test_a_replay_runs_no_python_of_the_model(model, monkeypatch):
    eager, replaying = answer(load(model, enforce_eager=True)), load(model)
    monkeypatch.setattr(LlamaLayer, "forward", None)
    assert answer(replaying) == eager


def test_layers_share_their_buffers(model, monkeypatch):
    addresses, silu_and_mul = [], CpuKernels.silu_and_mul

    def spy(self, x):
        addresses.append(x.data_ptr())
        return silu_and_mul(self, x)

    monkeypatch.setattr(CpuKernels, "silu_and_mul", spy)
    load(model)
    assert (len(addresses), len(set(addresses))) == (6, 1)


@pytest.mark.parametrize(
    "change",
    [lambda x: x * 2, lambda x: x.half().float(), lambda x: x.t().contiguous().t().contiguous()],
    ids=["arithmetic", "cast", "copy"],
)
def test_a_torch_op_is_never_skipped(model, monkeypatch, log, change):
    forward = GatedMLP.forward
    monkeypatch.setattr(GatedMLP, "forward", lambda self, x: change(forward(self, x)))
    assert answer(load(model)) == answer(load(model, enforce_eager=True))
    assert "Running eagerly" in log.text


def test_without_the_native_build_it_runs_on_torch_and_says_so(model, monkeypatch, log):
    expected = answer(load(model))
    monkeypatch.setattr(cpu_model_runner, "native_module", lambda isa: None)
    monkeypatch.setattr(importlib.metadata, "distributions", lambda **_: [])
    assert answer(load(model)) == pytest.approx(expected, abs=1e-3)
    assert "Install a C++ compiler" in log.text


@pytest.mark.slow
def test_a_clone_that_hides_the_installed_kernels_is_named(model):
    script = "import sys, minivllm as m; m.LLM(sys.argv[1], skip_tokenizer_init=True, device='cpu')"
    # -S leaves out the hook of an editable install, so it is as after `pip install .`.
    command = sys.executable, "-S", "-c", script, model
    variables = os.environ | {"PYTHONPATH": sysconfig.get_path("purelib")}

    result = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)

    assert f"found minivllm in {ROOT} before the installed one" in result.stderr
    assert result.returncode == 0


def test_the_pool_survives_many_small_jobs_on_more_threads_than_cores():
    kernels = CpuKernels(native_module("auto"), torch.float32, 7)
    matrix, x = kernels.new_matrix(640, 8), torch.ones(1, 8)
    kernels.write_rows(matrix, 0, torch.ones(640, 8))
    assert all(kernels.linear(x * i, matrix).eq(8 * i).all() for i in range(5000))
