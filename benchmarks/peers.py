"""Installs OpenVINO GenAI and llama.cpp apart from the project, and converts a model for them.

Each step leaves its result in one folder, and is skipped once that is there.
"""

from __future__ import annotations

import hashlib
import json
import math
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from benchmarks.ceilings import measure_machine
from benchmarks.worker import NO_USAGE_REPORTS, ROOT, BenchmarkError, Launch, end_of_log

TORCH = "torch==2.13.0"  # only the converters use it
PACKAGES = ["openvino-genai==2026.4.1.0", "optimum-intel==2.2.0", "sentencepiece", "diskcache"]
# Without its telemetry package OpenVINO reports nothing, and the user's own choice stays as it is.
# torchvision serves image models only, and its wheel may not load beside a CPU build of torch.
UNWANTED = ["openvino-telemetry", "torchvision"]
LLAMA_CPP_PYTHON = "0.3.38"  # its source package holds all of llama.cpp

OPENVINO_FORMATS = {"bf16": "fp16", "int8": "int8"}  # it computes in bf16 where the processor can
GGUF_TYPES = {"int8": "Q8_0", "int4": "Q4_0"}  # what llama.cpp runs beside our own formats
HASWELL = ["SSE42", "AVX", "AVX2", "BMI2", "FMA", "F16C"]


class Peers:
    def __init__(self, folder: Path, checkpoint: Path) -> None:
        self.folder, self.checkpoint = folder, checkpoint
        self.python = str(folder / "env/bin/python")
        self.source = folder / f"llama_cpp_python-{LLAMA_CPP_PYTHON}"
        files = [checkpoint]
        if checkpoint.is_dir():
            files = [checkpoint / "config.json", *sorted(checkpoint.glob("*.safetensors"))]
        identity = repr([(str(file), file.stat().st_mtime_ns) for file in files])
        self.converted = folder / "models" / hashlib.sha256(identity.encode()).hexdigest()[:12]
        self.converted.mkdir(parents=True, exist_ok=True)

    def openvino(self, precision: str) -> Launch:
        self._install_packages()
        weights = OPENVINO_FORMATS[precision]

        def export(target: Path) -> None:
            command = [self.folder / "env/bin/optimum-cli", "export", "openvino"]
            task = ["--task", "text-generation-with-past", "--weight-format", weights]
            self._run(*command, "--model", self.checkpoint, *task, target)

        model = _made(self.converted / f"openvino-{weights}", export)
        # Without bf16 arithmetic it refuses such a cache, and its default of 8 bits is the fastest.
        has_bf16 = "bf16_gop_s" in measure_machine(avx2=False)
        properties: dict[str, object] = {"KV_CACHE_PRECISION": "bf16"} if has_bf16 else {}
        if precision == "int8":  # groups of 64 activations were a tenth faster than its default
            config = json.loads((self.checkpoint / "config.json").read_bytes())
            group = math.gcd(128, config["hidden_size"], config["intermediate_size"])
            properties["DYNAMIC_QUANTIZATION_GROUP_SIZE"] = group
        return Launch(self.python, str(model), properties)

    def llama_cpp(self, precision: str, avx2: bool = False) -> Launch:
        """Its model is the checkpoint itself if that is a GGUF file, and else a conversion."""
        self._install_packages()
        _made(self.source, self._fetch_llama_cpp)
        environment = {
            "PYTHONPATH": str(self.source),
            "LLAMA_CPP_LIB_PATH": self._build_llama_cpp("llama", native=True),
        }
        if avx2:  # only the library of kernels depends on the instruction set
            environment["LD_LIBRARY_PATH"] = self._build_llama_cpp("ggml-cpu", native=False)

        def convert(target: Path) -> None:
            script = self.source / "vendor/llama.cpp/convert_hf_to_gguf.py"
            flags = ["--outtype=bf16", "--outfile", target]
            if b'"qwen3_5' in (self.checkpoint / "config.json").read_bytes():
                flags.append("--no-mtp")  # no engine speculates here
            self._run(self.python, script, self.checkpoint, *flags)

        def quantize(target: Path) -> None:
            command = [self.python, "-m", "benchmarks.llama_cpp_engine"]
            self._run(*command, bf16, target, kind, **environment)

        model, kind = self.checkpoint, GGUF_TYPES.get(precision, precision)
        if model.is_dir():
            model = bf16 = _made(self.converted / "bf16.gguf", convert)
            model = bf16 if kind == "bf16" else _made(self.converted / f"{kind}.gguf", quantize)
        return Launch(self.python, str(model), {"avx2": avx2}, environment)

    def _install_packages(self) -> None:
        record, wanted = self.folder / "env/installed.txt", " ".join([TORCH, *PACKAGES])
        if record.exists() and record.read_text() == wanted:
            return
        print(f"Installing {wanted} in {record.parent}", flush=True)
        self._run(sys.executable, "-m", "venv", record.parent)
        pip = [self.python, "-m", "pip"]
        self._run(*pip, "install", TORCH)  # first, or another package picks the newest torch
        self._run(*pip, "install", TORCH, *PACKAGES)
        self._run(*pip, "uninstall", "--yes", *UNWANTED)
        record.write_text(wanted)

    def _fetch_llama_cpp(self, target: Path) -> None:
        only_source = ["--no-deps", "--no-binary", "llama-cpp-python", "--dest", self.folder]
        package = f"llama-cpp-python=={LLAMA_CPP_PYTHON}"
        self._run(self.python, "-m", "pip", "download", *only_source, package)
        archive = self.folder / f"{self.source.name}.tar.gz"
        target.mkdir()
        self._run("tar", "-xf", archive, "--strip-components=1", "-C", target)
        archive.unlink()

    def _build_llama_cpp(self, target: str, native: bool) -> str:
        """The libraries' folder. Without GGML_NATIVE, the build stops at AVX2, FMA and F16C."""
        build = self.source / ("build-native" if native else "build-avx2")
        if not (build / "complete").exists():
            print(f"Building llama.cpp in {build}", flush=True)
            flags = ["-DCMAKE_BUILD_TYPE=Release", f"-DGGML_NATIVE={'ON' if native else 'OFF'}"]
            if not native:  # the default, except where SOURCE_DATE_EPOCH is set
                flags += [f"-DGGML_{extension}=ON" for extension in HASWELL]
            for part in ("COMMON", "TESTS", "TOOLS", "EXAMPLES", "SERVER", "APP"):
                flags.append(f"-DLLAMA_BUILD_{part}=OFF")
            self._run("cmake", "-S", self.source / "vendor/llama.cpp", "-B", build, *flags)
            jobs = os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL", len(os.sched_getaffinity(0)))
            self._run("cmake", "--build", build, "--target", target, "--parallel", jobs)
            (build / "complete").touch()
        return str(build / "bin")

    def _run(self, *command: object, **variables: str) -> None:
        words, log = list(map(str, command)), self.folder / "install.log"
        if not shutil.which(words[0]):
            raise BenchmarkError(f"Setting up the peers needs {words[0]}. Install it.")
        environment = os.environ | NO_USAGE_REPORTS | variables
        with log.open("a") as output:
            done = subprocess.run(words, cwd=ROOT, env=environment, stdout=output, stderr=output)
        if done.returncode:
            raise BenchmarkError(f"This failed: {' '.join(words)}\n{end_of_log(log)}")


def _made(target: Path, make: Callable[[Path], None]) -> Path:
    """Make a file or folder under another name first, so that half a result is never used."""
    if not target.exists():
        print(f"Making {target}", flush=True)
        partial = target.with_name(f"partial-{target.name}")
        shutil.rmtree(partial, ignore_errors=True)
        make(partial)
        partial.rename(target)
    return target
