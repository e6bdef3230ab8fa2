"""A key that failed to be filled in starts no server, and a client's key goes to one server."""

import contextlib
import http.server
import os
import threading

import pytest

from minivllm import ConfigError
from minivllm.cli.main import main
from minivllm.cli.serve import make_parser
from minivllm.config.options.api_key import client_key_from_environment
from minivllm.config.options.secret import VARIABLE, cluster_secret
from minivllm.config.options.server_args import ServerArgs

UNFILLED = ["", " ", '""', "${API_KEY}", "${API_KEY:-}", "sk-${KEY}", "$API_KEY", "$(API_KEY)"]
UNFILLED += ["{{ key }}", "${{ secrets.KEY }}", "{{.Values.key}}", "{key}", "%API_KEY%", "..."]
UNFILLED += ["<your-key>", "sk-<key>", "<no value>", "'<KEY>'", "__API_KEY__", "YOUR_API_KEY_HERE"]


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    for name in [name for name in os.environ if name.endswith(("_API_KEY", "OPENAI_BASE_URL"))]:
        monkeypatch.delenv(name)


def keys(*words):
    return ServerArgs.from_cli_args(make_parser().parse_args(words)).api_key


@pytest.mark.parametrize("key", UNFILLED)
def test_unfilled_key_is_refused_from_every_place(key, monkeypatch, tmp_path):
    cause = "is empty|is a placeholder"
    with pytest.raises(ConfigError, match=f"--api-key ({cause})"):
        keys("--api-key", "good", key)
    for line in (f"api-key: {key}", f"api-key: |\n  {key}"):
        (tmp_path / "f.yaml").write_text(line)
        with pytest.raises((ConfigError, SystemExit)):
            keys("--config", str(tmp_path / "f.yaml"))
    for name in ("VLLM_API_KEY", "MINIVLLM_API_KEY"):
        monkeypatch.setenv(name, key)
        with pytest.raises(ConfigError, match=f"variable {name} ({cause})"):
            keys()
    assert keys("--api-key", "good") == ["good"]
    monkeypatch.setenv(VARIABLE, key)
    with pytest.raises(ConfigError, match=f"{VARIABLE} ({cause})"):
        cluster_secret()


@pytest.mark.parametrize("key", ["007", "token-abc123", "$2b$10$N9qo", "a<b>c{d}e%f%$(g", "k+/=="])
def test_generated_keys_pass(key):
    assert keys("--api-key", key) == [key]


@pytest.mark.parametrize(
    "command",
    ["serve a/b", "serve a/b --grpc", "router --prefill 127.0.0.1:1 --decode 127.0.0.1:1"],
)
def test_every_server_refuses_an_empty_variable(command, monkeypatch, capsys):
    monkeypatch.setenv("MINIVLLM_API_KEY", "")
    assert main(command.split()) == 1
    assert "MINIVLLM_API_KEY is empty" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("url", "base", "expected"),
    [
        ("http://localhost:8000/v1", None, "ours"),
        ("http://[::1]:9/v1", None, "ours"),
        ("https://api.openai.com:443/v1", None, "theirs"),
        ("http://api.openai.com/v1", None, None),
        ("https://api.openai.com.other.test/v1", None, None),
        ("http://localhost@other.test/v1", None, None),
        ("https://other.test/v1", "https://OTHER.test/v1/", "theirs"),
        ("https://other.test:8443/v1", "https://other.test/v1", None),
        ("https://api.openai.com/v1", "https://other.test/v1", None),
    ],
)
def test_each_variable_belongs_to_one_server(monkeypatch, url, base, expected):
    monkeypatch.setenv("MINIVLLM_API_KEY", "ours")
    monkeypatch.setenv("OPENAI_API_KEY", "theirs")
    monkeypatch.setenv("OPENAI_BASE_URL", base or "")
    assert client_key_from_environment(url) == expected


@contextlib.contextmanager
def recording_server(redirect_to=None):
    seen = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            seen.append(self.headers["Authorization"])
            self.send_response(302 if redirect_to else 401)
            self.send_header("Location", redirect_to or "")
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", seen
        finally:
            server.shutdown()


@pytest.mark.parametrize(
    "command",
    [
        "chat -q Hi --url",
        "complete -q Hi --url",
        "bench serve --base-url",
        "bench sweep --goodput ttft:9 --base-url",
    ],
)
def test_clients_send_the_key_to_no_other_server(command, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret")
    with recording_server() as (other, at_other), recording_server(other) as (own, at_own):
        monkeypatch.setenv("OPENAI_BASE_URL", f"{own}/v1")
        for url in (other, own):  # the second redirects to the first
            assert main([*command.split(), url]) == 1
    assert at_own == ["Bearer sk-secret"]
    assert at_other
    assert "Bearer sk-secret" not in at_other
