"""Options are honoured or refused by name."""

import json
from pathlib import Path

import msgspec
import numpy as np
import pytest
import torch

from minivllm import SamplingParams
from minivllm.config import (
    AsyncEngineArgs,
    CompilationConfig,
    CompilationMode,
    EngineArgs,
    VllmConfig,
)
from minivllm.config.options.option import flag, is_switched_on, options_of
from minivllm.protocol.errors import ConfigError, RequestError


@pytest.fixture
def model(tmp_path):
    config = {
        "vocab_size": 9,
        "max_position_embeddings": 64,
        "eos_token_id": 2,
        "dtype": "bfloat16",
    }
    generation = {
        "eos_token_id": [3, 4],
        "temperature": 0.6,
        "max_new_tokens": 5,
        "do_sample": True,
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "generation_config.json").write_text(json.dumps(generation))
    return tmp_path


def model_config(model, **options):
    return EngineArgs(model, **options).create_engine_config().model_config


def test_defaults_come_from_the_models_files(model):
    config = model_config(model)
    assert (config.dtype, config.max_model_len, config.eos_token_ids) == ("bfloat16", 64, [2, 3, 4])
    assert config.sampling_defaults == {"temperature": 0.6, "max_tokens": 5}


def test_the_generation_config_can_be_replaced_but_its_eos_ids_stay(model):
    config = model_config(model, generation_config="vllm", override_generation_config={"top_k": 3})
    assert (config.sampling_defaults, config.eos_token_ids) == ({"top_k": 3}, [2, 3, 4])


def test_values_as_scripts_pass_them(model):
    config = model_config(
        Path(model), dtype=torch.float16, max_model_len=np.int64(32), swap_space=4
    )
    assert (config.dtype, config.max_model_len, config.model) == ("float16", 32, str(model))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"calculate_kv_scales": True}, "does not support calibrating"),
        ({"enable_lora": True, "max_loras": 3, "max_cpu_loras": 2}, "at least --max-loras"),
        ({"dtype": "int3"}, "--dtype must be 'auto' or"),
        ({"block_size": 0}, "--block-size must be at least 1"),
        ({"max_num_seqs": "many"}, "--max-num-seqs must be an integer"),
        ({"gpu_memory_utilization": 90}, "at most 1"),
        ({"max_model_len": 65}, "made for 64 tokens"),
        ({"override_generation_config": {"top_p": 7}}, "top_p must be"),
        ({"override_generation_config": {"num_beams": 2}}, "num_beams"),
        ({"generation_config": "nowhere"}, "--generation-config"),
    ],
)
def test_bad_engine_options(model, options, message):
    with pytest.raises(ConfigError, match=message):
        model_config(model, **options)


def test_bad_model_folders(model):
    (model / "config.json").write_text("{")
    for name, message in [
        (model, "Cannot read .*config.json"),
        (model / "config.json", "give the folder that holds them"),
        (model / "none", "no folder"),
        (model.parent, "has no config.json"),
    ]:
        with pytest.raises(ConfigError, match=message):
            model_config(name)


@pytest.mark.parametrize(
    "fields",
    [
        {"n": 0},
        {"n": 2, "temperature": 0},
        {"temperature": -1},
        {"temperature": float("nan")},
        {"temperature": "hot"},
        {"top_p": 0},
        {"top_k": -2},
        {"min_p": 1.5},
        {"presence_penalty": 3},
        {"repetition_penalty": 0},
        {"seed": 2**64},
        {"max_tokens": 0},
        {"max_tokens": 1.5},
        {"min_tokens": 17},
        {"stop": [""]},
        {"stop": "\ud800"},
        {"stop": "a", "detokenize": False},
        {"stop_token_ids": [-1]},
        {"allowed_token_ids": []},
        {"logit_bias": {"x": 1}},
        {"logit_bias": {1: float("nan")}},
        {"logprobs": -2},
        {"best_of": 3},
        {"guided_decoding": 7},
    ],
    ids=ascii,
)
def test_bad_sampling_params_name_the_field(fields):
    name = next(iter(fields))
    with pytest.raises(RequestError, match=name) as error:
        SamplingParams(**fields)
    assert error.value.param == name


def test_sampling_params_are_normalised():
    params = SamplingParams(temperature=1e-30, seed=-1, stop="a", logit_bias={"7": 1e9})
    assert (params.temperature, params.seed, params.stop) == (0.01, None, ["a"])
    assert (params.logit_bias, params.bad_words, params.stop_token_ids) == ({7: 100}, [], [])


def test_unset_values_of_vllm_scripts(model):
    config = AsyncEngineArgs(model, block_size=None).create_engine_config()
    assert config.cache_config.block_size == 16


JSON_OPTIONS = {field.name: spec.keys for field, _, spec in options_of(EngineArgs) if spec.keys}


@pytest.mark.parametrize("name", JSON_OPTIONS)
def test_every_key_of_a_json_option_is_checked(model, name):
    for field, _, spec in options_of(JSON_OPTIONS[name]):
        if spec.status == "ignored":
            continue
        with pytest.raises(ConfigError, match=rf"{flag(name)}\.{field.name} (must be|is) "):
            model_config(model, **{name: {field.name: b"wrong"}})
        if spec.status == "supported":
            with pytest.raises(ConfigError, match=rf"no key .* Did you mean {field.name}\?"):
                model_config(model, **{name: {f"{field.name}s": 1}})


def test_keys_as_scripts_pass_them(model, monkeypatch, tmp_path, log):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))  # for the secret of the KV link
    monkeypatch.setenv("VLLM_NIXL_ABORT_REQUEST_TIMEOUT", "7.5")
    config = EngineArgs(
        model,
        compilation_config=CompilationConfig(level=3, cache_dir=model, custom_ops=["all"]),
        speculative_config={"method": "[ngram]", "num_speculative_tokens": np.int64(3)},
        kv_transfer_config={"kv_connector": "NixlConnector", "kv_port": "14579"},
        limit_mm_per_prompt={"image": {"count": 2, "width": 512}},
        override_generation_config={"temperature": None},
    ).create_engine_config()
    compiled = CompilationConfig(CompilationMode.VLLM_COMPILE, cache_dir=str(model))
    speculation, link = config.speculative_config, config.kv_transfer_config.link
    assert config.compilation_config == compiled
    assert (speculation.method, speculation.num_speculative_tokens) == ("ngram", 3)
    assert (link.port, link.lease_seconds) == (14579, 7.5)
    assert config.model_config.sampling_defaults == {"max_tokens": 5}
    assert "Ignoring custom_ops of --compilation-config" in log.text
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(config), type=VllmConfig) == config


@pytest.mark.parametrize(("text", "is_on"), [("TRUE", True), ("1", True), ("False", False)])
def test_a_switch_in_the_environment_has_one_set_of_spellings(monkeypatch, text, is_on):
    monkeypatch.setenv("VLLM_SERVER_DEV_MODE", text)
    assert is_switched_on("SERVER_DEV_MODE") is is_on

    monkeypatch.setenv("VLLM_SERVER_DEV_MODE", "yes")
    with pytest.raises(ConfigError, match="VLLM_SERVER_DEV_MODE must be 0 or 1"):
        is_switched_on("SERVER_DEV_MODE")
