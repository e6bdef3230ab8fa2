"""EngineOptions: every option of the engine, declared once. EngineArgs resolves them."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

from minivllm.config.compilation import CompilationConfig
from minivllm.config.kv_transfer import KVTransferConfig
from minivllm.config.options.json_keys import (
    AttentionKeys,
    Backend,
    GenerationKeys,
    MediaLimitKeys,
    PoolerConfig,
    SpeculativeKeys,
    StructuredOutputsConfig,
    VllmBackend,
)
from minivllm.config.options.option import operational, option, secret
from minivllm.config.options.vllm_only import VllmOnlyArgs
from minivllm.config.parallel import ParallelArgs

_GIB = {"minimum": 0, "maximum": 10**9}
_LogprobsMode = Literal["raw_logprobs", "processed_logprobs", "raw_logits", "processed_logits"]
_Quantization = Literal[
    "fp8", "int8", "int4", "awq", "awq_marlin", "gptq", "gptq_marlin", "compressed-tensors",
    "modelopt", "modelopt_fp4", "modelopt_mixed", "mxfp4", "gguf",
]  # fmt: skip
_Task = Literal[
    "auto", "generate", "transcription", "embed", "embedding", "classify", "score", "reward"
]


@dataclass
class EngineOptions(ParallelArgs, VllmOnlyArgs):
    model: str | None = option(
        None,
        "A Hugging Face model name, a folder with a checkpoint, or a GGUF file. "
        "user/repo-GGUF:Q8_0 picks one of a repository's GGUF files; the default is Q4_K_M.",
    )
    _: KW_ONLY
    served_model_name: str | list[str] | None = operational(
        None, "The model's names in the API. Replies give the first. Default: the model."
    )
    tokenizer: str | None = option(None, "Another model or folder to take the tokenizer from.")
    mmproj: str | None = option(
        None, "The GGUF file of a GGUF model's vision tower. Default: the one beside the model."
    )
    revision: str | None = option(None, "The branch, tag or commit of the model.")
    tokenizer_revision: str | None = option(None, "The branch, tag or commit of the tokenizer.")
    download_dir: str | None = operational(
        None, "Where downloads go. Default: the Hugging Face cache."
    )
    hf_token: str | bool | None = secret(
        "A token for gated and private models. It sets HF_TOKEN, which is the safer way to give "
        "it, as `ps` shows a flag to all users. Without a value: that of `hf auth login`."
    )
    trust_remote_code: bool = option(False, "Let the tokenizer run code from its repository.")
    dtype: Literal["auto", "bfloat16", "float16", "half", "float32", "float"] = option(
        "auto",
        "The type of weights and activations. auto is the checkpoint's, but bfloat16 in place of "
        "float16 for Gemma 2, Gemma 3 and GLM-4, which can overflow in it, and for GGUF.",
    )
    quantization: _Quantization | None = option(
        None,
        "fp8, int8 and int4 quantize an unquantized checkpoint while it loads. A quantized "
        "checkpoint is recognised without this flag; if given, the flag must name its format.",
        "-q",
    )
    max_model_len: int | Literal["auto"] | None = option(
        None,
        "The most tokens in one request, prompt and output together. "
        "Default, -1 or auto: the model's, or less if that does not fit in memory.",
    )
    load_format: Literal["auto", "hf", "safetensors", "pt", "gguf", "dummy"] = option(
        "auto",
        "auto and hf read safetensors, or else pytorch_model.bin, which pt asks for. dummy makes "
        "random weights from the config alone, for benchmarks.",
    )
    model_impl: Literal["auto", "minivllm", "vllm", "transformers"] = option(
        "auto",
        "Which implementation runs the model. auto is minivllm's if it has the architecture, and "
        "otherwise that of transformers. vllm means minivllm.",
    )
    hf_overrides: dict[str, Any] | None = option(None, "Fields that replace those of config.json.")
    rope_scaling: dict[str, Any] | None = option(None, "Short for --hf-overrides.rope_scaling.")
    rope_theta: float | None = option(None, "Short for --hf-overrides.rope_theta.")
    skip_tokenizer_init: bool = option(False, "Load no tokenizer: token ids in, token ids out.")
    runner: Literal["auto", "generate", "pooling"] = option(
        "auto", "pooling returns embeddings or scores in place of text. auto goes by the model."
    )
    convert: Literal["auto", "none", "embed", "classify", "reward"] = option(
        "auto", "The task of a pooling model. auto is what the checkpoint was saved for."
    )
    task: _Task = option("auto", "The older form of --runner and --convert.")
    pooler_config: dict[str, Any] | None = option(
        None, "Overrides the checkpoint's pooling and normalization.", keys=PoolerConfig
    )
    override_pooler_config: dict[str, Any] | None = option(
        None, "Same as --pooler-config.", keys=PoolerConfig
    )

    seed: int | None = option(0, "The seed for requests that have none. None is random.")
    generation_config: str = option(
        "auto",
        "Where sampling defaults come from: auto (the model's generation_config.json), "
        "vllm (neutral values) or a folder.",
    )
    override_generation_config: dict[str, Any] | None = option(
        None, "Sampling defaults that override the generation config.", keys=GenerationKeys
    )
    max_logprobs: int = operational(20, "The most logprobs per token; -1 is no limit.", minimum=-1)
    reasoning_parser: str | None = option(
        None,
        "How the model marks its reasoning, by vLLM's name, such as qwen3, gemma4 or "
        "openai_gptoss. With none, it stays in the content. Default: from the chat template.",
    )
    logprobs_mode: _LogprobsMode = option(
        "raw_logprobs",
        "Whether logprobs are reported before (raw) or after (processed) the sampling parameters "
        "apply, and whether as log-probabilities or as logits.",
    )
    structured_outputs_config: dict[str, Any] | None = option(
        None, "Defaults for structured output.", keys=StructuredOutputsConfig
    )
    logits_processors: list[str | type] | None = option(
        None, "Classes that may change the logits of every request, each as module:Class."
    )

    gpu_memory_utilization: float | None = operational(
        None,
        "The fraction of the device's memory that the engine may fill. Default: 0.92 on a GPU; "
        "on a CPU, the weights and a quarter of what is then available.",
        "--device-memory-utilization",
    )
    kv_cache_memory_bytes: int | None = operational(
        None, "The exact size of the KV cache.", minimum=1
    )
    num_gpu_blocks_override: int | None = operational(
        None, "The exact number of KV blocks, on any device.", minimum=1
    )
    kv_cache_dtype: Literal["auto", "int8", "fp8", "fp8_e4m3", "fp8_e5m2"] = option(
        "auto",
        "auto is --dtype. The others hold about twice the tokens at lower precision: int8 on a "
        "CPU, where it also speeds up long contexts, and fp8 on a GPU.",
    )
    cpu_offload_gb: float = operational(
        0, "GiB of weights to keep on the host, and copy to the GPU in every step.", **_GIB
    )
    block_size: int = operational(
        16, "Tokens per KV block. Multiples of 16 are fastest.", minimum=1
    )
    enable_prefix_caching: bool | None = operational(True, "Reuse the KV of prefixes seen before.")
    kv_offloading_size: float | None = operational(
        None, "GiB of host memory for the blocks that the prefix cache evicts.", **_GIB
    )
    kv_transfer_config: dict[str, Any] | None = operational(
        None,
        "Offload KV blocks to host memory or a folder, or transfer them between instances for "
        "disaggregated prefill.",
        keys=KVTransferConfig,
    )
    cache_dir: str | None = operational(
        None, "A folder that keeps packed weights and the prefix cache for the next start."
    )
    cache_dir_size: float | None = operational(
        None,
        "GiB that --cache-dir may hold, for all models together. Default: 32.",
        minimum=0.001,
        maximum=10**9,
    )

    max_num_seqs: int | None = operational(
        None,
        "The most requests that run at once. Default: by device and recurrent state.",
        minimum=1,
    )
    max_num_batched_tokens: int | None = operational(
        None,
        "The most tokens that one step computes. Default on a CPU: 2048, and a server takes "
        "fewer, by the time that its steps are measured to take. On a GPU, by its memory. More, "
        "if a Gemma 4 image needs it.",
        minimum=1,
    )
    enable_chunked_prefill: bool | None = operational(
        True, "Spread the prefill of a long prompt over several steps."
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
    stream_interval: int = operational(
        1, "The fewest new tokens in a streamed output, but for the first and the last.", minimum=1
    )
    speculative_config: dict[str, Any] | None = operational(
        None,
        "Speculative decoding: draft tokens cheaply, and verify several in one step. The output "
        "stays the same.",
        "-sc",
        keys=SpeculativeKeys,
    )
    spec_method: str | None = operational(None, "Short for --speculative-config.method.")
    spec_model: str | None = operational(None, "Short for --speculative-config.model.")
    spec_tokens: int | None = operational(
        None, "Short for --speculative-config.num_speculative_tokens.", minimum=1
    )

    enable_lora: bool = option(False, "Let requests name a LoRA adapter.")
    max_loras: int | None = operational(1, "The most adapters in one step.", minimum=1)
    max_lora_rank: int | None = operational(
        16, "The highest rank that an adapter may have.", minimum=1
    )
    lora_dtype: Literal["auto", "bfloat16", "float16", "float32"] | None = operational(
        "auto", "Adapters have the model's type, so this must be auto or that type."
    )
    lora_extra_vocab_size: int | None = option(
        0, "How many tokens an adapter may add to the vocabulary.", minimum=0, maximum=1 << 20
    )
    max_cpu_loras: int | None = operational(
        None, "Adapters to keep in the host's memory. Default: 8, or --max-loras.", minimum=1
    )

    language_model_only: bool = operational(
        False, "Serve only text with a vision model. Its vision tower is neither built nor loaded."
    )
    limit_mm_per_prompt: dict[str, Any] | None = operational(
        None, 'The most images in a prompt, as {"image": 4}. Default: 999.', keys=MediaLimitKeys
    )
    mm_processor_kwargs: dict[str, Any] | None = option(None, "How images are resized and tiled.")
    mm_processor_cache_gb: float = operational(
        0.25, "GiB of resized images to cache, for files that are sent again.", **_GIB
    )
    allowed_local_media_path: str | None = operational(
        None, "The folder that file: URLs may point into."
    )
    allowed_media_domains: list[str] | None = operational(
        None, "Hosts to fetch images from; * is any with a public address. Default: none."
    )
    image_fetch_timeout: float = operational(
        10, "Seconds that fetching an image may take.", minimum=0.001, maximum=10**9
    )
    max_image_bytes: int = operational(2**25, "The most bytes in an image's file.", minimum=1)
    max_image_pixels: int = operational(
        2**26, "The most pixels in an image, before resizing.", minimum=1
    )
    enable_prompt_embeds: bool = operational(False, "Let a prompt be given as its embeddings.")

    device: Literal["auto", "cpu", "cuda"] = option("auto", "auto is cuda if there is a GPU.")
    attention_backend: Backend | VllmBackend = option(
        "auto",
        "The kernels. auto is VLLM_ATTENTION_BACKEND, or else triton on a GPU and cpu (the C++ "
        "kernels) on a CPU. reference is plain torch, and slow.",
    )
    attention_config: dict[str, Any] | None = option(
        None, "vLLM's other way to choose the attention backend.", "-ac", keys=AttentionKeys
    )
    linear_backend: str | None = option(
        "auto",
        "On a GPU, humming runs quantized matmuls in humming-kernels, and torch runs FP8 ones of "
        "many tokens in torch's _scaled_mm. auto is triton. Any other name gets a warning.",
    )
    moe_backend: str | None = option(
        "auto",
        "On a GPU, humming runs quantized experts in humming-kernels, and torch runs unquantized "
        "ones of many tokens in torch's grouped_mm. auto is triton. Any other name gets a "
        "warning.",
    )
    kernel_config: dict[str, Any] | None = option(
        None, "vLLM's other way to give linear_backend and moe_backend. Other keys get a warning."
    )
    gdn_prefill_backend: str | None = option(
        "auto",
        "fla runs long prompts of Gated DeltaNet layers in flash-linear-attention, on a GPU. auto "
        "is triton. Any other name gets a warning.",
    )
    batch_invariant: bool = option(
        False,
        "Make a request's output bit-identical in any batch, which costs speed on a GPU. The C++ "
        "kernels are always batch-invariant. Also VLLM_BATCH_INVARIANT=1.",
    )
    disable_cascade_attn: bool | None = operational(
        False, "Turn off cascade attention, which reads a shared prefix once for all requests."
    )
    cpu_isa: Literal["auto", "avx512_bf16", "avx512_vnni", "avx512", "avx2", "portable"] = option(
        "auto", "The instruction set of the C++ kernels. auto is the best that the processor has."
    )
    gpu_timeout_seconds: int = operational(
        60, "Seconds after which a GPU that has not finished a step counts as hung.", minimum=1
    )
    num_threads: int | None = operational(
        None,
        "Threads of the C++ kernels. Default: OMP_NUM_THREADS, or the available cores.",
        minimum=1,
    )
    enforce_eager: bool = operational(False, "Call each kernel from Python, and replay no graphs.")
    optimization_level: int | None = operational(
        None,
        "0: no graphs. 1: torch.compile and piecewise graphs. 2 and 3: full graphs too. "
        "Default: all graphs, and no torch.compile.",
        "-O",
        minimum=0,
        maximum=3,
    )
    compilation_config: dict[str, Any] | int | None = operational(
        None, "CUDA graphs and torch.compile in detail.", "-cc", keys=CompilationConfig
    )
    cudagraph_capture_sizes: list[int] | None = operational(
        None, "Short for --compilation-config.cudagraph_capture_sizes."
    )
    max_cudagraph_capture_size: int | None = operational(
        None, "Short for --compilation-config.max_cudagraph_capture_size."
    )
    enable_sleep_mode: bool = operational(False, "Not needed: sleep works with it or without.")
    trace: str | None = operational(
        None, "Write a timeline of steps and requests to this file, for Perfetto."
    )
    log_level: Literal["DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL"] | None = operational(
        None, "How much the engine logs. It sets MINIVLLM_LOGGING_LEVEL. Default: INFO."
    )
    disable_log_stats: bool = operational(False, "Do not log throughput and queue lengths.")
