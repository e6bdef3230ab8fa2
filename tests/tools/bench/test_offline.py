"""`bench latency` and `bench throughput` on a tiny model."""

import json
import statistics
import subprocess
import sys

import pytest

from minivllm import LLM
from minivllm.protocol.errors import ConfigError
from minivllm.tools.bench.cli import main


@pytest.fixture
def bench(tiny_llama, tmp_path):
    def run(command):
        path = tmp_path / "new" / "result.json"
        assert main([*command.split(), "--model", str(tiny_llama), "--output-json", str(path)]) == 0
        return json.loads(path.read_text())

    return run


def test_latency_times_whole_uncached_batches(bench, monkeypatch, capsys):
    outputs, generate = [], LLM.generate

    def recording(*args, **kwargs):
        outputs.extend(batch := generate(*args, **kwargs))
        return batch

    monkeypatch.setattr(LLM, "generate", recording)
    sizes = "--input_len 40 --output-len 4 --batch-size 2"
    result = bench(f"latency {sizes} --num-iters 3 --num-iters-warmup 1")

    shapes = [(len(o.prompt_token_ids), len(o.outputs[0].token_ids)) for o in outputs]
    assert shapes == [(40, 4)] * 8
    assert not any(output.num_cached_tokens for output in outputs)
    assert (len(result["latencies"]), result["format_version"]) == (3, 1)
    assert result["avg_latency"] == pytest.approx(statistics.mean(result["latencies"]))
    assert result["percentiles"]["50"] == statistics.median(result["latencies"])
    assert "99% percentile latency: " in capsys.readouterr().out


@pytest.mark.parametrize("flags", ["--num-warmups 2", "--skip-tokenizer-init --load-format dummy"])
def test_throughput_counts_input_and_every_output(bench, capsys, flags):
    result = bench(f"throughput --input-len 10 --output-len 3 --num-prompts 5 --n 2 {flags}")
    assert (result["num_requests"], result["total_num_tokens"]) == (5, 5 * (10 + 2 * 3))
    assert result["tokens_per_second"] == pytest.approx(80 / result["elapsed_time"])
    assert "Total num output tokens:  30" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("latency --max-model-len 64", "needs 160 tokens.* holds 64"),
        ("latency --profile", "profiling"),
        ("latency --num-iters 0", "--num-iters must be at least 1"),
        ("throughput --backend hf", "--backend is 'hf'"),
        ("throughput --dataset-name hf", "dataset 'hf'"),
        ("startup", "no benchmark 'startup'"),
    ],
)
def test_refusals(bench, command, message):
    with pytest.raises(ConfigError, match=message):
        bench(command)


@pytest.mark.parametrize("kind", ["latency", "throughput", "serve"])
def test_help_imports_nothing_heavy(kind):
    command = [sys.executable, "-X", "importtime", "-m", "minivllm", "bench", kind, "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--input-len" in done.stdout
    imported = {line.split()[-1] for line in done.stderr.splitlines()}
    assert not imported & {"torch", "transformers", "numpy", "aiohttp"}
