"""Mistral 3's text half, around each of its text models. Its FP8 is in loading/quantized."""

import copy
import shutil

import pytest
import torch

from minivllm import ConfigError, EngineArgs
from minivllm.cli.main import main
from minivllm.loading.loader import float_tensors
from tests.checkpoints import save_tiny
from tests.generation import load, our_logprobs, random_prompt
from tests.loading.test_loading import edit_config, edit_weights
from tests.lora.adapters import SCORED, assert_matches_peft, run, save_adapter
from tests.models.families import LATENT, MINISTRAL3, assert_matches, save_family
from tests.worker.gpu.simulate import rehearse, runner_of

VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
VISION |= {"num_attention_heads": 1, "head_dim": 8, "model_type": "pixtral"}


def save_whole(folder, text_type, tied=False):
    """All get Ministral 3's rotary settings, whose query scaling `mistral` must ignore."""
    import transformers

    fields = copy.deepcopy(MINISTRAL3) | {"sliding_window": None, "tie_word_embeddings": tied}
    if text_type == "mistral4":  # no Auto class builds it, and it takes no unstacked experts
        source = save_tiny(folder / "text", "deepseek_v3", **LATENT | fields)
        edit_config(source, model_type=text_type)
        text = transformers.Mistral4ForCausalLM.from_pretrained(source)
        for stack in (p.data for p in text.parameters() if p.ndim == 3):
            stack.normal_(0, 1.5 / stack.shape[-1] ** 0.5)
    else:
        text = transformers.AutoModelForCausalLM.from_pretrained(
            save_tiny(folder / "text", text_type, **fields)
        )
    config = transformers.Mistral3Config(
        text_config=text.config, vision_config=dict(VISION), tie_word_embeddings=tied
    )
    whole = transformers.Mistral3ForConditionalGeneration(config).eval()
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.lm_head.load_state_dict(text.lm_head.state_dict())
    whole.save_pretrained(folder)
    if text_type == "mistral4":  # it is trained without the correction that transformers adds
        for layer in whole.model.language_model.layers:
            layer.self_attn.scaling = layer.self_attn.qk_head_dim**-0.5
    return whole


@pytest.mark.parametrize(
    ("text_type", "tied"), [("ministral3", True), ("mistral", False), ("mistral4", False)]
)
def test_the_published_layout(tmp_path, text_type, tied):
    whole = save_whole(tmp_path, text_type, tied)

    def check_names(weights):
        assert "language_model.model.layers.0.self_attn.o_proj.weight" in weights
        assert any(name.startswith("vision_tower.") for name in weights)

    edit_weights(tmp_path, check_names)
    overrides = {"text_config": {"max_position_embeddings": 128}}  # which must keep the type
    llm = load(str(tmp_path), model_impl="minivllm", max_model_len=128, hf_overrides=overrides)
    tokens, ours = our_logprobs(llm, random_prompt(100))
    with torch.no_grad():
        theirs = whole(torch.tensor([tokens])).logits[0, :-1].log_softmax(-1)
    torch.testing.assert_close(ours, theirs[range(len(ours)), tokens[1:]], rtol=0, atol=1e-3)


def test_mistral4_saved_without_its_tower_gives_the_same_bits(tmp_path):
    import transformers

    whole = save_whole(tmp_path / "whole", "mistral4")
    text = transformers.Mistral4ForCausalLM(whole.config.text_config)
    text.model, text.lm_head = whole.model.language_model, whole.lm_head
    text.save_pretrained(tmp_path / "alone")
    alone, nested = (
        our_logprobs(load(str(tmp_path / name), max_model_len=64), random_prompt(50))[1]
        for name in ("alone", "whole")
    )
    assert torch.equal(alone, nested)


def test_mistral4_in_fp8_with_one_scale_for_each_stacked_expert(tmp_path):
    def quantize(weights, keeps_codes):
        stacks = [name for name in weights if weights[name].ndim == 3]
        assert len(stacks) == 4
        for name in stacks:
            scales = torch.linspace(0.01, 0.02, len(weights[name]))[:, None, None]
            codes = (weights[name] / scales).to(torch.float8_e4m3fn)
            weights[name] = codes if keeps_codes else codes.float() * scales
            if keeps_codes:
                weights[f"{name}_scale_inv"] = scales
                weights[f"{name}_activation_scale"] = torch.ones(len(scales))

    save_whole(tmp_path / "exact", "mistral4")
    exact, packed = (
        str(tmp_path / "exact"),
        str(shutil.copytree(tmp_path / "exact", tmp_path / "fp8")),
    )
    edit_weights(exact, lambda weights: quantize(weights, False))
    edit_weights(packed, lambda weights: quantize(weights, True))
    config = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
    kept = ["self_attn", "shared_experts", "layers.0"]
    edit_config(packed, quantization_config=config | {"modules_to_not_convert": kept})
    # The C++ kernels would quantize the inputs of the FP8 experts.
    options = {"max_model_len": 64, "attention_backend": "reference"}
    ours, theirs = (
        our_logprobs(load(model, **options), random_prompt(50))[1] for model in (packed, exact)
    )
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-3)
    config = EngineArgs(packed, skip_tokenizer_init=True).create_engine_config().model_config
    assert "language_model.model.layers.2.mlp.experts.11.up_proj.weight" in dict(
        float_tensors(config)
    )


@pytest.mark.parametrize("overrides", [{}, {"text_config": {"num_hidden_layers": 1}}])
def test_another_text_model_is_refused(tmp_path, overrides):
    (tmp_path / "config.json").write_text("{}")
    text = {"model_type": "qwen2", "vocab_size": 256}
    edit_config(tmp_path, model_type="mistral3", text_config=text)
    with pytest.raises(ConfigError, match="text model is 'qwen2'"):
        load(str(tmp_path), hf_overrides=overrides)


def test_an_override_cannot_drop_the_query_scaling(tmp_path):
    with pytest.raises(ConfigError, match="lack llama_4_scaling_beta"):
        load(save_family(tmp_path, "ministral3"), rope_scaling={"type": "linear", "factor": 2})


@pytest.mark.slow
def test_an_adapter(tmp_path):
    model = save_family(tmp_path / "model", "ministral3")
    lora = save_adapter(model, tmp_path / "lora", r=4, target_modules="all-linear")
    for result in run(load(model, enable_lora=True, max_model_len=64), [lora, None], SCORED):
        assert_matches_peft(result, model, tolerance=1e-3)


@pytest.mark.slow
def test_it_replays_on_a_simulated_gpu(tmp_path):
    model = save_family(tmp_path, "ministral3")
    llm = rehearse(model)
    assert runner_of(llm).graphs
    assert_matches(llm, model, length=60)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text_type", "flags"), [("ministral3", ""), ("ministral3", "-q int8"), ("mistral4", "")]
)
def test_verify_passes(tmp_path, capsys, text_type, flags):
    save_whole(tmp_path, text_type)
    flags = f"--skip-tokenizer-init --prompt-len 60 --max-tokens 4 --device cpu {flags}"
    assert main(["verify", str(tmp_path), *flags.split()]) == 0
    assert "model.layers." in capsys.readouterr().out
