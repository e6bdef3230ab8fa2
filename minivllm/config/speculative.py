"""SpeculativeConfig: the keys of --speculative-config, and whether a draft fits its target."""

from __future__ import annotations

import logging
import re
from dataclasses import dataclass, replace
from typing import Any

from minivllm.config.eagle3 import head_config
from minivllm.config.model import ModelConfig
from minivllm.config.options.engine_options import EngineOptions
from minivllm.config.options.option import check_options, flag
from minivllm.protocol.errors import ConfigError

logger = logging.getLogger(__name__)

_PROPOSERS = {
    "ngram": "minivllm.spec_decode.ngram:NgramProposer",
    "draft_model": "minivllm.spec_decode.draft_model:DraftModelProposer",
    "eagle3": "minivllm.spec_decode.eagle3:Eagle3Proposer",
    "custom_class": "",  # `model` names it
}
_FOR_NGRAM: dict[str, type] = {"prompt_lookup_min": int, "prompt_lookup_max": int}
_FOR_MODELS = {"revision": str, "quantization": str, "max_model_len": int, "enforce_eager": bool}
_KEYS = {"method": str, "model": str, "num_speculative_tokens": int, "adaptive": bool}
_KEYS |= {"disable_by_batch_size": int} | _FOR_NGRAM | _FOR_MODELS
_SHORT = {"spec_method": "method", "spec_model": "model", "spec_tokens": "num_speculative_tokens"}
_DRAFT_FLAGS = re.compile(r"--(quantization|revision|max-model-len)\b")
_LIMITS = {"num_speculative_tokens": 127, "prompt_lookup_min": 127, "prompt_lookup_max": 1024}
_TYPE_NAMES = {int: "a positive integer", str: "a string", bool: "true or false"}
# vLLM's keys for what we lack, with the values that ask for nothing.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "draft_tensor_parallel_size": (1,),
    "parallel_drafting": (False,),
    "disable_logprobs": (False,),
    "rejection_sample_method": ("standard", "strict"),
    "acceptance_method": ("rejection_sampler",),
}
# These tune vLLM's own drafter, and cannot change an answer.
_IGNORED = frozenset(
    "attention_backend code_revision disable_log_stats disable_mqa_scorer draft_sample_method "  # noqa: SIM905
    "disable_padded_drafter_batch moe_backend use_local_argmax_reduction".split()
)


@dataclass(frozen=True)
class SpeculativeConfig:
    method: str
    model: str | None = None
    num_speculative_tokens: int = 8  # the most in one draft
    adaptive: bool = True  # False always drafts that many
    disable_by_batch_size: int | None = None
    prompt_lookup_min: int = 2
    prompt_lookup_max: int = 8
    enforce_eager: bool = False
    draft_model_config: ModelConfig | None = None

    @classmethod
    def from_args(cls, args: EngineOptions, target: ModelConfig) -> SpeculativeConfig | None:
        if not (keys := _checked_keys(args.speculative_config or {})):
            return None
        if args.logits_processors:
            raise ConfigError(
                "--logits-processors must see each token before the next is drawn, which rules "
                "out --speculative-config. Leave one of them out."
            )
        if not {"generate", "transcription"} & set(target.supported_tasks):
            raise ConfigError(f"{target.model} generates no text. Leave --speculative-config out.")
        keys["method"] = method = _method(keys.get("method"), keys.get("model"))
        has_weights = method not in ("ngram", "custom_class")
        idle = ({} if method == "ngram" else _FOR_NGRAM) | ({} if has_weights else _FOR_MODELS)
        if unused := sorted(keys.keys() & (_IGNORED | idle.keys())):
            logger.warning(
                "Ignoring %s of --speculative-config: nothing to tune.", ", ".join(unused)
            )
        keys = {name: value for name, value in keys.items() if name not in unused}
        if lengths := [keys[name] for name in _FOR_NGRAM if name in keys]:  # one stands for both
            if lengths[0] > lengths[-1]:
                raise _error(f"prompt_lookup_min must be at most prompt_lookup_max, got {lengths}.")
            keys |= {"prompt_lookup_min": lengths[0], "prompt_lookup_max": lengths[-1]}
        if has_weights:
            options = {n: keys.pop(n, None) for n in ("revision", "quantization", "max_model_len")}
            options |= {"dtype": target.dtype, "generation_config": "vllm"}
            options |= {"download_dir": args.download_dir, "load_format": args.load_format}
            draft_args = type(args)(keys["model"], **options)
            keys["draft_model_config"] = _draft_model_config(method, draft_args, target)
            _check_quantization(keys["draft_model_config"])
        return cls(**keys)

    @property
    def proposer_class(self) -> str:
        return _PROPOSERS[self.method] or str(self.model)


def with_short_flags(args: EngineOptions) -> dict[str, Any] | None:
    """--speculative-config, with the keys that were given as flags of their own."""
    keys = dict(args.speculative_config or {})
    for name, key in _SHORT.items():
        if (value := getattr(args, name)) is not None:
            if keys.get(key) not in (None, value):
                raise _error(
                    f"{key} is {keys[key]!r}, and {flag(name)} is {value!r}. Give only one."
                )
            keys[key] = value
    return keys or None


def _checked_keys(given: dict[str, Any]) -> dict[str, Any]:
    keys = {}
    for name, raw in given.items():
        value: Any = str(raw) if hasattr(raw, "__fspath__") else raw
        if value is None or value in _NEUTRAL.get(name, ()):
            continue
        if name in _NEUTRAL:
            raise _error(f"{name} can only be {_NEUTRAL[name][0]!r}, got {value!r}. Leave it out.")
        if name not in _KEYS and name not in _IGNORED:
            raise _error(f"there is no key {name}. The keys are {', '.join(_KEYS)}.")
        kind, actual = _KEYS.get(name), type(value)
        if kind and (actual is not kind or (type(value) is int and value < 1)):
            raise _error(f"{name} must be {_TYPE_NAMES[kind]}, got {value!r}.")
        if name in _LIMITS and value > _LIMITS[name]:
            raise _error(f"{name} must be at most {_LIMITS[name]}, got {value}.")
        keys[name] = value
    return keys


def _method(method: str | None, model: str | None) -> str:
    """Without one, the model's name tells."""
    name = (model or "").lower().rstrip("/").rpartition("/")[2]
    hints = {"ngram": name in ("ngram", "[ngram]"), "eagle3": "eagle3" in name}
    hints |= {"eagle": "eagle-" in name, "draft_model": True}
    method = (method or next(filter(hints.get, hints))).strip("[]")
    if method not in _PROPOSERS:
        raise _error(f"the method {method} is not supported. Choose {', '.join(_PROPOSERS)}.")
    if method == "ngram" and model and not hints["ngram"]:
        raise _error(f"ngram needs no model, got {model}. Leave the model or the method out.")
    if method != "ngram" and not model:
        raise _error(f"{method} needs a model. Name one, or choose the method ngram.")
    return method


def _draft_model_config(method: str, args: EngineOptions, target: ModelConfig) -> ModelConfig:
    try:
        check_options(args)
        if method == "eagle3":
            return head_config(args, target)
        draft = ModelConfig.from_args(args)
    except ConfigError as error:
        # The draft was read as a model of its own, so the error names the target's flags.
        cause = _DRAFT_FLAGS.sub(lambda m: f"-sc.{m[1].replace('-', '_')}", str(error))
        raise _error(f"the draft model cannot be used. {cause}") from error
    if "generate" not in draft.supported_tasks:
        raise _error(f"{draft.model} does not continue text. Choose a small language model.")
    _check_vocabulary(draft, target)
    # It is small, and the target's number of ranks may not divide its heads. An EAGLE-3 head is
    # divided, since its KV lies in the target's blocks.
    return replace(draft, is_replicated=True)


def _check_quantization(draft: ModelConfig) -> None:
    """The loader refuses these too, but later, and by the name of the target's flag."""
    stored = (draft.hf_fields.get("quantization_config") or {}).get("quant_method")
    choices = [str(stored).lower()] if stored else ["fp8", "int8", "int4"]
    if draft.quantization and draft.quantization.lower().removesuffix("_marlin") not in choices:
        raise _error(
            f"quantization is {draft.quantization}, but the draft {draft.model} is "
            f"{f'in {stored}' if stored else 'not quantized'}. Set -sc.quantization to "
            f"{' or '.join(choices)}, or leave it out."
        )


def _check_vocabulary(draft: ModelConfig, target: ModelConfig) -> None:
    """The tables may differ in their padding, if the tokenizers are known to agree."""
    files = [config.source.read_json("tokenizer.json") or {} for config in (draft, target)]
    ours, theirs = [(file.get("model") or {}).get("vocab") for file in files]
    sizes = draft.get_vocab_size(), target.get_vocab_size()
    if ours != theirs if ours and theirs else sizes[0] != sizes[1]:
        raise _error(
            f"the vocabulary of the draft, {draft.model} ({sizes[0]:,} tokens), is not that of "
            f"{target.model} ({sizes[1]:,}), so its token ids would mean other text. Choose a "
            "smaller model with the same tokenizer, or the method ngram."
        )


def _error(text: str) -> ConfigError:
    return ConfigError(f"In --speculative-config, {text}")
