"""Qwen4 as it is published, and with the features that touch its own layers."""

import shutil

import pytest
import torch

from minivllm import ConfigError, RequestError, SamplingParams
from minivllm.cli.main import main
from tests.checkpoints import save_tiny
from tests.generation import bits, generate, load, our_logprobs, random_prompt, their_logprobs
from tests.loading.test_loading import edit_config, edit_weights, logprobs
from tests.lora.adapters import SCORED, assert_matches_peft, run, save_adapter
from tests.models.families import HYBRIDS, assert_matches, save_family
from tests.spec_decode import scripted
from tests.spec_decode.eagle3.heads import save_head
from tests.test_invariance import OPTIONS, PROMPT, among_others
from tests.worker.gpu.simulate import runner_of

SMALL = {"max_model_len": 64, "num_gpu_blocks_override": 64}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_family(tmp_path_factory.mktemp("model"), "qwen4_exp_text")


@pytest.mark.parametrize("name", ["qwen4", "qwen4_exp", "qwen4_moe"])
def test_the_published_layout(tmp_path, name):
    """The outer config's EOS differs from the one that ends n-grams."""
    import transformers

    fields = HYBRIDS["qwen4_text" if name == "qwen4" else "qwen4_exp_text"]
    source = save_tiny(tmp_path / "text", f"{name}_text", **fields)
    text = transformers.AutoModelForCausalLM.from_pretrained(source)
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1}
    config = transformers.AutoConfig.for_model(name, text_config=text.config, vision_config=vision)
    whole = transformers.AutoModelForImageTextToText.from_config(config)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.lm_head.load_state_dict(text.lm_head.state_dict())
    whole.save_pretrained(tmp_path)
    edit_config(tmp_path, eos_token_id=[*range(3, 200)])
    edit_weights(tmp_path, lambda weights: weights.update({"mtp.fc.weight": torch.ones(2, 2)}))
    assert_matches(load(str(tmp_path), **SMALL), source, length=50)


def test_an_ngram_does_not_reach_past_an_eos_token(model):
    prompt = [2, 5, 6, 2, 7, 2, 2, 8, 9, 10, 2]
    tokens, ours = our_logprobs(load(model, max_num_batched_tokens=4, **SMALL), prompt)
    torch.testing.assert_close(ours, their_logprobs(model, tokens), rtol=0, atol=1e-3)


def test_the_selection_changes_the_answer(model):
    """Or the comparisons with transformers would pass on dense attention."""
    prompt, dense = random_prompt(50), {"indexer_budget": 64}
    ours, all_keys = (
        our_logprobs(load(model, hf_overrides=overrides, **SMALL), prompt, 1)[1]
        for overrides in ({}, dense)
    )
    assert torch.equal(ours[:23], all_keys[:23])
    assert (ours - all_keys)[23:-1].abs().max() > 0.05


@pytest.mark.parametrize("options", [{}, {"async_scheduling": True, "block_size": 12}], ids=str)
def test_chunks_snapshots_and_drafts_change_no_bit(model, options):
    # With so few tokens to choose from, some drafts are accepted and some are not.
    params = SamplingParams(**OPTIONS | {"allowed_token_ids": [2, 8, 9], "max_tokens": 48, "n": 2})
    sizes = {"dtype": "bfloat16", "max_model_len": 320}
    (alone,) = generate(load(model, **sizes), [PROMPT], params)
    ngram = {"method": "ngram", "num_speculative_tokens": 5, "adaptive": False}
    llm = load(model, max_num_batched_tokens=37, speculative_config=ngram, **sizes, **options)
    assert bits(among_others(llm, params)) == bits(alone)
    (cached,), drafted, accepted = scripted.counted(llm, [PROMPT], params)
    assert cached.num_cached_tokens > 250
    assert bits(cached) == bits(alone)
    assert 0 < accepted < drafted


def test_beams_score_as_their_text_does(model):
    llm = load(model, max_model_len=64, num_gpu_blocks_override=400)
    params = SamplingParams(use_beam_search=True, n=3, max_tokens=12, temperature=0, logprobs=0)
    (result,) = generate(llm, [random_prompt(30)], params)
    for beam in result.outputs:
        theirs = their_logprobs(model, [*random_prompt(30), *beam.token_ids])[29:].sum()
        assert beam.cumulative_logprob == pytest.approx(theirs.item(), abs=2e-3)


@pytest.mark.parametrize("kind", ["state_dict", "named_parameters"])
def test_an_update_of_dummy_weights(model, kind):
    """The hash's multipliers are an int64 buffer, which only the state dict has."""
    from transformers import AutoModelForCausalLM

    llm, theirs = (
        load(model, load_format="dummy", **SMALL),
        AutoModelForCausalLM.from_pretrained(model),
    )
    rounded = {n: t.float() for n, t in theirs.named_buffers() if n.endswith("multipliers")}
    with pytest.raises(RequestError, match="Send it as int64"):
        llm.update_weights(rounded)
    llm.update_weights(getattr(theirs, kind)())
    assert_matches(llm, model, length=40)


def test_a_table_in_fp8_with_one_scale(model, tmp_path):
    def quantize(weights, keeps_codes):
        for name in [name for name in weights if ".shard_" in name]:
            codes = (weights[name] * 64).to(torch.float8_e4m3fn)
            weights[name] = codes if keeps_codes else codes.float() / 64
            if keeps_codes:
                weights[name.partition("shard_")[0] + "weight_scale"] = torch.tensor(1 / 64)

    exact, packed = (str(shutil.copytree(model, tmp_path / name)) for name in ("exact", "packed"))
    edit_weights(exact, lambda weights: quantize(weights, False))
    edit_weights(packed, lambda weights: quantize(weights, True))
    assert logprobs(packed) == logprobs(exact) != logprobs(model)
    edit_weights(exact, lambda weights: weights.pop(next(n for n in weights if "shard_2" in n)))
    with pytest.raises(ConfigError, match=r"unexpected .*shard_3"):
        load(exact)


def test_an_older_name_of_the_layer_type(model):
    kinds = ["linear_attention", "qwen_sparse_attention", *["linear_attention"] * 2]
    assert logprobs(model, hf_overrides={"layer_types": kinds}) == logprobs(model)


def test_an_8_bit_kv_cache_is_refused(model):
    from tests.kernels.triton.test_model import load_triton

    with pytest.raises(ConfigError, match="Leave --kv-cache-dtype out"):
        load_triton(model, kv_cache_dtype="fp8")
    with pytest.raises(ConfigError, match=r"sparse attention .* Leave --kv-cache-dtype out"):
        load(model, kv_cache_dtype="int8")


@pytest.mark.slow
def test_an_adapter_on_its_own_layers(model, tmp_path):
    targets = ["q_proj", "key_proj", "value_proj", "input_mix_weight_down", "index_qk_proj"]
    lora = save_adapter(model, tmp_path, r=4, target_modules=targets)
    for result in run(load(model, enable_lora=True, **SMALL), [lora, None], SCORED):
        assert_matches_peft(result, model, tolerance=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["", "-q int8"])
def test_verify_passes(tmp_path, capsys, flags):
    """With int8 every token takes all experts and groups, as rounding changes close choices."""
    everything = {"num_experts": 3, "indexer_budget": 64} if flags else {}
    model = save_family(tmp_path, "qwen4_exp_text", **everything)
    flags = f"--skip-tokenizer-init --prompt-len 60 --max-tokens 4 --device cpu {flags}"
    assert main(["verify", model, *flags.split()]) == 0
    assert "model.layers." in capsys.readouterr().out


@pytest.mark.parametrize(
    "kind",
    [
        pytest.param("tensor", marks=pytest.mark.slow),
        pytest.param("pipeline", marks=pytest.mark.full),
    ],
)
def test_on_two_workers(tmp_path, kind):
    kinds = ["linear_attention", "full_attention"] * 2
    model = save_family(tmp_path, "qwen4_exp_text", ple_layer_ids=[1], layer_types=kinds)
    llm = load(model, max_model_len=320, **{f"{kind}_parallel_size": 2})
    assert_matches(llm, model)
    llm.llm_engine.shutdown()


@pytest.mark.slow
@pytest.mark.parametrize("level", [None, pytest.param(2, marks=pytest.mark.full)])
def test_the_triton_kernels_in_graphs(tmp_path, level):
    from tests.kernels.triton.test_model import HEADS, load_triton

    small = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    small |= {"ple_layer_ids": [1], "indexer_budget": 4, "indexer_compress_ratio": 2}
    small |= {"linear_num_key_heads": 1, "linear_num_value_heads": 1}
    model = save_family(tmp_path, "qwen4_exp_text", **small, **HEADS)
    graphs = {"cudagraph_capture_sizes": [1, 4], "cache_dir": tmp_path / "cache"}
    llm = load_triton(
        model, max_num_seqs=2, max_num_batched_tokens=4, num_gpu_blocks_override=32,
        enforce_eager=False, compilation_config=graphs, optimization_level=level,
    )  # fmt: skip
    assert runner_of(llm).graphs
    assert_matches(llm, model, length=10, max_tokens=3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"block_size": 6}, "groups of 4 tokens, so --block-size"),
        ({"enable_prompt_embeds": True}, "prompt-embeds"),
        pytest.param({"pipeline_parallel_size": 2}, "first pipeline stage", marks=pytest.mark.slow),
    ],
    ids=["blocks", "embeds", "pipeline"],
)
def test_a_flag_that_it_cannot_honour_is_refused(model, options, message):
    with pytest.raises(ConfigError, match=message):
        load(model, **SMALL, **options)


def test_eagle3_is_refused(model, tmp_path):
    head = {"method": "eagle3", "model": save_head(tmp_path, model)}
    with pytest.raises(ConfigError, match="reads one residual stream"):
        load(model, speculative_config=head, **SMALL)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"indexer_kv_heads": 2}, "indexer_kv_heads is 2"),
        ({"indexer_budget": 21}, r"indexer_budget \(21\) must be a multiple"),
        ({"indexer_head_dim": 4}, "at least its 6 rotary dimensions"),
        ({"output_gate_type": "tanh"}, "output_gate_type is 'tanh'"),
        ({"ple_layer_ids": [0]}, r"ple_layer_ids cannot be \[0\]"),
        ({"ple_embed_dim": 21}, r"ple_embed_dim \(21\)"),
        ({"ple_conv_kernel_size": 7}, "at most 16 tokens"),
        ({"eos_token_id": None}, "need its eos_token_id"),
    ],
)
def test_a_setting_that_cannot_be_served_is_named(model, tmp_path, fields, message):
    shutil.copy(f"{model}/config.json", tmp_path)
    edit_config(tmp_path, **fields)
    with pytest.raises(ConfigError, match=message):
        load(str(tmp_path))
