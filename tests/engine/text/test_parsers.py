"""Each parser gives one result however its input is split, and neither invents nor drops text."""

import json
import random
from itertools import pairwise

import pytest

from minivllm.engine.text.parsing.dialect import FORMATS
from minivllm.engine.text.parsing.reply import ReplyParser

XML, HERMES, LISTED, NEMO, MISTRAL, PYTHONIC, LLAMA = FORMATS.values()
IDS = ["xml", "hermes", "listed", "nemo", "mistral", "pythonic", "llama"]
every_format = pytest.mark.parametrize("form", FORMATS.values(), ids=IDS)
THINK = ("<think>", "</think>")
PROPERTIES = {
    "id": {"type": "integer"},
    "text": {"type": "string"},
    "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "unit": {"$ref": "#/$defs/Unit"},
    "on": {"type": "boolean"},
    "deep": {"type": "array"},
}
TOOLS = {"f": {"properties": PROPERTIES, "$defs": {"Unit": {"enum": ["1", "2"]}}}, "get-time": {}}
F42 = ("f", '{"id": 42}')


def parse(pieces, form=None, markers=None, starts_thinking=False):
    """The parts, with neighbours of a kind joined, and whether the calls are complete."""
    parser = ReplyParser(markers, starts_thinking, form, TOOLS)
    parts = []
    for number, piece in enumerate(pieces, 1):
        for kind, text in parser.feed(piece, is_last=number == len(pieces)):
            assert text
            text.encode()
            if parts and parts[-1][0] == kind != "call":
                text = parts.pop()[1] + text
            parts.append((kind, text))
    return parts, parser.has_complete_calls


def however_split(text, *options):
    whole = parse([text], *options)
    assert parse([*text, ""], *options) == whole, text
    for cut in range(len(text)):
        assert parse([text[:cut], text[cut:]], *options) == whole, (text, cut)
    return whole


def expected(*items):
    parts = []
    for item in items:
        is_call = isinstance(item, tuple)
        parts += [("call", item[0]), ("arguments", item[1])] if is_call else [("content", item)]
    return parts


def xml(body, name="f"):
    return f"<tool_call>\n<function={name}>\n{body}</function>\n</tool_call>"


def parameter(key, value):
    return f"<parameter={key}>\n{value}\n</parameter>\n"


CALL = '{"name": "f", "arguments": {"id": 42}}'
TAGGED = f"<tool_call>\n{CALL}\n</tool_call>"
CASES = [
    (HERMES, f"Sure.\n\n{TAGGED}\n{TAGGED}\n", ["Sure.", F42, F42]),
    (HERMES, f"{TAGGED}\nDone.", [F42, "\nDone."]),
    (HERMES, f"<tool_call>{CALL}", [F42]),
    (HERMES, f"<tool_call>{CALL[:-1]}\n</tool_call>", [F42]),
    (HERMES, f"<tool_call>[{CALL},\n{CALL},]</tool_call>", [F42, F42]),
    (HERMES, '<tool_call>{"arguments": {"id": 42}, "name": "f"}</tool_call>', [F42]),
    (HERMES, '<tool_call>{"name": "f", "arguments": "{\\"id\\": 42}"}</tool_call>', [F42]),
    (HERMES, '<tool_call>{"name": "other"}</tool_call>', [("other", "{}")]),
    (HERMES, '<tool_call>{"name": "f", "arguments": null}</tool_call>', [("f", "{}")]),
    (HERMES, TAGGED.replace("42}", "42").replace("}", ""), [("f", '{"id": 42\n')]),
    (HERMES, f"<tool_call>no</tool_call> {TAGGED}", ["<tool_call>no</tool_call>", F42]),
    (LLAMA, '{"name": "f", "parameters": {"id": 42}}; ' + CALL, [F42, F42]),
    (LLAMA, '{"type": "function", "name": "f", "parameters": {"id": 42}}', [F42]),
    (LLAMA, f"Wait.<|python_tag|>{CALL}", ["Wait.", F42]),
    (NEMO, f'[TOOL_CALLS] [{CALL[:-1]}, "id": "a12345678"}}, {CALL}]', [F42, F42]),
    (MISTRAL, 'So.[TOOL_CALLS]f[CALL_ID]a12345678[ARGS]{"id": 42}', ["So.", F42]),
    (MISTRAL, '[TOOL_CALLS]f{"id": 4[TOOL_CALLS]f[ARGS]{"id": 42}', [("f", '{"id": 4'), F42]),
    (PYTHONIC, "<|python_start|>[f(id=42,), get-time()]<|python_end|>", [F42, ("get-time", "{}")]),
    (PYTHONIC, '[f(**{"id": 42})] Done.', [F42, " Done."]),
    (PYTHONIC, "[f(a=(true,), from='''\")''')]", [("f", r'{"a": [true], "from": "\")"}')]),
    (PYTHONIC, "[f(id=42), f(id=x)]", [F42, ", f(id=x)]"]),
    (XML, "Look.\n" + xml(parameter("id", 42)), ["Look.", F42]),
    (XML, xml(parameter("id", 42)).removeprefix("<tool_call>"), [F42]),
    (XML, xml('{"id": 42}\n') + TAGGED, [F42, F42]),
    (XML, xml(parameter("text", " 42\n")), [("f", '{"text": " 42\\n"}')]),
    (XML, xml(parameter("note", 7) + parameter("unit", 1)), [("f", '{"note": "7", "unit": "1"}')]),
    (XML, xml(parameter("note", None)), [("f", '{"note": null}')]),
    (XML, xml(parameter("on", True)), [("f", '{"on": true}')]),
    (XML, xml(parameter("id", "NaN") + parameter("x", [1])), [("f", '{"id": "NaN", "x": [1]}')]),
]  # fmt: skip


@pytest.mark.parametrize(("form", "text", "items"), CASES, ids=[case[1] for case in CASES])
def test_calls_are_read_as_models_write_them(form, text, items):
    assert however_split(text, form) == (expected(*items), True)


@every_format
@pytest.mark.parametrize(
    "text",
    [
        "Plain text ending in <tool",
        " Spaces stay. \n",
        "<tool_call>[]</tool_call>",
        '<tool_call>{"name": "\\ud800"}</tool_call>',
        '<tool_call>\n{"name": "f',
        '{"name": "Ada", "parameters": {}}',
        '{"name": "f", "description": "A tool."}',
        "[TOOL_CALLS] is a marker, and <function=g> a tag.",
        "[1, 2] and [f(x)]",
        "[f(id=__import__('os'))]",
        "[f(id=1e999)]",
    ],
)
def test_what_is_no_call_is_content_to_the_letter(form, text):
    assert however_split(text, form) == ([("content", text)], False)


@every_format
def test_what_a_format_writes_it_reads(form):
    tricky = 'é "q" \\ } ] ), </tool_call>\n\t[TOOL_CALLS]'
    calls = [("f", {"id": 42}), ("get-time", {}), ("f", {"text": tricky, "deep": [{"a": [None]}]})]
    parts, is_complete = however_split(form.write(calls), form)
    assert [kind for kind, _ in parts] == ["call", "arguments"] * 3
    assert [
        (n, json.loads(a)) for (_, n), (_, a) in zip(parts[::2], parts[1::2], strict=True)
    ] == calls
    assert (parts[3], is_complete) == (("arguments", "{}"), True)


@every_format
def test_a_call_that_is_cut_off_is_not_mended(form):
    text = form.write([("f", {"text": "one two"})]).partition(" two")[0]
    cut = [("content", text)] if form is PYTHONIC else expected(("f", '{"text": "one'))
    assert however_split(text, form) == (cut, False)


@pytest.mark.parametrize("form", [XML, HERMES, LISTED, NEMO, MISTRAL, LLAMA])
def test_arguments_go_out_before_the_call_ends(form):
    start = form.write([("f", {"text": "one two"})]).partition(" two")[0]
    parts = ReplyParser(None, False, form, TOOLS).feed(start)
    assert parts == expected(("f", '{"text": "one'))


@pytest.mark.parametrize(
    ("text", "starts_thinking", "reasoning", "content"),
    [
        ("<think>\na\n\nb\n</think>\n\nHi \n", False, "a\n\nb", "Hi \n"),
        ("a</think>Hi", True, "a", "Hi"),
        ("<think>a</think>Hi</think>", True, "a", "Hi</think>"),
        ("<think>\n\n</think>\n\nHi", False, "", "Hi"),
        ("<think>cut at </thi", False, "cut at </thi", ""),
        (" Use <think> and </think>.", False, "", " Use <think> and </think>."),
        ("<thin", False, "", "<thin"),
        (f"<think>{TAGGED}</think>", False, TAGGED, ""),
    ],
)
@pytest.mark.parametrize("form", [None, HERMES])
def test_reasoning_is_set_apart(form, text, starts_thinking, reasoning, content):
    parts = [part for part in (("reasoning", reasoning), ("content", content)) if part[1]]
    assert however_split(text, form, THINK, starts_thinking) == (parts, False)


@every_format
@pytest.mark.parametrize("rounds", [200, pytest.param(20_000, marks=pytest.mark.full)])
def test_any_text_gives_one_result_however_it_is_split(form, rounds):
    rng = random.Random(0)
    samples = [text for own, text, _ in CASES if own.name == form.name]
    samples.append(form.write([("f", {"text": 'a "b" \\', "deep": [{}]}), ("get-time", {})]))
    scraps = [*"{}[]()\"'\\,;:= \n龜", *THINK, *form.markers, '"""', "</parameter>", "<tool", "§"]
    num_with_calls = 0
    for _ in range(rounds):
        text = rng.choice(["", "", "<think>a</think>"]) + "".join(rng.sample(samples, 2))
        for _ in range(rng.randrange(4)):
            at = rng.randrange(len(text) + 1)
            text = text[:at] + rng.choice(["", *scraps]) + text[at + rng.choice([0, 1, 9, 999]) :]
        options = (form, THINK, rng.random() < 0.1)
        whole = parse([text], *options)
        cuts = [0, *sorted(rng.choices(range(len(text) + 1), k=rng.randint(1, 12))), len(text)]
        assert parse([text[a:b] for a, b in pairwise(cuts)], *options) == whole, text
        assert parse([*text, ""], *options) == whole, text
        kinds = [kind for kind, _ in whole[0]]
        assert all(b != "arguments" or a == "call" for a, b in pairwise(["", *kinds])), text
        if "call" in kinds:
            num_with_calls += 1
        elif "<think>" not in text and not options[2]:
            assert "".join(part for _, part in whole[0]) == text
    assert rounds / 4 < num_with_calls < rounds


@every_format
def test_huge_and_deep_input_is_read(form):
    for filling in ("[" * 30_000, " " * 30_000, "-" * 30_000 + "1", "9" * 30_000):
        text = form.write([("f", {"id": 42})]).replace("42", filling)
        pieces = [text[at : at + 7] for at in range(0, len(text), 7)]
        assert parse(pieces, form) == parse([text], form)
