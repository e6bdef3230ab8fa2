"""A stand-in for the CUDA driver, which runs each launch in main.cpp under a sanitizer.

All of the product runs, up to and including its calls of cuLaunchKernel.
"""

import ctypes
import functools
import os
import shutil
import struct
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from minivllm.kernels.cuda import attention, nvrtc

SANITIZERS = {"address": "address,undefined", "thread": "thread"}
STREAM = 0x57EA


class KernelFault(Exception):
    """The emulator stopped, with a sanitizer's report."""


class Emulator:
    """Has the driver functions that the product calls, with the signatures of cuda-bindings."""

    def __init__(self, monkeypatch, folder, sanitizer, edit=None):
        """`edit` is (old, new): a fault to plant in the kernel's source."""
        if not shutil.which("g++"):
            pytest.skip("the emulator needs g++")
        self.launches = []  # (kernel, grid)
        self._folder, self._sanitizer = folder, sanitizer
        self._contexts, self._tensors = [], {}
        shutil.copytree(nvrtc.CUDA_SOURCES, folder, dirs_exist_ok=True)
        self._source = folder / "paged_attention.cu"
        if edit:
            text = self._source.read_text()
            assert text.count(edit[0]) == 1
            self._source.write_text(text.replace(*edit))

        def data_ptr(tensor):
            address = torch._C.TensorBase.data_ptr(tensor)
            self._tensors[address] = tensor
            return address

        def new_empty(tensor, *args, **kwargs):  # so that whatever no thread writes shows
            made = torch._C.TensorBase.new_empty(tensor, *args, **kwargs)
            return made.fill_(torch.nan) if made.is_floating_point() else made

        stream = SimpleNamespace(cuda_stream=STREAM)
        monkeypatch.setattr(torch.Tensor, "data_ptr", data_ptr, raising=False)
        monkeypatch.setattr(torch.Tensor, "new_empty", new_empty, raising=False)
        monkeypatch.setattr(torch.cuda, "current_stream", lambda device: stream)
        monkeypatch.setattr(nvrtc, "driver", self)
        monkeypatch.setattr(nvrtc, "_device_index", lambda device: 0)
        monkeypatch.setattr(attention, "compile_source", self._compile)
        monkeypatch.setattr(attention, "load", functools.cache(attention.load.__wrapped__))

    def _compile(self, name, defines, capability):
        program = self._folder / "-".join(map(str, defines.values()))
        defines = defines | {
            "KERNEL_SOURCE": f'"{self._folder / name}"',
            "KERNEL_NAMES": ",".join(attention.KERNELS),
        }
        command = ["g++", "-std=c++17", "-O0", "-g1", "-pthread", "-fno-sanitize-recover=all"]
        command += [f"-fsanitize={SANITIZERS[self._sanitizer]}", "-o", program]
        command += [f"-D{name}={value}" for name, value in defines.items()]
        subprocess.run([*command, Path(__file__).with_name("main.cpp")], check=True)
        return nvrtc.Binary(bytes(program), "")

    def cuInit(self, flags):
        return (0,)

    def cuDeviceGet(self, ordinal):
        return 0, ordinal

    def cuDevicePrimaryCtxRetain(self, device):
        return 0, "primary"

    def cuCtxPushCurrent(self, context):
        self._contexts.append(context)
        return (0,)

    def cuCtxPopCurrent(self):
        return 0, self._contexts.pop()

    def cuModuleLoadData(self, image):
        assert self._contexts == ["primary"]
        return 0, image

    def cuModuleGetFunction(self, module, name):
        return 0, (module, name.decode())

    def cuLaunchKernel(self, function, x, y, z, tx, ty, tz, shared, stream, parameters, extra):
        assert self._contexts == ["primary"]
        assert (ty, tz, shared, stream, extra) == (1, 1, 0, STREAM, 0)
        assert min(x, y, z) >= 1
        assert max(y, z) <= 65535
        (program, kernel), ((arguments,), (kind,)) = function, parameters
        assert kind is None
        self.launches.append((kernel, (x, y, z)))

        buffers = []  # (offset of the field, address, bytes up to the tensor's last element)
        for field, kind in arguments._fields_:
            if kind is ctypes.c_void_p and (address := getattr(arguments, field)):
                tensor = self._tensors[address]
                last = sum((n - 1) * s for n, s in zip(tensor.shape, tensor.stride(), strict=True))
                offset = getattr(type(arguments), field).offset
                buffers.append((offset, address, (last + 1) * tensor.element_size()))
        header = attention.KERNELS.index(kernel), x, y, z, tx, ctypes.sizeof(arguments)
        message = [struct.pack("7q", *header, len(buffers)), bytes(arguments)]
        for offset, address, size in buffers:
            message += [struct.pack("2q", offset, size), ctypes.string_at(address, size)]
        # Older sanitizers cannot place their shadow memory under the newest kernels' ASLR.
        no_aslr = ["setarch", "-R"] if _can_turn_off_aslr() else []
        options = {"TSAN_OPTIONS": "halt_on_error=1", "ASAN_OPTIONS": "detect_leaks=0"}
        done = subprocess.run(
            [*no_aslr, program],
            input=b"".join(message),
            capture_output=True,
            env=os.environ | options,
        )
        if done.returncode:
            raise KernelFault(done.stderr.decode())
        memory = done.stdout
        for _, address, size in buffers:
            ctypes.memmove(address, memory, size)
            memory = memory[size:]
        return (0,)


@functools.cache
def _can_turn_off_aslr():
    command = ["setarch", "-R", "true"]
    return (
        bool(shutil.which("setarch"))
        and not subprocess.run(command, capture_output=True).returncode
    )
