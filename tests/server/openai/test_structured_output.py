"""Structured output, beam search and logits processors over HTTP."""

import json
import re
from typing import Literal

import pytest
from pydantic import BaseModel

from benchmarks.servers import serve, wait_for
from minivllm import LLM
from minivllm.sampling_params import BeamSearchParams
from tests.server.conftest import HELLO, events, open_request, refusal, wait_until_idle

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
BOOLEAN = {"type": "boolean"}
OLD_TAG = {"structures": [{"begin": "a=", "schema": BOOLEAN, "end": ";"}], "triggers": ["a"]}
TAG = {"format": {"begin": "<", "content": {"type": "regex", "pattern": "[xy]"}, "end": ">"}}
SPELLINGS = [
    (
        {"response_format": {"type": "json_schema", "json_schema": {"schema": BOOLEAN}}},
        "true|false",
    ),
    ({"response_format": {"type": "structural_tag"} | TAG}, "<[xy]>"),
    ({"structured_outputs": {"json": BOOLEAN, "regex": None}}, "true|false"),
    ({"structured_outputs": {"regex": "[0-9]{3}"}, "response_format": {"type": "text"}}, r"\d{3}"),
    ({"structured_outputs": {"choice": ["yes", "no"]}}, "yes|no"),
    ({"structured_outputs": {"grammar": 'root ::= "a" [0-9]'}}, r"a\d"),
    ({"structured_outputs": {"structural_tag": json.dumps(TAG)}}, "<[xy]>"),
    ({"guided_json": json.dumps(BOOLEAN)}, "true|false"),
    ({"guided_json": {"const": [1]}, "guided_whitespace_pattern": ""}, r"\[1\]"),
    ({"guided_regex": "[0-9]{3}"}, r"\d{3}"),
    ({"guided_choice": ["yes", "no"]}, "yes|no"),
    ({"guided_grammar": 'start: "a" /[0-9]/'}, r"a\d"),
    ({"structural_tag": json.dumps(TAG)}, "<[xy]>"),
]


@pytest.mark.parametrize(("fields", "pattern"), SPELLINGS, ids=lambda value: str(value)[:60])
def test_every_spelling_on_both_routes(server, fields, pattern):
    (chat,) = server.post(CHAT, {"messages": HELLO} | fields).json()["choices"]
    (text,) = server.post(TEXT, {"prompt": "Hi"} | fields).json()["choices"]
    assert re.fullmatch(pattern, chat["message"]["content"])
    assert re.fullmatch(pattern, text["text"])
    assert chat["finish_reason"] == text["finish_reason"] == "stop"


def test_json_object_and_the_old_structural_tag(server, force):
    def text(response_format, favourite):
        body = {"prompt": "Hi", "response_format": response_format, "logit_bias": force(favourite)}
        return server.post(TEXT, body).json()["choices"][0]["text"]

    assert text({"type": "json_object"}, "{}") == "{}"
    tagged = text({"type": "structural_tag"} | OLD_TAG, "a")
    assert re.match("(a=(true|false);[^a]*){2}", tagged)


def test_the_sdk_parses_into_a_pydantic_model(client):
    class Verdict(BaseModel):
        mood: Literal["good", "bad"]
        is_sure: bool

    reply = client.chat.completions.parse(model="tiny", messages=HELLO, response_format=Verdict)
    assert isinstance(reply.choices[0].message.parsed, Verdict)


def test_characters_of_several_tokens_stream_whole(server):
    body = {"prompt": "Hi", "structured_outputs": {"regex": "龜🫠"}, "stream": True}
    pieces = [event["choices"][0]["text"] for event in events(server.post(TEXT, body).text)]
    assert "".join(pieces) == "龜🫠"


@pytest.mark.parametrize("stream", [False, True])
def test_a_schema_that_cannot_be_enforced_is_a_400_that_says_why(server, stream):
    schema = {"name": "set", "schema": {"type": "array", "uniqueItems": True}}
    body = {"messages": HELLO, "response_format": {"type": "json_schema", "json_schema": schema}}
    error = refusal(server.post(CHAT, body | {"stream": stream}))
    assert (error["param"], "uniqueItems" in error["message"]) == ("response_format", True)


@pytest.mark.parametrize("depth", [150, 900, 3000])
def test_a_deep_schema_is_a_400(server, depth):
    body = '{"prompt": "Hi", "guided_json": ' + '{"items": ' * depth + "{}" + "}" * (depth + 1)
    refusal(server.post(TEXT, content=body, headers={"Content-Type": "application/json"}))


def test_beam_search_gives_what_it_gives_offline(server, tiny_llama):
    (offline,) = LLM(tiny_llama).beam_search(["Hi"], BeamSearchParams(3, 6, length_penalty=2))
    body = {"prompt": "Hi", "n": 3, "max_tokens": 6, "use_beam_search": True, "length_penalty": 2}
    reply = server.post(TEXT, body | {"temperature": 0, "logprobs": 1}).json()
    expected = [sequence.text.removeprefix("Hi") for sequence in offline.sequences]
    assert [choice["text"] for choice in reply["choices"]] == expected
    assert sum(reply["choices"][0]["logprobs"]["token_logprobs"]) == pytest.approx(
        offline.sequences[0].cum_logprob
    )
    assert reply["usage"]["completion_tokens"] == 18
    streamed = events(server.post(TEXT, body | {"stream": True}).text)
    assert [event["choices"][0]["text"] for event in streamed] == expected
    chat = server.post(CHAT, {"messages": HELLO} | body).json()
    assert len({choice["message"]["content"] for choice in chat["choices"]}) == 3


def test_a_disconnect_ends_a_search(server):
    with open_request(server, TEXT, {"prompt": "Hi", "n": 3, "use_beam_search": True}):
        wait_for(
            lambda: server.metric("num_requests_running") + server.metric("num_requests_waiting")
        )
    wait_until_idle(server)


@pytest.mark.slow
def test_a_logits_processor_takes_vllm_xargs_and_no_child_outlives_the_server(tiny_llama):
    with serve(tiny_llama, "--logits-processors", "tests.sampling.processors:Counting") as own:
        body = {"prompt": "Hi", "max_tokens": 3, "return_token_ids": True}
        reply = own.post(TEXT, body | {"vllm_xargs": {"count_from": 70}}).json()
        assert reply["choices"][0]["token_ids"] == [70, 71, 72]
        error = refusal(own.post(TEXT, body | {"vllm_xargs": {"count_from": "a"}}))
        assert "must be an integer" in error["message"]
        refusal(own.post(TEXT, body | {"vllm_xargs": {"count_from": 2**70}}))

        refusal(own.post(TEXT, body | {"guided_regex": "("}))  # starts the process for trials
        assert len(own.processes()) == 3
        own.process.kill()
        wait_for(lambda: not own.processes())
