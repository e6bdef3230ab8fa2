"""gpt-oss and GLM-4.5 as they are published, and with the features that change their weights."""

import shutil

import pytest
import torch

from minivllm import ConfigError
from minivllm.cli.main import main
from tests.generation import load, our_logprobs, random_prompt
from tests.loading.test_loading import edit_config, edit_weights, logprobs
from tests.lora.adapters import SCORED, assert_matches_peft, run, save_adapter
from tests.models.families import assert_matches, save_family
from tests.models.test_experts import edit_config as remove_fields
from tests.worker.gpu.simulate import runner_of

NAMES = ["gpt_oss", "glm4_moe"]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return {name: save_family(tmp_path_factory.mktemp(name), name) for name in NAMES}


def copy_of(model, folder):
    return str(shutil.copytree(model, folder / "copy"))


def test_gpt_oss_as_published(tmp_path):
    """The experts' matrices are square, so their shapes do not tell that they are transposed."""
    model = save_family(tmp_path, "gpt_oss", intermediate_size=64)
    yarn = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "beta_fast": 32.0}
    yarn |= {"beta_slow": 1.0, "original_max_position_embeddings": 32}
    remove_fields(model, "rope_parameters", "swiglu_alpha", "layer_types", rope_scaling=yarn)

    def check_names(weights):
        assert weights["model.layers.0.mlp.experts.gate_up_proj"].shape == (7, 64, 128)
        assert weights["model.layers.0.mlp.router.bias"].shape == (7,)

    edit_weights(model, check_names)
    assert_matches(load(model, max_model_len=128), model, length=100)


def test_glm_skips_an_mtp_layer_that_it_cannot_run_and_no_other(saved, tmp_path):
    model = copy_of(saved["glm4_moe"], tmp_path)

    def add_layer(weights, index):
        assert weights["model.layers.1.mlp.gate.e_score_correction_bias"].any()
        assert "model.layers.1.mlp.experts.11.up_proj.weight" in weights
        for name in "eh_proj", "shared_head.head", "mlp.experts.0.up_proj":
            weights[f"model.layers.{index}.{name}.weight"] = torch.ones(2, 2)

    edit_weights(model, lambda weights: add_layer(weights, 3))
    assert logprobs(model) == logprobs(saved["glm4_moe"])
    edit_weights(model, lambda weights: add_layer(weights, 30))
    with pytest.raises(ConfigError, match=r"unexpected model\.layers\.30\."):
        load(model)


def test_glm_with_the_defaults_of_its_config(tmp_path):
    model = save_family(tmp_path, "glm4_moe", use_qk_norm=False)
    unset = "rope_parameters", "partial_rotary_factor", "rms_norm_eps", "use_qk_norm", "n_group"
    remove_fields(model, *unset, "topk_group", "routed_scaling_factor", "first_k_dense_replace")
    assert_matches(load(model, max_model_len=128), model, length=100)


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_an_adapter_on_attention(saved, tmp_path, name):
    targets = ["q_proj", "k_proj", "v_proj", "o_proj"]
    lora = save_adapter(saved[name], tmp_path, r=4, target_modules=targets)
    for result in run(load(saved[name], enable_lora=True, max_model_len=64), [lora, None], SCORED):
        assert_matches_peft(result, saved[name], tolerance=1e-3)


@pytest.mark.parametrize("name", NAMES)
def test_an_update_from_a_state_dict(saved, name):
    from transformers import AutoModelForCausalLM

    llm = load(saved[name], load_format="dummy", max_model_len=64)
    llm.update_weights(AutoModelForCausalLM.from_pretrained(saved[name]).state_dict())
    assert_matches(llm, saved[name], length=40)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("quantization", ["int8", "fp8"])
def test_quantized_while_loading(saved, name, quantization):
    exact, other = (
        our_logprobs(load(saved[name], quantization=q, max_model_len=64), random_prompt(60), 1)[1]
        for q in (None, quantization)
    )
    assert 0 < (exact - other)[:-1].abs().median() < {"int8": 0.1, "fp8": 0.4}[quantization]


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_verify_passes(saved, capsys, name):
    flags = "--skip-tokenizer-init --prompt-len 60 --max-tokens 4 --device cpu"
    assert main(["verify", saved[name], *flags.split()]) == 0
    assert "model.layers." in capsys.readouterr().out


@pytest.mark.full
@pytest.mark.parametrize("name", NAMES)
def test_the_triton_kernels_in_compiled_graphs(tmp_path, name):
    from tests.kernels.triton.test_model import HEADS, load_triton

    model = save_family(tmp_path, name, num_hidden_layers=2, **HEADS)
    graphs = {"cudagraph_capture_sizes": [1, 4], "cache_dir": tmp_path / "cache"}
    llm = load_triton(
        model, max_num_seqs=2, max_num_batched_tokens=4, num_gpu_blocks_override=16,
        enforce_eager=False, compilation_config=graphs, optimization_level=2,
    )  # fmt: skip
    assert runner_of(llm).graphs
    assert_matches(llm, model, length=7, max_tokens=3)


@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        ("gpt_oss", {"rope_parameters": None}, "rope_type is 'default'"),
        ("gpt_oss", {"swiglu_limit": -1}, "swiglu_limit cannot be -1"),
        ("glm4_moe", {"n_group": 5}, r"n_group \(5\) must divide its 12 experts"),
        ("glm4_moe", {"topk_group": 5}, r"topk_group \(5\)"),
        ("glm4_moe", {"num_experts_per_tok": 7}, "is 7, but it has only 6 experts to choose"),
        ("glm4_moe", {"scoring_func": "softmax"}, "scoring_func is 'softmax'"),
    ],
)
def test_what_cannot_be_served_is_refused_before_weights_load(
    saved, tmp_path, name, fields, message
):
    shutil.copy(f"{saved[name]}/config.json", tmp_path)
    edit_config(tmp_path, **fields)
    with pytest.raises(ConfigError, match=message):
        load(str(tmp_path))
