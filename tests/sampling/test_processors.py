"""Custom logits processors, and the modes of logprobs."""

import pytest
import torch

from minivllm import AsyncEngineArgs, ConfigError, RequestError, SamplingParams
from tests.checkpoints import save_tiny
from tests.generation import bits, generate, load, random_prompt, their_logits
from tests.sampling.processors import Counting, Echoing, MinP, only
from tests.test_invariance import spy_on_preemption
from tests.worker.gpu.simulate import rehearse, runner_of

PROMPT = random_prompt(9)
TIGHT = {"block_size": 4, "max_model_len": 40, "num_gpu_blocks_override": 18, "max_num_seqs": 4}
ON_A_CARD = {"device": "cuda", "kv_cache_memory_bytes": 2**24, "max_num_seqs": 4}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def llm(model):
    return load(model)


def check_counting(llm):
    """Requests of many lengths, so that rows are freed, refilled and moved."""
    lengths = [20, 3, 25, 1, 9, 14, 2, 18]
    params = [
        SamplingParams(max_tokens=length, extra_args={"count_from": 10 * i + 3})
        for i, length in enumerate(lengths)
    ]
    params.insert(2, SamplingParams(max_tokens=9, extra_args={"echo": True}))
    prompts = [random_prompt(9, seed) for seed in range(len(params))]
    found = [result.outputs[0].token_ids for result in generate(llm, prompts, params)]
    assert found.pop(2) == prompts[2]
    assert found == [list(range(10 * i + 3, 10 * i + 3 + n)) for i, n in enumerate(lengths)]


@pytest.mark.parametrize("overlap", [False, True])
def test_classes_follow_their_requests_through_preemption(model, llm, monkeypatch, overlap):
    processors = [Counting, "tests.sampling.processors:Echoing"]
    own = load(model, logits_processors=processors, async_scheduling=overlap, **TIGHT)
    victims = spy_on_preemption(monkeypatch)
    check_counting(own)
    assert victims
    plain = SamplingParams(seed=1, logprobs=2)
    assert bits(generate(own, [PROMPT], plain)[0]) == bits(generate(llm, [PROMPT], plain)[0])


def test_on_the_gpu_runner_the_host_does_not_wait(model):
    options = {"logits_processors": [Counting, Echoing, MinP], "enforce_eager": True}
    card = rehearse(model, logprobs_mode="processed_logits", **options)
    with runner_of(card).gpu.forbid_syncs():
        check_counting(card)
        generate(card, [PROMPT], SamplingParams(top_p=0.5, logprobs=1, max_tokens=2))


@pytest.mark.gpu
def test_on_a_card_with_graphs(model):
    options = {"logits_processors": [Counting, Echoing, MinP], "logprobs_mode": "processed_logits"}
    check_counting(load(model, **options, **ON_A_CARD))


def test_an_argmax_invariant_class_sees_the_temperature(model, llm):
    fields = {"seed": 3, "temperature": 2.5, "max_tokens": 40, "ignore_eos": True}
    (own,) = generate(load(model, logits_processors=[MinP]), [PROMPT], SamplingParams(**fields))
    with_min_p, without = generate(
        llm, [PROMPT] * 2, [SamplingParams(min_p=0.3, **fields), SamplingParams(**fields)]
    )
    assert bits(own) == bits(with_min_p) != bits(without)


def test_functions_of_one_request(llm):
    def after_the_last(output_ids, logits):
        return only(logits, output_ids[-1] + 2 if output_ids else 50)

    def from_the_prompt(prompt_ids, output_ids, logits):
        return only(logits, prompt_ids[-1 - len(output_ids)])

    functions = [[after_the_last], None, [after_the_last, from_the_prompt]]
    params = [SamplingParams(seed=0, max_tokens=3, logits_processors=f) for f in functions]
    first, plain, both = (r.outputs[0].token_ids for r in generate(llm, [PROMPT] * 3, params))
    assert (first, both) == ([50, 52, 54], PROMPT[:-4:-1])
    assert plain == generate(llm, [PROMPT], params[1])[0].outputs[0].token_ids


def test_a_function_that_raises_fails_only_its_request(model):
    params = [
        SamplingParams(extra_args={"echo": True}),
        SamplingParams(logits_processors=[lambda output_ids, logits: 1 / 0]),
        SamplingParams(ignore_eos=True),
    ]
    results = generate(load(model, logits_processors=[Echoing]), [PROMPT] * 3, params)
    echoed, broken, plain = (result.outputs[0] for result in results)
    assert [c.finish_reason for c in (echoed, broken, plain)] == ["error", "error", "length"]
    assert echoed.token_ids == PROMPT
    assert "ZeroDivisionError" in broken.stop_reason


def test_what_cannot_work_is_refused(model, llm):
    with pytest.raises(RequestError, match="--logits-processors"):
        generate(llm, [PROMPT], SamplingParams(extra_args={"count_from": 1}))
    own = load(model, logits_processors=[Counting])
    with pytest.raises(RequestError, match="count_from must be"):
        generate(own, [PROMPT], SamplingParams(extra_args={"count_from": "a"}))
    for name, reason in [("no.such:Class", "Cannot load"), ("json:dumps", "not a subclass")]:
        with pytest.raises(ConfigError, match=reason):
            load(model, logits_processors=[name])


def test_what_cannot_reach_another_process_is_refused(model):
    from minivllm import AsyncLLM
    from minivllm.engine.supervision.wire import check_sendable

    class Local(Counting):
        pass

    with pytest.raises(ConfigError, match="top level of a module"):
        AsyncLLM.from_engine_args(AsyncEngineArgs(model, logits_processors=[Local]))
    with pytest.raises(RequestError, match="AdapterLogitsProcessor"):
        check_sendable(SamplingParams(logits_processors=[print]))
    with pytest.raises(RequestError, match="plain data"):
        check_sendable(SamplingParams(extra_args={"a": object()}))


@pytest.mark.parametrize(
    "mode", ["raw_logprobs", "raw_logits", "processed_logprobs", "processed_logits"]
)
def test_logprobs_mode(model, mode):
    from transformers import TopKLogitsWarper, TopPLogitsWarper

    shared = {"logit_bias": {7: 3.0}, "top_k": 12, "top_p": 0.8, "logprobs": -1, "max_tokens": 1}
    params = [SamplingParams(temperature=t, **shared) for t in (0.7, 0)]
    results = generate(load(model, logprobs_mode=mode, max_logprobs=-1), [PROMPT] * 2, params)
    for each, result in zip(params, results, strict=True):
        expected = their_logits(model, PROMPT)[-1:]
        if mode.startswith("processed"):
            expected[0, 7] += 3
            if each.temperature:
                expected = TopKLogitsWarper(12)(None, expected / each.temperature)
                expected = TopPLogitsWarper(0.8)(None, expected)
        expected = expected[0] if mode.endswith("logits") else expected[0].log_softmax(-1)
        (position,) = result.outputs[0].logprobs
        ours = torch.tensor([position[token].logprob for token in range(256)])
        torch.testing.assert_close(ours, expected, rtol=0, atol=1e-4)
