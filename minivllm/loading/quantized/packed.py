"""Presents a quantized layer's tensors to the loader as one, under the name of its weight."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from minivllm.config import ModelConfig
from minivllm.kernels.quantized import QuantizedRows
from minivllm.loading.quantized.formats import layer_readers, recognise
from minivllm.loading.quantized.reader import Expected, QuantizedReader
from minivllm.loading.quantized.settings import refuse
from minivllm.loading.stored import CHUNK_ELEMENTS, MISMATCH_REMEDY, Stored
from minivllm.models.causal_lm import CausalLM
from minivllm.protocol.errors import ConfigError

logger = logging.getLogger(__name__)

# Tensors to skip: shapes come from the config, and activation scales are computed for each token.
_UNUSED = ("weight_shape", "input_scale", "activation_scale", "input_zero_point")
_KV_SCALES = (".k_scale", ".v_scale", ".kv_scale", ".q_scale", ".prob_scale")


@dataclass(frozen=True, kw_only=True)
class PackedLayer(Stored):
    reader: QuantizedReader
    tensors: dict[str, Stored]
    zeros: list[Stored]  # tensors that the model has no place for, and that must hold only zeros
    first_part: PackedLayer | None  # the first layer that is fused into the same matrix
    columns: range  # the input columns that this rank reads

    def chunks(self, spans: Sequence[range] | None = None) -> Iterator[tuple[int, QuantizedRows]]:
        """Formats pack eight rows together, so each span is extended to multiples of eight."""
        (height, width), order = self.shape, self.order()
        step = max(1, CHUNK_ELEMENTS // width // 8) * 8
        for span in [range(height)] if spans is None else spans:
            stop = min(span.stop + -span.stop % 8, height)
            for start in range(span.start // 8 * 8, stop, step):
                rows = slice(start, min(start + step, stop))
                yield start, self.reader.rows(self._tensor, rows, self.columns, order)

    def _tensor(self, name: str) -> Tensor:
        return self.tensors[name].read()

    def order(self) -> Tensor | None:
        """For activation order (desc_act), the input columns sorted by group."""
        if not self.reader.is_ordered:
            return None
        return self.tensors[self.reader.group_ids].read().argsort(stable=True)

    def check_values(self) -> None:
        for tensor in self.zeros:
            if tensor.read().float().any():
                raise ConfigError(f"The config has no place for {tensor.name}. {MISMATCH_REMEDY}")
        if group_ids := self.tensors.get(self.reader.group_ids):
            width, order = self.shape[1], self.order()
            ids = group_ids.read() if order is None else group_ids.read()[order]
            if (ids != torch.arange(width) // (self.reader.group or width)).any():
                raise ConfigError(
                    f"{group_ids.name} does not fit the config's group size and activation order. "
                    + MISMATCH_REMEDY
                )
            first = self.first_part or self
            if (
                order is not None
                and (other := first.order()) is not None
                and not order.equal(other)
            ):
                raise ConfigError(
                    f"{self.name} and {first.name} take the same input in different "
                    "activation orders, which is not supported. Choose a checkpoint with "
                    "desc_act false or static_groups true."
                )


def gather(model: CausalLM, config: ModelConfig, stored: dict[str, Stored]) -> dict[str, Stored]:
    """Replace each quantized layer's tensors by one PackedLayer. Reads only the headers."""
    if not (found := recognise(model, config)):
        return stored
    rest = {name: tensor for name, tensor in stored.items() if not name.endswith(_KV_SCALES)}
    if len(rest) < len(stored):
        logger.warning("The checkpoint's scales for an fp8 KV cache are not used.")
    for path, layer, parts in layer_readers(model, found):
        firsts: dict[str, PackedLayer] = {}  # keyed by parent module: act-order is per expert
        for index, (name, height) in enumerate(layer.parts(path).items()):
            if (reader := parts[name]) is None:
                continue
            is_kept = layer.keeps(index, reader.scheme)
            for alias, key in reader.aliases.items():
                if f"{name}.{alias}" in rest and f"{name}.{key}" not in rest:
                    rest[f"{name}.{key}"] = rest.pop(f"{name}.{alias}")
            if not is_kept and f"{name}.{reader.marker}" not in rest:
                continue  # most tools leave an MoE router unquantized without saying so
            shape = (height, layer.in_features)
            tensors = _take(rest, name, reader, shape)
            for key in _UNUSED:
                rest.pop(f"{name}.{key}", None)
            # AutoGPTQ gives every layer a bias.
            spare = ["weight_zero_point", *["bias"] * (layer.bias is None)]
            zeros = [rest.pop(f"{name}.{key}") for key in spare if f"{name}.{key}" in rest]
            marker, parent = tensors[reader.marker], name.rpartition(".")[0]
            stored_layer = marker.name.rpartition(".")[0]
            if marker.part:  # one of a stack's experts
                stored_layer += "." + name.rpartition(".experts.")[2]
            rest[f"{name}.weight"] = packed = PackedLayer(
                marker.file, f"{stored_layer}.weight", shape, "F32",
                layer.transposed,
                reader=reader, tensors=tensors, zeros=zeros, first_part=firsts.get(parent),
                columns=layer.columns if is_kept else range(layer.in_features),
            )  # fmt: skip
            if is_kept:
                firsts.setdefault(parent, packed)
    if any(".experts." in name and re.search("qweight|_packed|_scale", name) for name in rest):
        refuse("experts in stacked tensors, or experts of an architecture that transformers runs")
    return rest


def _take(
    stored: dict[str, Stored], layer: str, reader: QuantizedReader, shape: tuple[int, int]
) -> dict[str, Stored]:
    expected, tensors = reader.expected(*shape), {}
    if reader.is_ordered or f"{layer}.{reader.group_ids}" in stored:
        expected[reader.group_ids] = Expected(["I32", "I64"], [shape[1:]])
    for key, (dtypes, shapes) in expected.items():
        name = f"{layer}.{key}"
        if name not in stored:
            raise ConfigError(
                f"By its quantization_config the checkpoint has {name}, but it does not. "
                + MISMATCH_REMEDY
            )
        tensors[key] = tensor = stored.pop(name)
        if tensor.dtype not in dtypes or tensor.shape not in shapes:
            raise ConfigError(
                f"{name} is {tensor.dtype} {list(tensor.shape)}, but the config implies "
                f"{next(iter(dtypes))} {list(next(iter(shapes)))}. {MISMATCH_REMEDY}"
            )
    if f"{layer}.weight" in stored:
        raise ConfigError(f"The checkpoint holds {layer} both quantized and not. {MISMATCH_REMEDY}")
    return tensors
