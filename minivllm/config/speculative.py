"""SpeculativeConfig: resolves --speculative-config, and checks that a draft fits its target."""

from __future__ import annotations

import logging
import re
from dataclasses import dataclass, replace
from typing import Any

from minivllm.config.checkpoint.hf_quantization import method_of
from minivllm.config.draft_heads import eagle3_config, mtp_config
from minivllm.config.model import ModelConfig
from minivllm.config.options.engine_options import EngineOptions
from minivllm.config.options.json_keys import SpeculativeKeys
from minivllm.config.options.option import check_options, checked_keys, flag, warn_ignored
from minivllm.protocol.errors import ConfigError

logger = logging.getLogger(__name__)

_PROPOSERS = {
    "ngram": "minivllm.spec_decode.ngram:NgramProposer",
    "draft_model": "minivllm.spec_decode.draft_model:DraftModelProposer",
    "eagle3": "minivllm.spec_decode.eagle3:Eagle3Proposer",
    "mtp": "minivllm.spec_decode.mtp:MTPProposer",
    "custom_class": "",  # a custom proposer's class is named by the key `model`
}
_FOR_NGRAM = ("prompt_lookup_min", "prompt_lookup_max")
_FOR_DRAFT_MODELS = ("revision", "quantization", "max_model_len", "enforce_eager")
_SHORT = {"spec_method": "method", "spec_model": "model", "spec_tokens": "num_speculative_tokens"}
_DRAFT_FLAGS = re.compile(r"--(quantization|revision|max-model-len)\b")
_FLAG = "--speculative-config"
MTP_TOKENS = 4  # the head is trained to draft one token, so it is seldom right much further


@dataclass(frozen=True)
class SpeculativeConfig(SpeculativeKeys):
    """The keys, with the method decided and the draft model's config read."""

    draft_model_config: ModelConfig | None = None
    is_default: bool = False  # nobody asked for it, so a head that cannot be loaded is left out

    @classmethod
    def from_args(cls, args: EngineOptions, target: ModelConfig) -> SpeculativeConfig | None:
        keys = checked_keys(cls, args.speculative_config, _FLAG)
        if not keys and (head := _default_head(args, target)):
            return cls("mtp", None, MTP_TOKENS, draft_model_config=head, is_default=True)
        if keys.get("method") == "none" and len(keys) > 1:
            raise _error("the method none drafts nothing, so leave the other keys out.")
        if not keys or keys.get("method") == "none":
            return None
        if args.logits_processors:
            raise ConfigError(
                "--logits-processors must see each token before the next is sampled, which "
                "rules out --speculative-config. Leave one of them out."
            )
        if not {"generate", "transcription"} & set(target.supported_tasks):
            raise ConfigError(f"{target.model} generates no text. Leave --speculative-config out.")
        keys["method"] = method = _method(keys.get("method"), keys.get("model"))
        has_weights = method not in ("ngram", "custom_class")
        if has_weights and target.extra_vocab_size:
            raise _error(
                f"{method} has no embeddings for the tokens of --lora-extra-vocab-size. Leave "
                "one of them out, or choose the method ngram."
            )
        unused = [name for name in _FOR_NGRAM if name in keys and method != "ngram"]
        unused += [name for name in _FOR_DRAFT_MODELS if name in keys and not has_weights]
        warn_ignored(unused, _FLAG)
        keys = {name: value for name, value in keys.items() if name not in unused}
        # An n-gram length that is given alone sets both the minimum and the maximum.
        if lengths := [keys[name] for name in _FOR_NGRAM if name in keys]:
            if lengths[0] > lengths[-1]:
                raise _error(f"prompt_lookup_min must be at most prompt_lookup_max, got {lengths}.")
            keys |= {"prompt_lookup_min": lengths[0], "prompt_lookup_max": lengths[-1]}
        if method == "mtp":
            keys = {"num_speculative_tokens": MTP_TOKENS} | keys
            keys["draft_model_config"] = _mtp_head(keys, target)
        elif has_weights:
            draft_args = type(args)(
                keys["model"],
                revision=keys.get("revision"),
                quantization=keys.get("quantization"),
                max_model_len=keys.get("max_model_len"),
                dtype=target.dtype,  # type: ignore[arg-type]
                generation_config="vllm",
                download_dir=args.download_dir,
                # A draft may be in another format than its model, unless pickles are ruled out.
                load_format=kind
                if (kind := args.load_format) in ("dummy", "safetensors")
                else "auto",
                language_model_only=True,  # a draft model never sees images
            )
            keys["draft_model_config"] = _draft_model_config(method, draft_args, target)
            _check_quantization(keys["draft_model_config"])
        return cls(**keys)

    @property
    def draft_name(self) -> str:
        return "its MTP head" if self.method == "mtp" else f"the draft {self.model}"

    @property
    def proposer_class(self) -> str:
        return _PROPOSERS[str(self.method)] or str(self.model)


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


def _method(method: str | None, model: str | None) -> str:
    """The method as given, or else as the draft model's name suggests."""
    name = (model or "").lower().rstrip("/").rpartition("/")[2]
    names_ngram = name in ("ngram", "[ngram]")
    if method == "[ngram]" or (method is None and names_ngram):
        method = "ngram"
    elif (method or "").endswith("_mtp") or not (method or model):
        method = "mtp"
    elif method is None:
        method = "eagle3" if "eagle3" in name else "eagle" if "eagle-" in name else "draft_model"
    if method not in _PROPOSERS:
        raise _error(f"the method {method} is not supported. Choose {', '.join(_PROPOSERS)}.")
    if method == "ngram" and model and not names_ngram:
        raise _error(f"ngram needs no model, got {model}. Leave the model or the method out.")
    if method not in ("ngram", "mtp") and not model:
        raise _error(f"{method} needs a model. Name one, or choose the method ngram.")
    return method


def _default_head(args: EngineOptions, target: ModelConfig) -> ModelConfig | None:
    """Drafts change no token, so a checkpoint's own head is used wherever it can be."""
    is_ruled_out = args.logits_processors or args.pipeline_parallel_size > 1 or target.pooling
    if is_ruled_out or target.extra_vocab_size or target.load_format == "dummy":
        return None
    try:
        return mtp_config(target)
    except ConfigError as error:  # the loader stops the start if it cannot read the weights either
        logger.warning("Running without looking for an MTP head. %s", error)
        return None


def _mtp_head(keys: dict[str, Any], target: ModelConfig) -> ModelConfig:
    if keys.get("model", target.model) != target.model or "revision" in keys:
        raise _error(
            "mtp uses the head in the model's own checkpoint. Leave model and revision out."
        )
    if (head := mtp_config(target)) is None:
        raise _error(
            f"mtp needs a head in the checkpoint, and {target.model} has none that minivllm can "
            "run. Name a draft model, or choose the method ngram."
        )
    head = replace(
        head,
        quantization=keys.get("quantization", head.quantization),
        max_model_len=keys.get("max_model_len", head.max_model_len),
    )
    if "quantization" in keys:
        _check_quantization(head)
    return head


def _draft_model_config(method: str, args: EngineOptions, target: ModelConfig) -> ModelConfig:
    try:
        check_options(args)
        if method == "eagle3":
            return eagle3_config(args, target)
        draft = ModelConfig.from_args(args)
    except ConfigError as error:
        # The draft was read as a model of its own, so the error names the target's flags.
        cause = _DRAFT_FLAGS.sub(lambda m: f"-sc.{m[1].replace('-', '_')}", str(error))
        raise _error(f"the draft model cannot be used. {cause}") from error
    if "generate" not in draft.supported_tasks:
        raise _error(f"{draft.model} does not continue text. Choose a small language model.")
    _check_vocabulary(draft, target)
    # A draft model is small, and the tensor-parallel size may not divide its heads, so each rank
    # holds all of it. An EAGLE-3 head is sharded, since its KV lies in the target's blocks.
    return replace(draft.without_mtp_file(), is_replicated=True)


def _check_quantization(draft: ModelConfig) -> None:
    """Refuse a wrong method early. The loader would too, but would name the target's flag."""
    stored = (draft.hf_fields.get("quantization_config") or {}).get("quant_method")
    choices = [method_of(str(stored))] if stored else ["fp8", "int8", "int4"]
    if draft.quantization and method_of(draft.quantization) not in choices:
        raise _error(
            f"quantization is {draft.quantization}, but the draft {draft.model} is "
            f"{f'in {stored}' if stored else 'not quantized'}. Set -sc.quantization to "
            f"{' or '.join(choices)}, or leave it out."
        )


def _check_vocabulary(draft: ModelConfig, target: ModelConfig) -> None:
    """The embedding tables may differ in their padding, if the tokenizers are known to agree."""
    drafts, targets = (config.checkpoint.vocabulary() for config in (draft, target))
    sizes = draft.get_vocab_size(), target.get_vocab_size()
    differs = drafts != targets if drafts and targets else sizes[0] != sizes[1]
    if differs:
        raise _error(
            f"the vocabulary of the draft, {draft.model} ({sizes[0]:,} tokens), is not that of "
            f"{target.model} ({sizes[1]:,}), so its token ids would mean other text. Choose a "
            "smaller model with the same tokenizer, or the method ngram."
        )


def _error(text: str) -> ConfigError:
    return ConfigError(f"In {_FLAG}, {text}")
