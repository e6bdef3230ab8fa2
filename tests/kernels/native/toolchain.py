"""Builds and runs the C++ programs in this folder, with the flags that CMakeLists.txt gives."""

import platform
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest

from minivllm.kernels.cpu import available_isas
from tests import ROOT

HERE = Path(__file__).parent
KERNELS = ROOT / "csrc" / "cpu"
PROGRAMS = sorted(path.stem for path in HERE.glob("*.cpp"))
SANITIZE = "-fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all"


def project_flags(isa):
    text = (ROOT / "CMakeLists.txt").read_text()
    standard = re.search(r"CMAKE_CXX_STANDARD (\d+)", text)[1]
    flags = re.search(r"target_compile_options\(\S+ PRIVATE (.*)\)", text)[1]
    variables = dict(re.findall(r"set\((\w+) (.*)\)", text))
    variables["ARGN"] = re.search(rf"add_kernels\({isa}\b(.*)\)", text)[1]
    while "${" in flags:
        flags = re.sub(r"\$\{(\w+)\}", lambda match: variables[match[1]], flags)
    return [f"-std=gnu++{standard}", "-pthread", *flags.split()]


def runnable_isas():
    """The instruction sets that this machine can run, best first."""
    return available_isas() or ["portable"]


@dataclass(frozen=True)
class Toolchain:
    compiler: str
    flags: str
    isa: str = "portable"
    launcher: tuple[str, ...] = ()

    def compile(self, *arguments):
        for program in (self.compiler, *self.launcher[:1]):
            if not shutil.which(program):
                pytest.skip(f"needs {program}")
        if self.isa not in runnable_isas():
            pytest.skip(f"this processor or build lacks {self.isa}")
        command = [self.compiler, *project_flags(self.isa), *self.flags.split(), *arguments]
        result = subprocess.run(command, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr

    def build(self, program, folder, kernels=KERNELS):
        self.compile(f"-I{kernels}", HERE / f"{program}.cpp", "-o", folder / program)
        return folder / program

    def run(self, *command, env=None):
        return subprocess.run(
            [*self.launcher, *command], capture_output=True, text=True, env=env, timeout=500
        )


def aarch64(architecture="armv8-a", cpu="cortex-a53"):
    """Cross-compile and run in QEMU, on a CPU that has only the architecture's base features."""
    flags = f"-static -march={architecture}"
    return Toolchain("aarch64-linux-gnu-g++", flags, launcher=("qemu-aarch64", "-cpu", cpu))


def address_sanitizer(isa, formats="float,bf16,fp16"):
    return Toolchain("g++", f"-g1 {SANITIZE} -DFORMATS={formats}", isa)


def thread_sanitizer():
    # GCC's runtime cannot start under the wide address randomization of newer kernels.
    launcher = ("setarch", platform.machine(), "--addr-no-randomize")
    return Toolchain("g++", "-g1 -fsanitize=thread", launcher=launcher)
