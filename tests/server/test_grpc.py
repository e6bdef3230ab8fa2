"""`minivllm serve --grpc`, called through the stubs of the published proto package."""

import contextlib
import hashlib
import io
import json
import signal
import sys
import zipfile

import grpc
import pytest
from grpc import StatusCode
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)
from smg_grpc_proto import vllm_engine_pb2 as pb
from smg_grpc_proto.generated import common_pb2 as common
from smg_grpc_proto.generated.vllm_engine_pb2_grpc import VllmEngineStub
from tokenizers import Tokenizer

from benchmarks.servers import GRPC_READY, launch, serve, wait_for
from minivllm import LLM, SamplingParams
from minivllm.cli.main import main
from tests.models.pooling.models import mean_embedding, save_embedder, tokenizer
from tests.server.conftest import ENDLESS, LONG_CONTEXT

KEY = [("authorization", "Bearer secret")]
SERVICE = "vllm.grpc.engine.VllmEngine"
PROMPT = [11, 22, 33, 44, 55]
NO_PROXY = [("grpc.enable_http_proxy", 0)]


@pytest.fixture(scope="module")
def server(tiny_llama):
    limits = ("--max-num-queued-reqs", "4", "--max-body-size", "64K", "--max-n", "3")
    flags = ("--grpc", "--api-key", "secret", "other", *limits, *LONG_CONTEXT)
    with serve(tiny_llama, *flags, wait=False) as running:
        running.wait_until_ready(GRPC_READY)
        yield running
        assert "Traceback" not in running.log


@pytest.fixture(scope="module")
def channel(server):
    with grpc.insecure_channel(f"127.0.0.1:{server.port}", NO_PROXY) as opened:
        yield opened


@pytest.fixture(scope="module")
def stub(channel):
    return VllmEngineStub(channel)


@pytest.fixture(scope="module")
def llm(tiny_llama):
    return LLM(str(tiny_llama))


def request(name="", stream=True, ids=PROMPT, **sampling):
    tokenized = {"input_ids": ids}
    return pb.GenerateRequest(
        request_id=name, tokenized=tokenized, stream=stream, sampling_params=sampling
    )


def completes(responses):
    found = [r.complete for r in responses if r.HasField("complete")]
    return sorted(found, key=lambda complete: complete.index)


def num_open(stub):
    return stub.GetServerInfo(pb.GetServerInfoRequest(), metadata=KEY).active_requests


def failure(call):
    with pytest.raises(grpc.RpcError) as caught:
        list(call())
    return caught.value.code(), caught.value.details()


@pytest.mark.parametrize("stream", [True, False])
def test_tokens_and_logprobs_are_those_of_the_python_api(stub, llm, stream):
    options = {"n": 2, "seed": 0, "temperature": 0.5, "max_tokens": 9, "ignore_eos": True}
    options |= {"logprobs": 2, "prompt_logprobs": 1, "logit_bias": {7: 2.0}, "top_k": 50}
    (wanted,) = llm.generate({"prompt_token_ids": PROMPT}, SamplingParams(**options))

    responses = list(stub.Generate(request(stream=stream, **options), metadata=KEY))

    for got, choice in zip(completes(responses), wanted.outputs, strict=True):
        assert (list(got.output_ids), got.finish_reason) == (choice.token_ids, "length")
        assert (got.prompt_tokens, got.completion_tokens) == (5, 9)
        pairs = list(zip(choice.logprobs, choice.token_ids, strict=True))
        assert list(got.output_logprobs.token_logprobs) == [p[t].logprob for p, t in pairs]
        best = [sorted(p, key=lambda t, p=p: p[t].rank)[:2] for p in choice.logprobs]
        assert [list(top.token_ids) for top in got.output_logprobs.top_logprobs] == best
        first, *rest = got.input_logprobs.token_logprobs
        assert not first.HasField("value")
        assert [entry.value for entry in rest] == [
            p[t].logprob for p, t in zip(wanted.prompt_logprobs[1:], PROMPT[1:], strict=True)
        ]
        chunks = [r.chunk for r in responses if r.HasField("chunk") and r.chunk.index == got.index]
        streamed = [token for chunk in chunks for token in chunk.token_ids]
        assert streamed == (choice.token_ids if stream else [])


def test_text_stops_and_constraints(stub, llm):
    (word,) = llm.get_tokenizer().encode(" cat", add_special_tokens=False)

    def complete(**sampling):
        sampling = {"max_tokens": 20} | sampling
        call = stub.Generate(pb.GenerateRequest(text="Hi", sampling_params=sampling), metadata=KEY)
        return completes(call)[0]

    by_text = complete(logit_bias={word: 100}, stop=["t ca"])
    assert (list(by_text.output_ids), by_text.matched_stop_str) == ([word, word], "t ca")
    by_id = complete(logit_bias={word: 100}, stop_token_ids=[word])
    assert (by_id.finish_reason, by_id.matched_token_id) == ("stop", word)
    for constraint, allowed in [
        ({"choice": {"choices": ["yes", "no"]}}, ["yes", "no"]),
        ({"regex": "[12]x"}, ["1x", "2x"]),
        ({"json_schema": json.dumps({"enum": ["a"]})}, ['"a"']),
    ]:
        ids = list(complete(**constraint).output_ids)
        assert llm.get_tokenizer().decode(ids, skip_special_tokens=True).strip() in allowed


def test_a_key_cannot_abort_the_request_of_another(stub):
    call = stub.Generate(request("mine", max_tokens=2000, ignore_eos=True), metadata=KEY)
    next(call)
    stub.Abort(pb.AbortRequest(request_ids=["mine"]), metadata=[("x-api-key", "other")])
    assert completes(call)[0].finish_reason == "length"


@pytest.mark.parametrize("stream", [False, True])
def test_abort_ends_a_request_with_its_tokens_so_far(stub, stream):
    call = stub.Generate(request("mine", stream, **ENDLESS), metadata=KEY)
    wait_for(lambda: num_open(stub) == 1)
    stub.Abort(pb.AbortRequest(request_ids=["unknown", "mine"]), metadata=KEY)

    (end,) = completes(call)
    assert (end.finish_reason, end.completion_tokens) == ("abort", len(end.output_ids))
    assert num_open(stub) == 0


def test_cancelling_and_deadlines_free_the_engine(stub):
    call = stub.Generate(request(**ENDLESS), metadata=KEY)
    next(call)
    call.cancel()
    late = failure(lambda: stub.Generate(request("", False, **ENDLESS), 0.3, KEY))

    assert late[0] == StatusCode.DEADLINE_EXCEEDED
    wait_for(lambda: num_open(stub) == 0)
    wait_for(lambda: not stub.GetLoads(pb.GetLoadsRequest(), metadata=KEY).loads[0].token_usage)


BAD = {
    "no prompt": (pb.GenerateRequest(), "INVALID_ARGUMENT", "no prompt"),
    "empty": (request(ids=[]), "INVALID_ARGUMENT", "empty"),
    "token": (request(ids=[2**31]), "INVALID_ARGUMENT", "2147483648"),
    "nan": (request(temperature=float("nan")), "INVALID_ARGUMENT", "temperature"),
    "n": (request(n=4), "INVALID_ARGUMENT", "--max-n"),
    "max_tokens": (request(max_tokens=0), "INVALID_ARGUMENT", "max_tokens"),
    "regex": (request(regex="("), "INVALID_ARGUMENT", "regex"),
    "rank": (pb.GenerateRequest(text="a", data_parallel_rank=1), "INVALID_ARGUMENT", "rank"),
    "media": (pb.GenerateRequest(text="a", mm_inputs={}), "UNIMPLEMENTED", "mm_inputs"),
    "large": (pb.GenerateRequest(text="a" * 70_000), "RESOURCE_EXHAUSTED", "65536"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_request_gets_a_code_and_its_cause(stub, name):
    message, code, cause = BAD[name]
    got, details = failure(lambda: stub.Generate(message, metadata=KEY))
    assert (got.name, cause in details) == (code, True), details


def test_a_full_queue_is_resource_exhausted_and_blocks_a_flush(stub):
    calls = [stub.Generate(request(n=2, **ENDLESS), metadata=KEY) for _ in range(2)]
    for call in calls:
        next(call)

    code, details = failure(lambda: stub.Generate(request(), metadata=KEY))
    assert (code, "--max-num-queued-reqs" in details) == (StatusCode.RESOURCE_EXHAUSTED, True)
    assert stub.GetLoads(pb.GetLoadsRequest(), metadata=KEY).loads[0].num_total_reqs > 0
    assert not stub.FlushCache(common.FlushCacheRequest(), metadata=KEY).success
    for call in calls:
        call.cancel()
    assert stub.FlushCache(common.FlushCacheRequest(timeout_s=60), metadata=KEY).success


def test_only_probes_need_no_key(stub, channel):
    for metadata in (None, [("authorization", "Bearer wrong")]):
        code, _ = failure(lambda m=metadata: stub.Generate(request(), metadata=m))
        assert code == StatusCode.UNAUTHENTICATED
    assert failure(lambda: stub.Abort(pb.AbortRequest()))[0] == StatusCode.UNAUTHENTICATED
    assert completes(stub.Generate(request(max_tokens=1), metadata=[("x-api-key", "secret")]))

    assert stub.HealthCheck(pb.HealthCheckRequest()).healthy
    health = health_pb2_grpc.HealthStub(channel)
    for name in ("", SERVICE):
        reply = health.Check(health_pb2.HealthCheckRequest(service=name))
        assert reply.status == reply.SERVING
    assert set(health.List(health_pb2.HealthListRequest()).statuses) == {"", SERVICE}
    unknown = health_pb2.HealthCheckRequest(service="other")
    assert failure(lambda: health.Check(unknown))[0] == StatusCode.NOT_FOUND


def test_a_router_can_learn_the_model_and_its_tokenizer(stub, llm):
    info = stub.GetModelInfo(pb.GetModelInfoRequest(), metadata=KEY)
    assert (info.is_generation, info.model_type, info.max_context_length) == (True, "llama", 131072)

    chunks = list(stub.GetTokenizer(common.GetTokenizerRequest(), metadata=KEY))
    data = b"".join(chunk.data for chunk in chunks)
    assert chunks[-1].sha256 == hashlib.sha256(data).hexdigest()
    sent = Tokenizer.from_buffer(zipfile.ZipFile(io.BytesIO(data)).read("tokenizer.json"))
    assert sent.encode("Hello, world").ids == llm.get_tokenizer().encode("Hello, world")

    events = failure(lambda: stub.SubscribeKvEvents(common.SubscribeKvEventsRequest(), None, KEY))
    assert events[0] == StatusCode.UNIMPLEMENTED


@pytest.mark.slow
def test_a_stream_outlives_its_core_and_a_drain_lets_it_finish(tiny_llama, llm, tmp_path):
    path = tmp_path / "socket"
    command = [sys.executable, "-m", "minivllm.entrypoints.grpc_server", "--model", tiny_llama]
    options = {"seed": 1, "max_tokens": 200, "ignore_eos": True}
    (wanted,) = llm.generate({"prompt_token_ids": PROMPT}, SamplingParams(**options))
    with contextlib.ExitStack() as cleanup:
        server = cleanup.enter_context(launch([*command, "--uds", path, *LONG_CONTEXT]))
        server.wait_until_ready(GRPC_READY)
        channel = cleanup.enter_context(grpc.insecure_channel(f"unix:{path}", NO_PROXY))
        stub = VllmEngineStub(channel)
        assert SERVICE in ProtoReflectionDescriptorDatabase(channel).get_services()
        call = stub.Generate(request("long", **options | ENDLESS))
        tokens = list(next(call).chunk.token_ids)

        (core,) = [p for p in server.processes() if p.pid != server.process.pid]
        core.kill()
        wait_for(lambda: not stub.HealthCheck(pb.HealthCheckRequest()).healthy)
        wait_for(lambda: stub.HealthCheck(pb.HealthCheckRequest()).healthy, 300)
        watch = health_pb2_grpc.HealthStub(channel).Watch(
            health_pb2.HealthCheckRequest(service=SERVICE)
        )
        assert next(watch).status == health_pb2.HealthCheckResponse.SERVING
        server.process.send_signal(signal.SIGTERM)
        assert next(watch).status == health_pb2.HealthCheckResponse.NOT_SERVING
        assert failure(lambda: stub.Generate(request()))[0] == StatusCode.UNAVAILABLE
        while len(tokens) < 200:
            tokens += next(call).chunk.token_ids
        stub.Abort(pb.AbortRequest(request_ids=["long"]))

        assert tokens[:200] == wanted.outputs[0].token_ids
        assert completes(call)[0].finish_reason == "abort"
        assert server.process.wait(60) == 0
        assert (path.exists(), server.processes()) == (False, [])
        assert "Traceback" not in server.log


@pytest.mark.slow
def test_an_embedder_embeds_and_says_that_it_cannot_generate(tmp_path):
    wanted = mean_embedding(save_embedder(tmp_path), "a b c").tolist()
    ids = tokenizer().encode("a b c")
    with serve(tmp_path, "--grpc", wait=False) as server:
        server.wait_until_ready(GRPC_READY)
        with grpc.insecure_channel(f"127.0.0.1:{server.port}", NO_PROXY) as channel:
            stub = VllmEngineStub(channel)
            reply = stub.Embed(pb.EmbedRequest(tokenized={"input_ids": ids}))
            code, details = failure(lambda: stub.Generate(request(ids=ids)))

    assert list(reply.embedding) == pytest.approx(wanted, abs=1e-4)
    assert (reply.prompt_tokens, reply.embedding_dim) == (len(ids), len(wanted))
    assert (code, "/v1/embeddings" in details) == (StatusCode.INVALID_ARGUMENT, True)


def test_options_of_http_are_refused(capsys):
    assert main(["serve", "any", "--grpc", "--root-path", "/llm"]) == 1
    assert "--root-path is for HTTP" in capsys.readouterr().err
