"""Fills a model from a checkpoint. Every tensor is accounted for before any is read."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from minivllm.config import ModelConfig, VllmConfig
from minivllm.config.checkpoint.pretrained import PretrainedCheckpoint, is_pickled
from minivllm.layers.linear import Linear
from minivllm.layers.moe import unstack
from minivllm.layers.weights import Weight
from minivllm.loading.build import build_on_meta
from minivllm.loading.pickled import read_pickled
from minivllm.loading.quantized.kv_scales import load_kv_scales, take_kv_scales
from minivllm.loading.quantized.packed import PackedLayer, gather
from minivllm.loading.read_ahead import read_ahead
from minivllm.loading.stored import (
    CHUNK_ELEMENTS,
    FLOAT_TYPES,
    OpenFile,
    Stored,
    with_shards_joined,
)
from minivllm.models.causal_lm import CausalLM
from minivllm.protocol.errors import ConfigError

logger = logging.getLogger(__name__)

_DERIVED = ("rotary_emb.inv_freq", "rotary_emb.cos_cached", "rotary_emb.sin_cached")


@torch.no_grad()
def load_weights(model: CausalLM, config: ModelConfig, *, has_matrices: bool = False) -> None:
    """`has_matrices`: the matrices hold these weights already, so only the rest is read."""
    weights = model.weights()
    if config.load_format == "dummy":
        _fill_randomly(weights, model)
        return
    config.checkpoint.weight_files()  # download them
    stored, kv_scales = _stored_tensors(model, config)
    for copy, original in model.tied_weights.items():
        if copy in stored:
            spans = weights[original].spans if original in weights else None
            pair = stored.setdefault(original, stored[copy]), stored.pop(copy)
            if not has_matrices:
                _check_tied(*pair, spans)
    _check_match(weights, stored, config)
    load_kv_scales(model, config, kv_scales)
    for name, weight in weights.items():
        if weight.note_missing:
            weight.note_missing(name not in stored)
    if has_matrices:
        stored = {name: tensor for name, tensor in stored.items() if not weights[name].is_matrix}
    for tensor in stored.values():
        if isinstance(tensor, PackedLayer):
            tensor.check_values()
    chunks = ((name, tensor.chunks(weights[name].spans)) for name, tensor in stored.items())
    is_blank: dict[str, bool] = {}
    for name, (start, rows) in read_ahead(chunks):
        is_blank[name] = is_blank.get(name, weights[name].is_matrix) and _is_blank(rows)
        weights[name].write(start, rows)
    # It is no error, as merged models switch a layer off in this way.
    if blank := [stored[name].name for name in stored if is_blank.get(name)]:
        logger.warning(
            "%s has only zeros in %s. Unless it was made so, its download did not finish: delete "
            "it and download it again.",
            config.model,
            _some(blank),
        )


def check_headers(model: CausalLM, config: ModelConfig) -> int:
    """Check tensor names and shapes like `load_weights`, without a download. Returns the count."""
    stored, _ = _stored_tensors(model, config)
    for copy, original in model.tied_weights.items():
        if copy in stored:
            stored.setdefault(original, stored.pop(copy))
    _check_match(model.weights(), stored, config)
    return len(stored)


def without_unusable_head(config: VllmConfig) -> VllmConfig:
    """An MTP head that is on only by default must never keep its model from starting."""
    speculation = config.speculative_config
    if speculation and speculation.is_default and (head := speculation.draft_model_config):
        try:
            check_headers(build_on_meta(head), head)
        except ConfigError as error:
            logger.warning("Running without the checkpoint's MTP head. %s", error)
            return replace(config, speculative_config=None)
    return config


def float_tensors(config: ModelConfig) -> Iterator[tuple[str, Tensor]]:
    """The checkpoint's tensors, dequantized, under their stored names."""
    config.checkpoint.weight_files()
    for tensor in _stored_tensors(build_on_meta(config), config)[0].values():
        if not isinstance(tensor, PackedLayer):
            whole = replace(tensor, transposed=False, part=None)
            yield tensor.name, whole.read().clone()
            continue
        matrix = torch.cat([rows.dequantize() for _, rows in tensor.chunks()])
        yield tensor.name, matrix.T if tensor.transposed else matrix


def _stored_tensors(
    model: CausalLM, config: ModelConfig
) -> tuple[dict[str, Stored], dict[str, Stored]]:
    """The weights and the KV scales, under the model's names.

    A file that is not on disk yet is known by its header on the hub.
    """
    checkpoint = config.checkpoint
    if not isinstance(checkpoint, PretrainedCheckpoint):
        from minivllm.loading.gguf.stored import stored_tensors

        return _as_model_sees(model, stored_tensors(model, config)), {}
    if checkpoint.is_on_disk():
        stored = _read_headers(checkpoint.weight_files())
    else:
        stored = _hub_headers(checkpoint)
    stored |= _module_headers(checkpoint, config)
    stored = _as_model_sees(model, stored)
    kv_scales = take_kv_scales(model, config, stored)
    return gather(model, config, stored), kv_scales


def _as_model_sees(model: CausalLM, stored: dict[str, Stored]) -> dict[str, Stored]:
    weights = model.weights()
    seen: dict[str, Stored] = {}
    for stored_name, tensor in _with_experts_apart(model, weights, with_shards_joined(stored)):
        if (name := model.own_name(stored_name)) is None:
            continue
        if name in seen:
            raise ConfigError(
                f"The checkpoint holds {name} twice, as {seen[name].name} and {tensor.name}. "
                "Remove one."
            )
        if name in weights and weights[name].transposed:
            tensor = replace(tensor, shape=tensor.shape[::-1], transposed=True)
        seen[name] = replace(tensor, shape=tensor.shape or (1,)) if name in weights else tensor
    return seen


def _with_experts_apart(
    model: CausalLM, weights: dict[str, Weight], stored: dict[str, Stored]
) -> Iterator[tuple[str, Stored]]:
    is_transposed = model.may_transpose_experts and _has_transposed_experts(model, weights, stored)
    for whole, tensor in stored.items():
        if model.own_name(whole) in weights:
            yield whole, tensor
            continue
        parts = unstack(whole, _swapped(tensor.shape) if is_transposed else tensor.shape)
        for name, shape, part in parts:
            if part is None:
                yield name, tensor
            elif is_transposed:
                columns = (part[0], slice(None), part[1])
                yield name, replace(tensor, shape=shape, part=columns, transposed=True)
            else:
                yield name, replace(tensor, shape=shape, part=part)


def _has_transposed_experts(
    model: CausalLM, weights: dict[str, Weight], stored: dict[str, Stored]
) -> bool:
    """Qwen3-VL is published with stacks of [experts, in, out], but saved again as [out, in].

    A square stack fits either way, so the others decide for it.
    """

    def fits(whole: str, stack_shape: tuple[int, ...]) -> bool:
        name, shape, part = next(unstack(whole, stack_shape))
        weight = weights.get(model.own_name(name) or "")
        return bool(part and weight and weight.shape == shape)

    return any(
        fits(whole, _swapped(tensor.shape)) and not fits(whole, tensor.shape)
        for whole, tensor in stored.items()
        if len(tensor.shape) == 3
    )


def _swapped(shape: tuple[int, ...]) -> tuple[int, ...]:
    """A stack's shape, with each of its matrices transposed."""
    return shape[:1] + shape[:0:-1]


def _hub_headers(checkpoint: PretrainedCheckpoint) -> dict[str, Stored]:
    if (metadata := checkpoint.hub_metadata()) is None:
        raise checkpoint.why_no_headers()
    return {
        name: Stored(Path(file), name, tuple(tensor.shape), tensor.dtype)
        for file, header in metadata.files_metadata.items()
        for name, tensor in header.tensors.items()
        if not name.endswith(_DERIVED)
    }


def _module_headers(checkpoint: PretrainedCheckpoint, config: ModelConfig) -> dict[str, Stored]:
    """The tensors that sentence-transformers keeps in subfolders, each prefixed by its folder."""
    stored: dict[str, Stored] = {}
    for folder in [d.folder for d in config.pooling.head if d.folder] if config.pooling else ():
        if (file := checkpoint.module_file(folder)) is None:
            raise ConfigError(
                f"{config.model} lacks {folder}/{checkpoint.file_names[0]}. Fetch the model again."
            )
        stored |= {f"{folder}.{name}": each for name, each in _read_headers([file]).items()}
    return stored


def _read_headers(files: list[Path]) -> dict[str, Stored]:
    stored: dict[str, Stored] = {}
    opened = OpenFile()
    for path in files:
        for tensor in read_pickled(path) if is_pickled(path) else _read_header(path, opened):
            if (name := tensor.name) in stored:
                raise ConfigError(
                    f"{name} is in both {stored[name].file} and {path}. "
                    "Remove the file that does not belong to the checkpoint."
                )
            if not name.endswith(_DERIVED):
                stored[name] = tensor
    return stored


def _read_header(path: Path, opened: OpenFile) -> Iterator[Stored]:
    try:
        file = safe_open(path, "pt")  # safe_open parses and validates the file's header
    except (SafetensorError, OSError) as error:
        raise ConfigError(
            f"The weight file {path} is truncated or damaged ({error}). "
            "Delete it and download it again."
        ) from error
    for name in file.offset_keys():
        view = file.get_slice(name)
        yield Stored(path, name, tuple(view.get_shape()), view.get_dtype(), opened=opened)


def _check_match(
    weights: dict[str, Weight], stored: dict[str, Stored], config: ModelConfig
) -> None:
    model, remedy = config.model, config.checkpoint.remedy
    if any(name.endswith((".qweight", ".weight_packed", ".weight_scale")) for name in stored):
        remedy = (
            "It has quantized layers that its config.json does not describe. Give it the right "
            "quantization_config, there or with --hf-overrides. If it has a quantize_config.json "
            "or a quant_config.json, pass --quantization gptq or awq, and if it has a "
            "hf_quant_config.json, modelopt."
        )
    if missing := sorted(n for n in weights.keys() - stored.keys() if not weights[n].note_missing):
        if all(name.startswith("tower.") for name in missing):
            remedy = "To serve only text, without its vision tower, pass --language-model-only."
        raise ConfigError(f"The checkpoint {model} lacks {_some(missing)}. {remedy}")
    if extra := sorted(stored.keys() - weights.keys()):
        raise ConfigError(f"The checkpoint {model} has the unexpected {_some(extra)}. {remedy}")
    for name, tensor in stored.items():
        if tensor.shape != weights[name].shape:
            raise ConfigError(
                f"{name} has the shape {list(tensor.shape)}, but the config implies "
                f"{list(weights[name].shape)}. {remedy}"
            )
        if tensor.dtype not in (("I32", "I64") if weights[name].is_integer else FLOAT_TYPES):
            raise ConfigError(
                f"{name} is stored as {tensor.dtype}, which is not supported. "
                "Choose the model's bf16, fp16 or fp32 checkpoint."
            )


def _check_tied(original: Stored, copy: Stored, spans: Sequence[range] | None) -> None:
    def floats(tensor: Stored) -> Iterator[Tensor]:
        return (x if isinstance(x, Tensor) else x.dequantize() for _, x in tensor.chunks(spans))

    if original.shape != copy.shape or not all(map(torch.equal, floats(original), floats(copy))):
        raise ConfigError(
            f"The config ties {copy.name} to {original.name}, but they differ in the checkpoint. "
            "To use both, pass --hf-overrides '{\"tie_word_embeddings\": false}'."
        )


def _is_blank(rows: Any) -> bool:
    """Whether a chunk was read from zero bytes, which make all quantized codes equal."""
    if isinstance(rows, list | tuple):  # experts
        return all(map(_is_blank, rows))
    values, blank = (rows, 0) if isinstance(rows, Tensor) else (rows.codes, rows.codes[0, 0])
    return all((part == blank).all() for part in (values[0], values))  # one row usually decides


def _fill_randomly(weights: dict[str, Weight], model: CausalLM) -> None:
    """Dummy weights. For speed, a matrix's rows are overlapping views of one random vector."""
    generator = torch.Generator().manual_seed(0)
    device = next(m.kernels.device for m in model.modules() if isinstance(m, Linear))
    for weight in weights.values():
        if weight.is_integer:  # a table of ids, which its layer has filled with valid ones
            continue
        rows, columns = weight.shape[0], math.prod(weight.shape[1:])
        mean = 1.0 if weight.is_norm_weight else 0.0
        values = mean + 0.02 * torch.randn(rows + columns, generator=generator)
        windows = values.to(device).as_strided(weight.shape, (1,) * len(weight.shape))
        step = max(1, CHUNK_ELEMENTS // columns)
        for start in range(0, rows, step):
            weight.write(start, windows[start : start + step])


def _some(names: list[str]) -> str:
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return ", ".join(names[:3]) + more
