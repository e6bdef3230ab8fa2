"""/v1/messages, checked strictly against the types of Anthropic's client."""

import anthropic
import pytest
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent
from pydantic import TypeAdapter

from tests.server.agents import templates
from tests.server.agents.conftest import ASK, CITY, KEY, OSLO, ROME, THOUGHT, WEATHER, named_events

ROUTE = "/v1/messages"
TOOLS = [{"name": "weather", "description": "Today's.", "input_schema": CITY}]
BODY = {"model": "m", "max_tokens": 200, "messages": ASK}
ADAPTIVE = {"type": "adaptive"}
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
        ({"top_k": -5}, 400, "top_k"),
        ({"mcp_servers": [{}]}, 400, "mcp_servers"),
    ],
)
def test_errors_have_anthropics_shape(scripted, fields, status, cause):
    reply = scripted.post(ROUTE, BODY | fields)
    assert reply.status_code == status
    assert cause in ErrorResponse.model_validate(reply.json(), strict=True).error.message
