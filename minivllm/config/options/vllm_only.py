"""The flags of vLLM that minivllm does not act on, as two lists: the refused and the ignored.

An entry is `name` for a switch, `name=` for a flag with one value, `name=[]` for one with several,
and `name={}` for JSON. A refused flag may list, after the `=`, the values that do not ask for its
feature and so are accepted: `nnodes=1`. tests/config/test_vllm_surface.py compares the lists with
vLLM's source.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from minivllm.config.options.option import absent, ignored

# The feature that minivllm lacks -> the flags that ask for it. In brackets: what to use instead.
REFUSED = {
    "engine": {
        # The model
        "this config format": "config_format=auto|hf",
        "this tokenizer mode": "tokenizer_mode=auto|hf",
        "a config from another model (--hf-overrides changes fields)": "hf_config_path=",
        "a separate revision of remote code": "code_revision=",
        "model classes named in a flag (ModelRegistry registers one)": "model_class_overrides={}",
        "quantization settings by layer": "quantization_config={}",
        "options for other loaders": "model_loader_extra_config={} model_share_config={}",
        "vLLM's NCCL and IPC weight transfer": "weight_transfer_config={}",
        "turning off a sliding window": "disable_sliding_window",
        "diffusion models": "diffusion_config={}",
        "weights that outlast sleep level 2": "sleep_preserve_parameter_names=[]",
        "process checkpoints": "checkpoint_prepare_on_startup",
        # Caches
        "calibrating the scales of an fp8 KV cache": "calculate_kv_scales",
        "a KV cache type for each layer": "kv_cache_dtype_skip_layers=[]",
        "this backend for KV offload": "kv_offloading_backend=native",
        "another type for recurrent layers' inputs": "mamba_cache_dtype=auto",
        "a recurrent state that is not float32": "mamba_ssm_cache_dtype=auto|float32",
        "stochastic rounding of recurrent state": "enable_mamba_cache_stochastic_rounding",
        "cache events": "kv_events_config={} ec_events_config={}",
        "offloading chosen weights (--cpu-offload-gb offloads by size)": """
            offload_backend=auto|uva cpu_offload_params=[] offload_group_size=0
            offload_params=[]""",
        # Sampling and outputs
        "masking tokens for all requests (a request can send logit_bias)": "masked_token_ids=[]",
        "watermarks": "watermark_config={}",
        "returning the routed experts": "enable_return_routed_experts aux_output_config={}",
        "returning the sampling mask": "return_sampling_mask",
        "replaying a trace of tokens": "enable_trace_replay",
        "custom reasoning markers (--reasoning-parser names a set)": "reasoning_config={}",
        "draft statistics in replies": "per_request_spec_decode_metrics=none",
        # Media
        "options for reading media": "media_io_kwargs={}",
        "images given as embeddings": "enable_mm_embeds",
        "this placement of images in a prompt": "interleave_mm_strings",
        "video": "video_pruning_rate=0",
        "fp8 in a vision tower": """
            mm_encoder_attn_dtype= mm_encoder_fp8_scale_path= mm_encoder_fp8_scale_save_path=""",
        "a vision tower on another instance": """
            mm_encoder_only ec_transfer_config={} ec_manager_config={}""",
        # LoRA
        "adapters on chosen modules only": "lora_target_modules=[]",
        "an adapter that images choose": "default_mm_loras={}",
        "LoRA matrices that experts share": "enable_moe_shared_loras",
        # Devices and machines
        "choosing GPUs by a flag (CUDA_VISIBLE_DEVICES does it)": "device_ids=[]",
        "this way to span machines (--distributed-executor-backend ray does it)": """
            nnodes=1 node_rank=0""",
        "context parallelism": "decode_context_parallel_size=1 prefill_context_parallel_size=1",
        "a flag for scaling (VLLM_SERVER_DEV_MODE=1 serves /scale_elastic_ep)": "enable_elastic_ep",
        "a port for each replica": "data_parallel_multi_port_external_lb",
        # Extensions and tools
        "plug-ins": "io_processor_plugin= reasoning_parser_plugin=",
        "another worker or scheduler class": "worker_cls=auto scheduler_cls=",
        "vLLM's profilers (--trace writes a timeline)": "profiler_config={} ray_workers_use_nsight",
        "tracing": "otlp_traces_endpoint=",
    },
    "server": {
        "plug-ins": "tool_parser_plugin=",
        "tools that the server runs": "tool_server=",
        "a server-wide strictness of tool calls": "tool_strict_level=auto",
        "choosing the content format": "chat_template_content_format=auto",
        "remapping reasoning efforts": """
            reasoning_effort_map={} anthropic_disabled_thinking_effort=auto|none""",
        "refusing a request's options for images": "trust_request_mm_kwargs=true",
        "custom middleware": "middleware=[]",
        "client certificates": "ssl_ca_certs= ssl_cert_reqs=0",
        "reloading certificates": "enable_ssl_refresh",
        "choosing TLS ciphers": "ssl_ciphers=",
        "logging outputs": "enable_log_outputs",
        "a logging config file": "log_config_file=",
        "timings in replies": "enable_per_request_metrics",
        "a limit on queued tokens": "max_num_queued_tokens=",
        "a limit on tokens to tokenize (--max-body-size bounds them)": "max_tokenize_tokens=0",
        "vLLM's routes that take and give tokens": """
            tokens_only enable_scale_out enable_prompt_token_ids mm_tensor_refs_config={}""",
        "gRPC beside HTTP (--grpc serves it alone)": "grpc_port=",
        "engines that join several front ends": "headless_client_handshake_address=",
    },
}

# What the flags tune in vLLM -> the flags. None of them can change an answer here.
IGNORED = {
    "engine": {
        "Loading": """
            ignore_patterns=[] use_tqdm_on_load max_parallel_loading_workers= pt_load_map_location=
            safetensors_load_strategy= safetensors_prefetch_num_threads= shuffle_safetensors_files
            safetensors_prefetch_block_size= release_weight_page_cache enable_ep_weight_filter
            allow_deprecated_quantization""",
        "Memory": """
            swap_space= enable_cumem_allocator enable_extensible_kv_cache sleep_mode_backend=
            sleep_mode_offload_cudagraph enable_nccl_comm_suspend offload_num_in_group=
            offload_prefetch_step= engram_config={}""",
        "Caches": """
            use_v2_block_manager disable_hybrid_kv_cache_manager prefix_caching_hash_algo=
            prefix_cache_retention_interval= prefix_match_unit= kv_sharing_fast_prefill
            swa_bounded_replay mamba_cache_mode= mamba_block_size= mamba_cache_philox_rounds=
            enable_mamba_shared_prefix_checkpoint use_replayssm replayssm_buffer_len=""",
        "Scheduling": """
            performance_mode= num_scheduler_steps= async_scheduling_depth= watermark=
            disable_async_output_proc max_num_partial_prefills= max_long_partial_prefills=
            max_num_scheduled_tokens= max_num_active_seqs= scheduler_reserve_full_isl
            long_prefill_token_threshold_adaptive pp_microbatch_min_tokens=
            prefill_schedule_interval= enable_prefill_hold prefill_hold_ttft_weight=
            prefill_hold_max_wait= cache_aware_admission_window= cache_aware_admission_threshold=
            max_num_inflight_kv_loads= max_async_kv_loads_per_step= renderer_num_workers=""",
        "Kernels": """
            additional_config={} ir_op_priority={}
            mamba_backend= mamba_prefill_backend= mamba_ssu_algorithm=
            kda_prefill_backend= kda_decode_backend= sparse_indexer_topk_backend= monokernel
            enable_flashinfer_autotune max_seq_len_to_capture= use_fp64_gumbel
            guided_decoding_backend=""",
        "Communication among workers": """
            disable_custom_all_reduce all2all_backend= all2all_timeout_seconds= enable_eplb
            eplb_config={} expert_placement_strategy= elastic_ep_max_dp_size= enable_hc_sp
            enable_batch_sharded_sampling enable_shm_tensor_arena enable_dbo ubatch_size=
            dbo_schedule= dbo_decode_token_threshold= dbo_prefill_token_threshold=
            dp_sync_interval= disable_nccl_for_dp_synchronization dcp_comm_backend= dcp_q_replicate
            dcp_kv_cache_interleave_size= cp_kv_cache_interleave_size= master_addr= master_port=
            numa_bind numa_bind_nodes=[] numa_bind_cpus=[]""",
        "Supervision": """
            cpu_distributed_timeout_seconds= data_parallel_coordinator_startup_timeout_seconds=
            enable_fault_tolerance fault_tolerance_config={} watchdog_config={}
            fail_on_environ_validation""",
        "Media": """
            disable_mm_preprocessor_cache skip_mm_profiling mm_processor_cache_type=
            mm_processor_device= mm_device_do_normalize mm_hasher_algorithm= mm_tensor_ipc=
            mm_ipc_gpu_memory_gb= mm_shm_cache_max_object_size_mb= mm_shm_cache_buffer_name=
            mm_encoder_tp_mode= mm_encoder_attn_backend= mm_encoder_fp8_scale_save_margin=
            mm_encoder_fp8_scale_save_every_wrap video_pruning_method= encoder_cache_size=
            disable_chunked_mm_input""",
        # An adapter is applied as a whole or refused at load, so none of its kinds needs a flag.
        "LoRA": """
            fully_sharded_loras enable_lora_embedding_modules
            max_expert_lora_rank= max_lora_cls_labels= lora_split_k_reduction=
            specialize_active_lora enable_tower_connector_lora enable_mixed_moe_lora_format""",
        "Logs and metrics": """
            logging_config={} aggregate_engine_logging enable_logging_iteration_details
            show_hidden_metrics_for_version= custom_histogram_buckets={} kv_cache_metrics
            kv_cache_metrics_sample= cudagraph_metrics enable_mfu_metrics collect_detailed_traces=[]
            enable_layerwise_nvtx_tracing jit_monitor_mode= jit_monitor_verbose""",
    },
    "server": {
        "The front end": """
            disable_frontend_multiprocessing h11_max_incomplete_event_size= h11_max_header_count=
            sse_keep_alive_interval= enable_flash_late_interaction
            endpoint_plugin_stop_timeout= fingerprint_mode= fingerprint_value=""",
        "What is always on here": """
            enable_reasoning enable_server_load_tracking enable_offline_docs""",
        "Cohere's route, which is absent": "cohere_is_reasoning_model cohere_format=",
        "Supervision": """
            data_parallel_supervisor_port= dp_supervisor_probe_interval_s=
            dp_supervisor_probe_timeout_s= dp_supervisor_probe_failure_threshold=""",
        "Logs and metrics": "max_log_len= enable_log_deltas log_error_stack",
    },
}

_ALIASES = {
    "node_rank": ("-r",),
    "decode_context_parallel_size": ("-dcp",),
    "prefill_context_parallel_size": ("-pcp",),
    "data_parallel_multi_port_external_lb": ("-dpm",),
    "diffusion_config": ("-dc",),
}
# The text after an entry's name -> the flag's type, and the value that asks for nothing.
_SHAPES: dict[str, tuple[Any, Any]] = {
    "": (bool, False),
    "=true": (bool, True),
    "=": (str, ""),
    "=[]": (list[str], []),
    "={}": (dict[str, Any], {}),
}


def _entries(groups: dict[str, str]) -> Iterator[tuple[str, str, Any, list[Any]]]:
    """Each entry's heading, name, type and neutral values."""
    for heading, entries in groups.items():
        for entry in entries.split():
            name, equals, text = entry.partition("=")
            if shape := _SHAPES.get(equals + text):
                yield heading, name, shape[0], [shape[1]]
            elif text.isdecimal():
                yield heading, name, int | float, [int(text)]
            else:
                yield heading, name, str, text.split("|")


def _fields(part: str) -> Iterator[tuple[str, Any, Any]]:
    for feature, name, kind, neutral in _entries(REFUSED[part]):
        yield name, kind | None, absent(feature, None, *neutral, aliases=_ALIASES.get(name, ()))
    for subject, name, kind, _ in _entries(IGNORED[part]):
        yield name, kind | None, ignored(subject)


if TYPE_CHECKING:  # no code reads these fields by name

    class VllmOnlyArgs: ...

    class VllmOnlyServerArgs: ...

else:
    VllmOnlyArgs = dataclasses.make_dataclass("VllmOnlyArgs", _fields("engine"), kw_only=True)
    VllmOnlyServerArgs = dataclasses.make_dataclass(
        "VllmOnlyServerArgs", _fields("server"), kw_only=True, frozen=True
    )
