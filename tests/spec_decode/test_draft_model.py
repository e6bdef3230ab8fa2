"""A model that drafts for itself is always right, if and only if its KV and its draws are."""

import pytest
import torch

from minivllm import SamplingParams
from tests.checkpoints import save_tiny
from tests.generation import bits, generate, load, random_prompt
from tests.spec_decode.scripted import counted, counts, proposer_of
from tests.spec_decode.test_verification import PARAMS, PROMPTS, SMALL, params_with
from tests.worker.gpu.simulate import mixed_answers, rehearse, runner_of


def drafted_by(draft, **keys):
    return {
        "speculative_config": {"model": draft, "num_speculative_tokens": 3, "adaptive": False}
        | keys
    }


@pytest.fixture(scope="module")
def plain(model):
    return list(map(bits, generate(load(model, **SMALL), PROMPTS, PARAMS)))


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    """A model of another shape, which guesses no better than chance."""
    fields = {"hidden_size": 32, "num_hidden_layers": 3, "num_key_value_heads": 1}
    return save_tiny(tmp_path_factory.mktemp("other"), **fields)


@pytest.mark.parametrize(
    "options",
    [{}, {"num_gpu_blocks_override": 56, "block_size": 4, "max_num_batched_tokens": 13}],
    ids=["default", "preempted in small steps"],
)
def test_its_own_drafts_are_all_accepted_at_any_temperature(model, plain, options):
    llm = load(model, **drafted_by(model), **SMALL | options)
    for _ in range(2):
        results, drafted, accepted = counted(llm, PROMPTS, PARAMS)
        assert list(map(bits, results)) == plain
        assert accepted == drafted > 50
        llm.sleep(2)  # which drops the draft's KV too
        llm.wake_up()


def test_new_weights_go_to_the_target_alone(model, plain):
    llm, fresh = load(model, **drafted_by(model), **SMALL), load(model, **SMALL)
    generate(llm, PROMPTS, PARAMS)
    for engine in (llm, fresh):
        engine.update_weights({"model.norm.weight": torch.linspace(-1, 2, 64)})
    results, drafted, accepted = counted(llm, PROMPTS, PARAMS)
    assert list(map(bits, results)) == list(map(bits, generate(fresh, PROMPTS, PARAMS))) != plain
    assert 0 < accepted < drafted


def test_the_draft_does_not_read_the_embeddings_of_the_target(model, plain):
    llm = load(model, **drafted_by(model), **SMALL, enable_prompt_embeds=True)
    results, drafted, accepted = counted(llm, PROMPTS, PARAMS)
    assert list(map(bits, results)) == plain
    assert accepted == drafted > 50


def test_a_target_whose_layers_all_slide(tmp_path):
    model = save_tiny(tmp_path, "mistral", sliding_window=8)
    options, params = SMALL | {"block_size": 4}, params_with()
    llm = load(model, **drafted_by(model), **options)
    (result,), drafted, accepted = counted(llm, PROMPTS[2:3], params)
    assert bits(result) == bits(generate(load(model, **options), PROMPTS[2:3], params)[0])
    assert accepted == drafted > 15


@pytest.mark.parametrize(
    "keys", [{}, {"adaptive": True, "enforce_eager": True}], ids=["fixed", "adaptive"]
)
def test_a_useless_draft_changes_nothing(model, other, plain, keys):
    llm = load(model, **drafted_by(other, **keys), **SMALL)
    assert list(map(bits, generate(llm, PROMPTS, PARAMS))) == plain


def test_a_quantized_draft_leaves_the_target_as_it_is(model, plain):
    llm = load(model, **drafted_by(model, quantization="int8"), **SMALL)
    results, drafted, accepted = counted(llm, PROMPTS, PARAMS)
    assert list(map(bits, results)) == plain
    assert accepted > 0.7 * drafted
    assert proposer_of(llm).model.lm_head.matrix.scheme.bits == 8


def test_a_cached_prefix_is_not_computed_again_by_the_draft(model, monkeypatch):
    llm, sizes = load(model, **drafted_by(model), **SMALL), []
    proposer = proposer_of(llm)
    forward = proposer._forward
    monkeypatch.setattr(proposer, "_forward", lambda s: sizes.append(s.num_tokens) or forward(s))
    prefix, params = random_prompt(64), params_with(max_tokens=3)

    generate(llm, [prefix], params_with(max_tokens=1))
    assert sizes == []  # no draft, so no KV
    generate(llm, [[*prefix, 5], [*prefix, 6]], params)
    assert sum(sizes) == 64 + 2 + 2
    sizes.clear()
    _, drafted, accepted = counted(llm, [[*prefix, 7, 8]], params)
    assert (sum(sizes), drafted, accepted) == (3, 1, 1)


def test_no_drafts_beyond_the_context_of_the_draft(model):
    llm = load(model, **drafted_by(model, max_model_len=20), **SMALL)
    _, drafted, accepted = counted(llm, [random_prompt(10)], params_with())
    assert drafted == accepted == 6


@pytest.mark.parametrize("vocab_size", [200, 300])
def test_tables_that_differ_in_their_padding(tmp_path, vocab_size):
    folders = [tmp_path / "target", tmp_path / "draft"]
    target, draft = save_tiny(folders[0]), save_tiny(folders[1], vocab_size=vocab_size)
    for folder in folders:
        (folder / "tokenizer.json").write_text('{"model": {"vocab": {"a": 0}}}')
    params = SamplingParams(seed=0, max_tokens=12, logit_bias={255: 3, 9: 8})
    (result,), _, accepted = counted(load(target, **drafted_by(draft), **SMALL), [[255, 4]], params)
    assert bits(result) == bits(generate(load(target, **SMALL), [[255, 4]], params)[0])
    assert accepted


@pytest.mark.slow
def test_the_gpu_runner(model):
    graphs = {"compilation_config": {"cudagraph_capture_sizes": [4, 12]}}
    expected = mixed_answers(rehearse(model, **graphs))
    llm = rehearse(model, **drafted_by(model), **graphs)
    with runner_of(llm).gpu.forbid_syncs():
        assert mixed_answers(llm) == expected

    draft = proposer_of(llm)
    storages = [t.untyped_storage() for t in (draft._kv_cache, draft.model.lm_head.matrix.data)]
    llm.sleep(2)
    assert [storage.nbytes() for storage in storages] == [0, 0]
    llm.wake_up()
    assert mixed_answers(llm) == expected
    drafted, accepted = counts(llm)
    assert accepted == drafted > 20


@pytest.mark.full
def test_the_triton_kernels(tmp_path):
    from tests.kernels.triton.test_model import HEADS, load_triton

    model, options = save_tiny(tmp_path, **HEADS), {"batch_invariant": True, "max_num_seqs": 2}
    params = params_with(max_tokens=6, top_p=0.9, frequency_penalty=1)
    llm = load_triton(model, **drafted_by(model), **options)
    (result,), drafted, accepted = counted(llm, PROMPTS[3:4], params)
    assert bits(result) == bits(generate(load_triton(model, **options), PROMPTS[3:4], params)[0])
    assert accepted == drafted > 1
