"""The examples that need no server, and the README's, run as they are written."""

import json
import re
import runpy
import subprocess
import sys

import pytest

from tests import ROOT

QUICK = {
    "offline_chat.py": "Paris",
    "offline_generate.py": "Paris",
    "offline_streaming.py": "Paris",
    "speculation.py": r"spec_decode_num_accepted_tokens [1-9]",
    "structured_output.py": r"(?s)City\(name='Paris'.*green",
}
SLOW = {
    "image_chat.py": r"main colour\?.*[Rr]ed",
    "offline_retrieval.py": "Paris",
    "rl_loop.py": r"Step 1: \d",
}


@pytest.mark.slow
@pytest.mark.parametrize("name", [*QUICK, *(pytest.param(n, marks=pytest.mark.full) for n in SLOW)])
def test_example(name, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [name])

    runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")

    assert re.search((QUICK | SLOW)[name], capsys.readouterr().out)


def test_python_of_the_readme(capsys):
    [code] = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)

    exec(code, {})

    assert capsys.readouterr().out.strip()


@pytest.mark.full
def test_batch_file(smollm, tmp_path):
    files = "-i", ROOT / "examples/batch.jsonl", "-o", tmp_path / "results.jsonl"
    command = sys.executable, "-m", "minivllm", "run-batch", *files, "--model", smollm

    subprocess.run(command, check=True)

    results = map(json.loads, (tmp_path / "results.jsonl").read_text().splitlines())
    assert [result["response"]["status_code"] for result in results] == [200] * 3


def test_every_script_is_named_by_some_test():
    tests = "".join(path.read_text() for path in (ROOT / "tests").rglob("*.py"))

    assert [path.name for path in ROOT.glob("examples/*.py") if path.name not in tests] == []
