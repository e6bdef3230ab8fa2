"""--linear-backend humming and --moe-backend humming: quantized matmuls in humming-kernels.

The library has a layout of its own, which takes the place of quantized_layout.py's in the same
buffer. So memory planning and sleep need not know of it. Rows are repacked as they are written,
in panels of 64, each of which the layout keeps apart. So weight updates need not know of it either.
"""

from __future__ import annotations

import bisect
import functools
import importlib
import json
import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from minivllm.kernels.quantized import QuantizedRows
from minivllm.kernels.quantized_layout import (
    COUNTERS,
    Layout,
    byte_starts,
    layout,
    stored_words,
    views,
)
from minivllm.kernels.scheme import Scheme
from minivllm.kernels.triton.op import op
from minivllm.kernels.types import Matrix
from minivllm.protocol.errors import ConfigError

VERSION = "0.1.22"  # the layout is private to the library, and changes between its releases
PANEL = 64
_PADDING = {"pad_n_to_multiple": 256, "pad_k_to_multiple": 128}  # for tiles; codes are not padded
_CODES = {"int4": "uint4", "int8": "uint8", "fp8": "float8e4m3", "fp4": "float4e2m1"}
_BYTE_SCALES = {"e8m0": "float8e8m0", "e4m3": "float8e4m3"}  # others are in the model's dtype
_WITH_8_BIT_INPUTS = ("int8", 0), ("fp8", 0), ("fp8", 128)  # by code and group

Rows = dict[str, Tensor]  # by the library's name for each tensor, with one row for each output


class Humming:
    """Decides which matrices the library takes, and stores and multiplies those."""

    def __init__(self, flag: str, device: torch.device, dtype: torch.dtype) -> None:
        if dtype == torch.float32:
            raise ConfigError(f"{flag} humming needs --dtype bfloat16 or float16.")
        self._device, self._dtype = torch.empty(0, device=device).device, dtype  # with its index
        try:
            if (version := _library("").__version__) != VERSION:
                raise ImportError(f"{version} is installed")
            Format(Scheme("int4", 128), 0, PANEL, 128, dtype, device)  # this compiles a kernel
            count = _library(".ops").get_stream_k_locks_numel(device)
        except (ImportError, OSError, RuntimeError, ValueError) as error:
            if device.type != "cuda" and not isinstance(error, ImportError):
                raise ConfigError(f"{flag} humming needs a real GPU. Leave it out.") from error
            raise ConfigError(
                f"{flag} humming needs humming-kernels {VERSION}, a GPU and CUDA's headers "
                f"({error}). Run: pip install 'minivllm[humming]'"
            ) from error
        self.locks = torch.zeros(count, dtype=torch.int32, device=device)  # zero between matmuls
        # The first rows of unfinished panels, by their matrix and the row that comes next.
        self._waiting: dict[tuple[int, int], Rows] = {}

    def adopt(self, matrix: Matrix, row_unit: int, num_experts: int) -> Matrix:
        """The matrix, marked as repacked if the library can take it."""
        scheme, height, width = matrix.scheme, matrix.out_features, matrix.in_features
        if not scheme or scheme.code not in _CODES or scheme.has_offsets or scheme.block:
            return matrix
        if not height or row_unit % PANEL or width % max(PANEL, scheme.group):
            return matrix
        if scheme.code == "fp4" and self._dtype == torch.float16:  # which would clamp its scales
            return matrix
        adopted = replace(matrix, is_repacked=True, num_experts=num_experts)
        starts = byte_starts(layout(scheme, height, width))
        room = starts.get("order", starts["counters"])
        return adopted if 4 * self.format(adopted).words <= room else matrix

    def format(self, matrix: Matrix) -> Format:
        height = matrix.out_features // max(matrix.num_experts, 1)
        fields = format_fields(matrix)
        return find_format(*fields, height, matrix.in_features, self._dtype, self._device)

    def store(self, matrix: Matrix, start: int, rows: QuantizedRows) -> None:
        """The rows of a panel must come in order. The matrix changes when the last has come."""
        own, address = self.format(matrix), matrix.data.data_ptr()
        if rows.order is not None:
            _order(matrix).copy_(rows.order)
        parts, end = own.convert(rows), start + len(rows)
        if start % PANEL:
            earlier = self._waiting.pop((address, start))
            parts = {name: torch.cat([earlier[name], part]) for name, part in parts.items()}
            start -= start % PANEL
        if rest := end % PANEL:
            self._waiting[address, end] = {name: x[-rest:].clone() for name, x in parts.items()}
        row = start
        while count := min(end - rest - row, own.height - row % own.height):  # within an expert
            own.store(matrix.data, row, {k: x[row - start :][:count] for k, x in parts.items()})
            row += count

    def linear(self, x: Tensor, matrix: Matrix, bias: Tensor | None = None) -> Tensor:
        if matrix.scheme and matrix.scheme.is_ordered:
            x = x.index_select(1, _order(matrix))
        out = x.new_empty(x.shape[0], matrix.out_features)
        humming_linear(out, x, matrix.data, self.locks, *format_fields(matrix))
        return out if bias is None else out.add_(bias)

    def dense(self, matrix: Matrix, rows: Tensor | slice) -> Tensor:
        """The library cannot undo its repacking, so this multiplies by the identity, in pieces."""
        columns = torch.arange(matrix.in_features, device=self._device)
        pieces = ((some[:, None] == columns).to(self._dtype) for some in columns.split(256))
        return torch.cat([self.linear(x, matrix)[:, rows].clone() for x in pieces]).T.contiguous()


class Format:
    """The library's settings and layout for a matrix [height, width], or one for each expert."""

    def __init__(
        self, scheme: Scheme, num_experts: int, height: int, width: int,
        dtype: torch.dtype, device: torch.device,
    ) -> None:  # fmt: skip
        self.scheme, self.num_experts, self.height, self.width = scheme, num_experts, height, width
        self._dtype, self._device, schemas = dtype, device, _library(".schema")
        self.schema = schemas.HummingWeightSchema(
            b_dtype=_CODES[scheme.code],
            bs_dtype=_BYTE_SCALES.get(scheme.scales),
            weight_scale_group_size=scheme.group,
            weight_scale_2_type="channel" if scheme.has_blocks else None,
            has_zero_point=scheme.has_zero_points and not scheme.quantizes_inputs,
        )
        self._inputs = None
        if scheme.quantizes_inputs and (scheme.code, scheme.group) in _WITH_8_BIT_INPUTS:
            code = "int8" if scheme.code == "int8" else _CODES["fp8"]
            inputs = schemas.HummingInputSchema(a_dtype=code, input_scale_group_size=scheme.group)
            self._inputs = inputs if self.schema.is_compatible_with(inputs, dtype) else None
        self.config = config = self._config(height, num_experts, **_PADDING)
        self._kind = "indexed" if num_experts else "dense"
        self._compute = json.dumps({"gemm_type": self._kind})

        # A tensor is a series of slices along K, each of which has all panels side by side.
        self._slices: dict[str, int] = {}
        self._parts: Layout = {}
        blank = QuantizedRows.quantize(torch.ones(PANEL, width, device=device), scheme)
        for name, panel in self._repack(self.convert(blank)).items():
            *slices, size = panel.shape
            count = (height if name == "weight" else config.shape_n) // PANEL
            shape, self._slices[name] = (*slices, size * count), math.prod(slices)
            if name == "weight" and (config.use_flat_weight or config.use_raw_weight):
                # For 8-bit inputs, codes keep their shape. Flat ones are in slices of 4 words.
                shape = height, size
                self._slices[name] = size // 4 if config.use_flat_weight else 1
            self._parts[name] = panel.dtype, (num_experts, *shape) if num_experts else shape
        self.words = sum(stored_words(self._parts))

    def convert(self, rows: QuantizedRows) -> Rows:
        """In the library's terms, where integers are unsigned."""
        shift = 128 if self.scheme.code == "int8" else 0
        parts = {"weight": rows.codes ^ shift, "weight_scale": rows.scales}
        if self.scheme.scales not in _BYTE_SCALES:
            parts["weight_scale"] = rows.scales.to(self._dtype)
        if self.schema.has_zero_point:
            assert rows.zeros is not None
            parts["zero_point"] = (rows.zeros + shift).to(torch.uint8)
        if rows.block_scales is not None:
            parts["weight_scale_2"] = rows.block_scales[:, 0].to(self._dtype)
        return {name: part.to(self._device) for name, part in parts.items()}

    def pack(self, rows: Rows) -> dict[str, Tensor]:
        """As the library's schema has them: codes are packed along K, and zero points along N."""
        packed = rows | {"weight": _words(rows["weight"], self.scheme.bits)}
        if "zero_point" in rows:
            packed["zero_point"] = _words(rows["zero_point"].T, self.scheme.bits).T
        return {name: tensor.contiguous() for name, tensor in packed.items()}

    def store(self, data: Tensor, first: int, rows: Rows) -> None:
        """Whole panels of one expert."""
        (expert, first), count = divmod(first, self.height), len(rows["weight"])
        stored = self.tensors(data)
        for name, piece in self._repack(rows).items():
            whole = stored[name][expert] if self.num_experts else stored[name]
            whole = whole.view(self._slices[name], -1).view(torch.uint8)
            piece = piece.reshape(len(whole), -1).view(torch.uint8)
            size = piece.shape[1]
            whole.narrow(1, first * size // count, size).copy_(piece)

    def tensors(self, data: Tensor) -> dict[str, Tensor]:
        return views(data[: self.words], self._parts)

    def matmul(self, out: Tensor, x: Tensor, data: Tensor, locks: Tensor, **routing: Any) -> None:
        """The first call compiles a kernel for each range of row counts. None waits for the GPU."""
        _library(".forward").humming_forward(
            self.config, x.contiguous(), **self.tensors(data), outputs=out, locks=locks,
            compute_config=self._compute, tuning_config=self._tuning[0], **routing,
        )  # fmt: skip

    def tile_rows(self, pairs: int) -> int:
        """The height of the tiles in which the library takes this many (token, expert) pairs."""
        _, ends, heights = self._tuning
        return heights[bisect.bisect_left(ends, pairs)]

    @functools.cached_property
    def _tuning(self) -> tuple[str, list[int], list[int]]:
        """The library's table of kernels, and for each its most rows and its tiles' height."""
        find = _library(".tune").get_heuristics_config
        table = find(self.config, gemm_type=self._kind, device=self._device)
        heights = [kernel["block_shape"][0] for _, _, kernel in table]
        return json.dumps(table), [end for _, end, _ in table], heights

    def _repack(self, rows: Rows) -> dict[str, Tensor]:
        config = self._config(len(rows["weight"]), 0, **_PADDING | {"pad_n_to_multiple": PANEL})
        return _library(".transform").transform_humming_tensors(config, self.pack(rows))

    def _config(self, height: int, num_experts: int, **padding: int) -> Any:
        return _library(".transform").prepare_layer_config(
            height, self.width, self.schema, self._inputs, num_experts, **padding,
            torch_dtype=self._dtype, device=self._device,
        )  # fmt: skip


def format_fields(matrix: Matrix) -> tuple[str, int, str, bool, int]:
    """What an op takes to find a matrix's Format."""
    scheme = matrix.scheme
    assert scheme is not None  # torch.compile cannot trace the truth of a dataclass here
    return scheme.code, scheme.group, scheme.scales, scheme.quantizes_inputs, matrix.num_experts


@functools.cache
def find_format(
    code: str, group: int, scales: str, quantizes_inputs: bool, num_experts: int,
    height: int, width: int, dtype: torch.dtype, device: torch.device,
) -> Format:  # fmt: skip
    scheme = Scheme(code, group, quantizes_inputs=quantizes_inputs, scales=scales)
    return Format(scheme, num_experts, height, width, dtype, device)


@op("out")
def humming_linear(
    out: Tensor, x: Tensor, data: Tensor, locks: Tensor,
    code: str, group: int, scales: str, quantizes_inputs: bool, num_experts: int,
) -> None:  # fmt: skip
    """out [T, N] = x [T, K] @ dequantized weights [N, K].T."""
    fields = code, group, scales, quantizes_inputs, num_experts
    find_format(*fields, out.shape[1], x.shape[1], x.dtype, x.device).matmul(out, x, data, locks)


def _library(module: str) -> Any:
    return importlib.import_module(f"humming{module}")


def _order(matrix: Matrix) -> Tensor:
    """The act-order stays where quantized_layout.py has it."""
    return matrix.data[-COUNTERS - matrix.in_features : -COUNTERS]


def _words(codes: Tensor, bits: int) -> Tensor:
    """Each row of codes as int32, from the lowest bits up."""
    pairs = codes if bits == 8 else codes[:, ::2] | codes[:, 1::2] << 4
    return pairs.reshape(-1).view(torch.int32).view(len(codes), -1)
