"""A checkpoint either loads whole and right, or is refused by name."""

import json
import math
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from minivllm import SamplingParams
from minivllm.protocol.errors import ConfigError
from tests.checkpoints import save_tiny
from tests.generation import generate, load, our_logprobs, random_prompt
from tests.models.test_against_transformers import LLAMA3

UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture
def model(tmp_path):
    return save_tiny(tmp_path)


def edit_config(model, **fields):
    path = Path(model, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def edit_weights(model, edit):
    path = Path(model, "model.safetensors")
    weights = {name: tensor.clone() for name, tensor in load_file(path).items()}
    edit(weights)
    save_file(weights, path)


def logprobs(model, **options):
    return our_logprobs(load(model, **options), random_prompt(200))[1].tolist()


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda w: w.pop(UP), f"lacks {UP}"),
        (lambda w: w.pop("lm_head.weight"), "lacks lm_head.weight"),
        (lambda w: w.update({"model.extra": torch.ones(1)}), "unexpected model.extra"),
        (lambda w: w.update({UP: w[UP][1:]}), rf"{UP} has the shape \[111, 64\]"),
        (lambda w: w.update({UP: w[UP].to(torch.int8)}), f"{UP} is stored as I8"),
    ],
)
def test_every_tensor_is_accounted_for(model, edit, message):
    edit_weights(model, edit)
    with pytest.raises(ConfigError, match=message):
        load(model)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"architectures": ["MambaForCausalLM"]}, "MambaForCausalLM.*a family in docs"),
        ({"rope_parameters": {"rope_type": "spiral"}}, "'spiral' is not supported"),
        ({"rope_parameters": {"rope_type": "llama3"}}, "low_freq_factor"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_act": "mish"}, "hidden_act is 'mish'"),
        ({"quantization_config": {"quant_method": "hqq"}}, "hqq"),
        ({"num_key_value_heads": 3}, "multiple"),
        ({"hidden_size": "64"}, "hidden_size"),
        ({"tie_word_embeddings": True}, "they differ"),
    ],
)
def test_a_setting_that_is_not_implemented_is_named(model, fields, message):
    edit_config(model, **fields)
    with pytest.raises(ConfigError, match=message):
        load(model)


@pytest.mark.parametrize("keep", [0, 5, 300, -1])
def test_a_truncated_file_is_named(model, keep):
    path = Path(model, "model.safetensors")
    path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(ConfigError, match=r"model\.safetensors is truncated.*download it again"):
        load(model)


def test_a_missing_shard_is_named(tmp_path):
    shard = sorted(Path(save_tiny(tmp_path, shard_size="100KB")).glob("*.safetensors"))[1]
    shard.unlink()
    with pytest.raises(ConfigError, match=shard.name):
        load(str(tmp_path))


def test_only_dummy_needs_no_weights(model):
    Path(model, "model.safetensors").unlink()
    with pytest.raises(ConfigError, match="has no weights"):
        load(model)
    values = logprobs(model, load_format="dummy")
    assert all(map(math.isfinite, values))
    assert len(set(values)) > 100


def test_redundant_tensors_change_nothing(tmp_path):
    model = save_tiny(tmp_path, tie_word_embeddings=True)
    before = logprobs(model)
    frequencies = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)}
    edit_weights(
        model,
        lambda w: w.update(
            frequencies, **{"lm_head.weight": w["model.embed_tokens.weight"].clone()}
        ),
    )
    assert logprobs(model) == before


def test_every_spelling_of_the_rotary_settings_is_the_same(model):
    plain = logprobs(model)
    scaling = {k: v for k, v in LLAMA3.items() if k != "rope_theta"}
    overridden = logprobs(model, hf_overrides={"rope_parameters": LLAMA3})
    assert overridden != plain
    assert logprobs(model, rope_scaling=scaling, rope_theta=5000.0) == overridden

    scaling["type"] = scaling.pop("rope_type")
    edit_config(model, rope_parameters=None, rope_scaling=scaling, rope_theta=5000.0)
    assert logprobs(model) == overridden


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_request_that_meets_nan_fails_alone_and_leaves_no_trace(model, dtype):
    edit_weights(model, lambda w: w["model.embed_tokens.weight"][0].fill_(torch.nan))
    llm = load(model, dtype=dtype, enable_prefix_caching=False)
    params = SamplingParams(temperature=0, max_tokens=20, logit_bias={0: -100}, ignore_eos=True)
    good = random_prompt(7)
    (alone,) = generate(llm, [good], params)

    bad, beside = generate(llm, [[0] * 60, good], params)
    (after,) = generate(llm, [good], params)  # on the blocks that the bad one filled with NaN

    assert (bad.outputs[0].finish_reason, list(bad.outputs[0].token_ids)) == ("error", [])
    assert "NaN" in bad.outputs[0].stop_reason
    assert alone.outputs[0].token_ids == beside.outputs[0].token_ids == after.outputs[0].token_ids


def test_a_matrix_of_zeros_is_named_but_rows_of_zeros_are_not(model, log):
    edit_weights(model, lambda weights: weights[UP][:-1].zero_())
    load(model)
    assert "only zeros" not in log.text
    edit_weights(model, lambda weights: weights[UP].zero_())
    load(model)
    assert f"only zeros in {UP}." in log.text
