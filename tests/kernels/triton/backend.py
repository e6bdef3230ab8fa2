"""TritonKernels on the card if there is one, and otherwise in the interpreter."""

import inspect
from dataclasses import replace

import pytest
import torch

from minivllm.kernels.gpu import GPUS
from minivllm.kernels.reference import Kernels

pytest.importorskip("triton")

from minivllm.kernels.triton.backend import TritonKernels

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def triton_kernels(dtype=torch.float32, *, capability=90, num_sms=8, **options):
    """`num_sms` decides how far KV is split. A real card keeps its own tiles."""
    if DEVICE.type == "cuda":
        major, minor = torch.cuda.get_device_capability()
        capability = major * 10 + minor
    gpu = replace(GPUS.get(capability, GPUS[86]), capability=capability, num_sms=num_sms)
    return TritonKernels(DEVICE, dtype, gpu, **options)


def reference(dtype=torch.float32):
    return Kernels(torch.device("cpu"), dtype)


def plant(monkeypatch, folder, module, name, right, wrong):
    """Replace a kernel of `module` by one whose source has `wrong` in place of `right`."""
    kernel = getattr(module, name)
    source = inspect.getsource(kernel.fn)
    assert right in source
    path = folder / f"{name}.py"
    path.write_text(source.replace(right, wrong))
    monkeypatch.setattr(module, name, kernel)  # which puts it back afterwards
    exec(compile(path.read_text(), str(path), "exec"), vars(module))
