"""One server with many options set, most of them from a YAML file."""

import httpx
import openai
import psutil
import pytest

from benchmarks.servers import serve
from minivllm import LLM
from minivllm.config.options.server_args import ServerArgs
from minivllm.server.preprocessor import Preprocessor
from tests.server.conftest import HELLO, refusal

KEY = {"Authorization": "Bearer first"}
TEMPLATE = """\
{% if messages[0].role != 'user' %}{{ raise_exception('Users speak first.') }}{% endif -%}
{{ bos_token }}{{ mood }} {{ enable_thinking }} \
{{ (tools or []) | map(attribute="function.name") | join }} \
{{ (documents or []) | map(attribute="a") | join }} {{ messages[0].content }}"""
CONFIG = """\
model: not/this-one
max_model_len: 64
api-key: [first, sécond]
default-chat-template-kwargs: {mood: calm}
trust-request-chat-template: true
enable-prompt-tokens-details: true
enable-request-id-headers: true
enable-log-requests: true
allowed-origins: [http://page.test/]
root-path: /llm
uvicorn-log-level: warning
override-generation-config: {max_new_tokens: 2}
hf-overrides: {eos_token_id: [2, 500]}
"""


@pytest.fixture(scope="module")
def server(tiny_llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("options")
    (folder / "chat.jinja").write_text(TEMPLATE)
    (folder / "serve.yaml").write_text(CONFIG, encoding="utf-16")
    flags = ("--config", folder / "serve.yaml", "--chat-template", folder / "chat.jinja")
    with serve(tiny_llama, *flags, "--swap-space", 4) as running:
        yield running
        assert "Traceback" not in running.log
        assert "DeprecationWarning" not in running.log


def complete(server, **body):
    return server.post("/v1/completions", body, headers=KEY)


def chat(server, **body):
    return server.post("/v1/chat/completions", {"messages": HELLO} | body, headers=KEY)


def prompt_of(server, **body):
    ids = chat(server, return_token_ids=True, **body).json()["prompt_token_ids"]
    return server.post("/detokenize", {"tokens": ids}, headers=KEY).json()["prompt"]


def test_every_route_but_the_probes_needs_a_key(server):
    for route in (
        "/v1/models",
        "/version",
        "/load",
        "/docs/other.js",
        "/openapi.json",
        "/llm/version",
        "/x",
    ):
        assert server.get(route).status_code == 401
    for route in ("/v1/completions", "/v1/chat/completions", "/tokenize", "/detokenize"):
        assert server.post(route, {}).json() == {"error": "Unauthorized"}
    for route in ("/health", "/ping", "/health/ready", "/metrics", "/llm/health"):
        assert server.get(route).status_code == 200


def test_the_pages_are_open_and_the_root_leads_to_the_dashboard(server):
    for route in ("/dashboard", "/docs", "/llm/docs", "/docs/swagger.js", "/docs/swagger.css"):
        assert server.get(route).status_code == 200
    for route, page in (("/", "/dashboard"), ("/llm", "/llm/dashboard")):
        assert server.get(route, follow_redirects=True).url.path == page
    assert f"The dashboard is at {server.url}/dashboard." in server.log


def test_any_of_the_keys_in_either_header_opens(server):
    for headers in (KEY, {"Authorization": "bearer sécond".encode()}, {"x-api-key": "first"}):
        assert server.get("/llm/v1/models", headers=headers).status_code == 200
    for value in ("Bearer firs", "Bearer first1", "Bearer", "Basic first", "first"):
        assert server.get("/v1/models", headers={"Authorization": value}).status_code == 401
    with pytest.raises(openai.AuthenticationError):
        server.client("wrong").models.list()


def test_the_log_has_request_ids_but_no_keys_or_prompts(server):
    complete(server, prompt="A private matter", request_id="findme")
    assert "cmpl-findme" in server.log
    assert "Ignoring --swap-space" in server.log
    assert not any(word in server.log for word in ("sécond", "private matter", "POST /v1"))


def test_max_tokens_is_cut_to_the_context(server):
    reply = complete(server, prompt=[100] * 60, max_tokens=1000, logit_bias={"100": 100}).json()
    assert reply["usage"]["completion_tokens"] == 4
    assert reply["choices"][0]["finish_reason"] == "length"


def test_a_prompt_that_leaves_no_room_is_refused(server):
    for length in (64, 65):
        error = refusal(complete(server, prompt=[100] * length))
        assert "maximum context length" in error["message"]
    long = [{"role": "user", "content": "word " * 100}]
    assert refusal(chat(server, messages=long, stream=True))["param"] == "messages"
    assert chat(server, messages=long, truncate_prompt_tokens=-1).status_code == 200


def test_unset_fields_come_from_the_generation_config(server):
    assert chat(server, ignore_eos=True).json()["usage"]["completion_tokens"] == 2
    assert chat(server, ignore_eos=True, max_tokens=5).json()["usage"]["completion_tokens"] == 5


def test_a_second_eos_id_ends_the_reply_but_not_before_min_tokens(server):
    body = {"logit_bias": {"500": 100}, "max_tokens": 9, "return_token_ids": True}
    (choice,) = chat(server, **body).json()["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == ("", "stop")
    (choice,) = chat(server, **body, min_tokens=3).json()["choices"]
    assert choice["token_ids"].index(500) == 3


def test_the_operators_template_gets_its_variables_and_writes_one_bos(server):
    assert prompt_of(server) == "<|im_start|>calm    Hello!"
    body = {"chat_template_kwargs": {"mood": "glad"}, "reasoning_effort": "none"}
    body |= {
        "tools": [{"type": "function", "function": {"name": "f"}}],
        "tool_choice": "none",
        "documents": [{"a": "b"}],
    }
    assert prompt_of(server, **body) == "<|im_start|>glad False f b Hello!"


def test_a_templates_complaint_is_a_400(server):
    reply = chat(server, messages=[{"role": "assistant", "content": "Hi"}])
    assert "Users speak first." in refusal(reply)["message"]


def test_a_trusted_request_template_runs_in_a_sandbox(server):
    assert prompt_of(server, chat_template="{{ mood }}{{ messages[0].content }}") == "calmHello!"
    assert (
        prompt_of(server, chat_template_kwargs={"chat_template": "{{ messages[0].content }}?"})
        == "Hello!?"
    )
    refusal(chat(server, chat_template="{{ ''.__class__.__mro__ }}"))
    refusal(chat(server, chat_template="{% if %}"))


def test_cached_tokens_are_reported_and_salts_keep_them_apart(server):
    def cached(**body):
        reply = complete(server, prompt=list(range(300, 340)), **body).json()
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [cached(), cached(), cached(cache_salt="s"), cached(cache_salt="s")] == [0, 32, 0, 32]


def test_replies_carry_a_request_id_header(server):
    reply = complete(server, prompt="Hi")
    assert reply.json()["id"] == "cmpl-" + reply.headers["x-request-id"]
    assert server.get("/load", headers={"X-Request-Id": "mine"}).headers["x-request-id"] == "mine"


def test_only_listed_origins_are_allowed(server):
    for origin, allowed in (("http://page.test", "http://page.test"), ("http://other.test", None)):
        reply = server.get("/v1/models", headers=KEY | {"Origin": origin})
        assert reply.headers.get("access-control-allow-origin") == allowed
        asking = {"Origin": origin, "Access-Control-Request-Method": "POST"}
        asking["Access-Control-Request-Headers"] = "authorization"
        reply = httpx.options(f"{server.url}/v1/completions", headers=asking, trust_env=False)
        assert reply.status_code == (200 if allowed else 400)


def test_a_huge_text_is_truncated_to_the_tokens_that_end_it(server):
    text = "".join(f"Line {i} of a naïve tale. " for i in range(12_000))
    ids = server.post("/tokenize", {"prompt": text}, headers=KEY).json()["tokens"]
    reply = complete(server, prompt=text, truncate_prompt_tokens=40, return_token_ids=True).json()
    assert reply["choices"][0]["prompt_token_ids"] == ids[-40:]
    for keep in (None, 64):
        error = refusal(complete(server, prompt=text, truncate_prompt_tokens=keep))
        assert "maximum context length is 64 tokens, but the prompt has over" in error["message"]


def test_the_front_end_never_loads_torch(server):
    front, core = psutil.Process(server.process.pid), *psutil.Process(server.process.pid).children()
    assert chat(server).status_code == 200
    loaded = [any("libtorch" in part.path for part in p.memory_maps()) for p in (front, core)]
    assert loaded == [False, True]
    assert "PyTorch" not in server.log


@pytest.mark.parametrize(
    ("own", "given", "warns"),
    [
        ("{{ .Prompt }}", None, True),
        ({"default": "{{ messages }}", "tool_use": "{% if %}"}, None, True),
        ("{{ .Prompt }}", "{{ messages }}", False),
        ("{{ messages | tojson }}", None, False),
        (None, None, False),
    ],
)
def test_a_models_broken_template_is_named_at_the_start(tiny_llama, log, own, given, warns):
    engine = LLM(tiny_llama).llm_engine
    engine.renderer.tokenizer.chat_template = own
    Preprocessor(engine, ServerArgs(), given)
    assert ("is not valid Jinja" in log.text) == warns
