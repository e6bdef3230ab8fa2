"""Measure quantized weights against bf16: whole models with random weights, or single products.

The model has the shapes of SmolLM2-1.7B on a CPU, and of Llama-3.1-8B on a GPU.
"""

from __future__ import annotations

import argparse
import itertools
import json
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

from benchmarks.compare import positive
from benchmarks.report import markdown
from benchmarks.scaling import time_workload
from benchmarks.worker import BenchmarkError, exit_status
from benchmarks.workloads import Workload
from minivllm.kernels.quantized import QuantizedRows
from minivllm.kernels.scheme import Scheme
from minivllm.tools.check_gpu.plan import LLAMA

SMOLLM = LLAMA | {"vocab_size": 49152, "hidden_size": 2048, "intermediate_size": 8192}
SMOLLM |= {"num_hidden_layers": 24, "num_key_value_heads": 32, "head_dim": 64}
CONFIGS = {"cuda": LLAMA, "cpu": SMOLLM | {"tie_word_embeddings": True}}
_INT8 = {"num_bits": 8, "type": "int", "strategy": "channel"}
FORMATS: dict[str, dict[str, Any]] = {
    "w4a16": {"quant_method": "awq", "group_size": 128},
    "w8a8": {
        "quant_method": "compressed-tensors",
        "format": "int-quantized",
        "ignore": ["lm_head"],
        "config_groups": {
            "all": {"targets": ["Linear"], "weights": _INT8, "input_activations": _INT8}
        },
    },
    "fp8": {"quant_method": "fp8"},
    "fp8-block": {"quant_method": "fp8", "weight_block_size": [128, 128]},
}
WORKLOADS = {
    "cuda": [Workload(1, 16, 128), Workload(32, 16, 128), Workload(1, 2000, 1)],
    "cpu": [Workload(1, 4, 17), Workload(8, 4, 5), Workload(1, 64, 1)],
}


def load(args: argparse.Namespace, name: str) -> Any:
    from minivllm import LLM

    config = CONFIGS[args.device] | {"dtype": "bfloat16", "quantization_config": FORMATS.get(name)}
    config |= {"num_hidden_layers": args.layers} if args.layers else {}
    options: Any = {"max_model_len": 2048, "max_num_seqs": 32, "kv_cache_memory_bytes": 1 << 30}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        return LLM(
            folder, device=args.device, load_format="dummy", skip_tokenizer_init=True, **options
        )


def models(args: argparse.Namespace) -> list[list[str]]:
    """The models take turns, so that a busy spell of the machine slows them alike."""
    llms = {name: load(args, name) for name in ["bf16", *args.formats]}
    rows = [["Median tokens/s", *llms]]
    for workload in WORKLOADS[args.device]:
        rates: dict[str, list[float]] = {name: [] for name in llms}
        decoded = workload.requests * (workload.output_len - 1)
        for _, name in itertools.product(range(args.repeats), llms):
            whole, decoding = time_workload(llms[name], workload)
            rates[name].append(decoded / decoding if decoded else workload.input_len / whole)
        base, *others = map(statistics.median, rates.values())
        label = (
            f"Decode, batch {workload.requests}" if decoded else f"Prefill of {workload.input_len}"
        )
        rows.append([label, f"{base:,.1f}", *(f"{x:,.1f} ({x / base:.2f}×)" for x in others)])
    return rows


def products(args: argparse.Namespace) -> list[list[str]]:
    from minivllm.kernels.triton.backend import TritonKernels
    from minivllm.loading.quantized.formats import FORMATS as READERS
    from minivllm.worker.gpu.cuda_device import CudaDevice

    if args.device != "cuda":
        raise BenchmarkError("--products is for a GPU. Leave it out.")
    gpu = CudaDevice()
    kernels = TritonKernels(gpu.device, torch.bfloat16, gpu.spec)
    readers = [READERS[FORMATS[n]["quant_method"]](FORMATS[n])("", "Linear") for n in args.formats]
    schemes = [None, *(reader.scheme for reader in readers if reader)]
    rows = [["Microseconds", "bf16", *args.formats]]
    shapes = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)]
    for tokens, shape in itertools.product([1, 32, 128, 2048], shapes):
        base, *others = (time_product(kernels, scheme, shape, tokens) for scheme in schemes)
        label = f"{tokens:,} tokens, {shape[1]:,} to {shape[0]:,}"
        rows.append([label, f"{base:,.1f}", *(f"{x:,.1f} ({base / x:.2f}×)" for x in others)])
    return rows


def time_product(kernels: Any, scheme: Scheme | None, shape: tuple[int, int], tokens: int) -> float:
    """Microseconds, in a graph over so many copies of the matrix that none stays in the cache."""
    from triton.testing import do_bench_cudagraph

    weight = torch.randn(shape, dtype=kernels.dtype, device=kernels.device)
    matrices = [kernels.new_matrix(*shape, scheme)]
    matrices += [
        kernels.new_matrix(*shape, scheme) for _ in range((200 << 20) // matrices[0].data.nbytes)
    ]
    if scheme:
        kernels.write_quantized(matrices[0], 0, QuantizedRows.quantize(weight, scheme))
    for matrix in matrices:
        matrix.data.copy_(matrices[0].data if scheme else weight)
    x = weight[:tokens]

    def multiply() -> None:
        for matrix in matrices:
            kernels.linear(x, matrix)

    return 1000 * do_bench_cudagraph(multiply, rep=3, return_mode="median") / len(matrices)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quantized", description=__doc__)
    add, device = parser.add_argument, "cuda" if torch.cuda.is_available() else "cpu"
    add("--device", choices=list(CONFIGS), default=device, help="default: %(default)s")
    add("--formats", nargs="+", choices=list(FORMATS), default=["w4a16"], help="default: w4a16")
    add("--products", action="store_true", help="time the products of a layer, on a GPU")
    add("--layers", type=positive, help="default: all of the model's")
    add("--repeats", type=positive, default=5, help="default: 5")
    args = parser.parse_args(argv)
    return exit_status(lambda: print(markdown((products if args.products else models)(args))))


if __name__ == "__main__":
    sys.exit(main())
