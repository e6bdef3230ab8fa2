"""Text completions, and the routes that describe the server."""

import pytest

from minivllm.version import __version__
from tests.server.conftest import HELLO, events

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # openai, of text completions

ROUTE = "/v1/completions"


@pytest.fixture
def complete(client):
    return lambda prompt, **fields: client.completions.create(model="tiny", prompt=prompt, **fields)


def test_sixteen_tokens_by_default(complete, force):
    reply = complete("Hello", logit_bias=force("a"), max_tokens=None)
    assert (reply.id[:5], reply.object) == ("cmpl-", "text_completion")
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == ("a" * 16, "length")


def test_choices_are_numbered_by_prompt_then_sample(complete):
    prompts, fields = ["One two", "Three"], {"n": 2, "seed": 3, "max_tokens": 6, "echo": True}
    alone = [choice.text for prompt in prompts for choice in complete(prompt, **fields).choices]
    reply = complete(prompts, **fields)
    assert [(choice.index, choice.text) for choice in reply.choices] == list(enumerate(alone))
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (3, 24)


def test_a_stream_says_what_the_whole_reply_says(server):
    body = {"prompt": ["One two", "Three"], "n": 2, "seed": 3, "echo": True, "logprobs": 1}
    whole = server.post(ROUTE, body).json()
    streamed = body | {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = events(server.post(ROUTE, streamed).text)
    assert (last["choices"], last["usage"]) == ([], whole["usage"])
    for index, choice in enumerate(whole["choices"]):
        pieces = [c["choices"][0] for c in chunks if c["choices"][0]["index"] == index]
        assert "".join(piece["text"] for piece in pieces) == choice["text"]
        for key in ("tokens", "text_offset"):
            assert [x for p in pieces for x in p["logprobs"][key]] == choice["logprobs"][key]
        assert [p["finish_reason"] for p in pieces if p["finish_reason"]] == ["length"]


def test_scoring_as_lm_eval_does_it(server, complete):
    prompts = [list(range(1000, 1040)), list(range(2000, 2005))]
    fields = {"echo": True, "logprobs": 1, "max_tokens": 1, "temperature": 0}
    cold, cached = complete(prompts, **fields), complete(prompts, **fields)
    for prompt, choice, again in zip(prompts, cold.choices, cached.choices, strict=True):
        values, tops = choice.logprobs.token_logprobs, choice.logprobs.top_logprobs
        assert len(values) == len(tops) == len(prompt) + 1
        assert (values[0], tops[0]) == (None, None)
        assert values[-1] == max(tops[-1].values())
        assert again.logprobs.token_logprobs[1:] == pytest.approx(values[1:], abs=1e-4)
        assert choice.text.startswith(
            server.post("/detokenize", {"tokens": prompt}).json()["prompt"]
        )


def test_a_generated_eos_has_its_logprob(complete, force):
    (choice,) = complete("Hi", echo=True, logprobs=0, logit_bias=force("<|im_end|>")).choices
    assert (choice.text, choice.finish_reason, choice.stop_reason) == ("Hi", "stop", None)
    assert len(choice.logprobs.token_logprobs) == 2


def test_offsets_count_a_character_once_though_it_spans_tokens(complete):
    logprobs = complete("😀😀😀 end", echo=True, max_tokens=0, logprobs=0).choices[0].logprobs
    assert len(logprobs.tokens) > 4
    assert (logprobs.tokens[-1], logprobs.text_offset[-1]) == (" end", 3)


def test_echo_with_no_new_tokens_gives_the_prompt(complete):
    reply = complete("Hello there", echo=True, max_tokens=0, logprobs=0)
    (choice,) = reply.choices
    assert (choice.text, choice.finish_reason) == ("Hello there", "length")
    assert (choice.logprobs.tokens, choice.logprobs.text_offset) == (["Hello", " there"], [0, 5])
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (2, 0)
    chunks = complete("Hello there", echo=True, max_tokens=0, stream=True)
    assert [chunk.choices[0].text for chunk in chunks] == ["Hello there"]


def test_a_prompt_that_ends_inside_a_character_stays_out_of_the_text(server, complete, force):
    ids = server.post("/tokenize", {"prompt": "Hi 🫠"}).json()["tokens"]
    text = complete(ids[:-1], logit_bias=force("a"), max_tokens=3).choices[0].text
    assert text.lstrip("\ufffd") == "aaa"


def test_token_ids_come_back_when_asked(complete, force):
    ((token, _),) = force("a").items()
    extra = {"return_token_ids": True, "return_tokens_as_token_ids": True, "prompt_logprobs": 0}
    fields = {"logit_bias": force("a"), "max_tokens": 1, "logprobs": 0, "extra_body": extra}
    (choice,) = complete([500, 600], **fields).choices
    assert (choice.prompt_token_ids, choice.token_ids) == ([500, 600], [int(token)])
    assert choice.logprobs.tokens == [f"token_id:{token}"]
    assert [position and list(position) for position in choice.prompt_logprobs] == [None, ["600"]]


def test_echo_shows_a_truncated_prompt_as_the_model_saw_it(complete):
    reply = complete(
        "One two three", echo=True, max_tokens=0, extra_body={"truncate_prompt_tokens": 2}
    )
    assert reply.choices[0].text == " two three"


def test_sampling_fields_reach_the_engine(complete, force):
    a, b = (int(*force(letter)) for letter in "ab")

    def text(**extra):
        return complete("Hi", max_tokens=3, logit_bias=force("a"), extra_body=extra).choices[0].text

    assert text(allowed_token_ids=[b]) == "bbb"
    assert text(bad_words=["a"]) != "aaa"
    assert text(stop="aa", include_stop_str_in_output=True) == "aa"
    (choice,) = complete("Hi", logit_bias=force("a"), extra_body={"stop_token_ids": [a]}).choices
    assert (choice.finish_reason, choice.stop_reason) == ("stop", a)


def test_tokenize_and_detokenize_undo_each_other(server):
    reply = server.post("/tokenize", {"prompt": "Hello 龜", "return_token_strs": True}).json()
    assert reply["count"] == len(reply["tokens"]) == len(reply["token_strs"])
    assert (reply["token_strs"][0], reply["max_model_len"]) == ("Hello", 128 * 1024)
    assert server.post("/detokenize", {"tokens": reply["tokens"]}).json() == {"prompt": "Hello 龜"}


def test_the_server_describes_itself(server, client, tiny_llama):
    assert [(m.id, m.root) for m in client.models.list()] == [
        ("tiny", tiny_llama),
        ("alias", tiny_llama),
    ]
    assert client.models.retrieve("alias").max_model_len == 128 * 1024
    for reply in (server.get("/health"), server.get("/ping"), server.post("/ping")):
        assert (reply.status_code, reply.content) == (200, b"")
    assert server.get("/version").json() == {"version": __version__}
    schemas = server.get("/openapi.json").json()["components"]["schemas"]
    assert "top_k" in schemas["ChatBody"]["properties"]
    assert "--host 0.0.0.0" in server.log


def test_metrics_agree_with_usage(server, complete):
    names = ("prompt_tokens_total", "generation_tokens_total")
    before = [server.metric(name) for name in names]
    usage = complete("Count these tokens", max_tokens=5).usage
    counted = [server.metric(name) - start for name, start in zip(names, before, strict=True)]
    assert counted == [usage.prompt_tokens, usage.completion_tokens]


def test_other_origins_are_shut_out_by_default(server):
    reply = server.get("/v1/models", headers={"Origin": "http://page.test"})
    assert "access-control-allow-origin" not in reply.headers


@pytest.mark.parametrize("route", ["/v1/completions", "/v1/chat/completions"])
@pytest.mark.parametrize("fields", [{}, {"stop": ["e t", "never said"]}, {"echo": True}])
def test_a_plain_stream_of_one_choice_says_what_the_whole_reply_says(server, route, fields):
    body = {"prompt": "Hi", "messages": HELLO, "max_tokens": 200, "seed": 5, "request_id": "\0"}
    whole = server.post(route, body | fields).json()
    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = events(server.post(route, body | fields | streamed).text)

    def text(reply):
        (choice,) = reply["choices"]
        return choice.get("text", (choice.get("message") or choice.get("delta", {})).get("content"))

    assert "".join(map(text, chunks)) == text(whole)
    assert last["usage"] == whole["usage"]
    assert {chunk["id"] for chunk in chunks} == {whole["id"]}
    *reasons, reason = (chunk["choices"][0]["finish_reason"] for chunk in chunks)
    assert (any(reasons), reason) == (False, whole["choices"][0]["finish_reason"])
