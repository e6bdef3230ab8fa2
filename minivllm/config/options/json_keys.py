"""The keys of the engine's JSON options, each declared like an option.

The keys of --compilation-config and --kv-transfer-config are in compilation.py and kv_transfer.py.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

from minivllm.config.options.option import absent, ignored, option

Backend = Literal["auto", "triton", "cuda", "flash_attn", "flashinfer", "cpu", "reference"]
VllmBackend = Literal["triton_attn", "cpu_attn"]
_Method = Literal[
    "ngram",
    "[ngram]",
    "draft_model",
    "eagle3",
    "mtp",
    "qwen3_next_mtp",
    "qwen3_5_mtp",
    "deepseek_mtp",
    "glm4_moe_mtp",
    "glm4_moe_lite_mtp",
    "custom_class",
    "none",
]
_PoolingType = Literal["ALL", "CLS", "LAST", "MEAN", "MAX"]
_PoolingTask = Literal["embed", "classify", "token_embed", "token_classify"]
_SAMPLING_DEFAULT = "The default of this sampling parameter."


@dataclass(frozen=True)
class SpeculativeKeys:
    """The keys of --speculative-config."""

    method: _Method | None = option(
        None,
        "Default: mtp without a model, else draft_model, or eagle3 if its name says so. "
        "none turns off the checkpoint's MTP head.",
    )
    model: str | None = option(
        None, "The draft model's name or folder, or for custom_class a module.Class."
    )
    num_speculative_tokens: int = option(
        8, "The most tokens in a draft. For mtp the default is 4.", minimum=1, maximum=127
    )
    adaptive: bool = option(
        True,
        "Draft only as many tokens as pay off. vLLM lacks this key, and behaves as with false.",
    )
    disable_by_batch_size: int | None = option(
        None, "Draft nothing in a step of more requests than this.", minimum=1
    )
    prompt_lookup_min: int = option(
        2, "For ngram, the shortest match. Given alone, it sets both.", minimum=1, maximum=127
    )
    prompt_lookup_max: int = option(
        8, "For ngram, the longest match. Given alone, it sets both.", minimum=1, maximum=1024
    )
    revision: str | None = option(None, "--revision for the draft model.")
    quantization: str | None = option(None, "--quantization for the draft model.")
    max_model_len: int | None = option(None, "--max-model-len for the draft model.", minimum=1)
    enforce_eager: bool = option(False, "--enforce-eager for the draft model.")

    draft_tensor_parallel_size: int = absent("choosing the draft's tensor-parallel size", 1)
    parallel_drafting: bool = absent("parallel drafting", False)
    rejection_sample_method: str = absent("this way of accepting drafts", "standard", "strict")

    attention_backend: Any = ignored()
    code_revision: Any = ignored()
    disable_log_stats: Any = ignored()
    disable_padded_drafter_batch: Any = ignored()
    draft_sample_method: Any = ignored()
    moe_backend: Any = ignored()
    use_local_argmax_reduction: Any = ignored()


@dataclass
class PoolerConfig:
    """The keys of --pooler-config, which override the checkpoint's settings. Public."""

    pooling_type: _PoolingType | None = option(
        None, "How the hidden states become one vector. ALL gives a vector for each token."
    )
    seq_pooling_type: _PoolingType | None = option(None, "Same as pooling_type.")
    tok_pooling_type: _PoolingType | None = option(None, "Same as pooling_type.")
    task: _PoolingTask | None = option(None, "The task of a request that names none.")
    dimensions: int | None = option(None, "Truncate embeddings to this length.", minimum=1)
    use_activation: bool | None = option(
        None, "Normalize embeddings, and turn a classifier's logits into probabilities."
    )
    normalize: bool | None = option(None, "Same as use_activation.")
    activation: bool | None = option(None, "Same as use_activation.")
    softmax: bool | None = option(None, "Same as use_activation.")


@dataclass(frozen=True)
class StructuredOutputsConfig:
    """The keys of --structured-outputs-config. Public."""

    backend: str = option("auto", "Has no effect: llguidance serves every backend.")
    disable_fallback: bool = option(False, "Has no effect: there is no other backend.")
    disable_any_whitespace: bool = option(False, "Allow no whitespace between JSON tokens.")
    disable_additional_properties: bool = option(
        False, "Allow only the properties that a schema lists."
    )
    reasoning_parser: str = option("", "Same as --reasoning-parser.")
    enable_in_reasoning: bool = option(
        False, "Constrain the output from its first token, which leaves no room for reasoning."
    )


@dataclass(frozen=True)
class GenerationKeys:
    """The keys of --override-generation-config, and those read from generation_config.json."""

    temperature: float | None = option(None, _SAMPLING_DEFAULT)
    top_p: float | None = option(None, _SAMPLING_DEFAULT)
    top_k: int | None = option(None, _SAMPLING_DEFAULT)
    min_p: float | None = option(None, _SAMPLING_DEFAULT)
    repetition_penalty: float | None = option(None, _SAMPLING_DEFAULT)
    presence_penalty: float | None = option(None, _SAMPLING_DEFAULT)
    frequency_penalty: float | None = option(None, _SAMPLING_DEFAULT)
    max_tokens: int | None = option(None, _SAMPLING_DEFAULT)
    max_new_tokens: int | None = option(None, "Same as max_tokens.")
    suppress_tokens: list[int] | None = option(
        None, "The ids that are never sampled, in place of the model's.", minimum=0
    )


@dataclass(frozen=True)
class AttentionKeys:
    """The keys of --attention-config."""

    backend: Backend | VllmBackend = option("auto", "Same as --attention-backend.")


@dataclass(frozen=True)
class MediaCountKeys:
    """The long form of one limit of --limit-mm-per-prompt."""

    count: int = option(999, "The most items of this kind in a prompt.", minimum=0)

    # vLLM uses these media dimensions only to size the inputs of its memory profiling.
    width: Any = ignored()
    height: Any = ignored()
    num_frames: Any = ignored()
    length: Any = ignored()


def _media_limit(help: str) -> Any:
    return option(None, help, minimum=0, keys=MediaCountKeys)


@dataclass(frozen=True)
class MediaLimitKeys:
    """The keys of --limit-mm-per-prompt."""

    image: int | dict[str, Any] | None = _media_limit("The most images. 0 serves only text.")
    video: int | dict[str, Any] | None = _media_limit("Has no effect: no model takes video.")
    audio: int | dict[str, Any] | None = _media_limit("Has no effect: Whisper takes one recording.")
