"""EngineArgs: every engine option, defined once, and its way into a VllmConfig."""

from __future__ import annotations

import argparse
import dataclasses
import logging
import math
import os
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, TypeVar, get_args

from minivllm.config import conflicts
from minivllm.config.compilation import CompilationConfig, CUDAGraphMode
from minivllm.config.kv_transfer import KVTransferConfig
from minivllm.config.model import ModelConfig
from minivllm.config.option import (
    check_options,
    flag,
    from_environment,
    is_switched_on,
    operational,
    option,
)
from minivllm.config.parallel import ParallelArgs, ParallelConfig
from minivllm.config.pooling import PoolerConfig
from minivllm.config.reasoning import reasoning_markers
from minivllm.config.resolved import (
    CacheConfig,
    DeviceConfig,
    LoRAConfig,
    SchedulerConfig,
    VllmConfig,
)
from minivllm.config.sampling import StructuredOutputsConfig
from minivllm.config.speculative import SpeculativeConfig, with_short_flags
from minivllm.config.vllm_only import VllmOnlyArgs
from minivllm.protocol.errors import ConfigError

logger = logging.getLogger(__name__)
_Self = TypeVar("_Self", bound="EngineArgs")
_Backend = Literal["auto", "triton", "cuda", "flash_attn", "cpu", "reference"]
_LogprobsMode = Literal["raw_logprobs", "processed_logprobs", "raw_logits", "processed_logits"]
_Task = Literal[
    "auto", "generate", "transcription", "embed", "embedding", "classify", "score", "reward"
]
_VllmBackend = Literal["triton_attn", "triton_attn_vllm_v1", "flash_attn_vllm_v1", "cpu_attn"]


@dataclass
class EngineArgs(ParallelArgs, VllmOnlyArgs):
    """The engine's options: the keywords of `LLM`, and the flags of `minivllm serve`. Public."""

    model: str | None = option(None, "A Hugging Face model name, or a folder with a checkpoint.")
    _: KW_ONLY
    served_model_name: str | list[str] | None = operational(
        None, "The model's names in the API. Replies give the first. Default: the model."
    )
    tokenizer: str | None = option(None, "Another model or folder to take the tokenizer from.")
    revision: str | None = option(None, "The branch, tag or commit of the model.")
    tokenizer_revision: str | None = option(None, "The branch, tag or commit of the tokenizer.")
    download_dir: str | None = operational(
        None, "Where downloads go. Default: the Hugging Face cache."
    )
    trust_remote_code: bool = option(False, "Let the tokenizer run code from its repository.")
    dtype: Literal["auto", "bfloat16", "float16", "half", "float32", "float"] = option(
        "auto",
        "The type of weights and activations. auto is the checkpoint's, but bfloat16 in place of "
        "float16 for Gemma 2, Gemma 3 and GLM-4, which can overflow in it.",
    )
    quantization: (
        Literal[
            "fp8", "int8", "int4", "awq", "awq_marlin", "gptq", "gptq_marlin", "compressed-tensors"
        ]
        | None
    ) = option(
        None,
        "fp8, int8 and int4 round an ordinary checkpoint while it loads. A quantized one is "
        "recognised without this flag, which must then name its format.",
        "-q",
    )
    max_model_len: int | Literal["auto"] | None = option(
        None,
        "The most tokens in one request, prompt and output together. "
        "Default, -1 or auto: the model's, or less if that does not fit in memory.",
    )
    load_format: Literal["auto", "safetensors", "dummy"] = option(
        "auto", "dummy makes random weights from the config alone, for benchmarks."
    )
    model_impl: Literal["auto", "minivllm", "vllm", "transformers"] = option(
        "auto",
        "Whose code computes the model. auto is ours where we have the architecture, and else "
        "that of transformers. vllm means minivllm.",
    )
    hf_overrides: dict[str, Any] | None = option(None, "Fields that replace those of config.json.")
    rope_scaling: dict[str, Any] | None = option(None, "Short for that field of --hf-overrides.")
    rope_theta: float | None = option(None, "Short for that field of --hf-overrides.")
    skip_tokenizer_init: bool = option(False, "Load no tokenizer: token ids in, token ids out.")
    runner: Literal["auto", "generate", "pooling"] = option(
        "auto", "pooling gives vectors in place of text. auto goes by the model. See pooling.md."
    )
    convert: Literal["auto", "none", "embed", "classify", "reward"] = option(
        "auto", "What to pool for. auto is what the checkpoint was saved for."
    )
    task: _Task = option("auto", "The older form of --runner and --convert.")
    pooler_config: dict[str, Any] | None = option(
        None, "Replaces the checkpoint's pooling and normalisation. See pooling.md for the keys."
    )
    override_pooler_config: dict[str, Any] | None = option(None, "Its older name.")

    seed: int | None = option(0, "Seeds the requests that bring no seed. None is random.")
    generation_config: str = option(
        "auto",
        "Where sampling defaults come from: auto (the model's generation_config.json), "
        "vllm (neutral values) or a folder.",
    )
    override_generation_config: dict[str, Any] | None = option(
        None, "Sampling defaults that replace those of the generation config."
    )
    max_logprobs: int = operational(20, "The most logprobs per token; -1 is no limit.", minimum=-1)
    reasoning_parser: str | None = option(
        None,
        "How the model marks its thinking: qwen3, deepseek_r1, deepseek_v3, glm45, olmo3, "
        "mistral, seed_oss or none. Default: from the chat template.",
    )
    logprobs_mode: _LogprobsMode = option(
        "raw_logprobs",
        "What the logprobs of an output are: the model's own, or those that its token was drawn "
        "from after all sampling options; normalised, or as logits.",
    )
    structured_outputs_config: dict[str, Any] | None = option(
        None, "Defaults for structured output. See structured-output.md for the keys."
    )
    logits_processors: list[str | type] | None = option(
        None, "Classes that may change the logits of every request, each as module:Class."
    )

    gpu_memory_utilization: float | None = operational(
        None,
        "The share of the device's memory that the engine may fill. Default: 0.92 on a GPU; "
        "on a CPU, the weights and a quarter of what is then available.",
    )
    kv_cache_memory_bytes: int | None = operational(
        None, "The exact size of the KV cache.", minimum=1
    )
    num_gpu_blocks_override: int | None = operational(
        None, "The exact number of KV blocks, on any device.", minimum=1
    )
    kv_cache_dtype: Literal["auto", "fp8", "fp8_e4m3", "fp8_e5m2"] = option(
        "auto", "auto is --dtype. fp8 holds twice the tokens, less exactly. For the GPU kernels."
    )
    cpu_offload_gb: float = operational(
        0, "GiB of weights to keep on the host, and copy to the GPU in every step.", minimum=0
    )
    block_size: int = operational(
        16, "Tokens per KV block. Multiples of 16 are fastest.", minimum=1
    )
    enable_prefix_caching: bool | None = operational(True, "Reuse the KV of prefixes seen before.")
    kv_offloading_size: float | None = operational(
        None, "GiB of host memory for the blocks that the prefix cache evicts.", minimum=0
    )
    kv_transfer_config: dict[str, Any] | None = operational(
        None,
        "Keep KV blocks in host memory or a folder (kv-offload.md), or pass them between "
        "instances (disaggregated-prefill.md).",
    )

    max_num_seqs: int | None = operational(
        None, "The most requests that run at once. Default: by device.", minimum=1
    )
    max_num_batched_tokens: int | None = operational(
        None,
        "The most tokens that one step computes. Default on a CPU: 256 for a server, and 2048 "
        "offline. On a GPU, by its memory.",
        minimum=1,
    )
    enable_chunked_prefill: bool | None = operational(
        True, "Spread long prompts over several steps."
    )
    long_prefill_token_threshold: int = operational(
        0, "The most tokens that one request gets in a step; 0 is no limit.", minimum=0
    )
    scheduling_policy: Literal["fcfs", "priority"] = operational(
        "fcfs", "Serve in order of arrival, or by each request's priority, lowest first."
    )
    async_scheduling: bool | None = operational(
        None, "Schedule a step while the one before it runs. Default: on for a GPU or a pipeline."
    )
    speculative_config: dict[str, Any] | None = operational(
        None,
        "Guess tokens cheaply, and check several in one step. The output stays the same. "
        "See speculative-decoding.md for the keys.",
        "-sc",
    )
    spec_method: str | None = operational(None, "Short for --speculative-config.method.")
    spec_model: str | None = operational(None, "Short for --speculative-config.model.")
    spec_tokens: int | None = operational(
        None, "Short for --speculative-config.num_speculative_tokens.", minimum=1
    )

    enable_lora: bool = option(False, "Let requests name a LoRA adapter. See lora.md.")
    max_loras: int | None = operational(1, "The most adapters in one step.", minimum=1)
    max_lora_rank: int | None = operational(
        16, "The highest rank that an adapter may have.", minimum=1
    )
    lora_dtype: Literal["auto", "bfloat16", "float16", "float32"] | None = operational(
        "auto", "Adapters have the model's type, so this must be auto or that type."
    )
    max_cpu_loras: int | None = operational(
        None, "Adapters to keep in the host's memory. Default: 8, or --max-loras.", minimum=1
    )

    limit_mm_per_prompt: dict[str, Any] | None = operational(
        None, 'The most images in a prompt, as {"image": 4}. Default: 999. See images.md.'
    )
    mm_processor_kwargs: dict[str, Any] | None = option(None, "How images are resized and cut.")
    mm_processor_cache_gb: float = operational(
        0.25, "GiB of resized images to keep, for files that come again.", minimum=0
    )
    allowed_local_media_path: str | None = operational(
        None, "The folder that file: URLs may lead into."
    )
    allowed_media_domains: list[str] | None = operational(
        None, "Hosts to fetch images from; * is any with a public address. Default: none."
    )
    image_fetch_timeout: float = operational(10, "Seconds that fetching an image may take.")
    max_image_bytes: int = operational(2**25, "The most bytes in an image's file.", minimum=1)
    max_image_pixels: int = operational(
        2**26, "The most pixels in an image, as it comes.", minimum=1
    )
    enable_prompt_embeds: bool = operational(False, "Let a prompt be given as its embeddings.")

    device: Literal["auto", "cpu", "cuda"] = option("auto", "auto is cuda where there is one.")
    attention_backend: _Backend | _VllmBackend = option(
        "auto",
        "The kernels. auto is VLLM_ATTENTION_BACKEND, or else triton on a GPU and cpu (our C++) "
        "on a CPU. reference is plain torch, and slow.",
    )
    attention_config: dict[str, Any] | None = option(
        None, "Its one key, backend, is vLLM's other way to say --attention-backend.", "-ac"
    )
    batch_invariant: bool = option(
        False,
        "Give a request the same bits in any batch, which costs speed on a GPU. The C++ kernels "
        "always do. Also VLLM_BATCH_INVARIANT=1.",
    )
    disable_cascade_attn: bool | None = operational(
        False, "Let each request read a prefix that it shares with others by itself."
    )
    cpu_isa: Literal["auto", "avx512_bf16", "avx512_vnni", "avx512", "avx2", "portable"] = option(
        "auto", "The instruction set of the C++ kernels. auto is the best that the processor has."
    )
    num_threads: int | None = operational(
        None,
        "Threads of the C++ kernels. Default: OMP_NUM_THREADS, or the cores that we may use.",
        minimum=1,
    )
    enforce_eager: bool = operational(False, "Call each kernel from Python, and replay no graphs.")
    optimization_level: int | None = operational(
        None,
        "0: no graphs. 1: torch.compile and piecewise graphs. 2 and 3: full graphs too. "
        "Default: all graphs, and no torch.compile.",
        "-O",
    )
    compilation_config: dict[str, Any] | int | None = operational(
        None, "Graphs and torch.compile in detail. See gpu.md for the keys.", "-cc"
    )
    enable_sleep_mode: bool = operational(False, "Not needed: sleep works with it or without.")
    trace: str | None = operational(
        None, "Write a timeline of steps and requests to this file, for Perfetto."
    )
    disable_log_stats: bool = operational(False, "Do not log throughput and queue lengths.")

    @classmethod
    def add_cli_args(cls, parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
        from minivllm.config.flags import add_flags

        add_flags(parser, cls)
        return parser

    @classmethod
    def from_cli_args(cls: type[_Self], args: argparse.Namespace) -> _Self:
        names = [field.name for field in dataclasses.fields(cls)]
        return cls(**{name: getattr(args, name) for name in names if hasattr(args, name)})

    def create_engine_config(
        self, usage_context: Any = None, *, offline: bool = False
    ) -> VllmConfig:
        """Check the options and read the model's config. Imports no torch, loads no weights.

        `offline` prefers throughput to even gaps between tokens. `usage_context` is vLLM's label
        for its usage reports, of which we send none.
        """
        args = self._with_plain_values()
        if unused := check_options(args):
            logger.warning("Ignoring %s: nothing to tune here.", ", ".join(unused))
        values = conflicts.values_in(args, lambda name: getattr(type(args), name))
        for _, problem in conflicts.without_effect(values):
            raise ConfigError(problem)
        # Scripts set these whether or not they use an adapter, and a request for one is refused.
        sizes = ("max_loras", "max_lora_rank", "max_cpu_loras", "lora_dtype")
        if not args.enable_lora and (unused := [flag(name) for name in sizes if values(name)]):
            logger.warning("Ignoring %s: --enable-lora is off.", ", ".join(unused))
        args.speculative_config = with_short_flags(args)
        if args.gpu_memory_utilization is not None and not 0 < args.gpu_memory_utilization <= 1:
            raise ConfigError(
                "--gpu-memory-utilization is a share, above 0 and at most 1, "
                f"got {args.gpu_memory_utilization}."
            )
        if args.enable_chunked_prefill is False and args.long_prefill_token_threshold:
            raise ConfigError(
                "--long-prefill-token-threshold cuts prompts into chunks. "
                "Leave it out, or pass --enable-chunked-prefill."
            )
        if not math.isfinite(args.cpu_offload_gb):
            raise ConfigError(f"--cpu-offload-gb must be a size, got {args.cpu_offload_gb}.")
        if args.optimization_level not in (None, 0, 1, 2, 3):
            raise ConfigError(f"-O must be 0, 1, 2 or 3, got {args.optimization_level}.")
        reasoning_markers(args.reasoning_parser)  # refuses an unknown name
        compilation = CompilationConfig.from_options(
            args.compilation_config, args.optimization_level, args.enforce_eager
        )
        cache_gib = _number_in("VLLM_CPU_KVCACHE_SPACE", from_environment("CPU_KVCACHE_SPACE"))
        threads = _number_in("OMP_NUM_THREADS", os.environ.get("OMP_NUM_THREADS", "").split(",")[0])
        model = ModelConfig.from_args(args)
        if model.is_encoder:
            args = args._for_whole_prompts(model.max_model_len)
        return VllmConfig(
            model_config=model,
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
                enable_chunked_prefill=args.enable_chunked_prefill is not False,
                long_prefill_token_threshold=args.long_prefill_token_threshold,
                policy=args.scheduling_policy,
                async_scheduling=args.async_scheduling,
                offline=offline or model.pooling is not None,  # no stream waits for a step
            ),
            device_config=DeviceConfig(
                device=args.device,
                attention_backend=args._backend(),
                cpu_isa=args.cpu_isa,
                num_threads=args.num_threads or int(threads) or None,
                enforce_eager=compilation.cudagraph_mode is CUDAGraphMode.NONE,
                batch_invariant=args.batch_invariant or is_switched_on("BATCH_INVARIANT"),
                cpu_offload_bytes=int(args.cpu_offload_gb * 2**30),
                disable_cascade_attn=bool(args.disable_cascade_attn),
            ),
            compilation_config=compilation,
            parallel_config=ParallelConfig.from_args(args),
            speculative_config=SpeculativeConfig.from_args(args, model),
            log_stats=not args.disable_log_stats,
            trace=args.trace,
            reasoning_parser=args.reasoning_parser,
            structured_outputs_config=StructuredOutputsConfig.from_option(
                args.structured_outputs_config
            ),
            logits_processors=tuple(args.logits_processors or ()),
            logprobs_mode=args.logprobs_mode,
            kv_transfer_config=KVTransferConfig.from_options(
                args.kv_transfer_config, args.kv_offloading_size
            ),
            lora_config=args._lora_config(model.dtype) if args.enable_lora else None,
        )

    def _for_whole_prompts(self: _Self, longest: int) -> _Self:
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
        in_a_step = self.max_loras or 1
        on_the_host = self.max_cpu_loras or max(8, in_a_step)
        if on_the_host < in_a_step:
            raise ConfigError(
                f"--max-cpu-loras must be at least --max-loras ({in_a_step}), got {on_the_host}."
            )
        return LoRAConfig(in_a_step, self.max_lora_rank or 16, on_the_host)

    def _backend(self) -> str:
        """By our name, from whichever of the three places has one."""
        keys = dict(self.attention_config or {})
        in_config = _lowercase_name(keys.pop("backend", None))
        if keys:
            raise ConfigError(f"--attention-config takes only the key backend, got {keys}.")
        given = {self.attention_backend, in_config} - {"auto"}
        if len(set(map(_our_backend_name, given))) > 1:
            raise ConfigError("Give --attention-backend or --attention-config.backend, not both.")
        place = "--attention-config.backend" if given else "The variable VLLM_ATTENTION_BACKEND"
        name = given.pop() if given else _lowercase_name(from_environment("ATTENTION_BACKEND"))
        if name not in get_args(_Backend) + get_args(_VllmBackend):
            raise ConfigError(
                f"{place} must be one of {', '.join(get_args(_Backend))}, got {name!r}."
            )
        return _our_backend_name(name)

    def _with_plain_values(self: _Self) -> _Self:
        """Scripts pass paths, torch dtypes and NumPy numbers where the flags have text."""
        changes: dict[str, Any] = {"dtype": str(self.dtype).removeprefix("torch.")}
        changes["attention_backend"] = _lowercase_name(self.attention_backend)
        if isinstance(self.compilation_config, CompilationConfig):
            changes["compilation_config"] = vars(self.compilation_config)
        for name in ("pooler_config", "override_pooler_config", "kv_transfer_config"):
            if isinstance(getattr(self, name), PoolerConfig | KVTransferConfig):
                changes[name] = vars(getattr(self, name))
        structured: Any = self.structured_outputs_config
        if isinstance(structured, StructuredOutputsConfig):
            structured = changes["structured_outputs_config"] = vars(structured)
        if isinstance(structured, dict) and (parser := structured.get("reasoning_parser")):
            if self.reasoning_parser and self.reasoning_parser != parser:
                raise ConfigError(
                    f"--reasoning-parser is {self.reasoning_parser!r}, and "
                    f"--structured-outputs-config.reasoning_parser is {parser!r}. Give only one."
                )
            changes["reasoning_parser"] = parser
        if self.block_size is None:  # vLLM's own default
            changes["block_size"] = EngineArgs.block_size
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if isinstance(value, os.PathLike):
                changes[field.name] = os.fspath(value)
            elif type(value).__module__ == "numpy":
                changes[field.name] = value.tolist()
        return dataclasses.replace(self, **changes)


def _our_backend_name(name: str) -> str:
    name = name.removesuffix("_vllm_v1")
    return name if name == "flash_attn" else name.removesuffix("_attn")


def _lowercase_name(value: Any) -> str:
    """Of a string, or of a member of an enum."""
    return str(getattr(value, "name", value) or "auto").lower()


def _number_in(variable: str, text: str | None) -> float:
    """0 when the variable is unset."""
    try:
        if 0 <= (number := float(text or 0)) < 2**31:
            return number
    except ValueError:
        pass
    raise ConfigError(f"The variable {variable} must be a positive number, got {text!r}.")
