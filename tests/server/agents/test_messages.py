"""/v1/messages, checked strictly against the types of Anthropic's client."""

import json

import anthropic
import pytest
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent
from pydantic import TypeAdapter

from tests.server.agents import templates
from tests.server.agents.conftest import (
    ASK,
    CITY,
    KEY,
    OSLO,
    ROME,
    THOUGHT,
    WEATHER,
    named_events,
    serve_scripted,
)

ROUTE = "/v1/messages"
TOOLS = [{"name": "weather", "description": "Today's.", "input_schema": CITY}]
BODY = {"model": "m", "max_tokens": 200, "messages": ASK}
ADAPTIVE = {"type": "adaptive"}
SEARCH = {"type": "web_search_20250305", "name": "s"}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA=="}}
PDF = {"type": "document", "source": IMAGE["source"] | {"media_type": "application/pdf"}}
EVENT = TypeAdapter(RawMessageStreamEvent)


@pytest.fixture(scope="module")
def claude(scripted):
    with anthropic.Anthropic(base_url=scripted.server.url, api_key=KEY, max_retries=0) as opened:
        yield opened


@pytest.fixture
def create(scripted, claude):
    """The whole reply, which the client must also assemble from a stream."""

    def run(text, extra=None, **fields):
        fields, extra = BODY | fields, scripted.says(text) | (extra or {})
        raw = scripted.post(ROUTE, fields | extra)
        assert raw.status_code == 200, raw.text
        whole = Message.model_validate(raw.json(), strict=True)
        for event in named_events(scripted.post(ROUTE, fields | extra | {"stream": True}).text):
            EVENT.validate_python(event, strict=True)
        with claude.messages.stream(extra_body=extra, **fields) as stream:
            streamed = stream.get_final_message()
        if whole.stop_reason != "max_tokens":
            assert essence(streamed) == essence(whole)
        return whole

    return run


def essence(message):
    fields = ("type", "text", "thinking", "signature", "name", "input")
    blocks = [[getattr(block, name, None) for name in fields] for block in message.content]
    return blocks, message.stop_reason, message.stop_sequence, message.usage.to_dict()


def test_a_reply_has_a_block_for_each_part(create):
    reply = create(f"{THOUGHT}I will look.{OSLO}{ROME}", tools=TOOLS, thinking=ADAPTIVE)
    thought, text, oslo, rome = reply.content
    assert (thought.thinking, text.text) == ("Let me see.", "I will look.")
    assert (oslo.name, oslo.input, rome.input) == ("weather", {"city": "Oslo"}, {"city": "Rome"})
    assert oslo.id != rome.id
    assert reply.stop_reason == "tool_use"


def test_each_way_to_end(create, scripted):
    assert create("One two.").stop_reason == "end_turn"
    assert create("").content == []
    stopped = create("One two.", stop_sequences=["tw"])
    assert (stopped.content[0].text, stopped.stop_sequence) == ("One ", "tw")
    assert stopped.stop_reason == "stop_sequence"
    count = scripted.count(prompt=OSLO.partition("Oslo")[0])
    cut = create(OSLO, tools=TOOLS, max_tokens=count)
    assert (cut.stop_reason, cut.usage.output_tokens) == ("max_tokens", count)
    assert cut.content[0].input == {"INVALID_JSON": '{"city": "'}


def test_thinking_is_off_unless_asked_for(create, scripted):
    off = scripted.count(messages=ASK, chat_template_kwargs={"enable_thinking": False})
    assert create("Yes.").usage.input_tokens == off
    assert (
        create("Yes.", thinking=ADAPTIVE).usage.input_tokens == scripted.count(messages=ASK) < off
    )
    (block,) = create("Hm.</think>Yes.", {"chat_template": templates.R1}).content
    assert block.text == "Yes."


def test_a_replayed_exchange_gives_the_prompt_of_the_same_chat(create, scripted, claude):
    first = create(THOUGHT + "Wait." + OSLO, tools=TOOLS, thinking=ADAPTIVE)
    result = {"type": "tool_result", "tool_use_id": first.content[-1].id, "is_error": True}
    result["content"] = [{"type": "text", "text": "No such city."}]
    said = {"role": "assistant", "content": [block.to_dict() for block in first.content]}
    turns = [*ASK, said, {"role": "user", "content": [result, {"type": "text", "text": "Again."}]}]
    system = [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]
    fields = {"system": system, "messages": turns, "tools": TOOLS, "thinking": ADAPTIVE}

    call = {"function": {"name": "weather", "arguments": {"city": "Oslo"}}}
    chat = [
        {"role": "system", "content": "Be brief."},
        *ASK,
        {"role": "assistant", "reasoning": "Let me see.", "content": "Wait.", "tool_calls": [call]},
        {"role": "tool", "content": "Error:\nNo such city."},
        {"role": "user", "content": "Again."},
    ]
    count = scripted.count(messages=chat, tools=[{"type": "function", "function": WEATHER}])
    assert create("Yes.", **fields).usage.input_tokens == count
    assert claude.messages.count_tokens(model="m", **fields).input_tokens == count


def test_omitted_thinking_comes_back_in_its_signature(create):
    def tokens_after(thinking):
        first = create(THOUGHT + "Yes.", thinking=thinking)
        said = {"role": "assistant", "content": [block.to_dict() for block in first.content]}
        return first.content[0].thinking, create("", messages=[*ASK, said, *ASK]).usage.input_tokens

    text, count = tokens_after(ADAPTIVE)
    assert text == "Let me see."
    assert tokens_after(ADAPTIVE | {"display": "omitted"}) == ("", count)


@pytest.fixture
def assert_result(scripted, claude):
    """That a tool result with these blocks gives the prompt of one with this text."""

    def check(blocks, text, after=(), tools=TOOLS):
        call = {"type": "tool_use", "id": "1", "name": "weather", "input": {}}

        def count(content, after, tools):
            result = {"type": "tool_result", "tool_use_id": "1", "content": content}
            turns = [{"role": "assistant", "content": [call]}]
            turns.append({"role": "user", "content": [result, *after]})
            return claude.messages.count_tokens(model="m", messages=ASK + turns, tools=tools)

        assert count(blocks, after, tools) == count(text, (), TOOLS)

    return check


def test_what_a_text_model_cannot_take_in_a_result_becomes_a_note(assert_result):
    note = "[The tool returned {}, which is left out: you cannot take it as input.]"
    assert_result([{"type": "text", "text": "A"}, IMAGE], "A\n" + note.format("an image"))
    assert_result("A", "A\n" + note.format("content of type document"), after=[PDF])
    plain = {"type": "document", "title": "T", "source": {"type": "text", "data": "Words."}}
    found = {"type": "search_result", "title": "U", "source": "V"}
    found["content"] = [{"type": "text", "text": "More."}]
    assert_result([plain, found], "T\nWords.\nU\nV\nMore.")
    resource = {"type": "resource", "resource": {"text": "Kept."}}
    assert_result([resource], json.dumps(resource))


def test_a_deferred_tool_that_must_be_called_is_listed(create):
    clock = {"name": "clock", "description": "The time.", "input_schema": CITY}
    options = {"tool_choice": {"type": "tool", "name": "clock"}}
    deferred, listed = (
        create(
            OSLO.replace("weather", "clock"), tools=[*TOOLS, clock | flag], **options
        ).usage.input_tokens
        for flag in ({"defer_loading": True}, {})
    )
    assert deferred == listed


def test_a_deferred_tool_is_shown_once_where_it_is_referred_to(assert_result, create):
    clock = {"name": "clock", "description": "The time.", "input_schema": CITY}
    tools = [*TOOLS, clock | {"defer_loading": True}]
    shown = json.dumps({"name": "clock", "description": "The time.", "parameters": CITY})
    reference, found = (
        {"type": "tool_reference", "tool_name": "clock"},
        "You can now call this tool",
    )
    assert_result("A", "A", tools=tools)
    assert_result([reference] * 2, f"{found}: {shown}\n{found}: clock", tools=tools)
    assert create(OSLO.replace("weather", "clock"), tools=tools).content[0].name == "clock"

    def count(tools, *blocks):
        turns = [*ASK, {"role": "system", "content": list(blocks)}] if blocks else ASK
        return create("", tools=tools, messages=turns).usage.input_tokens

    expected = count(TOOLS, {"type": "text", "text": f"{found}: {shown}"})
    by_name = {"type": "tool_addition", "tool": {"type": "tool_reference", "name": "clock"}}
    by_value = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": clock}}
    assert count(tools, by_name) == count(TOOLS, by_value) == expected
    # Hosted tools are left out, so the tools that a hosted search would find are listed.
    hosted = [SEARCH, {"type": "tool_search_tool_bm25_20251119", "name": "find"}]
    assert count(hosted + tools) == count([*TOOLS, clock])


def test_earlier_calls_of_hosted_tools_are_ordinary_calls(create):
    def count(*turns):
        messages = [{"role": role, "content": blocks} for role, *blocks in turns]
        return create("", messages=[*ASK, *messages, *ASK]).usage.input_tokens

    call = {"type": "server_tool_use", "id": "a", "name": "web_search", "input": {"query": "q"}}
    found = [{"title": "Oslo", "encrypted_content": "AA=="}]
    result = {"type": "web_search_tool_result", "tool_use_id": "a", "content": found}
    text = {"type": "text", "text": "Rain."}
    assert count(("assistant", text, call, result, text)) == count(
        ("assistant", text, call | {"type": "tool_use"}),
        ("user", result | {"type": "tool_result", "content": '[{"title": "Oslo"}]'}),
        ("assistant", text),
    )


def test_usage_counts_thinking_and_starts_at_zero(create, scripted):
    usage = create(THOUGHT + "Yes.", thinking=ADAPTIVE).usage
    assert usage.output_tokens_details.thinking_tokens == scripted.count(prompt=THOUGHT[:-2])
    streamed = scripted.post(ROUTE, BODY | scripted.says("Yes.") | {"stream": True})
    assert named_events(streamed.text)[0]["message"]["usage"]["output_tokens"] == 0


@pytest.mark.slow
def test_the_cache_counts_add_up_to_the_prompt(model):
    body = BODY | {"messages": [{"role": "user", "content": "word " * 100}], "stream": True}
    with serve_scripted(model, "--enable-prompt-tokens-details") as scripted:
        total = scripted.post(f"{ROUTE}/count_tokens", body).json()["input_tokens"]
        in_blocks = total // 16 * 16
        for read, created in ((0, in_blocks), (in_blocks, 0)):
            start, *_, end, _ = named_events(scripted.post(ROUTE, body).text)
            for usage in (start["message"]["usage"], end["usage"]):
                cache = usage["cache_read_input_tokens"], usage["cache_creation_input_tokens"]
                assert (*cache, usage["input_tokens"]) == (read, created, total - in_blocks)


def test_claude_codes_billing_line_stays_out_of_the_prompt(claude):
    def count(**fields):
        return claude.messages.count_tokens(model="m", messages=ASK, **fields).input_tokens

    line = "x-anthropic-billing-header: cc_version=2.1; cch=1fdf3;"
    blocks = [{"type": "text", "text": text} for text in (line, "Be brief.")]
    assert count(system=blocks) == count(system=f"{line}\nBe brief.") == count(system="Be brief.")
    assert count(system=blocks[:1]) == count()


def test_a_last_turn_of_the_assistant_is_continued(create, scripted):
    turns = [*ASK, {"role": "assistant", "content": "It is"}]
    reply = create(" wet.", messages=turns)
    assert reply.content[0].text == " wet."
    assert reply.usage.input_tokens == scripted.count(messages=turns, continue_final_message=True)


def test_a_failure_ends_the_stream_with_an_error(scripted, claude):
    says = scripted.says("Ye", then_fails=True)
    with pytest.raises(anthropic.APIStatusError, match="engine failed"):
        list(claude.messages.create(**BODY, stream=True, extra_body=says))
    with pytest.raises(anthropic.InternalServerError, match="api_error"):
        claude.messages.create(**BODY, extra_body=says)


def test_a_wrong_key_is_refused_in_anthropics_shape(claude):
    with pytest.raises(anthropic.AuthenticationError) as caught:
        claude.with_options(api_key="wrong").messages.create(**BODY)
    assert ErrorResponse.model_validate(caught.value.body).error.type == "authentication_error"


@pytest.mark.parametrize(
    ("fields", "status", "cause"),
    [
        ({"model": "claude"}, 404, "This server has m"),
        ({"max_tokens": None}, 400, "max_tokens"),
        ({"messages": []}, 400, "messages"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, 400, "'image'"),
        ({"messages": [{"role": "user", "content": "long " * 2000}]}, 400, "prompt is too long"),
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, 400, "bash_20250124"),
        ({"tools": TOOLS, "tool_choice": {"type": "tool", "name": "g"}}, 400, "'g'"),
        ({"tools": [SEARCH], "tool_choice": {"type": "any"}}, 400, "hosted tool"),
        ({"tools": [SEARCH, *TOOLS], "tool_choice": {"type": "tool", "name": "s"}}, 400, "hosted"),
        ({"messages": [{"role": "user", "content": [PDF]}]}, 400, "'document'"),
        ({"top_k": -5}, 400, "top_k"),
        ({"mcp_servers": [{}]}, 400, "mcp_servers"),
    ],
)
def test_errors_have_anthropics_shape(scripted, fields, status, cause):
    reply = scripted.post(ROUTE, BODY | fields)
    assert reply.status_code == status
    assert cause in ErrorResponse.model_validate(reply.json(), strict=True).error.message


def test_a_tools_examples_join_its_description(claude):
    def count(**fields):
        return claude.messages.count_tokens(model="m", messages=ASK, tools=[TOOLS[0] | fields])

    described = 'Today\'s.\nExamples: [{"city": "Oslo"}]'
    assert count(input_examples=[{"city": "Oslo"}]) == count(description=described) != count()
