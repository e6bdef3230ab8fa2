import random

import pytest

from minivllm.spec_decode.ngram import NgramIndex
from tests.generation import bits, generate, load
from tests.spec_decode.scripted import counted
from tests.spec_decode.test_verification import SMALL, params_with
from tests.worker.gpu.simulate import rehearse, runner_of


def longest_match(tokens, shortest, longest):
    for length in range(longest, shortest - 1, -1):
        if any(tokens[i : i + length] == tokens[-length:] for i in range(len(tokens) - length)):
            return length
    return 0


@pytest.mark.parametrize(("shortest", "longest"), [(1, 1), (1, 4), (2, 8), (5, 5)])
def test_it_finds_what_a_full_search_does(shortest, longest):
    rng, index, tokens = random.Random(0), NgramIndex(shortest, longest), []
    while len(tokens) < 150:
        tokens += rng.choices(range(3), k=rng.randint(1, 4))
        end, length = index.find(tokens)
        assert min(length, longest) == longest_match(tokens, shortest, longest)
        assert end < len(tokens)
        assert tokens[end - length : end] == tokens[len(tokens) - length :]


def test_a_long_prompt_is_indexed_over_several_steps():
    index, tokens = NgramIndex(2, 2), [*range(10_000), 0, 1]
    assert [index.find(tokens) for _ in range(3)] == [(0, 0), (0, 0), (2, 2)]


def test_a_passage_is_followed_past_a_phrase_that_recurs():
    text = [10, 11, 1, 2, 3, 12, 13, 1, 2, 3, 14]
    index, tokens = NgramIndex(2, 2), [*text, 10]
    for position in range(1, len(text) - 1):
        tokens.append(text[position])
        assert tokens[index.find(tokens)[0]] == text[position + 1]


@pytest.mark.parametrize("start", [load, rehearse])
def test_text_that_repeats(model, start):
    options = SMALL if start is load else {"enforce_eager": True}
    config = {"method": "ngram", "num_speculative_tokens": 5, "adaptive": False}
    prompts = [[4, 5, 6], [7, 8, 7, 8]]
    params = [params_with(logit_bias={9: 100}), params_with(allowed_token_ids=[7, 8])]
    llm = start(model, speculative_config=config, **options)
    results, drafted, accepted = counted(llm, prompts, params)
    assert list(map(bits, results)) == list(
        map(bits, generate(start(model, **options), prompts, params))
    )
    assert drafted > accepted > 20


def test_steps_overlap_again_when_no_drafts_are_wanted(model):
    config = {"method": "ngram", "adaptive": False, "disable_by_batch_size": 1}
    llm = rehearse(model, speculative_config=config, enforce_eager=True)
    engine, in_flight = llm.llm_engine, []
    for name, count in (("short", 5), ("long", 40)):
        params = params_with(logit_bias={9: 100}, max_tokens=count)
        engine.add_request(name, {"prompt_token_ids": [4]}, params)
    with runner_of(llm).gpu.forbid_syncs():
        while engine.has_unfinished_requests():
            engine.step()
            in_flight.append(len(engine._core.in_flight))
    assert in_flight[:5] == [1] * 5
    assert in_flight[-3:] == [0] * 3
    assert len(in_flight) < 15
