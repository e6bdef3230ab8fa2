"""The docs' GPU tables come from the saved reports."""

import json
import runpy
from pathlib import Path

import pytest

from minivllm import ConfigError
from minivllm.tools.check_gpu.report import Report, Row, report_file
from tests import ROOT

script = runpy.run_path(str(ROOT / "scripts/make_gpu_tables.py"))
FACTS = {"device": "NVIDIA H100 80GB HBM3", "versions": {"torch": "2", "triton": "3"}}
ROWS = [
    Row("card", "device", "pass", details=FACTS),
    Row("llama", "decode", "pass", 170, "tokens/s", 0.85, target="batch 1"),
    Row("nccl", "tp=2", "fail", note="a | b"),
]


def saved(path, plan="default"):
    Report(plan, ROWS, is_complete=True).save(report_file(str(path)))
    return path


def test_the_page_is_up_to_date():
    page = (ROOT / "docs/performance.md").read_text()
    assert page == script["render"](), "Run python scripts/make_gpu_tables.py."


def test_a_table_has_the_commit_the_failures_and_the_missed_targets(tmp_path):
    lines = script["section"](saved(tmp_path / "h100-abc1234.json")).splitlines()
    assert lines[0] == "### NVIDIA H100 80GB HBM3, at commit abc1234"
    assert "| llama | decode | 170 tokens/s | 85% |  |" in lines
    assert r"| nccl | tp=2 | FAILED |  | a \| b |" in lines
    assert lines[-1] == "| Llama-3.1-8B at batch 1: 180 tokens/s or more | MISSED |"


@pytest.mark.parametrize(
    ("name", "plan", "message"),
    [("h100.json", "default", "after the commit"), ("a-abc1234.json", "rehearsal", "no GPU")],
)
def test_a_rehearsal_or_a_report_without_its_commit_is_refused(tmp_path, name, plan, message):
    with pytest.raises(SystemExit, match=message):
        script["section"](saved(tmp_path / name, plan))


def test_a_report_that_found_no_gpu_is_refused(tmp_path):
    Report("default", [Row("card", "device", "fail")]).save(
        report_file(path := str(tmp_path / "a-abc1234.json"))
    )
    with pytest.raises(SystemExit, match="found no GPU"):
        script["section"](Path(path))


def test_a_report_opens_unless_its_format_is_unknown(tmp_path):
    path = saved(tmp_path / "report.json")
    assert Report.load(path).rows == ROWS
    path.write_text(json.dumps({"format_version": 2}))
    with pytest.raises(ConfigError, match="format 2"):
        Report.load(path)
