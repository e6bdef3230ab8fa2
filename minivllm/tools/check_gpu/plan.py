"""What check-gpu runs: its stages, the models' shapes, and the sizes of its sweeps."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple


class StageEntry(NamedTuple):
    function: str  # the stage's function, as module:name within check_gpu
    weight: int  # the stage's relative share of --time-limit
    is_default: bool = True
    package: str | None = None  # the optional library that it checks


STAGES = {
    "card": StageEntry("device:measure_ceilings", 30),
    "kernels": StageEntry("kernel_checks:check_kernels", 110),
    "quantized": StageEntry("quantized_checks:check_quantized", 150),
    "engine": StageEntry("engine_checks:check_engine", 100),
    "attention": StageEntry("attention_speed:measure_attention", 40),
    "llama": StageEntry("model_speed:measure_llama", 90),
    "24gb": StageEntry("model_speed:check_24_gb_gpu", 50),
    "qwen": StageEntry("model_speed:measure_qwen", 40),
    "experts": StageEntry("experts:check_experts", 150),
    "hybrid": StageEntry("hybrid:check_hybrids", 100),
    "lora": StageEntry("lora:check_lora", 100),
    "speculation": StageEntry("speculation:check_speculation", 100),
    "server": StageEntry("server:check_server", 120),
    # A library that compiles its kernels at first use has stages of its own.
    "torch-mm": StageEntry("matmul_libraries:check_torch", 100),
    "humming": StageEntry("matmul_libraries:check_humming", 150, package="humming"),
    "humming-fp8": StageEntry("matmul_libraries:check_humming_fp8", 150, package="humming"),
    "humming-moe": StageEntry("matmul_libraries:check_humming_experts", 150, package="humming"),
    "fla": StageEntry("fla_checks:check_fla", 150, package="fla"),
    "flashinfer": StageEntry("flashinfer_checks:check_flashinfer", 200, package="flashinfer"),
    "flashinfer-fp8": StageEntry("flashinfer_checks:check_fp8_cache", 120, package="flashinfer"),
    # NCCL comes after the other default stages, as a collective that hangs may block the GPU.
    "nccl": StageEntry("nccl:check_ranks", 150),
    "generations": StageEntry("generations:check_generations", 100, is_default=False),
    "tiles": StageEntry("attention_speed:sweep_tiles", 100, is_default=False),
    # The sanitizer stage repeats the kernel checks under NVIDIA's compute-sanitizer.
    "sanitizer": StageEntry("kernel_checks:check_kernels", 150, is_default=False),
}

LLAMA = {  # the config.json of Llama-3.1-8B
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
    "rope_parameters": {
        "rope_type": "llama3",
        "rope_theta": 500000.0,
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
}
QWEN = {  # the config.json of Qwen3-0.6B
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "vocab_size": 151936,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40960,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": True,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1000000.0},
}
EXPERTS = QWEN | {  # the shapes of Qwen3-30B-A3B
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
    "tie_word_embeddings": False,
}
DELTA_NET = {  # a Qwen3.5 text model of 0.75B parameters
    "architectures": ["Qwen3_5ForCausalLM"],
    "model_type": "qwen3_5_text",
    "vocab_size": 248320,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 6,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "max_position_embeddings": 40960,
    "tie_word_embeddings": True,
}
MAMBA = {  # a small Nemotron-H: a Mamba-2 layer, attention and an MLP
    "architectures": ["NemotronHForCausalLM"],
    "model_type": "nemotron_h",
    "vocab_size": 16384,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 3,
    "hybrid_override_pattern": "M*-",
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "mamba_num_heads": 32,
    "mamba_head_dim": 64,
    "ssm_state_size": 128,
    "n_groups": 8,
    "chunk_size": 16,
    "max_position_embeddings": 4096,
}
_TINY = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "max_position_embeddings": 64,
}
_TINY_EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_TINY_DELTA_NET = {
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 1,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}
_TINY_MAMBA = {
    "num_hidden_layers": 2,
    "hybrid_override_pattern": "M*",
    "mamba_num_heads": 2,
    "mamba_head_dim": 16,
    "ssm_state_size": 16,
    "n_groups": 1,
}
_DECODES = ((1, 128), (1, 4096), (1, 32768), (32, 1024), (32, 8192), (256, 128), (256, 2048))


@dataclass(frozen=True)
class Plan:
    """The defaults are the plan that runs without --long or --rehearse."""

    llama: dict[str, Any]  # the fields of the test model's config.json
    qwen: dict[str, Any]
    experts: dict[str, Any]
    delta_net: dict[str, Any]
    mamba: dict[str, Any]
    copy_bytes: int = 1 << 30  # the bandwidth test copies several times any GPU's L2 cache
    matmul_size: int = 8192
    timed_seconds: float = 0.02  # the minimum GPU work that is queued for one timing
    # Checks
    contexts: Sequence[int] = (9000, 1, 517, 16, 2049)  # context lengths in a kernel check
    far_element: int = 1 << 31  # a cache index that 32 bits cannot hold
    dtypes: Sequence[str] = ("bfloat16", "float16")
    prompt_lens: Sequence[int] = (3, 300, 17, 64, 1, 33, 150, 16, 90)  # engine check prompt lengths
    capture_sizes: Sequence[int] = (1, 2, 4, 8, 16, 64)
    # Speed
    decodes: Sequence[tuple[int, int]] = _DECODES  # (number of requests, context length)
    large_decode: tuple[int, int] = (256, 2048)  # the decode batch that the speed target is for
    prefills: Sequence[int] = (512, 8192)
    matmul_tokens: Sequence[int] = (1, 32, 256, 4096)  # for quantized and expert matmuls
    # For kernel libraries. Their thresholds are at 32 and 256 tokens.
    library_tokens: Sequence[int] = (1, 16, 32, 33, 64, 128, 256, 512, 1024, 4096)
    scaled_mm_schemes: Sequence[str] = ("FP8 by channel", "FP8 in blocks")
    serving: tuple[int, int] = (1024, 256)  # (requests, concurrency) of the server's benchmark
    batches: Sequence[int] = (1, 32, 256)  # batch sizes, largest last
    prompt_len: int = 128
    decode_steps: int = 64
    # (max requests, input tokens, output tokens)
    workloads: Sequence[tuple[int, int, int]] = ((1024, 128, 128), (64, 1000, 1000))


PLANS = {
    "default": Plan(LLAMA, QWEN, EXPERTS, DELTA_NET, MAMBA),
    "long": Plan(
        LLAMA,
        QWEN,
        EXPERTS,
        DELTA_NET,
        MAMBA,
        matmul_tokens=[1, 8, 32, 64, 256, 1024, 8192],
        library_tokens=[1, 4, 8, 16, 32, 33, 48, 64, 128, 192, 256, 384, 512, 1024, 2048, 8192],
        dtypes=["bfloat16", "float16", "float32"],
        decodes=[
            (requests, context)
            for requests in (1, 4, 16, 64, 256)
            for context in (128, 512, 2048, 8192, 32768)
            if requests * context <= 1 << 21
        ],
        prefills=[128, 512, 2048, 8192, 32768],
        batches=[1, 2, 4, 8, 16, 32, 64, 128, 256],
        workloads=[(4096, 128, 128), (512, 1000, 1000), (64, 8000, 128)],
    ),
    "rehearsal": Plan(
        llama=LLAMA | _TINY,
        qwen=QWEN | _TINY,
        experts=EXPERTS | _TINY | _TINY_EXPERTS,
        delta_net=DELTA_NET | _TINY | _TINY_DELTA_NET,
        mamba=MAMBA | _TINY | _TINY_MAMBA,
        matmul_tokens=[1, 33],
        library_tokens=[4, 37],
        scaled_mm_schemes=["FP8 by channel"],  # on a CPU, torch has no scales in blocks
        serving=(2, 2),
        copy_bytes=1 << 12,
        matmul_size=32,
        timed_seconds=0,
        contexts=[40, 1],
        far_element=1 << 12,
        prompt_lens=[2, 5, 1],
        capture_sizes=[1, 4],
        decodes=[(2, 20)],
        large_decode=(2, 20),
        prefills=[12],
        batches=[1, 2],
        prompt_len=2,
        decode_steps=1,
        workloads=[(2, 2, 2)],
    ),
}
