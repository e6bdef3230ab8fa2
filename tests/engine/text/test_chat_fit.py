"""Any conversation fits any chat template with all its text, or is refused by name."""

import itertools
import json

import pytest

from minivllm import EngineArgs, RequestError
from minivllm.engine.text.renderer import Renderer
from tests.server.agents import templates
from tests.server.agents.conftest import WEATHER
from tests.server.agents.templates import refusing

TOOLS = [{"type": "function", "function": WEATHER}]
ROLES = {"s": "system", "d": "developer", "u": "user", "a": "assistant", "x": "critic"}
TURN = "[{{ m.role }}: {{ m.content }}]"
CALLS = "{% for c in m.tool_calls %}<{{ c.function.arguments | tojson }}>{% endfor %}"
OWN_TOOLS = "{% if tools %}{{ tools | tojson }}{% endif %}"


def loop(body, where="true"):
    return f"{{% for m in messages if {where} %}}{body}{{% endfor %}}"


PLAIN = loop(TURN)
SYSTEM_FIRST = loop(refusing("m.role == 'system' and not loop.first") + TURN)
ALTERNATING = loop(refusing("m.role != ['user', 'assistant'][loop.index0 % 2]") + TURN)
PARTS = loop("[{{ m.role }}: {% for part in m.content %}{{ part.text }}{% endfor %}]")
LAST_SYSTEM = (
    "{% set found = messages | selectattr('role', '==', 'system') | list %}"
    "{% if found %}[system: {{ found[-1].content }}]{% endif %}" + loop(TURN, "m.role != 'system'")
)
THREE_ROLES = loop(TURN, "m.role in ['system', 'user', 'assistant']")
PROSE = "Made by a developer of tools, tool_calls and documents." + THREE_ROLES
CALLS_OR_TEXT = OWN_TOOLS + loop(f"{{% if m.tool_calls %}}{CALLS}{{% else %}}{TURN}{{% endif %}}")
TEMPLATES = {
    "system first": SYSTEM_FIRST,
    "alternating": ALTERNATING,
    "parts": PARTS,
    "last system": LAST_SYSTEM,
    "prose": PROSE,
    "calls or text": CALLS_OR_TEXT,
    "no system": loop(TURN, "m.role != 'system'"),
    "no results": OWN_TOOLS + loop(TURN + CALLS, "m.role != 'tool'"),
    "first call": OWN_TOOLS
    + loop(TURN + "{% if m.tool_calls %}{{ m.tool_calls[0].function.arguments }}{% endif %}"),
    "system if the user is last": OWN_TOOLS
    + loop(TURN + CALLS, "m.role != 'system' or messages[-1].role == 'user'"),
    "escaped": loop("{{ m.content | trim | tojson }}"),
    "nemo": templates.MISTRAL_NEMO,
    "llama": templates.LLAMA3,
}


@pytest.fixture(scope="module")
def renderer(tiny_llama):
    return Renderer(EngineArgs(tiny_llama).create_engine_config().model_config)


def conversation(letters):
    """Beside ROLES: c calls a tool, C also says something, p calls two, and t is a result."""
    messages = []
    for letter, text in zip(letters, "ABCDEFGHIJ", strict=False):
        if letter in ROLES:
            messages.append({"role": ROLES[letter], "content": text})
        elif letter == "t":
            messages.append({"role": "tool", "tool_call_id": "1", "content": text})
        else:
            values = [f"{text}{number}" for number in range(2 if letter == "p" else 1)]
            functions = [{"name": "weather", "arguments": {"city": value}} for value in values]
            calls = [{"id": "1", "function": function} for function in functions]
            content = text if letter == "C" else None
            messages.append({"role": "assistant", "content": content, "tool_calls": calls})
    return messages


@pytest.mark.parametrize(
    ("template", "letters", "expected"),
    [
        (SYSTEM_FIRST, "sus", "[system: A][user: B][user: C]"),
        (SYSTEM_FIRST, "sdu", "[system: A\n\nB][user: C]"),
        (ALTERNATING, "uu", "[user: A\n\nB]"),
        (ALTERNATING, "suaasu", "[user: A\n\nB][assistant: C\n\nD][user: E\n\nF]"),
        (PARTS, "sua", "[system: A][user: B][assistant: C]"),
        (LAST_SYSTEM, "ssu", "[system: A\n\nB][user: C]"),
        (LAST_SYSTEM, "sus", "[system: A][user: B][user: C]"),
        (PROSE, "du", PROSE.partition("{")[0] + "[system: A][user: B]"),
        (CALLS_OR_TEXT, "uCt", '[user: A][assistant: B]<{"city": "B0"}>[tool: C]'),
        # What a template takes as it is stays as it is.
        (PLAIN, "suusx", "[system: A][user: B][user: C][system: D][critic: E]"),
        (LAST_SYSTEM, "usu", "[system: B][user: A][user: C]"),
        (loop(TURN, "m.role in ['developer', 'user']"), "du", "[developer: A][user: B]"),
        # Printing any role is not knowing it.
        (PLAIN, "du", "[system: A][user: B]"),
        (loop(TURN, "m.role in ['system', 'developer', 'user']"), "du", "[developer: A][user: B]"),
    ],
    ids=range(14),
)
def test_the_prompt(renderer, template, letters, expected):
    assert renderer.chat_text(conversation(letters), chat_template=template) == expected


@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.parametrize("tools", [None, TOOLS], ids=["", "tools"])
def test_no_text_is_lost(renderer, name, tools):
    openings, turns = ["u", "su", "sdu"], ["", "u", "s", "au", "ct", "Ct", "ptt", "t"]
    for pieces in itertools.product(openings, turns, turns):
        messages, texts = conversation("".join(pieces)), ["Today's."] if tools else []
        for message in messages:
            if message["content"]:
                message["content"] = f"text {message['content']}"
                texts.append(message["content"])
            texts += [c["function"]["arguments"]["city"] for c in message.get("tool_calls", ())]
        before = json.dumps(messages)
        prompt = renderer.chat_text(messages, chat_template=TEMPLATES[name], tools=tools)
        assert [text for text in texts if prompt.count(text) != 1] == [], pieces
        assert json.dumps(messages) == before


@pytest.mark.parametrize("template", [SYSTEM_FIRST, ALTERNATING, LAST_SYSTEM, CALLS_OR_TEXT])
def test_a_prompt_stays_a_prefix_of_the_next(renderer, template):
    prompts = [
        renderer.chat_text(conversation(letters), chat_template=template, tools=TOOLS)
        for letters in ("su", "suasu", "suasuCt", "suasuCtauu")
    ]
    assert all(later.startswith(earlier) for earlier, later in itertools.pairwise(prompts))


@pytest.mark.parametrize(
    ("template", "letters", "cause"),
    [
        (THREE_ROLES, "uxu", r"messages\[1\], whose role is 'critic'"),
        ("{{ messages[-1].content }}", "uau", r"messages\[0\], whose role is 'user'"),
        (loop(TURN, "m.role == 'user'"), "uau", r"messages\[1\], whose role is 'assistant'"),
        (ALTERNATING, "au", "Refused"),
    ],
    ids=range(4),
)
def test_what_cannot_be_fitted_is_refused(renderer, template, letters, cause):
    same_text = [message | {"content": "Hi"} for message in conversation(letters)]
    with pytest.raises(RequestError, match=cause):
        renderer.chat_text(same_text, chat_template=template)


def test_documents_need_a_place_and_not_a_mention(renderer):
    options = {"documents": [{"text": "First"}, {"text": "Second"}]}
    listing = "{% for d in documents %}{{ d.text }}{% endfor %}" + PLAIN
    prompt = renderer.chat_text(conversation("u"), chat_template=listing, **options)
    assert prompt == "FirstSecond[user: A]"
    for template in (PROSE, "{{ documents[0].text }}" + PLAIN):
        with pytest.raises(RequestError, match="no place for documents"):
            renderer.chat_text(conversation("u"), chat_template=template, **options)


def test_a_template_may_drop_earlier_reasoning(renderer):
    template = loop("{{ m.content.split('</think>')[-1] | trim | upper }};")
    reply = {"role": "assistant", "content": "<think>Hm.</think> Yes. ", "reasoning": "Hm."}
    messages = [*conversation("u"), reply, *conversation("u")]
    assert renderer.chat_text(messages, chat_template=template) == "A;YES.;A;"
    assert renderer.reasoning_markers(None, template) == ("<think>", "</think>")
    assert renderer.reasoning_markers(None, PLAIN + "{# No <think> here. #}") is None


def test_a_fitted_conversation_can_be_continued(renderer):
    options = {"add_generation_prompt": False, "continue_final_message": True}
    prompt = renderer.chat_text(conversation("suaa"), chat_template=ALTERNATING, **options)
    assert prompt == "[user: A\n\nB][assistant: C\n\nD"


def test_text_outside_the_content_is_kept_or_refused(renderer):
    refused = {"role": "assistant", "content": None, "refusal": "No."}
    assert renderer.chat_text([refused], chat_template=PLAIN) == "[assistant: No.]"
    for content in ("A", [{"type": "text", "text": "A"}]):
        both = refused | {"content": content}
        assert renderer.chat_text([both], chat_template=PLAIN) == "[assistant: A\nNo.]"
    called = {"role": "assistant", "function_call": {"name": "f", "arguments": "{}"}}
    with pytest.raises(RequestError, match=r"messages\[0\] has function_call"):
        renderer.chat_text([called], chat_template=PLAIN)


def test_long_texts_are_rendered_once(renderer, monkeypatch):
    apply, lengths = renderer.tokenizer.apply_chat_template, []

    def measuring(*arguments, **options):
        lengths.append(len(prompt := apply(*arguments, **options)))
        return prompt

    template = LAST_SYSTEM + "{# not probed yet #}"
    messages = [message | {"content": "x" * 10**6} for message in conversation("susuau")]
    monkeypatch.setattr(renderer.tokenizer, "apply_chat_template", measuring)
    renderer.dialect(template)
    monkeypatch.undo()
    lengths.clear()
    renderer.chat_text(messages, chat_template=template)
    assert [length // 1000 for length in lengths] == [0, 0, 6000]


@pytest.mark.parametrize("numbers", [[0.1] * 300_000, [10**4000] * 400], ids=["floats", "integers"])
def test_numbers_that_would_hold_the_gil_for_long_are_refused(renderer, numbers):
    call = {"function": {"name": "weather", "arguments": {"city": numbers}}}
    with pytest.raises(RequestError, match="over 262,144 numbers"):
        renderer.chat_text([{"role": "assistant", "tool_calls": [call]}], chat_template=PLAIN)
