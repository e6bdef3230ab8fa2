"""`minivllm run-batch` as a process, with a tiny model."""

import json
import signal
import subprocess
import sys
import time

import psutil
import pytest
from openai.types.chat import ChatCompletion

from benchmarks.free_model import write_free_model
from benchmarks.servers import launch, wait_for
from tests.checkpoints import save_tiny

COMMAND = (sys.executable, "-m", "minivllm", "run-batch")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    write_free_model(folder := tmp_path_factory.mktemp("model"))
    return save_tiny(folder)  # with that model's small tokenizer


def request(number, padding=0):
    """No row has a seed, and they take different times."""
    body = {"max_tokens": 4 + number % 29, "ignore_eos": True, "user": "x" * padding}
    if number % 2:
        url, body["prompt"] = "/v1/completions", "w001 w002"
    else:
        url, body["messages"] = "/v1/chat/completions", [{"role": "user", "content": "w003"}]
    return json.dumps({"custom_id": f"row-{number}", "method": "POST", "url": url, "body": body})


def read(text):
    rows = [json.loads(line) for line in text.splitlines()]
    for row in rows:
        body = row["response"]["body"] or {}
        body.pop("created", None)
        if body.get("object") == "response":  # whose ids are random
            row["response"]["body"] = body["output"][0]["content"]
    return rows


def count_lines(path):
    return path.read_bytes().count(b"\n") if path.exists() else 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("count", "signals"),
    [
        (400, [signal.SIGKILL]),
        pytest.param(2000, [signal.SIGKILL] * 3, marks=pytest.mark.full),
        pytest.param(2000, [signal.SIGINT, signal.SIGTERM], marks=pytest.mark.full),
    ],
)
def test_killed_batch_ends_as_an_undisturbed_one(model, tmp_path, count, signals):
    lines = [request(number) for number in range(count)]
    lines[2] = lines[2][:-9]
    lines[4] = lines[4].replace('"max_tokens": 8', '"top_p": 2')
    lines[6] = lines[6].replace("/v1/chat/completions", "/v1/nothing")
    lines[8] = lines[8].replace("/v1/chat/completions", "/ping")
    lines[10] = lines[10].replace("/v1/chat/completions", "/tokenize")
    lines[12] = lines[12].replace("/v1/chat/completions", "/v1/messages")
    body = {"input": "w003", "max_output_tokens": 16}
    lines[14] = json.dumps({"custom_id": "row-14", "url": "/v1/responses", "body": body})
    clean = "\n".join(lines) + "\n"
    source, out = tmp_path / "in", tmp_path / "out"
    source.write_bytes(clean.replace("\n", "\r\n").rstrip().encode("utf-16"))
    command = [*COMMAND, "-i", source, "-o", out, "--model", model, "--max-num-seqs", "2"]

    for turn, number in enumerate(signals, 1):
        with launch(command) as run:
            goal = turn * count // (len(signals) + 2)
            wait_for(lambda: count_lines(out) > goal or run.process.poll(), 300)  # noqa: B023
            run.process.send_signal(number)
            run.process.wait()
            wait_for(lambda: not run.processes())
            assert goal < count_lines(out) < count, run.log
    kept = set(out.read_text().splitlines()[:-1])
    with launch(command) as run:
        assert run.process.wait() == 0, run.log
        assert f"{count}/{count}" in run.log
        assert f"Answers: {count - 4}. Errors: 4." in run.log
    assert kept <= set(out.read_text().splitlines())  # with their times, so none was run again

    # Through pipes, at another batch size, and with a queue so short that it refuses some.
    flags = ["-i", "-", "-o", "-", "--model", model, "--max-num-queued-reqs", "100"]
    piped = subprocess.run([*COMMAND, *flags], input=clean, capture_output=True, text=True)
    rows = read(out.read_text())
    assert sorted(read(piped.stdout), key=str) == sorted(rows, key=str), piped.stderr
    assert [row["custom_id"] for row in rows[3:]] == [f"row-{n}" for n in range(3, count)]
    errors = [
        (row["error"]["line"], row["response"]["status_code"]) for row in rows if row["error"]
    ]
    assert errors == [(3, 400), (5, 400), (7, 404), (9, 400)]
    assert rows[4]["response"]["body"]["error"]["param"] == "top_p"
    assert rows[10]["response"]["body"]["count"] > 0
    texts = [row["response"]["body"]["choices"][0]["text"] for row in rows[1::2]]
    assert len(set(texts)) == len(texts)  # equal requests are still independent samples
    ChatCompletion.model_validate(json.loads(out.read_text().split("\n")[0])["response"]["body"])


@pytest.mark.full
def test_memory_does_not_grow_with_the_file(model, tmp_path):
    def peak(count):
        source, out = tmp_path / f"in-{count}", tmp_path / f"out-{count}"
        source.write_text("".join(request(number, 4000) + "\n" for number in range(count)))
        # The prefix cache fills its pool as rows go by, so this one is full in both runs.
        flags = ["--model", model, "--kv-cache-memory-bytes", "8M"]
        with launch([*COMMAND, "-i", source, "-o", out, *flags]) as run:
            front, most = psutil.Process(run.process.pid), 0
            while run.process.poll() is None:
                try:
                    most = max(most, sum(p.memory_info().rss for p in [front, *front.children()]))
                except psutil.Error:
                    continue
                time.sleep(0.1)
        assert count_lines(out) == count
        return most / 2**20

    small, large = peak(2000), peak(20_000)  # 8 and 80 MiB of requests
    print(f"Peak memory: {small:.0f} MiB for 2,000 rows, {large:.0f} MiB for 20,000")
    assert large - small < 10
