"""EngineArgs: checks the engine's options, and resolves them into a VllmConfig."""

from __future__ import annotations

import argparse
import dataclasses
import logging
import os
import re
from dataclasses import dataclass
from typing import Any, Self, get_args

from minivllm.config.cache_dir import CacheDirConfig
from minivllm.config.compilation import CompilationConfig, CUDAGraphMode
from minivllm.config.kv_transfer import KVTransferConfig
from minivllm.config.logs import configure_logging
from minivllm.config.model import ModelConfig
from minivllm.config.options import conflicts
from minivllm.config.options.engine_options import EngineOptions
from minivllm.config.options.json_keys import (
    AttentionKeys,
    Backend,
    StructuredOutputsConfig,
    VllmBackend,
)
from minivllm.config.options.option import (
    check_options,
    checked_keys,
    flag,
    from_attributes,
    from_environment,
    is_switched_on,
    options_of,
    plain_value,
    warn_ignored,
)
from minivllm.config.parallel import ParallelConfig
from minivllm.config.reasoning import reasoning_markers
from minivllm.config.resolved import (
    CacheConfig,
    DeviceConfig,
    LoRAConfig,
    SchedulerConfig,
    VllmConfig,
)
from minivllm.config.speculative import SpeculativeConfig, with_short_flags
from minivllm.protocol.errors import ConfigError

logger = logging.getLogger(__name__)

KERNEL_LIBRARIES = {
    "--linear-backend": ("torch", "humming"),
    "--moe-backend": ("torch", "humming"),
    "--gdn-prefill-backend": ("fla",),
}


@dataclass
class EngineArgs(EngineOptions):
    """The engine's options: the keywords of `LLM`, and the flags of `minivllm serve`. Public."""

    @classmethod
    def add_cli_args(cls, parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
        from minivllm.config.options.flags import add_flags

        add_flags(parser, cls)
        return parser

    @classmethod
    def from_cli_args(cls, args: argparse.Namespace) -> Self:
        return from_attributes(cls, args)

    def create_engine_config(
        self, usage_context: Any = None, *, offline: bool = False
    ) -> VllmConfig:
        """Check the options and read the model's config. Imports no torch, loads no weights.

        `offline` prefers throughput to a steady inter-token latency. `usage_context` is unused:
        it labels vLLM's usage reports, and minivllm sends none.
        """
        args = self._with_plain_values()
        unused = check_options(args)
        args._set_variables()
        warn_ignored(unused)
        values = conflicts.values_in(args, lambda name: getattr(type(args), name))
        for _, problem in conflicts.without_effect(values):
            raise ConfigError(problem)
        # Unused LoRA sizes get only a warning, as scripts set them even without an adapter.
        sizes = (
            "max_loras",
            "max_lora_rank",
            "max_cpu_loras",
            "lora_dtype",
            "lora_extra_vocab_size",
        )
        if not args.enable_lora and (unused := [flag(name) for name in sizes if values(name)]):
            logger.warning("Ignoring %s: --enable-lora is off.", ", ".join(unused))
        args.speculative_config = with_short_flags(args)
        if args.gpu_memory_utilization is not None and not 0 < args.gpu_memory_utilization <= 1:
            raise ConfigError(
                "--gpu-memory-utilization is a fraction, above 0 and at most 1, "
                f"got {args.gpu_memory_utilization}."
            )
        if args.enable_chunked_prefill is False and args.long_prefill_token_threshold:
            raise ConfigError(
                "--long-prefill-token-threshold cuts prompts into chunks. "
                "Leave it out, or pass --enable-chunked-prefill."
            )
        structured_outputs = args._structured_outputs_config()
        reasoning_parser = structured_outputs.reasoning_parser or args.reasoning_parser
        reasoning_markers(reasoning_parser)  # raises on an unknown reasoning parser
        compilation = CompilationConfig.from_options(
            args._compilation_keys(), args.optimization_level, args.enforce_eager
        )
        cache_gib = _number_in("VLLM_CPU_KVCACHE_SPACE", from_environment("CPU_KVCACHE_SPACE"))
        threads = _number_in("OMP_NUM_THREADS", os.environ.get("OMP_NUM_THREADS", "").split(",")[0])
        model = ModelConfig.from_args(args)
        if model.is_encoder:
            args = args._for_whole_prompts(model.max_model_len)
        kv_transfer = KVTransferConfig.from_options(
            args.kv_transfer_config, args.kv_offloading_size
        )
        if cache_dir := CacheDirConfig.from_options(args.cache_dir, args.cache_dir_size):
            has_prefix_cache = args.enable_prefix_caching is not False and not model.speech
            kv_transfer = cache_dir.add_to(kv_transfer) if has_prefix_cache else kv_transfer
        is_chunked = args.enable_chunked_prefill is not False
        has_fixed_steps = offline or not is_chunked or args.max_num_batched_tokens is not None
        # Steps that overlap cannot be timed apart.
        overlaps = args.async_scheduling or args.pipeline_parallel_size > 1
        speculation = SpeculativeConfig.from_args(args, model)
        linear, moe = args._matmul_libraries()
        has_head = speculation and speculation.method == "mtp"
        return VllmConfig(
            model_config=model if has_head else model.without_mtp_file(),
            cache_config=CacheConfig(
                block_size=args.block_size,
                enable_prefix_caching=args.enable_prefix_caching is not False,
                gpu_memory_utilization=args.gpu_memory_utilization,
                kv_cache_memory_bytes=args.kv_cache_memory_bytes,
                cpu_kv_cache_bytes=int(cache_gib * 2**30) or None,
                num_gpu_blocks=args.num_gpu_blocks_override,
                cache_dtype=args.kv_cache_dtype,
            ),
            scheduler_config=SchedulerConfig(
                max_num_seqs=args.max_num_seqs,
                max_num_batched_tokens=args.max_num_batched_tokens,
                enable_chunked_prefill=is_chunked,
                long_prefill_token_threshold=args.long_prefill_token_threshold,
                policy=args.scheduling_policy,
                async_scheduling=args.async_scheduling,
                offline=offline or model.pooling is not None,  # pooling streams no tokens
                stream_interval=args.stream_interval,
                shared_steps=not offline,
                timed_steps=not (has_fixed_steps or overlaps),
            ),
            device_config=DeviceConfig(
                device=args.device,
                attention_backend=args._backend(),
                linear_backend=linear,
                moe_backend=moe,
                gdn_prefill_backend=_library("--gdn-prefill-backend", args.gdn_prefill_backend),
                cpu_isa=args.cpu_isa,
                gpu_timeout_seconds=args.gpu_timeout_seconds,
                num_threads=args.num_threads or int(threads) or None,
                enforce_eager=compilation.cudagraph_mode is CUDAGraphMode.NONE,
                batch_invariant=args.batch_invariant or is_switched_on("BATCH_INVARIANT"),
                cpu_offload_bytes=int(args.cpu_offload_gb * 2**30),
                disable_cascade_attn=bool(args.disable_cascade_attn),
            ),
            compilation_config=compilation,
            parallel_config=ParallelConfig.from_args(args),
            speculative_config=speculation,
            log_stats=not args.disable_log_stats,
            trace=args.trace,
            reasoning_parser=reasoning_parser,
            structured_outputs_config=structured_outputs,
            logits_processors=tuple(args.logits_processors or ()),
            logprobs_mode=args.logprobs_mode,
            kv_transfer_config=kv_transfer,
            cache_dir_config=cache_dir,
            lora_config=args._lora_config(model.dtype) if args.enable_lora else None,
        )

    def create_model_config(self) -> ModelConfig:
        return self.create_engine_config().model_config

    def _set_variables(self) -> None:
        """Apply the options that hold for the whole process, and that its children inherit.

        The token thus stays out of the config, which is logged and sent to other processes.
        """
        if self.hf_token is False:
            raise ConfigError("To send no token, set HF_HUB_DISABLE_IMPLICIT_TOKEN=1.")
        if isinstance(self.hf_token, str) and (token := self.hf_token.strip()):
            # The HTTP library would put a token that does not fit a header in its error message.
            if not re.fullmatch("[!-~]+", token):
                raise ConfigError("--hf-token holds a space or a non-ASCII character. Check it.")
            os.environ["HF_TOKEN"] = token
        if self.log_level:
            os.environ["MINIVLLM_LOGGING_LEVEL"] = self.log_level
            configure_logging()

    def _compilation_keys(self) -> dict[str, Any]:
        given = self.compilation_config
        keys = {"mode": given} if isinstance(given, int) else dict(given or {})
        for name in conflicts.SHORT_GRAPH_FLAGS:
            if (value := getattr(self, name)) is not None:
                if keys.get(name) not in (None, value):
                    raise ConfigError(
                        f"{flag(name)} and --compilation-config.{name} differ. Give only one."
                    )
                keys[name] = value
        return keys

    def _for_whole_prompts(self, longest: int) -> Self:
        if self.long_prefill_token_threshold or (self.max_num_batched_tokens or longest) < longest:
            raise ConfigError(
                f"An encoder computes a prompt of up to {longest:,} tokens in one step. Leave "
                "--long-prefill-token-threshold out, and raise --max-num-batched-tokens to that "
                "or lower --max-model-len."
            )
        return dataclasses.replace(self, enable_chunked_prefill=False, enable_prefix_caching=False)

    def _lora_config(self, dtype: str) -> LoRAConfig:
        if self.lora_dtype not in (None, "auto", dtype):
            raise ConfigError(
                f"--lora-dtype is {self.lora_dtype}, but adapters run in the model's {dtype}. "
                f"Leave it out, or pass --dtype {self.lora_dtype}."
            )
        max_loras = self.max_loras or 1
        max_cpu_loras = self.max_cpu_loras or max(8, max_loras)
        if max_cpu_loras < max_loras:
            raise ConfigError(
                f"--max-cpu-loras must be at least --max-loras ({max_loras}), got {max_cpu_loras}."
            )
        return LoRAConfig(max_loras, self.max_lora_rank or 16, max_cpu_loras)

    def _backend(self) -> str:
        """From --attention-backend, --attention-config or VLLM_ATTENTION_BACKEND."""
        keys = checked_keys(AttentionKeys, self.attention_config, "--attention-config")
        given = set(map(_our_backend_name, (self.attention_backend, *keys.values()))) - {"auto"}
        if len(given) > 1:
            raise ConfigError("Give --attention-backend or --attention-config.backend, not both.")
        name = given.pop() if given else _lowercase_name(from_environment("ATTENTION_BACKEND"))
        if name not in get_args(Backend) + get_args(VllmBackend):
            raise ConfigError(
                "The variable VLLM_ATTENTION_BACKEND must be one of "
                f"{', '.join(get_args(Backend))}, got {name!r}."
            )
        return _our_backend_name(name)

    def _matmul_libraries(self) -> list[str]:
        """From --linear-backend and --moe-backend, or the same keys of --kernel-config."""
        keys = {key.replace("-", "_"): value for key, value in (self.kernel_config or {}).items()}
        libraries = []
        for name in ("linear_backend", "moe_backend"):
            values = getattr(self, name), keys.pop(name, None)
            given = {str(value).lower() for value in values if value} - {"auto"}
            if len(given) > 1:
                raise ConfigError(f"Give {flag(name)} or --kernel-config.{name}, not both.")
            libraries.append(_library(flag(name), given.pop() if given else None))
        warn_ignored(list(keys), "--kernel-config")
        return libraries

    def _structured_outputs_config(self) -> StructuredOutputsConfig:
        given, name = self.structured_outputs_config, "--structured-outputs-config"
        config = StructuredOutputsConfig(**checked_keys(StructuredOutputsConfig, given, name))
        if len({self.reasoning_parser, config.reasoning_parser} - {None, ""}) > 1:
            raise ConfigError(
                f"--reasoning-parser is {self.reasoning_parser!r}, and "
                f"{name}.reasoning_parser is {config.reasoning_parser!r}. Give only one."
            )
        if config.backend not in ("auto", "guidance"):
            logger.warning("Structured output runs on llguidance, not on %s.", config.backend)
        return config

    def _with_plain_values(self) -> Self:
        """A copy with the values that flags would give, for the objects that scripts pass."""
        changes: dict[str, Any] = {}
        for field, _, spec in options_of(type(self)):  # type: ignore[arg-type]
            value = getattr(self, field.name)
            is_config_object = spec.keys and isinstance(value, spec.keys)
            changes[field.name] = vars(value) if is_config_object else plain_value(value)
        changes["dtype"] = str(self.dtype).removeprefix("torch.")
        changes["attention_backend"] = _lowercase_name(self.attention_backend)
        if self.block_size is None:  # vLLM's default block_size is None
            changes["block_size"] = EngineArgs.block_size
        return dataclasses.replace(self, **changes)


def _library(flag: str, given: str | None) -> str:
    """vLLM's command lines name kernels that minivllm lacks, and still start."""
    name, choices = (given or "auto").lower(), ("triton", *KERNEL_LIBRARIES[flag])
    if name not in ("auto", *choices):
        logger.warning("Ignoring %s %s: the choices here are %s.", flag, given, ", ".join(choices))
    return name if name in choices else "triton"


def _our_backend_name(name: str) -> str:
    return name if name == "flash_attn" else name.removesuffix("_attn")


def _lowercase_name(value: Any) -> str:
    """The name in a string or an enum member, in lower case."""
    return str(getattr(value, "name", value) or "auto").lower()


def _number_in(variable: str, text: str | None) -> float:
    """The number in an environment variable, or 0 if it is unset."""
    try:
        if 0 <= (number := float(text or 0)) < 2**31:
            return number
    except ValueError:
        pass
    raise ConfigError(f"The variable {variable} must be a positive number, got {text!r}.")
