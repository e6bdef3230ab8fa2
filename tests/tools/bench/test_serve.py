"""`bench serve` against a mock with known behaviour, and against the real server."""

import itertools
import json
import re
import socket
import statistics
import threading

import pytest

from benchmarks.servers import serve
from minivllm.protocol.errors import ConfigError
from minivllm.tools.bench import report
from minivllm.tools.bench.cli import main
from minivllm.tools.bench.client import RequestResult
from minivllm.tools.bench.serve import arrival_times
from tests.tools.bench.mock_server import DONE, HANG_UP, event, mock_server, token, whole_stream

NO_TOKENIZER = "--skip-tokenizer-init"


@pytest.fixture
def mock(tiny_llama):
    with mock_server(tiny_llama) as server:
        yield server


@pytest.fixture
def bench(tmp_path):
    def run(url, flags=""):
        sizes = f"--num-prompts 4 --input-len 12 --output-len 5 --result-filename {tmp_path}/r.json"
        status = main(f"serve --base-url {url} {sizes} {flags}".split())
        result = json.loads((tmp_path / "r.json").read_text().splitlines()[-1])
        assert status == (1 if result["failed"] else 0)
        return result

    return run


def test_report_and_result_have_vllm_names(mock, bench, tokenizer, tiny_llama, capsys):
    result = bench(mock.url, "--save-detailed --metadata tp=1 date=today --goodput ttft:1e9")

    assert (result["completed"], result["failed"], result["format_version"]) == (4, 0, 1)
    assert (result["total_input_tokens"], result["total_output_tokens"]) == (28, 20)
    assert result["output_throughput"] == pytest.approx(20 / result["duration"])
    assert result["request_goodput"] == result["request_throughput"]
    assert (result["model_id"], result["request_rate"]) == (str(tiny_llama), "inf")
    assert (result["tp"], result["metadata_date"]) == ("1", "today")
    assert result["generated_texts"] == ["aaaaa"] * 4
    for figure, name in itertools.product(("mean", "median", "std", "p99"), report.METRICS):
        assert result[f"{figure}_{name}_ms"] >= 0
    printed = capsys.readouterr().out
    assert re.search(r"^Successful requests: +4$", printed, re.MULTILINE)
    assert "P99 TTFT (ms):" in printed
    assert "E2EL" not in printed
    for body in mock.bodies:
        assert (body["model"], body["ignore_eos"]) == ("mock", True)
        assert len(tokenizer.encode(body["prompt"])) == 12
        assert "temperature" not in body


def test_chat_sends_the_options_and_times_only_tokens(mock, bench):
    mock.api_key = "secret"
    flags = "--backend openai-chat --api-key secret --header x-team=a=b --request-id-prefix run-"
    flags += " --temperature 0 --logprobs 2 --extra-body.priority 3 --no-ignore-eos --save-detailed"
    result = bench(f"{mock.url}/v1/", flags)

    assert [len(gaps) for gaps in result["itls"]] == [4] * 4
    assert "secret" not in json.dumps(result)
    assert {h["X-Request-Id"] for _, h, _ in mock.requests} == {f"run-{i}" for i in range(4)}
    path, headers, body = mock.requests[0]
    assert (path, headers["X-Team"]) == ("/v1/chat/completions", "a=b")
    assert headers["Authorization"] == "Bearer secret"
    assert (body["temperature"], body["top_logprobs"], body["priority"]) == (0, 2, 3)
    assert "ignore_eos" not in body


@pytest.mark.parametrize(
    ("bad_reply", "cause"),
    [
        ([token(), HANG_UP], "The connection broke"),
        ([token(), token()], "neither a finish reason nor [DONE]"),
        ([token(), event(error={"message": "core died"}), DONE], "Error event: core died"),
        ([token(), event(object="error", message="no memory"), DONE], "Error event: no memory"),
        ([token(), b"event: error\ndata: overloaded\n\n", DONE], "Error event: overloaded"),
        ([token(), token("", "abort"), DONE], "finish reason abort"),
        ([token(), b"data: {oops\n\n", DONE], "Not a completion chunk"),
        ([DONE], "no streamed output"),
        ((200, {"choices": [{"text": "whole"}]}), "(application/json) held no streamed output"),
        ((400, {"error": {"message": "too long"}}), "HTTP 400: too long"),
    ],
)
def test_a_bad_stream_fails_alone_and_says_why(mock, bench, capsys, bad_reply, cause):
    turns = itertools.count()
    mock.script = lambda body: bad_reply if next(turns) == 1 else whole_stream(body)

    result = bench(mock.url, NO_TOKENIZER)

    assert (result["completed"], result["failed"], result["total_output_tokens"]) == (3, 1, 15)
    assert cause in capsys.readouterr().out


def test_a_server_that_never_answers_times_out(mock, bench):
    released = threading.Event()
    mock.script = lambda body: [DONE] if released.wait(60) else []
    result = bench(mock.url, f"{NO_TOKENIZER} --request-timeout-sec 0.1")
    released.set()
    assert result["failures"] == {"Timed out.": 4}


def test_split_lines_comments_and_missing_usage(mock, bench):
    stream = b": ping\n\n" + token("one two") + token(" three", "stop").replace(b": ", b":", 1)
    mock.script = lambda body: [bytes([byte]) for byte in stream.replace(b"\n", b"\r\n")]
    result = bench(mock.url)
    assert (result["total_input_tokens"], result["total_output_tokens"]) == (4 * 12, 4 * 3)


def test_concurrency_is_reached_and_not_passed(mock, bench):
    pair = threading.Barrier(2, timeout=60)

    def answer_in_pairs(body):
        pair.wait()
        return whole_stream(body)

    mock.script = answer_in_pairs
    result = bench(mock.url, f"{NO_TOKENIZER} --max-concurrency 2 --num-prompts 8")
    assert (result["completed"], result["max_concurrent_requests"]) == (8, 2)


def test_warmups_are_not_counted_and_cache_no_prompt(mock, bench):
    result = bench(mock.url, f"{NO_TOKENIZER} --num-warmups 3 --request-rate 200")
    assert (result["completed"], result["request_rate"]) == (4, 200)
    assert len({tuple(body["prompt"]) for body in mock.bodies}) == 7


def test_results_append_to_a_file_of_vllm(mock, bench, tmp_path):
    (tmp_path / "r.json").write_text('{"completed": 9}')
    bench(mock.url, f"{NO_TOKENIZER} --append-result")
    lines = (tmp_path / "r.json").read_text().splitlines()
    assert [json.loads(line)["completed"] for line in lines] == [9, 4]


@pytest.mark.parametrize("flags", ["", "--append-result"])
def test_result_replaces_no_foreign_file(mock, bench, tmp_path, flags):
    (tmp_path / "r.json").write_text('{"prompt": "My data set."}')
    with pytest.raises(ConfigError, match="--result-filename did not write it"):
        bench(mock.url, f"{NO_TOKENIZER} {flags}")
    assert ((tmp_path / "r.json").read_text(), mock.bodies) == ('{"prompt": "My data set."}', [])


def test_two_benchmarks_in_one_second_keep_both_results(mock, tmp_path, monkeypatch):
    monkeypatch.setattr("time.strftime", lambda *_: "20260101-000000")
    for count in (1, 2):
        flags = f"--num-prompts {count} --output-len 2 --result-dir {tmp_path} {NO_TOKENIZER}"
        assert main(f"serve --base-url {mock.url} {flags}".split()) == 0
    results = [json.loads(path.read_text()) for path in tmp_path.iterdir()]
    assert sorted(result["completed"] for result in results) == [1, 2]


def test_a_server_without_a_model_list_needs_a_name(mock, bench):
    mock.models = []
    with pytest.raises(ConfigError, match="pass --model"):
        bench(mock.url, NO_TOKENIZER)
    assert bench(mock.url, f"{NO_TOKENIZER} --model mine")["model_id"] == "mine"


def test_api_key_is_asked_for_and_read_from_the_environment(mock, bench, monkeypatch):
    mock.api_key = "secret"
    with pytest.raises(ConfigError, match="Pass --api-key"):
        bench(mock.url, NO_TOKENIZER)
    monkeypatch.setenv("OPENAI_API_KEY", "secret")
    with pytest.raises(ConfigError, match="Pass --api-key"):  # that key is for OpenAI
        bench(mock.url, NO_TOKENIZER)
    monkeypatch.setenv("OPENAI_BASE_URL", f"{mock.url}/v1")
    assert bench(mock.url, NO_TOKENIZER)["completed"] == 4


def test_nothing_listens(bench):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        with pytest.raises(ConfigError, match=r"No server answers .*nothing listens"):
            bench(f"127.0.0.1:{reserved.getsockname()[1]}")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--backend tgi", "backend 'tgi'"),
        ("--endpoint /v1/chat/completions", "does not fit --backend openai"),
        ("--request-rate 0", "--request-rate must be above 0"),
        ("--burstiness nan", "--burstiness must be above 0"),
        ("--max-concurrency 0", "--max-concurrency must be at least 1"),
        ("--goodput itl:5", "--goodput takes"),
        ("--metric-percentiles 101", "--metric-percentiles takes"),
        ("--percentile-metrics tft", "--percentile-metrics takes"),
        ("--header token", "NAME=VALUE"),
        ("--port 9", "--base-url replaces"),
        ("--base-url 127.0.0.1:x", "not an address"),
        ("--ramp-up-strategy linear", "Leave --ramp-up-strategy out"),
        ("--api-key a --header authorization=b", "--api-key and --header Authorization differ"),
        ("--top-p 0.5 --extra-body.top_p 0.9", "--top-p and --extra-body.top_p differ"),
        ("--result-filename /", "it is a folder"),
    ],
)
def test_bad_flags_are_refused_before_any_request(mock, bench, flags, message):
    with pytest.raises(ConfigError, match=message):
        bench(mock.url, flags)
    assert mock.requests == []


def test_figures_from_known_times():
    replies = [
        RequestResult(
            0.0, 0.7, [0.1, 0.3, 0.7], input_len=10, output_len=4
        ),  # a chunk of two tokens
        RequestResult(0.5, 1.5, [1.5], input_len=20, output_len=1),
        RequestResult(0.0, 0.2, [0.1], input_len=99, output_len=99, error="broke"),
    ]
    result = report.summarize(replies, 2.0, [50, 99.9], {"ttft": 500, "tpot": 250})
    expected = {
        "request_throughput": 1,
        "request_goodput": 0.5,
        "total_token_throughput": 17.5,
        "max_output_tokens_per_s": 4,
        "max_concurrent_requests": 2,
        "mean_ttft_ms": 550,
        "std_ttft_ms": 450,
        "p99.9_ttft_ms": 999.1,
        "mean_tpot_ms": 200,
        "p50_itl_ms": 300,
        "median_e2el_ms": 850,
    }
    assert {key: result[key] for key in expected} == pytest.approx(expected)


@pytest.mark.parametrize("burstiness", [0.25, 1, float("inf")])
def test_arrivals_have_the_rate_and_the_spread(burstiness):
    times = arrival_times(20_000, rate=10, burstiness=burstiness, seed=0)
    gaps = [b - a for a, b in itertools.pairwise(times)]
    assert times[-1] == pytest.approx(2000)
    assert statistics.pstdev(gaps) == pytest.approx(0.1 / burstiness**0.5, rel=0.05, abs=1e-9)


@pytest.mark.slow
def test_against_the_real_server(tiny_llama, bench):
    flags = "--served-model-name tiny --api-key secret --max-model-len 128"
    with serve(tiny_llama, *flags.split()) as server:
        text = bench(server.url, "--api-key secret --num-prompts 20 --max-concurrency 8")
        chat = bench(server.url, "--api-key secret --backend openai-chat")
        too_long = bench(server.url, "--api-key secret --input-len 200")

    assert (text["total_input_tokens"], text["total_output_tokens"]) == (20 * 12, 20 * 5)
    assert chat["total_output_tokens"] == 4 * 5
    assert chat["total_input_tokens"] > 4 * 12
    assert too_long["failed"] == 4
    assert all(cause.startswith("HTTP 400") for cause in too_long["failures"])
