"""Whole models on the Triton kernels, through LLM."""

import random
from unittest import mock

import pytest
import torch

from minivllm import SamplingParams
from minivllm.tools.check_gpu.speculation import REPEATING
from minivllm.worker.gpu import cascade
from minivllm.worker.gpu.simulated_device import SimulatedDevice
from tests.checkpoints import save_tiny
from tests.generation import bits, generate, load, our_logprobs, random_prompt, their_logprobs
from tests.kernels.triton.backend import DEVICE, plant
from tests.spec_decode.scripted import counts
from tests.worker.gpu.simulate import save_hybrid

# isort: split
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction, create_function_from_signature

from minivllm.kernels.triton import activation, attention

WINDOWS = {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 1}  # few programs to interpret
RESULTS = ("out_ptr", "ids_ptr", "logprobs_ptr", "ranks_ptr", "log_sums_ptr")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {
        name: save_tiny(tmp_path_factory.mktemp(name), name, **HEADS, **fields)
        for name, fields in [("llama", {}), ("qwen3", WINDOWS)]
    }


def load_triton(model, **options):
    options = {"max_model_len": 64, "enforce_eager": True, "dtype": "float32"} | options
    return load(model, attention_backend="triton", device=DEVICE.type, **options)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", pytest.param("qwen3", marks=pytest.mark.full)])
def test_logprobs_match_transformers(models, name):
    llm = load_triton(models[name], max_num_batched_tokens=16, max_num_seqs=4)
    tokens, ours = our_logprobs(llm, random_prompt(21), max_tokens=3)
    torch.testing.assert_close(ours, their_logprobs(models[name], tokens), rtol=0, atol=1e-4)


@pytest.mark.slow
@pytest.mark.skipif(DEVICE.type == "cuda", reason="only a simulated replay calls the launcher")
def test_a_check_of_a_few_drafts_launches_no_prefill_tile(models, monkeypatch):
    llm = load_triton(
        models["llama"], enforce_eager=False, max_num_seqs=2, speculative_config=REPEATING,
        compilation_config={"cudagraph_capture_sizes": [8]}, num_gpu_blocks_override=8,
    )  # fmt: skip
    monkeypatch.setattr(attention, "_attention", kernel := mock.MagicMock())
    monkeypatch.setattr(attention, "_merge", mock.MagicMock())
    launch = kernel.__getitem__.return_value
    launch.side_effect = lambda out, *_, **__: out.zero_()
    generate(llm, [[5], [6]], SamplingParams(seed=0, max_tokens=7, ignore_eos=True))
    assert counts(llm)[0] >= 6
    assert {call.args[7] for call in launch.call_args_list} == {-1}  # `skipped` of the short tile


def test_a_seeded_request_has_the_same_bits_alone_and_among_others(models):
    llm = load_triton(models["qwen3"], batch_invariant=True, enable_prefix_caching=False)
    options = {"top_p": 0.9, "repetition_penalty": 1.2, "logprobs": 2, "ignore_eos": True}
    prompt, params = random_prompt(11), SamplingParams(seed=7, max_tokens=2, **options)
    other = SamplingParams(temperature=0, max_tokens=2)
    (alone,) = generate(llm, [prompt], params)
    assert bits(generate(llm, [random_prompt(3, 1), prompt], [other, params])[1]) == bits(alone)


def variants_met_only_while_serving(model, monkeypatch, prefix=(), **options):
    """Nothing runs: each launch is reduced to the key under which Triton keeps its binary."""
    if DEVICE.type == "cuda":
        pytest.skip("reads launches from the interpreter")
    backend, binders, keys = triton.compiler.make_backend(GPUTarget("cuda", 90, 32)), {}, set()

    def note(self, *args, grid, warmup, **kwargs):
        if self not in binders:
            jitted = JITFunction(self.fn, **self.kwargs)
            binders[self] = create_function_from_signature(jitted.signature, jitted.params, backend)
        arguments, specialization, launch_options = binders[self](*args, **kwargs)
        keys.add((self.fn.__name__, str(specialization), str(launch_options)))
        for name in RESULTS:
            if arguments.get(name) is not None:
                arguments[name].zero_()

    monkeypatch.setattr(InterpretedFunction, "run", note)
    monkeypatch.setattr(SimulatedDevice, "dry_run", lambda self, run: [run(), 0][1])
    llm = load_triton(model, dtype="bfloat16", max_model_len=600, **options)
    at_start = set(keys)
    keys.clear()

    rng = random.Random(0)
    for size in (1, 1, 2, 3, 16, 17):
        prompts = [random_prompt(rng.choice([1, 2, 16, 33, 290]), i) for i in range(size)]
        prompts = [[*prefix, *prompt] for prompt in prompts]
        params = [
            SamplingParams(
                temperature=rng.choice([0, 1]),
                top_k=rng.choice([0, 1, 16]),
                presence_penalty=rng.choice([0, 1]),
                logprobs=rng.choice([None, 0, 1, 15, 16]),
                prompt_logprobs=rng.choice([None, None, 1]),
                max_tokens=rng.randrange(1, 9),
            )
            for _ in prompts
        ]
        generate(llm, prompts, params)
    assert len({name for name, _, _ in keys}) >= 14
    assert any(name == "_add_prefixes" for name, _, _ in keys) == bool(prefix)
    return {name for name, _, _ in keys - at_start}


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{}, {"enforce_eager": False}, {"batch_invariant": True}, {"speculative_config": REPEATING}],
    ids=["eager", "graphs", "batch-invariant", "drafts"],
)
def test_serving_compiles_nothing(models, monkeypatch, options):
    assert variants_met_only_while_serving(models["qwen3"], monkeypatch, **options) == set()


@pytest.mark.slow
def test_serving_a_hybrid_compiles_nothing(tmp_path, monkeypatch):
    assert variants_met_only_while_serving(save_hybrid(tmp_path), monkeypatch) == set()


def test_cascade_attention_compiles_nothing(models, monkeypatch):
    monkeypatch.setattr(cascade, "LEAST_SAVED_BYTES", 1)
    assert variants_met_only_while_serving(models["qwen3"], monkeypatch, [7] * 256) == set()


def test_the_check_catches_a_kernel_that_is_specialised_on_the_batch(models, monkeypatch, tmp_path):
    plant(monkeypatch, tmp_path, activation, "_silu_and_mul", '["tokens"]', "[]")
    assert variants_met_only_while_serving(models["qwen3"], monkeypatch) == {"_silu_and_mul"}
