"""MultiModalConfig: which inputs a model takes beside tokens, from where, and how large."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from minivllm.config.family import family_of_class
from minivllm.config.options.engine_options import EngineOptions
from minivllm.config.options.json_keys import MediaCountKeys, MediaLimitKeys
from minivllm.config.options.option import checked_keys, flag
from minivllm.protocol.errors import ConfigError

# The field that tells a vision model's class to leave its tower out. ModelConfig sets it.
TEXT_ONLY = "language_model_only"


@dataclass(frozen=True)
class MultiModalConfig:
    """EngineOptions documents the fields."""

    max_images: int = 0  # the limit on images per prompt; 0 if the model takes none
    image_processor: str | None = None  # the name of a class in engine/media/processors.py
    processor_kwargs: dict[str, Any] = field(default_factory=dict)
    processor_cache_bytes: int = 2**28
    allowed_local_path: str | None = None
    allowed_domains: tuple[str, ...] = ()
    max_image_bytes: int = 2**25
    max_image_pixels: int = 2**26
    fetch_timeout: float = 10.0
    enable_prompt_embeds: bool = False

    @classmethod
    def from_args(
        cls, args: EngineOptions, model_class: str | None, fields: dict[str, Any]
    ) -> MultiModalConfig:
        limits = checked_keys(MediaLimitKeys, args.limit_mm_per_prompt, "--limit-mm-per-prompt")
        limit = limits.get("image", {})
        max_images = MediaCountKeys(**limit).count if isinstance(limit, dict) else limit
        processor = family_of_class(model_class).image_processor
        if args.skip_tokenizer_init:  # images are placed by their placeholder tokens
            processor = None
        if args.language_model_only or fields.get(TEXT_ONLY):
            if args.mm_processor_kwargs or ("image" in limits and max_images):
                other = flag(
                    "mm_processor_kwargs" if args.mm_processor_kwargs else "limit_mm_per_prompt"
                )
                raise ConfigError(f"--language-model-only takes no images, so leave {other} out.")
            processor = None
        if args.mm_processor_kwargs and not processor:
            raise ConfigError("--mm-processor-kwargs is for a model that takes images. Drop it.")
        path = args.allowed_local_media_path
        if path and not Path(path := str(Path(path).expanduser().resolve())).is_dir():
            raise ConfigError(f"--allowed-local-media-path must be a folder, and {path} is not.")
        domains = [
            name.lower().strip("[]").rstrip(".") for name in args.allowed_media_domains or ()
        ]
        for name in domains:
            if not name or "/" in name or name.count(":") == 1:
                raise ConfigError(
                    "--allowed-media-domains takes hosts with no scheme, port or path, such as "
                    f"example.com, *.example.com or *, got {name!r}."
                )
        return cls(
            max_images=max_images if processor else 0,
            image_processor=processor,
            processor_kwargs=args.mm_processor_kwargs or {},
            processor_cache_bytes=int(args.mm_processor_cache_gb * 2**30),
            allowed_local_path=path or None,
            allowed_domains=tuple(domains),
            max_image_bytes=args.max_image_bytes,
            max_image_pixels=args.max_image_pixels,
            fetch_timeout=float(args.image_fetch_timeout),
            enable_prompt_embeds=args.enable_prompt_embeds,
        )
