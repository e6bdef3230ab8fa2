"""A reply that the operator cuts short does not pass for a finished one."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks.servers import serve, wait_for
from tests.server.agents.conftest import ASK


@pytest.mark.slow
def test_an_aborted_reply_says_that_it_is_unfinished(model):
    endless = {"ignore_eos": True, "max_tokens": 30_000}
    flags = ("--max-model-len", "32768", "--hf-overrides", '{"max_position_embeddings": 32768}')
    with serve(model, *flags, env={"VLLM_SERVER_DEV_MODE": "1"}) as server:
        with ThreadPoolExecutor(2) as threads:
            response = threads.submit(server.post, "/v1/responses", {"input": ASK} | endless)
            message = threads.submit(server.post, "/v1/messages", {"messages": ASK} | endless)
            wait_for(lambda: server.metric("num_requests_running") == 2)
            server.post("/pause", {})
        response, message = response.result().json(), message.result().json()
    assert (response["status"], response["incomplete_details"]) == ("incomplete", None)
    assert message["stop_reason"] == "pause_turn"
