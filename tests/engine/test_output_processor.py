"""The output processor, fed by hand with what a core could send."""

import random
import tracemalloc
from dataclasses import replace

import pytest

from minivllm.engine.input_processor import ProcessedRequest
from minivllm.engine.output_processor import OutputProcessor
from minivllm.engine.text.tokenizer import Vocabulary
from minivllm.protocol.core import (
    EngineCoreOutput,
    EngineCoreOutputs,
    EngineCoreRequest,
    FirstOutput,
    SchedulerStats,
    TokenLogprobs,
)
from minivllm.sampling_params import RequestOutputKind, SamplingParams
from tests.engine.text.small_tokenizers import byte_level

TOKENIZER = byte_level()
VOCABULARY = Vocabulary(TOKENIZER)


def start(**fields):
    processor = OutputProcessor(VOCABULARY)
    core = EngineCoreRequest("0", [0, 5], SamplingParams(**fields), VOCABULARY.size)
    return processor, processor.add(ProcessedRequest("caller", None, core, 0.0))


def send(processor, *outputs):
    return processor.process(EngineCoreOutputs(list(outputs), SchedulerStats(), 1.0))


def run(tokens, finish_reason, next_size, reads, **fields):
    """The choice's outputs, when tokens come `next_size()` at a time and `reads()` says to read."""
    processor, state = start(logprobs=0, **fields)
    outputs, done = [], 0
    while done < len(tokens):
        group = tokens[done : done + next_size()]
        first = None if done else FirstOutput(0, 0.5)
        done += len(group)
        logprobs = [TokenLogprobs([token], [-token / 7], 1) for token in group]
        reason = finish_reason if done == len(tokens) else None
        ready, _ = send(processor, EngineCoreOutput("0", group, reason, None, logprobs, first))
        if ready and (reads() or not state.num_open_choices):
            outputs += state.take_output().outputs
    assert processor.take_stats().num_generation_tokens == len(state.choices[0].token_ids)
    assert processor.num_unfinished_requests == 0
    return outputs


def test_results_do_not_depend_on_grouping_kind_or_reading_pace():
    rng, reasons = random.Random(0), set()
    for _ in range(500):
        text = "".join(rng.choices(["a", "b", " the", "龜", "🦀", "</s>"], k=12))
        tokens = TOKENIZER.encode(text).ids[: rng.randint(4, 30)]
        reason = rng.choice(["stop", "length"])
        fields = {
            "stop": rng.sample(["ab", "he", "龜a", "e🦀", "bbb"], k=rng.randint(0, 2)),
            "min_tokens": rng.choice([0, 3]),
            "include_stop_str_in_output": rng.random() < 0.5,
            "skip_special_tokens": rng.random() < 0.5,
        }
        expected = run(tokens, reason, lambda: 1, lambda: True, **fields)[-1]
        reasons.add((expected.finish_reason, type(expected.stop_reason)))

        for kind in RequestOutputKind:
            pace = (lambda: rng.randint(1, 5), lambda: rng.random() < 0.5)
            outputs = run(tokens, reason, *pace, output_kind=kind, **fields)
            whole = outputs[-1]
            if kind is RequestOutputKind.DELTA:
                whole = replace(
                    whole,
                    text="".join(o.text for o in outputs),
                    token_ids=[token for o in outputs for token in o.token_ids],
                    logprobs=[position for o in outputs for position in o.logprobs],
                )
            else:
                assert all(whole.text.startswith(o.text) for o in outputs)
                assert kind is RequestOutputKind.CUMULATIVE or len(outputs) == 1
            assert whole == expected
    assert len(reasons) == 3


def test_stop_string_aborts_in_the_core_and_late_tokens_are_dropped():
    processor, state = start(stop="b")
    a, b = TOKENIZER.token_to_id("a"), TOKENIZER.token_to_id("b")

    first = EngineCoreOutput("0", [a, b, a], first=FirstOutput(0, 0.5))
    assert send(processor, first) == ([state], ["0"])
    assert send(processor, EngineCoreOutput("0", [a], "length")) == ([], [])
    assert processor.abort(state) == []

    [choice] = state.take_output().outputs
    assert (choice.text, choice.token_ids, choice.stop_reason) == ("a", [a, b], "b")


def test_first_output_has_the_prompt_logprobs_whichever_choice_is_first():
    processor, state = start(n=2, prompt_logprobs=1, output_kind=RequestOutputKind.DELTA)
    assert send(processor, EngineCoreOutput("0.1", [9], first=FirstOutput(2, 0.5))) == ([], [])

    first = FirstOutput(0, 0.5, [TokenLogprobs([5, 7], [-3.0, -1.0], 4)])
    send(processor, EngineCoreOutput("0", [8], first=first))

    output = state.take_output()
    assert [(o.index, o.token_ids) for o in output.outputs] == [(0, [8]), (1, [9])]
    assert output.prompt_logprobs[0] is None
    assert [(token, p.rank) for token, p in output.prompt_logprobs[1].items()] == [(5, 4), (7, 1)]
    assert output.num_cached_tokens == 0


@pytest.mark.parametrize("failed", ["0", "0.1"])
def test_a_choice_that_fails_in_the_core_says_why_and_the_other_goes_on(failed):
    processor, state = start(n=2)
    [other] = {"0", "0.1"} - {failed}

    send(processor, EngineCoreOutput(failed, [], "error", error="The logits are NaN."))
    assert processor.num_unfinished_requests == 1
    send(processor, EngineCoreOutput(other, [9], "length", first=FirstOutput(0, 0.5)))

    output = state.take_output()
    assert output.finished
    ends = {(choice.finish_reason, choice.stop_reason) for choice in output.outputs}
    assert ends == {("error", "The logits are NaN."), ("length", None)}


def test_output_that_cannot_be_processed_fails_its_choice_alone(monkeypatch):
    processor, state = start(n=2)
    monkeypatch.setattr(state.choices[0]._detokenizer, "decode", lambda token: 1 / 0)
    first = FirstOutput(0, 0.5)

    _, stopped = send(processor, *(EngineCoreOutput(i, [7], first=first) for i in ("0", "0.1")))

    assert stopped == ["0"]
    assert [choice.finish_reason for choice in state.take_output().outputs] == ["error", None]


@pytest.mark.parametrize("kind", list(RequestOutputKind))
def test_reader_that_has_stopped_costs_its_tokens_and_no_more(kind):
    processor, _ = start(output_kind=kind, max_tokens=None)
    send(processor, EngineCoreOutput("0", [7], first=FirstOutput(0, 0.5)))
    tracemalloc.start()
    try:
        for _ in range(4000):
            send(processor, EngineCoreOutput("0", [7]))
            processor.take_stats()
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()

    assert held < 4000 * 100
