"""Compiles a file of csrc/cuda with NVRTC, and launches its kernels on torch's current stream.

Both use NVIDIA's cuda-bindings. That package and NVRTC come with every CUDA build of torch.
"""

from __future__ import annotations

import ctypes
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from cuda.bindings import driver, nvrtc

from minivllm.paths import CUDA_SOURCES
from minivllm.protocol.errors import ConfigError


class Binary(NamedTuple):
    cubin: bytes
    log: str  # ptxas's report of each kernel's registers, spills and shared memory


def compile_source(name: str, defines: Mapping[str, object], capability: int) -> Binary:
    """Compile to a cubin for one compute capability. This needs no GPU and no driver."""
    try:
        major, minor = _checked(*nvrtc.nvrtcVersion())
    except (RuntimeError, OSError) as error:
        raise ConfigError(
            "--attention-backend cuda needs the NVRTC library, which comes with CUDA builds of "
            f"torch, but it did not load: {error}. Pass --attention-backend triton."
        ) from error
    if capability not in _checked(*nvrtc.nvrtcGetSupportedArchs())[0]:
        raise ConfigError(
            f"NVRTC {major}.{minor} cannot compile for this GPU (sm_{capability}). Install a "
            "build of torch that supports the GPU, or pass --attention-backend triton."
        )
    if not (folder := CUDA_SOURCES).is_dir():
        raise ConfigError(f"The CUDA sources are missing from {folder}. Reinstall minivllm.")
    options = [f"--gpu-architecture=sm_{capability}", "--std=c++17", "--ptxas-options=--verbose"]
    options += [f"--include-path={folder}", *(f"-D{k}={v}" for k, v in defines.items())]
    source = (folder / name).read_bytes()
    (program,) = _checked(*nvrtc.nvrtcCreateProgram(source, name.encode(), 0, [], []))
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
        log = _read(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
        text = log.rstrip(b"\0").decode(errors="replace")
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise RuntimeError(f"NVRTC {major}.{minor} could not compile {name}:\n{text}")
        return Binary(_read(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), text)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


class Module:
    """A cubin's kernels, loaded in torch's CUDA context. Each takes one struct, by value."""

    def __init__(self, cubin: bytes, kernels: Sequence[str], device: torch.device) -> None:
        self._device = device
        index = _device_index(device)
        _checked(*driver.cuInit(0))
        (handle,) = _checked(*driver.cuDeviceGet(index))
        (self._context,) = _checked(*driver.cuDevicePrimaryCtxRetain(handle))
        with self._in_context():
            (module,) = _checked(*driver.cuModuleLoadData(cubin))
            # Look up all kernels now: a lookup loads the kernel, which graph capture forbids.
            self._kernels = {
                name: _checked(*driver.cuModuleGetFunction(module, name.encode()))[0]
                for name in kernels
            }

    def launch(
        self, kernel: str, grid: tuple[int, int, int], threads: int, arguments: ctypes.Structure
    ) -> None:
        """`arguments` is copied before this returns, even during CUDA graph capture."""
        stream = torch.cuda.current_stream(self._device).cuda_stream
        parameters = ((arguments,), (None,))  # ctypes Structure arguments need no explicit type
        with self._in_context():
            function = self._kernels[kernel]
            _checked(
                *driver.cuLaunchKernel(function, *grid, threads, 1, 1, 0, stream, parameters, 0)
            )

    @contextmanager
    def _in_context(self) -> Iterator[None]:
        """Make the CUDA context current: a thread has none until torch happens to set it."""
        _checked(*driver.cuCtxPushCurrent(self._context))
        try:
            yield
        finally:
            driver.cuCtxPopCurrent()


def _device_index(device: torch.device) -> int:
    if device.type != "cuda":
        raise ConfigError(
            f"--attention-backend cuda runs only on a CUDA device, not on {device.type}. "
            "Leave the flag out."
        )
    return torch.cuda.current_device() if device.index is None else device.index


def _checked(status: Any, *results: Any) -> tuple[Any, ...]:
    """Unpack the (status, *results) of a cuda-bindings call. Raises unless the status is 0."""
    if status != 0:
        raise RuntimeError(f"A CUDA call failed with {status.name}")
    return results


def _read(program: Any, get_size: Any, get_bytes: Any) -> bytes:
    buffer = bytearray(*_checked(*get_size(program)))
    _checked(*get_bytes(program, buffer))
    return bytes(buffer)
