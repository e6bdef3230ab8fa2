"""/v1/responses, checked strictly against the types of the official client."""

import json

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from minivllm.server.openai.response_input import InputItem, chat_messages
from minivllm.server.openai.response_tools import CustomInput
from tests.server.agents.conftest import ASK, AUTH, CITY, OSLO, ROME, THOUGHT, WEATHER, named_events
from tests.server.conftest import refusal

ROUTE = "/v1/responses"
TOOLS = [{"type": "function"} | WEATHER]
CHAT_TOOLS = [{"type": "function", "function": WEATHER}]
GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": 'start: "*** Begin" /.+/'}
PATCH = {"type": "custom", "name": "patch", "description": "Edits.", "format": GRAMMAR}
ONLY_HOSTED = {"type": "allowed_tools", "mode": "required", "tools": [{"type": "web_search"}]}
EVENT = TypeAdapter(ResponseStreamEvent)
EVERYTHING = f"{THOUGHT}I will look.{OSLO}{ROME}"


@pytest.fixture
def create(scripted, client):
    def run(text="Yes.", **fields):
        fields = {"model": "m", "input": ASK[0]["content"]} | fields
        raw = client.responses.with_raw_response.create(extra_body=scripted.says(text), **fields)
        return Response.model_validate(raw.http_response.json(), strict=True)

    return run


def stream(scripted, says, **fields):
    body = {"input": "Hi", "tools": TOOLS, "stream": True} | says | fields
    events = named_events(scripted.post(ROUTE, body).text)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    return [EVENT.validate_python(event, strict=True) for event in events]


def test_a_reply_has_an_item_for_each_part(create, scripted):
    reply = create(EVERYTHING, tools=TOOLS, metadata={"a": "b"}, temperature=0.5)
    thought, message, oslo, rome = reply.output
    assert (thought.content[0].text, message.content[0].text) == ("Let me see.", "I will look.")
    assert (oslo.name, oslo.arguments) == ("weather", '{"city": "Oslo"}')
    assert oslo.call_id != rome.call_id
    assert (reply.status, reply.metadata, reply.temperature) == ("completed", {"a": "b"}, 0.5)
    assert reply.usage.input_tokens == scripted.count(messages=ASK, tools=CHAT_TOOLS)
    assert reply.usage.output_tokens == scripted.count(prompt=EVERYTHING) + 1
    assert reply.usage.output_tokens_details.reasoning_tokens == scripted.count(prompt=THOUGHT[:-2])


def test_a_stream_builds_the_reply_in_order(scripted):
    events = stream(scripted, scripted.says(EVERYTHING))
    names = [event.type.removeprefix("response.") for event in events]

    def item(kind, *part):
        inner = [*(f"{p}.added" for p in part), f"{kind}.delta", f"{kind}.done"]
        return ["output_item.added", *inner, *(f"{p}.done" for p in part), "output_item.done"]

    assert [name for name, before in zip(names, ["", *names], strict=False) if name != before] == [
        *("created", "in_progress"),
        *item("reasoning_text", "content_part"),
        *item("output_text", "content_part"),
        *item("function_call_arguments") * 2,
        "completed",
    ]
    output = events[-1].response.output
    assert events[0].response.output == []
    assert [e.item for e in events if e.type == "response.output_item.done"] == output
    for index, own in enumerate(output):
        deltas = [e for e in events if hasattr(e, "delta") and e.output_index == index]
        assert {delta.item_id for delta in deltas} == {own.id}
        whole = own.arguments if own.type == "function_call" else own.content[0].text
        assert "".join(delta.delta for delta in deltas) == whole


def test_the_clients_stream_helper_gets_what_is_then_stored(scripted, client):
    with client.responses.stream(
        model="m", input="Hi", extra_body=scripted.says("Yes.")
    ) as running:
        reply = running.get_final_response()
    assert reply.output_text == client.responses.retrieve(reply.id).output_text == "Yes."


def test_a_cut_reply_is_incomplete_and_can_be_continued(scripted, create):
    count = scripted.count(prompt=OSLO.partition("Oslo")[0])
    last = stream(scripted, scripted.says(OSLO), max_output_tokens=count)[-1]
    assert last.type == "response.incomplete"
    assert last.response.incomplete_details.reason == "max_output_tokens"
    (call,) = last.response.output
    assert (call.status, call.arguments) == ("incomplete", '{"city": "')
    assert create(previous_response_id=last.response.id).status == "completed"


def test_a_failure_ends_the_stream_and_is_not_stored(scripted):
    last = stream(scripted, scripted.says("Ye", then_fails=True))[-1]
    assert (last.type, last.response.error.code) == ("response.failed", "server_error")
    refusal(scripted.server.get(f"{ROUTE}/{last.response.id}", headers=AUTH), 404)


def test_three_ways_to_continue_give_the_prompt_of_the_same_chat(create, scripted):
    first = create(THOUGHT + "Wait." + OSLO, tools=TOOLS, instructions="Only for this turn.")
    call = first.output[-1]
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "rain"}
    said = {"role": "assistant", "reasoning": "Let me see.", "content": "Wait."}
    said["tool_calls"] = [{"function": {"name": "weather", "arguments": call.arguments}}]
    chat = [*ASK, said, {"role": "tool", "content": "rain"}]
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    for fields in (
        {"input": [result], "previous_response_id": first.id},
        {"input": [*ASK, *first.output, result]},
        {"input": [*ASK, *references, result]},
    ):
        count = create(tools=TOOLS, **fields).usage.input_tokens
        assert count == scripted.count(messages=chat, tools=CHAT_TOOLS)


def test_a_call_names_its_namespace_and_is_replayed_as_the_model_wrote_it(create, scripted):
    tools = [
        *TOOLS,
        {"type": "namespace", "name": "mcp__met", "description": "Met.", "tools": TOOLS},
    ]
    first = create(OSLO.replace("weather", "mcp__met__weather") + ROME, tools=tools)
    assert [(c.namespace, c.name) for c in first.output] == [
        ("mcp__met", "weather"),
        (None, "weather"),
    ]

    flat = WEATHER | {"name": "mcp__met__weather", "description": "Met.\nToday's."}
    names = (flat["name"], "weather")
    calls = [
        {"function": {"name": n, "arguments": c.arguments}}
        for n, c in zip(names, first.output, strict=True)
    ]
    chat = [*ASK, {"role": "assistant", "tool_calls": calls}, *ASK]
    count = scripted.count(
        messages=chat, tools=[*CHAT_TOOLS, {"type": "function", "function": flat}]
    )
    for fields in ({"input": [*ASK, *first.output, *ASK]}, {"previous_response_id": first.id}):
        assert create(tools=tools, **fields).usage.input_tokens == count


def test_instructions_are_a_system_message_that_is_fitted_like_a_chats(create, scripted):
    developer = {"role": "developer", "content": [{"type": "input_text", "text": "B"}]}
    count = create(instructions="A", input=[developer, *ASK]).usage.input_tokens
    opening = [{"role": "system", "content": "A"}, {"role": "developer", "content": "B"}]
    assert count == scripted.count(messages=[*opening, *ASK])


def call_of(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def test_a_custom_tool_takes_plain_text(create, scripted):
    text = 'Say "é\\n"\n🫠'
    said = call_of("patch", json.dumps({"input": text}))
    events = stream(scripted, scripted.says(said), tools=[PATCH])
    deltas = [e.delta for e in events if e.type == "response.custom_tool_call_input.delta"]
    (call,) = events[-1].response.output
    assert (call.type, call.name, call.input) == ("custom_tool_call", "patch", text)
    assert "".join(deltas) == text == events[-3].input
    assert len(deltas) > 1

    def count(**fields):
        return create(**{"tools": [PATCH]} | fields).usage.input_tokens

    result = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "Done."}
    replayed = count(input=[{"role": "user", "content": "Hi"}, call, result])
    assert replayed == count(input=[result], previous_response_id=events[-1].response.id)
    assert replayed > count(input="Hi") + scripted.count(prompt=said) // 2
    assert count() > count(tools=[PATCH | {"format": None}]) + 5  # the model sees the grammar
    forced = {"tools": [*TOOLS, PATCH], "tool_choice": {"type": "custom", "name": "patch"}}
    assert create(call_of("patch", '{"input": "a"}'), **forced).output[0].input == "a"


def test_a_custom_tools_regex_is_enforced(scripted):
    tool = PATCH | {"format": {"type": "grammar", "syntax": "regex", "definition": "a+|b"}}
    for text, status in (("aa", 200), ("ab", 500)):
        says = scripted.says(call_of("patch", json.dumps({"input": text})))
        assert scripted.post(ROUTE, {"input": "Hi", "tools": [tool]} | says).status_code == status


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (json.dumps({"input": 'a"\\\n🫠é', "more": "b"}), 'a"\\\n🫠é'),
        ('{"input": "a\\d\\ud83d b\\u00"}', "a\\d? b\\u00"),
        ('{"input": "cut\\', "cut"),
        ('{"input": "say "hi"\\n now"}', 'say "hi"\n now'),
        ('{"patch": "a"}', "a"),
        ('{"a": 1}', '{"a": 1}'),
    ],
)
def test_a_custom_input_is_the_same_however_it_is_split(arguments, expected):
    for pieces in (arguments, *([arguments[:i], arguments[i:]] for i in range(len(arguments)))):
        reader = CustomInput()
        sent = "".join(map(reader.feed, pieces))
        unsent, whole = reader.finish()
        assert sent + unsent == whole == expected


def test_reasoning_on_both_sides_of_a_call_is_kept():
    first, second = (InputItem(type="reasoning", content=[{"text": text}]) for text in "AB")
    (turn,) = chat_messages([first, InputItem(type="function_call", name="f"), second])
    assert turn["reasoning"] == "A\nB"


@pytest.mark.parametrize(
    ("item", "name", "arguments", "result"),
    [
        (
            {"type": "web_search_call", "action": {"query": "q"}},
            "web_search",
            {"action": {"query": "q"}},
            "completed",
        ),
        (
            {"type": "file_search_call", "queries": ["q"], "results": [{"text": "é"}]},
            "file_search",
            {"queries": ["q"]},
            '[{"text": "é"}]',
        ),
        (
            {"type": "code_interpreter_call", "code": "1", "outputs": None},
            "code_interpreter",
            {"code": "1"},
            "completed",
        ),
        ({"type": "image_generation_call", "result": "AA=="}, "image_generation", {}, "completed"),
        (
            {"type": "mcp_call", "name": "f", "arguments": '{"a": 1}', "output": "2"},
            "f",
            {"a": 1},
            "2",
        ),
        ({"type": "mcp_call", "name": "f", "output": None, "error": "Down."}, "f", {}, "Down."),
    ],
)
def test_earlier_calls_of_hosted_tools_are_ordinary_calls(create, item, name, arguments, result):
    def count(*items):
        turns = [*ASK, *items, {"role": "assistant", "content": "Rain."}, *ASK]
        return create(input=turns).usage.input_tokens

    listing = {"type": "mcp_list_tools", "id": "l", "server_label": "s", "tools": []}
    assert count(listing, item | {"id": "a", "status": "completed"}) == count(
        {"type": "function_call", "call_id": "a", "name": name, "arguments": json.dumps(arguments)},
        {"type": "function_call_output", "call_id": "a", "output": result},
    )


def test_a_lark_grammar_gets_one_line_in_the_log(create, scripted):
    for _ in range(2):
        create(tools=[PATCH])
    assert scripted.server.log.count("Lark grammar. It is shown to the model and not enforced") == 1


def test_hosted_tools_are_left_out_with_one_line_in_the_log(create, scripted):
    hosted = [{"type": "web_search"}, {"type": "image_generation"}, {"type": "tool_search"}]
    deferred = [TOOLS[0] | {"defer_loading": True}]  # no search is left that could find it
    count = scripted.count(messages=ASK, tools=CHAT_TOOLS)
    for _ in range(2):
        assert create(tools=hosted + deferred).usage.input_tokens == count
    assert create(tools=hosted).usage.input_tokens == scripted.count(messages=ASK)
    assert create(OSLO, tools=hosted + TOOLS, tool_choice="required").output[0].name == "weather"
    assert scripted.server.log.count("offers image_generation") == 1


def test_a_tool_that_a_search_finds_is_shown_in_its_result_and_can_be_called(create, scripted):
    search = {"type": "tool_search", "execution": "client", "parameters": CITY}
    first = create(OSLO.replace("weather", "tool_search"), tools=[search])
    (call,) = first.output
    assert (call.type, call.arguments) == ("tool_search_call", {"city": "Oslo"})
    found = [{"type": "namespace", "name": "met", "description": "", "tools": TOOLS}]
    output = {"type": "tool_search_output", "call_id": call.call_id, "tools": found}
    second = create(tools=[search], input=[output], previous_response_id=first.id)

    function = {"name": "tool_search", "arguments": call.arguments}
    text = f"You can now call this tool: {json.dumps(WEATHER | {'name': 'met__weather'})}"
    chat = [*ASK, {"role": "assistant", "tool_calls": [{"function": function}]}]
    listed = [{"type": "function", "function": {"name": "tool_search", "parameters": CITY}}]
    count = scripted.count(messages=[*chat, {"role": "tool", "content": text}], tools=listed)
    assert second.usage.input_tokens == count
    said = OSLO.replace("weather", "met__weather")
    (call,) = create(said, tools=[search], previous_response_id=second.id).output
    assert (call.namespace, call.name) == ("met", "weather")


def test_additional_tools_are_listed_with_the_others(create, scripted):
    added = {"type": "additional_tools", "role": "developer", "tools": TOOLS}
    reply = create(OSLO, input=[added, *ASK])
    assert reply.output[0].name == "weather"
    assert reply.usage.input_tokens == scripted.count(messages=ASK, tools=CHAT_TOOLS)


def test_a_response_is_gone_once_deleted_and_its_successor_is_not(create, client):
    first = create()
    second = create(previous_response_id=first.id)
    assert client.responses.retrieve(first.id).to_dict() == first.to_dict()
    client.responses.delete(first.id)
    for gone in (first.id, create(store=False).id):
        for use in (client.responses.retrieve, client.responses.delete):
            with pytest.raises(openai.NotFoundError, match="not stored"):
                use(gone)
        with pytest.raises(openai.NotFoundError, match="not stored") as caught:
            create(previous_response_id=gone)
        assert caught.value.param == "previous_response_id"
    assert create(previous_response_id=second.id).usage.input_tokens > second.usage.input_tokens


def test_the_store_keeps_what_was_used_last_and_says_what_it_cannot_keep(create, client):
    used, unused = create(), create()
    for _ in range(5):
        create(metadata={"padding": "x" * 4000})
        client.responses.retrieve(used.id)
    with pytest.raises(openai.NotFoundError, match="--max-stored-response-bytes"):
        client.responses.retrieve(unused.id)
    assert (used.store, create(metadata={"padding": "x" * 20_000}).store) == (True, False)
    client.responses.retrieve(used.id)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"input": []}, "input"),
        ({"input": [{"role": "user"}]}, "input"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input"),
        ({"input": [{"type": "computer_call"}]}, "input"),
        ({"input": "long " * 2000}, "input"),
        ({"tools": [{"type": "local_shell"}]}, "tools"),
        ({"tools": [PATCH | {"format": {"type": "grammar"}}]}, "tools"),
        ({"tools": [{"type": "web_search"}], "tool_choice": "required"}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": {"type": "web_search_preview"}}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": ONLY_HOSTED}, "tool_choice"),
        ({"tools": [{"type": "namespace", "name": "a"}]}, "tools"),
        ({"tools": [{"type": "namespace", "name": "a", "tools": CHAT_TOOLS}]}, "tools"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "name": "g"}}, "tool_choice"),
        ({"max_output_tokens": 0}, "max_output_tokens"),
        ({"reasoning": {"effort": "much"}}, "reasoning.effort"),
        ({"background": True}, "background"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"temperature": -1}, "temperature"),
        ({"seed": "one"}, "seed"),
        ({"n": 2}, "n"),
    ],
)
def test_a_bad_field_is_named(scripted, fields, param):
    assert refusal(scripted.post(ROUTE, {"input": "Hi"} | fields))["param"] == param
