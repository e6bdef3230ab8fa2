"""`minivllm chat` and `minivllm complete`, against the real server."""

import io
import socket

import pytest

from minivllm.cli import interactive
from minivllm.cli.main import main


@pytest.fixture
def sent(monkeypatch):
    """The bodies that the command sends, which are made greedy on their way."""
    bodies, stream = [], interactive._Client.stream

    def spy(self, route, body):
        bodies.append(body | {"temperature": 0})
        return stream(self, route, bodies[-1])

    monkeypatch.setattr(interactive._Client, "stream", spy)
    return bodies


def test_complete_prints_what_the_api_gives(server, client, sent, capsys):
    assert main(["complete", "--url", server.url, "-q", "Once", "--max-tokens", "5"]) == 0
    reply = client.completions.create(model="tiny", prompt="Once", max_tokens=5, temperature=0)
    assert (capsys.readouterr().out, sent[0]["model"]) == (reply.choices[0].text + "\n", "tiny")


def test_chat_keeps_the_conversation_and_forgets_a_failed_turn(server, sent, capsys, monkeypatch):
    typed = io.StringIO("Hello\n\n\udcff\nAgain\n")
    typed.isatty = lambda: True
    monkeypatch.setattr("sys.stdin", typed)
    flags = ["--url", f"{server.url}/v1/", "--system-prompt", "Be brief.", "--max-tokens", "3"]
    assert main(["chat", *flags, "--model-name", "alias"]) == 0

    whole = server.post("/v1/chat/completions", sent[0] | {"stream": False}).json()
    reply, printed = whole["choices"][0]["message"]["content"], capsys.readouterr()
    assert [m["content"] for m in sent[2]["messages"]] == ["Be brief.", "Hello", reply, "Again"]
    assert printed.out.startswith(f"> {reply}\n> ")
    assert "error: The server answered 400" in printed.err


@pytest.fixture
def closed_port():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]


def test_errors_name_cause_and_remedy(server, closed_port, capsys):
    for flags, cause in [
        (["--url", f"127.0.0.1:{closed_port}"], "Start one with `minivllm serve MODEL`"),
        (["--url", server.url, "--model-name", "other"], "404: The model `other` does not exist"),
        (["--url", f"{server.url}/v2"], "no route GET /v2/models"),
    ]:
        assert main(["chat", "-q", "Hi", *flags]) == 1
        assert cause in capsys.readouterr().err


def test_tokenizer_info_has_what_lm_eval_reads(server):
    info = server.get("/tokenizer_info").json()
    assert (info["bos_token"], info["eos_token"]) == ("<|im_start|>", "<|im_end|>")
    assert "add_generation_prompt" in info["chat_template"]


def test_routes_for_rl_need_dev_mode(server):
    assert server.post("/sleep").status_code == 404
