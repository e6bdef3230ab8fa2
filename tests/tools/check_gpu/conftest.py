import json

import pytest
import torch

from minivllm.tools.check_gpu.stage import StageContext


@pytest.fixture
def stage(tmp_path):
    torch.manual_seed(0)
    return StageContext(
        "test", "rehearsal", tmp_path, {"bytes_per_second": 3e12, "flops_per_second": 8e14}
    )


def notes(stage, status):
    rows = map(json.loads, (stage.folder / "rows").read_text().splitlines())
    return {row["name"]: row["note"] for row in rows if row["status"] == status}


def failures(stage):
    return notes(stage, "fail")


def spoil(monkeypatch, owner, method, change):
    """`change` is given the real method's result, and then its arguments."""
    real = getattr(owner, method)
    monkeypatch.setattr(owner, method, lambda self, *args: change(real(self, *args), *args))
