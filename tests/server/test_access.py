"""Who gets an answer, and what one user can learn of another."""

import pytest

from benchmarks.servers import serve
from minivllm.config.options.server_args import ServerArgs
from minivllm.protocol.errors import ConfigError
from minivllm.server.http.host_check import HostCheck
from minivllm.server.http.middleware import ApiKeys
from tests.server.conftest import refusal

A, B = {"Authorization": "Bearer key-a"}, {"x-api-key": "key-b"}


@pytest.mark.parametrize("route", ["/v1/models", "/health", "/metrics", "/dashboard/data"])
def test_a_keyless_loopback_server_refuses_a_foreign_host_name(server, route):
    assert server.get(route, headers={"Host": "localhost:1"}).status_code == 200
    error = refusal(server.get(route, headers={"Host": f"page.test:{server.port}"}), 403)
    assert "--allowed-hosts" in error["message"]


LOCAL = ["localhost", "LOCALHOST.:80", "a.localhost", "127.0.0.2:8", "[::1]:8", "0.0.0.0:8", None]
FOREIGN = ["page.test", "localhost.page.test", "127.0.0.1.page.test", "192.0.2.1", "", "[", ":"]


@pytest.mark.parametrize(
    ("options", "admitted"),
    [
        ({}, LOCAL),
        ({"host": "localhost"}, LOCAL),
        ({"host": "::1"}, LOCAL),
        ({"allowed_hosts": ["Page.test:443"]}, [*LOCAL, "page.test"]),
        ({"allowed_hosts": ["https://page.test"], "host": "0.0.0.0"}, [*LOCAL, "page.test"]),
        ({"allowed_hosts": ["*"]}, LOCAL + FOREIGN),
        ({"api_key": ["key"]}, LOCAL + FOREIGN),
        ({"uds": "socket"}, LOCAL + FOREIGN),
        ({"host": "0.0.0.0"}, LOCAL + FOREIGN),
    ],
)
def test_which_host_names_are_answered(options, admitted):
    check = HostCheck(ServerArgs(**options))
    assert [host for host in LOCAL + FOREIGN if check.refusal(host) is None] == admitted


def test_a_pattern_is_no_host_name():
    with pytest.raises(ConfigError, match="--allowed-hosts"):
        HostCheck(ServerArgs(allowed_hosts=["*.page.test"]))


@pytest.fixture(scope="module", params=[1, pytest.param(2, marks=pytest.mark.full)])
def keyed(tiny_llama, request):
    logs = ("--enable-log-requests", "--uvicorn-log-level", "trace")
    flags = ("--api-key", "key-a", "key-b", "--enable-prompt-tokens-details", *logs)
    with serve(tiny_llama, *flags, "--api-server-count", request.param) as running:
        yield running
        assert "Traceback" not in running.log


def test_a_stored_response_exists_only_for_its_key_and_its_id_is_not_logged(keyed):
    short = {"input": "Hello", "max_output_tokens": 2}
    stored = keyed.post("/v1/responses", short, headers=A).json()
    route = f"/v1/responses/{stored['id']}"
    item = [{"type": "item_reference", "id": stored["output"][0]["id"]}]
    uses = [
        lambda key: keyed.get(route, headers=key),
        lambda key: keyed.post("/v1/responses", short | {"input": item}, headers=key),
        lambda key: keyed.post(
            "/v1/responses", short | {"previous_response_id": stored["id"]}, headers=key
        ),
        lambda key: keyed.request("DELETE", route, headers=key),
    ]
    assert [use(B).status_code for use in uses] == [404] * 4
    assert [use(A).status_code for use in uses] == [200] * 4
    assert "GET /v1/responses/resp_ " in keyed.log
    assert stored["id"].removeprefix("resp_") not in keyed.log


@pytest.mark.parametrize("salt", [None, "salt"])
def test_keys_share_no_cached_prefix(keyed, salt):
    def cached(key):
        body = {"prompt": list(range(100, 140)), "max_tokens": 1, "cache_salt": salt}
        usage = keyed.post("/v1/completions", body, headers=key).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert [cached(key) for key in (A, B, A, B)] == [0, 0, 32, 32]


@pytest.mark.parametrize("share", [False, True])
def test_keys_are_one_user_only_if_the_operator_says_so(share):
    keys = ApiKeys(ServerArgs(api_key=["a", "b"], api_keys_share_state=share))
    a, b, wrong = (keys.user_of({b"x-api-key": key}) for key in (b"a", b"b", b"c"))
    assert (a == b, wrong) == (share, None)
    assert a == keys.user_of({b"authorization": b"Bearer a"})
