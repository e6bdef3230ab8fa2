"""A reasoning model is constrained only after its thinking, which may have a budget."""

import re

import numpy as np
import pytest

from minivllm import LLM, RequestError, SamplingParams
from minivllm.core.thinking import ThinkingMasks
from minivllm.protocol.core import TokenTable
from minivllm.sampling_params import StructuredOutputsParams
from tests.engine.text.structured.conftest import bias, choices, texts

THINK = {"reasoning_markers": ("<think>", "</think>")}
YES = {"choice": ["yes"]}


def test_open_thinking_is_what_it_would_be_without_a_grammar(llm):
    fields = {"logit_bias": bias(llm, {"</think>": 3, "</s>": -100}), "n": 8} | THINK
    free = choices(llm, None, "<|turn|><think>\n", **fields)
    constrained = texts(llm, YES, "<|turn|><think>\n", **fields)
    assert constrained == [c.text.split("</think>")[0] + "</think>yes" for c in free]


def test_thinking_cannot_end_the_output_without_an_answer(llm):
    favoured = bias(llm, {"</s>": 100, "</think>": 50})
    assert texts(llm, YES, "<think>", logit_bias=favoured, n=1, **THINK) == ["</think>yes"]


@pytest.mark.parametrize("prompt", ["the cat", "the <think> cat<|turn|>", "</think><|turn|>"])
def test_the_model_may_think_or_answer_at_once(llm, prompt):
    fields = {"logit_bias": bias(llm, {"</think>": 10}), "temperature": 3, "n": 40}
    found = texts(llm, YES, prompt, **fields, **THINK)
    assert all(re.fullmatch("(<think>.*</think>)?yes", text, re.DOTALL) for text in found)
    assert {text == "yes" for text in found} == {True, False}


def test_closed_thinking_is_not_opened_again(llm, model):
    fields = {"logit_bias": bias(llm, {"<think>": 100}), "n": 1} | THINK
    assert texts(llm, YES, "<think>\n\n</think>\n\n", **fields) == ["yes"]
    at_once = LLM(model, structured_outputs_config={"enable_in_reasoning": True})
    assert texts(at_once, YES, "<think>", **fields) == ["yes"]


def test_markers_of_several_tokens_that_an_answer_may_begin_like(llm):
    fields = {"logit_bias": bias(llm, {"z": 12, "!": 12}), "temperature": 3, "n": 60}
    found = texts(llm, {"regex": "[<y]x"}, reasoning_markers=("<q>", "z!"), **fields)
    assert all(re.fullmatch("(<q>((?!z!).)*z!)?[<y]x", text, re.DOTALL) for text in found)
    assert {text[:2] for text in found} == {"<q", "<x", "yx"}


def test_no_token_runs_past_the_end_of_the_thinking():
    tokens = [b"</s>", b"a", b"</", b"t", b">", b">x", b"t>x", b"</t>", b"</t>x"]
    masks = ThinkingMasks(TokenTable(tokens, [0], [0]), b"<t>", b"</t>")
    allowed = [np.unpackbits(mask.view(np.uint8), bitorder="little") for mask in masks.free]
    banned = [{t for t, bit in zip(tokens, bits, strict=False) if not bit} for bits in allowed]
    always = {b"</s>", b"</t>x"}
    assert banned == [always, always, always | {b"t>x"}, always | {b">x"}]


@pytest.mark.parametrize(("budget", "end"), [(0, "</think>"), (3, "</think>"), (2, "END")])
def test_the_budget_forces_the_end_of_the_thinking(llm, budget, end):
    fields = {"logit_bias": bias(llm, {"x": 100}), "n": 1, "thinking_token_budget": budget}
    fields["reasoning_markers"] = ("<think>", end)
    assert texts(llm, YES, "<think>", **fields) == ["x" * budget + end + "yes"]
    (free,) = choices(llm, None, "<think>", max_tokens=10, **fields)
    assert re.fullmatch(f"x{{{budget}}}{end}x+", free.text)
    (never_thought,) = choices(llm, None, max_tokens=10, **fields)
    assert never_thought.text == "x" * 10


def test_a_budget_needs_markers(llm):
    with pytest.raises(RequestError, match="--reasoning-parser"):
        choices(llm, None, thinking_token_budget=5)


def test_the_markers_come_from_the_chat_template_or_the_parser(llm, model):
    structured = StructuredOutputsParams(**YES)
    params = SamplingParams(structured_outputs=structured, logit_bias=bias(llm, {"</think>": 100}))
    template, messages = "{{ messages[0].content }}<think>", [{"role": "user", "content": "cat"}]
    results = [
        *llm.chat(messages, params, use_tqdm=False, chat_template=template),
        *LLM(model, reasoning_parser="qwen3").generate("<think>", params, use_tqdm=False),
        *llm.generate("<think>", params, use_tqdm=False),
    ]
    assert [result.outputs[0].text for result in results] == ["</think>yes"] * 2 + ["yes"]
