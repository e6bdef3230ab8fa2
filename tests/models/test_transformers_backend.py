"""transformers' own classes on our paged attention: each runs right, or is refused by name."""

import pytest
import torch
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from minivllm import SamplingParams
from minivllm.protocol.errors import ConfigError
from tests.checkpoints import save_tiny
from tests.generation import generate, load, our_logprobs, random_prompt
from tests.loading.test_loading import edit_config, edit_weights
from tests.models.families import FAMILIES, LENGTH, assert_matches

CHUNKED = {"max_num_batched_tokens": 100, "max_model_len": LENGTH}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2}
OTHERS = {
    "gpt_neox": {},  # parallel blocks, partial rotary, a renamed head
    "granite": {"logits_scaling": 0.5, "attention_multiplier": 0.4, "embedding_multiplier": 3.0},
    "cohere2": {"sliding_window": 24, "logit_scale": 0.7, "pad_token_id": 0},
    "opt": {"ffn_dim": 96, "word_embed_proj_dim": 32},  # learned positions, a nested decoder
    "phi": {},  # a head with a bias
    "olmoe": EXPERTS,
    "apertus": {},  # scalars in the checkpoint
}
# The model types of transformers 5.27 that match. Only others may be refused or skipped.
MATCHING = """
    afmoe apertus apertus1p5_text arcee aria_text axk1 beam bert bert-generation biogpt bitnet
    cohere cohere2 cohere2_moe ctrl cwm deepseek_v2 deepseek_v3 dots1 electra ernie ernie4_5
    ernie4_5_moe exaone exaone4 exaone_moe flex_olmo fuyu gemma gemma2 gemma3_text gemma3n_text
    gemma4_text gemma4_unified_text glm glm4 glm4_moe glm4_moe_lite gpt-sw3 gpt2 gpt_bigcode
    gpt_neox granite granitemoe granitemoeshared helium hunyuan_v1_dense hunyuan_v1_moe hy_v3
    hyperclovax internlm3 iquestcoder jais2 jetmoe kolibri1 laguna lfm2 llama longcat_flash mellum
    minicpm3 minicpm5_moe minimax_m2 minimax_m3_vl_text ministral ministral3 mistral mixtral
    modernbert-decoder moshi nanochat nemotron olmo olmo2 olmo3 olmoe opt persimmon phi phi3 phimoe
    qwen2 qwen2_moe qwen3 qwen3_moe roc_bert sarvam_mla seed_oss smollm3 solar_open stablelm
    starcoder2 vaultgemma youtu
""".split()  # noqa: SIM905


@pytest.mark.parametrize("name", OTHERS)
def test_it_is_chosen_for_an_architecture_that_we_lack(tmp_path, name, log):
    model = save_tiny(tmp_path, name, **OTHERS[name])
    assert_matches(load(model, **CHUNKED), model)
    assert "on the transformers backend" in log.text


@pytest.mark.parametrize("name", ["gemma2", "gemma4_text", "phi3", "gpt2"])
def test_it_can_be_asked_for(tmp_path, name, log):
    model = save_tiny(tmp_path, name, **FAMILIES[name])
    assert_matches(load(model, model_impl="transformers", **CHUNKED), model)
    assert "on the transformers backend" in log.text


def test_frequencies_do_not_follow_the_batch(tmp_path):
    model = save_tiny(tmp_path, max_position_embeddings=128)
    options = {"rope_scaling": {"type": "dynamic", "factor": 4}, "rope_theta": 500.0} | CHUNKED
    (_, ours), (_, theirs) = (
        our_logprobs(load(model, model_impl=impl, **options), random_prompt(200))
        for impl in ("vllm", "transformers")
    )
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-3)


def test_requests_share_steps_and_blocks(tmp_path):
    llm = load(save_tiny(tmp_path, "cohere2", **OTHERS["cohere2"]), max_num_batched_tokens=50)
    prompts = [random_prompt(length, length) for length in (70, 3, 41)]
    params = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True, logprobs=0)
    together = generate(llm, prompts, params)
    alone = [generate(llm, [prompt], params)[0] for prompt in prompts]
    assert alone[0].num_cached_tokens == 64
    for one, other in zip(together, alone, strict=True):
        expected = pytest.approx(other.outputs[0].cumulative_logprob, abs=1e-3)
        assert one.outputs[0].cumulative_logprob == expected


@pytest.mark.parametrize(
    "options", [{"dtype": "bfloat16"}, {"quantization": "int8"}, {"attention_backend": "reference"}]
)
def test_the_engine_options_apply(tmp_path, options):
    model, prompt = save_tiny(tmp_path, "starcoder2"), random_prompt(60)
    exact, other = (our_logprobs(load(model, **o), prompt, 1)[1][:-1] for o in ({}, options))
    assert 0 < (exact - other).abs().mean() < 0.1


def test_every_tensor_is_accounted_for(tmp_path):
    model, name = save_tiny(tmp_path, "olmoe", **EXPERTS), "model.layers.1.mlp.experts.3.up_proj"
    assert our_logprobs(load(model, load_format="dummy"), [5, 6])[1].isfinite().all()
    edit_weights(model, lambda weights: weights.pop(f"{name}.weight"))
    with pytest.raises(ConfigError, match=f"lacks {name}"):
        load(model)


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"model_type": "mamba", "architectures": ["MambaForCausalLM"]}, "Mamba.*layers"),
        ({"model_type": "bloom", "architectures": ["BloomForCausalLM"]}, "cannot be replaced"),
        ({"model_type": "bert", "architectures": ["BertLMHeadModel"]}, "not causal"),
        (
            {"model_type": "roberta", "architectures": [], "is_decoder": True, "pad_token_id": 1},
            "positions",
        ),
        ({"model_type": "ours", "architectures": ["OurModel"]}, "OurModel.*model_type 'ours'"),
        ({"architectures": ["LlamaForQuestionAnswering"]}, "not a decoder that generates"),
    ],
)
def test_what_it_cannot_run_is_refused_before_weights_load(tmp_path, fields, reason):
    edit_config(save_tiny(tmp_path), **fields)
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(ConfigError, match=f"{reason}.*a family in docs/models.md"):
        load(str(tmp_path))


def test_attention_with_an_input_that_it_lacks_is_refused(tmp_path):
    with pytest.raises(ConfigError, match=r"takes s_aux.*Leave out --model-impl"):
        load(save_tiny(tmp_path, "gpt_oss", **FAMILIES["gpt_oss"]), model_impl="transformers")


def test_a_model_that_mixes_tokens_outside_of_attention_is_refused(tmp_path, monkeypatch):
    from transformers.models.granite.modeling_granite import GraniteMLP

    model, forward = save_tiny(tmp_path, "granite"), GraniteMLP.forward
    monkeypatch.setattr(GraniteMLP, "forward", lambda self, x: forward(self, x).cumsum(1))
    with pytest.raises(ConfigError, match="outside of attention"):
        load(model)


def test_it_can_be_ruled_out(tmp_path):
    with pytest.raises(ConfigError, match=r"GraniteForCausalLM.*--model-impl vllm rules out"):
        load(save_tiny(tmp_path, "granite"), model_impl="vllm")


@pytest.mark.full
@pytest.mark.parametrize("name", MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
def test_no_decoder_of_transformers_loads_and_is_wrong(tmp_path, name):
    from transformers import AutoConfig, AutoModelForCausalLM

    from tests.checkpoints import _TINY

    small = {"pad_token_id": 0, "sliding_window": 24, "num_experts_per_tok": 2, "is_decoder": True}
    small |= dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], 8)
    small |= {"moe_intermediate_size": 32, "n_group": 1, "topk_group": 1, "ffn_dim": 96}
    small |= {"vocab_size_per_layer_input": 256, "n_shared_experts": 1, "num_kv_shared_layers": 0}
    try:
        defaults = AutoConfig.for_model(name)
        fields = {k: v for k, v in small.items() if hasattr(defaults, k)}
        if hasattr(defaults, "kv_lora_rank"):  # latent attention
            fields |= {"num_key_value_heads": 4, "qk_rope_head_dim": 16, "qk_nope_head_dim": 8}
            fields |= {"v_head_dim": 12, "first_k_dense_replace": 1}
        if name == "youtu":  # transformers overwrites that token's row while it loads
            fields["pad_token_id"] = None
        with torch.device("meta"):
            empty = AutoModelForCausalLM.from_config(AutoConfig.for_model(name, **_TINY | fields))
        assert empty.num_parameters() < 20e6, "too large"
        model = save_tiny(tmp_path, name, **fields)
        AutoModelForCausalLM.from_pretrained(model)(torch.tensor([[5, 6]]), use_cache=False)
    except Exception as error:
        if name in MATCHING:
            raise
        pytest.skip(f"transformers makes no tiny one from these fields: {str(error)[:60]}")
    try:
        llm = load(model, model_impl="transformers", max_num_batched_tokens=30, max_model_len=70)
    except ConfigError as error:
        if name in MATCHING:
            raise
        pytest.skip(f"refused: {str(error).split('run it: ')[-1].split('. Choose')[0][:200]}")
    assert_matches(llm, model, length=70)
