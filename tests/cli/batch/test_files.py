"""Both files of a batch, with no model: what is read, what is resumed, and what is left alone."""

import contextlib
import json
import os
import shutil
import tracemalloc
from pathlib import Path

import pytest

from minivllm import ConfigError
from minivllm.cli.batch.job import Job
from minivllm.cli.batch.requests import RequestFile
from minivllm.cli.batch.results import ResultFile
from minivllm.cli.main import main

SAVED = Path(__file__).parent / "saved"
JOB, OTHER_JOB = "a" * 24, "b" * 8 + "a" * 16


def request(name, **changes):
    fields = {"custom_id": name, "method": "POST", "url": "/v1/completions"}
    return json.dumps(
        fields | {"body": {"prompt": f"{name} 龜\u2028"}} | changes, ensure_ascii=False
    )


def rows_of(path):
    with contextlib.closing(RequestFile(str(path))) as file:
        return list(file)


@pytest.fixture
def source(tmp_path):
    (tmp_path / "in").write_text("".join(request(name) + "\n" for name in "abcd"))
    return tmp_path / "in"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@contextlib.contextmanager
def opened(source, out, job=JOB, context=64):
    with (
        contextlib.closing(RequestFile(str(source))) as requests,
        contextlib.closing(ResultFile(str(out), requests)) as results,
    ):
        results.open(Job(job, "format1", {}))
        results.begin("cpu", context)
        yield results


def answer(source, out, limit=None):
    """Backwards, so that the order needs mending. Returns the ids that it answered."""
    with opened(source, out) as results:
        todo = list(results.pending())[::-1][:limit]
        for row, key in todo:
            results.write(row, key, 400 if row.problem else 200, row.body.decode(), row.problem)
        if limit is None:
            results.finish()
    return [row.custom_id for row, _ in todo]


def names_in(out):
    return [json.loads(line)["custom_id"] for line in out.read_text().splitlines()]


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.encode("utf-16-be"),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: ("\n" + text.replace("\n", " \n\t\n")).encode(),
        lambda text: text.rstrip("\n").encode(),
        lambda text: text.replace("\n", "\n\ufeff").encode(),
        lambda text: text.replace('": ', '":').replace("龜", "\\u9f9c").encode(),
    ],
)
def test_files_as_people_save_them_give_the_same_results(source, out, tmp_path, save):
    answer(source, out)
    source.write_bytes(save(source.read_text()))
    answer(source, tmp_path / "again")
    assert names_in(out) == list("abcd")
    assert (tmp_path / "again").read_bytes() == out.read_bytes()


@pytest.mark.parametrize(
    ("line", "custom_id", "cause"),
    [
        (b'{"custom_id": "x", "url"', None, "not valid JSON"),
        (b'{"custom_id": "caf\xe9"}', None, "not UTF-8"),
        (b"[" * 100_000, None, "too deep"),
        (b"[1]", None, "one JSON object"),
        (b'{"custom_id": "x", "prompt": "hi"}', "x", "lacks url and body"),
        (request(["x"]).encode(), None, "custom_id must"),
        (request("x", method="GET").encode(), "x", "POST"),
        (request("x", url="v1").encode(), "x", "url must"),
        (request("x", body="{}").encode(), "x", "body must"),
        (request("x", body={"stream": True}).encode(), "x", "cannot stream"),
    ],
    ids=range(10),
)
def test_bad_line_becomes_an_error_row_with_its_number(source, out, line, custom_id, cause):
    source.write_bytes(b"%b\n\n%b\n%b" % (request("a").encode(), line, request("b").encode()))
    answer(source, out)
    first, bad, last = map(json.loads, out.read_text().splitlines())
    assert (first["error"], last["error"]) == (None, None)
    assert (bad["custom_id"], bad["error"]["line"]) == (custom_id, 3)
    assert bad["error"]["message"].startswith("Line 3: ")
    assert cause in bad["error"]["message"]


def test_a_kill_at_any_byte_loses_and_doubles_nothing(source, out):
    answer(source, out, limit=2)
    written = out.read_bytes()
    answer(source, out)
    whole, first = out.read_bytes(), written.index(b"\n")
    for size in [0, 40, *range(first - 1, first + 30), len(written) - 1, len(written)]:
        for zeros in (b"", b"\0" * 9 * bool(size)):
            out.write_bytes(written[:size] + zeros)
            whole_rows = (written[:size] + zeros + b"\n").count(b"null}\n")
            assert len(answer(source, out)) == 4 - whole_rows
            assert out.read_bytes() == whole


def test_mended_and_added_lines_are_all_that_runs_again(source, out):
    source.write_text("\n".join([request("a"), "{oops", request("a"), request("c", url=3)]))
    assert answer(source, out) == ["c", "a", None, "a"]
    source.write_text("\n".join([request("e"), request("a"), request("b"), request("a")]))
    assert answer(source, out) == ["b", "e"]
    assert names_in(out) == list("eaba")


def test_unrelated_file_is_never_changed(source, out, tmp_path):
    (other := tmp_path / "other").write_text(request("a", body={"prompt": "another"}) + "\n{")
    answer(other, out)
    result, error = out.read_bytes().splitlines(keepends=True)
    out.unlink()
    answer(source, out, limit=1)
    ours = out.read_bytes()
    for content, job, cause in [
        (b"my notes", JOB, "line 1 was not written by run-batch"),
        (b"{", JOB, "line 1 was not"),
        (b"\0" * 99, JOB, "line 1 was not"),
        (source.read_bytes(), JOB, "line 1 was not"),
        (ours + b"my notes", JOB, "line 2 was not"),
        (result + ours[:50], JOB, "line 1 is not a new result"),
        (error, JOB, "line 1 is not a result"),
        (ours * 2, JOB, "line 2 is not a new result"),
        (ours, OTHER_JOB, "made with other weights"),
        (ours.rstrip(), OTHER_JOB, "made with other weights"),
        (ours + ours[:50], OTHER_JOB, "made with other weights"),
        (ours.replace(b"cpu_64", b"cpu_32") + ours[:50], JOB, "--device cpu --max-model-len 32"),
        (ours.replace(b"batch-2", b"batch-3"), JOB, "newer minivllm"),
    ]:
        out.write_bytes(content)
        with pytest.raises(ConfigError, match=cause), opened(source, out, job):
            pass
        assert out.read_bytes() == content


def test_two_runs_cannot_share_a_file_also_once_it_was_replaced(source, out):
    source.write_text(f"{request('a')}\noops")
    answer(source, out)
    with opened(source, out), pytest.raises(ConfigError, match="Another minivllm is writing"):
        answer(source, out)


def test_file_that_cannot_be_replaced_is_still_completed(source, out, monkeypatch, log):
    monkeypatch.setattr(os, "replace", lambda *_: os.stat("/nowhere"))
    answer(source, out, limit=1)
    answer(source, out)
    assert (names_in(out), sorted(os.listdir(out.parent))) == (list("dcba"), ["in", "out"])
    assert "Cannot replace" in log.text


def test_input_that_changes_during_the_run_is_noticed(source, out):
    with opened(source, out) as results:
        source.write_text(request("a"))
        with pytest.raises(ConfigError, match="changed while it was read"):
            list(results.pending())


def test_python_holds_no_more_for_a_longer_file(source, out):
    def peak(count):
        source.write_text("".join(request(str(i)) + "\n" for i in range(count)))
        tracemalloc.start()
        try:
            with opened(source, out) as results:
                for row, key in results.pending():
                    results.write(row, key, 200, {}, None)
                results.finish()
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(200) + 20_000 > peak(2000)  # which resumes the first; a set would take 200 kB


@pytest.mark.parametrize(
    ("content", "flags", "cause"),
    [
        ("", [], "It is empty"),
        (json.dumps([json.loads(request("a"))], indent=2), [], "Line 1: It is not valid JSON"),
        (request("a"), ["-i", "/nowhere"], "Cannot read the batch file"),
        (request("a"), ["-o", "/nowhere/out"], "Cannot write"),
        (request("a"), ["-i", "file:///nowhere"], "no URLs"),
    ],
    ids=range(5),
)
def test_command_refuses_before_it_loads_a_model(source, out, capsys, content, flags, cause):
    source.write_text(content)
    assert main(["run-batch", "-i", str(source), "-o", str(out), "--model", "a/b", *flags]) == 1
    assert cause in capsys.readouterr().err
    assert not out.exists()


def test_results_of_the_first_release_are_still_recognised(out):
    """Never write these two files again: users hold others like them."""
    shutil.copy(SAVED / "results-1.jsonl", out)
    flags = ["--model", "HuggingFaceTB/SmolLM2-135M-Instruct", "--seed", "7", "--dtype", "float32"]
    assert main(["run-batch", "-i", str(SAVED / "requests.jsonl"), "-o", str(out), *flags]) == 0
    assert out.read_bytes() == (SAVED / "results-1.jsonl").read_bytes()


@pytest.mark.parametrize("link", [None, os.symlink, os.link])
@pytest.mark.parametrize("pair", [("-i", "-o"), ("-i", "--trace"), ("-o", "--trace")])
def test_no_two_files_of_a_batch_are_one(source, out, tmp_path, capsys, pair, link):
    answer(source, out)
    before, files = (source.read_bytes(), out.read_bytes()), {"-i": source, "-o": out}
    if link:
        link(files[pair[0]], tmp_path / "link")
    files[pair[1]] = tmp_path / "link" if link else files[pair[0]]
    assert main(["run-batch", "--model", "a/b", *(f"{k}={v}" for k, v in files.items())]) == 1
    assert f"{pair[0]} and {pair[1]} are the same file" in capsys.readouterr().err
    assert (source.read_bytes(), out.read_bytes()) == before


def test_output_and_trace_cannot_share_a_name_that_is_still_free(source, out, capsys):
    assert main(["run-batch", "a/b", f"-i={source}", f"-o={out}", f"--trace={out}"]) == 1
    assert "-o and --trace are the same file" in capsys.readouterr().err
    assert not out.exists()


def test_error_rows_bind_no_job(source, out):
    """So a flag that made every row fail can be fixed."""
    with opened(source, out, OTHER_JOB, context=32) as results:
        for row, key in results.pending():
            results.write(row, key, 400, None, "The prompt is too long.")
    assert answer(source, out) == list("dcba")
    assert names_in(out) == list("abcd")
