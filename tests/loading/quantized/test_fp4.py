"""What is particular to MXFP4, NVFP4, ModelOpt and stacked experts. See test_formats.py too."""

import json
import shutil

import pytest

from minivllm import ConfigError
from minivllm.cli.main import main
from minivllm.loading.build import weight_bytes
from minivllm.loading.loader import check_headers
from tests.generation import load, our_logprobs
from tests.loading.quantized.packed_models import PACKED, library_logprobs, library_weights, on_meta
from tests.loading.quantized.test_formats import PROMPT, edited, without_its_config

GPT_OSS, MIXED = "mxfp4-gpt-oss-moe", "modelopt-mixed-moe"
STACK = "model.layers.0.mlp.experts.gate_up_proj"


@pytest.mark.parametrize("case", ["modelopt-nvfp4-moe", MIXED])
@pytest.mark.parametrize("kept", ["hf_quant_config.json", "config.json", "both, in part"])
def test_modelopt_s_settings_in_either_file(tmp_path, case, kept):
    if kept == "config.json":
        (edited(tmp_path, case) / "hf_quant_config.json").unlink()
    else:
        fields = without_its_config(tmp_path, case)
    if kept == "both, in part":  # as earlier releases wrote it
        config = json.loads((tmp_path / "config.json").read_text())
        config["quantization_config"] = {key: fields[key] for key in ("producer", "quant_algo")}
        (tmp_path / "config.json").write_text(json.dumps(config))
    assert library_weights(tmp_path)


def test_a_model_with_only_a_calibrated_kv_cache_is_not_quantized(tiny_llama, tmp_path):
    shutil.copytree(tiny_llama, tmp_path, dirs_exist_ok=True)
    fields = {"quantization": {"quant_algo": None, "kv_cache_quant_algo": "FP8"}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(fields))
    assert on_meta(tmp_path)[1].quantization is None


def test_vllm_s_names():
    for flag in "modelopt", "modelopt_fp4", "modelopt_mixed":
        assert on_meta(PACKED / MIXED, quantization=flag)
    assert on_meta(PACKED / GPT_OSS, quantization="mxfp4")
    with pytest.raises(ConfigError, match="already quantized, with modelopt"):
        on_meta(PACKED / MIXED, quantization="mxfp4")


@pytest.mark.parametrize(
    ("case", "settings", "words"),
    [
        ("modelopt-nvfp4-moe", {"quant_algo": "NVFP4_AWQ"}, "ModelOpt's NVFP4_AWQ"),
        ("modelopt-nvfp4-moe", {"group_size": 32}, "NVFP4 with group_size=32"),
        ("modelopt-nvfp4-moe", {"ignore": 3}, "malformed"),
        (MIXED, {"quantized_layers": {"lm_head": {"quant_algo": "MXFP8"}}}, "ModelOpt's MXFP8"),
        ("ct-nvfp4", {"weights.group_size": 32}, "fp4 weights in groups of 32"),
        ("ct-mxfp4", {"weights.symmetric": False}, "fp4 with symmetric=False"),
    ],
)
def test_other_schemes_are_refused_by_name(tmp_path, case, settings, words):
    with pytest.raises(ConfigError, match=words):
        on_meta(edited(tmp_path, case, settings))


def cut(name, *index):
    return lambda tensors: tensors.update({name: tensors[name][index].contiguous()})


def renamed(old, new):
    return lambda tensors: tensors.update({new: tensors.pop(old)})


@pytest.mark.parametrize(
    ("case", "change", "words"),
    [
        (GPT_OSS, cut(f"{STACK}_blocks", slice(2)), "config's 3 experts"),
        (GPT_OSS, cut(f"{STACK}_scales", ..., slice(1)), r"gate_up_proj.*U8 \[128, 1\]"),
        (GPT_OSS, lambda t: t.pop(f"{STACK}_scales"), "gpt-oss's experts in a form other"),
        ("fp8-stacked-moe", cut(f"{STACK}_scale_inv", slice(3), slice(3)), "stacked as in .*_inv"),
        ("fp8-stacked-moe", renamed(STACK, f"{STACK}.weight_packed"), "stacked as in .*_packed"),
    ],
)
def test_other_stacks_are_refused_from_their_headers(tmp_path, case, change, words):
    with pytest.raises(ConfigError, match=words):
        check_headers(*on_meta(edited(tmp_path, case, change=change)))


def test_stacks_that_are_stored_transposed(tmp_path):
    """As Qwen3-VL's FP8 checkpoints are published."""

    def transpose(tensors):
        tensors |= {name: t.mT.contiguous() for name, t in tensors.items() if t.ndim == 3}

    edited(tmp_path, "fp8-stacked-moe", change=transpose)
    with pytest.raises(ConfigError, match="the config implies"):
        library_weights(tmp_path)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(type(on_meta(tmp_path)[0]), "may_transpose_experts", True)
        assert library_weights(tmp_path)


def test_the_memory_of_gpt_oss_20b():
    sizes = {"hidden_size": 2880, "intermediate_size": 2880, "num_local_experts": 32}
    sizes |= {"num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 64}
    sizes |= {"num_hidden_layers": 24, "layer_types": None, "vocab_size": 201_088}
    config = on_meta(PACKED / GPT_OSS, hf_overrides=sizes | {"dtype": None})[1]
    assert config.dtype == "bfloat16"
    assert weight_bytes(config) / 1e9 == pytest.approx(13.8, abs=0.3)  # its files have 13.8 GB


@pytest.mark.parametrize("case", [GPT_OSS, MIXED])
def test_random_weights_and_then_floats_in_an_update(case):
    llm = load(str(PACKED / case), load_format="dummy", dtype="float32")
    random = our_logprobs(llm, PROMPT, 1)[1]
    llm.update_weights(library_weights(PACKED / case))
    loaded = our_logprobs(load(str(PACKED / case), dtype="float32"), PROMPT, 1)[1]
    misses = [
        (ours - loaded)[:-1].abs().mean() for ours in (our_logprobs(llm, PROMPT, 1)[1], random)
    ]
    assert misses[0] < 0.3 * misses[1]  # quantized again, NVFP4 gets other scales


@pytest.mark.full
@pytest.mark.parametrize("splits_experts", [False, True])
def test_a_hybrid_model_on_two_ranks(splits_experts):
    """test_sharding.py has the other cases."""
    options = {"tensor_parallel_size": 2, "enable_expert_parallel": splits_experts}
    llm = load(str(PACKED / MIXED), dtype="float32", attention_backend="reference", **options)
    tokens, ours = our_logprobs(llm, PROMPT)
    assert (ours - library_logprobs(MIXED, tokens)).abs().max() < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [
        GPT_OSS,
        MIXED,
        "modelopt-fp8-channel",
        "modelopt-nvfp4-gpt-oss-moe",
        "ct-nvfp4",
        "fp8-stacked-moe",
    ],
)
def test_verify_and_dry_run(case, capsys):
    flags = ["--skip-tokenizer-init", "--device", "cpu"]
    assert main(["verify", str(PACKED / case), *flags, "--prompt-len", "40"]) == 0
    assert "PASS" in capsys.readouterr().out
    assert main(["serve", str(PACKED / case), *flags, "--dry-run"]) == 0
