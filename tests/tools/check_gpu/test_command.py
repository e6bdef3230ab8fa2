"""The command as users run it: the rehearsal, stages that crash or hang, and bad input."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch

from minivllm import ConfigError
from minivllm.tools.check_gpu import cli
from minivllm.tools.check_gpu.plan import STAGES
from minivllm.tools.check_gpu.report import REHEARSAL, TARGETS, Report, Row
from tests import ROOT

SERVER_PACKAGES = ["msgspec", "zmq", "fastapi", "starlette", "uvicorn", "uvloop", "aiohttp"]
SERVER_PACKAGES += ["prometheus_client", "httptools"]
LIBRARIES = ["fla", "flashinfer", "humming"]
LIBRARY_STAGES = [name for name in STAGES if name.partition("-")[0] in LIBRARIES]


def hiding(folder, packages):
    """An environment in which importing any of these packages fails."""
    for package in packages:
        (folder / f"{package}.py").write_text(f"raise ModuleNotFoundError('no {package}')")
    return os.environ | {"PYTHONPATH": os.pathsep.join([str(folder), str(ROOT)])}


def run(tmp_path, *flags, command=("minivllm", "check-gpu"), hidden=SERVER_PACKAGES, **variables):
    done = subprocess.run(
        [sys.executable, "-m", *command, *flags],
        cwd=tmp_path,
        env=hiding(tmp_path, hidden) | variables,
        capture_output=True,
        text=True,
    )
    (saved,) = tmp_path.glob("check-gpu-*.json")
    return done, json.loads(saved.read_text())


@pytest.mark.timeout(1800)
@pytest.mark.full
def test_the_rehearsal_passes_without_the_servers_packages(tmp_path):
    done, result = run(tmp_path, "--rehearse", hidden=SERVER_PACKAGES + LIBRARIES)

    assert done.returncode == 0, done.stdout
    assert done.stdout.count(REHEARSAL) == 2
    assert (result["format_version"], result["notice"], result["passed"]) == (1, REHEARSAL, True)
    passed = [row for row in result["rows"] if row["status"] == "pass"]
    assert {row["stage"] for row in passed} == STAGES.keys() - {
        "server",
        "nccl",
        "tiles",
        "sanitizer",
        *LIBRARY_STAGES,
    }
    skipped = {row["name"] for row in result["rows"] if row["status"] == "skip"}
    assert {name for name in skipped if not name.endswith(": loads")} == {"packages"}
    assert sorted(row["target"] for row in passed if row["target"]) == sorted(TARGETS)
    assert set(result["targets"].values()) == {"not judged: a rehearsal"}


@pytest.mark.timeout(1800)
@pytest.mark.full
def test_the_stages_of_several_processes_rehearse(tmp_path):
    done, result = run(tmp_path, "--rehearse", "--stages", "server", "nccl", hidden=())
    assert done.returncode == 0, done.stdout
    skipped = [row["name"] for row in result["rows"] if row["status"] == "skip"]
    assert skipped == ["Qwen3 matches transformers: tp=2, --enable-torch-symm-mem"]


@pytest.mark.slow
def test_the_gpu_tests_are_collected_without_the_servers_packages(tmp_path):
    command = [sys.executable, "-m", "pytest", "-m", "gpu", "--collect-only", "-q"]
    environment = hiding(tmp_path, SERVER_PACKAGES)
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    marked = {p for p in ROOT.glob("tests/**/test_*.py") if "mark.gpu" in p.read_text()}
    found = {ROOT / line.partition("::")[0] for line in done.stdout.splitlines() if "::" in line}
    assert found == marked


@pytest.mark.full
def test_the_optional_stages_rehearse_too(tmp_path):
    done, result = run(tmp_path, "--rehearse", "--stages", "tiles,sanitizer")
    assert done.returncode == 0, done.stdout
    assert [row["note"] for row in result["rows"]].count("in use") == 2
    head = subprocess.run(["git", "rev-parse", "--short", "HEAD"], cwd=ROOT, capture_output=True)
    assert result["facts"]["commit"] == (head.stdout.decode().strip() or None)


@pytest.mark.gpu
def test_this_card_passes(tmp_path):
    done, _ = run(tmp_path, "--stages", "kernels", "quantized", "engine")
    assert done.returncode == 0, done.stdout


def test_without_a_card_it_says_so_and_stops(tmp_path):
    done, result = run(tmp_path, command=["minivllm.check_gpu"], CUDA_VISIBLE_DEVICES="")

    assert done.returncode == 1
    assert f"torch {torch.__version__} finds no CUDA device" in done.stdout
    assert "--rehearse" in done.stdout
    assert (list(result["stages"]), result["passed"]) == (["card"], False)


# Stands in for the stages. `kernels` goes on only once the parent has saved its first row.
SCRIPT = """
import json, os, signal, subprocess, sys, time
stage, _, folder, _ = sys.argv[1:]
def report(name, status, **more):
    with open(folder + "/rows", "a") as rows:
        print(json.dumps(dict(stage=stage, name=name, status=status, **more)), file=rows)
report("first of " + stage, "pass", details=dict(device="a card"))
if stage == "kernels":
    report("second", "running")
    while "first of kernels" not in open({path!r}).read():
        time.sleep(0.01)
    {mishap}
"""


@pytest.fixture
def with_mishap(monkeypatch, tmp_path):
    def run_stages(mishap, *flags):
        path = str(tmp_path / "result.json")
        monkeypatch.setattr(cli, "_RUN_STAGE", SCRIPT.format(path=path, mishap=mishap))
        status = cli.main(["--stages", "kernels", "qwen", "--output-json", path, *flags])
        return status, json.loads(Path(path).read_text())

    return run_stages


def test_a_crash_costs_one_stage(with_mishap, capsys):
    status, result = with_mishap("print('illegal address', flush=True); os.kill(os.getpid(), 9)")

    assert status == 1
    assert [(row["name"], row["status"]) for row in result["rows"]] == [
        ("first of card", "pass"),
        ("first of kernels", "pass"),
        ("second", "fail"),
        ("first of qwen", "pass"),
    ]
    assert "ended with -9. illegal address" in capsys.readouterr().out


def test_a_hang_is_stopped_with_all_that_it_started(with_mishap, monkeypatch, tmp_path):
    pid_file = tmp_path / "pid"
    # The clock jumps once the stage hangs, so the test does not depend on the machine's speed.
    monkeypatch.setattr(time, "monotonic", lambda: 460.0 * pid_file.exists())
    status, result = with_mishap(
        "child = subprocess.Popen(['sleep', '900']); "
        f"os.symlink(folder, {str(pid_file)!r} + str(child.pid)); open({str(pid_file)!r}, 'w'); "
        "child.wait()"
    )

    hung, last = result["rows"][-2:]
    assert (status, hung["name"], hung["status"], last["status"]) == (1, "second", "fail", "pass")
    assert "--time-limit" in hung["note"]
    pid = int(next(tmp_path.glob("pid?*")).name.removeprefix("pid"))
    with contextlib.suppress(psutil.NoSuchProcess):  # the test's timeout ends this if it lives on
        while psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.01)


def test_a_time_limit_saves_nothing_for_stages_that_cannot_run(monkeypatch):
    assert cli._share_of_time(["card", "kernels"]) == 1
    monkeypatch.setattr(cli.importlib.util, "find_spec", lambda name: name == "fla" or None)
    assert cli._share_of_time(["kernels", "humming", "flashinfer"]) == 1
    assert cli._share_of_time(["humming", "fla"]) == 2 / 3


def test_a_run_that_skips_all_that_was_asked_does_not_say_passed():
    rows = [Row("card", "device", "pass"), Row("fla", "loads", "skip")]
    assert "SKIPPED: 1 passed" in Report("default", rows, is_complete=True).table()
    assert "PASSED: 1 passed" in Report("default", rows[:1], is_complete=True).table()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_being_stopped_keeps_what_was_found(with_mishap, capsys, request, number):
    before = signal.signal(number, signal.SIG_DFL)  # the tests may run under nohup
    request.addfinalizer(lambda: signal.signal(number, before))
    status, result = with_mishap(f"os.kill(os.getppid(), {number:d}); time.sleep(600)")

    assert (status, result["complete"], result["passed"]) == (130, False, False)
    assert result["rows"][-1]["name"] == "first of kernels"
    assert "STOPPED: 2 passed" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--stages", "kernel"], "no stage 'kernel'. Choose from card, kernels"),
        (["--time-limit", "0"], "at least 1"),
        (["--time-limit", "nan"], "number of seconds"),
        (["--long", "--rehearse"], "no long plan"),
        (["--output-json", "missing/result.json"], "Cannot write"),
        (["--output-json", "."], "it is a folder"),
    ],
)
def test_bad_flags_are_refused_before_any_work(monkeypatch, tmp_path, flags, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ConfigError, match=message):
        cli.main(flags)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("card", "target", "figures", "verdict"),
    [
        ("NVIDIA H100 80GB HBM3", "batch 1", {"value": 180}, "met"),
        ("NVIDIA H100 80GB HBM3", "fp8", {"value": 27_999}, "MISSED"),
        ("NVIDIA H100 80GB HBM3", "w4a16", {"value": 2}, "met"),
        ("NVIDIA H100 80GB HBM3", "drafts", {"value": 1.16}, "MISSED"),
        ("NVIDIA H100 80GB HBM3", "experts", {"value": 500, "share": 0.69}, "MISSED"),
        ("NVIDIA H100 80GB HBM3", "batch 1", {"value": 179}, "MISSED"),
        ("NVIDIA H100 80GB HBM3", "idle", {"value": 0}, "met"),
        ("NVIDIA H100 80GB HBM3", "idle", {"value": 3}, "MISSED"),
        ("NVIDIA H100 80GB HBM3", "attention", {"value": 2300, "share": 0.79}, "MISSED"),
        ("NVIDIA H100 80GB HBM3", "attention", {"value": 2300}, "not measured"),
        ("NVIDIA H100 PCIe", "batch 1", {"value": 100}, "not judged: for an H100 SXM"),
        ("NVIDIA H100 NVL", "batch 1", {"value": 100}, "not judged: for an H100 SXM"),
        ("NVIDIA GeForce RTX 4090", "kv", {"value": 40_000}, "MISSED"),
    ],
)
def test_targets_are_judged_on_the_card_that_they_are_for(card, target, figures, verdict):
    device = Row("card", "device", "pass", details={"device": card})
    report = Report("default", [device, Row("llama", "figure", "pass", target=target, **figures)])

    assert report.verdict(target)[0] == verdict
    assert any(
        line.startswith(TARGETS[target].text) and line.endswith(verdict)
        for line in report.table().splitlines()
    )
