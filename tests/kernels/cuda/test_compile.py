"""The CUDA kernels through NVRTC, for every supported card, and the calls of the real bindings."""

import ctypes
import itertools
import re
import runpy
import shutil
from types import SimpleNamespace

import pytest
import torch

from tests import ROOT

pytest.importorskip("cuda.bindings", reason="needs cuda-bindings")

from cuda.bindings import driver

from minivllm import ConfigError
from minivllm.kernels.cuda import nvrtc
from minivllm.kernels.cuda.attention import KERNELS, Variant
from minivllm.kernels.gpu import GPUS

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
LLAMA = Variant(BF16, BF16, head_dim=128, group_size=4, block_size=16, has_soft_cap=False)
# Each format and head size, with the most heads that a block takes, which need most registers.
HEAVY = [
    Variant(F16, F16, 64, 8, 16, True),
    Variant(BF16, E4M3, 128, 8, 16, False),
    Variant(F32, F32, 256, 8, 16, True),
]
TYPES = [(F32, F32), (F16, F16), (BF16, BF16), (BF16, E4M3), (F16, E5M2)]


def assert_fits(variant, capability):
    cubin, log = variant.compile(capability)
    assert cubin.startswith(b"\x7fELF")
    compiled = re.findall(rf"entry function '(\w+)' for 'sm_{capability}'", log)
    assert sorted(compiled) == sorted(KERNELS)
    local = re.findall(r"(\d+) bytes (?:stack frame|spill stores|spill loads)", log)
    assert local == ["0"] * 3 * len(KERNELS), f"{variant} spills:\n{log}"
    assert max(map(int, re.findall(r"(\d+) bytes smem", log))) <= 48 << 10  # without opting in


@pytest.mark.slow
@pytest.mark.parametrize("capability", GPUS)
def test_compiles_without_spills(capability):
    for variant in (LLAMA, *HEAVY):
        assert_fits(variant, capability)


@pytest.mark.full
@pytest.mark.parametrize("capability", GPUS)
@pytest.mark.parametrize("head_dim", [64, 128, 256])
def test_every_variant_compiles_without_spills(capability, head_dim):
    for types, group_size, has_soft_cap in itertools.product(TYPES, (4, 8), (False, True)):
        assert_fits(Variant(*types, head_dim, group_size, 16, has_soft_cap), capability)


@pytest.fixture
def edit_source(monkeypatch, tmp_path):
    def edit(old, new):
        shutil.copytree(nvrtc.CUDA_SOURCES, tmp_path, dirs_exist_ok=True)
        source = tmp_path / "paged_attention.cu"
        source.write_text(source.read_text().replace(old, new))
        monkeypatch.setattr(nvrtc, "CUDA_SOURCES", tmp_path)

    return edit


def test_a_planted_spill_is_caught(edit_source):
    edit_source("__launch_bounds__(THREADS)", "__launch_bounds__(THREADS, 8)")  # 64 registers
    with pytest.raises(AssertionError, match="spills"):
        assert_fits(LLAMA, 90)


def test_a_compile_error_shows_the_log(edit_source):
    edit_source("__syncthreads()", "no_such_function()")
    with pytest.raises(RuntimeError, match="no_such_function"):
        LLAMA.compile(90)


def test_a_card_that_nvrtc_does_not_know_is_refused():
    with pytest.raises(ConfigError, match=r"cannot compile for this GPU \(sm_990\)"):
        LLAMA.compile(990)


def test_sources_are_found_in_a_wheel_and_missed_with_a_reason(monkeypatch, tmp_path):
    package = tmp_path / "minivllm"
    (package / "csrc/cuda").mkdir(parents=True)
    paths = shutil.copy(ROOT / "minivllm/paths.py", package)
    assert runpy.run_path(paths)["CUDA_SOURCES"] == package / "csrc/cuda"
    monkeypatch.setattr(nvrtc, "CUDA_SOURCES", tmp_path / "absent")
    with pytest.raises(ConfigError, match="CUDA sources are missing"):
        nvrtc.compile_source("attention.cu", {}, 80)


@pytest.mark.skipif(shutil.which("nvidia-smi") is not None, reason="needs no driver to be there")
def test_the_real_bindings_take_the_arguments_of_a_launch(monkeypatch):
    """They convert every argument first, and only then fail to find the driver."""

    class Arguments(ctypes.Structure):
        _fields_ = (("x", ctypes.c_int),)

    calls = []

    class Driver:
        def __getattr__(self, name):
            def call(*args):
                with pytest.raises(RuntimeError, match=r"libcuda|driver"):
                    getattr(driver, name)(*args)
                calls.append(name)
                return driver.CUresult.CUDA_SUCCESS, handles.get(name)

            return call

    handles = {
        "cuDeviceGet": driver.CUdevice(0),
        "cuDevicePrimaryCtxRetain": driver.CUcontext(1),
        "cuModuleLoadData": driver.CUmodule(2),
        "cuModuleGetFunction": driver.CUfunction(3),
    }
    monkeypatch.setattr(nvrtc, "driver", Driver())
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: SimpleNamespace(cuda_stream=0))

    module = nvrtc.Module(b"cubin", ["kernel"], torch.device("cuda", 0))
    module.launch("kernel", (1, 2, 3), 128, Arguments(1))

    assert calls[-3:] == ["cuCtxPushCurrent", "cuLaunchKernel", "cuCtxPopCurrent"]
