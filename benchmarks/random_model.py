"""Write a checkpoint with random weights in the shapes of a published model, for timing only.

It has SmolLM2's tokenizer, which llama.cpp's converter accepts.
"""

from __future__ import annotations

import argparse
import json
import math
import random
import shutil
import sys
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from benchmarks.compare import find_checkpoint
from benchmarks.servers import TOKENIZER
from benchmarks.worker import BenchmarkError, exit_status
from minivllm import EngineArgs
from minivllm.loading.build import build_on_meta

_QWEN3_5 = {
    "dtype": "bfloat16",
    "vocab_size": 248320,
    "hidden_size": 2048,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "full_attention_interval": 4,
    "linear_num_key_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 8192,
    "eos_token_id": 2,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
        "mrope_section": [11, 11, 10],
    },
}
SHAPES: dict[str, dict[str, Any]] = {
    "qwen3.5-2b": _QWEN3_5
    | {
        "architectures": ["Qwen3_5ForCausalLM"],
        "model_type": "qwen3_5_text",
        "num_hidden_layers": 24,
        "intermediate_size": 6144,
        "num_attention_heads": 8,
        "linear_num_value_heads": 16,
        "tie_word_embeddings": True,
    },
    "qwen3.5-35b-a3b": _QWEN3_5
    | {
        "architectures": ["Qwen3_5MoeForCausalLM"],
        "model_type": "qwen3_5_moe_text",
        "num_hidden_layers": 4,  # of its 40
        "num_attention_heads": 16,
        "linear_num_value_heads": 32,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
    },
    "qwen3-30b-a3b": {
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "dtype": "bfloat16",
        "vocab_size": 151936,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_hidden_layers": 3,  # of its 48
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": True,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e6,
        "max_position_embeddings": 8192,
        "eos_token_id": 2,
    },
    "glm-4.7-flash": {
        "architectures": ["Glm4MoeLiteForCausalLM"],
        "model_type": "glm4_moe_lite",
        "dtype": "bfloat16",
        "vocab_size": 154880,
        "hidden_size": 2048,
        "intermediate_size": 10240,
        "num_hidden_layers": 5,  # of its 47
        "first_k_dense_replace": 1,
        "num_attention_heads": 20,
        "num_key_value_heads": 20,
        "q_lora_rank": 768,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 192,
        "qk_rope_head_dim": 64,
        "v_head_dim": 256,
        "n_routed_experts": 64,
        "n_shared_experts": 1,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 1536,
        "routed_scaling_factor": 1.8,
        "norm_topk_prob": True,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "max_position_embeddings": 8192,
        "eos_token_id": 2,
    },
}
POOL = 1 << 26  # every tensor is cut from this many random numbers, which is quicker


def write_model(config: dict[str, Any], folder: Path) -> None:
    if folder.exists():
        raise BenchmarkError(f"{folder} exists. Name a new folder.")
    tokenizer = find_checkpoint(TOKENIZER)
    folder.mkdir(parents=True)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(tokenizer / name, folder / name)
    (folder / "config.json").write_text(json.dumps(config, indent=1))
    model_config = EngineArgs(str(folder), load_format="dummy").create_engine_config().model_config
    pool, tensors = (0.02 * torch.randn(POOL)).bfloat16(), {}
    for name, weight in build_on_meta(model_config).weights().items():
        flat = torch.empty(math.prod(weight.shape), dtype=pool.dtype)
        for part in flat.split(POOL // 2):
            part.copy_(pool[random.randrange(POOL // 2) :][: len(part)])
        tensors[name] = flat.add_(weight.is_norm_weight).view(weight.shape)
    save_file(tensors, folder / "model.safetensors")


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.random_model", description=__doc__)
    parser.add_argument("shape", choices=list(SHAPES))
    parser.add_argument("folder", type=Path, help="a new folder, for benchmarks.compare's --model")
    args = parser.parse_args(argv)
    return exit_status(lambda: write_model(SHAPES[args.shape], args.folder))


if __name__ == "__main__":
    sys.exit(main())
