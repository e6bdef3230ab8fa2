"""The stages' result rows, the performance targets, and the table and JSON report."""

from __future__ import annotations

import dataclasses
import json
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from minivllm.output_file import OutputFile
from minivllm.protocol.errors import ConfigError
from minivllm.version import __version__

FORMAT_VERSION = 1
_SIGNATURE = rb'\A\{\n "format_version": \d+,\n "minivllm": '
REHEARSAL = "REHEARSAL on the CPU, with tiny shapes. No figure here is a measurement of a GPU."


@dataclass
class Row:
    """One check or measurement. A measurement passes if it could be taken."""

    stage: str
    name: str
    status: Literal["running", "pass", "fail", "skip"] = "running"
    value: float | None = None
    unit: str = ""
    share: float | None = None  # fraction of the GPU's peak, as the stage `card` measured it
    note: str = ""
    target: str | None = None  # the row's performance target, as a key of TARGETS
    details: dict[str, Any] = field(default_factory=dict)

    def beside(self, baseline: Row | None, name: str) -> None:
        """Note this rate as a multiple of a baseline's, if both were measured."""
        if self.value and baseline and baseline.value:
            self.note = f"{self.value / baseline.value:.2f} x {name}"

    def figure(self) -> str:
        if self.value is None:
            return ""
        return f"{self.value:{',.0f' if self.value >= 100 else '.3g'}} {self.unit}"

    def percentage(self) -> str:
        return "" if self.share is None else f"{self.share:.0%}"


class Target(NamedTuple):
    text: str
    least: float = 0.0
    most: float = float("inf")
    is_share: bool = False  # the bounds apply to the row's `share`, not its `value`
    needs_h100: bool = True


TARGETS = {
    "batch 1": Target("Llama-3.1-8B at batch 1: 180 tokens/s or more", least=180),
    "fp8": Target("In FP8, 128 in and 128 out: 28,000 output tokens/s or more", least=28_000),
    "w4a16": Target("In W4A16 at batch 1: twice the rate of bf16", least=2),
    "drafts": Target("Checking 3 drafts: under 1.15 plain steps", most=1.15),
    "experts": Target("Qwen3-30B-A3B in FP8 at batch 1: 70% of bandwidth", 0.7, is_share=True),
    "attention": Target("Decode attention, large batch: 80% of bandwidth", 0.8, is_share=True),
    "idle": Target("GPU idle at batch 256: under 3%", most=3),
    "kv": Target("KV cache on a 24 GB card: 40,500 tokens or more", 40_500, needs_h100=False),
}


@dataclass
class Report:
    plan: str
    rows: list[Row] = field(default_factory=list)
    stages: dict[str, dict[str, Any]] = field(default_factory=dict)  # stage -> its time and log
    is_complete: bool = False

    @classmethod
    def load(cls, path: Path) -> Report:
        saved = json.loads(path.read_text())
        if (version := saved.get("format_version")) != FORMAT_VERSION:
            raise ConfigError(
                f"{path} has the format {version}, and this minivllm reads check-gpu reports of "
                f"format {FORMAT_VERSION}."
            )
        rows = [Row(**row) for row in saved["rows"]]
        return cls(saved["plan"], rows, saved["stages"], saved["complete"])

    @property
    def facts(self) -> dict[str, Any]:
        """What the stage `card` found: the device, versions and peak rates."""
        rows = (row for row in self.rows if row.stage == "card" and row.status == "pass")
        return {key: value for row in rows for key, value in row.details.items()}

    @property
    def has_passed(self) -> bool:
        return self.is_complete and not any(row.status == "fail" for row in self.rows)

    def verdict(self, key: str) -> tuple[str, Row | None]:
        target, device = TARGETS[key], self.facts.get("device", "")
        row = next((r for r in self.rows if r.target == key and r.status == "pass"), None)
        figure = None if row is None else row.share if target.is_share else row.value
        if figure is None:
            return "not measured", None
        if self.plan == "rehearsal":
            return "not judged: a rehearsal", None
        is_sxm = "H100" in device and not any(kind in device for kind in ("PCIe", "NVL", "MIG"))
        if target.needs_h100 and not is_sxm:
            return "not judged: for an H100 SXM", row
        return "met" if target.least <= figure < target.most else "MISSED", row

    def save(self, output: OutputFile) -> None:
        """Write atomically, so that the file is valid whenever the command is stopped."""
        content = {
            "format_version": FORMAT_VERSION,
            "minivllm": __version__,
            "plan": self.plan,
            "notice": REHEARSAL if self.plan == "rehearsal" else None,
            "complete": self.is_complete,
            "passed": self.has_passed,
            "facts": self.facts,
            "targets": {TARGETS[key].text: self.verdict(key)[0] for key in TARGETS},
            "rows": [dataclasses.asdict(row) for row in self.rows],
            "stages": self.stages,
        }
        output.write(json.dumps(content, indent=1).encode() + b"\n")

    def table(self) -> str:
        rows = [("stage", "check", "result", "figure", "of ceiling", "")]
        for row in self.rows:
            status = "FAIL" if row.status == "fail" else row.status
            rows.append((row.stage, row.name, status, row.figure(), row.percentage(), row.note))
        targets = [("target", "figure", "of ceiling", "result")]
        for key, target in TARGETS.items():
            verdict, found = self.verdict(key)
            figures = (found.figure(), found.percentage()) if found else ("", "")
            targets.append((target.text, *figures, verdict))
        statuses = [row.status for row in self.rows]
        outcome = "PASSED" if self.has_passed else "FAILED" if "fail" in statuses else "STOPPED"
        if self.has_passed and {row.status for row in self.rows if row.stage != "card"} == {"skip"}:
            outcome = "SKIPPED"
        counts = [statuses.count(status) for status in ("pass", "fail", "skip")]
        summary = "{}: {} passed, {} failed, {} skipped.".format(outcome, *counts)
        parts = [_aligned(rows), _aligned(targets), summary]
        return "\n\n".join([REHEARSAL, *parts, REHEARSAL] if self.plan == "rehearsal" else parts)


def report_file(path: str | None) -> OutputFile:
    """With no path, a new file that is named after the time."""
    name = path or time.strftime("check-gpu-%Y%m%d-%H%M%S.json")
    output = OutputFile(name, "--output-json", _SIGNATURE if path else None)
    if output.is_stream:  # the report is rewritten after each row, which needs a real file
        raise ConfigError(f"--output-json must name a file, and {path} is something else.")
    return output


def _aligned(rows: list[Any]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
