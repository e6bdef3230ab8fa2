"""Runs the C++ kernels' standalone test programs: on emulated aarch64, and under sanitizers."""

import importlib.util
import os
import platform
import re
import shutil
import sysconfig
from pathlib import Path

import pytest

from tests.kernels.native.toolchain import (
    KERNELS,
    PROGRAMS,
    aarch64,
    address_sanitizer,
    thread_sanitizer,
)

pytestmark = pytest.mark.skipif(platform.system() != "Linux", reason="needs Linux")

TOOLCHAINS = {
    "aarch64": aarch64(),
    "aarch64_dotprod": aarch64("armv8.2-a+dotprod", "neoverse-n1"),
    "asan_quick": address_sanitizer("avx2", formats="bf16"),
    "asan_portable": address_sanitizer("portable"),
    "asan_avx2": address_sanitizer("avx2"),
    "asan_avx512": address_sanitizer("avx512"),
    "asan_avx512_vnni": address_sanitizer("avx512_vnni"),
    "asan_avx512_bf16": address_sanitizer("avx512_bf16"),
    "tsan": thread_sanitizer(),
}


def case(name, program):
    in_ci = name in ("aarch64", "asan_quick") or (name, program) == ("tsan", "thread_pool")
    in_ci &= program != "attention" and (name, program) != ("asan_quick", "linear")
    return pytest.param(name, program, marks=() if in_ci else pytest.mark.full)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "program"), [case(n, p) for n in TOOLCHAINS for p in PROGRAMS])
def test_program_passes(name, program, tmp_path):
    toolchain = TOOLCHAINS[name]
    result = toolchain.run(toolchain.build(program, tmp_path))
    assert (result.returncode, result.stderr) == (0, "")


# Faults to inject: a statement for the start of rms_norm, and the error that it must cause.
FAULTS = {
    "wrong": ("eps *= 2;", "failed: is_near"),
    "batch": ("if (M == 1) eps *= 1.0001f;", "failed: same_bits"),
    "overrun": ("out[M * x.count * x.D] = T{};", "heap-buffer-overflow"),
    "overflow": ("eps += (int32_t(M) + INT32_MAX) % 2;", "signed integer overflow"),
    "race": (
        "static volatile int last; pool.for_each(2, [](int64_t i, Scratch&) {"
        " std::this_thread::sleep_for(std::chrono::milliseconds(300)); last = i; });",
        "data race",
    ),
}


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "faults"),
    [("aarch64", "wrong batch"), ("asan_portable", "overrun overflow"), ("tsan", "race")],
)
def test_planted_faults_are_found(name, faults, tmp_path):
    kernels = shutil.copytree(KERNELS, tmp_path / "kernels")
    header = kernels / "elementwise.h"
    planted = "".join(f'if (getenv("FAULT_{f}")) {{ {FAULTS[f][0]} }}' for f in faults.split())
    text, count = re.subn(r"void rms_norm\([^{]*\{", rf"\g<0>{planted}", header.read_text())
    assert count == 1
    header.write_text(text)
    toolchain = TOOLCHAINS[name]
    program = toolchain.build("elementwise", tmp_path, kernels)

    for fault in faults.split():
        env = os.environ | {f"FAULT_{fault}": "1", "TSAN_OPTIONS": "halt_on_error=1"}
        result = toolchain.run(program, env=env)
        assert result.returncode != 0
        assert FAULTS[fault][1] in result.stderr


@pytest.mark.full
def test_module_cross_compiles(tmp_path):
    """This uses the host's Python headers, so the module is compiled but not linked."""
    nanobind = importlib.util.find_spec("nanobind") or pytest.skip("needs nanobind")
    # Debian's pyconfig.h only includes an architecture-specific one.
    configs = Path("/usr/include") / (sysconfig.get_config_var("MULTIARCH") or "none")
    (tmp_path / "aarch64-linux-gnu").symlink_to(configs)
    folders = Path(nanobind.origin).parent / "include", sysconfig.get_path("include"), tmp_path
    aarch64().compile(
        *(f"-I{folder}" for folder in folders),
        "-DMODULE_NAME=_cpu_portable",
        "-fsyntax-only",
        KERNELS / "module.cpp",
    )
