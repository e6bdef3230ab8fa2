"""The mixture-of-experts (MoE) block: a router sends each token to top_k of many gated MLPs."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from minivllm.kernels.quantized import QuantizedRows
from minivllm.kernels.reference import Kernels
from minivllm.kernels.types import Routing, Scheme
from minivllm.layers.linear import ExactLinear, Linear
from minivllm.layers.mlp import GatedMLP
from minivllm.protocol.errors import ConfigError

Part = tuple[int, slice]  # (expert, rows) within a tensor that stacks all experts
_STACKS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


class SparseMLP(nn.Module):
    """An MoE layer. With `normalize`, the routing weights of a token's `top_k` experts sum to 1.

    A rank holds a shard of each expert's intermediate size or, if expert-parallel, whole experts.
    """

    def __init__(
        self,
        kernels: Kernels,
        hidden_size: int,
        inner_size: int,
        num_experts: int,
        top_k: int,
        *,
        normalize: bool,
    ) -> None:
        super().__init__()
        if top_k > num_experts:
            raise ConfigError(
                f"The model's num_experts_per_tok is {top_k}, but it has only {num_experts} "
                "experts. Fix config.json."
            )
        self.kernels, self.top_k, self.normalize = kernels, top_k, normalize
        self.gate = MoEGate(kernels, hidden_size, num_experts, bias=False)
        ranks, held, inner = kernels.ranks, range(num_experts), range(inner_size)
        if ranks.splits_experts:
            held = ranks.share(num_experts, unit=1)
        else:
            inner = ranks.share(inner_size)
        self._first, self._count, self._is_divided = held.start, len(held), ranks.tp_size > 1
        stack = functools.partial(ExpertStack, kernels, num_experts, held)
        first, second = {"gate_proj": inner_size, "up_proj": inner_size}, {"down_proj": hidden_size}
        self.experts_gate_up = stack(hidden_size, first, inner, range(hidden_size))
        self.experts_down = stack(inner_size, second, range(hidden_size), inner)

    def forward(self, x: Tensor) -> Tensor:
        routing = self.kernels.route(self.gate(x), self.top_k, self.normalize)
        if self._count < routing.num_experts:
            self.kernels.with_torch(self._renumber, routing.ids)
            routing = Routing(routing.ids, routing.weights, self._count)
        first, second = self.experts_gate_up, self.experts_down
        orders = first.orders, second.orders
        x = self.kernels.experts(x, routing, first.matrix, second.matrix, orders)
        return self.kernels.sum_ranks(x) if self._is_divided else x

    def _renumber(self, ids: Tensor) -> None:
        ids.sub_(self._first).masked_fill_((ids < 0) | (ids >= self._count), -1)


class SharedExpertMLP(SparseMLP):
    """Every token also goes through one dense MLP, whose output has a learned sigmoid gate."""

    def __init__(
        self, kernels: Kernels, hidden_size: int, *sizes: int, normalize: bool, shared_size: int
    ) -> None:
        super().__init__(kernels, hidden_size, *sizes, normalize=normalize)
        self.shared_expert = GatedMLP(kernels, hidden_size, shared_size, bias=False)
        self.shared_expert_gate = ExactLinear(kernels, hidden_size, 1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        shared, gate = self.shared_expert(x), self.shared_expert_gate(x)
        return self.kernels.gate(shared, gate, "sigmoid", super().forward(x))


class MoEGate(Linear):
    """The MoE gate. Its logits are float32, since 16 bits would create ties between experts."""

    is_exact = True
    takes_lora = False

    def forward(self, x: Tensor) -> Tensor:
        return self.kernels.logits(x, self.matrix)


class ExpertStack(Linear):
    """One projection of all experts in one matrix, loaded and quantized like any fused layer."""

    takes_lora = False

    def __init__(
        self,
        kernels: Kernels,
        num_experts: int,
        held: range,
        in_features: int,
        outputs: dict[str, int],
        rows: range,
        columns: range,
    ) -> None:
        """This rank keeps the given rows and columns of each expert in `held`."""
        parts = {
            f"experts.{e}.{name}": n for e in range(num_experts) for name, n in outputs.items()
        }
        own = [rows if e in held else range(0) for e in range(num_experts) for _ in outputs]
        super().__init__(kernels, in_features, parts, bias=False, rows=own, columns=columns)
        self.num_experts = len(held)
        # A Matrix has one act-order, but each expert has its own, so the layer stores the orders.
        self.orders: Tensor | None = None

    def allocate(self, scheme: Scheme | None) -> None:
        if scheme and scheme.is_ordered:
            if len(self.columns) < self.in_features:
                raise ConfigError(
                    "The experts are quantized in activation order, so --tensor-parallel-size "
                    "cannot shard them. Pass --enable-expert-parallel, which keeps each whole."
                )
            order = torch.arange(self.in_features, dtype=torch.int32, device=self.kernels.device)
            self.orders = order.repeat(self.num_experts, 1)
            scheme = replace(scheme, is_ordered=False)
        super().allocate(scheme)

    def _write(self, first: int, start: int, rows: Tensor | QuantizedRows) -> None:
        if self.orders is not None:
            order = self.orders[first * self.num_experts // self.matrix.out_features]
            if isinstance(rows, Tensor):
                rows = rows[:, order.to(rows.device)]
            else:
                assert rows.order is not None
                order.copy_(rows.order)
                rows = replace(rows, scheme=replace(rows.scheme, is_ordered=False), order=None)
        super()._write(first, start, rows)


def unstack(name: str, shape: Sequence[int]) -> Iterator[tuple[str, tuple[int, ...], Part | None]]:
    """Yield (name, shape, part) for each weight in a checkpoint tensor; usually there is one.

    transformers 5 stacks all of a layer's experts in two tensors, [experts, out, in].
    """
    layer, _, stack = name.rpartition(".experts.")
    if stack not in _STACKS or len(shape) != 3:
        yield name, tuple(shape), None
        return
    (experts, height, width), projections = shape, _STACKS[stack]
    for expert, (i, projection) in itertools.product(range(experts), enumerate(projections)):
        start, end = (height * n // len(projections) for n in (i, i + 1))
        name = f"{layer}.experts.{expert}.{projection}.weight"
        yield name, (end - start, width), (expert, slice(start, end))
