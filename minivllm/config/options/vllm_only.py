"""vLLM's engine options that minivllm does not act on, to refuse or ignore each by name."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from minivllm.config.options.option import absent, ignored


@dataclass(kw_only=True)
class VllmOnlyArgs:
    calculate_kv_scales: bool = absent("calibrating the scales of an fp8 KV cache", False)
    kv_offloading_backend: str | None = absent("this backend for KV offload", "native")
    media_io_kwargs: dict[str, Any] | None = absent("options for reading media", None, {})
    enable_mm_embeds: bool = absent("images given as embeddings", False)
    otlp_traces_endpoint: str | None = absent("tracing")
    config_format: str = absent("this config format", "auto", "hf")
    tokenizer_mode: str = absent("this tokenizer mode", "auto", "hf")
    disable_sliding_window: bool = absent("turning off a sliding window", False)
    mamba_cache_dtype: str = absent("another type for recurrent layers' inputs", "auto")
    mamba_ssm_cache_dtype: str = absent("a recurrent state that is not float32", "auto", "float32")

    mamba_cache_mode: str | None = ignored()
    mamba_block_size: int | None = ignored()
    swap_space: float | None = ignored()
    max_seq_len_to_capture: int | None = ignored()
    max_parallel_loading_workers: int | None = ignored()
    num_scheduler_steps: int | None = ignored()
    max_num_partial_prefills: int | None = ignored()
    max_long_partial_prefills: int | None = ignored()
    ignore_patterns: str | list[str] | None = ignored()
    use_v2_block_manager: bool | None = ignored()
    disable_custom_all_reduce: bool | None = ignored()
    disable_async_output_proc: bool | None = ignored()
    disable_hybrid_kv_cache_manager: bool | None = ignored()
    prefix_caching_hash_algo: str | None = ignored()
    fully_sharded_loras: bool | None = ignored()
    use_tqdm_on_load: bool | None = ignored()
    safetensors_load_strategy: str | None = ignored()
    guided_decoding_backend: str | None = ignored()
    disable_mm_preprocessor_cache: bool | None = ignored()
    skip_mm_profiling: bool | None = ignored()
    # The extra LoRA vocabulary needs no size, since an adapter that adds tokens is refused.
    lora_extra_vocab_size: int | None = ignored()
