"""The lower bounds in pyproject.toml are real: the package builds and passes tests on them.

torch stays at the version in constraints.txt, since PyPI has its older ones only as CUDA builds
of several gigabytes. FlashInfer needs a GPU.
"""

import re
import shutil
import sys
import tomllib
from pathlib import Path

import pytest

from tests.install.test_install import ROOT, outside_the_clone, run, sdist  # noqa: F401

TOOLS = [
    "cmake",
    "ninja",
    "pytest",
    "pytest-timeout",
    "httpx",
    "hypothesis",
    "jsonschema",
    "openai",
]
# Tests, and the dependencies that they are here for. All use numpy, safetensors and tqdm.
SELECTION = {
    "config/test_hub.py": "huggingface-hub",
    "config/test_gguf_names.py": "gguf huggingface-hub",
    "engine/text/test_tokenizers.py": "transformers tokenizers",
    "models/test_transformers_backend.py": "transformers",
    "engine/media/images/test_engine.py": "transformers pillow",
    "engine/media/images/test_reading.py": "aiohttp yarl pillow",
    "engine/media/speech/test_files.py": "av",
    "engine/media/speech/test_routes.py": "python-multipart",
    "server/openai/test_chat.py": "jinja2 msgspec pyzmq psutil uvicorn uvloop",
    "server/test_bad_requests.py": "fastapi httptools pydantic",
    "server/test_grpc.py": "smg-grpc-proto grpcio-health-checking grpcio-reflection",
    "engine/observability/test_prometheus.py": "prometheus-client",
    "engine/observability/test_tracing.py": "opentelemetry-sdk opentelemetry-exporter-otlp",
    "engine/text/structured/test_kinds.py": "llguidance",
    "tools/bench/test_sweep.py": "matplotlib",
    "config/test_conflicts.py": "pyyaml",
    "worker/kv_transfer/test_folder.py": "xxhash",
}
RAY_TEST = (
    "tests/executor/test_ray.py::test_local_cluster_stays_on_loopback_and_ends_with_a_killed_server"
)


def floors():
    """Each requirement as name==lower bound. One with no bound fails here."""
    file = tomllib.loads((ROOT / "pyproject.toml").read_text())
    requirements = file["build-system"]["requires"] + file["project"]["dependencies"]
    for extra, more in file["project"]["optional-dependencies"].items():
        requirements += [] if extra in ("all", "dev", "flashinfer", "fla", "humming") else more
    bounds = (re.match(r"([\w-]+)>=([\d.]+)", each).groups() for each in requirements)
    return [f"{name}=={version}" for name, version in bounds if name != "torch"]


@pytest.mark.full
@pytest.mark.timeout(3600)
def test_every_dependency_at_its_lower_bound(sdist, monkeypatch):  # noqa: F811
    run(sys.executable, "-m", "venv", "env")
    programs = Path("env/bin").absolute()
    monkeypatch.setenv("PATH", str(programs), prepend=":")
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    install = programs / "pip", "install", "--constraint", ROOT / "constraints.txt"
    run(*install, "torch", *floors(), *TOOLS)
    run(*install, "--no-build-isolation", "--no-deps", sdist)
    # The source stays behind, so that the tests import the installed package.
    for folder in ("tests", "benchmarks", "examples", "docs"):
        shutil.copytree(ROOT / folder, folder)
    shutil.copy(ROOT / "pyproject.toml", ".")

    test = programs / "python", "-m", "pytest", "-q", "--tb=short"
    run(*test, "-m", "not full", *(f"tests/{path}" for path in SELECTION))
    run(*test, "-m", "full", RAY_TEST)

    # Its presence changes how transformers loads a tokenizer. It comes last, as it upgrades others.
    run(*install, "mistral-common")
    assert "skipped" not in run(*test, "-m", "", "tests/engine/text/test_tokenizers.py").stdout
