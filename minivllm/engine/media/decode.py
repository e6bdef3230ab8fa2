"""Decodes an image file or object to RGB, as an image viewer would display it."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import ExifTags, GifImagePlugin, Image, ImageCms, ImageOps, UnidentifiedImageError

from minivllm.config.multimodal import MultiModalConfig
from minivllm.protocol.errors import RequestError

# Pillow supports many more image formats, but runs external programs for some of them.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")


def open_image(given: Any, config: MultiModalConfig) -> Image.Image:
    """Open a file's bytes, a PIL image or an array. Only the header of a file is read."""
    if isinstance(given, bytes) and len(given) > config.max_image_bytes:
        raise RequestError(
            f"has over {config.max_image_bytes:,} bytes. Shrink it, or raise --max-image-bytes."
        )
    with _refusing_bad_files(config):
        image = _open(given)
        if not 0 < image.width * image.height <= config.max_image_pixels:
            raise Image.DecompressionBombError
        return image


def decode(given: Any, config: MultiModalConfig) -> Image.Image:
    """Decode anything that `open_image` takes to RGB. An animation gives its first frame."""
    image = open_image(given, config)
    with _refusing_bad_files(config):
        image.load()
        with contextlib.suppress(Exception):  # ignore damaged EXIF data, as image viewers do
            if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:  # upright images skip a copy
                image = ImageOps.exif_transpose(image)
        return _as_rgb(image)


@contextlib.contextmanager
def _refusing_bad_files(config: MultiModalConfig) -> Iterator[None]:
    try:
        yield
    except Image.DecompressionBombError:
        cause = f"must have 1 to {config.max_image_pixels:,} pixels. Shrink it, or raise"
        raise RequestError(f"{cause} --max-image-pixels.") from None
    except UnidentifiedImageError:
        raise RequestError(f"is not a file in {', '.join(_FORMATS)}. Convert it.") from None
    except Exception as error:  # each image decoder raises its own exception types
        raise RequestError(f"is damaged or no image ({error!s:.200}). Save it again.") from None


class _FirstFrameOfGif(GifImagePlugin.GifImageFile):
    """Stops Pillow from allocating a GIF's second frame on opening, before the size is checked."""

    disposal_method: Any = property(lambda self: 0, lambda self, value: None)


def _open(given: Any) -> Image.Image:
    if isinstance(given, bytes) and given.startswith((b"GIF87a", b"GIF89a")):
        return _FirstFrameOfGif(io.BytesIO(given))
    if isinstance(given, bytes):
        Image.init()
        return Image.open(io.BytesIO(given), formats=[f for f in _FORMATS if f in Image.OPEN])
    if isinstance(given, Image.Image):
        return given
    array = np.asarray(given.cpu() if hasattr(given, "cpu") else given)
    if array.ndim == 3 and array.shape[0] in (1, 3, 4) and array.shape[2] not in (1, 3, 4):
        array = array.transpose(1, 2, 0)
    if array.dtype.kind == "f":
        array = _as_bytes(array, 1 if array.max() <= 1 else 255)
    return Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode[0] in "IF":  # Pillow would clip grayscale of over 8 bits to white
        values = np.asarray(image)
        white = 65535 if image.mode[0] == "I" else 1 if values.max() <= 1 else 255
        return Image.fromarray(_as_bytes(values, white)).convert("RGB")
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        with contextlib.suppress(ImageCms.PyCMSError):
            srgb: Any = ImageCms.createProfile("sRGB")
            own = io.BytesIO(profile)
            image = ImageCms.profileToProfile(image, own, srgb, outputMode="RGB") or image
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _as_bytes(values: np.ndarray, white: int) -> np.ndarray:
    scaled = values.astype(np.float32)
    scaled *= 255 / white
    return scaled.round(out=scaled).clip(0, 255, out=scaled).astype(np.uint8)
