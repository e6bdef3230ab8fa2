"""Regexes, choices, grammars and structural tags, and how they meet the other options."""

import json
import re

import pytest

from minivllm import LLM, RequestError
from minivllm.sampling_params import StructuredOutputsParams
from tests.engine.text.small_tokenizers import sentencepiece
from tests.engine.text.structured.conftest import bias, choices, save_with_tokenizer, texts

DIGIT = {"type": "json_schema", "json_schema": {"type": "integer", "minimum": 0, "maximum": 9}}
ANY_TEXT = {"type": "any_text"}
SUM = 'root ::= term ("+" term)?\nterm ::= [1-9] | "(" [a-c] ")" | "[" root "]"'


def tag(begin, content=DIGIT, end=";"):
    return {"type": "tag", "begin": begin, "content": content, "end": end}


def const(value):
    return {"type": "const_string", "value": value}


def sequence(*elements):
    return {"type": "sequence", "elements": list(elements)}


def structural(root):
    return {"structural_tag": {"type": "structural_tag", "format": root}}


@pytest.mark.parametrize("pattern", [r"\d{3}-\w{2}", "龜🫠", "a/b|c\n", "<think>[ab]</s>", ""])
def test_regex(llm, pattern):
    assert all(re.fullmatch(pattern, text, re.ASCII) for text in texts(llm, {"regex": pattern}))


def test_every_choice_can_come_up_also_one_that_begins_another(llm):
    options = ["a", "ab", 'é"\\', ""]
    assert set(texts(llm, {"choice": options}, n=100, temperature=100)) == set(options)


def test_a_sentencepiece_vocabulary_spells_the_same(tmp_path):
    llm = LLM(save_with_tokenizer(tmp_path, sentencepiece()))
    assert set(texts(llm, {"choice": [" the cat", "cat 龜"]}, n=40)) == {" the cat", "cat 龜"}


def test_ebnf(llm):
    found = texts(llm, {"grammar": SUM}, logit_bias=bias(llm, {"[": 1}), n=40)
    assert any("[" in text for text in found)
    for text in found:
        text = re.sub(r"[1-9]|\([a-c]\)", "t", text)
        while (simpler := re.sub(r"\[t(\+t)?\]", "t", text)) != text:
            text = simpler
        assert text in ("t", "t+t")


def test_an_ebnf_rule_does_not_swallow_what_follows_it(llm):
    grammar = 'root ::= digits "0"\ndigits ::= [0-2]+'
    assert all(re.fullmatch("[0-2]+0", text) for text in texts(llm, {"grammar": grammar}))


def test_lark_with_added_tokens_and_a_schema(llm):
    grammar = 'start: <tool_call> "<think>" <|call|> /<x>/ %json {"const": 1} // <think> %json'
    (text,) = texts(llm, {"grammar": grammar}, n=1, skip_special_tokens=False)
    assert text == "<tool_call><think><|call|><x>1"


SEPARATED = {"type": "tags_with_separator", "tags": [tag("a"), tag("b")], "separator": "|"}
TRIGGERED = {"type": "triggered_tags", "triggers": ["f"], "tags": [tag("f="), tag("f!")]}
SPECIAL = {"type": "triggered_tags", "triggers": ["<|call|>"], "tags": [tag("<|call|>=")]}
TAGS = [
    (tag("<|call|>", end=["x", "y"]), r"<\|call\|>\d[xy]"),
    (SEPARATED | {"at_least_one": True}, r"[ab]\d;(\|[ab]\d;)*"),
    (SEPARATED | {"stop_after_first": True}, r"([ab]\d;)?"),
    (sequence({"type": "optional", "content": const("a")}, const("b"), DIGIT), r"a?b\d"),
    ({"type": "or", "elements": [{"type": "regex", "pattern": "x+"}, const("")]}, "x*"),
    ({"type": "plus", "content": {"type": "grammar", "grammar": 'root ::= "a" [0-1]'}}, "(a[01])+"),
    (sequence(tag("<", ANY_TEXT, "ff"), DIGIT), r"<((?!ff).)*ff\d"),
    (sequence(ANY_TEXT | {"excludes": [";"]}, tag("f")), r"[^f;]*f\d;"),
    (tag("", ANY_TEXT, "<|call|>"), r".*<\|call\|>"),
    (TRIGGERED, r"([^f]|f[=!]\d;)*"),
    (TRIGGERED | {"at_least_one": True}, r"f[=!]\d;([^f]|f[=!]\d;)*"),
    (TRIGGERED | {"stop_after_first": True}, r"[^f]*(f[=!]\d;)?"),
    (TRIGGERED | {"stop_after_first": True, "at_least_one": True}, r"f[=!]\d;"),
    (tag("[", TRIGGERED, ";"), r"\[([^f;]|f[=!]\d;)*;"),
    (SPECIAL, r"((?!<\|call\|>).|<\|call\|>=\d;)*"),
]


@pytest.mark.parametrize(("root", "pattern"), TAGS, ids=[pattern for _, pattern in TAGS])
def test_structural_tag(llm, root, pattern):
    ending = 9 if root["type"] == "triggered_tags" else 0
    favoured = bias(llm, {"f": 14, ";": 10, "<|call|>": 10, "</s>": ending})
    fields = {"logit_bias": favoured, "skip_special_tokens": False, "temperature": 3}
    found = texts(llm, structural(root), **fields)
    assert [text for text in found if not re.fullmatch(pattern, text, re.DOTALL)] == []
    assert len(set(found)) > 1
    assert r"\d" not in pattern or any(re.search(r"\d[;xy]?$|\d;", text) for text in found)


def test_structural_tag_in_the_old_form(llm):
    shared = {"schema": DIGIT["json_schema"], "end": ";"}
    structures = [shared | {"begin": begin} for begin in ("f=", "f!")]
    old = json.dumps({"type": "structural_tag", "structures": structures, "triggers": ["f"]})
    fields = {"logit_bias": bias(llm, {"f": 5, "</s>": 3})}
    assert texts(llm, {"structural_tag": old}, **fields) == texts(
        llm, structural(TRIGGERED), **fields
    )


@pytest.mark.parametrize(
    ("constraint", "reason"),
    [
        ({"regex": "("}, "unclosed group"),
        ({"regex": "(?=a)"}, "look-around"),
        ({"regex": r"[^\s\S]"}, "No text matches"),
        ({"regex": 5}, "must be a string"),
        ({"regex": "\ud800"}, "surrogate"),
        ({"choice": []}, "at least one string"),
        ({"choice": "ab"}, "at least one string"),
        ({"grammar": "root ::= missing"}, "'missing' not found"),
        ({"grammar": "start: missing"}, "missing"),
        (structural({"type": "xml"}), "'xml' is not among"),
        (structural({"type": "sequence"}), "lacks the field 'elements'"),
        (structural(const("a") | {"colour": 1}), "'colour'"),
        (structural(sequence(ANY_TEXT, DIGIT)), "Free text must come last"),
        (structural(TRIGGERED | {"triggers": ["g"]}), "exactly one trigger"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_enforced_is_refused(llm, constraint, reason):
    with pytest.raises(RequestError, match=f"(?s)cannot be enforced.*{reason}"):
        choices(llm, constraint)


@pytest.mark.parametrize("kinds", [{}, {"json_object": False}, {"regex": "a", "choice": ["a"]}])
def test_exactly_one_kind(kinds):
    with pytest.raises(RequestError, match="exactly one"):
        StructuredOutputsParams(**kinds)


def test_a_stop_token_ends_only_a_complete_output(llm):
    stop = bias(llm, {"<|turn|>": 100})
    (choice,) = choices(llm, {"regex": "x{3,9}"}, n=1, logit_bias=stop, stop_token_ids=list(stop))
    assert (choice.text, choice.stop_reason) == ("xxx", *stop)


def test_ignore_eos_adds_nothing_to_a_complete_output(llm):
    fields = {"ignore_eos": True, "max_tokens": 9, "logit_bias": bias(llm, {"</s>": 2}), "n": 30}
    for choice in choices(llm, {"regex": "xy?"}, **fields):
        assert (choice.text in ("x", "xy"), len(choice.token_ids)) == (True, 9)


def test_a_constraint_that_cannot_be_met_is_an_error_and_never_free_text(llm):
    (choice,) = choices(llm, {"regex": "xy"}, n=1, bad_words=["y"])
    assert (choice.text, choice.finish_reason) == ("x", "error")
    dead_end = {"grammar": 'start: "y" | "x" never\nnever: never "z"'}
    (choice,) = choices(llm, dead_end, n=1, logit_bias=bias(llm, {"x": 100}))
    assert choice.finish_reason == "error"
    assert "cannot be completed" in choice.stop_reason


def test_it_needs_a_tokenizer(model):
    with pytest.raises(RequestError, match="needs a tokenizer"):
        choices(LLM(model, skip_tokenizer_init=True), {"regex": "a"}, [5, 6])
