"""Options that are each valid, and get in each other's way."""

import pytest

from tests.server.conftest import HELLO, events, refusal

TEXT = "/v1/completions"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "fields",
    [
        {"guided_regex": "[0-9]+", "allowed_token_ids": [1000]},
        {"guided_choice": ["a"], "bad_words": ["a"], "logprobs": 1},
        {"guided_choice": ["ab"], "bad_words": ["ab", "b"], "n": 2},
        {"guided_choice": ["a"], "bad_words": ["a"], "use_beam_search": True, "n": 2},
    ],
)
def test_options_that_forbid_every_token_are_a_400(server, fields, stream):
    reply = server.post(TEXT, {"prompt": "Hi", "stream": stream} | fields)
    error = events(reply.text)[-1]["error"] if stream else refusal(reply)
    assert (error["code"], "forbid every token" in error["message"]) == (400, True)


def test_a_finished_grammar_ends_the_output_before_min_tokens(server, force):
    def choice(**fields):
        reply = server.post(TEXT, {"prompt": "Hi", "min_tokens": 5, "seed": 1} | fields).json()
        return reply["choices"][0]["text"], reply["choices"][0]["finish_reason"]

    assert choice(guided_choice=["yes"]) == ("yes", "stop")
    assert choice(guided_choice=["yes"], stop_token_ids=[1000]) == ("yes", "stop")
    # While the grammar can go on, min_tokens holds off the EOS that the bias wants.
    bias = force("<|im_end|>") | dict.fromkeys(force("a"), 50)
    assert choice(guided_regex="a+", logit_bias=bias) == ("aaaaa", "stop")


def test_echo_repeats_a_refusal_part(server, force):
    parts = [{"type": "refusal", "refusal": "No.", "text": None}, {"type": "text", "text": "Well"}]
    body = {"messages": [*HELLO, {"role": "assistant", "content": parts}], "echo": True}
    body |= {"continue_final_message": True, "max_tokens": 1, "logit_bias": force("a")}
    reply = server.post("/v1/chat/completions", body).json()
    assert reply["choices"][0]["message"]["content"] == "No.\nWella"
