"""Every Triton kernel compiles for every card, with no GPU: see triton_compile.py."""

import functools
import json
import os
import re
import subprocess
import sys

import pytest

from minivllm.kernels.gpu import GPUS
from tests import ROOT
from tests.loading.quantized.matrices import BLOCK_SCHEMES

pytest.importorskip("triton")

SIZES = [64, 128, 256]
CASES = ["layers", "experts", "latent", "lora", "mamba", "qwen4", "recurrent", "sampling"]
CASES += ["humming", *(f"attention,{size}" for size in SIZES)]
CASES += ["quantized,int4,128,1+300", "quantized,int8,0,40,bfloat16,rounds"]
CASES += ["blocks,5,1+300,bfloat16,embedding", "blocks,7,1", "blocks,9,3,bfloat16,experts"]
CASES += ["experts,bfloat16,2048x768x128x8,int4,128,ordered,few"]
CASES += ["experts,bfloat16,2880x2880x32x4,,0,clamped_swiglu,grouped,few"]
CASES += ["experts,bfloat16,2048x768x128x8,,0,lora,few"]
# Each of these on one card, and all of them on all cards in the full test.
EXTRA_CASES = {
    80: ["attention,128,bfloat16,fp8"],
    86: ["attention,256,bfloat16,invariant"],
    89: ["attention,128,float16,fp8,capped"],
    90: ["attention,128,bfloat16,invariant", "cascade,128", "quantized,fp8,128,40,bfloat16,rounds"],
    100: ["attention,64,float32,fp8_e5m2"],
    120: ["attention,128,bfloat16,fp8,kv-scales", "quantized,fp8,128,40,bfloat16,rounds"],
}
VARIANTS = ["float16,capped", "bfloat16,fp8", "float16,fp8_e5m2", "bfloat16,invariant"]
FULL_CASES = [
    *["lora,float16,576,1536,64", "lora,float32,1024,3072,8"],
    *(f"attention,{size},{variant}" for size in SIZES for variant in VARIANTS),
    *["attention,64,float32", "attention,128,float32"],  # at 256 it spills 8 bytes on sm_80
    *["attention,32,bfloat16,non-causal,group=1", "attention,64,bfloat16,non-causal,invariant"],
    "attention,64,bfloat16,non-causal,biased,group=1",
    *(f"cascade,{size},bfloat16,mixed" for size in SIZES),
    *(f"attention,{size},bfloat16,fp8,kv-scales" for size in SIZES),
    "cascade,128,float16,fp8",
    *["attention,80,bfloat16,group=7", "attention,512,bfloat16,group=1"],
    *["layers,float16,1024,3072", "layers,float32,8192,28672", "sampling,50257"],
    *(
        f"quantized,{scheme},1+20+40+300,{variant}"
        for scheme in ["int4,32", "int4,128", "int4,0", "int8,128", "int8,0", "fp8,128", "fp8,0"]
        for variant in ["float16", "bfloat16,invariant", "float32"]
    ),
    *(f"quantized,{scheme},1+40,bfloat16,rounds" for scheme in ["int8,128", "fp8,128", "fp8,0"]),
    *[f"experts,float16,4096x14336x8x2,{scheme}" for scheme in (",0", "int4,32", "int8,0")],
    *[f"experts,bfloat16,2048x768x128x8,{scheme}" for scheme in ("int4,128", "fp8,128", "fp8,0")],
    *[f"experts,bfloat16,2048x768x128x8,{scheme},invariant" for scheme in (",0", "int4,64")],
    *(
        f"blocks,{index},{variant}"
        for index in range(len(BLOCK_SCHEMES))
        for variant in ["1+20+40+300,bfloat16,embedding", "3+600,bfloat16,experts", "1,float16"]
    ),
    *(f"blocks,{index},1,{mode}" for index in (4, 7) for mode in ("float32", "float16,invariant")),
    *[f"experts,bfloat16,2048x768x128x8,{scheme},lora" for scheme in (",0", "int4,128")],
    "experts,float32",
    "qwen4,float16,invariant",
    *[
        "latent,20,512,float16,invariant",
        "latent,20,512,bfloat16,fp8",
        "latent,32,256,bfloat16,scaled",
    ],
    *[f"attention,64,bfloat16,sinks,group=8{mode}" for mode in ("", ",invariant")],
    *[
        "recurrent,float16,16x16x128x128x4,0",
        "recurrent,float32",
        "mamba,float16,8x128x256x80x4,0",
        "mamba,float32",
        "recurrent,bfloat16,2x6x128x128x4",
    ],
    *[f"experts,bfloat16,2880x2880x256x8,,0,{kind},grouped" for kind in ("gelu_tanh", "relu2")],
    "experts,bfloat16,2880x2880x32x4,,0,clamped_swiglu",
]


def compile_for(capability, cases, **variables):
    environment = {name: x for name, x in os.environ.items() if name != "TRITON_INTERPRET"}
    environment |= variables
    command = [sys.executable, "-m", "tests.kernels.triton.compiler", str(capability), *cases]
    result = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    return [json.loads(line) for line in result.stdout.splitlines()]


def faults(reports, capability):
    found = []
    for report in reports:
        checks = {
            "spills registers": report["spilled"] > 0,
            "needs too much shared memory": report["shared"] > GPUS[capability].shared_memory,
            "has no matrix instructions": (
                report["kernel"]
                in ("_attention", "_linear", "_quantized_linear", "_grouped_linear")
                and not report["matrix"]
            ),
        }
        found += [(fault, report) for fault, holds in checks.items() if holds]
    return found


@functools.cache
def reports(capability):
    return compile_for(capability, CASES + EXTRA_CASES[capability])


def tiered(capability, *rest):
    """CI compiles for one generation of cards, and the full tier for the others."""
    return pytest.param(capability, *rest, marks=() if capability == 90 else pytest.mark.full)


@pytest.mark.slow
@pytest.mark.parametrize("capability", [tiered(c) for c in GPUS])
def test_every_kernel_fits_and_none_is_left_out(capability):
    assert faults(reports(capability), capability) == []
    sources = "".join(path.read_text() for path in ROOT.glob("minivllm/kernels/triton/*.py"))
    jitted = set(re.findall(r"@triton\.jit.*\ndef (\w+)", sources))
    launched = {name for name in jitted if re.search(rf"\b{name}\[", sources)}
    assert {report["kernel"] for report in reports(capability)} == (
        launched if capability == 90 else launched - {"_thin_linear", "_add_prefixes"}
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("capability", "best"), [tiered(90, "wgmma.mma_async"), tiered(100, "tcgen05.mma")]
)
def test_prefill_uses_the_newest_matrix_instructions(capability, best):
    for size in SIZES:
        found = [r for r in reports(capability) if r["case"] == f"attention,{size}"]
        short, long = sorted((r for r in found if r["matrix"]), key=lambda r: r["warps"])
        assert long["matrix"] == [best]
        assert short["async_loads"]
        assert long["async_loads"]


@pytest.mark.slow
def test_block_schemes_are_dequantized_in_registers():
    found = [r for r in reports(90) if r["case"].startswith("blocks") and r["matrix"]]
    assert len(found) == 4
    assert all(r["async_loads"] and not r["operands_via_shared"] for r in found)


@pytest.mark.full
def test_the_checks_catch_planted_faults():
    found = compile_for(86, ["attention,128,bfloat16,oversized"])
    assert [fault for fault, _ in faults(found, 86)] == [
        "spills registers",
        "needs too much shared memory",
    ]
    (norm,) = [r | {"kernel": "_attention"} for r in found if r["kernel"] == "_rms_norm"]
    assert faults([norm], 86) == [("has no matrix instructions", norm)]


@pytest.mark.full
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("capability", GPUS)
def test_every_variant_fits(capability):
    assert faults(compile_for(capability, FULL_CASES), capability) == []


@pytest.fixture(scope="module")
def newest_triton(tmp_path_factory):
    folder = tmp_path_factory.mktemp("triton")
    install = "-m", "pip", "install", "--quiet", "--no-deps", "--target", folder, "triton"
    subprocess.run([sys.executable, *install], check=True)
    return str(folder)


@pytest.mark.full
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("capability", GPUS)
def test_every_kernel_fits_on_the_newest_triton(newest_triton, capability):
    found = compile_for(capability, CASES + EXTRA_CASES[capability], PYTHONPATH=newest_triton)
    assert faults(found, capability) == []
