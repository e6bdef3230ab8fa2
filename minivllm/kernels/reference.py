"""The kernel interface, and its implementation in plain torch.

This is the specification. Every other backend subclasses it, overrides what it does faster, and
is tested against it. Arithmetic is in float32, rounded once at the end. Shapes: see types.py.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from minivllm.kernels import (
    drafts,
    hyper_connection,
    indexer,
    int8_cache,
    quantized_layout,
    recurrent,
)
from minivllm.kernels.gumbel import gumbel
from minivllm.kernels.quantized import QuantizedRows
from minivllm.kernels.ranks import Ranks
from minivllm.kernels.scheme import Scheme
from minivllm.kernels.transfer import Transfer
from minivllm.kernels.types import (
    AttentionPlanner,
    AttentionSpec,
    DeltaRuleSpec,
    ExpertActivation,
    ExpertProjection,
    ForwardBatch,
    IndexCache,
    KVCache,
    LatentRotation,
    LoRALayer,
    Matrix,
    PenaltyRows,
    Routing,
    RoutingSpec,
    SamplingRows,
    ScanSpec,
    StateCache,
)

NO_TOKEN = -1  # the id sampled from logits that hold NaN or +inf, or nothing but -inf


def truncated(logits: Tensor, rows: SamplingRows) -> Tensor:
    """The scaled logits minus their maximum, and -inf where min-p, top-k or top-p drops a token."""
    scale = torch.where(rows.temperature == 0, 1.0, rows.temperature)
    x = (logits - logits.amax(-1, keepdim=True)) / scale[:, None]
    x = x.masked_fill(x < rows.min_p.log()[:, None], -torch.inf)
    ordered = x.sort(-1, descending=True).values
    vocab_size = logits.shape[1]
    k = torch.where(rows.top_k > 0, rows.top_k.clamp(max=vocab_size), vocab_size)
    floor = ordered.gather(1, k.long()[:, None] - 1)
    probs = ordered.masked_fill(ordered < floor, -torch.inf).softmax(-1)
    # A token stays while the likelier ones add up to less than top_p.
    kept = (probs.cumsum(-1)[:, :-1] < rows.top_p[:, None]).sum(-1, keepdim=True)
    nucleus = torch.maximum(floor, ordered.gather(1, kept))
    floor = torch.where(rows.top_p[:, None] < 1, nucleus, floor)
    return x.masked_fill(x < floor, -torch.inf)


def _rotated(x: Tensor, cos_sin: Tensor, positions: Tensor) -> Tensor:
    cos, sin = cos_sin[positions, None].chunk(2, dim=-1)
    half = cos.shape[-1]
    a, b, rest = x.float().split([half, half, x.shape[-1] - 2 * half], dim=-1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], dim=-1)


def _tiles_of(layer: LoRALayer, num_tokens: int) -> Iterator[tuple[int, list[int]]]:
    """Each tile's adapter slot and tokens."""
    for slot, count, *places in layer.tiles[layer.tiles[:, 1] > 0].tolist():
        yield slot, [token for token in places[:count] if token < num_tokens]


def _adapted(out: Tensor, x: Tensor, layer: LoRALayer, slot: int, expert: int = 0) -> Tensor:
    """The outputs of some tokens under the adapter in this slot."""
    parts = list(out.split(layer.widths, dim=1))
    for index, part in enumerate(parts):
        if (entry := layer.entry(slot, expert * len(parts) + index))[0]:
            a, b, scale, dora = layer.factors(slot, index, entry)
            hidden = a.T[x] if x.ndim == 1 else x.float() @ a.T
            adapted = part + hidden @ b.T * scale
            parts[index] = (adapted if dora is None else adapted * dora[0] + dora[1]).to(out.dtype)
    return torch.cat(parts, dim=1)


class Kernels:
    """Activations may be views with gaps between rows; their last dimension is contiguous."""

    name = "reference (torch)"
    is_for_gpu = False  # whether they take a GPU's branches, also on the simulated one
    rotates = False  # whether the backend has the schemes with a Hadamard transform
    cascades = False  # whether cascade attention is used for shared prefixes
    # Whether attention on a mixed step costs little more when it is padded, with max_query_len only
    # a bound. Such steps are then captured in full graphs by default, and else piecewise.
    pads_mixed_steps = False
    plans_on_host = False  # whether `attention_planner` needs each step's true lengths
    samples_shares = False  # whether tensor-parallel ranks can sample without gathering logits
    batch_invariant = False  # --batch-invariant, which is opt-in on a GPU as it costs speed
    matrix_device: str | None = None  # weights go to "meta" while building for --cpu-offload-gb
    ranks = Ranks()  # the worker sets the parallel ranks before the model is built

    def __init__(
        self, device: torch.device, dtype: torch.dtype, kv_cache_dtype: str = "auto"
    ) -> None:
        self.device = device
        self.dtype = dtype
        self.kv_dtype = {"auto": dtype, "int8": torch.int8}[kv_cache_dtype]

    # Weights

    def new_matrix(
        self, out_features: int, in_features: int, scheme: Scheme | None = None
    ) -> Matrix:
        """Allocate a matrix for `write_rows`, and with a scheme also for `write_quantized`."""
        device = self.matrix_device or self.device
        if scheme:
            parts = quantized_layout.layout(scheme, out_features, in_features)
            size = sum(quantized_layout.stored_words(parts))
            data = torch.zeros(size, dtype=torch.int32, device=device)
            return Matrix(data, out_features, in_features, scheme)
        data = torch.empty(out_features, in_features, dtype=self.dtype, device=device)
        return Matrix(data, out_features, in_features)

    def for_matmuls(self, matrix: Matrix, row_unit: int, num_experts: int = 0) -> Matrix:
        """Offer a new matrix that is only for `linear`, or for `experts`, to a kernel library.

        Its rows will be written in runs, each in order, which start at multiples of `row_unit`.
        """
        return matrix

    def write_rows(
        self, matrix: Matrix, start: int, rows: Tensor, order: Tensor | None = None
    ) -> None:
        """Store rows [n, in_features] of any float type, quantized if the matrix has a scheme.

        `order` is that of the columns, if the scheme has one.
        """
        if matrix.scheme:
            quantized = QuantizedRows.quantize(rows.to(self.device), matrix.scheme, order)
            self.write_quantized(matrix, start, quantized)
        else:
            matrix.data[start : start + len(rows)].copy_(rows)

    def write_quantized(self, matrix: Matrix, start: int, rows: QuantizedRows) -> None:
        quantized_layout.store(matrix, start, rows)

    def dense(self, matrix: Matrix, rows: Tensor | slice = slice(None)) -> Tensor:
        """Dequantize to [rows, in_features]. Not for the C++ kernels' packed matrices."""
        if matrix.scheme:
            return quantized_layout.fetch(matrix, rows).dequantize().to(self.dtype)
        return matrix.data[rows]

    # The forward pass

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Allocate an output tensor, in a way that a CPU graph can record."""
        return torch.empty(shape, dtype=dtype, device=self.device)

    def with_torch(self, step: Callable[..., None], *tensors: Tensor) -> None:
        """Run in-place torch code on tensors [T, ...], in a way that a CPU graph can replay."""
        step(*tensors)

    def embedding(self, token_ids: Tensor, matrix: Matrix) -> Tensor:
        """The rows of the ids [T] or [T, n]."""
        if matrix.scheme:
            return self.dense(matrix, token_ids.flatten()).unflatten(0, token_ids.shape)
        return functional.embedding(token_ids, matrix.data)

    def linear(self, x: Tensor, matrix: Matrix, bias: Tensor | None = None) -> Tensor:
        return functional.linear(x, self.dense(matrix), bias)

    def logits(self, x: Tensor, matrix: Matrix) -> Tensor:
        """`linear` with a float32 result, [R, V]."""
        return functional.linear(x, self.dense(matrix)).float()

    def headwise_linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        """[T, heads, K] to [T, heads, N]. The unquantized matrix has N rows for each head."""
        stack = matrix.data.unflatten(0, (x.shape[1], -1))
        return torch.einsum("thk,hnk->thn", x, stack).contiguous()

    def add_lora(self, out: Tensor, x: Tensor, layer: LoRALayer) -> None:
        """out [T, N] += scale * x A^T B^T in place, for the tokens that have an adapter.

        x is [T, K], or for an embedding the ids [T] of one-hot rows. `out` may be float32 logits.
        DoRA then scales and shifts each output.
        """
        for slot, tokens in _tiles_of(layer, len(x)):
            out[tokens] = _adapted(out[tokens], x[tokens], layer, slot)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        """Over the last dimension of [T, N] or [T, heads, D]. A norm's weights are float32.

        Heads share a weight [D], or have one each, [heads, D]. x may be float32 in any dtype.
        """
        wide = x.float()
        scale = torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)
        return (wide * scale * weight.float()).to(self.dtype)

    def add_rms_norm(
        self, x: Tensor, residual: Tensor | None, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        """The norm of x + residual, and that sum in float32, which may overwrite `residual`."""
        residual = x.float() if residual is None else residual + x
        return self.rms_norm(residual, weight, eps), residual

    def add_layer_norm(
        self,
        x: Tensor,
        residual: Tensor | None,
        weight: Tensor,
        bias: Tensor,
        eps: float,
        replaces: bool = False,
    ) -> tuple[Tensor, Tensor]:
        """Like `add_rms_norm`. With `replaces`, the norm becomes the residual, as in BERT."""
        residual = x.float() if residual is None else residual + x
        norm = functional.layer_norm(residual, weight.shape, weight, bias, eps)
        return norm.to(self.dtype, copy=True), norm if replaces else residual

    def scale_and_add(self, x: Tensor, scale: float, other: Tensor | None = None) -> Tensor:
        """x * scale + other."""
        return x * scale if other is None else torch.add(other, x, alpha=scale)

    def write_sum(self, out: Tensor, x: Tensor, residual: Tensor | None = None) -> None:
        """out = x + residual, where `out` [T, N] may be some columns of a wider tensor."""
        out.copy_(x if residual is None else residual + x)

    def scale_residual(self, x: Tensor, residual: Tensor, scale: Tensor) -> Tensor:
        """(x + residual) * scale in float32, which may overwrite `residual`.

        `scale` is a float32 tensor [1], so that a recorded graph sees a weight update.
        """
        return (residual + x) * scale

    def join(self, *parts: Tensor) -> Tensor:
        """Concatenate tensors [T, N] along the last dimension."""
        return torch.cat(parts, dim=1)

    def activate(self, x: Tensor, kind: str, gated: bool = False) -> Tensor:
        """`kind` is one of ACTIVATIONS. Gated, it takes [T, 2N] as `silu_and_mul` does."""
        gate, up = x.float().chunk(2, dim=-1) if gated else (x.float(), 1)
        if kind == "gelu_tanh":
            return (functional.gelu(gate, approximate="tanh") * up).to(self.dtype)
        if kind == "relu2":
            return (gate.relu().square() * up).to(self.dtype)
        return (getattr(functional, kind)(gate) * up).to(self.dtype)

    def gate(self, x: Tensor, gate: Tensor, kind: str, other: Tensor | None = None) -> Tensor:
        """x * kind(gate) + other. `kind` is one of GATES, x [T, N], gate [T, N] or [T, 1]."""
        out = x.float() * (gate if kind == "identity" else getattr(functional, kind)(gate.float()))
        return (out if other is None else out + other).to(self.dtype)

    def soft_cap(self, logits: Tensor, cap: float) -> None:
        """In place, float32 [R, V] becomes cap * tanh(logit / cap)."""
        logits.div_(cap).tanh_().mul_(cap)

    def silu_and_mul(self, x: Tensor) -> Tensor:
        """[T, 2N], gate then up, to [T, N]."""
        gate, up = x.float().chunk(2, dim=-1)
        return (functional.silu(gate) * up).to(self.dtype)

    # Hyper-connections. A token has C residual streams, float32 [T, C * N].

    def add_to_streams(
        self, streams: Tensor | None, x: Tensor, count: int, gates: Tensor | None = None
    ) -> Tensor:
        """streams + x * 2 * sigmoid(gates / C), which may overwrite `streams`. None is zeros.

        x is [T, C, N], or [T, 1, N] for all streams. Without gates [T, C], it is added as it is.
        """
        return hyper_connection.add_to_streams(streams, x, count, gates)

    def mix_streams(self, x: Tensor, gates: Tensor) -> Tensor:
        """The mean over the streams of x * sigmoid(gates), from contiguous [T, C, N] to [T, N]."""
        return hyper_connection.mix_streams(x, gates)

    def gate_by_match(self, value: Tensor, q: Tensor, k: Tensor) -> Tensor:
        """[T, C, N]: value [T, N], gated by each stream's score q . k / sqrt(N).

        The gate is the sigmoid of the score's signed square root. q and k are contiguous.
        """
        return hyper_connection.gate_by_match(value, q, k)

    # Tensor-parallel collectives. Every rank gets the same bits.

    def sum_ranks(self, x: Tensor) -> Tensor:
        """All-reduce, in place."""
        in_order = self.batch_invariant or (self.device.type == "cpu" and not self.is_for_gpu)
        self.with_torch(functools.partial(self.ranks.collectives.sum, in_order=in_order), x)
        return x

    def gather_ranks(self, x: Tensor, widths: list[int]) -> Tensor:
        """All-gather: concatenate each rank's [T, its width] along the last dimension."""
        out = self.allocate((x.shape[0], sum(widths)), x.dtype)
        self.with_torch(functools.partial(self.ranks.collectives.gather, widths=widths), out, x)
        return out

    # Mixtures of experts

    def route(self, logits: Tensor, spec: RoutingSpec) -> Routing:
        """Top-k routing from float32 [T, experts]. Among equals the lowest id wins."""
        if spec.logit_bias is not None:
            logits = logits + spec.logit_bias
        scores = logits.sigmoid() if spec.is_sigmoid else logits.softmax(-1)
        keys = logits  # they rank as the scores do, which may round to ties
        if spec.selection_bias is not None or spec.num_groups > 1:
            keys = scores if spec.selection_bias is None else scores + spec.selection_bias
        if spec.num_groups > 1:
            groups = keys.unflatten(1, (spec.num_groups, -1))
            order = groups.topk(2).values.sum(-1).argsort(dim=-1, descending=True, stable=True)
            is_dropped = order.argsort(-1) >= spec.top_groups
            keys = groups.masked_fill(is_dropped[..., None], -torch.inf).flatten(1)
        ids = keys.argsort(dim=-1, descending=True, stable=True)[:, : spec.top_k]
        weights = scores.gather(1, ids)
        if spec.normalize:
            weights /= weights.sum(-1, keepdim=True) + 1e-20  # sigmoids may all be 0
        if spec.expert_scales is not None:
            weights *= spec.expert_scales[ids]
        return Routing(ids.int(), weights * spec.scale, logits.shape[1])

    def experts(
        self,
        x: Tensor,
        routing: Routing,
        up: ExpertProjection,
        down: ExpertProjection,
        activation: ExpertActivation,
    ) -> Tensor:
        """For each token, the weighted sum of its experts' MLPs, [T, hidden].

        An expert has `inner` rows of `up`, after as many for the gate if the activation is gated,
        and `hidden` rows of `down`.
        """
        count = routing.num_experts
        ups, downs = (self.dense(each.matrix).unflatten(0, (count, -1)) for each in (up, down))

        slots = torch.full_like(routing.ids[:, 0], -1)
        for slot, own_tokens in _tiles_of(up.lora, len(x)) if up.lora else ():
            slots[own_tokens] = slot

        def project(inputs: Tensor, stack: Tensor, own: ExpertProjection, expert: int) -> Tensor:
            rows = inputs if own.orders is None else inputs[:, own.orders[expert]]
            rows = rows @ stack[expert].to(x.device).T  # .to() fetches offloaded experts
            for slot in {*slots[tokens].tolist()} - {-1}:
                assert own.lora
                has_slot = slots[tokens] == slot
                rows[has_slot] = _adapted(rows[has_slot], inputs[has_slot], own.lora, slot, expert)
            return rows if own.bias is None else rows + own.bias.view(count, -1)[expert]

        out = torch.zeros_like(x, dtype=torch.float32)
        for expert in routing.ids[routing.ids >= 0].unique().tolist():
            tokens, choices = torch.where(routing.ids == expert)
            inner = self._activate_expert(project(x[tokens], ups, up, expert), activation)
            result = project(inner, downs, down, expert)
            out[tokens] += result * routing.weights[tokens, choices, None]
        return out.to(self.dtype)

    def _activate_expert(self, x: Tensor, activation: ExpertActivation) -> Tensor:
        if activation.kind != "clamped_swiglu":
            return self.activate(x, activation.kind, activation.is_gated)
        gate, up = x.float().clamp(max=activation.limit).chunk(2, dim=-1)
        up = up.clamp(min=-activation.limit)
        return (gate * torch.sigmoid(activation.alpha * gate) * (up + 1)).to(self.dtype)

    # Attention

    def check_attention(self, spec: AttentionSpec, block_size: int) -> None:
        """Raise a ConfigError that says why, if this backend cannot serve such a layer."""

    def decode_len(self, spec: AttentionSpec) -> int:
        """The most new tokens of a request that attention serves with a decode's launches."""
        return 1

    def attention_planner(
        self,
        layers: Iterable[tuple[int, AttentionSpec]],
        block_tables: NDArray[np.int32],
        block_size: int,
        largest_graph: int,
        transfer: Transfer,
    ) -> AttentionPlanner | None:
        """For a library that schedules attention on the host. A layer is its KV group and spec."""
        return None

    def kv_block_shape(self, spec: AttentionSpec, block_size: int) -> tuple[int, ...]:
        """The shape of one layer's keys and values in one KV block."""
        if self.kv_dtype == torch.int8:
            return (2, block_size, spec.num_kv_heads, int8_cache.row_bytes(spec.head_dim))
        return (1 if spec.latent_dim else 2, block_size, spec.num_kv_heads, spec.head_dim)

    def new_kv_cache(self, num_layers: int, num_blocks: int, shape: tuple[int, ...]) -> Tensor:
        """[layers, blocks, *shape], not initialised."""
        return torch.empty(num_layers, num_blocks, *shape, dtype=self.kv_dtype, device=self.device)

    def rotate_and_cache(
        self, q: Tensor, k: Tensor, v: Tensor, cos_sin: Tensor, cache: KVCache, batch: ForwardBatch
    ) -> Tensor:
        """Rotate q [T, heads, D] and k [T, kv_heads, D], cache k and v, and return the new q.

        cos_sin is float32 [positions, rotary_dim]: the cosines, then the sines. Dimension i pairs
        with i + rotary_dim / 2, and those from rotary_dim on stay as they are.
        """
        real = batch.slot_mapping[cache.group] >= 0
        places = batch.slot_mapping[cache.group][real]
        blocks, offsets = places // cache.block_size, places % cache.block_size
        k, v = _rotated(k, cos_sin, batch.positions).to(self.dtype)[real], v[real]
        if self.kv_dtype == torch.int8:
            k, v = int8_cache.quantize(k, v).unbind(1)
        cache.data[blocks, 0, offsets] = k
        cache.data[blocks, 1, offsets] = v
        return _rotated(q, cos_sin, batch.positions).to(self.dtype)

    def rotate_queries(self, q: Tensor, cos_sin: Tensor, positions: Tensor) -> Tensor:
        """Rotate q as `rotate_and_cache` does, with the same bits, and cache nothing."""
        return _rotated(q, cos_sin, positions).to(self.dtype)

    def rotate_and_cache_latent(
        self,
        q: tuple[Tensor, Tensor],
        k: tuple[Tensor, Tensor],
        rotation: LatentRotation,
        cache: KVCache,
        batch: ForwardBatch,
    ) -> Tensor:
        """Rotate and join the parts of q and of k, cache k, and return q [T, heads, D].

        Each is a latent part [T, heads, latent_dim], and then a rotary part. k has one head.
        """

        def joined(latent: Tensor, part: Tensor) -> Tensor:
            if rotation.is_interleaved:
                part = torch.cat([part[..., 0::2], part[..., 1::2]], dim=-1)
            return torch.cat([latent, _rotated(part, rotation.cos_sin, batch.positions)], dim=-1)

        real = batch.slot_mapping[cache.group] >= 0
        places = batch.slot_mapping[cache.group][real]
        blocks, offsets = places // cache.block_size, places % cache.block_size
        cache.data[blocks, 0, offsets] = joined(*k).to(self.dtype)[real]
        scales = rotation.query_scales
        scale = 1 if scales is None else scales[batch.positions, None, None]
        return (joined(*q) * scale).to(self.dtype)

    def paged_attention(
        self, q: Tensor, cache: KVCache, batch: ForwardBatch, spec: AttentionSpec
    ) -> Tensor:
        """Attention of q [T, heads, D] over the cache, which holds this step's KV too."""
        out = q.new_zeros(*q.shape[:2], spec.value_dim)
        starts = batch.query_start.tolist()
        requests = zip(batch.slots.tolist(), batch.seq_lens.tolist(), strict=True)
        for s, (slot, seq_len) in enumerate(requests):
            table = batch.block_tables[cache.group, slot]
            # Attend for a few queries at a time, to bound the memory of the attention scores.
            for start in range(starts[s], starts[s + 1], 256):
                end = min(start + 256, starts[s + 1])
                shift = seq_len - starts[s + 1]
                end_key = end + shift if spec.is_causal else seq_len
                out[start:end] = self._attend(
                    q[start:end], start + shift, end_key, cache, table, spec
                )
        return out

    def _attend(
        self, q: Tensor, start: int, end: int, cache: KVCache, table: Tensor, spec: AttentionSpec
    ) -> Tensor:
        """The queries have the positions from `start` on, and see no key from `end` on."""
        window = spec.window or 2**30
        queries = torch.arange(start, start + len(q), device=q.device)[:, None]
        first_key = max(0, start - window + 1)
        keys = torch.arange(first_key, end, device=q.device)
        cached = cache.data[table[keys // cache.block_size], :, keys % cache.block_size]
        k, v, is_int8 = cached[:, 0], cached[:, -1], self.kv_dtype == torch.int8
        grouped = q.float().unflatten(1, (spec.num_kv_heads, -1))
        if is_int8:
            scores = int8_cache.score(grouped, k) * spec.scale
        else:
            scores = torch.einsum("qhgd,khd->hgqk", grouped, k.float()) * spec.scale
        if spec.soft_cap:
            scores = spec.soft_cap * torch.tanh(scores / spec.soft_cap)
        if (bias := spec.relative_bias) is not None:
            scores += bias[:, keys - queries + bias.shape[1] // 2].view_as(scores)
        ahead = 1 if spec.is_causal else window
        scores.masked_fill_((keys >= queries + ahead) | (keys <= queries - window), -torch.inf)
        if spec.sinks is not None:
            sinks = spec.sinks.view(spec.num_kv_heads, -1, 1, 1).expand(*scores.shape[:3], 1)
            scores = torch.cat([scores, sinks], dim=-1)
        weights = scores.softmax(-1)[..., : len(keys)]
        if is_int8:
            out = int8_cache.weigh(weights, v, first_key)
        else:
            out = torch.einsum("hgqk,khd->qhgd", weights, v.float())
        return out[..., : spec.value_dim].flatten(1, 2)

    # Sparse attention

    def cache_index_keys(
        self,
        k: Tensor,
        weight: Tensor,
        eps: float,
        cos_sin: Tensor,
        cache: IndexCache,
        batch: ForwardBatch,
    ) -> None:
        """Cache k [T, dim]. A token that ends a group caches the group's key instead.

        That is their mean, after an RMS norm with `weight`, rotated to the group's first position.
        """

        def finish(means: Tensor, positions: Tensor) -> Tensor:
            normed = means * torch.rsqrt(means.square().mean(-1, keepdim=True) + eps) * weight
            return _rotated(normed[:, None], cos_sin, positions)[:, 0]

        indexer.cache_index_keys(k, finish, cache, batch)

    def select_groups(self, q: Tensor, cache: IndexCache, batch: ForwardBatch) -> Tensor:
        """[T, num_selected]: the best groups for contiguous q [T, heads, dim], in ascending order.

        A token with no more complete groups than that gets 0, 1, 2 and so on.
        """
        return indexer.select_groups(q, cache, batch)

    def sparse_attention(
        self, q: Tensor, selected: Tensor, cache: KVCache, batch: ForwardBatch, spec: AttentionSpec
    ) -> Tensor:
        """`paged_attention` over each token's selected groups and its incomplete one."""
        return indexer.sparse_attention(q, selected, cache, batch, spec)

    # Recurrent layers

    def state_shape(self, spec: DeltaRuleSpec | ScanSpec) -> tuple[int, ...]:
        """The shape of one request's state in one layer."""
        return spec.state_dims

    def new_states(self, num_slots: int, num_bytes: int) -> Tensor:
        """uint8 [slots, bytes], not initialised."""
        return torch.empty(num_slots, num_bytes, dtype=torch.uint8, device=self.device)

    def causal_conv(
        self,
        x: Tensor,
        weight: Tensor,
        cache: StateCache,
        batch: ForwardBatch,
        bias: Tensor | None = None,
        silu: bool = True,
    ) -> Tensor:
        """The depthwise convolution over time of x [T, C], plus `bias`, and with `silu` its SiLU.

        `weight` [width, C] and `bias` [C] are float32. The last row of `weight` multiplies the
        token itself. Tokens before the step come from `cache.conv`.
        """
        return recurrent.causal_conv(x, weight, cache, batch, bias, silu)

    def gated_delta_rule(
        self,
        qkv: Tensor,
        b: Tensor,
        a: Tensor,
        cache: StateCache,
        batch: ForwardBatch,
        spec: DeltaRuleSpec,
    ) -> Tensor:
        """Update each request's state with its tokens, and return [T, value heads, value_dim].

        qkv is [T, spec.qkv_width]. b and a [T, value heads] set the update's size and the decay.
        """
        return recurrent.gated_delta_rule(qkv, b, a, cache, batch, spec)

    def selective_scan(
        self, xbc: Tensor, dt: Tensor, cache: StateCache, batch: ForwardBatch, spec: ScanSpec
    ) -> Tensor:
        """Mamba2: update each request's state with its tokens, and return [T, heads, head_dim].

        xbc [T, spec.xbc_width] is every head's x, every group's B, and then every group's C.
        dt is [T, heads].
        """
        return recurrent.selective_scan(xbc, dt, cache, batch, spec)

    # Sampling. Logits are float32 [R, V]. Nothing here makes the host wait for the device.

    def apply_penalties(self, logits: Tensor, p: PenaltyRows) -> None:
        """In place. Repetition counts prompt and output; frequency and presence, output only."""
        places = torch.arange(p.max_seq_len, device=logits.device)
        seen = places < p.seq_lens[:, None]
        generated = seen & (places >= p.prompt_lens[:, None])
        token_ids = torch.where(seen, p.history[p.slots, : p.max_seq_len], 0).long()
        x = logits[p.rows]
        repeated = torch.zeros_like(x).scatter_add_(1, token_ids, seen.float()) > 0
        factor = torch.where(repeated, p.repetition[:, None], 1.0)
        x = torch.where(x > 0, x / factor, x * factor)
        counts = torch.zeros_like(x).scatter_add_(1, token_ids, generated.float())
        logits[p.rows] = x - (counts * p.frequency[:, None] + (counts > 0) * p.presence[:, None])

    def apply_masks(self, logits: Tensor, rows: Tensor, masks: Tensor) -> None:
        """In place. In `rows`, token i stays only if masks [rows, words] has its bit i set."""
        shifts = torch.arange(32, dtype=torch.int32, device=logits.device)
        bits = (masks[:, :, None] >> shifts & 1).flatten(1)
        bits = functional.pad(bits, (0, logits.shape[1] - bits.shape[1]))
        logits[rows] = logits[rows].masked_fill(bits == 0, -torch.inf)

    def sample(self, logits: Tensor, rows: SamplingRows) -> Tensor:
        """One int32 token id per row, or NO_TOKEN. Among equal scores the lowest id wins.

        Temperature, min-p, top-k and top-p apply in that order, and each keeps tied tokens
        together. The sample is the argmax of the scaled logits plus Gumbel noise.
        """
        best, token_ids = logits.max(-1)
        if not rows.all_greedy:
            scores = truncated(logits, rows) + gumbel(rows.keys, logits.shape[1])
            token_ids = torch.where(rows.temperature == 0, token_ids, scores.argmax(-1))
        return torch.where(best.isfinite(), token_ids, NO_TOKEN).int()

    def sample_share(self, logits: Tensor, first_id: int, rows: SamplingRows) -> Tensor:
        """With `samples_shares`: `sample` on this rank's columns, if no row has top-k or top-p."""
        raise NotImplementedError

    def logprobs(self, logits: Tensor, token_ids: Tensor, k: int) -> tuple[Tensor, Tensor, Tensor]:
        """For each row, the given token and then the k likeliest.

        Returns their ids [R, 1 + k], their logprobs [R, 1 + k], and the given token's rank [R]:
        one more than the number of likelier tokens.
        """
        ids = torch.cat([token_ids.long()[:, None], logits.topk(k).indices], dim=1)
        picked = logits.gather(1, ids)
        ranks = (logits > picked[:, :1]).sum(-1, dtype=torch.int32) + 1
        return ids.int(), picked - logits.logsumexp(-1, keepdim=True), ranks

    # Draft tokens that stay on the device

    def count_accepted(
        self, accepted: Tensor, token_ids: Tensor, history: Tensor, checks: Tensor
    ) -> None:
        """Set accepted[slot] to the number of leading draft tokens that equal their samples.

        `checks` [4, S] has each request's slot, its first index in `token_ids`, the position of
        its first draft token in `history`, and its number of draft tokens.
        """
        drafts.count_accepted(accepted, token_ids, history, checks)

    def skip_accepted(
        self, batch: ForwardBatch, accepted: Tensor, block_size: int, shift: int
    ) -> Tensor:
        """Move each request of an unpadded batch on by accepted[slot] positions. Returns those [S].

        Position p gets the history's token at p + shift.
        """
        return drafts.skip_accepted(batch, accepted, block_size, shift)
