"""The routes of a pooling model, through a real server and run-batch."""

import asyncio
import base64
import json
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from benchmarks.servers import serve, wait_for
from minivllm import AsyncEngineArgs, AsyncLLM, PoolingParams
from minivllm.cli.main import main
from tests.models.pooling.models import (
    TEXTS,
    assert_close,
    mean_embedding,
    save,
    save_embedder,
    text,
    theirs,
)
from tests.models.pooling.test_models import PAIR_TEMPLATE
from tests.server.conftest import HELLO, open_request, refusal, wait_until_idle


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("embedder")
    return folder, save_embedder(folder)


@pytest.fixture(scope="module")
def server(saved):
    flags = ("--served-model-name", "tiny", "--max-prompts", 16, "--max-num-queued-reqs", 12)
    with serve(saved[0], *flags) as running:
        yield running
        assert "Traceback" not in running.log


def embeddings(server, **body):
    reply = server.post("/v1/embeddings", body)
    assert reply.status_code == 200, reply.text
    return [entry["embedding"] for entry in reply.json()["data"]]


def core_of(server):
    (core,) = (each for each in server.processes() if each.pid != server.process.pid)
    return core


def test_the_openai_client_gets_transformers_embeddings(server, saved):
    before = server.metric("prompt_tokens_total")
    with server.client() as client:
        reply = client.embeddings.create(model="tiny", input=TEXTS)  # it asks for base64
    vectors = [entry.embedding for entry in reply.data]

    assert_close(list(torch.tensor(vectors)), [mean_embedding(saved[1], each) for each in TEXTS])
    assert vectors == embeddings(server, input=TEXTS)
    assert [entry.index for entry in reply.data] == list(range(5))
    assert (reply.model, reply.usage.prompt_tokens, reply.usage.total_tokens) == ("tiny", 127, 127)
    assert server.metric("prompt_tokens_total") - before == 2 * 127
    assert server.metric("request_prefill_time_seconds_count") >= 10
    assert "/v1/embeddings" in server.log.partition("  curl ")[2].splitlines()[0]


def test_every_form_of_input_gives_the_same_vector(server):
    ids = server.post("/tokenize", {"prompt": "u a"}).json()["tokens"]
    for body in (
        {"input": ids, "model_token_ids": True},
        {"input": [ids], "model_token_ids": True},
        {"input": "u a b c", "truncate_prompt_tokens": 4},
        {"messages": [{"role": "user", "content": "a"}], "add_special_tokens": True},
    ):
        assert embeddings(server, **body) == embeddings(server, input="u a")


def test_pooling_gives_a_vector_for_each_token(server, saved):
    body = {"input": "a b", "task": "token_embed", "use_activation": False}
    (entry,) = server.post("/pooling", body).json()["data"]
    assert_close(torch.tensor(entry["data"]), theirs(saved[1], "a b"))

    body |= {"encoding_format": "base64", "embed_dtype": "float16", "endianness": "big"}
    (packed,) = server.post("/pooling", body).json()["data"]
    assert base64.b64decode(packed["data"]) == np.array(entry["data"], ">f2").tobytes()


def test_raw_bytes_are_described_by_a_header(server):
    body = {"input": TEXTS[:2], "encoding_format": "bytes", "embed_dtype": "bfloat16"}
    reply = server.post("/v1/embeddings", body)
    items = json.loads(reply.headers["metadata"])["data"]
    for item, wanted in zip(items, embeddings(server, input=TEXTS[:2]), strict=True):
        data = bytearray(reply.content[item["start"] : item["end"]])
        vector = torch.frombuffer(data, dtype=torch.bfloat16).view(item["shape"])
        assert torch.equal(vector, torch.tensor(wanted).bfloat16())
    bare = server.post("/v1/embeddings", body | {"encoding_format": "bytes_only"})
    assert (bare.content, "metadata" in bare.headers) == (reply.content, False)


def test_invocations_finds_each_route(server):
    for route, key, body in (
        ("/v1/embeddings", "data", {"input": "a b"}),
        ("/pooling", "data", {"input": "a b", "task": "token_embed"}),
        ("/score", "data", {"text_1": "a", "text_2": "b"}),
        ("/rerank", "results", {"query": "a", "documents": ["b"]}),
    ):
        assert server.post("/invocations", body).json()[key] == server.post(route, body).json()[key]


def test_score_and_rerank_agree_under_all_their_names(server, saved):
    query, *documents = TEXTS
    vectors = [mean_embedding(saved[1], each) for each in TEXTS]
    wanted = [float(vectors[0] @ each) for each in vectors[1:]]
    for route, first, second in (
        ("/score", "text_1", "text_2"),
        ("/v1/score", "queries", "documents"),
    ):
        data = server.post(route, {first: query, second: documents}).json()["data"]
        assert [entry["score"] for entry in data] == pytest.approx(wanted, abs=1e-5)

    best = np.argsort(wanted)[::-1][:3].tolist()
    body = {"query": query, "documents": [{"text": documents[0]}, *documents[1:]], "top_n": 3}
    for route in "/rerank", "/v1/rerank", "/v2/rerank":
        assert server.post(route, body).json()["results"] == [
            {"index": i, "relevance_score": data[i]["score"], "document": {"text": documents[i]}}
            for i in best
        ]


@pytest.mark.parametrize(
    ("route", "body", "message"),
    [
        ("/v1/completions", {"prompt": "a"}, "cannot generate text. It can embed texts (/v1/emb"),
        ("/v1/chat/completions", {"messages": HELLO}, "cannot generate text"),
        ("/v1/responses", {"input": "a"}, "cannot generate text"),
        ("/v1/messages", {"model": "tiny", "messages": HELLO, "max_tokens": 1}, "cannot generate"),
        ("/classify", {"input": "a"}, "cannot classify texts. It can embed"),
        ("/pooling", {"input": "a", "task": "plugin"}, "task must be one of"),
        ("/v1/embeddings", {"input": []}, "not an empty list"),
        ("/v1/embeddings", {"input": "a", "messages": HELLO}, "either input or messages"),
        ("/v1/embeddings", {"input": ["a", 1]}, "input must be a string"),
        ("/pooling", {"input": [[4], [100_000]]}, "Input 1: Token id 100000"),
        ("/v1/embeddings", {"input": [4]}, "check_embedding_ctx_length=False"),
        ("/v1/embeddings", {"input": [[4], [5]]}, "check_embedding_ctx_length=False"),
        ("/v1/embeddings", {"input": "a", "dimensions": 8}, "not declared Matryoshka"),
        ("/v1/embeddings", {"input": "a", "padding": "max_length"}, "Leave padding out"),
        ("/v1/embeddings", {"input": "a", "chat_template": "a"}, "goes with messages"),
        ("/score", {"text_1": "a", "text_2": "b", "chat_template_kwargs": {"a": 1}}, "cross-enc"),
        ("/v1/embeddings", {"input": ["a", "a " * 70]}, "Input 1: This model's maximum context"),
        ("/v1/embeddings", {"input": "a", "dimensions": 0}, "dimensions must be 1 or more"),
        ("/v1/embeddings", {"input": "a", "encoding_format": "hex"}, "encoding_format"),
        ("/v1/embeddings", {"input": "a", "priority": 1}, "--scheduling-policy"),
        ("/v1/embeddings", {"input": ["a"] * 17}, "--max-prompts"),
        ("/v1/embeddings", {"input": ["a"] * 13}, "--max-num-queued-reqs"),
        ("/score", {"text_1": ["a", "b"], "text_2": ["c"] * 3}, "2 queries and 3 documents"),
        ("/rerank", {"query": "a", "documents": []}, "at least one document"),
        ("/rerank", {"query": "a", "documents": ["b"], "rank_fields": ["title"]}, "rank_fields"),
        ("/rerank", {"query": "a", "documents": ["b"], "max_chunks_per_doc": 9}, "in chunks"),
        ("/v1/embeddings", {"input": "a", "input_type": "query"}, "no prefix for the input_type"),
        ("/v1/embeddings", {"input": "a " * 70}, "--auto-truncate"),
        ("/v1/embeddings", {"input": "a", "max_tokens_per_doc": 4}, "max_tokens_per_doc"),
        ("/score", {"text_1": "a", "text_2": "a " * 70}, "--auto-truncate"),
        ("/rerank", {"query": "a", "documents": ["a " * 70], "truncation": False}, "maximum cont"),
        ("/rerank", {"query": "a", "documents": ["b"], "max_tokens_per_doc": -1}, "_per_doc"),
        ("/rerank", {"query": "a", "documents": ["b"], "instruction": "c"}, "a chat template"),
    ],
    ids=range(33),
)
def test_a_bad_request_is_a_400_that_says_why(server, route, body, message):
    reply = server.post(route, body)
    assert reply.status_code == 400
    assert message in reply.json()["error"]["message"]


@pytest.mark.parametrize("route", ["/v1/embeddings", "/pooling"])
def test_a_field_of_conversations_is_refused_beside_input(server, route):
    fields = {"mm_processor_kwargs": {"x": 1}, "tool_choice": "auto", "reasoning_effort": "low"}
    fields |= dict.fromkeys(["enable_thinking", "add_generation_prompt"], True)
    fields |= {"continue_final_message": True, "tools": [{}], "documents": [{}]}
    for name, value in fields.items():
        assert refusal(server.post(route, {"input": "a", name: value}))["param"] == name
    unset = {"mm_processor_kwargs": {}, "add_generation_prompt": False, "tool_choice": "none"}
    assert server.post(route, {"input": "a"} | unset).status_code == 200


@pytest.mark.slow
def test_a_rerankers_template_and_the_operators_word_on_token_ids(tmp_path, saved):
    model = save(tmp_path, "BertForSequenceClassification", num_labels=1)
    with serve(tmp_path, "--chat-template", PAIR_TEMPLATE) as reranker:
        body = {"query": "a", "documents": ["b"], "chat_template_kwargs": {"end": "z"}}
        (result,) = reranker.post("/rerank", body).json()["results"]
    wanted = theirs(model, "q a d b z").sigmoid().item()
    assert result["relevance_score"] == pytest.approx(wanted, abs=1e-5)

    with serve(saved[0], "--model-token-ids") as embedder:
        assert embeddings(embedder, input=[0, 4, 2]) == embeddings(embedder, input="a")


def test_rerank_cuts_a_long_document_and_takes_limits(server):
    def score(query, document, route="/v2/rerank", **fields):
        reply = server.post(route, {"query": query, "documents": [document]} | fields)
        assert reply.status_code == 200, reply.text
        return reply.json()["results"][0]["relevance_score"]

    long = text(64) + " z" * 200_000
    assert score("a b", long) == score("a b", text(64))
    assert score("a b", long, max_tokens_per_doc=2, truncation=False) == score("a b", long[:3])
    assert score("a b", "c d", max_tokens_per_query=1, max_tokens_per_doc=4096) == score("a", "c d")


@pytest.mark.slow
def test_a_cross_encoder_cuts_as_transformers_does(tmp_path):
    model, long = save(tmp_path, "BertForSequenceClassification", num_labels=1), text(90)

    def wanted(document):
        logit = theirs(model, "a b", document, truncation=True, max_length=66)
        return pytest.approx(logit.sigmoid().item(), abs=1e-5)

    with serve(tmp_path, "--auto-truncate") as server:
        body = {"query": "a b", "documents": [long]}
        for fields, kept in ({}, long), ({"max_tokens_per_doc": 3}, long[:5]):
            (result,) = server.post("/rerank", body | fields).json()["results"]
            assert result["relevance_score"] == wanted(kept)
        body = {"text_1": "a b", "text_2": long}
        assert server.post("/score", body).json()["data"][0]["score"] == wanted(long)
        assert server.post("/classify", {"input": long}).json()["usage"]["prompt_tokens"] == 66
        assert server.post("/classify", {"input": long, "truncate": "NONE"}).status_code == 400


@pytest.mark.full
def test_default_clients_get_right_results_or_a_clear_error(server, monkeypatch):
    import cohere
    import openai
    import tiktoken
    from langchain_openai import OpenAIEmbeddings

    # OpenAI's vocabulary would be downloaded. Any ids that this model has would do the same harm.
    ranks = {bytes([byte]): byte for byte in range(64)}
    foreign = tiktoken.Encoding("foreign", pat_str=".", mergeable_ranks=ranks, special_tokens={})
    monkeypatch.setattr(tiktoken, "get_encoding", lambda name: foreign)
    options = {"model": "tiny", "base_url": f"{server.url}/v1", "api_key": "none"}
    with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
        OpenAIEmbeddings(**options).embed_query("1 2")
    sends_text = OpenAIEmbeddings(**options, check_embedding_ctx_length=False)
    assert sends_text.embed_documents(TEXTS) == embeddings(server, input=TEXTS)

    # This body is also what Jina's clients send.
    body = {"model": "tiny", "query": "a b", "documents": [*TEXTS, text(90)], "top_n": 4}
    wanted = server.post("/v1/rerank", body).json()["results"]
    first, second = (kind("none", base_url=server.url) for kind in (cohere.Client, cohere.ClientV2))
    for reply in first.rerank(**body), second.rerank(**body, max_tokens_per_doc=4096):
        ours = [(each.index, each.relevance_score) for each in reply.results]
        assert ours == [(each["index"], each["relevance_score"]) for each in wanted]


def test_a_score_can_go_without_special_tokens(server):
    body = {"text_1": "a", "text_2": "b", "add_special_tokens": False}
    assert server.post("/score", body).json()["usage"]["prompt_tokens"] == 2


def test_a_full_queue_refuses_and_a_client_that_leaves_frees_it(server):
    def count_aborts():
        lines = server.get("/metrics").text.splitlines()
        return float(next(x for x in lines if 'finished_reason="abort"' in x).split()[-1])

    wait_until_idle(server)
    before, core = count_aborts(), core_of(server)
    core.suspend()
    try:
        with open_request(server, "/v1/embeddings", {"input": ["a"] * 12}):
            wait_for(lambda: server.get("/load").json()["server_load"])
            refusal(server.post("/v1/embeddings", {"input": "a"}), 429)
        wait_for(lambda: not server.get("/load").json()["server_load"])
    finally:
        core.resume()
    wait_for(lambda: count_aborts() == before + 12)
    wait_until_idle(server)


def test_the_gauges_count_requests_that_end_in_their_first_step(server):
    def gauges():
        return [server.metric(f"num_requests_{kind}") for kind in ("running", "waiting")]

    embeddings(server, input="a")
    assert gauges() == [0, 0]
    (core := core_of(server)).suspend()  # as in a long step
    with ThreadPoolExecutor(1) as thread:
        reply = thread.submit(embeddings, server, input=TEXTS)
        try:
            wait_for(lambda: gauges() == [1, 4])
        finally:
            core.resume()
        reply.result()
    assert gauges() == [0, 0]


@pytest.mark.slow
def test_requests_survive_a_restart_of_the_core(server):
    wanted, core = embeddings(server, input=TEXTS), core_of(server)
    wait_until_idle(server)
    core.suspend()
    with ThreadPoolExecutor(1) as thread:
        reply = thread.submit(embeddings, server, input=TEXTS)
        try:
            wait_for(lambda: server.get("/load").json()["server_load"])
        finally:
            core.send_signal(signal.SIGKILL)
        assert reply.result() == wanted
    assert "Resumed 5 requests" in server.log


@pytest.mark.slow
def test_run_batch_classifies_and_scores(tmp_path, capsys):
    model = save(tmp_path, "BertForSequenceClassification", id2label={0: "relevant"})
    bodies = {
        "/classify": {"input": ["a b"]},
        "/v1/score": {"text_1": "a", "text_2": "b c", "use_activation": False},
        "/v1/embeddings": {"input": "a"},
    }
    rows = [json.dumps({"custom_id": url, "url": url, "body": b}) for url, b in bodies.items()]
    (requests := tmp_path / "in.jsonl").write_text("\n".join(rows))
    command = ["run-batch", tmp_path, "-i", requests, "-o", results := tmp_path / "out.jsonl"]
    subprocess.run([sys.executable, "-m", "minivllm", *command], check=True)

    found = {
        r["custom_id"]: r["response"] for r in map(json.loads, results.read_text().splitlines())
    }
    (verdict,), (pair,) = (found[url]["body"]["data"] for url in ("/classify", "/v1/score"))
    assert (verdict["label"], verdict["num_classes"]) == ("relevant", 1)
    assert_close(torch.tensor(verdict["probs"]), theirs(model, "a b").sigmoid())
    assert_close(torch.tensor([pair["score"]]), theirs(model, "a", "b c"))
    assert found["/v1/embeddings"]["status_code"] == 400

    # Vectors that were pooled in two ways must not end up in one file.
    assert main([*map(str, command), "--pooler-config", '{"pooling_type": "MEAN"}']) == 1
    assert "other settings" in capsys.readouterr().err


@pytest.mark.slow
def test_async_llm_encodes_and_raises_for_an_aborted_request(saved):
    async def run(engine):
        (output,) = [each async for each in engine.encode(TEXTS[1], PoolingParams(), "first")]
        assert_close(output.outputs.data, mean_embedding(saved[1], TEXTS[1]))

        await engine.pause_generation()
        waiting = asyncio.ensure_future(anext(engine.encode("a", PoolingParams(), "second")))
        while not engine.num_unfinished_requests:
            await asyncio.sleep(0)
        await engine.abort("second")
        with pytest.raises(RuntimeError, match="aborted"):
            await waiting

    engine = AsyncLLM.from_engine_args(AsyncEngineArgs(saved[0]))
    try:
        asyncio.run(run(engine))
    finally:
        engine.shutdown()
