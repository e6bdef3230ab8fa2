"""lm-eval and guidellm, unchanged, against the real server.

They are installed into an environment of their own, which borrows this one's torch. To keep it
between runs, name a folder in MINIVLLM_TEST_TOOLS.
"""

import json
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from benchmarks.servers import serve
from tests import ROOT

pytestmark = [pytest.mark.full, pytest.mark.timeout(1800)]

TOOLS = ("lm-eval[api]==0.4.13", "accelerate", "guidellm==0.8.1")
QUESTIONS = [
    ("The capital of France is", ["Paris", "Berlin", "a kind of cheese"]),
    ("Water freezes at", ["zero degrees Celsius", "noon", "100 °C"]),
    ("One, two, three,", ["four", "seven", "龜 🫠"]),
    ("A spider has", ["eight legs", "wings", "six legs and a long, bushy tail"]),
    ("def add(a, b):\n    return", ["a + b", "None", "a - b"]),
    ("The opposite of hot is", ["cold", "warm", "Tuesday"]),
]
TASK = """
task: local
dataset_path: json
dataset_kwargs: {data_files: {test: questions.jsonl}}
test_split: test
output_type: multiple_choice
num_fewshot: 0
description: "Here are some plain facts. Each has a beginning, and one ending that is true.\\n"
doc_to_text: question
doc_to_choice: choices
doc_to_target: 0
metric_list: [{metric: acc}]
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = Path(os.environ.get("MINIVLLM_TEST_TOOLS") or tmp_path_factory.mktemp("tools"))
    if not (folder / "bin/guidellm").exists():
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
        (packages,) = folder.glob("lib/python*/site-packages")
        (packages / "base.pth").write_text(sysconfig.get_path("purelib"))
        constraints = ROOT / "constraints.txt"
        pip = [folder / "bin/python", "-m", "pip", "install", "-q", "-c", constraints]
        subprocess.run([*pip, *TOOLS], check=True)

    def run(cwd, tool, *words):
        quiet = {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_UPDATE_DOWNLOAD_COUNTS": "0"}
        env = os.environ | quiet | {"HF_DATASETS_CACHE": str(cwd), "HF_DATASETS_OFFLINE": "1"}
        command = [folder / "bin" / tool, *words]
        done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout + done.stderr

    return run


@pytest.fixture(scope="module")
def server(smollm):
    with serve(smollm, "--dtype", "float32", "--max-model-len", "2048") as running:
        yield running
        assert "Traceback" not in running.log


def test_lm_eval_gives_the_log_likelihoods_of_its_transformers_back_end(
    run, server, smollm, tmp_path
):
    rows = [json.dumps({"question": q, "choices": choices}) + "\n" for q, choices in QUESTIONS]
    (tmp_path / "questions.jsonl").write_text("".join(rows))
    (tmp_path / "local.yaml").write_text(TASK)

    def evaluate(kind, arguments, *flags):
        flags += ("--tasks", "local", "--include_path", ".", "--batch_size", "4", "--log_samples")
        run(tmp_path, "lm_eval", "--model", kind, "--model_args", arguments, *flags, "-o", kind)
        (samples,) = (tmp_path / kind).glob("*/samples_*.jsonl")
        pairs = [p for line in samples.open() for p in json.loads(line)["filtered_resps"]]
        return [float(value) for value, _ in pairs], [str(greedy) for _, greedy in pairs]

    ours = evaluate("local-completions", f"model={smollm},base_url={server.url}/v1/completions")
    theirs = evaluate("hf", f"pretrained={smollm},dtype=float32", "--device", "cpu")
    gap = max(abs(a - b) for a, b in zip(ours[0], theirs[0], strict=True))
    print(f"The largest difference among {len(ours[0])} log-likelihoods: {gap:.1e}")
    assert (len(ours[0]), gap < 1e-3, ours[1]) == (18, True, theirs[1])
    assert set(ours[1]) == {"True", "False"}
    assert '"GET /tokenizer_info HTTP/1.1" 200' in server.log


def test_guidellm_completes_a_run(run, server, tmp_path):
    flags = ["--backend", f"kind=openai_http,target={server.url}"]
    flags += ["--profile", "kind=concurrent,streams=2", "--constraint", "kind=max_requests,count=8"]
    flags += ["--data", "kind=synthetic_text,prompt_tokens=32,output_tokens=8"]
    run(tmp_path, "guidellm", "run", *flags, "--output", "kind=json,path=report.json")
    (benchmark,) = json.loads((tmp_path / "report.json").read_text())["benchmarks"]
    requests = benchmark["requests"]
    assert (requests["errored"], requests["incomplete"]) == ([], [])
    assert [request["output_tokens"] for request in requests["successful"]] == [8] * 8
