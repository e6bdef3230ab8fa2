"""config.json and the flags that change it: own code, nulls, and values that contradict."""

import json
from pathlib import Path

import pytest
import torch

from minivllm import SamplingParams
from minivllm.config import EngineArgs, ModelConfig
from minivllm.engine.text.renderer import Renderer
from minivllm.kernels.reference import Kernels
from minivllm.loading.build import build_model
from minivllm.protocol.errors import ConfigError
from tests.checkpoints import LLAMA_8B, MIXTRAL, QWEN3_MOE, save_tiny
from tests.engine.media.images.models import QWEN_IMAGE, picture, save_idefics3, save_qwen
from tests.generation import load
from tests.loading.test_loading import edit_config
from tests.models.families import FAMILIES, save_family
from tests.models.pooling.models import save, write_modules

YARN = {"rope_type": "yarn", "factor": 4.0}
OLD_YARN = {"type": "yarn", "factor": 4}
MEAN = ("Pooling", {"pooling_mode": "mean"})


def read(folder, fields=None, **options):
    Path(folder, "config.json").write_text(json.dumps(LLAMA_8B | (fields or {})))
    return ModelConfig.from_args(EngineArgs(str(folder), **options))


def on_meta(config):
    return build_model(config, Kernels(torch.device("meta"), torch.float32))


def own_code(architecture, model_type, **classes):
    auto_map = {name: f"modeling.{each}" for name, each in classes.items()}
    return {"architectures": [architecture], "model_type": model_type, "auto_map": auto_map}


GTE = own_code(
    "Qwen2ForCausalLM", "qwen2", AutoModel="Qwen2Model", AutoModelForCausalLM="Qwen2ForCausalLM"
)
PHI3 = own_code(
    "Phi3ForCausalLM",
    "phi3",
    AutoConfig="Phi3Config",
    AutoModelForCausalLM="Phi3ForCausalLM",
    AutoModelForSequenceClassification="Phi3ForSequenceClassification",
)


def test_an_embedder_with_its_own_model_class_is_refused(tmp_path):
    write_modules(tmp_path, MEAN)
    with pytest.raises(ConfigError, match=r"auto_map names modeling\.Qwen2Model"):
        read(tmp_path, GTE)
    assert read(tmp_path, GTE, hf_overrides={"auto_map": None}).pooling.modes == ("mean",)


@pytest.mark.parametrize(
    ("fields", "options"),
    [
        (GTE, {"runner": "pooling"}),
        (own_code("BertModel", "bert", AutoModel="BertModel"), {}),
        (own_code("LlamaForCausalLM", "llama", AutoModelForCausalLM="LoopedForCausalLM"), {}),
        (own_code("Qwen2ForCausalLM", "qwen2", AutoModel="DiffusionModel"), {}),
        (own_code("OlmoForCausalLM", "olmo", AutoModelForCausalLM="OtherForCausalLM"), {}),
    ],
)
def test_other_checkpoints_with_their_own_arithmetic_are_refused(tmp_path, fields, options):
    with pytest.raises(ConfigError, match="auto_map names"):
        read(tmp_path, fields, **options)


@pytest.mark.parametrize(
    ("fields", "runner"),
    [
        (PHI3, "generate"),
        (PHI3, "pooling"),
        (GTE, "generate"),
        (own_code("GPT2LMHeadModel", "gpt2", AutoModel="GPT2Model"), "generate"),
        (own_code("LlamaForCausalLM", "llama", AutoTokenizer="OwnTokenizer"), "pooling"),
    ],
)
def test_a_copy_of_a_known_class_is_served(tmp_path, fields, runner):
    assert read(tmp_path, fields, runner=runner).runner_type == runner


@pytest.mark.parametrize("field", [{"is_causal": False}, {"use_bidirectional_attention": True}])
def test_a_bidirectional_decoder_is_refused_on_every_path(tmp_path, field):
    for options in ({"runner": "pooling"}, {"model_impl": "transformers"}):
        with pytest.raises(ConfigError, match=next(iter(field))):
            on_meta(read(tmp_path, field | {"model_type": "llama"}, **options))
    write_modules(tmp_path, MEAN, sentence_bert_config={"config_args": field})
    with pytest.raises(ConfigError, match=next(iter(field))):
        read(tmp_path)


def test_a_null_in_text_config_leaves_the_outer_value(tmp_path):
    """As in olmOCR-2."""
    model = save_qwen(tmp_path)
    text = json.loads(Path(model, "config.json").read_text())["text_config"]
    edit_config(model, text_config=text | {"image_token_id": None, "video_token_id": None})
    settings = dict.fromkeys(["image_mean", "rescale_factor", "patch_size", "size", "do_pad"])
    Path(model, "preprocessor_config.json").write_text(json.dumps(settings))
    llm = load(model, skip_tokenizer_init=False)
    assert llm.model_config.hf_fields["image_token_id"] == 49152
    prompt = {"prompt": QWEN_IMAGE, "multi_modal_data": {"image": picture(0, 84, 56)}}
    (result,) = llm.generate(prompt, SamplingParams(max_tokens=1), use_tqdm=False)
    assert result.prompt_token_ids.count(49152) == 3 * 2


def test_a_null_that_turns_something_off_is_kept(tmp_path):
    fields = {"architectures": ["MistralForCausalLM"], "model_type": "mistral"}
    assert on_meta(read(tmp_path, fields)).shape.windows[0] == 4096
    off = {"sliding_window": 64, "text_config": {"sliding_window": None}}
    assert on_meta(read(tmp_path, fields | off)).shape.windows[0] is None


SAVERS = {name: lambda folder, name=name: save_family(folder, name) for name in FAMILIES} | {
    "mixtral": lambda folder: save_tiny(folder, **MIXTRAL),
    "qwen3_moe": lambda folder: save_tiny(folder, **QWEN3_MOE),
    "classifier": lambda folder: save(folder, "RobertaForSequenceClassification"),
    "qwen2_5_vl": save_qwen,
    "idefics3": save_idefics3,
}


def with_one_null(fields):
    for name, value in fields.items():
        yield name, fields | {name: None}
        for inner, changed in with_one_null(value) if isinstance(value, dict) else ():
            yield f"{name}.{inner}", fields | {name: changed}


@pytest.mark.slow
@pytest.mark.parametrize("name", SAVERS)
def test_a_null_in_any_field_loads_or_is_a_clear_error(tmp_path, name, monkeypatch):
    SAVERS[name](tmp_path)
    file, loaded = tmp_path / "config.json", []
    options = {"skip_tokenizer_init": not (tmp_path / "preprocessor_config.json").exists()}
    tokenizer = Renderer(ModelConfig.from_args(EngineArgs(str(tmp_path), **options))).tokenizer
    monkeypatch.setattr("minivllm.engine.text.renderer.get_tokenizer", lambda *_, **__: tokenizer)
    for field, changed in with_one_null(json.loads(file.read_text())):
        file.write_text(json.dumps(changed))
        try:
            config = ModelConfig.from_args(EngineArgs(str(tmp_path), **options))
            Renderer(config)
            on_meta(config).set_max_length(config.max_model_len)
        except ConfigError:
            continue
        loaded.append(field)
    assert {"dtype", "transformers_version"} <= set(loaded)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"rope_theta": 50, "hf_overrides": {"rope_theta": 60}},
            r"--rope-theta sets rope_theta to 50\S*, but --hf-overrides.rope_theta sets it to 60",
        ),
        (
            {"rope_theta": 50, "hf_overrides": {"rope_parameters": {"rope_theta": 60}}},
            "--rope-theta .* --hf-overrides.rope_parameters",
        ),
        (
            {"rope_theta": 50, "hf_overrides": {"text_config": {"rope_theta": 60}}},
            "--rope-theta .* --hf-overrides.text_config.rope_theta",
        ),
        (
            {"rope_theta": 50, "rope_scaling": {"full_attention": {"rope_theta": 60}}},
            "--rope-scaling .* --rope-theta",
        ),
        (
            {"rope_scaling": YARN, "hf_overrides": {"rope_scaling": None}},
            "--rope-scaling .* --hf-overrides.rope_scaling",
        ),
        (
            {"rope_scaling": YARN, "hf_overrides": {"rope_parameters": YARN | {"factor": 2}}},
            "--rope-scaling .* --hf-overrides.rope_parameters",
        ),
        (
            {"hf_overrides": {"n_positions": 64, "max_position_embeddings": 32}},
            "--hf-overrides.n_positions .* --hf-overrides.max_position_embeddings",
        ),
        ({"runner": "generate", "task": "embed"}, "--runner generate contradicts --task embed"),
        ({"runner": "pooling", "task": "generate"}, "--runner pooling contradicts --task generate"),
        ({"runner": "generate", "convert": "embed"}, "--runner generate contradicts --convert"),
        ({"convert": "none", "task": "embed"}, "--convert none contradicts --task embed"),
        ({"convert": "embed", "task": "score"}, "--convert embed contradicts --task score"),
        ({"convert": "embed", "task": "generate"}, "--convert embed contradicts --task generate"),
        ({"task": "transcription"}, "--task transcription needs a Whisper model"),
        (
            {"pooler_config": {"normalize": True}, "override_pooler_config": {"normalize": False}},
            "--pooler-config sets normalize to True, but --override-pooler-config",
        ),
        (
            {"task": "embed", "pooler_config": {"pooling_type": "CLS", "seq_pooling_type": "MAX"}},
            "pooling_type CLS contradicts seq_pooling_type MAX",
        ),
        (
            {"override_generation_config": {"max_new_tokens": 5, "max_tokens": 6}},
            "max_new_tokens is 5 but max_tokens is 6",
        ),
        ({"skip_tokenizer_init": True, "tokenizer": "other"}, "leave --tokenizer out"),
    ],
)
def test_flags_that_contradict_each_other_are_refused_by_name(tmp_path, options, message):
    with pytest.raises(ConfigError, match=message):
        read(tmp_path, **options)


@pytest.mark.parametrize(
    "overrides",
    [
        {"rope_theta": 50, "rope_scaling": OLD_YARN},
        {"rope_parameters": YARN | {"rope_theta": 50}},
        {"rope_parameters": {"rope_theta": 50}},
        {"text_config": {"rope_theta": 50}},
    ],
)
def test_rotary_flags_that_agree_pass(tmp_path, overrides):
    config = read(tmp_path, rope_theta=50.0, rope_scaling=YARN, hf_overrides=overrides)
    assert config.hf_fields["rope_parameters"].items() >= (YARN | {"rope_theta": 50}).items()


def test_a_misspelled_override_is_refused_and_a_new_field_is_not(tmp_path):
    fields = LLAMA_8B | {"bos_token_id": 1}
    for name, meant in {"rope_thetta": "rope_theta", "hiden_size": "hidden_size"}.items():
        with pytest.raises(ConfigError, match=f"Did you mean {meant}"):
            read(tmp_path, fields, hf_overrides={name: 64})
    added = {"eos_token_id": 5, "is_matryoshka": True, "original_max_position_embeddings": 64}
    assert read(tmp_path, fields, hf_overrides=added).hf_fields.items() >= added.items()


def test_pooling_flags_that_agree_all_count(tmp_path):
    options = {"runner": "pooling", "convert": "embed", "task": "embedding"}
    options["pooler_config"] = {"pooling_type": "MEAN"}
    options["override_pooler_config"] = {"pooling_type": "mean", "normalize": False}
    pooling = read(tmp_path, **options).pooling
    assert (pooling.modes, pooling.use_activation) == (("mean",), False)
