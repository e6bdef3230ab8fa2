"""Beam search against transformers, and against itself in any cache and schedule."""

import pytest
import torch

from minivllm import LLM, RequestError, SamplingParams
from minivllm.core import beam_search
from minivllm.sampling_params import BeamSearchParams
from tests.checkpoints import save_tiny
from tests.generation import generate, load, random_prompt
from tests.worker.gpu.simulate import runner_of, save_windowed

PROMPTS = [random_prompt(length, length, 24) for length in (1, 7, 16, 21)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """So few tokens that EOS comes up often."""
    return save_tiny(tmp_path_factory.mktemp("model"), vocab_size=24)


@pytest.fixture(scope="module")
def llm(model):
    return load(model)


def search(llm, prompts, *arguments, **fields):
    params = BeamSearchParams(*arguments, **fields)
    results = llm.beam_search([{"prompt_token_ids": prompt} for prompt in prompts], params)
    return [[(s.tokens, s.cum_logprob) for s in result.sequences] for result in results]


def their_search(model, prompt, width, max_tokens, length_penalty, eos, monkeypatch):
    """transformers, with our length rule: it counts the prompt, and not EOS."""
    update = type(model)._update_finished_beams

    def with_our_rule(self, **given):
        end = given["cur_len"]
        ends_in_eos = given["topk_running_sequences"][:, :, end] == eos
        scores = given["topk_log_probs"] / (end + 1 - ends_in_eos.float()) ** length_penalty
        return update(self, **given | {"topk_log_probs": scores, "length_penalty": 0})

    with monkeypatch.context() as patch:
        patch.setattr(type(model), "_update_finished_beams", with_our_rule)
        # Its early stop knows only its own rule, and with it off, the search is exhaustive.
        never = staticmethod(lambda **given: given["is_early_stop_heuristic_unsatisfied"])
        patch.setattr(type(model), "_check_early_stop_heuristic", never)
        found = their_plain_search(model, prompt, width, max_tokens, eos_token_id=eos)
    return found


def their_plain_search(model, prompt, width, max_tokens, **options):
    found = model.generate(
        torch.tensor([prompt]),
        attention_mask=torch.ones(1, len(prompt), dtype=torch.long),
        do_sample=False,
        num_beams=width,
        num_return_sequences=width,
        max_new_tokens=max_tokens,
        **options,
    ).tolist()
    eos, start = options["eos_token_id"], len(prompt)
    return [s[: s.index(eos, start) + 1] if eos in s[start:] else s for s in found]


def reference(model):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)


@pytest.mark.parametrize(("width", "length_penalty"), [(2, 1), (4, 0), (5, 2), (3, -1), (6, 1)])
def test_the_sequences_of_transformers(model, llm, monkeypatch, width, length_penalty):
    theirs, found = reference(model), search(llm, PROMPTS, width, 12, length_penalty=length_penalty)
    for prompt, sequences in zip(PROMPTS, found, strict=True):
        expected = their_search(theirs, prompt, width, 12, length_penalty, 2, monkeypatch)
        assert [tokens for tokens, _ in sequences] == expected
        if length_penalty == 0:  # then the rules are the same as they stand
            options = {"eos_token_id": 2, "length_penalty": 0.0}
            assert their_plain_search(theirs, prompt, width, 12, **options) == expected
    assert {tokens[-1] == 2 for sequences in found for tokens, _ in sequences} == {True, False}


@pytest.mark.full
def test_the_sequences_of_transformers_on_a_real_model(smollm, monkeypatch):
    llm, theirs = LLM(smollm, dtype="float32"), reference(smollm)
    ask = [{"role": "user", "content": "What is the capital of France?"}]
    tokenizer = llm.get_tokenizer()
    chat = tokenizer.apply_chat_template(ask, tokenize=False, add_generation_prompt=True)
    for prompt in map(tokenizer.encode, ["Once upon a time", "def fibonacci(n):", chat]):
        (found,) = search(llm, [prompt], 4, 20)
        expected = their_search(theirs, prompt, 4, 20, 1.0, 2, monkeypatch)
        assert [tokens for tokens, _ in found] == expected


def test_one_beam_is_greedy_and_logprobs_add_up(llm):
    params = SamplingParams(temperature=0, max_tokens=9, ignore_eos=True, logprobs=2)
    (greedy,) = generate(llm, PROMPTS[1:2], params)[0].outputs
    (result,) = llm.beam_search([PROMPTS[1]], BeamSearchParams(1, 9, ignore_eos=True))
    (sequence,) = result.sequences
    assert sequence.tokens == PROMPTS[1] + greedy.token_ids
    assert (sequence.logprobs, sequence.finish_reason) == (greedy.logprobs, "length")
    assert sequence.cum_logprob == greedy.cumulative_logprob


@pytest.mark.parametrize("caching", [True, False])
def test_beams_compute_each_token_once_and_leave_no_partial_block(model, caching):
    llm, counts = load(model, enable_prefix_caching=caching), []
    runner, pool = runner_of(llm), llm.llm_engine._core.scheduler.kv_cache.block_pool
    forward = runner.forward

    def counting(layout):
        counts.append((layout.num_tokens, pool.num_blocks - pool.num_free_blocks))
        return forward(layout)

    runner.forward = counting
    search(llm, [random_prompt(100, 0, 24)], 4, 10, ignore_eos=True)
    assert counts == [(100, 7)] + [(4, 6 + 4)] * 9  # six blocks of the prompt, and one each
    assert (pool.num_free_blocks, len(pool._key_of)) == (pool.num_blocks, 6)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"max_num_seqs": 1},
        {"max_num_seqs": 3, "max_num_batched_tokens": 5, "async_scheduling": True},
        {"block_size": 4, "max_model_len": 48, "num_gpu_blocks_override": 24},  # just one fits
        {"block_size": 4, "max_model_len": 48, "num_gpu_blocks_override": 33},
        {"enable_prefix_caching": False, "scheduling_policy": "priority"},
    ],
    ids=str,
)
def test_no_schedule_changes_a_bit(tmp_path, options):
    model = save_windowed(tmp_path)
    assert search(load(model, **options), PROMPTS, 3, 27) == search(load(model), PROMPTS, 3, 27)


def spy_on_beams(llm, monkeypatch):
    scheduler, specs = llm.llm_engine._core.scheduler, []
    add = scheduler.add_request
    monkeypatch.setattr(scheduler, "add_request", lambda *a: specs.append(a[0]) or add(*a))
    return specs


@pytest.mark.parametrize("options", [{}, {"max_num_seqs": 3, "async_scheduling": True}], ids=str)
def test_asking_beams_for_few_candidates_changes_no_sequence(model, monkeypatch, options):
    llm = load(model, **options)

    def run(least):
        monkeypatch.setattr(beam_search, "_MIN_CANDIDATES", least)
        params = [
            SamplingParams(n=n, use_beam_search=True, max_tokens=10, stop_token_ids=[5, 6])
            for n in (9, 12, 16, 20)
        ]
        return [[c.token_ids for c in result.outputs] for result in generate(llm, PROMPTS, params)]

    expected, specs = run(24), spy_on_beams(llm, monkeypatch)  # the whole vocabulary
    assert run(1) == expected
    assert len({spec.request_id for spec in specs}) < len(specs)  # some were asked again
    pool = llm.llm_engine._core.scheduler.kv_cache.block_pool
    assert pool.usage == 0


def test_the_candidates_of_a_wide_search_grow_about_linearly(tmp_path, monkeypatch):
    llm = load(save_tiny(tmp_path, vocab_size=2048))
    specs, counts = spy_on_beams(llm, monkeypatch), []
    for width in (100, 1000):
        specs.clear()
        generate(llm, [[3]], SamplingParams(n=width, use_beam_search=True, max_tokens=3))
        counts.append(sum(spec.params.logprobs for spec in specs))
    assert counts[1] < 15 * counts[0]
    assert len({id(spec.params) for spec in specs}) < 20


def test_options_that_forbid_tokens_hold_in_a_search(llm):
    fields = {"allowed_token_ids": [2, 5, 6], "min_tokens": 3, "stop_token_ids": [6]}
    (result,) = generate(llm, [[3]], SamplingParams(n=3, use_beam_search=True, **fields))
    assert len({tuple(choice.token_ids) for choice in result.outputs}) == 3
    for choice in result.outputs:
        assert set(choice.token_ids[:-1]) == {5}
        assert len(choice.token_ids) > 3
        assert choice.stop_reason == (6 if choice.token_ids[-1] == 6 else None)


def test_an_aborted_search_leaves_nothing(llm):
    engine, core = llm.llm_engine, llm.llm_engine._core
    params = SamplingParams(n=4, use_beam_search=True, max_tokens=50, ignore_eos=True)
    engine.add_request("a", {"prompt_token_ids": PROMPTS[1]}, params)
    assert [engine.step() for _ in range(3)] == [[]] * 3
    engine.abort_request("a")
    assert not core.has_work()
    assert core.scheduler.kv_cache.block_pool.usage == 0
    assert not core.beam_searches._search_of


@pytest.mark.parametrize("fields", [{"beam_width": 0}, {"max_tokens": 0}, {"length_penalty": "a"}])
def test_bad_params_name_the_field(llm, fields):
    with pytest.raises(RequestError, match=next(iter(fields))):
        search(llm, PROMPTS, **{"beam_width": 2, "max_tokens": 4} | fields)


@pytest.mark.gpu
def test_on_a_card_with_graphs(model, llm):
    card = load(model, device="cuda", kv_cache_memory_bytes=2**24, max_num_seqs=16)
    ours, expected = (search(each, PROMPTS, 3, 8) for each in (card, llm))
    assert [[tokens for tokens, _ in s] for s in ours] == [[t for t, _ in s] for s in expected]
