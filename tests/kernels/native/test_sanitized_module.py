"""The Python tests of the kernels, against modules built with ASan and UBSan."""

import os
import platform
import shutil
import subprocess
import sys

import pytest

from tests.kernels.native.toolchain import ROOT, SANITIZE, runnable_isas


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout[-5000:] + result.stderr[-5000:]
    return result.stdout.strip()


@pytest.mark.full
@pytest.mark.timeout(3600)
def test_kernel_tests_pass_under_sanitizers(tmp_path):
    nanobind = pytest.importorskip("nanobind")
    if platform.system() != "Linux" or not all(map(shutil.which, ("cmake", "g++"))):
        pytest.skip("needs Linux, cmake and g++")
    tree, build = tmp_path / "tree", tmp_path / "build"
    for folder in ("minivllm", "tests"):
        shutil.copytree(ROOT / folder, tree / folder, ignore=shutil.ignore_patterns("*.so"))
    shutil.copy(ROOT / "pyproject.toml", tree)

    # Build the best instruction set, and the portable module, which detects the CPU's features.
    modules = sorted({f"_cpu_{isa}" for isa in (runnable_isas()[0], "portable")})
    settings = {
        "CMAKE_CXX_COMPILER": "g++",
        "CMAKE_CXX_FLAGS": f"-g1 {SANITIZE}",
        "CMAKE_LIBRARY_OUTPUT_DIRECTORY": tree / "minivllm" / "kernels",
        "Python_EXECUTABLE": sys.executable,
        "nanobind_DIR": nanobind.cmake_dir(),
    }
    run("cmake", "-S", ROOT, "-B", build, *(f"-D{k}={v}" for k, v in settings.items()))
    run("cmake", "--build", build, "--target", *modules)

    # Python is not instrumented, so preload the ASan runtime, and ignore Python's own leaks.
    libraries = (run("g++", f"-print-file-name={name}") for name in ("libasan.so", "libstdc++.so"))
    env = os.environ | {
        "LD_PRELOAD": " ".join(libraries),
        "ASAN_OPTIONS": "detect_leaks=0",
        "PYTHONPATH": str(tree),
    }
    # Use -S, or an editable install's import hook would load the uninstrumented modules.
    env["PYTHONPATH"] += os.pathsep + os.pathsep.join(path for path in sys.path if path)
    isas = " or ".join(module.removeprefix("_cpu_") for module in modules)
    script = (
        "import sys, pytest; from minivllm.kernels.cpu import native_module;"
        f"assert native_module('auto').__file__.startswith({str(tree)!r});"
        f"sys.exit(pytest.main(['-qx', '--capture=sys', '-k', {isas!r}, 'tests/kernels']))"
    )
    summary = run(sys.executable, "-S", "-c", script, cwd=tree, env=env).splitlines()[-1]
    print(summary)
    assert " passed" in summary
