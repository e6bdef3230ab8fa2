"""The package as users get it: installed outside the clone, in fresh environments."""

import os
import platform
import re
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

from benchmarks.servers import free_port, launch
from tests import ROOT

pytestmark = [pytest.mark.full, pytest.mark.timeout(1800)]

OLDEST = re.search(r'requires-python = ">=([\d.]+)"', (ROOT / "pyproject.toml").read_text())[1]
PROMPT = "The capital of France is"
SCRIPT = f"""
import sys, minivllm
assert minivllm.__file__.startswith(sys.prefix)
llm = minivllm.LLM(sys.argv[1])
params = minivllm.SamplingParams(temperature=0, max_tokens=1)
print(llm.generate({PROMPT!r}, params)[0].outputs[0].text)
"""


@pytest.fixture(autouse=True)
def outside_the_clone(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    yield
    shutil.rmtree(tmp_path / "env", ignore_errors=True)  # gigabytes, which pytest would keep


def run(*command, **variables):
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | variables)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--sdist", "--outdir", folder, ROOT)
    return next(folder.glob("*.tar.gz"))


@pytest.fixture(scope="module")
def wheel(sdist):
    """Built from the sdist, as pip does when it installs one."""
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", sdist.parent, sdist)
    return next(sdist.parent.glob("*.whl"))


def install(package, python=sys.executable, **variables):
    """Returns the folder of a new environment's programs."""
    run(python, "-m", "venv", "env")
    programs = Path("env/bin").absolute()
    options = "--no-compile", "--constraint", ROOT / "constraints.txt"
    run(programs / "pip", "install", *options, package, **variables)
    return programs


def logs_of_llm_and_server(programs, model):
    result = run(programs / "python", "-c", SCRIPT, model)
    assert result.stdout.strip() == "Paris"
    port = free_port()
    with launch([programs / "minivllm", "serve", model, "--port", port], port) as server:
        server.wait_until_ready()
        body = {"prompt": PROMPT, "temperature": 0, "max_tokens": 1}
        assert server.post("/v1/completions", body).json()["choices"][0]["text"] == " Paris"
        return result.stderr, server.log


def test_wheel_holds_every_file_of_the_package(wheel):
    sources = run("git", "-C", ROOT, "ls-files", "minivllm", "csrc/cuda").stdout.split()
    expected = {name.replace("csrc/", "minivllm/csrc/") for name in sources}
    names = set(zipfile.ZipFile(wheel).namelist())

    assert "minivllm/py.typed" in expected
    assert not expected - names
    assert any(name.endswith("/licenses/LICENSE") for name in names)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs x86-64")
@pytest.mark.skipif(not shutil.which("qemu-x86_64"), reason="needs qemu-x86_64")
@pytest.mark.parametrize(("processor", "isa"), [("Nehalem", "portable"), ("Haswell", "avx2")])
def test_wheel_runs_on_an_older_processor(wheel, tiny_llama, processor, isa):
    script = """
import sys, minivllm
assert minivllm.__file__.startswith(sys.path[1])
llm = minivllm.LLM(sys.argv[1], skip_tokenizer_init=True, dtype="float32")
params = minivllm.SamplingParams(temperature=0, max_tokens=8)
print(llm.generate([5, 6, 7], params)[0].outputs[0].token_ids)
"""
    zipfile.ZipFile(wheel).extractall("unpacked")
    # -S leaves out the hook of an editable install, which would import the clone.
    command = sys.executable, "-S", "-c", script, tiny_llama
    path = f"{Path('unpacked').absolute()}:{sysconfig.get_path('purelib')}"

    emulated = run("qemu-x86_64", "-cpu", processor, *command, PYTHONPATH=path)

    assert f"C++ ({isa}," in emulated.stderr
    assert emulated.stdout == run(*command, PYTHONPATH=path).stdout


def test_wheel_needs_no_compiler(wheel, smollm):
    for log in logs_of_llm_and_server(install(wheel, CXX="false"), smollm):
        assert "C++ (" in log


def test_git_url(smollm):
    for log in logs_of_llm_and_server(install(f"git+{ROOT.as_uri()}"), smollm):
        assert "C++ (" in log


def test_sdist_without_a_compiler_runs_on_torch_and_says_so(sdist, smollm):
    for log in logs_of_llm_and_server(install(sdist, CXX="false"), smollm):
        assert "The C++ kernels were not built" in log


def test_sdist_on_the_oldest_python(sdist, smollm):
    python = f"python{OLDEST}"
    if not shutil.which(python) or subprocess.run([python, "-V"], capture_output=True).returncode:
        pytest.skip(f"needs {python}")
    for log in logs_of_llm_and_server(install(sdist, python), smollm):
        assert "C++ (" in log
