"""The mixture-of-experts (MoE) block: a router sends each token to top_k of many MLPs."""

from __future__ import annotations

import functools
import itertools
import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from minivllm.kernels.quantized import QuantizedRows
from minivllm.kernels.reference import Kernels
from minivllm.kernels.scheme import FALLBACK, Scheme
from minivllm.kernels.types import ExpertActivation, ExpertProjection, Routing, RoutingSpec
from minivllm.layers.linear import ExactLinear, Linear
from minivllm.layers.mlp import GatedMLP, UngatedMLP
from minivllm.layers.weights import Weight, vector_weight
from minivllm.protocol.errors import ConfigError

logger = logging.getLogger(__name__)

Part = tuple[Any, ...]  # (expert, rows) within a tensor that stacks all experts
_STACKS = {
    "gate_up_proj": ("gate_proj", "up_proj"),
    "up_proj": ("up_proj",),
    "down_proj": ("down_proj",),
}
_STACK_SCALE = re.compile(rf"({'|'.join(_STACKS)})_(scale_inv|activation_scale)")
# A router's vectors: the name in the checkpoint -> the field of RoutingSpec
_ROUTER_VECTORS = {
    "bias": "logit_bias",
    "e_score_correction_bias": "selection_bias",
    "per_expert_scale": "expert_scales",
}


@dataclass(frozen=True)
class SharedExpert:
    """A dense MLP that every token goes through, beside its routed experts."""

    inner_size: int
    name: str = "shared_experts"  # in the checkpoint
    has_gate: bool = False  # its output is scaled by the sigmoid of `shared_expert_gate`


@dataclass(frozen=True)
class MoEShape:
    hidden_size: int
    inner_size: int
    num_experts: int
    routing: RoutingSpec  # without the learned vectors, which the router adds
    router_vectors: tuple[str, ...] = ()  # which of _ROUTER_VECTORS the checkpoint has
    activation: ExpertActivation = field(default_factory=ExpertActivation)
    bias: bool = False  # whether the routed experts' projections have one
    shared: SharedExpert | None = None
    # Latent experts work at this smaller width, between two projections that they all share.
    latent_size: int | None = None

    def __post_init__(self) -> None:
        count, top_k = self.num_experts, self.routing.top_k
        groups, top_groups = self.routing.num_groups, self.routing.top_groups
        if top_groups > groups or (groups > 1 and (count % groups or count < 2 * groups)):
            raise ConfigError(
                f"The model's n_group ({groups}) must divide its {count} experts into groups of 2 "
                f"or more, and be at least its topk_group ({top_groups}). Fix config.json."
            )
        if top_k > (available := count // groups * top_groups):
            raise ConfigError(
                f"The model's num_experts_per_tok is {top_k}, but it has only {available} "
                "experts to choose from. Fix config.json."
            )


class MoEGate(Linear):
    """The router. Its logits are float32, since 16 bits would create ties between experts."""

    is_exact, lora_kind = True, "router"

    def __init__(self, kernels: Kernels, shape: MoEShape) -> None:
        super().__init__(kernels, shape.hidden_size, shape.num_experts, bias=False)
        self._vectors = {
            name: torch.empty(shape.num_experts, dtype=torch.float32, device=kernels.device)
            for name in shape.router_vectors
        }
        learned: dict[str, Any] = {_ROUTER_VECTORS[k]: v for k, v in self._vectors.items()}
        self.spec = replace(shape.routing, **learned)

    def forward(self, x: Tensor) -> Tensor:
        return self._with_lora(self.kernels.logits(x, self.matrix), x)

    def weights(self, path: str) -> dict[str, Weight]:
        vectors = {f"{path}.{name}": vector_weight(v) for name, v in self._vectors.items()}
        return super().weights(path) | vectors


class ExpertStack(Linear):
    """One projection of all experts in one matrix, loaded and quantized like any fused layer."""

    lora_kind = "expert"

    def __init__(
        self,
        kernels: Kernels,
        num_experts: int,
        held: range,
        in_features: int,
        outputs: dict[str, int],
        rows: range,
        columns: range,
        *,
        bias: bool,
    ) -> None:
        """This rank keeps the given rows and columns of each expert in `held`."""
        parts = {
            f"experts.{e}.{name}": n for e in range(num_experts) for name, n in outputs.items()
        }
        own = [rows if e in held else range(0) for e in range(num_experts) for _ in outputs]
        super().__init__(kernels, in_features, parts, bias=bias, rows=own, columns=columns)
        self.total_experts, self.held, self.part_names = num_experts, held, list(outputs)
        self.num_experts = len(held)
        # A Matrix has one act-order, but each expert has its own, so the layer stores the orders.
        self.orders: Tensor | None = None

    def projection(self) -> ExpertProjection:
        return ExpertProjection(self.matrix, self.bias, self.orders, self.lora)

    def column_order(self) -> Tensor | None:
        return self.orders

    def allocate(self, *schemes: Scheme | None) -> None:
        """The kernels take one matrix, so parts that differ are quantized again."""
        scheme = schemes[0]
        if len(set(schemes)) > 1:
            scheme = FALLBACK if all(schemes) else None
            if self.kernels.device.type != "meta":
                held = "8 bits" if scheme else "floats"
                logger.warning(
                    "A layer's experts differ in their type, so all are held in %s.", held
                )
        if scheme and scheme.is_ordered:
            if len(self.columns) < self.in_features:
                raise ConfigError(
                    "The experts are quantized in activation order, so --tensor-parallel-size "
                    "cannot shard them. Pass --enable-expert-parallel, which keeps each whole."
                )
            order = torch.arange(self.in_features, dtype=torch.int32, device=self.kernels.device)
            self.orders = order.repeat(self.num_experts, 1)
            scheme, self.may_be_repacked = replace(scheme, is_ordered=False), False
        super().allocate(scheme)

    def _stores(self, scheme: Scheme | None) -> bool:
        return super()._stores(scheme and replace(scheme, is_ordered=False))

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


class SparseMLP(nn.Module):
    """An MoE layer.

    A rank holds a shard of each expert's intermediate size or, if expert-parallel, whole experts.
    """

    stack_class = ExpertStack

    def __init__(self, kernels: Kernels, shape: MoEShape) -> None:
        super().__init__()
        self.kernels, self.activation, self.shared = kernels, shape.activation, shape.shared
        hidden_size, inner_size, count = shape.hidden_size, shape.inner_size, shape.num_experts
        width, self._is_latent = shape.latent_size or hidden_size, bool(shape.latent_size)
        self.gate = MoEGate(kernels, shape)
        if self._is_latent:
            self.fc1_latent_proj = Linear(kernels, hidden_size, width, bias=False)
            self.fc2_latent_proj = Linear(kernels, width, hidden_size, bias=False)
        ranks, held, inner = kernels.ranks, range(count), range(inner_size)
        if ranks.splits_experts:
            held = ranks.share(count, unit=1)
        else:
            inner = ranks.share(inner_size)
        self._first, self._count, self._is_divided = held.start, len(held), ranks.tp_size > 1
        stack = functools.partial(self.stack_class, kernels, count, held, bias=shape.bias)
        names = _STACKS["gate_up_proj" if self.activation.is_gated else "up_proj"]
        self.experts_gate_up = stack(width, dict.fromkeys(names, inner_size), inner, range(width))
        self.experts_down = stack(inner_size, {"down_proj": width}, range(width), inner)
        if shared := self.shared:
            mlp_class = GatedMLP if self.activation.is_gated else UngatedMLP
            kind = self.activation.kind
            mlp = mlp_class(kernels, hidden_size, shared.inner_size, bias=False, activation=kind)
            self.add_module(shared.name, mlp)
            if shared.has_gate:
                self.shared_expert_gate = ExactLinear(kernels, hidden_size, 1, bias=False)

    def forward(self, x: Tensor, router_input: Tensor | None = None) -> Tensor:
        """The router sees `router_input` [T, hidden] in place of x, if that is given."""
        logits = self.gate(x if router_input is None else router_input)
        if self._is_latent:
            routed = self.fc2_latent_proj(self._routed(self.fc1_latent_proj(x), logits))
        else:
            routed = self._routed(x, logits)
        if not self.shared:
            return routed
        shared = getattr(self, self.shared.name)(x)
        if self.shared.has_gate:
            return self.kernels.gate(shared, self.shared_expert_gate(x), "sigmoid", routed)
        return self.kernels.scale_and_add(shared, 1, routed)

    def _routed(self, x: Tensor, logits: Tensor) -> Tensor:
        routing = self.kernels.route(logits, self.gate.spec)
        if self._count < routing.num_experts:
            self.kernels.with_torch(self._renumber, routing.ids)
            routing = Routing(routing.ids, routing.weights, self._count)
        up, down = self.experts_gate_up.projection(), self.experts_down.projection()
        x = self.kernels.experts(x, routing, up, down, self.activation)
        return self.kernels.sum_ranks(x) if self._is_divided else x

    def _renumber(self, ids: Tensor) -> None:
        ids.sub_(self._first).masked_fill_((ids < 0) | (ids >= self._count), -1)


def unstack(name: str, shape: Sequence[int]) -> Iterator[tuple[str, tuple[int, ...], Part | None]]:
    """Yield (name, shape, part) for each weight in a checkpoint tensor; usually there is one.

    transformers 5 stacks all of a layer's experts in two tensors, [experts, out, in]. In FP8, a
    stack has one scale for each expert, or its blocks' scales are stacked in the same way.
    """
    layer, _, stack = name.rpartition(".experts.")
    kind = "weight"
    if (scale := _STACK_SCALE.fullmatch(stack)) and shape:
        stack, kind = scale[1], "weight_scale_inv" if scale[2] == "scale_inv" else scale[2]
        if len(shape) == 1 or shape[1] == 1:  # gate and up share their scales
            for expert, projection in itertools.product(range(shape[0]), _STACKS[stack]):
                name = f"{layer}.experts.{expert}.{projection}.{kind}"
                yield name, tuple(shape[1:]), (expert, slice(None))[: len(shape)]
            return
    # An odd number of rows of scales means that a block holds rows of both gate and up.
    if stack not in _STACKS or len(shape) != 3 or shape[1] % len(_STACKS[stack]):
        yield name, tuple(shape), None
        return
    (experts, height, width), projections = shape, _STACKS[stack]
    for expert, (i, projection) in itertools.product(range(experts), enumerate(projections)):
        start, end = (height * n // len(projections) for n in (i, i + 1))
        name = f"{layer}.experts.{expert}.{projection}.{kind}"
        yield name, (end - start, width), (expert, slice(start, end))
