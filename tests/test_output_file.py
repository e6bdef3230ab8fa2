"""No write loses a file: not a foreign one, not an earlier result, and not on a full disk."""

import errno
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from minivllm import ConfigError
from minivllm.config.options.server_args import ServerArgs
from minivllm.output_file import OutputFile
from minivllm.server.http.listener import Listener
from minivllm.tools.bench.cli import main as bench
from minivllm.tools.bench.sweep_plot import Plot
from minivllm.tools.check_gpu.report import Report, report_file


def ours(path):
    return OutputFile(path, "--out", rb"\Aours")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("link", [None, os.symlink, os.link])
def test_foreign_file_is_refused_under_any_name(tmp_path, link):
    (path := tmp_path / "notes").write_bytes(b"my notes")
    if link:
        link(path, path := tmp_path / "link")
    with pytest.raises(ConfigError, match="--out did not write it"):
        ours(path)
    assert set(contents(tmp_path).values()) == {b"my notes"}


@pytest.mark.parametrize("before", [b"", b"ours 1"])
def test_own_or_empty_file_is_replaced_and_keeps_its_link_and_mode(tmp_path, before):
    (path := tmp_path / "result").write_bytes(before)
    path.chmod(0o640)
    (link := tmp_path / "link").symlink_to(path)
    ours(link).write(b"ours 2")
    assert contents(tmp_path) == {"result": b"ours 2", "link": b"ours 2"}
    assert (link.is_symlink(), path.stat().st_mode & 0o777) == (True, 0o640)


def test_file_that_appears_during_the_run_is_kept_and_so_is_the_result(tmp_path):
    first, second = ours(tmp_path / "r.json"), ours(tmp_path / "r.json")
    first.write(b"ours 1")
    second.write(b"ours 2")
    second.write(b"ours 3")
    assert contents(tmp_path) == {"r.json": b"ours 1", "r-2.json": b"ours 3"}
    assert second.path.name == "r-2.json"


@pytest.mark.parametrize("method", ["write", "append_line"])
def test_failed_write_leaves_the_earlier_result(tmp_path, method):
    (path := tmp_path / "r").write_bytes(b"ours 1\n")
    script = f"""
import resource
from minivllm.output_file import OutputFile
resource.setrlimit(resource.RLIMIT_FSIZE, (50, 50))
OutputFile({str(path)!r}, "--out", b"ours").{method}(b"ours" * 100)
"""
    run = subprocess.run([sys.executable, "-B", "-c", script], capture_output=True, text=True)
    assert f"ConfigError: Cannot write --out {path}: File too large" in run.stderr
    assert contents(tmp_path) == {"r": b"ours 1\n"}


def test_file_that_is_mounted_alone_is_written_in_place(tmp_path, monkeypatch):
    def busy(*_):
        raise OSError(errno.EBUSY, "Device or resource busy")

    (path := tmp_path / "r").write_bytes(b"ours, and long")
    monkeypatch.setattr(os, "replace", busy)
    for data in (b"ours 2", b"ours 3, and longer"):
        ours(path).write(data)
        assert contents(tmp_path) == {"r": data}


def test_file_that_takes_the_commands_output_is_refused(tmp_path):
    script = "import minivllm.output_file as o; o.OutputFile('r', '--out', b'ours')"
    with (tmp_path / "r").open("wb") as log:
        subprocess.run([sys.executable, "-c", script], cwd=tmp_path, stderr=log)
    assert "--out and standard error are the same file" in (tmp_path / "r").read_text()


def test_pipe_is_written_and_not_replaced(tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        ours(path).write(b"ours")
        assert (reader.read(), path.is_fifo()) == (b"ours", True)


def test_benchmark_result_cannot_be_its_trace(tmp_path):
    with pytest.raises(ConfigError, match="--output-json and --trace are the same file"):
        bench(["latency", "--model=a/b", f"--output-json={tmp_path}/t", f"--trace={tmp_path}/t"])


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["png", "svg", "pdf"])
def test_plot_replaces_only_a_plot_of_ours(tmp_path, suffix):
    from matplotlib.figure import Figure

    path = tmp_path / f"plot.{suffix}"
    run = {"completed": 1, "output_throughput": 9, "p90_ttft_ms": 2, "median_ttft_ms": 1}
    run |= {"meets_goal": True, "request_rate": 1, "model_id": "m"}
    for _ in range(2):
        Plot(str(path)).draw([run], run, {"ttft": 5}, 90)
    assert list(contents(tmp_path)) == [path.name]
    Figure().savefig(path)
    with pytest.raises(ConfigError, match="--plot did not write it"):
        Plot(str(path))


def test_gpu_report_replaces_only_a_report_that_was_named(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("time.strftime", lambda _: "check-gpu-now.json")
    for name in (None, None, "check-gpu-now.json"):
        Report("default").save(report_file(name))
    assert sorted(contents(tmp_path)) == ["check-gpu-now-2.json", "check-gpu-now.json"]
    Path("bench.json").write_text('{"format_version": 1, "date": "today"}')
    with pytest.raises(ConfigError, match="--output-json did not write it"):
        report_file("bench.json")


def test_server_removes_only_its_own_socket():
    with tempfile.TemporaryDirectory() as folder:  # a socket's path must be short
        args = ServerArgs(uds=str(path := Path(folder, "s")))
        Listener(args).close()
        assert not path.exists()

        listener = Listener(args)
        path.unlink()
        with socket.socket(socket.AF_UNIX) as successor:
            successor.bind(args.uds)
            successor.listen()
            listener.close()
            assert path.is_socket()

        listener = Listener(args)
        path.unlink()
        path.write_text("my notes")
        listener.close()
        with pytest.raises(ConfigError, match="Pass another --uds"):
            Listener(args)
        assert path.read_text() == "my notes"
