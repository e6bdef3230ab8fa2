"""On the C++ kernels, nothing about how a request is scheduled changes a bit of its answer."""

import itertools
import random

import pytest

from minivllm import SamplingParams
from tests.checkpoints import save_tiny
from tests.generation import bits, generate, load, random_prompt

PROMPT = random_prompt(270)  # longer than one segment of attention
OPTIONS = {
    "seed": 7,
    "temperature": 0.9,
    "top_p": 0.95,
    "top_k": 60,
    "repetition_penalty": 1.2,
    "frequency_penalty": 0.3,
    "presence_penalty": 0.2,
    "max_tokens": 32,
    "ignore_eos": True,
    "logprobs": 3,
}
FEATURES = {
    "chunked": {"max_num_batched_tokens": 37},
    "one thread": {"num_threads": 1},
    "eager": {"enforce_eager": True},
    "overlapped": {"async_scheduling": True},
    "uncached": {"enable_prefix_caching": False},
    "few slots": {"max_num_seqs": 3},
    "small pool": {"kv_cache_memory_bytes": 400_000, "max_model_len": 320},
    "odd blocks": {"block_size": 12},
}


def crowd(count=30):
    rng = random.Random(0)
    prompts = [random_prompt(rng.randrange(1, 40), seed=i + 1) for i in range(count)]
    params = [
        SamplingParams(
            temperature=rng.choice([0, 1]),
            max_tokens=rng.randrange(20, 60),
            logprobs=rng.choice([None, 0, 7]),
            presence_penalty=rng.choice([0, 1]),
            logit_bias=rng.choice([None, {5: 3}]),
        )
        for _ in prompts
    ]
    return prompts, params


def among_others(llm, params):
    prompts, others = crowd()
    return generate(
        llm, [*prompts[:20], PROMPT, *prompts[20:]], [*others[:20], params, *others[20:]]
    )[20]


def spy_on_preemption(monkeypatch):
    from minivllm.core.scheduler import Scheduler

    victims, preempt = [], Scheduler._preempt

    def spy(self, request):
        victims.append((request.num_prompt_tokens, len(request.token_ids)))
        preempt(self, request)

    monkeypatch.setattr(Scheduler, "_preempt", spy)
    return victims


def test_a_seeded_request_on_a_real_model(smollm, monkeypatch):
    params = SamplingParams(**OPTIONS)
    llm = load(smollm, num_threads=2)
    (alone,) = generate(llm, [PROMPT], params)

    (cached,) = generate(llm, [PROMPT], params)
    assert (alone.num_cached_tokens, cached.num_cached_tokens) == (0, 256)
    assert bits(cached) == bits(alone)
    assert llm.reset_prefix_cache()
    assert bits(among_others(llm, params)) == bits(alone)
    for feature in ("chunked", "one thread"):
        assert bits(generate(load(smollm, **FEATURES[feature]), [PROMPT], params)[0]) == bits(alone)

    victims = spy_on_preemption(monkeypatch)
    llm = load(smollm, num_gpu_blocks_override=20, max_model_len=320)
    older = SamplingParams(max_tokens=60, ignore_eos=True)
    assert bits(generate(llm, [[5] * 10, PROMPT], [older, params])[1]) == bits(alone)
    assert any(length > prompt == len(PROMPT) for prompt, length in victims)


@pytest.fixture(scope="module", params=["llama", "qwen3 with windows"])
def tiny(request, tmp_path_factory):
    """A model, and what it answers when the request runs alone."""
    windows = {"use_sliding_window": True, "sliding_window": 40, "max_window_layers": 1}
    architecture, fields = ("llama", {}) if request.param == "llama" else ("qwen3", windows)
    model = save_tiny(tmp_path_factory.mktemp("model"), architecture, **fields)
    params = SamplingParams(**OPTIONS, n=3, prompt_logprobs=2)
    return model, params, bits(generate(load(model, dtype="bfloat16"), [PROMPT], params)[0])


@pytest.mark.parametrize("pair", list(itertools.combinations(FEATURES, 2)), ids=" + ".join)
def test_every_pair_of_features(tiny, pair):
    model, params, alone = tiny
    llm = load(model, dtype="bfloat16", **FEATURES[pair[0]], **FEATURES[pair[1]])
    assert bits(among_others(llm, params)) == alone

    params = params.clone()
    params.prompt_logprobs = None  # which lets it use the cache, and its choices share blocks
    assert bits(among_others(llm, params))[0] == alone[0]


def test_choices_differ_and_the_first_is_the_lone_answer(tiny):
    model, _, (choices, _) = tiny
    (lone,) = generate(load(model, dtype="bfloat16"), [PROMPT], SamplingParams(**OPTIONS))
    assert len({tuple(tokens) for tokens, _, _ in choices}) == 3
    assert bits(lone)[0] == choices[:1]


def test_a_prompt_of_exactly_two_blocks_sent_twice(tiny):
    llm, params = load(tiny[0]), SamplingParams(**OPTIONS)
    first, second = (generate(llm, [PROMPT[:32]], params)[0] for _ in range(2))
    assert second.num_cached_tokens == 16
    assert bits(first) == bits(second)
