"""Acceptance shows in the metrics, the log and `bench`."""

import json

import pytest

from benchmarks import speculation
from benchmarks.servers import serve
from minivllm import EngineArgs
from minivllm.engine.observability.metrics import Metrics
from minivllm.engine.observability.status_line import StatusLine
from minivllm.engine.output_processor import IterationStats
from minivllm.protocol.control import ControlState
from minivllm.protocol.core import SchedulerStats
from minivllm.tools.bench.cli import main


def assert_all_accepted(result, num_requests):
    """Of 9 tokens, the prompt's step gives one, and two steps with drafts give four each."""
    assert result["spec_decode_num_drafts"] == 2 * num_requests
    assert result["spec_decode_draft_tokens"] == result["spec_decode_accepted_tokens"]
    assert result["spec_decode_acceptance_length"] == 4
    assert result["spec_decode_per_position_acceptance_rates"] == [1, 1, 1]


def flags_for(model):
    return f"-sc.model {model} -sc.num_speculative_tokens 3 -sc.adaptive false"


def test_bench_latency_counts_the_timed_runs(model, tmp_path, capsys):
    sizes = "--output-len 9 --batch-size 2 --num-iters 3 --num-iters-warmup 1"
    rest = f"--model {model} --skip-tokenizer-init --output-json {tmp_path}/r.json"
    assert main(f"latency {sizes} {rest} {flags_for(model)}".split()) == 0
    assert_all_accepted(json.loads((tmp_path / "r.json").read_text()), 6)
    assert "36 of 36 draft tokens accepted (100.0%)" in capsys.readouterr().out


def test_bench_serve_reads_the_metrics_of_a_server(model, tmp_path):
    sizes = "--num-prompts 3 --num-warmups 1 --max-concurrency 1 --input-len 12 --output-len 9"
    rest = f"--skip-tokenizer-init --result-filename {tmp_path}/r.json"
    with serve(model, "--skip-tokenizer-init", *flags_for(model).split()) as server:
        assert main(f"serve --base-url {server.url} {sizes} {rest}".split()) == 0
    assert_all_accepted(json.loads((tmp_path / "r.json").read_text()), 3)


def test_the_log(model, log):
    log.set_level("INFO", "minivllm")
    config = EngineArgs(model, skip_tokenizer_init=True).create_engine_config()
    line = StatusLine(metrics := Metrics(config, ControlState))
    for drafts in ([(4, 1), (4, 2)], []):
        line.begin()
        metrics.replicas[0].record(SchedulerStats(drafts=drafts), IterationStats())
        line.log()
    assert 2 * log.text.count("Drafts") == log.text.count("Prompt")
    assert "Drafts: 2, accepted: 3 of 8 tokens (37.5%), mean acceptance length: 2.50" in log.text


@pytest.mark.full
def test_the_benchmark(tiny_llama, capsys):
    shared = ["--model", tiny_llama, "--pairs", "2", "--max-tokens", "12"]
    assert speculation.main([*shared, "-sc", json.dumps({"model": tiny_llama})]) == 0
    assert speculation.main([*shared, "--step-costs", "1", "4"]) == 0
    printed = capsys.readouterr().out
    assert all(f"| {name} |" in printed for name in [*speculation.WORKLOADS, "Over the first"])
