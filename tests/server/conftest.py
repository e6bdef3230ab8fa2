import json

import pytest

from tests.servers import serve

ENDLESS = {"max_tokens": 100_000, "ignore_eos": True}
LONG_CONTEXT = ("--hf-overrides.max_position_embeddings", "131072")
HELLO = [{"role": "user", "content": "Hello!"}]


@pytest.fixture(scope="package")
def server(tiny_llama):
    """Default flags, but for a context long enough that an ENDLESS request never ends by itself."""
    flags = ("--served-model-name", "tiny", "alias", "--max-num-seqs", "4")
    with serve(tiny_llama, *LONG_CONTEXT, *flags) as running:
        yield running
        assert "Traceback" not in running.log


@pytest.fixture(scope="package")
def client(server):
    with server.client() as opened:
        yield opened


@pytest.fixture(scope="package")
def force(server):
    """force(text) is the logit_bias under which the model writes only that token."""

    def bias(text):
        (token,) = server.post("/tokenize", {"prompt": text}).json()["tokens"]
        return {str(token): 100}

    return bias


def strict_json(text):
    return json.loads(text, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))


def events(text):
    """The JSON events of a stream, which must be well formed to its end."""
    *blocks, done, rest = text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    assert all(block.startswith("data: ") and "\n" not in block for block in blocks)
    return [strict_json(block.removeprefix("data: ")) for block in blocks]


def refusal(response, status=400):
    """The error of a reply, which must have OpenAI's shape."""
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert set(error) == {"message", "type", "param", "code"}
    assert error["code"] == status
    return error
