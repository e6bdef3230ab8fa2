"""Linear layers and embeddings: a matrix in the layout that the kernels want."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from minivllm.kernels.quantized import QuantizedRows
from minivllm.kernels.reference import Kernels
from minivllm.kernels.types import LoRALayer, Matrix, Scheme
from minivllm.layers.weights import Weight, WeightedLayer, vector_weight


class Linear(WeightedLayer):
    """`outputs` is a width, or the names and widths of the checkpoint's layers that it fuses.

    `transposed` is for a checkpoint that holds the matrix as [in, out], as GPT-2's does.
    """

    lora: LoRALayer | None = None  # given by the runner, with --enable-lora
    is_exact = False  # whether it stays in floats in a quantized model
    takes_lora = True
    _order: Tensor | None = None  # of the matrix's columns, if a checkpoint gave one

    def __init__(
        self,
        kernels: Kernels,
        in_features: int,
        outputs: int | dict[str, int],
        *,
        bias: bool,
        transposed: bool = False,
    ) -> None:
        super().__init__()
        self.kernels = kernels
        self.outputs = outputs
        self.transposed = transposed
        width = outputs if isinstance(outputs, int) else sum(outputs.values())
        self.in_features, self.out_features = in_features, width
        self.bias = torch.empty(width, dtype=kernels.dtype, device=kernels.device) if bias else None

    @functools.cached_property
    def matrix(self) -> Matrix:
        """In a model, `allocate` comes first: the layout depends on the layer's name."""
        return self._new_matrix(None)

    def allocate(self, scheme: Scheme | None) -> None:
        self.matrix = self._new_matrix(scheme)

    def forward(self, x: Tensor) -> Tensor:
        return self._adapted(self.kernels.linear(x, self.matrix, self.bias), x, self.lora)

    def parts(self, path: str) -> dict[str, int]:
        """The names and widths of the checkpoint's layers, for a layer that has this path."""
        parent, dot, name = path.rpartition(".")
        parts = {name: self.outputs} if isinstance(self.outputs, int) else self.outputs
        return {f"{parent}{dot}{part}": width for part, width in parts.items()}

    def weights(self, path: str) -> dict[str, Weight]:
        weights, start = {}, 0
        for name, width in self.parts(path).items():
            write = functools.partial(self._write, start)
            shape = (width, self.in_features)
            weights[f"{name}.weight"] = Weight(shape, write, transposed=self.transposed)
            if self.bias is not None:
                weights[f"{name}.bias"] = vector_weight(self.bias[start : start + width])
            start += width
        return weights

    def _adapted(self, out: Tensor, x: Tensor, lora: LoRALayer | None) -> Tensor:
        if lora is not None:
            self.kernels.add_lora(out, x, lora)
        return out

    def _new_matrix(self, scheme: Scheme | None) -> Matrix:
        shape = (self.out_features, self.in_features)
        return self.kernels.new_matrix(*shape, scheme, is_exact=self.is_exact)

    def _write(self, first: int, start: int, rows: Tensor | QuantizedRows) -> None:
        """Rounds or widens the rows, if they are not what the matrix holds."""
        if not (scheme := self.matrix.scheme):
            rows = rows if isinstance(rows, Tensor) else rows.floats()
            return self.kernels.write_rows(self.matrix, first + start, rows)
        if isinstance(rows, Tensor):
            if scheme.is_ordered and self._order is None:
                self._order = torch.arange(self.in_features, device="cpu")
            rows = QuantizedRows.round(rows.to(self.kernels.device), scheme, self._order)
        self._order = rows.order
        return self.kernels.write_quantized(self.matrix, first + start, rows)


class Embedding(Linear):
    """A matrix with a row per token. A tied model reads it both ways, and stores it once."""

    head_lora: LoRALayer | None = None  # for the next logits

    def __init__(self, kernels: Kernels, vocab_size: int, hidden_size: int) -> None:
        super().__init__(kernels, hidden_size, vocab_size, bias=False)

    def forward(self, token_ids: Tensor) -> Tensor:
        return self._adapted(self.kernels.embedding(token_ids, self.matrix), token_ids, self.lora)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._adapted(self.kernels.logits(hidden, self.matrix), hidden, self.head_lora)

    def _new_matrix(self, scheme: Scheme | None) -> Matrix:
        """With a scheme, it gives only logits."""
        if scheme:
            return super()._new_matrix(scheme)
        return self.kernels.new_embedding(self.out_features, self.in_features)
