from pathlib import Path

import pytest

from benchmarks.servers import serve
from tests import ROOT
from tests.server.conftest import HELLO


@pytest.mark.slow
def test_the_architecture_page_names_every_file_of_a_streamed_chat(tiny_llama, tmp_path):
    output = tmp_path / "files"
    env = {"PYTHONPATH": str(Path(__file__).with_name("tracer")), "TRACED_FILES": str(output)}
    body = {"messages": HELLO, "stream": True, "max_tokens": 20, "ignore_eos": True}
    with serve(tiny_llama, "--device", "cpu", env=env) as server:
        server.post("/v1/chat/completions", body)  # the first request also runs lazy imports
        output.touch()
        assert server.post("/v1/chat/completions", body).text.endswith("data: [DONE]\n\n")
        traced = {
            name for name in output.read_text().split() if (ROOT / "minivllm" / name).exists()
        }

    section = (ROOT / "docs/architecture.md").read_text().split("## A streamed chat")[1]
    section = section.split("\n## ")[0]
    assert {"server/direct_stream.py", "core/scheduler.py"} <= traced
    assert sorted(name for name in traced if name not in section) == []
