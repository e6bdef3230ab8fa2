"""Writes the GPU tables of docs/performance.md from the reports in docs/gpu-reports.

Save a report of `minivllm check-gpu` there as GPU-COMMIT.json, with the commit that ran.
"""

import json
import re
from pathlib import Path

from minivllm.tools.check_gpu.report import TARGETS, Report

DOCS = Path(__file__).parents[1] / "docs"
START = "<!-- Written by `python scripts/make_gpu_tables.py`. Edit the reports, not this. -->"
END = "<!-- End of the GPU tables. -->"
_CHECK_UNITS = ("% of tolerance", "mean logprob error")


def section(path: Path) -> str:
    report = Report.load(path)
    if not (commit := re.fullmatch(r".+-([0-9a-f]{7,40})", path.stem)):
        raise SystemExit(f"Name {path.name} after the commit that ran, as in h100-e45ba98.json.")
    if report.plan == "rehearsal":
        raise SystemExit(f"{path.name} is of a rehearsal, which measures no GPU. Remove it.")
    if "device" not in report.facts:
        raise SystemExit(f"{path.name} is of a run that found no GPU. Remove it.")
    versions = report.facts["versions"]
    about = f"[The report](gpu-reports/{path.name}), with torch {versions['torch']} and Triton "
    about += f"{versions['triton']}. {json.loads(path.read_text())['notice'] or ''}"
    lines = [f"### {report.facts['device']}, at commit {commit[1]}", "", about.strip(), ""]
    if not report.is_complete:
        lines += ["The run was stopped before its last stage.", ""]
    lines += ["| Stage | Measured | Figure | Of the ceiling | Note |", "|---|---|---:|---:|---|"]
    for row in report.rows:
        if row.status == "fail":
            lines.append(_cells(row.stage, row.name, "FAILED", "", row.note))
        elif row.status == "pass" and row.value is not None and row.unit not in _CHECK_UNITS:
            lines.append(_cells(row.stage, row.name, row.figure(), row.percentage(), row.note))
    verdicts = [(TARGETS[key].text, *report.verdict(key)) for key in TARGETS]
    if judged := [_cells(text, verdict) for text, verdict, row in verdicts if row]:
        lines += ["", "| Target | Result |", "|---|---|", *judged]
    return "\n".join(lines)


def _cells(*texts: str) -> str:
    return "| " + " | ".join(re.sub(r"([|<*])", r"\\\1", t) for t in texts) + " |"


def render() -> str:
    """The page, with the tables between its two marks made anew."""
    page = (DOCS / "performance.md").read_text()
    sections = map(section, sorted((DOCS / "gpu-reports").glob("*.json")))
    return "\n\n".join([page[: page.index(START)] + START, *sections, page[page.index(END) :]])


if __name__ == "__main__":
    (DOCS / "performance.md").write_text(render())
