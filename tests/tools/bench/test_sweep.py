"""`bench sweep`: its search and its verdicts on made-up runs, and the command against a mock."""

import json

import pytest

from minivllm.protocol.errors import ConfigError
from minivllm.tools.bench import sweep
from minivllm.tools.bench.cli import main
from minivllm.tools.bench.client import RequestResult
from tests.tools.bench.mock_server import mock_server, whole_stream


def search(first, capacity):
    runs, rate = [], first
    while rate:
        runs.append({"request_rate": rate, "meets_goal": rate <= capacity})
        rate = sweep.next_rate(runs, 0.1)
    return [run["request_rate"] for run in runs]


@pytest.mark.parametrize("capacity", [0.13, 0.7, 1, 5, 93])
def test_search_ends_within_the_tolerance_of_the_capacity(capacity):
    rates = search(1, capacity)

    assert capacity / 1.1 <= max(rate for rate in rates if rate <= capacity)
    assert len(rates) <= 12


def test_search_gives_up_on_ever_lower_rates():
    assert search(1, 0) == [1, 0.5, 0.25, 0.125]


def replies(waits):
    """One a second, each with two tokens 10 ms apart."""
    made = [RequestResult(start=float(second)) for second in range(len(waits))]
    for reply, wait in zip(made, waits, strict=True):
        reply.arrivals = [reply.start + wait, reply.start + wait + 0.01]
        reply.end, reply.output_len = reply.arrivals[-1], 2
    return made


def test_late_and_failed_requests_count_against_the_attainment():
    run = replies([0.1] * 10)
    assert sweep.judge(run, {"ttft": 200}, 100)["meets_goal"]

    run = replies([0.1] * 4 + [0.3] + [0.1] * 5)
    assert sweep.judge(run, {"ttft": 200}, 90)["meets_goal"]

    run[0].error = "broken"
    verdict = sweep.judge(run, {"ttft": 200}, 90)
    assert verdict == {"percent_on_time": 80, "keeps_up": True, "meets_goal": False}


def test_growing_queue_fails_a_goal_that_every_request_meets():
    verdict = sweep.judge(replies([0.3 * i for i in range(30)]), {"tpot": 20}, 90)

    assert verdict == {"percent_on_time": 100, "keeps_up": False, "meets_goal": False}


@pytest.fixture
def mock(tiny_llama):
    with mock_server(tiny_llama) as server:
        yield server


@pytest.fixture
def run(mock, tmp_path):
    def run(flags):
        sizes = "--skip-tokenizer-init --input-len 12 --output-len 3 --num-prompts 2 --duration 0"
        files = f"--result-filename {tmp_path}/r.json --plot {tmp_path}/plots/p.svg"
        status = main(f"sweep --base-url {mock.url} {sizes} {files} {flags}".split())
        return status, json.loads((tmp_path / "r.json").read_text())

    return run


def test_command_brackets_the_rate_and_saves_and_plots_every_run(mock, run, tmp_path, capsys):
    mock.script = lambda body: whole_stream(body) if len(mock.requests) <= 7 else (429, {})

    status, result = run("--goodput ttft:1e9 e2el:1e9 --request-rate 100 --tolerance 0.5")

    tried = [(round(run["request_rate"]), run["meets_goal"]) for run in result["runs"]]
    assert tried == [(100, True), (200, True), (400, False), (283, False)]
    assert (status, result["max_request_rate"], result["format_version"]) == (0, 200, 1)
    assert len({str(body["prompt"]) for body in mock.bodies}) == 11
    assert "met the goal is 200 requests/s" in capsys.readouterr().out
    assert "meets the goal up to 200 requests/s" in (tmp_path / "plots/p.svg").read_text()


def test_goal_that_a_lone_request_misses_ends_the_sweep(mock, run, capsys):
    status, result = run("--goodput ttft:0")

    assert (status, result["max_request_rate"], len(mock.requests)) == (1, None, 3)
    assert "Even a request that is alone misses the goal" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "--goodput ttft:500"),
        ("serve --serve-cmd x", "no subcommand 'serve'"),
        ("--goodput ttft:1 --max-concurrency 2", "--max-concurrency"),
        ("--goodput ttft:1 --attainment 101", "--attainment"),
        ("--goodput ttft:1 --tolerance 0", "--tolerance"),
        ("--goodput ttft:1 --duration inf", "--duration"),
        ("--goodput ttft:1 --plot a.txt", "--plot must end in"),
    ],
)
def test_bad_flags_are_refused_before_any_request(mock, flags, message):
    with pytest.raises(ConfigError, match=message):
        main(f"sweep {flags} --base-url {mock.url}".split())
    assert not mock.requests
