"""Identifies everything that determines a KV block's bits, for blocks that leave the process."""

from __future__ import annotations

import contextlib
import json
import sys

from minivllm.config import ModelConfig
from minivllm.config.checkpoint.content import hash_files
from minivllm.layers.rotary import Rotary
from minivllm.loading.identity import code_identity, digest_of, weights_identity
from minivllm.models.causal_lm import CausalLM
from minivllm.protocol.errors import ConfigError
from minivllm.worker.model_runner import ModelRunner

Facts = dict[str, str]  # maps a setting's name in the log to its value, or to "#" plus a digest


def settings_of(runner: ModelRunner, rank: int) -> Facts:
    """The settings that affect KV bits. Source code is hashed too, so no change can be missed."""
    config, model, length = runner.config, runner.model, runner.info.max_model_len
    options, parallel = config.model_config, config.parallel_config
    libraries = ["torch", "numpy"]
    if runner.is_asynchronous:
        libraries += ["triton", "flashinfer"]
    if config.device_config.gdn_prefill_backend == "fla":
        libraries.append("fla")
    if "humming" in config.device_config.kernel_libraries.values():
        libraries.append("humming")
    if options.model_class is None:
        libraries.append("transformers")
    rotaries = (each.frequencies(length) for each in model.modules() if isinstance(each, Rotary))
    facts = {
        "tensor parallel size": parallel.tensor_parallel_size,
        "pipeline parallel size": parallel.pipeline_parallel_size,
        "layer partition": parallel.layer_partition,
        "expert parallelism": parallel.enable_expert_parallel,
        "rank": rank,
        "model config": (options.hf_fields, options.model_class),
        "dtype": options.dtype,
        "quantization": options.quantization,
        "device": runner.device_name,
        "kernels": type(runner.kernels).__name__,
        "kernel libraries": config.device_config.kernel_libraries,
        "batch invariance": config.device_config.batch_invariant,
        "compilation": config.compilation_config.mode,
        "LoRA rank": config.lora_config and config.lora_config.max_lora_rank,
        "KV dtype": config.cache_config.cache_dtype,
        "block size": config.cache_config.block_size,
        "KV layout": (runner.kv_cache_spec.groups, runner.kv_cache[:, 0].shape, sys.byteorder),
        "recurrent state, which grows with speculation": runner.states and runner.states.slot_bytes,
        "libraries": [getattr(sys.modules.get(name), "__version__", None) for name in libraries],
        # max_model_len counts only where it changes, or may change, the rotary frequencies.
        "rotary frequencies": [(frequencies.tolist(), scale) for frequencies, scale in rotaries],
        "context length": type(model).set_max_length is CausalLM.set_max_length or length,
        "draft head": None,
    }
    speculative = config.speculative_config
    if speculative and speculative.method == "eagle3" and (head := speculative.draft_model_config):
        content = content_identity(head, weights_identity(head))
        # The EAGLE-3 head affects the KV, because it shares the target model's blocks.
        facts["draft head"] = content, head.hf_fields, head.quantization
    elif speculative and speculative.method == "mtp" and (head := speculative.draft_model_config):
        facts["draft head"] = "mtp", head.quantization
    texts = {name: json.dumps(fact, sort_keys=True, default=repr) for name, fact in facts.items()}
    short = {name: t if len(t) < 64 else f"#{digest_of(t).hex()}" for name, t in texts.items()}
    return short | {"code or instruction set": f"#{code_identity(model, runner.kernels)}"}


def content_identity(config: ModelConfig, identity: str) -> str:
    """A content hash of the weights loaded under `identity`, equal for all copies of the files.

    If the loaded weights did not come from the files as they are now, returns `identity` itself,
    which matches no other copy.
    """
    with contextlib.suppress(OSError, ConfigError):
        if config.load_format != "dummy" and weights_identity(config) == identity:
            hashes = hash_files(config.checkpoint.weight_files())
            if weights_identity(config) == identity:
                return digest_of(hashes).hex()
    return identity
