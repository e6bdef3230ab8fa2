"""Sizes the KV cache and the batch limits from a device's free memory."""

from __future__ import annotations

import bisect
import logging
from typing import Any

from minivllm.config.units import format_bytes
from minivllm.protocol.core import EngineInfo
from minivllm.protocol.errors import ConfigError
from minivllm.worker import host
from minivllm.worker.inputs.media import unsplit_tokens
from minivllm.worker.model_runner import KVCacheRoom, ModelRunner

logger = logging.getLogger(__name__)

FEW_SEQS = 16  # by default, the context length shrinks before a recurrent model runs fewer at once


def plan_capacity(runner: ModelRunner) -> EngineInfo:
    return plan_with_room(runner)[0]


def plan_with_room(runner: ModelRunner) -> tuple[EngineInfo, KVCacheRoom]:
    """One request of max_model_len must fit in the KV cache, so that every request can finish."""
    config, spec = runner.config, runner.kv_cache_spec
    if config.kv_transfer_config:
        _check_offload(runner, config.kv_transfer_config.kv_connector_extra_config)
    cache, scheduler = config.cache_config, config.scheduler_config
    max_model_len = config.model_config.max_model_len
    default_seqs, default_tokens = runner.default_batch_limits()
    max_num_seqs = scheduler.max_num_seqs or default_seqs
    # A step must have room for a bidirectional image beside all decodes.
    least_tokens = max_num_seqs + unsplit_tokens(config, runner.model)
    step_tokens = scheduler.max_num_batched_tokens or max(default_tokens, least_tokens)
    if not scheduler.enable_chunked_prefill:
        step_tokens = scheduler.max_num_batched_tokens or max(step_tokens, max_model_len)
        if step_tokens < max_model_len:
            raise ConfigError(
                f"Without chunked prefill, a step must hold a whole request of {max_model_len:,} "
                f"tokens, but --max-num-batched-tokens is {step_tokens:,}. Raise it, lower "
                "--max-model-len, or pass --enable-chunked-prefill."
            )

    link = config.kv_transfer_config and config.kv_transfer_config.link
    if runner.states and link and link.sends and not scheduler.enable_chunked_prefill:
        raise ConfigError(
            "A prefill instance of a recurrent model must split the prompt where it saves the "
            "state for the decode instance. Leave --no-enable-chunked-prefill out."
        )

    if cache.num_gpu_blocks:
        asked, remedy = cache.num_gpu_blocks * spec.bytes_per_block, "--num-gpu-blocks-override"
    else:
        asked, remedy = cache.kv_cache_memory_bytes or 0, "--kv-cache-memory-bytes"
    one_request = spec.blocks_for(max_model_len, step_tokens) * spec.bytes_per_block
    state_bytes = runner.states.slot_bytes if runner.states else 0
    wanted = one_request + state_bytes * (scheduler.max_num_seqs or FEW_SEQS)
    room = runner.kv_cache_room(max_num_seqs, step_tokens, wanted)
    if asked > room.available:
        raise ConfigError(
            f"{remedy} asks for a KV cache of {format_bytes(asked)}, but only "
            f"{format_bytes(room.available)} is available. Lower it, or leave it out."
        )
    remedy = f"raise {remedy}" if asked else room.remedy
    budget = max(0, asked or room.default)
    if state_bytes:  # the states of the running requests share the KV cache's budget
        spare = budget
        if cache.num_gpu_blocks:  # the states are added to these blocks
            spare = min(room.default, room.available - asked)
        least = FEW_SEQS * state_bytes if config.model_config.max_model_len_may_shrink else 0
        share = min(spare // 2, max(spare - one_request, least))
        max_num_seqs = scheduler.max_num_seqs or max(1, min(max_num_seqs, share // state_bytes))
        if max_num_seqs * state_bytes >= spare:
            raise ConfigError(
                f"Each running request has {format_bytes(state_bytes)} of recurrent state, so "
                f"--max-num-seqs {max_num_seqs} needs {format_bytes(max_num_seqs * state_bytes)}, "
                f"and the cache has only {format_bytes(spare)}. Lower it, or {remedy}."
            )
        if not cache.num_gpu_blocks:
            budget -= max_num_seqs * state_bytes
    num_blocks = budget // spec.bytes_per_block
    if config.model_config.is_encoder and not asked:  # an encoder needs blocks for two steps
        num_blocks = min(num_blocks, 2 * (spec.blocks_for(step_tokens, step_tokens) + max_num_seqs))

    longest = bisect.bisect_right(
        range(1, max_model_len + 1), num_blocks, key=lambda n: spec.blocks_for(n, step_tokens)
    )
    if longest < 2:
        raise ConfigError(
            f"There is too little memory for a KV cache: one request of {max_model_len:,} tokens "
            f"needs {format_bytes(one_request)}, and not one block fits. To start, {remedy}."
        )
    if longest < max_model_len:
        facts = f"The KV cache holds {longest:,} tokens, but one request may need {max_model_len:,}"
        if not config.model_config.max_model_len_may_shrink:
            raise ConfigError(f"{facts}. Pass --max-model-len {longest}, or {remedy}.")
        logger.warning("%s. Lowering --max-model-len to %d; for more, %s.", facts, longest, remedy)

    stages, overlap = config.parallel_config.pipeline_parallel_size, scheduler.async_scheduling
    if overlap is None:
        overlap = runner.is_asynchronous or stages > 1
    drafts_on_device = runner.drafter is not None and runner.drafter.proposer.is_on_device
    info = EngineInfo(
        device=runner.kernels.device.type,
        device_name=runner.device_name,
        kernels=runner.kernels.name,
        max_model_len=longest,
        max_num_seqs=max_num_seqs,
        max_num_batched_tokens=step_tokens,
        num_blocks=num_blocks,
        kv_cache_tokens=num_blocks * longest // spec.blocks_for(longest, step_tokens),
        kv_cache_bytes=num_blocks * spec.bytes_per_block,
        max_steps_in_flight=max(2, stages) if overlap else 1,
        overlaps_drafts=overlap and drafts_on_device and not runner.kernels.plans_on_host,
        state_bytes=state_bytes,
        snapshot_blocks=runner.states.snapshot_blocks if runner.states else 0,
        lora_targets=runner.adapters.targets if runner.adapters else {},
    )
    return info, room


def _check_offload(runner: ModelRunner, sizes: dict[str, Any]) -> None:
    from minivllm.worker.kv_transfer.folder import HEADER

    parallel, host_bytes = runner.config.parallel_config, sizes["cpu_bytes_to_use"]
    # A block's size is summed over all workers, and leaves out a draft model's layers.
    block_bytes = runner.kv_layout.spec.bytes_per_block * parallel.world_size
    if host_bytes > (available := host.memory_bytes()[1]):
        raise ConfigError(
            f"--kv-offloading-size or cpu_bytes_to_use asks for {format_bytes(host_bytes)} of host "
            f"memory, but only {format_bytes(available)} is available. Lower it."
        )
    fits_on_disk = sizes["max_disk_bytes"] >= block_bytes + HEADER.size
    if 0 < host_bytes < block_bytes or not fits_on_disk:
        limit = "--cache-dir-size" if runner.config.cache_dir_config else "max_disk_bytes"
        name = "--kv-offloading-size" if fits_on_disk else limit
        raise ConfigError(f"{name} is too small for one block of {block_bytes:,} bytes. Raise it.")
