"""Whatever the drafts hold, the answer has the same bits as without them."""

import pytest

from minivllm import LLM, SamplingParams
from minivllm.sampling_params import StructuredOutputsParams
from tests.engine.text.small_tokenizers import byte_level
from tests.generation import bits, generate, load, random_prompt
from tests.spec_decode.scripted import config_for, counted, counts, load_scripted, script

SMALL = {"num_gpu_blocks_override": 200, "max_model_len": 96, "num_threads": 1}
SHARES_WRONG = {"all right": 0, "mixed": 0.3, "all wrong": 1}


def params_with(**fields):
    shared = {"seed": 3, "max_tokens": 30, "ignore_eos": True, "logprobs": 2}
    return SamplingParams(**shared | fields)


PARAMS = [
    params_with(temperature=0, prompt_logprobs=1),
    params_with(top_k=20, top_p=0.9, min_p=0.01, n=3, logprobs=None),
    params_with(repetition_penalty=1.3, frequency_penalty=0.5, presence_penalty=1, logprobs=0),
    params_with(logit_bias={5: 100}, min_tokens=6, stop_token_ids=[5]),
    params_with(allowed_token_ids=[7, 8, 9], frequency_penalty=2),
    params_with(max_tokens=None),  # to the end of the context
    params_with(max_tokens=2),
]
PROMPTS = [random_prompt(length, seed=length) for length in (1, 16, 31, 5, 9, 70, 3)]


@pytest.fixture(scope="module")
def plain(model):
    return generate(load(model, **SMALL), PROMPTS, PARAMS)


@pytest.mark.parametrize("share_wrong", SHARES_WRONG.values(), ids=SHARES_WRONG)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_gpu_blocks_override": 56, "block_size": 4},
        {"async_scheduling": True, "enforce_eager": True, "max_num_batched_tokens": 13},
    ],
    ids=["default", "preempted", "overlapped in small steps"],
)
def test_no_bit_changes(model, plain, options, share_wrong):
    llm = load_scripted(model, **SMALL | options)
    script(llm, plain, share_wrong)
    for _ in range(2):  # the second time from the cache
        results, drafted, accepted = counted(llm, PROMPTS, PARAMS)
        assert list(map(bits, results)) == list(map(bits, plain))
        assert drafted > 50
        # Beside a prefill in a small step, drafts are short, and so more of them is accepted.
        mixed = 0.7 if "max_num_batched_tokens" in options else 0.5
        assert accepted / drafted == pytest.approx({0: 1, 0.3: mixed, 1: 0}[share_wrong], abs=0.2)
    values = {metric.name: metric for metric in llm.get_metrics()}
    assert bool(values["vllm:num_preemptions"].value) == ("block_size" in options)
    assert values["vllm:kv_cache_usage_perc"].value == 0


def test_an_output_is_cached_without_its_wrong_drafts(model, plain):
    llm = load_scripted(model, **SMALL, block_size=4)
    script(llm, plain, 0.5)
    (first,) = generate(llm, PROMPTS[2:3], PARAMS[2])
    longer, params = PROMPTS[2] + list(first.outputs[0].token_ids), params_with(max_tokens=1)
    (second,) = generate(llm, [longer], params)
    assert second.num_cached_tokens == 60
    assert bits(second) == bits(generate(load(model, **SMALL), [longer], params)[0])


def test_five_tokens_with_drafts_of_four(model):
    params = params_with(logit_bias={9: 100}, max_tokens=5)
    llm = load_scripted(model, **SMALL)
    script(llm, generate(load(model, **SMALL), [[4]], params), 0)
    (result,), drafted, accepted = counted(llm, [[4]], params)
    assert (list(result.outputs[0].token_ids), drafted, accepted) == ([9] * 5, 3, 3)
    by_position = next(m for m in llm.get_metrics() if m.name.endswith("_per_pos"))
    assert by_position.values == [1, 1, 1, 0]


def test_a_stop_token_inside_an_accepted_draft(model, plain):
    answer = list(plain[2].outputs[0].token_ids)
    index = next(i for i in (2, 3, 7, 8) if answer[i] not in answer[:i])
    params = PARAMS[2].clone()
    params.stop_token_ids = [answer[index]]
    llm = load_scripted(model, **SMALL)
    script(llm, plain, 0)
    (choice,) = generate(llm, PROMPTS[2:3], params)[0].outputs
    assert (list(choice.token_ids), choice.stop_reason) == (answer[: index + 1], answer[index])
    assert len(choice.logprobs) == index + 1


def test_a_request_with_a_logits_processor_runs_without_drafts(model, plain):
    seen = []

    def note(output_ids, logits):
        seen.append(len(output_ids))
        return logits

    params = PARAMS[2].clone()
    params.logits_processors = [note]
    llm = load_scripted(model, **SMALL)
    script(llm, plain, 0)
    results, drafted, _ = counted(llm, PROMPTS[0:3:2], [PARAMS[0], params])
    assert list(map(bits, results)) == list(map(bits, plain[0:3:2]))
    assert seen == list(range(30))
    assert drafted


@pytest.fixture(scope="module")
def with_text(tmp_path_factory):
    pytest.importorskip("llguidance")
    from tests.engine.text.structured.conftest import save_with_tokenizer

    return save_with_tokenizer(tmp_path_factory.mktemp("with-text"), byte_level())


def test_grammars_thinking_and_words(with_text):
    plain = LLM(with_text, device="cpu", **SMALL)
    encode = plain.get_tokenizer().encode
    a, b = (encode(text, add_special_tokens=False)[0] for text in "ab")
    schema = {"type": "array", "items": {"enum": ["yes", "no", 12]}, "minItems": 4}
    thinking = {"reasoning_markers": ("<think>", "</think>"), "thinking_token_budget": 7}
    cases = {
        "json": {"structured_outputs": StructuredOutputsParams(json=schema), "n": 2},
        "regex": {"structured_outputs": StructuredOutputsParams(regex="[a-f]{9}-[0-9]{5}")},
        "one<think>": thinking,
        "two<think>": thinking | {"structured_outputs": StructuredOutputsParams(choice=["x y"])},
        "words": {"allowed_token_ids": [a, b], "bad_words": ["aa"]},
        "stop": {"allowed_token_ids": [a, b], "stop": "abb", "min_tokens": 2},
        # After six tokens no token is allowed, which must fail just there.
        "fails": {
            "structured_outputs": StructuredOutputsParams(regex="[ab]{6}c"),
            "allowed_token_ids": [a, b],
        },
    }
    params = [params_with(ignore_eos=False, **fields) for fields in cases.values()]
    expected = plain.generate(list(cases), params, use_tqdm=False)
    failed = expected[-1].outputs[0]
    assert (len(failed.token_ids), failed.finish_reason) == (6, "error")

    llm = LLM(with_text, device="cpu", speculative_config=config_for(4), **SMALL)
    for share_wrong in SHARES_WRONG.values():
        script(llm, expected, share_wrong)
        results = llm.generate(list(cases), params, use_tqdm=False)
        assert list(map(bits, results)) == list(map(bits, expected))
        assert [r.outputs[0].text for r in results] == [r.outputs[0].text for r in expected]
    assert counts(llm)[1] > 100


def test_adapters(model, tmp_path):
    pytest.importorskip("peft")
    from tests.lora.adapters import KINDS, save_adapter

    loras = [save_adapter(model, tmp_path / kind, **KINDS[kind]) for kind in ("all", "patterns")]
    options = SMALL | {"enable_lora": True, "max_loras": 2}

    def run(llm):
        prompts = [{"prompt_token_ids": prompt} for prompt in PROMPTS[:3]]
        return llm.generate(prompts, PARAMS[:3], lora_request=[*loras, None], use_tqdm=False)

    expected, llm = run(load(model, **options)), load_scripted(model, **options)
    script(llm, expected, 0.3)
    assert list(map(bits, run(llm))) == list(map(bits, expected))
    assert counts(llm)[1] > 30
