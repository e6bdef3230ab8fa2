"""The best rate that this machine allows on a workload, from roofline.cpp and a model's config.

A step takes at least its bytes over the bandwidth, and at least its operations over the peak rate.
"""

from __future__ import annotations

import json
import os
import platform
import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.worker import BenchmarkError
from benchmarks.workloads import Workload

GGUF_QUANTS = "Q4_0 Q4_K_S Q4_K_M IQ4_XS IQ4_NL Q5_0 Q5_1 Q5_K_S Q5_K_M Q6_K Q8_0".split()  # noqa: SIM905
# Scales and the wider matrices of a mix are left out, so the ceilings are upper bounds.
WEIGHT_BYTES = {"bf16": 2, "int8": 1, "int4": 0.5}
WEIGHT_BYTES |= {name: int(name.lstrip("IQ")[0]) / 8 for name in GGUF_QUANTS}


def ceiling(
    workload: Workload,
    config: dict[str, Any],
    machine: dict[str, Any],
    precision: str,
    kv_bytes: int = 2,
) -> float | None:
    """In the workload's tokens per second. None if the peak rate is unknown."""
    seconds = least_seconds(workload, config, machine, precision, kv_bytes)
    return seconds and workload.rated_tokens / seconds


def least_seconds(
    workload: Workload,
    config: dict[str, Any],
    machine: dict[str, Any],
    precision: str,
    kv_bytes: int = 2,
) -> float | None:
    """The sum of the floors of the workload's steps."""
    float_rate = 1e9 * max(machine.get("bf16_gop_s", 0), machine.get("fp32_gop_s", 0))
    if not float_rate:
        return None
    weight_rate = float_rate
    if precision != "bf16":
        kind = "int8" if WEIGHT_BYTES[precision] == 1 else "int4"
        integer_rate = machine.get(f"{kind}_gop_s", machine.get("int8_gop_s", 0))
        weight_rate = max(float_rate, 1e9 * integer_rate)
    attention_rate = float_rate
    if kv_bytes == 1:
        attention_rate = max(
            float_rate, 1e9 * machine.get("int4_gop_s", machine.get("int8_gop_s", 0))
        )
    layers, attention = _attention_layers(config), _attention(config)
    layer_weights, logit_weights = count_weights(config, tokens=1)

    def step(requests: int, new: int, own: int, shared: int) -> float:
        """Each request computes `new` tokens, after a `shared` prefix and `own` cached ones."""
        weight_ops = 2 * requests * (new * layer_weights + logit_weights)
        attended = requests * new * (shared + own + (new + 1) / 2)
        arithmetic = (
            weight_ops / weight_rate + 2 * layers * attention.products * attended / attention_rate
        )
        read = sum(count_weights(config, requests * new)) * WEIGHT_BYTES[precision]
        read += (shared + requests * own) * layers * attention.cached * kv_bytes
        return max(arithmetic, read / (1e9 * machine["read_gb_s"]))

    requests, prefix_len, input_len = workload.requests, workload.prefix_len, workload.input_len
    seconds = step(1, prefix_len, 0, 0) if prefix_len and workload.times_prefix else 0.0
    seconds += step(requests, input_len, 0, prefix_len)
    for generated in range(workload.output_len - 1):
        seconds += step(requests, 1, input_len + generated, prefix_len)
    return seconds


def count_weights(config: dict[str, Any], tokens: int) -> tuple[float, int]:
    """Those of the layers that a step of so many tokens uses, and those of the logits.

    Each token chooses among a layer's experts at random.
    A recurrent layer counts with its projections alone.
    """
    hidden, inner = config["hidden_size"], config.get("moe_intermediate_size")
    mlp = 3 * (inner or config["intermediate_size"])
    if (
        experts := config.get("num_experts")
        or config.get("num_local_experts")
        or config.get("n_routed_experts")
    ):
        used = 1 - (1 - config["num_experts_per_tok"] / experts) ** tokens
        mlp = experts * (used * mlp + 1)  # with the router
        mlp += 3 * config.get("shared_expert_intermediate_size", 0)
        mlp += 3 * config.get("n_shared_experts", 0) * (inner or 0)
    layers, attending = config["num_hidden_layers"], _attention_layers(config)
    attention, dense = _attention(config), config.get("first_k_dense_replace", 0)
    width = (layers - dense) * mlp + dense * 3 * config.get("intermediate_size", 0)
    if attending < layers:  # Gated DeltaNet's q, k, v, z and output, and the attention's gate
        keys = config["linear_num_key_heads"] * config["linear_key_head_dim"]
        values = config["linear_num_value_heads"] * config["linear_value_head_dim"]
        width += (layers - attending) * (2 * keys + 3 * values)
        width += attending * attention.products // 2
    return hidden * width + attending * attention.weights, hidden * config["vocab_size"]


def _attention_layers(config: dict[str, Any]) -> int:
    return config["num_hidden_layers"] // config.get("full_attention_interval", 1)


class _Attention(NamedTuple):
    weights: int  # of one layer's projections
    products: int  # multiplications for one query token and one key
    cached: int  # elements for one token


def _attention(config: dict[str, Any]) -> _Attention:
    """Latent attention gets the best of its two forms: the least arithmetic and cache."""
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    if latent := config.get("kv_lora_rank"):
        nope, rotary, value = (config[f"{k}_head_dim"] for k in ("qk_nope", "qk_rope", "v"))
        q_size, rank = heads * (nope + rotary), config["q_lora_rank"]
        weights = rank * (hidden + q_size) if rank else hidden * q_size
        weights += hidden * (latent + rotary + heads * value) + latent * heads * (nope + value)
        return _Attention(weights, q_size + heads * value, latent + rotary)
    head_dim = config.get("head_dim") or hidden // heads
    q_size, kv_size = heads * head_dim, (config.get("num_key_value_heads") or heads) * head_dim
    return _Attention(2 * hidden * (q_size + kv_size), 2 * q_size, 2 * kv_size)


def measure_machine(avx2: bool) -> dict[str, Any]:
    """The processor's name, its read bandwidth and its peak rates, with AVX2 alone if asked."""
    machine = _roofline("-march=native")
    if avx2:
        machine = _roofline("-march=haswell") | {"read_gb_s": machine["read_gb_s"]}
    return {"processor": _processor(), **machine}


def _roofline(target: str) -> dict[str, Any]:
    compiler = os.environ.get("CXX", "c++")
    with tempfile.TemporaryDirectory() as folder:
        source, program = Path(__file__).with_name("roofline.cpp"), Path(folder, "roofline")
        try:
            subprocess.run([compiler, "-O2", target, "-fopenmp", source, "-o", program], check=True)
            return json.loads(subprocess.check_output([program]))
        except (OSError, subprocess.CalledProcessError) as error:
            raise BenchmarkError(
                f"Cannot measure the machine, which needs a C++ compiler with OpenMP: {error}"
            ) from error


def _processor() -> str:
    """Virtual machines give vague names, which the family and model numbers pin down."""
    fields = dict(re.findall(r"^(.+?)\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
    if "cpu family" not in fields:
        return platform.machine()
    return f"{fields['model name']} (family {fields['cpu family']}, model {fields['model']})"
