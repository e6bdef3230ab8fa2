"""Checkpoints packed by each format's own library, against the weights that it unpacks."""

import json
import os
import re
import shutil
import subprocess
import sys
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from minivllm import ConfigError, SamplingParams
from minivllm.cli.main import main
from minivllm.layers.linear import Linear
from minivllm.loading.build import weight_bytes
from minivllm.loading.loader import check_headers
from minivllm.loading.quantized import packed
from tests import ROOT
from tests.checkpoints import LLAMA_8B, SMOLLM
from tests.generation import bits, generate, load, our_logprobs, random_prompt
from tests.loading.quantized.pack import CASES, REQUIREMENTS
from tests.loading.quantized.packed_models import PACKED, library_logprobs, library_weights, on_meta

ALL = [case for cases in CASES.values() for case in cases]
PROMPT = random_prompt(40, vocab_size=32)
Q, K = "model.layers.0.self_attn.q_proj", "model.layers.0.self_attn.k_proj"
W123 = [f"block_sparse_moe.experts.{i}.w{n}" for n in (1, 2, 3) for i in range(3)]


def edited(folder, case, settings=None, change=None):
    """`settings` go into the quantization_config, and `change` is given the tensors."""
    shutil.copytree(PACKED / case, folder, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text())
    fields = config["quantization_config"]
    for key, value in (settings or {}).items():
        *path, last = key.split(".")
        target = fields["config_groups"]["group_0"][path[0]] if path else fields
        target[last] = value
    (folder / "config.json").write_text(json.dumps(config))
    if change:
        tensors = load_file(PACKED / case / "model.safetensors")
        change(tensors)
        save_file(tensors, folder / "model.safetensors")
    return folder


def float_layers(folder, **options):
    layers = on_meta(folder, **options)[0].named_modules()
    matrices = {path: layer.matrix for path, layer in layers if isinstance(layer, Linear)}
    floats = (path for path, m in matrices.items() if m.out_features and not m.scheme)
    return {re.sub(r".*\.(?=\w+\.sections|[a-z_]+$)", "", path) for path in floats}


def check_logprobs(folder, theirs, **options):
    """The reference kernels are exact. The C++ ones round each matmul's input to 8 bits."""
    for backend, limit in [("reference", 2e-4), ("auto", 0.06)]:
        llm = load(str(folder), dtype="float32", attention_backend=backend, **options)
        tokens, ours = our_logprobs(llm, PROMPT)
        misses = (ours - theirs(tokens)).abs()
        assert misses.median() < limit
        # Rounding may send a token to other experts.
        assert misses.max() < 5 * limit or (backend == "auto" and "moe" in folder.name)


@pytest.mark.parametrize("case", ALL)
def test_logprobs_match_transformers_on_the_library_s_weights(case):
    check_logprobs(PACKED / case, partial(library_logprobs, case))


@pytest.mark.parametrize(
    "case", ["gptq-8-bits-head", "ct-mixed", "ct-nvfp4", "modelopt-fp8-channel"]
)
def test_on_the_transformers_back_end(case):
    check_logprobs(PACKED / case, partial(library_logprobs, case), model_impl="transformers")
    assert not {"q_proj", "up_proj"} & float_layers(PACKED / case, model_impl="transformers")


@pytest.mark.parametrize("case", ALL)
def test_weights_stay_quantized(case):
    others = {
        **{name: {"lm_head", "gate"} for name in ALL if name.endswith("-moe")},
        "gptq-8-bits-head": set(),
        "ct-mixed": {"lm_head", "qkv_proj.sections.1"},  # k_proj is not quantized
        "fp8-stacked-moe": {"lm_head", "gate", "qkv_proj", "o_proj"},
        "mxfp4-gpt-oss-moe": {"lm_head", "gate", "qkv_proj", "o_proj"},
        "modelopt-nvfp4-moe": {"lm_head", "gate", "qkv_proj.sections.1"},
        "modelopt-fp8-block": {"lm_head", "qkv_proj.sections.1"},
    }
    expected = {"embed_tokens"} | others.get(case, {"lm_head"})
    if case == "modelopt-mixed-moe":
        expected = {"lm_head", "gate", "qkv_proj", "o_proj"}
    assert float_layers(PACKED / case) == expected
    assert check_headers(*on_meta(PACKED / case)) >= 12


@pytest.mark.parametrize("case", ALL)
def test_a_layer_can_be_read_in_pieces(case, monkeypatch):
    monkeypatch.setattr(packed, "CHUNK_ELEMENTS", 24 * 64)
    assert library_weights(PACKED / case)


@pytest.mark.parametrize("case", ["gptq-act-order", "ct-w8a8", "fp8-block"])
def test_scheduling_changes_no_bit(case):
    params = SamplingParams(seed=7, max_tokens=8, logprobs=2, ignore_eos=True)
    (alone,) = generate(load(str(PACKED / case)), [PROMPT], params)
    llm = load(str(PACKED / case), max_num_batched_tokens=13, max_num_seqs=8, num_threads=1)
    others = [random_prompt(i + 1, i, vocab_size=32) for i in range(6)]
    assert bits(generate(llm, [*others, PROMPT], params)[-1]) == bits(alone)


def test_the_memory_of_llama_8b(tmp_path):
    def gigabytes(quantization=None, **fields):
        (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B | fields))
        return weight_bytes(on_meta(tmp_path, quantization=quantization)[1]) / 1e9

    assert gigabytes(quantization_config={"quant_method": "awq"}) == pytest.approx(5.81, abs=0.01)
    assert gigabytes("fp8") == pytest.approx(9.09, abs=0.01)


def as_auto_fp8(tensors):
    for name in [name for name in tensors if name.endswith("_inv")]:
        tensors[name.removesuffix("_inv")] = tensors.pop(name).view(())
        tensors[name.replace("weight_scale_inv", "input_scale")] = torch.tensor(0.1)
    tensors["model.layers.0.self_attn.k_scale"] = torch.tensor(0.1)


def as_gptq_v2(tensors):
    for name in tensors:
        if name.endswith("qzeros"):
            tensors[name] = tensors[name] + 0x11111111


def without_group_ids(tensors):
    for name in [name for name in tensors if name.endswith("g_idx")]:
        del tensors[name]


@pytest.mark.parametrize(
    ("case", "settings", "change"),
    [
        ("fp8-tensor", {"activation_scheme": "static", "ignored_layers": ["lm_head"]}, as_auto_fp8),
        ("gptq-act-order", {"checkpoint_format": "gptq_v2"}, as_gptq_v2),
        ("gptq", {}, without_group_ids),
        ("gptq", {"quant_method": None}, None),
        ("gptq-act-order-moe", {"modules_in_block_to_quantize": [["self_attn"], W123]}, None),
        (
            "gptq-act-order-moe",
            {"bits": 8, "dynamic": {".*(self_attn|w1|w2|w3)": {"bits": 4}}},
            None,
        ),
        ("gptq", {"bits": 8, "dynamic": {"-:.*experts": {}, r"+:.*\.0\..*": {"bits": 4}}}, None),
        (
            "awq",
            {"version": "GEMM", "quant_method": "AWQ", "modules_to_not_convert": ["gate"]},
            None,
        ),
    ],
)
def test_other_spellings(tmp_path, case, settings, change):
    assert library_weights(edited(tmp_path, case, settings, change))


@pytest.mark.parametrize(
    ("case", "settings", "words"),
    [
        ("awq", {"quant_method": "bitsandbytes"}, "bitsandbytes.*AWQ.*GPTQ.*FP8.*compressed"),
        ("awq", {"quant_method": None, "load_in_4bit": True}, "with bitsandbytes"),
        ("awq", {"quant_method": None}, "unnamed method"),
        ("awq", {"version": "gemv"}, "AWQ with version='gemv'"),
        ("awq", {"bits": 3}, "AWQ with bits=3"),
        ("awq", {"zero_point": False}, "zero_point=False"),
        ("awq", {"modules_to_not_convert": 3}, "malformed"),
        ("gptq", {"bits": 2}, "GPTQ with bits=2"),
        ("gptq", {"group_size": 16}, "groups of 16"),
        ("gptq", {"checkpoint_format": "marlin"}, "marlin"),
        ("fp8-block", {"fmt": "e5m2"}, "e5m2"),
        ("fp8-block", {"weight_block_size": [0, 32]}, "blocks of 0"),
        ("ct-w4a16", {"weights.type": "float"}, "fp4 weights"),
        ("ct-w8a8", {"weights.num_bits": 4}, "int4 weights and int8 activations"),
        ("ct-w4a16", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        ("ct-w4a16", {"transform_config": {"config_groups": {}}}, "transform_config"),
        ("ct-w4a16", {"config_groups": None}, "malformed"),
    ],
)
def test_a_scheme_is_refused_by_name_before_weights_load(tmp_path, case, settings, words):
    (edited(tmp_path, case, settings) / "model.safetensors").unlink()
    with pytest.raises(ConfigError, match=words):
        load(str(tmp_path))


@pytest.mark.parametrize(
    ("case", "settings", "change", "words"),
    [
        ("awq", {"group_size": 64}, None, r"qzeros is I32 \[1, 16\].*implies I32 \[2, 16\]"),
        ("awq", {"modules_to_not_convert": ["o_proj"]}, None, "o_proj.*does not describe"),
        ("awq", {}, lambda t: t.pop(f"{Q}.scales"), "has .*q_proj.scales, but it does not"),
        ("ct-mixed", {"ignore": ["lm_head"]}, None, "k_proj.weight_packed"),
        ("gptq-act-order", {"desc_act": False}, None, "g_idx does not fit"),
        ("gptq-act-order", {}, without_group_ids, "g_idx, but it does not"),
        ("gptq-act-order", {}, lambda t: t[f"{K}.g_idx"].add_(1).remainder_(2), "different act"),
        ("gptq", {}, lambda t: t[f"{Q}.bias"].add_(1), "no place for .*q_proj.bias"),
    ],
)
def test_weights_that_belie_their_config(tmp_path, case, settings, change, words):
    with pytest.raises(ConfigError, match=words):
        load(str(edited(tmp_path, case, settings, change)))


def test_quantized_experts_need_our_own_architecture():
    with pytest.raises(ConfigError, match="experts of an architecture that transformers runs"):
        load(str(PACKED / "awq-moe"), model_impl="transformers")


def test_verify(capsys):
    flags = ["--skip-tokenizer-init", "--prompt-len", "40", "--device", "cpu"]
    assert main(["verify", str(PACKED / "gptq-act-order"), *flags]) == 0
    assert "PASS" in capsys.readouterr().out


def without_its_config(folder, case, key=None):
    """Returns the quantization_config, which moves to `key` if there is one."""
    config = json.loads((edited(folder, case) / "config.json").read_text())
    fields = config.pop("quantization_config")
    (folder / "config.json").write_text(json.dumps(config | ({key: fields} if key else {})))
    return fields


def test_the_config_under_its_earlier_name(tmp_path):
    without_its_config(tmp_path, "ct-w8a8", "compression_config")
    assert library_weights(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "file", "fields"),
    [
        ("gptq", "quantize_config.json", {"bits": 4, "group_size": 64, "desc_act": False}),
        ("awq", "quant_config.json", {"w_bit": 4, "q_group_size": 128, "version": "GEMM"}),
    ],
)
def test_the_config_in_a_file_of_its_own(tmp_path, case, file, fields, capsys):
    without_its_config(tmp_path, case)
    (tmp_path / file).write_text(json.dumps(fields))
    with pytest.raises(ConfigError, match="pass --quantization gptq or awq"):
        load(str(tmp_path))
    flags = ["--skip-tokenizer-init", "--prompt-len", "40", "--device", "cpu", "-q", case]
    assert main(["verify", str(tmp_path), *flags, "--reference", str(PACKED / case)]) == 0
    assert main(["verify", str(tmp_path), *flags]) == 0
    assert "does not start" not in capsys.readouterr().out


def test_gemma_stays_out_of_float16_unless_asked(log):
    gemma = {"hf_overrides": {"model_type": "gemma3_text"}}
    assert on_meta(PACKED / "awq")[1].dtype == "float16"
    assert on_meta(PACKED / "awq", **gemma)[1].dtype == "bfloat16"
    assert on_meta(PACKED / "awq", **gemma, dtype="half")[1].dtype == "float16"
    assert "overflow in float16" in log.text


def test_weights_are_read_again_after_a_deep_sleep():
    llm = load(str(PACKED / "gptq-act-order"))
    before = our_logprobs(llm, PROMPT)[1]
    llm.sleep(level=2)
    llm.wake_up()
    assert torch.equal(our_logprobs(llm, PROMPT)[1], before)


def test_the_flag_must_name_the_checkpoint_s_format():
    assert on_meta(PACKED / "awq", quantization="awq_marlin")
    assert on_meta(PACKED / "awq")[1].quantization == "awq"
    with pytest.raises(ConfigError, match="already quantized, with awq"):
        load(str(PACKED / "awq"), quantization="int4")


@pytest.mark.parametrize("case", ["gptq-act-order", "ct-fp8-block"])
def test_random_weights(case):
    _, logprobs = our_logprobs(load(str(PACKED / case), load_format="dummy"), PROMPT)
    assert logprobs.isfinite().all()
    assert logprobs.std() > 0


@pytest.mark.full
@pytest.mark.parametrize("libraries", REQUIREMENTS)
def test_checkpoints_packed_afresh(tmp_path, libraries):
    site, root = tmp_path / "site", ROOT
    install = ["pip", "install", "--no-deps", "--no-build-isolation", "--target", site]
    subprocess.run([sys.executable, "-m", *install, *REQUIREMENTS[libraries].split()], check=True)
    command = [sys.executable, "-m", "tests.loading.quantized.pack", libraries, tmp_path]
    environment = os.environ | {"PYTHONPATH": str(site)}
    subprocess.run(command, check=True, cwd=root, env=environment)
    for case in CASES[libraries]:
        assert library_weights(tmp_path / case)
    if libraries == "new":  # a real model, whose inputs have outliers
        subprocess.run([*command, "smollm"], check=True, cwd=root, env=environment)
        text = (root / "benchmarks/opticks.txt").read_text()
        prompt = AutoTokenizer.from_pretrained(SMOLLM)(text[:2000]).input_ids[:256]
        tokens, ours = our_logprobs(load(str(tmp_path / "smollm"), dtype="float32"), prompt)
        misses = (ours - library_logprobs(tmp_path / "smollm", tokens)).abs()
        print(f"Logprobs differ by {misses.mean():.5f} on average, and {misses.max():.5f} at most")
        assert misses.mean() < 0.1  # as with --quantization int8, from the 8-bit inputs


def test_static_fp8_as_devstral_small_2_stores_it(tmp_path):
    """A Mistral3 wrapper around Ministral 3, with scalar scales for weights and for inputs."""
    import transformers

    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "head_dim": 32}
    rope = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 8.0, "llama_4_scaling_beta": 0.1}
    text = sizes | {"model_type": "ministral3", "num_hidden_layers": 2, "num_key_value_heads": 1}
    text |= {"vocab_size": 32, "max_position_embeddings": 128, "initializer_range": 0.2}
    text["rope_parameters"] = rope | {"original_max_position_embeddings": 16}
    vision = sizes | {"model_type": "pixtral", "num_hidden_layers": 1}
    config = transformers.Mistral3Config(
        text_config=text, vision_config=vision, image_token_index=2, tie_word_embeddings=False
    )
    torch.manual_seed(0)
    transformers.Mistral3ForConditionalGeneration(config).save_pretrained(tmp_path / "floats")
    floats, tensors = load_file(tmp_path / "floats/model.safetensors"), {}
    for name, weight in floats.items():
        if name.startswith("language_model.model.layers.") and weight.ndim == 2:
            layer, scale = name.removesuffix(".weight"), (weight.abs().max() / 440).bfloat16()
            tensors[name] = (weight / scale).to(torch.float8_e4m3fn)
            tensors[f"{layer}.weight_scale_inv"] = scale
            tensors[f"{layer}.activation_scale"] = torch.tensor(0.1, dtype=torch.bfloat16)
            floats[name] = tensors[name].float() * scale.float()
    assert len(tensors) == 2 * 7 * 3
    save_file(floats, tmp_path / "floats/model.safetensors", {"format": "pt"})
    save_file(floats | tensors, tmp_path / "model.safetensors")
    fields = json.loads((tmp_path / "floats/config.json").read_text())
    fields["quantization_config"] = {
        "quant_method": "fp8",
        "activation_scheme": "static",
        "weight_block_size": None,
        "modules_to_not_convert": ["model.vision_tower", "model.multi_modal_projector", "lm_head"],
    }
    (tmp_path / "config.json").write_text(json.dumps(fields))

    model = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path / "floats")

    @torch.no_grad()
    def theirs(tokens):
        logprobs = model(torch.tensor([tokens])).logits[0, :-1].log_softmax(-1)
        return logprobs[range(len(logprobs)), tokens[1:]]

    check_logprobs(tmp_path, theirs)
