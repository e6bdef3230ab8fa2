"""The families and the transformers backend on the GPU's runner and the Triton kernels."""

import pytest
import torch

from minivllm.protocol.errors import ConfigError
from tests.checkpoints import save_tiny
from tests.generation import load, our_logprobs, random_prompt
from tests.kernels.triton.backend import DEVICE
from tests.models.families import FAMILIES, HYBRIDS, LATENTS, LENGTH, assert_matches, save_family
from tests.models.test_transformers_backend import OTHERS
from tests.worker.gpu.simulate import rehearse, runner_of

ON_A_CARD = {
    "device": "cuda",
    "max_model_len": LENGTH,
    "max_num_batched_tokens": 96,
    "max_num_seqs": 4,
    "num_gpu_blocks_override": 128,
    "compilation_config": {"cudagraph_capture_sizes": [4, 96]},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma2", pytest.param("gpt2", marks=pytest.mark.full)])
def test_the_triton_kernels_serve_each_new_layer(tmp_path, name):
    model = save_family(tmp_path, name, num_attention_heads=2, num_key_value_heads=1)
    options = {"max_model_len": 32, "max_num_batched_tokens": 16, "max_num_seqs": 2}
    llm = load(model, attention_backend="triton", device=DEVICE.type, enforce_eager=True, **options)
    assert_matches(llm, model, length=30, max_tokens=2)


@pytest.mark.parametrize(
    "options",
    [{}, pytest.param({"optimization_level": 2}, marks=pytest.mark.full)],
    ids=["graphs", "compiled"],
)
def test_the_transformers_back_end_replays(tmp_path, options):
    model = save_tiny(tmp_path, "granite", **OTHERS["granite"])
    llm = rehearse(model, **options)
    assert runner_of(llm).graphs
    assert_matches(llm, model, length=60)


def test_one_that_waits_for_the_device_runs_eagerly(tmp_path):
    model = save_tiny(tmp_path, "olmoe", **OTHERS["olmoe"])
    assert runner_of(rehearse(model)).graphs is None
    with pytest.raises(ConfigError, match="neither in CUDA graphs"):
        rehearse(model, optimization_level=2)
    with pytest.raises(ConfigError, match="cannot honour --batch-invariant"):
        rehearse(model, batch_invariant=True)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "name", ["gemma2", "gemma3_text", "phi3", "gpt2", "cohere2", "olmoe", *HYBRIDS, *LATENTS]
)
def test_on_a_card_with_graphs(tmp_path, name):
    model = save_tiny(tmp_path, name, **(FAMILIES | OTHERS)[name])
    llm = load(model, **ON_A_CARD)
    assert (runner_of(llm).graphs is None) == (name == "olmoe")
    assert_matches(llm, model)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["gemma2", "gpt2", "cohere2", "qwen3_5_text"])
def test_on_a_card_in_bf16(tmp_path, name):
    model, prompt = save_tiny(tmp_path, name, **(FAMILIES | OTHERS)[name]), random_prompt(150)
    _, exact = our_logprobs(load(model, attention_backend="reference"), prompt, 1)
    _, ours = our_logprobs(load(model, dtype="bfloat16", **ON_A_CARD), prompt, 1)
    assert torch.mean((ours - exact)[:-1].abs()) < 0.1
