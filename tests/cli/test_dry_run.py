"""`minivllm serve --dry-run`, held against real starts."""

import json
import re
import shlex
import shutil
from pathlib import Path

import psutil
import pytest
from safetensors.torch import load_file, save_file

from minivllm import LLMEngine
from minivllm.cli.main import main
from minivllm.cli.serve import make_parser
from minivllm.config import AsyncEngineArgs
from minivllm.worker import host
from tests import checkpoints
from tests.checkpoints import SMOLLM, save_tiny

MIB = 2**20
LLAMA_8B = checkpoints.LLAMA_8B | {"max_position_embeddings": 8192}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("model"), max_position_embeddings=100_000)


@pytest.fixture
def dry_run(capsys, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)

    def run(model, flags=""):
        status = main(["serve", str(model), "--dry-run", *shlex.split(flags)])
        return status, "".join(capsys.readouterr())

    return run


def with_memory(monkeypatch, available):
    monkeypatch.setattr(host, "memory_bytes", lambda: (2 * available, available))


def real_start(model, flags):
    args = make_parser().parse_args(["--model", model, "--skip-tokenizer-init", *flags.split()])
    engine = LLMEngine(AsyncEngineArgs.from_cli_args(args).create_engine_config())
    engine.shutdown()
    return engine.info


def figures(text):
    """KV tokens, requests at once, and their length."""
    match = re.search(r"([\d,]+) (?:KV )?tokens.*?([\d,]+) requests? of ([\d,]+)", text, re.DOTALL)
    return tuple(int(number.replace(",", "")) for number in match.groups())


def figures_of(info):
    at_once = min(info.max_num_seqs, info.kv_cache_tokens // info.max_model_len)
    return info.kv_cache_tokens, at_once, info.max_model_len


def advice(report):
    lines = report.partition("Flags that would help:\n")[2].splitlines()
    return dict(re.split(r"\s{2,}", line.strip(), maxsplit=1) for line in lines)


@pytest.mark.parametrize("flags", ["", "--max-model-len 3000", "--kv-cache-memory-bytes 1M"])
def test_figures_and_advice_agree_with_real_starts(model, dry_run, monkeypatch, flags):
    with_memory(monkeypatch, 500 * MIB)

    status, report = dry_run(model, flags)

    assert status == 0
    assert figures(report.partition("KV cache:")[2]) == figures_of(real_start(model, flags))
    assert ("context lowered from 100,000" in report) == ("1M" in flags)
    assert {"--dtype bfloat16", "--kv-cache-dtype int8"} <= advice(report).keys()
    for flag, promise in advice(report).items():
        assert figures(promise) == figures_of(real_start(model, f"{flags} {flag}")), flag


@pytest.mark.slow
def test_figures_of_the_gpu_runner_agree_with_its_start(model, dry_run):
    flags = "--attention-backend triton --max-model-len 512 --gpu-memory-utilization 0.1"
    flags += " --max-num-seqs 2 --max-num-batched-tokens 8 --enforce-eager"

    status, report = dry_run(model, flags)

    assert status == 0
    assert figures(report.partition("KV cache:")[2]) == figures_of(real_start(model, flags))


def test_large_model_is_judged_without_taking_its_memory(tmp_path, dry_run, monkeypatch):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B))
    with_memory(monkeypatch, 24 * 1024 * MIB)
    before = psutil.Process().memory_info().rss

    status, report = dry_run(tmp_path, "--load-format dummy")

    assert (status, "15.0 GiB in bfloat16" in report) == (0, True)
    # A quarter of the 9 GiB that the weights leave, less a step's share, at 128 KiB a token.
    assert 16_000 < figures(report.partition("KV cache:")[2])[0] < 9 * 2048
    assert psutil.Process().memory_info().rss - before < 200 * MIB

    with_memory(monkeypatch, 20 * 1024 * MIB)
    status, report = dry_run(tmp_path, "--load-format dummy --dtype float32")

    assert status == 1
    assert "would not start. There is too little memory" in report
    assert "--dtype bfloat16" in advice(report)


@pytest.mark.parametrize("threads", [2, 3])
def test_the_step_is_shown_and_surplus_threads_get_a_warning(
    model, dry_run, monkeypatch, caplog, threads
):
    monkeypatch.setattr(host, "cores", lambda *_: [[0, 1]])

    _, report = dry_run(model, f"--device cpu --num-threads {threads}")

    assert "A step:     up to 2,048 tokens, sized by measured time" in report
    assert ("3 threads take turns on 2 processors" in report + caplog.text) == (threads == 3)


def test_faults_in_the_headers_are_found(model, tmp_path, dry_run):
    weights = Path(shutil.copytree(model, tmp_path / "model"), "model.safetensors")
    save_file({k: v for k, v in load_file(weights).items() if k != "model.norm.weight"}, weights)
    assert dry_run(weights.parent)[0] == 1
    assert "lacks model.norm.weight" in dry_run(weights.parent)[1]

    weights.write_bytes(weights.read_bytes()[:-10])
    assert "truncated" in dry_run(weights.parent)[1]


def test_weights_on_the_hub_are_not_downloaded(tmp_path, dry_run):
    status, report = dry_run(SMOLLM, f"--download-dir {tmp_path}")

    assert status == 0
    assert "272 tensors" in report
    assert sum(file.stat().st_size for file in tmp_path.rglob("*") if file.is_file()) < MIB


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--chat-template missing.jinja", "neither a Jinja template"),
        ("--chat-template '{% for m in messages %}{{m'", "not valid Jinja"),
        ("--ssl-certfile missing.pem", "missing.pem"),
        ("--attention-backend flash_attn --device cpu", "is for a GPU"),
    ],
)
def test_flags_that_would_stop_a_start_fail(model, dry_run, monkeypatch, flags, cause):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    status, text = dry_run(model, flags)
    assert status == 1
    assert cause in text


def test_a_format_that_the_model_lacks_fails_as_a_start_does(model, dry_run, tmp_path):
    for name in model, SMOLLM:
        status, text = dry_run(name, f"--load-format pt --download-dir {tmp_path}")
        assert status == 1
        assert re.search(r"no pytorch_model\.bin.*Leave --load-format pt out", text)
