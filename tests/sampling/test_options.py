"""Each option, against a plain greedy loop over the model's own logprobs."""

import copy
import json
import math
import shutil
from collections import Counter

import numpy as np
import pytest
import torch

from minivllm import LLM, ConfigError, EngineArgs, RequestError, SamplingParams
from minivllm.logprobs import FlatLogprobs
from minivllm.sampling import token_rules
from tests.checkpoints import save_tiny
from tests.generation import bits, generate, load, random_prompt, their_logits
from tests.worker.gpu.simulate import rehearse, runner_of

PROMPT = random_prompt(9, vocab_size=24)
EOS = 2


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("model"), vocab_size=24)


@pytest.fixture(scope="module", params=["cpu", "reference"])
def llm(request, model):
    return load(model, attention_backend=request.param, max_logprobs=-1)


def greedy(llm, **options):
    params = SamplingParams(**{"temperature": 0, "max_tokens": 30, "ignore_eos": True} | options)
    return generate(llm, [PROMPT], params)[0].outputs[0]


def test_logprob_token_ids_beside_other_requests(llm):
    asked = [{"logprobs": -1}, {"logprobs": 3}, {"logprob_token_ids": [7, 0, 23]}, {}]
    asked.append({"logprob_token_ids": [1, 5, 5], "flat_logprobs": True})
    params = [SamplingParams(seed=1, max_tokens=5, ignore_eos=True, **each) for each in asked]
    results = generate(llm, [PROMPT] * 5, params)
    whole = results[0].outputs[0]
    for result, each in zip(results[2::2], params[2::2], strict=True):
        steps = zip(whole.token_ids, result.outputs[0].logprobs, whole.logprobs, strict=True)
        for token, ours, everything in steps:
            assert ours.keys() == {token, *each.logprob_token_ids}
            for other, entry in ours.items():
                assert entry.logprob == pytest.approx(everything[other].logprob, abs=1e-5)
                assert entry.rank == (everything[token].rank if other == token else None)
    assert all(
        {1, 2, 3} <= {e.rank for e in top.values()} for top in results[1].outputs[0].logprobs
    )


@pytest.mark.parametrize(
    "penalties", [(1.7, 0, 0), (1, 0.6, 0), (1, 0, 1.5), (0.8, -0.05, 0.9)], ids=str
)
def test_penalties(model, llm, penalties):
    repetition, frequency, presence = penalties
    choice = greedy(
        llm,
        repetition_penalty=repetition,
        frequency_penalty=frequency,
        presence_penalty=presence,
        logprobs=-1,
    )
    tokens = list(choice.token_ids)
    assert tokens != list(greedy(llm).token_ids)

    all_logits = their_logits(model, PROMPT + tokens)[len(PROMPT) - 1 : -1]
    for i, logits in enumerate(all_logits):
        raw = [choice.logprobs[i][token].logprob for token in range(24)]
        assert raw == pytest.approx(logits.log_softmax(-1).tolist(), abs=1e-3)
        for token in {*PROMPT, *tokens[:i]}:
            logits[token] *= 1 / repetition if logits[token] > 0 else repetition
        for token, count in Counter(tokens[:i]).items():
            logits[token] -= frequency * count + presence
        assert tokens[i] == logits.argmax()


def test_allowed_ids_and_bias_together(llm):
    assert set(greedy(llm, temperature=5, seed=0, allowed_token_ids=[4, 9]).token_ids) == {4, 9}
    assert set(greedy(llm, allowed_token_ids=[4, 9], logit_bias={9: 50, 5: 100}).token_ids) == {9}


def test_a_forced_token_reports_its_true_logprob_and_rank(llm):
    choice = greedy(llm, logit_bias={7: 100}, logprobs=-1, max_tokens=1)
    entry = choice.logprobs[0]
    assert sum(math.exp(x.logprob) for x in entry.values()) == pytest.approx(1, abs=1e-5)
    assert entry[7].rank == 1 + sum(x.logprob > entry[7].logprob for x in entry.values()) > 1


@pytest.mark.parametrize(
    ("options", "ender", "stop_reason"),
    [({"ignore_eos": False}, EOS, None), ({"stop_token_ids": [7]}, 7, 7)],
)
def test_min_tokens_holds_off_what_would_end_the_request(llm, options, ender, stop_reason):
    choice = greedy(llm, logit_bias={ender: 100}, min_tokens=3, **options)
    assert [token == ender for token in choice.token_ids] == [False, False, False, True]
    assert (choice.finish_reason, choice.stop_reason) == ("stop", stop_reason)


@pytest.mark.parametrize("overlap", [False, True])
def test_bad_words_of_one_token_and_of_several(tiny_llama, overlap):
    llm = LLM(tiny_llama, device="cpu", async_scheduling=overlap)
    a, b, c = (llm.get_tokenizer().encode(word)[0] for word in (" red", " blue", " green"))

    def text(*bad_words):
        bias = {a: 100, b: 70, c: 40}
        params = SamplingParams(
            temperature=0, max_tokens=6, logit_bias=bias, bad_words=list(bad_words)
        )
        return llm.generate("a red red", params, use_tqdm=False)[0].outputs[0].text

    assert text() == " red" * 6
    assert text("red") == " blue" * 6
    assert text("red red red") == " red red blue" * 2
    assert text("red red", "red blue red") == " red blue blue" * 2


def test_ids_that_the_tokenizer_lacks_are_never_sampled(tmp_path):
    llm = LLM(save_tiny(tmp_path, tokenizer=True, vocab_size=2 * 49152), device="cpu")
    params = SamplingParams(temperature=100, max_tokens=100, seed=0, ignore_eos=True)
    assert 40_000 < max(llm.generate("Hi", params, use_tqdm=False)[0].outputs[0].token_ids) < 49152


def test_flat_logprobs_read_like_the_lists(llm):
    options = {"n": 2, "seed": 1, "max_tokens": 5, "logprobs": 3, "prompt_logprobs": 2}
    listed, flat = (
        generate(llm, [PROMPT], SamplingParams(**options, flat_logprobs=is_flat))[0]
        for is_flat in (False, True)
    )
    assert isinstance(flat.prompt_logprobs, FlatLogprobs)
    assert (flat.outputs, flat.prompt_logprobs) == (listed.outputs, listed.prompt_logprobs)
    ours, theirs = flat.outputs[1].logprobs, listed.outputs[1].logprobs
    assert (ours[-1], ours[1:3], copy.deepcopy(ours)) == (theirs[-1], theirs[1:3], theirs)


def test_rules_give_the_same_tokens_in_batches_of_any_size(llm, monkeypatch):
    params = [
        SamplingParams(n=3, seed=1, allowed_token_ids=[2, 4, 9], min_tokens=8, logit_bias={2: 3}),
        SamplingParams(seed=1),
        SamplingParams(n=2, seed=1, logit_bias={5: 4}),
    ]
    together = generate(llm, [PROMPT] * 3, params)
    monkeypatch.setattr(token_rules, "_IDS_PER_BATCH", 1)
    assert [*map(bits, generate(llm, [PROMPT] * 3, params))] == [*map(bits, together)]


def test_nan_logits_are_not_blamed_on_the_options(model):
    llm = load(model)
    llm.update_weights({"model.norm.weight": torch.full([64], torch.nan)})
    choice = greedy(llm, allowed_token_ids=[4])
    assert (choice.finish_reason, "NaN logits" in choice.stop_reason) == ("error", True)


def with_generation_config(model, folder, **fields):
    shutil.copytree(model, folder, dirs_exist_ok=True)
    (folder / "generation_config.json").write_text(json.dumps(fields))
    return str(folder)


@pytest.mark.parametrize("options", [{}, {"generation_config": "vllm", "spec_method": "ngram"}])
def test_a_checkpoint_suppresses_tokens_as_in_transformers(model, tmp_path, options):
    from transformers import AutoModelForCausalLM

    free = greedy(load(model)).token_ids
    first, second = list(dict.fromkeys(free))[:2]
    folder = with_generation_config(
        model, tmp_path, suppress_tokens=[first, 1000], bad_words_ids=[[second]]
    )
    reference = AutoModelForCausalLM.from_pretrained(folder)
    theirs = reference.generate(torch.tensor([PROMPT]), max_new_tokens=30, eos_token_id=None)

    llm = load(folder, **options)
    ours = greedy(llm, logprobs=1)
    assert ours.token_ids == theirs[0, len(PROMPT) :].tolist() != free
    assert ours.logprobs[0][first].rank == 1  # raw logprobs are the model's
    assert first not in greedy(llm, temperature=1, logit_bias={first: 100}).token_ids
    with pytest.raises(RequestError, match="suppress_tokens"):
        greedy(llm, allowed_token_ids=[first, second])


def test_tokens_are_suppressed_on_a_simulated_gpu_and_in_a_ranks_share(model):
    options = {"override_generation_config": {"suppress_tokens": [*range(3, 21)]}}
    llm = load(model, **options)
    assert greedy(rehearse(model, **options)).token_ids == greedy(llm).token_ids

    runner, share = runner_of(llm), torch.zeros(1, 12)
    runner.sampler._rules._vocab_sizes[0] = 23
    runner.sampler._rules.mask_vocabulary(share, np.array([0]), first_id=12)
    assert (share[0].isfinite().nonzero().ravel() + 12).tolist() == [21, 22]


def test_what_is_read_of_a_checkpoints_token_lists(model, tmp_path, log):
    def suppressed(override=None, **fields):
        folder = with_generation_config(model, tmp_path, **fields)
        args = EngineArgs(folder, override_generation_config=override)
        return args.create_engine_config().model_config.suppressed_token_ids

    lists = {"suppress_tokens": [5], "bad_words_ids": [[4], [EOS]], "eos_token_id": EOS}
    assert suppressed(**lists) == (4, 5)
    assert suppressed({"suppress_tokens": []}, **lists) == ()
    assert suppressed({"suppress_tokens": [7]}, **lists) == (7,)
    assert "not applied" not in log.text
    assert suppressed(begin_suppress_tokens=[3], bad_words_ids=[[4, 5]]) == ()
    assert "begin_suppress_tokens and bad_words_ids of several tokens are not applied" in log.text
    for bad in {"suppress_tokens": 5}, {"suppress_tokens": [-1]}, {"bad_words_ids": [4]}:
        with pytest.raises(ConfigError, match="token ids"):
            suppressed(**bad)
