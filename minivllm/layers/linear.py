"""Linear and embedding layers, whose weight matrix is stored in the backend's layout."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor, nn

from minivllm.kernels.quantized import QuantizedRows
from minivllm.kernels.reference import Kernels
from minivllm.kernels.scheme import Scheme
from minivllm.kernels.types import LoRALayer, Matrix
from minivllm.layers.weights import Weight, WeightedLayer, overlaps


class Linear(WeightedLayer):
    """`outputs` is the output width, or the names and widths of the checkpoint layers to fuse.

    `transposed`: the checkpoint stores the matrix as [in, out], as GPT-2's does.
    `stored_fused`: the checkpoint stores the named parts as one matrix, under this layer's name.
    Sizes are unsharded. `rows` (of each part) and `columns` select a tensor-parallel rank's shard.
    """

    lora: LoRALayer | None = None  # the runner attaches the adapters under --enable-lora
    # In its place, for a layer that runs outside the step's graph: (out, x) -> the adapted out
    adapt: Callable[[Tensor, Tensor], Tensor] | None = None
    lora_kind = "linear"  # see LoRATarget
    is_exact = False  # an exact layer is left unquantized in a quantized model
    takes_lora = True
    may_be_repacked = True  # by a kernel library, which looks up no rows and gives no float32
    num_experts = 0  # how many the matrix stacks, if it is one of experts
    _order: Tensor | None = None  # the columns' act-order, if the checkpoint has one

    def __init__(
        self,
        kernels: Kernels,
        in_features: int,
        outputs: int | dict[str, int],
        *,
        bias: bool,
        transposed: bool = False,
        stored_fused: bool = False,
        rows: Sequence[range] | None = None,
        columns: range | None = None,
    ) -> None:
        super().__init__()
        self.kernels = kernels
        self.sections: Any = ()  # see `allocate`
        self.transposed, self._has_bias = transposed, bias
        widths = [outputs] if isinstance(outputs, int) else list(outputs.values())
        self.in_features, self.out_features = in_features, sum(widths)
        self.outputs = self.out_features if stored_fused else outputs
        spans = [[span] if span else [] for span in rows or map(range, widths)]
        if stored_fused:
            starts = zip(itertools.accumulate([0, *widths]), spans, strict=False)
            spans = [[range(at + span.start, at + span.stop) for at, (span,) in starts]]
        self.keep(spans, columns or range(in_features))

    def keep(self, rows: list[list[range]], columns: range) -> None:
        """Set this rank's shard: these columns, and these rows of each checkpoint layer."""
        self.rows, self.columns = rows, columns
        self._height = sum(len(span) for spans in rows for span in spans)
        self._row_unit = math.gcd(*(n for own in rows for s in own for n in (s.start, s.stop)))
        self.is_held, self.bias = self._height > 0, None
        if self._has_bias:
            kernels = self.kernels
            self.bias = torch.zeros(self._height, dtype=kernels.dtype, device=kernels.device)

    @functools.cached_property
    def matrix(self) -> Matrix:
        """An unquantized matrix by default. In a model, `allocate` sets it first, with a scheme."""
        return self._new_matrix(None)

    def allocate(self, *schemes: Scheme | None) -> None:
        """Give one scheme, or one for each fused part.

        Parts that differ become `sections` with a matrix each, and this layer's own has no rows.
        """
        start = self.columns.start
        own = [s.from_column(start) if s and not self.is_exact else None for s in schemes]
        if len(set(own)) > 1 and self.is_held:
            self.sections, first = nn.ModuleList(), 0
            for scheme, run in itertools.groupby(zip(own, self.rows, strict=True), itemgetter(0)):
                height = sum(len(span) for _, spans in run for span in spans)
                self.sections.append(_Section(self, range(first, first + height), scheme))
                first += height
            self._height, own = 0, [None]
        self.matrix = self._new_matrix(own[0])

    def keeps(self, part: int, scheme: Scheme) -> bool:
        """Whether a fused part that the checkpoint has in this scheme is stored unchanged."""
        before = self.rows[:part] if self.sections else ()
        holder, _ = self._holder(sum(len(span) for spans in before for span in spans))
        return holder._stores(scheme.from_column(self.columns.start))

    def forward(self, x: Tensor) -> Tensor:
        if self.sections:
            out = self.kernels.join(*(section(x) for section in self.sections))
        else:
            out = self.kernels.linear(x, self.fetch_matrix(x.device), self.bias)
        return self.adapt(out, x) if self.adapt else self._with_lora(out, x)

    def read_rows(self, first: int, count: int) -> Tensor:
        """Rows of this rank's shard, dequantized. They must be of one fused part."""
        (holder, first), device = self._holder(first), self.kernels.device
        rows = torch.arange(first, first + count, dtype=torch.int32, device=device)
        return self.kernels.embedding(rows, holder.fetch_matrix(device))

    def matmul_rows(self, x: Tensor, first: int, count: int) -> Tensor:
        """x times those rows, in float32, with neither the bias nor an adapter."""
        holder, first = self._holder(first)
        return self.kernels.logits(x, holder.fetch_matrix(x.device))[:, first : first + count]

    def fetch_matrix(self, device: torch.device) -> Matrix:
        matrix = self.matrix
        if matrix.is_offloaded:  # a CUDA graph can capture the copy of offloaded weights to the GPU
            matrix = replace(matrix, data=matrix.data.to(device, non_blocking=True, copy=True))
        return matrix

    def column_order(self) -> Tensor | None:
        """The act-order, if the scheme has one. Loading fills it, and weight updates follow it."""
        return self._own_order()

    def _own_order(self) -> Tensor | None:
        scheme = self.matrix.scheme
        if self._order is None and scheme and scheme.is_ordered:
            self._order = torch.arange(len(self.columns), device="cpu")
        return self._order

    def parts(self, path: str) -> dict[str, int]:
        """The names and widths of the checkpoint layers fused into this layer, given its path."""
        parent, dot, name = path.rpartition(".")
        parts = {name: self.outputs} if isinstance(self.outputs, int) else self.outputs
        return {f"{parent}{dot}{part}": width for part, width in parts.items()}

    def weights(self, path: str) -> dict[str, Weight]:
        weights, first = {}, 0
        for (name, width), spans in zip(self.parts(path).items(), self.rows, strict=True):
            shape = (width, self.in_features)
            write = functools.partial(self._write_share, first, spans)
            weights[f"{name}.weight"] = Weight(
                shape, write, transposed=self.transposed, spans=spans, is_matrix=True
            )
            if self.bias is not None:
                write = functools.partial(self._write_bias, first, spans)
                weights[f"{name}.bias"] = Weight((width,), write, spans=spans)
            first += sum(map(len, spans))
        return weights

    def _with_lora(self, out: Tensor, x: Tensor) -> Tensor:
        if self.lora is not None:
            self.kernels.add_lora(out, x, self.lora)
        return out

    def _new_matrix(self, scheme: Scheme | None) -> Matrix:
        matrix = self.kernels.new_matrix(self._height, len(self.columns), scheme)
        if not self.may_be_repacked:
            return matrix
        return self.kernels.for_matmuls(matrix, self._row_unit, self.num_experts)

    def _write_bias(self, first: int, spans: list[range], start: int, values: Tensor) -> None:
        """Load the bias. In a row-parallel layer only the first rank does, so it is added once."""
        assert self.bias is not None
        for place, own in overlaps(spans, start, len(values)) if not self.columns.start else ():
            self.bias[first + place :][: own.stop - own.start].copy_(values[own])

    def _write_share(
        self, first: int, spans: list[range], start: int, rows: Tensor | QuantizedRows
    ) -> None:
        """Load this rank's shard. Rows that stay quantized may arrive cut to its columns."""
        holder, first = self._holder(first)
        columns = self.columns
        for place, own in overlaps(spans, start, len(rows)):
            part = rows[own]
            if isinstance(part, QuantizedRows) and part.width == self.in_features:
                stays = holder._stores(part.scheme.from_column(columns.start))
                part = part.shard(columns) if stays else part.dequantize()
            if isinstance(part, Tensor):
                part = part[:, columns.start : columns.stop]
            holder._write(first, place, part)

    def _holder(self, row: int) -> tuple[Linear, int]:
        """The layer whose matrix has this row, and the row's index there."""
        for section in self.sections:
            if row in section.span:
                return section, row - section.span.start
        return self, row

    def _stores(self, scheme: Scheme | None) -> bool:
        return scheme is not None and scheme == self.matrix.scheme

    def _write(self, first: int, start: int, rows: Tensor | QuantizedRows) -> None:
        if isinstance(rows, QuantizedRows):
            self._order = None if rows.order is None else rows.order.long().contiguous()
            return self.kernels.write_quantized(self.matrix, first + start, rows)
        return self.kernels.write_rows(self.matrix, first + start, rows, self._own_order())


class _Section(Linear):
    """Some rows of a fused layer, in a scheme of their own. Their parent loads them."""

    takes_lora = False

    def __init__(self, parent: Linear, span: range, scheme: Scheme | None) -> None:
        super().__init__(parent.kernels, len(parent.columns), len(span), bias=False)
        self._row_unit = parent._row_unit
        self.span, self.matrix = span, self._new_matrix(scheme)
        self.bias = None if parent.bias is None else parent.bias[span.start : span.stop]

    def parts(self, path: str) -> dict[str, int]:
        return {}

    def weights(self, path: str) -> dict[str, Weight]:
        return {}


class ExactLinear(Linear):
    """A small layer that is never quantized, as that would save little and cost accuracy."""

    is_exact = True


class Embedding(Linear):
    """A token embedding, also used as the LM head. Tied weights are stored once.

    Tensor parallelism shards the vocabulary. A LoRA adapter is applied to the combined result.
    """

    replace_rows: Callable[[Tensor], None] | None = None  # puts in the adapters' own embeddings
    may_be_repacked = False

    def __init__(self, kernels: Kernels, vocab_size: int, hidden_size: int) -> None:
        shares = kernels.ranks.divide(vocab_size)
        own, self._widths = shares[kernels.ranks.tp_rank], [*map(len, shares)]
        self._first_id, self._last_id = own[0], own[-1]
        super().__init__(kernels, hidden_size, vocab_size, bias=False, rows=[own])

    def forward(self, token_ids: Tensor) -> Tensor:
        x = self._with_lora(self.look_up(token_ids), token_ids)
        if self.replace_rows:
            self.replace_rows(x)
        return x

    def read_rows(self, first: int, count: int) -> Tensor:
        """Rows of the whole vocabulary. All ranks call this together."""
        device = self.kernels.device
        return self.look_up(torch.arange(first, first + count, dtype=torch.int32, device=device))

    def matmul_rows(self, x: Tensor, first: int, count: int) -> Tensor:
        return self.base_logits(x)[:, first : first + count]

    def look_up(self, token_ids: Tensor) -> Tensor:
        kernels = self.kernels
        if len(self._widths) == 1:
            return kernels.embedding(token_ids, self.matrix)
        rows = kernels.allocate(token_ids.shape, token_ids.dtype)
        kernels.with_torch(self._find_rows, rows, token_ids)
        x = kernels.embedding(rows, self.matrix)
        kernels.with_torch(self._clear_others, x, rows, token_ids)
        return kernels.sum_ranks(x)

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self.base_logits(hidden)
        return self.adapt(logits, hidden) if self.adapt else logits

    def base_logits(self, hidden: Tensor) -> Tensor:
        logits = self.kernels.logits(hidden, self.matrix)
        return self.kernels.gather_ranks(logits, self._widths) if len(self._widths) > 1 else logits

    def logits_share(self, hidden: Tensor) -> tuple[Tensor, int]:
        """This rank's columns of `base_logits`, and the token id of the first."""
        return self.kernels.logits(hidden, self.matrix), self._first_id

    def _find_rows(self, rows: Tensor, token_ids: Tensor) -> None:
        rows.copy_(token_ids.clamp(self._first_id, self._last_id) - self._first_id)

    def _clear_others(self, x: Tensor, rows: Tensor, token_ids: Tensor) -> None:
        x.masked_fill_((rows + self._first_id != token_ids)[..., None], 0)
