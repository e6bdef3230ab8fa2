"""Image processors: for each model family, from an image to encoder inputs and prompt tokens.

transformers does the resizing. Pixels stay uint8, a quarter of float32, until the vision encoder.
"""

from __future__ import annotations

import abc
import importlib
import math
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
from PIL.Image import Image

from minivllm.config import ModelConfig
from minivllm.protocol.errors import ConfigError, RequestError
from minivllm.protocol.media import MediaItem


@dataclass(frozen=True)
class ProcessedImage:
    token_ids: list[int]  # the tokens that replace the image's placeholder in the prompt
    items: list[MediaItem]  # the items' positions are relative to the image's first token

    @property
    def num_bytes(self) -> int:
        return sum(len(item.arrays["pixels"].data) for item in self.items)


class ImageProcessor(abc.ABC):
    hf_class_path: ClassVar[str]
    default_token_id: ClassVar[int]
    in_text: ClassVar[str] = "{}"  # the text that a template puts around the placeholder
    # The accepted mm_processor_kwargs, each with its maximum, since they determine memory use.
    options: ClassVar[dict[str, Any]]
    low_detail: ClassVar[dict[str, Any]]

    def __init__(self, config: ModelConfig, tokenizer: Any) -> None:
        self.fields, self.tokenizer = config.hf_fields, tokenizer
        self.token_id: int = self.fields.get("image_token_id", self.default_token_id)
        self.token: str = tokenizer.id_to_token(self.token_id)
        settings = (config.checkpoint.read_json("processor_config.json") or {}).get(
            "image_processor"
        )
        settings = settings or config.checkpoint.read_json("preprocessor_config.json")
        if not settings or self.token is None:
            raise ConfigError(
                f"{config.model} lacks preprocessor_config.json, or a token for images. Save its "
                "processor there too, or serve only text, with --language-model-only."
            )
        module, name = self.hf_class_path.split(":")
        try:
            hf_class = getattr(importlib.import_module(f"transformers.models.{module}"), name)
        except ImportError as error:
            raise ConfigError(f"Images need a newer transformers ({error}). Upgrade it.") from error
        # A null setting means the default, except in a `do_*` flag, where it means false.
        settings = {k: v for k, v in settings.items() if v is not None or k.startswith("do_")}
        try:
            self.hf_processor = p = hf_class.from_dict(settings)
        except (TypeError, ValueError) as error:
            raise ConfigError(
                f"The image processor of {config.model} has a wrong setting ({error}). Fix it, or "
                "pass --language-model-only."
            ) from error
        mean, std = (p.image_mean, p.image_std) if p.do_normalize else (0, 1)
        gain = np.ones(3) * (p.rescale_factor if p.do_rescale else 1) / std
        bias = -np.ones(3) * mean / std
        self._scaling = {"gain": gain.astype(np.float32), "bias": bias.astype(np.float32)}

    def check_options(self, given: Any, limits: dict[str, Any] | None = None) -> None:
        limits = limits or self.options
        if not isinstance(given, dict) or not given.keys() <= limits.keys():
            cause = f"takes only {', '.join(limits)} here, got {given!a:.200}"
            raise RequestError(f"mm_processor_kwargs {cause}.", "mm_processor_kwargs")
        for name, value in given.items():
            if isinstance(most := limits[name], dict):
                self.check_options(value, most)
            elif type(value) is not type(most) or not (most is True or 0 < value <= most):
                wanted = "true or false" if most is True else f"an integer from 1 to {most:,}"
                cause = f"{name} must be {wanted}, got {value!a:.80}"
                raise RequestError(f"In mm_processor_kwargs, {cause}.", "mm_processor_kwargs")

    @abc.abstractmethod
    def process(self, image: Image, options: dict[str, Any]) -> ProcessedImage: ...

    @abc.abstractmethod
    def bytes_to_resize(self, num_pixels: int, options: dict[str, Any]) -> int:
        """An upper estimate of the memory that `process` takes for the resized image."""

    def _size(self, options: dict[str, Any]) -> dict[str, int]:
        return dict(self.hf_processor.size) | options.get("size", {})

    def _resize(self, image: Image, options: dict[str, Any], **own: Any) -> Any:
        try:
            return self.hf_processor([image], **options | own, do_rescale=False, do_normalize=False)
        except ValueError as error:
            raise RequestError(f"does not suit this model: {error}. Crop or pad it.") from None

    def _item(self, pixels: np.ndarray, cost: int, length: int, **more: Any) -> MediaItem:
        arrays = {"pixels": pixels.astype(np.uint8, copy=False)} | self._scaling | more
        return MediaItem.of(arrays, cost, length=length)


class Idefics3Processor(ImageProcessor):
    """One MediaItem per tile and one for the whole image, so encoding can span several steps."""

    hf_class_path = "idefics3.image_processing_pil_idefics3:Idefics3ImageProcessorPil"
    default_token_id = 128257
    options: ClassVar = {"do_image_splitting": True, "size": {"longest_edge": 4096}}
    low_detail: ClassVar = {"do_image_splitting": False}

    def process(self, image: Image, options: dict[str, Any]) -> ProcessedImage:
        size = self._size(options)
        result = self._resize(image, options, size=size, do_pad=False, return_row_col_info=True)
        tiles, rows, columns = result["pixel_values"][0], result["rows"][0][0], result["cols"][0][0]
        cost = (tiles[0].shape[-1] // self.fields["vision_config"].get("patch_size", 32)) ** 2
        length, edge = cost // self.fields.get("scale_factor", 2) ** 2, "<fake_token_around_image>"
        tile, text = self.token * length, ""
        for row in range(1, rows + 1):
            text += "".join(f"{edge}<row_{row}_col_{c + 1}>{tile}" for c in range(columns))
            text += "\n\n" if row == rows else "\n"
        text += f"{edge}<global-img>{tile}{edge}"
        token_ids = self.tokenizer.encode(text, add_special_tokens=False).ids
        starts = [i for i, token in enumerate(token_ids) if token == self.token_id][::length]
        items = (self._item(tile.reshape(1, 3, -1), cost, length) for tile in tiles)
        placed = [replace(item, start=start) for item, start in zip(items, starts, strict=True)]
        return ProcessedImage(token_ids, placed)

    def bytes_to_resize(self, num_pixels: int, options: dict[str, Any]) -> int:
        tile_edge = self.hf_processor.max_image_size["longest_edge"]
        edge = math.ceil(self._size(options)["longest_edge"] / tile_edge) * tile_edge
        return 24 * edge**2  # image processing's measured peak in bytes per pixel, rounded up


class Qwen2VLProcessor(ImageProcessor):
    hf_class_path = "qwen2_vl.image_processing_pil_qwen2_vl:Qwen2VLImageProcessorPil"
    default_token_id = 151655
    in_text = "<|vision_start|>{}<|vision_end|>"
    _sizes: ClassVar = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}
    options: ClassVar = dict.fromkeys(_sizes, 2**24) | {
        "size": dict.fromkeys(_sizes.values(), 2**24)
    }
    low_detail: ClassVar = {"max_pixels": 512 * 512}

    def process(self, image: Image, options: dict[str, Any]) -> ProcessedImage:
        result = self._resize(image, {"size": self._size(options)})
        pixels, grid = result["pixel_values"], result["image_grid_thw"][0, 1:]
        grid = grid // self.hf_processor.merge_size  # several image patches merge into one token
        length = int(grid.prod())
        item = self._item(pixels.reshape(len(pixels), 3, -1), len(pixels), length, grid=grid)
        return ProcessedImage([self.token_id] * length, [item])

    def bytes_to_resize(self, num_pixels: int, options: dict[str, Any]) -> int:
        size = self._size(options)
        resized = max(size["shortest_edge"], min(num_pixels, size["longest_edge"]))
        return 65 * resized  # image processing's measured peak in bytes per pixel, rounded up

    def _size(self, options: dict[str, Any]) -> dict[str, int]:
        own = {edge: options[name] for name, edge in self._sizes.items() if name in options}
        return super()._size(options) | own


class Qwen3_5Processor(Qwen2VLProcessor):
    default_token_id = 248056


class Gemma4Processor(ImageProcessor):
    """Scales an image, up or down, to at most `max_soft_tokens` tokens of the same aspect ratio."""

    hf_class_path = "gemma4.image_processing_pil_gemma4:Gemma4ImageProcessorPil"
    default_token_id = 258880
    _lengths = (70, 140, 280, 560, 1120)
    options: ClassVar = {"max_soft_tokens": max(_lengths)}
    low_detail: ClassVar = {"max_soft_tokens": min(_lengths)}

    def check_options(self, given: Any, limits: dict[str, Any] | None = None) -> None:
        if isinstance(given, dict) and given.get("max_soft_tokens", 70) not in self._lengths:
            cause = f"must be one of {self._lengths}, got {given['max_soft_tokens']!a:.80}"
            raise RequestError(
                f"In mm_processor_kwargs, max_soft_tokens {cause}.", "mm_processor_kwargs"
            )
        super().check_options(given, limits)

    def process(self, image: Image, options: dict[str, Any]) -> ProcessedImage:
        result = self._resize(image, options)
        length = int(result["num_soft_tokens_per_image"][0])
        cost = length * self.hf_processor.pooling_kernel_size**2  # the later patches are padding
        pixels = result["pixel_values"][0][:cost].reshape(cost, -1, 3).transpose(0, 2, 1)
        item = self._item(pixels, cost, length, positions=result["image_position_ids"][0][:cost])
        is_bidirectional = self.fields.get("use_bidirectional_attention") == "vision"
        begin = self.fields.get("boi_token_id", 255999)
        end = self.fields.get("eoi_token_id", 258882)
        return ProcessedImage(
            [begin, *[self.token_id] * length, end],
            [replace(item, start=1, is_bidirectional=is_bidirectional)],
        )

    def bytes_to_resize(self, num_pixels: int, options: dict[str, Any]) -> int:
        p = self.hf_processor
        length = options.get("max_soft_tokens", p.max_soft_tokens)
        resized = length * (p.patch_size * p.pooling_kernel_size) ** 2
        return 55 * resized  # image processing's measured peak in bytes per pixel, rounded up
