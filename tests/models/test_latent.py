"""DeepSeek-V3 and GLM-4.7-Flash: the compressed cache, and the features that change weights."""

import shutil

import pytest
import torch

from minivllm import ConfigError, RequestError
from minivllm.cli.main import main
from minivllm.loading import stored
from minivllm.protocol.cache import LATENT
from tests.generation import EXACT, load, our_logprobs, random_prompt
from tests.loading.test_loading import edit_config, edit_weights, logprobs
from tests.lora.adapters import SCORED, assert_matches_peft, run, save_adapter
from tests.models.families import LATENTS, assert_matches, save_family
from tests.models.test_experts import edit_config as remove_fields
from tests.worker.gpu.simulate import runner_of

SMALL = {"max_model_len": 64, "num_gpu_blocks_override": 64}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return {name: save_family(tmp_path_factory.mktemp(name), name) for name in LATENTS}


def test_a_token_caches_one_latent_vector_in_each_layer(saved):
    llm = load(saved["deepseek_v3"], **SMALL)
    spec = runner_of(llm).kv_cache_spec
    assert spec.groups == (LATENT,)
    assert spec.bytes_per_block == 3 * spec.block_size * (42 + 6) * 4


@pytest.mark.parametrize("model_type", ["deepseek_v3", "kimi_k2"])
def test_the_config_as_published(saved, tmp_path, model_type):
    model = str(shutil.copytree(saved["deepseek_v3"], tmp_path / "copy"))
    yarn = {"type": "yarn", "factor": 8, "original_max_position_embeddings": 128}
    remove_fields(
        model, "rope_parameters", "rope_interleave", "head_dim", "qk_head_dim",
        model_type=model_type, rope_scaling=yarn | {"mscale": 0.7, "mscale_all_dim": 1.3},
        rope_theta=5000, moe_layer_freq=1, scoring_func="sigmoid", topk_method="noaux_tc",
        auto_map={"AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM"},
    )  # fmt: skip
    assert logprobs(model) == logprobs(saved["deepseek_v3"])


def test_flash_as_published_has_no_list_of_mlp_types(tmp_path):
    model = save_family(tmp_path, "glm4_moe_lite", mlp_layer_types=None, q_lora_rank=20)
    remove_fields(model, "mlp_layer_types", "rope_interleave", "routed_scaling_factor")
    assert_matches(load(model, **SMALL), model, length=60)


@pytest.mark.parametrize("rows", [7, 50])
def test_weights_may_arrive_in_chunks_that_end_inside_a_head(saved, monkeypatch, rows):
    expected = logprobs(saved["deepseek_v3"])
    monkeypatch.setattr(stored, "CHUNK_ELEMENTS", rows * 42)
    assert logprobs(saved["deepseek_v3"]) == expected


@pytest.mark.parametrize("name", LATENTS)
def test_an_update_from_a_state_dict(saved, name):
    from transformers import AutoModelForCausalLM

    llm = load(saved[name], load_format="dummy", **SMALL)
    llm.update_weights(AutoModelForCausalLM.from_pretrained(saved[name]).state_dict())
    assert_matches(llm, saved[name], length=40)


def test_the_deepest_sleep_loses_no_weight(saved):
    llm = load(saved["deepseek_v3"], enable_sleep_mode=True, **SMALL)
    llm.sleep(level=2)
    llm.wake_up()
    assert_matches(llm, saved["deepseek_v3"], length=40)


@pytest.mark.parametrize("quantization", ["int8", "fp8"])
def test_quantized_while_loading(saved, quantization):
    """These tiny models are sensitive: int8 weights alone move their logprobs by about 0.1."""
    exact, other = (
        our_logprobs(load(saved["glm4_moe_lite"], quantization=q, **SMALL), random_prompt(60), 1)[1]
        for q in (None, quantization)
    )
    assert 0 < (exact - other)[:-1].abs().median() < {"int8": 0.25, "fp8": 0.4}[quantization]


def in_block_fp8(folder, keeps_scales):
    """As DeepSeek publishes its weights, or those weights dequantized."""

    def quantize(weights):
        for name in [name for name in weights if name.endswith(("_proj.weight", "mqa.weight"))]:
            height, width = weights[name].shape
            scales = torch.rand(-(-height // 32), -(-width // 32)) / 100 + 0.01
            spread = scales.repeat_interleave(32, 0).repeat_interleave(32, 1)[:height, :width]
            codes = (weights[name] / spread).to(torch.float8_e4m3fn)
            weights[name] = codes if keeps_scales else codes.float() * spread
            if keeps_scales:
                weights[f"{name}_scale_inv"] = scales

    torch.manual_seed(0)
    edit_weights(folder, quantize)
    if keeps_scales:
        config = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [32, 32]}
        edit_config(folder, quantization_config=config)
    return str(folder)


def test_block_fp8(saved, tmp_path):
    packed, plain = (
        in_block_fp8(shutil.copytree(saved["deepseek_v3"], tmp_path / str(keeps)), keeps)
        for keeps in (True, False)
    )
    ours, theirs = (
        our_logprobs(load(m, **SMALL, **EXACT), random_prompt(60), 1)[1] for m in (packed, plain)
    )
    assert (ours - theirs)[:-1].abs().median() < 0.01


@pytest.mark.slow
@pytest.mark.parametrize("name", LATENTS)
def test_an_adapter_on_all_of_attention_but_the_absorbed_projection(saved, tmp_path, name):
    targets = ["q_proj", "q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"]
    llm = load(saved[name], enable_lora=True, **SMALL)
    lora = save_adapter(saved[name], tmp_path / "fits", r=4, target_modules=targets)
    for result in run(llm, [lora, None], SCORED):
        assert_matches_peft(result, saved[name], tolerance=1e-3)
    lora = save_adapter(saved[name], tmp_path / "absorbed", r=4, target_modules=["kv_b_proj"])
    with pytest.raises(RequestError, match="kv_b_proj"):
        run(llm, [lora], SCORED)


@pytest.mark.slow
@pytest.mark.parametrize("name", LATENTS)
def test_verify_passes(saved, capsys, name):
    flags = "--skip-tokenizer-init --prompt-len 60 --max-tokens 4 --device cpu"
    assert main(["verify", saved[name], *flags.split()]) == 0
    assert "model.layers." in capsys.readouterr().out


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"cpu_offload_gb": 1}, marks=pytest.mark.slow),
        pytest.param({"optimization_level": 2}, marks=pytest.mark.full),
    ],
    ids=str,
)
def test_the_triton_kernels_in_graphs(tmp_path, options):
    from tests.kernels.triton.test_model import load_triton

    small = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
    model = save_family(tmp_path, "deepseek_v3", **small)
    graphs = {"cudagraph_capture_sizes": [1, 4], "cache_dir": tmp_path / "cache"}
    llm = load_triton(
        model, max_num_seqs=2, max_num_batched_tokens=4, num_gpu_blocks_override=16,
        enforce_eager=False, compilation_config=graphs, **options,
    )  # fmt: skip
    assert runner_of(llm).graphs
    assert_matches(llm, model, length=7, max_tokens=3)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"moe_layer_freq": 2}, "moe_layer_freq is 2"),
        ({"topk_method": "greedy"}, "topk_method is 'greedy'"),
        ({"scoring_func": "softmax"}, "scoring_func is 'softmax'"),
        ({"kv_lora_rank": 0}, "kv_lora_rank must be a positive integer"),
        ({"kv_lora_rank": 41}, "even kv_lora_rank, got 41"),
        ({"qk_rope_head_dim": 5}, "even head_dim, got 5"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor is 0.5"),
    ],
)
def test_what_cannot_be_served_is_refused_before_weights_load(saved, tmp_path, fields, message):
    shutil.copy(f"{saved['deepseek_v3']}/config.json", tmp_path)
    edit_config(tmp_path, **fields)
    with pytest.raises(ConfigError, match=message):
        load(str(tmp_path))
