"""ModelConfig: what config.json, generation_config.json and the options say of the model.

The files are read as plain JSON, so built-in models start without importing transformers.
"""

from __future__ import annotations

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from minivllm.config.checkpoint.hf_fields import context_lengths, read_fields
from minivllm.config.checkpoint.hf_overrides import read_overrides
from minivllm.config.checkpoint.hf_quantization import find_quantization
from minivllm.config.checkpoint.interface import Checkpoint
from minivllm.config.checkpoint.locate import locate, open_checkpoint
from minivllm.config.checkpoint.remote_code import check_auto_map
from minivllm.config.checkpoint.source import ModelSource
from minivllm.config.family import family_of_class, family_of_config
from minivllm.config.model_registry import find_model_class
from minivllm.config.multimodal import TEXT_ONLY, MultiModalConfig
from minivllm.config.options.engine_options import EngineOptions
from minivllm.config.options.json_keys import GenerationKeys
from minivllm.config.options.option import checked_keys, from_attributes, is_switched_on
from minivllm.config.pooling import PoolingConfig
from minivllm.config.speech import SpeechConfig
from minivllm.protocol.errors import ConfigError, RequestError
from minivllm.protocol.sampling_params import SamplingParams

logger = logging.getLogger(__name__)

_DTYPES = {"half": "float16", "float": "float32"}
# vLLM's name for a task -> what the task does, and the ways to ask for it.
_TASKS = {
    "generate": ("generate text", "/v1/chat/completions, /v1/completions, LLM.generate"),
    "transcription": ("transcribe speech", "/v1/audio/transcriptions, /v1/audio/translations"),
    "embed": ("embed texts", "/v1/embeddings, LLM.embed"),
    "classify": ("classify texts", "/classify, LLM.classify"),
    "score": ("score pairs of texts", "/score, /rerank, LLM.score"),
    "token_embed": ("embed each token", "/pooling, LLM.encode"),
    "token_classify": ("classify each token", "/pooling, LLM.encode"),
}


@dataclass(frozen=True)
class ModelConfig:
    model: str  # the model's name or path, as the user gave it
    source: ModelSource
    served_model_names: list[str]
    tokenizer: str
    tokenizer_revision: str | None
    trust_remote_code: bool
    skip_tokenizer_init: bool
    dtype: str  # "bfloat16", "float16" or "float32"
    quantization: str | None  # the requested quantization method, or else the checkpoint's
    load_format: str
    max_model_len: int
    max_model_len_may_shrink: bool  # a max_model_len that the user did not give may shrink to fit
    hf_fields: dict[str, Any]  # config.json with the overrides; see hf_fields.py
    hf_overrides: dict[str, Any]
    model_impl: str
    model_class: str | None  # as "module:Class"; None is the transformers backend
    eos_token_ids: list[int]  # EOS ids from both config files; the front end adds the tokenizer's
    sampling_defaults: dict[str, Any]  # keyed by the field names of SamplingParams
    seed: int | None
    max_logprobs: int
    supported_tasks: tuple[str, ...] = ("generate",)
    suppressed_token_ids: tuple[int, ...] = ()  # never sampled. Whisper's are in `speech`.
    multimodal_config: MultiModalConfig = MultiModalConfig()
    pooling: PoolingConfig | None = None
    speech: SpeechConfig | None = None
    extra_vocab_size: int = 0  # token ids after the model's own, which only adapters have rows for
    is_replicated: bool = False  # every tensor-parallel rank holds the whole model

    @classmethod
    def from_args(cls, args: EngineOptions) -> ModelConfig:
        if not args.model:
            raise ConfigError("Name a model, for example HuggingFaceTB/SmolLM2-135M-Instruct.")
        if args.skip_tokenizer_init and (args.tokenizer or args.tokenizer_revision):
            name = "--tokenizer" if args.tokenizer else "--tokenizer-revision"
            raise ConfigError(f"--skip-tokenizer-init loads no tokenizer, so leave {name} out.")
        checkpoint = open_checkpoint(source := locate(args), args.load_format)
        overrides = read_overrides(args)
        fields = read_fields(checkpoint.read_json("config.json") or {}, overrides)
        fields |= find_quantization(fields, checkpoint, args.quantization)
        generation = checkpoint.read_json("generation_config.json") or {}
        defaults = _sampling_defaults(args, generation)
        if (own := (args.override_generation_config or {}).get("suppress_tokens")) is not None:
            generation |= {"suppress_tokens": own, "bad_words_ids": None}
        speech = SpeechConfig.read(args, fields, generation)
        names = args.served_model_name or args.model
        may_shrink = args.max_model_len in (None, -1, "auto")
        model_class = None if args.model_impl == "transformers" else find_model_class(fields)
        max_model_len = _max_model_len(None if may_shrink else args.max_model_len, fields)
        multimodal = MultiModalConfig.from_args(args, model_class, fields)
        if family_of_class(model_class).image_processor and not multimodal.max_images:
            fields |= {TEXT_ONLY: True}
        tasks: tuple[str, ...] = ("transcription",) if speech else ("generate",)
        if pooling := PoolingConfig.find(args, checkpoint, fields):
            model_class, tasks = pooling.model_class, pooling.tasks
            if may_shrink:
                max_model_len = min(max_model_len, pooling.max_length or max_model_len)
        check_auto_map(fields, model_class, is_pooling=bool(pooling))
        return from_attributes(
            cls,
            args,
            source=source,
            extra_vocab_size=(args.lora_extra_vocab_size or 0) if args.enable_lora else 0,
            served_model_names=[names] if isinstance(names, str) else names,
            tokenizer=args.tokenizer or source.full_name,
            tokenizer_revision=args.tokenizer_revision
            or (None if args.tokenizer else source.revision),
            dtype=_dtype(args.dtype, fields),
            quantization=_quantization(args.quantization, source, fields),
            max_model_len=max_model_len,
            max_model_len_may_shrink=may_shrink,
            hf_fields=fields,
            hf_overrides=overrides,
            model_class=model_class,
            multimodal_config=multimodal,
            eos_token_ids=sorted({*_eos_ids(fields), *_eos_ids(generation)}),
            sampling_defaults=defaults,
            suppressed_token_ids=_suppressed_ids(generation) if "generate" in tasks else (),
            supported_tasks=tasks,
            pooling=pooling,
            speech=speech,
        )

    @property
    def checkpoint(self) -> Checkpoint:
        return open_checkpoint(self.source, self.load_format)

    @property
    def served_model_name(self) -> str:
        return self.served_model_names[0]

    @property
    def hf_config(self) -> SimpleNamespace:
        """The fields of config.json as attributes."""
        return SimpleNamespace(**self.hf_fields)

    @property
    def architectures(self) -> list[str]:
        return self.hf_fields.get("architectures") or []

    @property
    def runner_type(self) -> str:
        return "pooling" if self.pooling else "generate"

    @property
    def is_encoder(self) -> bool:
        """Whether attention is bidirectional. That rules out chunked prefill and caching."""
        return bool(self.pooling and self.pooling.is_encoder)

    def require_task(self, *tasks: str) -> None:
        """Raise a RequestError that lists the supported tasks, unless one of `tasks` is."""
        if any(task in self.supported_tasks for task in tasks):
            return
        able = "; ".join("{} ({})".format(*_TASKS[task]) for task in self.supported_tasks)
        message = f"This model cannot {_TASKS[tasks[0]][0]}. It can {able}."
        if tasks[0] == "embed" and "generate" in self.supported_tasks:
            message += " To use it as an embedder, start it with --runner pooling."
        raise RequestError(message, "model")

    def with_weights_from(self, folder: str | None) -> ModelConfig:
        """The same model, with the weights of this folder. None changes nothing."""
        if folder is None:
            return self
        source = self.source if folder == self.source.name else ModelSource(folder)
        load_format = "safetensors" if self.load_format == "safetensors" else "auto"
        return replace(self, model=folder, source=source, load_format=load_format)

    def without_mtp_file(self) -> ModelConfig:
        """The same model, without a GGUF head in a file of its own, which is then not fetched."""
        if (files := self.source.gguf) is None:
            return self
        return replace(self, source=replace(self.source, gguf=replace(files, mtp=None)))

    def get_vocab_size(self) -> int:
        if not isinstance(size := self.hf_fields.get("vocab_size"), int):
            raise ConfigError(
                f"The model's vocab_size must be an integer, got {size!r}. Fix config.json."
            )
        return size + self.extra_vocab_size

    def get_diff_sampling_param(self) -> dict[str, Any]:
        return dict(self.sampling_defaults)


def _dtype(asked: str, fields: dict[str, Any]) -> str:
    overflows = family_of_config(fields).overflows_in_float16
    if asked != "auto":
        if overflows and asked in ("half", "float16"):
            logger.warning("This model can overflow in float16. Prefer bfloat16 or float32.")
        return _DTYPES.get(asked, asked)
    usual = "bfloat16" if _stored_method(fields) == "mxfp4" else "float32"  # gpt-oss names none
    stored = fields.get("dtype") or fields.get("torch_dtype") or usual
    if stored not in ("bfloat16", "float16", "float32"):
        raise ConfigError(f"The checkpoint's dtype, {stored}, is not supported. Pass --dtype.")
    # AWQ's and GPTQ's tools write float16, whatever the model was trained in.
    return "bfloat16" if overflows and stored == "float16" else stored


def _quantization(asked: str | None, source: ModelSource, fields: dict[str, Any]) -> str | None:
    if asked == "gguf" and not source.gguf:
        raise ConfigError(f"{source.name} is not a GGUF model, so leave --quantization gguf out.")
    if asked and asked != "gguf":  # vLLM's users also give that name to a GGUF file of floats
        return asked
    return _stored_method(fields)


def _stored_method(fields: dict[str, Any]) -> str | None:
    found = fields.get("quantization_config")
    return str(found.get("quant_method")) if found and isinstance(found, dict) else None


def _max_model_len(asked: Any, fields: dict[str, Any]) -> int:
    default, trained = context_lengths(fields)
    if asked is None:
        return default
    if asked < 2:
        raise ConfigError(f"--max-model-len must be at least 2, or -1 or auto, got {asked}.")
    if asked > trained:
        if not is_switched_on("ALLOW_LONG_MAX_MODEL_LEN"):
            raise ConfigError(
                f"--max-model-len is {asked:,}, but the model was made for {trained:,} tokens. "
                "Lower it, or set MINIVLLM_ALLOW_LONG_MAX_MODEL_LEN=1 and accept worse answers."
            )
        logger.warning("The model was made for %d tokens; expect nonsense past that.", trained)
    return asked


def _eos_ids(fields: dict[str, Any]) -> list[int]:
    eos = fields.get("eos_token_id")
    ids = [] if eos is None else eos if isinstance(eos, list) else [eos]
    if not all(isinstance(token, int) for token in ids):
        raise ConfigError(f"The model's eos_token_id must be an id or a list of ids, got {eos!r}.")
    return ids


def _suppressed_ids(generation: dict[str, Any]) -> tuple[int, ...]:
    """suppress_tokens, and the bad words of one token but EOS, which transformers exempts."""
    ids, words = (generation.get(key) or [] for key in ("suppress_tokens", "bad_words_ids"))
    if not isinstance(words, list) or not all(
        isinstance(each, list) and all(type(i) is int and 0 <= i < 2**31 for i in each)
        for each in (ids, *words)
    ):
        raise ConfigError(
            "In the generation config, suppress_tokens and each of bad_words_ids must be a list of "
            "token ids. Set suppress_tokens with --override-generation-config."
        )
    if generation.get("begin_suppress_tokens") or any(len(word) > 1 for word in words):
        logger.warning(
            "The model's begin_suppress_tokens and bad_words_ids of several tokens are not "
            "applied. A request can give bad_words."
        )
    singles = {word[0] for word in words if len(word) == 1} - {*_eos_ids(generation)}
    return tuple(sorted({*ids, *singles}))


def _sampling_defaults(args: EngineOptions, generation: dict[str, Any]) -> dict[str, Any]:
    if args.generation_config == "vllm":
        generation = {}
    elif args.generation_config != "auto":
        folder = ModelSource(str(Path(args.generation_config).expanduser().resolve()))
        if (found := folder.read_json("generation_config.json")) is None:
            raise ConfigError(
                "--generation-config must be auto, vllm or a folder that holds "
                f"generation_config.json, got {args.generation_config!r}."
            )
        generation = found
    overrides = args.override_generation_config or {}
    overrides = overrides | checked_keys(GenerationKeys, overrides, "--override-generation-config")
    new, total = overrides.get("max_new_tokens"), overrides.get("max_tokens")
    if None not in (new, total) and new != total:
        raise ConfigError(
            f"In --override-generation-config, max_new_tokens is {new} but max_tokens is {total}. "
            "They are one setting, so give only one."
        )
    known = vars(GenerationKeys()).keys() - {"suppress_tokens"}  # no request can change that one
    defaults = {
        "max_tokens" if name == "max_new_tokens" else name: value
        for name, value in (generation | overrides).items()  # a null override removes a default
        if name in known and value is not None
    }
    try:
        SamplingParams(**defaults)
    except RequestError as error:
        raise ConfigError(
            f"In the generation config, {error} Set it with --override-generation-config."
        ) from error
    return defaults
