"""Requests that schemathesis makes from our OpenAPI document, valid and not, meet no 5xx."""

import json
import os
import subprocess
import sys

import pytest

from benchmarks.free_model import write_free_model
from benchmarks.servers import serve

# Without these, nearly every request would end at the model's name or at its first odd field.
HOOKS = """
import random
import schemathesis

rng = random.Random(0)
BASE = {"/v1/completions": {"prompt": "w001"}, "/tokenize": {"prompt": "w001"}}
BASE["/v1/chat/completions"] = {"messages": [{"role": "user", "content": "w001"}]}
BASE["/v1/messages"] = BASE["/v1/chat/completions"] | {"max_tokens": 4}
BASE["/v1/responses"] = {"input": "w001"}

@schemathesis.hook
def before_call(context, case, kwargs):
    if isinstance(case.body, dict) and case.path in BASE and rng.random() < 0.8:
        kept = rng.sample(sorted(case.body), min(len(case.body), rng.randint(1, 3)))
        case.body = BASE[case.path] | {name: case.body[name] for name in kept if name != "model"}
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("phases", "examples"),
    [("fuzzing", 40), pytest.param("coverage,fuzzing", 1000, marks=pytest.mark.full)],
)
@pytest.mark.timeout(3600)
def test_schemathesis_finds_no_5xx(tmp_path, phases, examples):
    (tmp_path / "hooks.py").write_text(HOOKS)
    model = write_free_model(tmp_path / "model")
    flags = ("--load-format", "dummy", "--num-threads", 1, "--max-model-len", 32, "--max-n", 8)
    with serve(model, *flags, "--trust-request-chat-template") as server:
        document = server.get("/openapi.json").json()
        assert "logit_bias" in json.dumps(document)
        command = [sys.executable, "-m", "schemathesis.cli", "run", f"{server.url}/openapi.json"]
        command += ["--checks", "not_a_server_error", "--phases", phases, "--seed", "0"]
        command += ["--max-examples", str(examples), "--request-timeout", "300"]
        command += ["--suppress-health-check", "all", "--generation-database", "none"]
        env = os.environ | {"SCHEMATHESIS_HOOKS": "hooks", "NO_PROXY": "127.0.0.1"}
        result = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)

        assert result.returncode == 0, result.stdout[-6000:] + result.stderr[-2000:]
        assert "Traceback" not in server.log
        for route in ("/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages"):
            assert f'POST {route} HTTP/1.1" 200' in server.log
            assert f'POST {route} HTTP/1.1" 400' in server.log
        print(result.stdout[-1500:])
