"""Chooses the resources that the scheduler must consult for a config."""

from __future__ import annotations

from collections.abc import Reversible

from minivllm.config import VllmConfig
from minivllm.config.resolved import UNTIMED_TOKENS
from minivllm.core.adapter_slots import AdapterSlots
from minivllm.core.cross_kv import CrossKV
from minivllm.core.encoder_budget import EncoderBudget
from minivllm.core.kv_cache_manager import KVCacheManager
from minivllm.core.kv_connector import KVConnector
from minivllm.core.pipeline import Pipeline
from minivllm.core.request import Request
from minivllm.core.resource import Resource, Slots
from minivllm.core.state_snapshots import HybridKVCacheManager
from minivllm.protocol.cache import RECURRENT, KVCacheSpec
from minivllm.protocol.core import EngineInfo


def create_kv_cache(config: VllmConfig, info: EngineInfo, spec: KVCacheSpec) -> KVCacheManager:
    if RECURRENT in spec.groups:
        return HybridKVCacheManager(config, spec, info)
    return KVCacheManager(spec, info, enable_caching=config.cache_config.enable_prefix_caching)


def create_resources(
    config: VllmConfig,
    info: EngineInfo,
    slots: Slots,
    kv_cache: KVCacheManager,
    requests: Reversible[Request],
) -> list[Resource]:
    """`requests` is a live view of the unfinished requests, oldest first."""
    budget = info.max_num_batched_tokens
    resources: list[Resource] = [slots]
    if kv_cache.spec.cross_blocks:  # CrossKV goes first, or kv_cache could evict its hits
        resources.append(CrossKV(kv_cache.block_pool, kv_cache.spec, budget))
    resources.append(kv_cache)
    if config.lora_config:
        resources.append(AdapterSlots(config.lora_config.max_loras, requests))
    if config.kv_transfer_config:
        resources.append(KVConnector(config, kv_cache, slots))
    if config.parallel_config.pipeline_parallel_size > 1:
        resources.append(Pipeline(info.max_steps_in_flight, slots))
    if config.scheduler_config.timed_steps:  # an encoder's time is not part of the estimate
        budget = min(budget, UNTIMED_TOKENS)
    may_split = config.scheduler_config.enable_chunked_prefill
    # EncoderBudget goes last, because only the last resource's `fit` may return LATER.
    return [*resources, EncoderBudget(budget, may_split=may_split)]
