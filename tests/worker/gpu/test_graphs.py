"""A replayed step gives what the eager one does, and the stand-in notices when it would not."""

import dataclasses
import itertools
from unittest import mock

import pytest
import torch

from minivllm import SamplingParams
from minivllm.config import CompilationConfig, CUDAGraphMode
from minivllm.layers.mlp import GatedMLP
from minivllm.models.llama import LlamaLayer, LlamaModel
from minivllm.worker.gpu.graphs import GraphSizes, StepGraphs
from minivllm.worker.gpu.simulated_device import SimulationError
from minivllm.worker.input_batch import InputBatch
from tests.generation import bits, generate, load, random_prompt
from tests.spec_decode.scripted import counts
from tests.worker.gpu.simulate import (
    PlainKernels,
    mixed_answers,
    rehearse,
    runner_of,
    save_windowed,
)

SIZES = [2, 4, 16]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_windowed(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def eager(model):
    return answers(rehearse(model, enforce_eager=True))


def answers(llm):
    params = SamplingParams(temperature=0, max_tokens=2, logprobs=1)
    alone = [generate(llm, [random_prompt(n, seed=n)], params)[0] for n in (4, 11, 16)]
    return mixed_answers(llm), [bits(result) for result in alone]


def with_graphs(model, mode="FULL_AND_PIECEWISE"):
    config = {"cudagraph_mode": mode, "cudagraph_capture_sizes": SIZES}
    return rehearse(model, compilation_config=config)


@pytest.mark.parametrize(
    ("mode", "largest_mixed"),
    [("FULL_AND_PIECEWISE", 16), ("PIECEWISE", 16), ("FULL", 16), ("FULL_DECODE_ONLY", 0)],
)
def test_replay_equals_eager_at_and_between_sizes(model, eager, monkeypatch, mode, largest_mixed):
    llm, steps, replay = with_graphs(model, mode), set(), StepGraphs.replay

    def spy(self, layout):
        hidden = replay(self, layout)
        steps.add((layout.max_query_len == 1, layout.num_tokens, hidden is not None))
        return hidden

    monkeypatch.setattr(StepGraphs, "replay", spy)
    assert answers(llm) == eager
    assert {1, 2, 3, 5} <= {tokens for is_decode, tokens, _ in steps if is_decode}
    assert {4, 11, 16, 24} <= {tokens for is_decode, tokens, _ in steps if not is_decode}
    for is_decode, tokens, was_replayed in steps:
        assert was_replayed == (is_decode or tokens <= largest_mixed)


def test_a_replay_runs_no_python_of_the_model_but_a_piecewise_attention(model, monkeypatch):
    llm, batches = with_graphs(model), []
    kernels = llm.llm_engine._core.executor.worker.runner.kernels
    attend = kernels.paged_attention

    def spy(q, cache, batch, spec):
        batches.append((len(q), len(batch.slots), batch.max_query_len))
        return attend(q, cache, batch, spec)

    monkeypatch.setattr(LlamaLayer, "forward", None)
    monkeypatch.setattr(kernels, "paged_attention", spy)
    generate(llm, [[5] * 7, [6] * 4], SamplingParams(max_tokens=3, ignore_eos=True))
    assert batches == [(11, 2, 7)] * 2  # once per layer, unpadded, and never for a decode


class UnpaddedKernels(PlainKernels):
    pads_mixed_steps = False


@pytest.mark.parametrize("kernels", [PlainKernels, UnpaddedKernels])
def test_by_default_prompts_and_drafts_replay_one_graph_if_the_backend_can(
    model, monkeypatch, kernels
):
    prompts = [[7, 8, 7, 8, 8, 7, 7], [7, 7, 7, 8]]
    params = SamplingParams(seed=0, max_tokens=8, logprobs=1, allowed_token_ids=[7, 8])
    expected = [*map(bits, generate(rehearse(model, enforce_eager=True), prompts, params))]
    llm = rehearse(
        model, kernels, speculative_config={"method": "ngram", "adaptive": False},
        compilation_config={"cudagraph_capture_sizes": [2, 24]},
    )  # fmt: skip
    runner = runner_of(llm)
    attend = mock.Mock(wraps=runner.kernels.paged_attention)
    monkeypatch.setattr(runner.kernels, "paged_attention", attend)
    with runner.gpu.forbid_syncs():
        assert [*map(bits, generate(llm, prompts, params))] == expected
    assert counts(llm)[0] > 0
    assert attend.called == (kernels is UnpaddedKernels)


@pytest.mark.parametrize("mode", ["FULL", "FULL_DECODE_ONLY", "FULL_AND_PIECEWISE"])
@pytest.mark.parametrize("decode_len", [2, 8])
def test_decode_graphs_check_the_drafts_that_attention_serves_as_decodes(
    model, monkeypatch, mode, decode_len
):
    prompts = [[7, 8, 7, 8, 8, 7, 7], [7, 7, 7, 8]]
    params = SamplingParams(seed=0, max_tokens=8, logprobs=1, allowed_token_ids=[7, 8])
    expected = [*map(bits, generate(rehearse(model, enforce_eager=True), prompts, params))]
    monkeypatch.setattr(PlainKernels, "decode_len", lambda *_: decode_len)
    llm = rehearse(
        model, max_num_seqs=2,
        speculative_config={"method": "ngram", "adaptive": False, "num_speculative_tokens": 2},
        compilation_config={"cudagraph_mode": mode, "cudagraph_capture_sizes": [2, 24]},
    )  # fmt: skip
    assert [*map(bits, generate(llm, prompts, params))] == expected
    assert counts(llm)[0] > 0
    assert runner_of(llm).graphs._sizes.decode == [2, 2 * min(decode_len, 3)]


@pytest.mark.full
def test_the_triton_kernels_replay_as_they_run(model, tmp_path):
    """Batch-invariant, so that padding changes no bit. On a card, this uses it."""

    def run(**options):
        limits = {"max_num_seqs": 4, "max_num_batched_tokens": 8, "num_gpu_blocks_override": 16}
        llm = load(
            model, device="auto", attention_backend="triton", batch_invariant=True,
            max_model_len=64, **limits, **options,
        )  # fmt: skip
        params = [SamplingParams(temperature=0, max_tokens=n, logprobs=0) for n in (2, 2, 3)]
        with llm.llm_engine._core.executor.worker.runner.gpu.forbid_syncs():
            return [bits(result) for result in generate(llm, [[3, 4], [5], [6, 7, 8]], params)]

    eager, sizes = run(enforce_eager=True), {"cudagraph_capture_sizes": [1, 4, 8]}
    assert run(compilation_config=sizes) == eager
    assert run(compilation_config=sizes | {"cache_dir": tmp_path}, optimization_level=2) == eager


def bake_in_a_number(monkeypatch):
    forward, prepare, host = LlamaModel.forward, InputBatch.prepare, {"position": 0}

    def noting(self, step):
        host["position"] = step.num_computed_tokens[0]
        return prepare(self, step)

    def from_the_host(self, batch):
        positions = batch.positions.clone()
        positions[:1].fill_(host["position"])
        return forward(self, dataclasses.replace(batch, positions=positions))

    monkeypatch.setattr(InputBatch, "prepare", noting)
    monkeypatch.setattr(LlamaModel, "forward", from_the_host)


def move_an_input(monkeypatch):
    prepare = InputBatch.prepare

    def moving(self, step):
        self._token_ids = self._token_ids.clone()
        return prepare(self, step)

    monkeypatch.setattr(InputBatch, "prepare", moving)


def leave_stale_padding(monkeypatch):
    prepare = InputBatch.prepare

    def forgetful(self, step):
        before = self._fields[-1].clone()
        layout, mapping = prepare(self, step), self._fields[-1]
        mapping.copy_(torch.where(mapping < 0, before, mapping))
        return layout

    monkeypatch.setattr(InputBatch, "prepare", forgetful)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["FULL", "PIECEWISE"])
@pytest.mark.parametrize("plant", [bake_in_a_number, move_an_input, leave_stale_padding])
def test_a_fault_that_only_graphs_suffer_from_is_caught(model, eager, monkeypatch, plant, mode):
    plant(monkeypatch)
    if mode == "FULL":
        assert answers(rehearse(model, enforce_eager=True)) == eager
    llm = with_graphs(model, mode)
    try:
        got = answers(llm)
    except RuntimeError as error:  # padding's NaN reached a request's KV
        got = str(error)
        assert "NaN" in got
    assert got != eager


def test_a_model_that_waits_for_the_device_cannot_be_captured(model, monkeypatch):
    forward = GatedMLP.forward
    monkeypatch.setattr(GatedMLP, "forward", lambda self, x: forward(self, x) * x.max().item())
    with pytest.raises(SimulationError, match="wait for the device"):
        with_graphs(model)


def test_default_sizes_hold_every_decode_batch_with_little_padding():
    for seqs, tokens in [(1, 8), (100, 2048), (256, 2048), (1024, 8192), (300, 200)]:
        sizes = GraphSizes.plan(CompilationConfig(), seqs, tokens)
        assert sizes.decode[-1] == min(seqs, tokens)
        assert sizes.mixed[-1] == min(max(512, seqs), tokens)
        assert all(b - a <= max(8, a // 4) for a, b in itertools.pairwise([0, *sizes.mixed]))


def test_sizes_that_were_asked_for_are_cut_to_what_a_step_can_be():
    asked = CompilationConfig(cudagraph_capture_sizes=[64, 3, 999])
    assert GraphSizes.plan(asked, 16, 100) == GraphSizes([3, 16], [3, 64, 100], True)
    limited = CompilationConfig(max_cudagraph_capture_size=6, cudagraph_mode=CUDAGraphMode.FULL)
    assert GraphSizes.plan(limited, 4, 100) == GraphSizes([1, 2, 4], [1, 2, 4, 6], False)
    assert GraphSizes.plan(CompilationConfig(cudagraph_mode=CUDAGraphMode.NONE), 4, 9).largest == 0
