"""A fused layer whose parts differ in scheme, on the simulated GPU."""

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoConfig

from minivllm import SamplingParams
from minivllm.layers.linear import Linear
from tests.generation import our_logprobs, random_prompt
from tests.kernels.triton.test_model import load_triton
from tests.loading.quantized.packed_models import PACKED, library_logprobs, library_weights
from tests.lora.adapters import SCORED, assert_matches_peft, save_adapter
from tests.worker.gpu.simulate import runner_of

CASE = "modelopt-nvfp4-moe"  # q_proj and v_proj are in NVFP4, and k_proj in floats
PROMPT = random_prompt(3, vocab_size=32)
SMALL = {"max_model_len": 16, "max_num_seqs": 1, "max_num_batched_tokens": 4}
SMALL |= {"num_gpu_blocks_override": 4, "enable_prefix_caching": False}
GRAPHS = {"enforce_eager": False, "compilation_config": {"cudagraph_capture_sizes": [4]}}

pytestmark = pytest.mark.slow


def checked_logprobs(llm, case=CASE):
    tokens, ours = our_logprobs(llm, PROMPT, max_tokens=1)
    torch.testing.assert_close(ours, library_logprobs(case, tokens), rtol=0, atol=1e-3)
    return ours


@pytest.mark.parametrize(
    "offloaded", [1, *(pytest.param(n, marks=pytest.mark.full) for n in (0, 1e-5))]
)
def test_in_graphs_and_after_sleep_and_updates(offloaded):
    options = {"cpu_offload_gb": offloaded, "enable_sleep_mode": True}
    llm = load_triton(str(PACKED / CASE), **SMALL | GRAPHS | options)
    model = runner_of(llm).model
    sections = model.model.layers[0].self_attn.qkv_proj.sections
    assert [bool(section.matrix.scheme) for section in sections] == [True, False, True]
    if offloaded in (0, 1):
        assert all(section.matrix.is_offloaded == offloaded for section in sections)
    matrices = [layer.matrix for layer in model.modules() if isinstance(layer, Linear)]
    assert all(matrix.out_features for matrix in matrices if matrix.is_offloaded)
    before = checked_logprobs(llm)
    llm.sleep(level=2 if offloaded else 1)
    llm.wake_up()
    assert checked_logprobs(llm).equal(before)

    # Negating v_proj changes the output, and negating o_proj too restores it.
    weights = library_weights(PACKED / CASE)
    v, o = (f"model.layers.0.self_attn.{name}_proj.weight" for name in "vo")
    llm.update_weights({v: -weights[v]})
    assert (our_logprobs(llm, PROMPT, max_tokens=1)[1] - before)[:-1].abs().max() > 0.3
    llm.update_weights({o: -weights[o]})
    assert (our_logprobs(llm, PROMPT, max_tokens=1)[1] - before)[:-1].abs().max() < 0.15


def test_with_an_adapter(tmp_path):
    config = AutoConfig.from_pretrained(PACKED / CASE)
    del config.quantization_config
    config.save_pretrained(plain := str(tmp_path / "plain"))
    tensors = {name: t.float() for name, t in library_weights(PACKED / CASE).items()}
    save_file(tensors, f"{plain}/model.safetensors", {"format": "pt"})
    targets = ["q_proj", "k_proj", "v_proj"]
    lora = save_adapter(plain, tmp_path / "adapter", r=4, target_modules=targets)
    llm = load_triton(str(PACKED / CASE), enable_lora=True, cpu_offload_gb=1, **SMALL)
    assert_matches_peft(llm.generate(PROMPT, SCORED, lora_request=lora)[0], plain, 1e-3)


@pytest.mark.parametrize(
    ("case", "level"),
    [
        ("modelopt-mixed-moe", 1),  # it has a quantized embedding
        pytest.param("modelopt-mixed-moe", 2, marks=pytest.mark.full),
        pytest.param("mxfp4-gpt-oss-moe", 2, marks=pytest.mark.full),
        pytest.param(CASE, 2, marks=pytest.mark.full),
    ],
)
def test_captured_and_compiled(tmp_path, case, level):
    graphs = {"cudagraph_capture_sizes": [4], "cache_dir": tmp_path}
    options = {"enforce_eager": False, "compilation_config": graphs, "optimization_level": level}
    llm = load_triton(str(PACKED / case), **SMALL | options)
    assert runner_of(llm).graphs
    with runner_of(llm).gpu.forbid_syncs():
        llm.generate(PROMPT, SamplingParams(max_tokens=1))
    checked_logprobs(llm, case)
