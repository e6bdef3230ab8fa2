"""Upper estimates of the memory that reading one image takes, so that it can be charged first.

The rates are measured peaks of Pillow and of transformers' processors, rounded up.
"""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

from PIL import Image, PngImagePlugin, TiffImagePlugin

from minivllm.config.multimodal import MultiModalConfig
from minivllm.engine.media.processors import ImageProcessor

# Peak bytes per pixel of the file. Most formats peak in the image processor, which copies the image
# to arrays and back. The WebP and AVIF decoders keep several canvases of their own.
_PER_PIXEL, _PER_PIXEL_BY_FORMAT = 19, {"WEBP": 26, "AVIF": 32}
_PER_ROW_OR_COLUMN = 70  # resampling filter weights take most of the memory of a narrow image


def bytes_to_read(source: str | Path, config: MultiModalConfig) -> int:
    """The memory for the copies made while a data: or file: URL is turned into bytes."""
    if isinstance(source, str) and source[:5].lower() == "data:":
        return 6 * len(source) + 250 * source.count("%")  # URL unquoting splits at each % sign
    return config.max_image_bytes


def bytes_to_open(data: bytes) -> int:
    """Opening a PNG inflates its text chunks, and a character may take four bytes."""
    num_chunks = data.count(b"zTXt") + data.count(b"iTXt") if data.startswith(b"\x89PNG") else 0
    text = min(num_chunks * PngImagePlugin.MAX_TEXT_CHUNK, PngImagePlugin.MAX_TEXT_MEMORY)
    return 3 * len(data) + 5 * text


def bytes_to_process(image: Image.Image, processor: ImageProcessor, options: dict[str, Any]) -> int:
    """The memory to decode an image's first frame and resize it, estimated from the header."""
    width, height = image.size
    total = width * height * _PER_PIXEL_BY_FORMAT.get(image.format or "", _PER_PIXEL)
    total += (width + height) * _PER_ROW_OR_COLUMN
    if isinstance(image, TiffImagePlugin.TiffImageFile):  # a TIFF tile may be larger than its image
        sides = (TiffImagePlugin.TILEWIDTH, TiffImagePlugin.TILELENGTH)
        tile = [image.tag_v2.get(side) for side in sides]
        total += 8 * math.prod(abs(side) if isinstance(side, int) else 0 for side in tile)
    return total + processor.bytes_to_resize(width * height, options)
