"""Job: everything that decides a batch's answers, so that two jobs never share a result file.

Every option counts, unless it is declared with `operational`. An option at its default is left
out, so a release that adds an option still resumes older files. Saved results hold the job's id,
so tests/cli/batch/test_job.py pins it.
"""

from __future__ import annotations

import dataclasses
import inspect
import json
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from minivllm.cli.batch.requests import digest
from minivllm.config import EngineArgs, ModelConfig, VllmConfig
from minivllm.config.checkpoint.content import (
    VOCABULARY_FILES,
    hash_files,
    tokenizer_files,
)
from minivllm.config.checkpoint.gguf.find import find_gguf_tokenizer
from minivllm.config.checkpoint.pretrained import PretrainedCheckpoint
from minivllm.config.checkpoint.source import ModelSource
from minivllm.config.options.option import options_of
from minivllm.config.options.server_args import ServerArgs
from minivllm.config.sampling import load_logits_processors
from minivllm.protocol.errors import ConfigError
from minivllm.protocol.lora import LoRARequest

# What a tokenizer with its own code, or with an unusual vocabulary file, may read from its folder.
_OTHER_TOKENIZER_FILES = ("*.py", "tokenizer*", "vocab.*", "*.model", "*.tiktoken")
_ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")
# These options count by their resolved values, so two spellings of a setting are the same job.
_RESOLVED_OPTIONS = frozenset(
    "model mmproj revision tokenizer tokenizer_revision dtype quantization hf_overrides "  # noqa: SIM905
    "rope_scaling rope_theta generation_config override_generation_config runner convert task "
    "pooler_config override_pooler_config chat_template enable_lora lora_modules logits_processors "
    "attention_backend attention_config batch_invariant reasoning_parser structured_outputs_config "
    "linear_backend moe_backend gdn_prefill_backend kernel_config "
    "device max_model_len".split()  # the engine chooses device and max_model_len: see results.py
)
# The options that results format 1 recorded, with the defaults that it left out.
_FORMAT_1_OPTIONS: dict[str, Any] = {
    **{"dtype": "auto", "load_format": "auto", "seed": 0, "generation_config": "auto"},
    **dict.fromkeys(("revision", "tokenizer", "quantization", "hf_overrides", "chat_template")),
    **dict.fromkeys(("override_generation_config", "lora_modules", "mm_processor_kwargs")),
    **dict.fromkeys(("pooler_config", "override_pooler_config")),
}
# What a mismatch in each group of eight digits of a job id means.
_PARTS = ("other weights or adapters", "another tokenizer or chat template", "other settings")


@dataclass(frozen=True)
class Job:
    id: str
    format_1_id: str
    # The size and ctime of each local file before it was hashed. Hub files never change.
    stamps: dict[Path, tuple[int, int] | None]

    @classmethod
    def identify(
        cls,
        args: ServerArgs,
        engine_args: EngineArgs,
        config: VllmConfig,
        adapters: Sequence[LoRARequest],
    ) -> Job:
        model, files = config.model_config.without_mtp_file(), _FileHasher()  # it only drafts
        weights = {
            "model": files.weights(model),
            "adapters": {each.lora_name: files.adapter(each.lora_path, model) for each in adapters},
        }
        text = {} if model.skip_tokenizer_init else files.tokenizer(model)
        if model.multimodal_config.max_images and not model.source.gguf:  # or it is in the mmproj
            text["processor"] = files.image_processor(model.source)
        if args.chat_template:
            from minivllm.engine.text.renderer import load_chat_template

            if os.path.isfile(path := os.path.expanduser(args.chat_template)):
                files.watch([Path(path)], is_local=True)
            text["--chat-template"] = load_chat_template(args.chat_template)
        parts = (weights, text, _options(args) | _options(engine_args) | _resolved(config))
        job_id = "".join(digest(_canonical(part))[:8] for part in parts)
        return cls(job_id, _format_1_id(vars(args) | vars(engine_args)), files.stamps)

    def difference_from(self, other_id: str) -> str:
        """In words, how the job with `other_id` differs from this one."""
        starts = range(0, 8 * len(_PARTS), 8)
        return " and ".join(
            part
            for start, part in zip(starts, _PARTS, strict=True)
            if self.id[start : start + 8] != other_id[start : start + 8]
        )

    def file_newer_than(self, seconds: float) -> Path | None:
        return next((path for path in self.stamps if path.stat().st_mtime > seconds), None)

    def require_unchanged(self) -> None:
        """Refuse files that changed since hashing: the engine reads them at each (re)start."""
        for path, stamp in self.stamps.items():
            if _stamp(path) != stamp:
                raise ConfigError(
                    f"{path} changed while the batch ran, so further answers might be another "
                    "model's. Put it back and run again, or start anew with another -o."
                )


class _FileHasher:
    """Hashes the files that decide answers, and keeps a stamp of each local one.

    It fetches the same files by name as the engine does. What else is in the hub's cache, and
    whether the hub can be reached, therefore cannot change a job's id.
    """

    def __init__(self) -> None:
        self.stamps: dict[Path, tuple[int, int] | None] = {}

    def watch(self, paths: Iterable[Path], is_local: bool) -> None:
        if is_local:
            self.stamps |= {path: _stamp(path) for path in paths}

    def weights(self, model: ModelConfig) -> list[str]:
        source = model.source
        # `_resolved` covers the content of config.json and generation_config.json.
        configs = source.fetch_all([] if source.gguf else ["config.json", "generation_config.json"])
        self.watch(configs.values(), source.is_local)
        if model.load_format == "dummy":
            return []
        folders = [layer.folder for layer in model.pooling.head] if model.pooling else []
        paths = (checkpoint := model.checkpoint).weight_files()
        if isinstance(checkpoint, PretrainedCheckpoint):
            paths += filter(None, map(checkpoint.module_file, filter(None, folders)))
        self.watch(paths, source.is_local)
        return hash_files(paths)

    def adapter(self, name: str, model: ModelConfig) -> dict[str, Any]:
        source = ModelSource.named(name, None, model.source.download_dir)
        return self._hash(source, source.fetch_all(_ADAPTER_FILES))

    def tokenizer(self, model: ModelConfig) -> dict[str, Any]:
        where = model.tokenizer, model.tokenizer_revision, model.source.download_dir
        if gguf := find_gguf_tokenizer(*where):
            return self._gguf_tokenizer(gguf)
        source, files = tokenizer_files(ModelSource.named(*where))
        files.pop("config.json", None)  # config.json is hashed with the settings
        configs = map(source.read_json, ("tokenizer_config.json", "config.json"))
        runs_code = model.trust_remote_code and any(c and c.get("auto_map") for c in configs)
        reads_others = runs_code or not files.keys() & {"tokenizer.json", *VOCABULARY_FILES}
        if not source.is_local:
            # Listing a repository needs the network, so its commit stands for its unlisted files.
            return self._hash(source, files) | ({"commit": source.revision} if reads_others else {})
        folder, patterns = Path(source.name), _OTHER_TOKENIZER_FILES if reads_others else ()
        for pattern in ("additional_chat_templates/*", *patterns):
            files |= {str(p.relative_to(folder)): p for p in folder.glob(pattern) if p.is_file()}
        return self._hash(source, files)

    def image_processor(self, source: ModelSource) -> dict[str, Any]:
        names = ["chat_template.json", "processor_config.json"]
        if not (source.read_json("processor_config.json") or {}).get("image_processor"):
            names.append("preprocessor_config.json")
        return self._hash(source, source.fetch_all(names))

    def _gguf_tokenizer(self, source: ModelSource) -> dict[str, Any]:
        from minivllm.engine.text.gguf_tokenizer import tokenizer_header

        self.watch([Path(source.name)], source.is_local)
        header = tokenizer_header(source)
        return {key: header.get(key) for key in header.values if key.startswith("tokenizer.")}

    def _hash(self, source: ModelSource, files: dict[str, Path]) -> dict[str, Any]:
        self.watch(files.values(), source.is_local)
        return dict(zip(files, hash_files(files.values()), strict=True))


def _options(args: Any) -> dict[str, Any]:
    return {
        field.name: value
        for field, _, spec in options_of(args.__class__)
        if spec.status == "supported" and spec.changes_answers
        if field.name not in _RESOLVED_OPTIONS
        if (value := getattr(args, field.name)) != field.default
    }


def _resolved(config: VllmConfig) -> dict[str, Any]:
    """The settings that result from the model's files, the environment and `_RESOLVED_OPTIONS`."""
    model, device = config.model_config, config.device_config
    # Read config.json itself, as `hf_fields` holds defaults and spellings that may change.
    fields = model.checkpoint.read_json("config.json") or {}
    for name in ("_name_or_path", "transformers_version"):  # save metadata changes no answer
        fields.pop(name, None)
    overrides = {k: v for k, v in model.hf_overrides.items() if k not in fields or fields[k] != v}
    processors = load_logits_processors(config.logits_processors)
    structured = dataclasses.replace(config.structured_outputs_config, reasoning_parser="")
    resolved = {
        "config.json": fields,
        "hf_overrides": overrides,
        "quantization_config": model.hf_fields.get("quantization_config"),
        "dtype": model.dtype,
        "quantization": model.quantization,
        "eos_token_ids": model.eos_token_ids,
        "sampling_defaults": model.sampling_defaults,
        "suppressed_token_ids": model.suppressed_token_ids,
        "pooling": _without_defaults(model.pooling),
        "speech": _without_defaults(model.speech),
        "attention_backend": device.attention_backend != "auto" and device.attention_backend,
        "batch_invariant": device.batch_invariant,
        "kernel_libraries": device.kernel_libraries,
        "reasoning_parser": config.reasoning_parser,
        "structured_outputs_config": _without_defaults(structured),
        "logits_processors": [
            [each.__qualname__, *hash_files([Path(inspect.getfile(each))])] for each in processors
        ],
    }
    return {name: value for name, value in resolved.items() if value}


def _without_defaults(value: Any) -> Any:
    """A config as plain data. `model_class` follows from config.json, and may move in a release."""
    if isinstance(value, tuple):
        return [_without_defaults(item) for item in value]
    if not dataclasses.is_dataclass(value):
        return value
    return {
        field.name: _without_defaults(item)
        for field in dataclasses.fields(value)
        if field.name not in ("model_class", "named_prompts")  # only a request selects a prompt
        if (item := getattr(value, field.name)) not in (field.default, [], {})
    }


def _canonical(value: Any) -> Any:
    """As plain JSON, in which 50.0 is 50."""

    def number(text: str) -> float:
        return int(real) if (real := float(text)).is_integer() else real

    return json.loads(json.dumps(value, default=repr), parse_float=number)


def _format_1_id(values: dict[str, Any]) -> str:
    """The id in result format 1: a digest of the model's name or path, and of some options."""
    job = {name: values[name] for name, old in _FORMAT_1_OPTIONS.items() if values[name] != old}
    folder = os.path.expanduser(values["model"])
    job["model"] = os.path.realpath(folder) if os.path.isdir(folder) else values["model"]
    return digest(job)[:8]


def _stamp(path: Path) -> tuple[int, int] | None:
    """A file's size and ctime, which any write or replacement changes."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_size, status.st_ctime_ns
