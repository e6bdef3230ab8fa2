"""Qwen3.5 and Qwen3-Next as they are published, and with the features that change their weights."""

import json
import re
import shutil

import pytest
import torch

from minivllm import ConfigError, SamplingParams
from minivllm.cli.main import main
from tests.generation import EXACT, generate, load, our_logprobs, random_prompt
from tests.loading.test_loading import edit_config, edit_weights, logprobs
from tests.lora.adapters import SCORED, assert_matches_peft, run, save_adapter
from tests.models.families import HYBRIDS, assert_matches, save_family
from tests.spec_decode.mtp_heads import Head

VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1}
MROPE = {"mrope_interleaved": True, "mrope_section": [1, 1, 1], "partial_rotary_factor": 0.25}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return {name: save_family(tmp_path_factory.mktemp(name), name) for name in HYBRIDS}


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_5_moe"])
def test_the_published_layout(saved, tmp_path, name):
    """A nested config, M-RoPE, a vision tower, and for MoE the experts stacked."""
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    text = AutoModelForCausalLM.from_pretrained(saved[f"{name}_text"])
    text.config.rope_parameters |= MROPE
    tied = text.config.tie_word_embeddings
    config = AutoConfig.for_model(
        name, text_config=text.config, vision_config=VISION, tie_word_embeddings=tied
    )
    whole = AutoModelForImageTextToText.from_config(config).eval()
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.lm_head.load_state_dict(text.lm_head.state_dict())
    whole.save_pretrained(tmp_path, save_original_format=False)

    def check_names(weights):
        assert "model.language_model.layers.0.linear_attn.in_proj_qkv.weight" in weights
        assert any(name.startswith("model.visual.") for name in weights)
        assert ("model.language_model.layers.0.mlp.experts.down_proj" in weights) == ("moe" in name)

    edit_weights(tmp_path, check_names)
    tokens, ours = our_logprobs(load(str(tmp_path), max_model_len=128), random_prompt(90))
    with torch.no_grad():
        theirs = whole(torch.tensor([tokens])).logits[0, :-1].log_softmax(-1)
    theirs = theirs.gather(1, torch.tensor(tokens[1:])[:, None])[:, 0]
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-3)


def test_the_state_carries_a_change_far_along(tmp_path):
    """Or the tests of snapshots would pass on any state. Attention is switched off here."""
    model, tokens = save_family(tmp_path, "qwen3_5_text"), random_prompt(100)
    edit_weights(model, lambda weights: weights["model.layers.1.self_attn.o_proj.weight"].zero_())
    llm = load(model, max_model_len=128)
    first, second = (our_logprobs(llm, [t, *tokens], 1)[1][-20:-1] for t in (5, 6))
    assert (first - second).abs().max() > 1e-3


def test_layer_types_from_the_interval(tmp_path):
    types = ["linear_attention", "full_attention"] * 2
    model = save_family(tmp_path, "qwen3_next", layer_types=types)
    expected = logprobs(model)
    edit_config(model, layer_types=None, full_attention_interval=2)
    assert logprobs(model) == expected


@pytest.mark.parametrize("name", ["qwen3_5_text", "qwen3_next"])
def test_an_adapter_on_the_attention_layers_of_both_kinds(saved, tmp_path, name):
    """The rows of q_proj and of the interleaved projections are reordered on loading."""
    targets = r".*(_attn\.\w*proj\w*|shared_expert_gate)"
    lora = save_adapter(saved[name], tmp_path, r=4, target_modules=targets)
    for result in run(load(saved[name], enable_lora=True, max_model_len=64), [lora, None], SCORED):
        assert_matches_peft(result, saved[name], tolerance=1e-3)


@pytest.mark.parametrize("name", ["qwen3_5_text", "qwen3_next"])
def test_a_block_fp8_checkpoint_with_its_mtp_head(tmp_path, name):
    """As published: the gates, the convolution and the head's fc stay in floats."""
    sizes = {"head_dim": 32, "linear_key_head_dim": 32, "linear_value_head_dim": 32}
    sizes |= {"intermediate_size": 96, "moe_intermediate_size": 32}
    sizes |= {"shared_expert_intermediate_size": 32}
    exact = Head(save_family(tmp_path / "exact", name, **sizes)).save().folder
    packed, kept = str(shutil.copytree(exact, tmp_path / "packed")), []

    def quantize(weights, keeps_codes):
        for key, weight in list(weights.items()):
            if not re.search(r"proj(_qkv|_z|_qkvz)?\.weight", key):
                kept.append(key.removesuffix(".weight"))
                continue
            blocks = weight.unflatten(0, (-1, 32)).unflatten(2, (-1, 32))
            scales = blocks.abs().amax((1, 3), keepdim=True) / 448
            codes = (blocks / scales).to(torch.float8_e4m3fn)
            weights[key] = (codes if keeps_codes else codes.float() * scales).view(weight.shape)
            if keeps_codes:
                weights[f"{key}_scale_inv"] = scales[:, 0, :, 0].contiguous()

    edit_weights(exact, lambda weights: quantize(weights, False))
    edit_weights(packed, lambda weights: quantize(weights, True))
    config = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [32, 32]}
    kept = [layer for layer in kept if layer != "mtp.fc"]  # which some leave unlisted
    edit_config(packed, quantization_config=config | {"modules_to_not_convert": kept})
    assert_matches(load(packed, max_model_len=128, spec_method="mtp", **EXACT), exact, length=100)


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [{"tensor_parallel_size": 2}, {"pipeline_parallel_size": 2}])
def test_on_several_workers_with_a_prefix_hit(saved, sizes):
    """The second pipeline stage has no attention layer, and a larger state than the first."""
    llm = load(saved["qwen3_next"], max_model_len=320, **sizes)
    assert_matches(llm, saved["qwen3_next"])
    params = SamplingParams(temperature=0, max_tokens=5, logprobs=0)
    first, again = (generate(llm, [random_prompt(100, 1)], params)[0] for _ in range(2))
    assert (again.num_cached_tokens, again.outputs[0].logprobs) == (80, first.outputs[0].logprobs)
    llm.llm_engine.shutdown()


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["", "--dtype bfloat16", "-q int8", "-q fp8", "-q int4"])
def test_verify_passes_in_each_precision(saved, capsys, flags):
    flags = f"--skip-tokenizer-init --prompt-len 60 --max-tokens 4 --device cpu {flags}"
    assert main(["verify", saved["qwen3_5_text"], *flags.split()]) == 0
    assert "model.layers." in capsys.readouterr().out


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"attn_output_gate": False}, "attn_output_gate is False"),
        ({"output_gate_type": "sigmoid"}, "output_gate_type is 'sigmoid'"),
        ({"linear_num_value_heads": 5}, r"linear_num_value_heads \(5\) must be a multiple"),
        ({"linear_conv_kernel_dim": 17}, "at most 16"),
        ({"layer_types": ["sliding_attention"] * 4}, "linear_attention or full_attention"),
        ({"num_hidden_layers": 1}, "None of the model's 1 layers is full_attention"),
    ],
)
def test_a_setting_that_cannot_be_served_is_named(saved, tmp_path, fields, message):
    with open(f"{saved['qwen3_5_text']}/config.json") as file:
        (tmp_path / "config.json").write_text(json.dumps(json.load(file) | fields))
    with pytest.raises(ConfigError, match=message):
        load(str(tmp_path), load_format="dummy")


def test_qwen3_5_refuses_routing_weights_that_are_not_normalized(saved):
    """transformers ignores the field in this family, and vLLM honours it."""
    with pytest.raises(ConfigError, match="norm_topk_prob is False"):
        load(saved["qwen3_5_moe_text"], hf_overrides={"norm_topk_prob": False})


def test_a_text_classifier(saved, tmp_path):
    from transformers import AutoModelForSequenceClassification

    model = AutoModelForSequenceClassification.from_pretrained(
        saved["qwen3_5_text"], pad_token_id=0
    )
    model.save_pretrained(tmp_path)
    assert type(model).__name__ == "Qwen3_5TextForSequenceClassification"
    tokens = [5, 9, 200, 31]
    llm = load(str(tmp_path), max_model_len=64)
    (result,) = llm.classify({"prompt_token_ids": tokens}, use_tqdm=False)
    theirs = model(torch.tensor([tokens])).logits[0].softmax(-1)
    assert result.outputs.probs == pytest.approx(theirs.tolist(), abs=1e-4)
