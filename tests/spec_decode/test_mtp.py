"""The MTP head inside a checkpoint: when it is used, and what it drafts."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file

from minivllm import ConfigError, EngineArgs, SamplingParams
from minivllm.spec_decode.mtp import MTPProposer
from tests.generation import bits, generate, load, random_prompt
from tests.loading.test_loading import edit_weights
from tests.models.families import save_family
from tests.models.test_latent import in_block_fp8
from tests.spec_decode.mtp_heads import Head
from tests.spec_decode.scripted import counted

SIZES = {"max_model_len": 128, "num_gpu_blocks_override": 400, "max_num_seqs": 16}
NONE = {"method": "none"}


def fixed(depth):
    return {"method": "mtp", "num_speculative_tokens": depth, "adaptive": False}


def params(**changes):
    return SamplingParams(**{"temperature": 0, "max_tokens": 8, "ignore_eos": True} | changes)


def save_model(folder, name="qwen3_5_text"):
    """Its embeddings are large, or the text would be mere noise."""
    model = save_family(folder, name, tie_word_embeddings=False, linear_value_head_dim=12)
    edit_weights(model, lambda weights: weights["model.embed_tokens.weight"].mul_(25))
    return model


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return Head(save_model(tmp_path_factory.mktemp("model"))).save().folder


@pytest.mark.parametrize(
    "name", ["qwen3_5_text", "qwen3_next", "deepseek_v3", "glm4_moe", "glm4_moe_lite"]
)
def test_drafts_match_transformers_layers_after_chunks_and_a_prefix_hit(
    tmp_path, monkeypatch, name
):
    head, found, sample = Head(save_model(tmp_path, name)).save(), {}, MTPProposer.sample_next

    def spy(self, drafts, layout, logits):
        for draft, row in zip(drafts, logits, strict=True):
            found[(*draft.context, *draft.token_ids), len(draft.token_ids)] = row.clone()
        sample(self, drafts, layout, logits)

    monkeypatch.setattr(MTPProposer, "sample_next", spy)
    llm = load(head.folder, speculative_config=fixed(3), max_num_batched_tokens=17, **SIZES)
    generate(llm, [random_prompt(45)], params(max_tokens=1))
    (result,) = generate(llm, [[*random_prompt(40), 8, 8]], params())
    assert result.num_cached_tokens == 32
    assert {depth for _, depth in found} == {0, 1, 2}
    for key, logits in found.items():
        torch.testing.assert_close(logits, head.draft_logits(*key), rtol=0, atol=1e-3)


def test_an_appended_head_of_an_fp8_checkpoint_is_on_by_default(tmp_path):
    model = in_block_fp8(Head(save_model(tmp_path, "deepseek_v3")).save().folder, True)
    assert method_of(model) == method_of(model, spec_method="deepseek_mtp") == ("mtp", 4)
    llm = load(model, speculative_config=fixed(1), **SIZES)
    assert counted(llm, [random_prompt(9)], params())[1] > 0
    head = llm.llm_engine._core.executor.worker.runner.drafter.proposer.model.mtp
    assert head.layers[0].self_attn.o_proj.matrix.scheme.code == "fp8"


def test_a_trained_head_is_right_far_more_often_than_a_random_one(model, tmp_path):
    trained = Head(save_model(tmp_path)).train_briefly().save().folder
    prompts = [random_prompt(8, seed) for seed in range(16)]
    options, shares = params(temperature=0.8, seed=1, logprobs=1, max_tokens=24), []
    plain = generate(load(model, speculative_config=NONE, **SIZES), prompts, options)
    for each in trained, model:
        llm = load(each, speculative_config=fixed(1), **SIZES)
        results, drafted, accepted = counted(llm, prompts, options)
        assert list(map(bits, results)) == list(map(bits, plain))
        assert drafted > 150
        shares.append(accepted / drafted)
    assert shares[0] > max(0.25, 3 * shares[1])


def method_of(model, **options):
    config = EngineArgs(model, **options).create_engine_config().speculative_config
    return config and (config.method, config.num_speculative_tokens)


def test_it_is_on_wherever_it_can_be(model, tmp_path):
    assert method_of(model) == ("mtp", 4)
    assert method_of(model, spec_tokens=2) == ("mtp", 2)
    assert method_of(model, spec_method="qwen3_next_mtp") == ("mtp", 4)
    assert method_of(model, spec_method="ngram") == ("ngram", 8)
    assert method_of(model, spec_method="none") is None
    assert method_of(model, pipeline_parallel_size=2) is None
    assert method_of(model, runner="pooling") is None
    assert method_of(model, load_format="dummy") is None
    assert method_of(model, load_format="dummy", spec_method="mtp") == ("mtp", 4)
    assert method_of(save_model(tmp_path)) is None


def test_the_default_changes_no_bit_also_with_beams(model):
    def answers(**options):
        llm = load(model, **SIZES | options)
        kinds = params(temperature=1, seed=3, n=2, max_tokens=70), params(use_beam_search=True, n=2)
        return [bits(generate(llm, [random_prompt(45)], each)[0]) for each in kinds]

    assert answers() == answers(speculative_config=NONE)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"method": "mtp", "model": "other"}, "the model's own checkpoint"),
        ({"method": "none", "num_speculative_tokens": 2}, "leave the other keys out"),
    ],
)
def test_keys_that_do_not_fit_are_refused(model, config, message):
    with pytest.raises(ConfigError, match=message):
        method_of(model, speculative_config=config)


def test_a_missing_or_partial_head_stops_only_a_start_that_asked_for_it(model, tmp_path, log):
    with pytest.raises(ConfigError, match="has none that minivllm can run"):
        method_of(save_model(tmp_path / "bare"), spec_method="mtp")
    partial = str(shutil.copytree(model, tmp_path / "partial"))
    edit_weights(partial, lambda weights: weights.pop("mtp.norm.weight"))
    with pytest.raises(ConfigError, match=r"lacks mtp.norm.weight"):
        load(partial, spec_method="mtp", **SIZES)
    assert counted(load(partial, **SIZES), [random_prompt(9)], params())[1:] == (0, 0)
    assert "without the checkpoint's MTP head" in log.text


def test_a_head_in_a_second_file(model, tmp_path):
    """llm-compressor saves it beside model.safetensors, with an index of both."""
    folder, head, files = shutil.copytree(model, tmp_path / "model"), {}, {}

    def split(weights):
        head.update({name: weights.pop(name) for name in list(weights) if "mtp." in name})
        files.update(dict.fromkeys(weights, "model.safetensors"))

    edit_weights(folder, split)
    save_file(head, folder / "model_mtp.safetensors")
    files |= dict.fromkeys(head, "model_mtp.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    llm = load(str(folder), speculative_config=fixed(1), **SIZES)
    assert counted(llm, [random_prompt(9)], params())[1] > 0


def test_beams_recompute_at_most_a_block(model):
    """The head's KV for a block's last token depends on the next one, so that block misses."""
    llm, counts = load(model, **SIZES), []
    runner = llm.llm_engine._core.executor.worker.runner
    forward = runner.forward
    runner.forward = lambda layout: counts.append(layout.max_query_len) or forward(layout)
    generate(llm, [random_prompt(40)], params(use_beam_search=True, n=2, max_tokens=80))
    assert max(counts[1:]) == 16


@pytest.mark.slow
def test_under_tensor_parallelism(model):
    prompts, results = [random_prompt(30)], []
    for config in NONE, fixed(2):
        llm = load(model, speculative_config=config, tensor_parallel_size=2, **SIZES)
        results.append(bits(generate(llm, prompts, params(logprobs=1))[0]))
        llm.llm_engine.shutdown()
    assert results[0] == results[1]
