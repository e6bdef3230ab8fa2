"""Gemma 4 in each of its forms and as it is published, with the features that change weights."""

import json
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

from minivllm import ConfigError, SamplingParams
from minivllm.cli.main import main
from minivllm.layers.moe import unstack
from tests.checkpoints import save_tiny
from tests.executor.shards import Shards
from tests.generation import EXACT, bits, generate, load, our_logprobs, random_prompt
from tests.kernels.triton.backend import DEVICE
from tests.loading.test_loading import edit_config, edit_weights
from tests.lora.adapters import SCORED, assert_matches_peft, run, save_adapter
from tests.models.families import GEMMA4, assert_matches
from tests.test_invariance import OPTIONS, PROMPT, among_others
from tests.worker.gpu.simulate import rehearse, runner_of

_S, _F = "sliding_attention", "full_attention"
FORMS = {
    "dense": GEMMA4 | {"attention_bias": True, "tie_word_embeddings": False},
    # Like E2B. Layers 4 and 5 read the KV of 2 and 3, and not of 0 and 1.
    "shared": GEMMA4
    | {"num_hidden_layers": 6, "layer_types": [_S, _F] * 3, "num_kv_shared_layers": 2}
    | {"hidden_size_per_layer_input": 10, "vocab_size_per_layer_input": 256}
    | {"attention_k_eq_v": False, "use_double_wide_mlp": True},
    "moe": GEMMA4
    | {"enable_moe_block": True, "num_experts": 7, "top_k_experts": 3, "moe_intermediate_size": 44},
}
SHORT = {"max_model_len": 100, "max_num_batched_tokens": 40}


def save(folder, fields, architecture="gemma4_text"):
    """Layer scalars are buffers, which transformers sets to 1. The router's scales start near 0."""

    def vary(weights):
        for index, name in enumerate(name for name in weights if name.endswith("layer_scalar")):
            weights[name] = torch.tensor([0.6 + 0.5 * (index % 3)])
        for name in weights:
            if name.endswith(("router.scale", "per_expert_scale")):
                weights[name] = 1 + 2 * weights[name]

    edit_weights(save_tiny(folder, architecture, **fields), vary)
    return str(folder)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return {form: save(tmp_path_factory.mktemp(form), fields) for form, fields in FORMS.items()}


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("form", FORMS)
def test_each_form_in_fp32(saved, form, backend, log):
    llm = load(saved[form], attention_backend=backend, model_impl="minivllm", **SHORT)
    assert_matches(llm, saved[form], length=100)
    assert "Running eagerly" not in log.text


@pytest.mark.parametrize(
    ("name", "form"), [("gemma4", form) for form in FORMS] + [("gemma4_unified", "dense")]
)
def test_the_published_layout(tmp_path, name, form):
    """A nested config with global_head_dim, towers, and sharing layers' unused weights."""
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    fields = FORMS[form] | {"use_bidirectional_attention": "vision"}
    text = AutoModelForCausalLM.from_pretrained(save(tmp_path / "text", fields, f"{name}_text"))
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "head_dim": 8}
    vision |= {"num_attention_heads": 1, "num_key_value_heads": 1, "patch_size": 2}
    vision |= {"mm_embed_dim": 8, "output_proj_dims": 8}
    audio = {"hidden_size": 16, "num_hidden_layers": 1, "output_proj_dims": 8}
    tied = text.config.tie_word_embeddings
    towers = {"vision_config": vision, "audio_config": audio if name == "gemma4" else {}}
    config = AutoConfig.for_model(name, text_config=text.config, tie_word_embeddings=tied, **towers)
    whole = AutoModelForImageTextToText.from_config(config).eval()
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.lm_head.load_state_dict(text.lm_head.state_dict())
    whole.save_pretrained(tmp_path)
    stored = json.loads((tmp_path / "config.json").read_text())["text_config"]
    del stored["per_layer_config"]
    old = {"global_head_dim": 20, "num_global_key_value_heads": 1}
    edit_config(tmp_path, text_config=stored | old)

    def add_unused(weights):
        assert all(any(tower in key for key in weights) for tower in ("vision", "audio"))
        assert ("model.language_model.layers.0.experts.down_proj" in weights) == (form == "moe")
        if form == "shared":
            weights["model.language_model.layers.4.self_attn.k_proj.weight"] = torch.ones(24, 64)

    edit_weights(tmp_path, add_unused)
    llm = load(str(tmp_path), model_impl="minivllm", **SHORT)
    tokens, ours = our_logprobs(llm, random_prompt(60))
    with torch.no_grad():
        theirs = whole(torch.tensor([tokens])).logits[0, :-1].log_softmax(-1)
    torch.testing.assert_close(ours, theirs[range(len(ours)), tokens[1:]], rtol=0, atol=1e-3)


def test_an_fp8_checkpoint_with_a_tensor_for_each_expert(tmp_path):
    """The router stays in floats, and the quantization config names it as the checkpoint does."""
    sizes = {"head_dim": 32, "global_head_dim": 64, "intermediate_size": 96}
    exact = save(tmp_path / "exact", FORMS["moe"] | sizes | {"moe_intermediate_size": 32})
    packed = str(shutil.copytree(exact, tmp_path / "packed"))

    def to_codes(weights):
        for name in [name for name in weights if name.endswith(("_proj", "_proj.weight"))]:
            weights[name] = (64 * weights[name]).to(torch.float8_e4m3fn).float() / 64

    def pack(weights):
        for whole in [name for name in weights if name.endswith(("_proj", "_proj.weight"))]:
            stack = weights.pop(whole)
            for name, _, part in unstack(whole, stack.shape):
                weights[name] = (64 * stack[part or ...]).to(torch.float8_e4m3fn)
                weights[f"{name}_scale"] = torch.tensor(1 / 64)

    edit_weights(exact, to_codes)
    edit_weights(packed, pack)
    kept = ["lm_head", *(f"model.layers.{index}.router.proj" for index in range(3))]
    edit_config(packed, quantization_config={"quant_method": "fp8", "ignored_layers": kept})
    assert_matches(load(packed, **SHORT, **EXACT), exact, length=60)


def test_a_sharing_layer_takes_no_cache(saved):
    def block_bytes(count):
        overrides = {"num_kv_shared_layers": count}
        llm = load(saved["shared"], load_format="dummy", hf_overrides=overrides, **SHORT)
        return runner_of(llm).kv_layout.spec.bytes_per_block

    assert 3 * block_bytes(2) == 2 * block_bytes(0)


def test_a_sharing_layer_writes_no_kv(saved):
    llm = load(saved["shared"], attention_backend="reference", **SHORT)
    kernels = runner_of(llm).kernels
    with mock.patch.object(kernels, "rotate_and_cache", wraps=kernels.rotate_and_cache) as write:
        generate(llm, [random_prompt(5)], SamplingParams(max_tokens=1))
    assert write.call_count == 4  # of 6 layers


def test_a_recorded_step_sees_updated_layer_scalars(saved):
    llm = load(saved["shared"], load_format="dummy", **SHORT)
    our_logprobs(llm, random_prompt(20, 1))
    weights = load_file(Path(saved["shared"], "model.safetensors"))
    llm.apply_model(lambda model: model.load_weights(weights.items()))
    assert_matches(llm, saved["shared"], length=40)


@pytest.mark.parametrize(
    ("form", "sizes"), [("shared", {}), ("moe", {"pp": 2}), ("moe", {"ep": True})]
)
def test_on_several_ranks(saved, form, sizes):
    prompt = random_prompt(40)
    ours = Shards(saved[form], tp=2, **sizes).logits(prompt, 25, recorded=True)
    torch.testing.assert_close(ours, Shards(saved[form]).logits(prompt), rtol=0, atol=1e-3)


def test_what_needs_more_than_the_stream_is_refused(saved):
    with pytest.raises(ConfigError, match=r"shared KV.*--pipeline-parallel-size must be 1"):
        Shards(saved["shared"], pp=2)
    with pytest.raises(ConfigError, match="does not support --enable-prompt-embeds"):
        load(saved["shared"], enable_prompt_embeds=True, **SHORT)


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_an_adapter(saved, tmp_path, form):
    targets = r".*(_proj|per_layer_\w*(gate|projection))"
    lora = save_adapter(saved[form], tmp_path, r=4, target_modules=targets)
    for result in run(load(saved[form], enable_lora=True, max_model_len=64), [lora, None], SCORED):
        assert_matches_peft(result, saved[form], tolerance=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["shared", "moe"])
def test_it_is_batch_invariant(saved, form):
    params, options = SamplingParams(**OPTIONS), {"dtype": "bfloat16", "max_model_len": 320}
    (alone,) = generate(load(saved[form], **options), [PROMPT], params)
    llm = load(saved[form], max_num_batched_tokens=37, num_threads=1, enforce_eager=True, **options)
    assert bits(among_others(llm, params)) == bits(alone)
    cached = among_others(llm, params)
    assert (cached.num_cached_tokens, bits(cached)) == (256, bits(alone))


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{}, pytest.param({"optimization_level": 2}, marks=pytest.mark.full)],
    ids=["graphs", "compiled"],
)
def test_it_replays_on_a_simulated_gpu(saved, options):
    llm = rehearse(saved["shared"], **options)
    assert runner_of(llm).graphs
    assert_matches(llm, saved["shared"], length=60)


@pytest.mark.full
@pytest.mark.parametrize("form", ["shared", "moe"])
def test_captured_on_the_triton_kernels(saved, form):
    options = {"max_model_len": 16, "max_num_batched_tokens": 4, "max_num_seqs": 1}
    options |= {"compilation_config": {"cudagraph_capture_sizes": [1]}}
    llm = load(saved[form], attention_backend="triton", device=DEVICE.type, **options)
    assert runner_of(llm).graphs
    assert_matches(llm, saved[form], length=6, max_tokens=2)


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["", "--dtype bfloat16", "-q int8"])
@pytest.mark.parametrize("form", ["shared", "moe"])
def test_verify_passes_in_each_precision(saved, capsys, form, flags):
    flags = f"--skip-tokenizer-init --prompt-len 60 --max-tokens 4 --device cpu {flags}"
    assert main(["verify", saved[form], *flags.split()]) == 0
    assert "model.layers." in capsys.readouterr().out


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"use_bidirectional_attention": "all"}, "use_bidirectional_attention is 'all'"),
        ({"num_kv_shared_layers": 5}, "no earlier layer of its type"),
        ({"num_kv_shared_layers": 9}, "no earlier layer of its type"),
        ({"vocab_size_per_layer_input": 200}, "some tokens have no embedding"),
        ({"per_layer_config": {"1": {"sliding_window": 8}}}, "may give only a layer's head_dim"),
        ({"per_layer_config": {"5": {"head_dim": 20}}}, "Layer 5 shares KV.*another head_dim"),
        ({"rope_parameters": {"rope_theta": 100}}, "an entry for sliding_attention"),
    ],
)
def test_a_setting_that_cannot_be_served_is_named(saved, tmp_path, fields, message):
    stored = json.loads(Path(saved["shared"], "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(stored | fields))
    with pytest.raises(ConfigError, match=message):
        load(str(tmp_path))
