"""All but the weights that decides the bits of a KV block, for blocks that outlive the process."""

from __future__ import annotations

import hashlib
import json
import sys
from pathlib import Path

from minivllm.layers.rotary import Rotary
from minivllm.models.causal_lm import CausalLM
from minivllm.worker.model_runner import ModelRunner
from minivllm.worker.weight_store import weights_identity

_PACKAGE = Path(__file__).parents[1]


def settings_digest(runner: ModelRunner, rank: int) -> bytes:
    """Our code counts by its content, so no change of the arithmetic can forget to say so."""
    config, model, length = runner.config, runner.model, runner.info.max_model_len
    options, parallel = config.model_config, config.parallel_config
    libraries = ["torch", "numpy", "triton", "flash_attn"][: 4 if runner.is_asynchronous else 2]
    libraries += ["transformers"] * (options.model_class is None)
    rotaries = (each.frequencies(length) for each in model.modules() if isinstance(each, Rotary))
    facts = [
        (options.hf_fields, options.model_class, options.dtype, options.quantization),
        (runner.device_name, type(runner.kernels), config.device_config.batch_invariant),
        (config.compilation_config.mode, config.lora_config and config.lora_config.max_lora_rank),
        (config.cache_config.cache_dtype, config.cache_config.block_size),
        (runner.kv_cache_spec.windows, runner.kv_cache[:, 0].shape),
        (rank, parallel.tensor_parallel_size, parallel.pipeline_parallel_size, sys.byteorder),
        [getattr(sys.modules.get(name), "__version__", None) for name in libraries],
        # The context's length counts only where it changes the frequencies, or may.
        [(frequencies.tolist(), gain) for frequencies, gain in rotaries],
        type(model).set_max_length is CausalLM.set_max_length or length,
    ]
    speculative = config.speculative_config
    if speculative and speculative.method == "eagle3" and (head := speculative.draft_model_config):
        facts.append((weights_identity(head), head.hf_fields, head.quantization))  # in our blocks
    digest = hashlib.sha256(json.dumps(facts, sort_keys=True, default=repr).encode())
    cuda = (folder / "csrc/cuda" for folder in (_PACKAGE, _PACKAGE.parent))
    files = sorted([*_PACKAGE.rglob("*.py"), *(f for folder in cuda for f in folder.glob("*.*"))])
    # The C++ of one instruction set, and a model's class from outside the package.
    for module in (getattr(runner.kernels, "module", None), sys.modules[type(model).__module__]):
        files.append(Path(getattr(module, "__file__", None) or ""))
    for file in filter(Path.is_file, files):
        digest.update(file.read_bytes())
    return digest.digest()
