"""A prompt that is given as embeddings: a tensor, or over HTTP the base64 of its torch.save."""

from __future__ import annotations

import base64
import io
import itertools
import pickletools
import zipfile
from typing import Any

import numpy as np

from minivllm.config import ModelConfig
from minivllm.protocol.errors import RequestError
from minivllm.protocol.media import MediaItem

_ROWS = 16  # embeddings are split into small MediaItems, so that common prefixes share KV blocks
_MAX_FILES = 64  # listing a zip entry takes 10x its size, and torch.save writes under ten entries
_STORAGES = {"Float": "<f4", "Half": "<f2", "Double": "<f8", "BFloat16": "<u2"}
_VALUES = ("GLOBAL", "BINUNICODE", "BININT", "BININT1", "BININT2", "LONG1")


def read_embeds(given: Any, config: ModelConfig) -> list[MediaItem]:
    if not config.multimodal_config.enable_prompt_embeds:
        raise RequestError("prompt_embeds needs --enable-prompt-embeds.", "prompt_embeds")
    try:
        if hasattr(given, "detach"):
            given = given.detach().float().cpu()
        is_saved = isinstance(given, str | bytes)
        rows = _read_saved(given) if is_saved else np.asarray(given, np.float32)
    except Exception:  # base64, zipfile, pickletools and NumPy each raise their own exception types
        raise RequestError(
            "prompt_embeds must be one dense tensor of floats: over HTTP, the base64 of what "
            "torch.save writes with its defaults.",
            "prompt_embeds",
        ) from None
    rows = rows[0] if rows.ndim == 3 and len(rows) == 1 else rows
    width = config.hf_fields["hidden_size"]
    wrong = RequestError(
        f"prompt_embeds must hold finite numbers, and have the shape [tokens, {width}]. "
        f"Its shape is {list(rows.shape)}.",
        "prompt_embeds",
    )
    if rows.shape[1:] != (width,) or not len(rows):
        raise wrong
    items = []
    for start in range(0, len(rows), _ROWS):  # converting in slices avoids a full copy
        piece = _as_float32(rows[start : start + _ROWS])
        if not np.isfinite(piece).all():
            raise wrong
        items.append(MediaItem.of({"embeds": piece}, 0, start, len(piece)))
    return items


def _as_float32(rows: np.ndarray) -> np.ndarray:
    if rows.dtype.kind == "u":  # bfloat16 is stored as uint16, since NumPy lacks it
        return (rows.astype(np.uint32) << 16).view(np.float32)
    return rows.astype(np.float32)


def _read_saved(text: str | bytes) -> np.ndarray:
    """Read a torch.save file without unpickling it: the pickle's opcodes are only inspected."""
    file = base64.b64decode(text)
    if file.count(b"PK\x01\x02") > _MAX_FILES:  # each zip directory entry has this signature
        raise ValueError("too many files")
    with zipfile.ZipFile(io.BytesIO(file)) as archive:
        stored = [
            entry for entry in archive.infolist() if entry.compress_type == zipfile.ZIP_STORED
        ]
        files = {entry.filename.partition("/")[2]: entry for entry in stored}
        steps = itertools.islice(pickletools.genops(archive.read(files["data.pkl"])), 100)
        values: list[Any] = [value for step, value, _ in steps if step.name in _VALUES]
        if values[0] == "torch._utils _rebuild_parameter":
            del values[0]
        maker, _, storage, key, _, _, offset, *layout = values
        data = archive.read(files[f"data/{key}"])
    *layout, last = layout
    if (maker, last) != ("torch._utils _rebuild_tensor_v2", "collections OrderedDict"):
        raise ValueError("not a plain tensor")
    dtype = np.dtype(_STORAGES[storage.removeprefix("torch ").removesuffix("Storage")])
    shape, strides = layout[: len(layout) // 2], layout[len(layout) // 2 :]
    # NumPy checks that the shape, offset and strides stay within the data.
    array: np.ndarray = np.ndarray(
        shape, dtype, data, offset * dtype.itemsize, [n * dtype.itemsize for n in strides]
    )
    if array.nbytes > len(data):
        raise ValueError("its rows overlap")
    return array
