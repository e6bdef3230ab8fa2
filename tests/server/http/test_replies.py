import json

import pytest

from minivllm.server.http.replies import CHUNK_BYTES, fragments
from tests.server.conftest import HELLO, events


def test_iterators_and_functions_are_evaluated_in_order():
    seen = []
    items = ({"a": iter([i, iter([])]), "b": seen.append(i)} for i in range(2))
    value = {"head": "é", "items": items, "count": lambda: len(seen)}
    written = [{"a": [i, []], "b": None} for i in range(2)]
    assert json.loads(b"".join(fragments(value))) == {"head": "é", "items": written, "count": 2}


@pytest.mark.slow
def test_a_reply_in_many_chunks_says_what_its_stream_says(server):
    body = {"messages": HELLO, "logprobs": True, "top_logprobs": 20, "seed": 1, "max_tokens": 400}
    body |= {"ignore_eos": True}
    whole = server.post("/v1/chat/completions", body)
    chunks = events(server.post("/v1/chat/completions", body | {"stream": True}).text)
    streamed = [x for chunk in chunks[1:] for x in chunk["choices"][0]["logprobs"]["content"]]

    assert len(whole.content) > 2 * CHUNK_BYTES
    assert whole.json()["choices"][0]["logprobs"]["content"] == streamed
    assert whole.json()["usage"]["completion_tokens"] == 400
