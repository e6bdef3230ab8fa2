"""TritonKernels: the kernel interface on an NVIDIA GPU, or on the CPU in Triton's interpreter."""

from __future__ import annotations

import torch
import triton
from torch import Tensor

from minivllm.kernels.gpu import GpuSpec
from minivllm.kernels.quantized import QuantizedRows
from minivllm.kernels.reference import Kernels
from minivllm.kernels.scheme import Scheme
from minivllm.kernels.triton import (
    chunked_delta_rule,
    experts,
    grouped_mm,
    humming_experts,
    hyper_connection,
    indexer,
    scaled_mm,
)
from minivllm.kernels.triton.activation import triton_silu_and_mul
from minivllm.kernels.triton.attention import triton_paged_attention
from minivllm.kernels.triton.cascade import cascade_attention
from minivllm.kernels.triton.drafts import triton_count_accepted, triton_skip_accepted
from minivllm.kernels.triton.fp8 import KV_DTYPES
from minivllm.kernels.triton.humming import Humming
from minivllm.kernels.triton.latent import triton_rotate_and_cache_latent
from minivllm.kernels.triton.layer_norm import triton_layer_norm
from minivllm.kernels.triton.logprobs import triton_logprobs
from minivllm.kernels.triton.lora import hidden_shape, triton_add_lora, triton_expert_lora
from minivllm.kernels.triton.masks import triton_apply_masks
from minivllm.kernels.triton.matmul import triton_linear
from minivllm.kernels.triton.norm import triton_rms_norm
from minivllm.kernels.triton.penalties import triton_apply_penalties
from minivllm.kernels.triton.pointwise import (
    triton_activate,
    triton_gate,
    triton_scale_residual,
    triton_soft_cap,
)
from minivllm.kernels.triton.quantized import (
    scheme_fields,
    triton_quantized_embedding,
    triton_quantized_linear,
)
from minivllm.kernels.triton.recurrent import (
    triton_causal_conv,
    triton_gated_delta_rule,
    triton_selective_scan,
)
from minivllm.kernels.triton.rotary import triton_rotate_and_cache, triton_rotate_queries
from minivllm.kernels.triton.routing import triton_route
from minivllm.kernels.triton.sampling import sample_share, triton_sample
from minivllm.kernels.triton.thin_matmul import THIN_TOKENS, triton_thin_linear
from minivllm.kernels.triton.tiles import MAX_HEAD_DIM, AttentionTiles, attention_tiles
from minivllm.kernels.triton.toolchain import check_toolchain
from minivllm.kernels.types import (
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
from minivllm.protocol.errors import ConfigError


def backend_refusal(backend: str, reason: str, remedy: str = "") -> ConfigError:
    """For an attention backend that cannot serve what this one can."""
    lead = f"{remedy}, or pass" if remedy else "Pass"
    return ConfigError(
        f"--attention-backend {backend} {reason}. {lead} --attention-backend triton."
    )


class TritonKernels(Kernels):
    """Matmuls are left to cuBLAS, unless they are thin, quantized or batch-invariant."""

    name = "triton"
    is_for_gpu = True
    cascades = True
    pads_mixed_steps = True
    samples_shares = True
    fixed_tiles: AttentionTiles | None = None  # tuning sets tiles that override the tile table
    scaled_mm_schemes: tuple[Scheme, ...] = ()
    uses_grouped_mm = False
    uses_fla = False
    uses_humming = False, False  # for dense matrices, and for experts
    humming: Humming

    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        gpu: GpuSpec,
        *,
        kv_cache_dtype: str = "auto",
        batch_invariant: bool = False,
    ) -> None:
        super().__init__(device, dtype)
        if gpu.capability < 80:
            raise ConfigError(
                f"The GPU kernels need compute capability 8.0 or later, and the {gpu.name} has "
                f"{gpu.capability / 10}. Pass --attention-backend reference, or --device cpu."
            )
        if kv_cache_dtype != "auto" and kv_cache_dtype not in KV_DTYPES:
            raise ConfigError(
                f"--kv-cache-dtype must be auto, {', '.join(KV_DTYPES)}; got {kv_cache_dtype!r}."
            )
        self.gpu = gpu
        self.kv_dtype = KV_DTYPES.get(kv_cache_dtype, dtype)
        self.batch_invariant = batch_invariant
        self.cascades &= not batch_invariant  # cascade attention's splits depend on the batch
        # The matmul for few tokens is used only where it was measured to beat cuBLAS.
        self.has_thin_matmul = (gpu.capability, dtype.itemsize) == (90, 2)
        self._check_options()
        if triton.knobs.runtime.interpret:
            from minivllm.kernels.triton import interpreter

            interpreter.install()
        elif device.type == "cpu":
            raise ConfigError(
                "Triton kernels run on a CPU only in Triton's interpreter, which is for tests. "
                "Set TRITON_INTERPRET=1 before starting, or leave out --attention-backend."
            )
        else:
            check_toolchain()

    def _check_options(self) -> None:
        """Raise a ConfigError for what a subclass's attention kernel does not support."""

    def use_libraries(
        self, linear: str = "triton", moe: str = "triton", gdn_prefill: str = "triton"
    ) -> None:
        """Give a library the calls that it serves. Triton keeps the rest."""
        assert not self.batch_invariant
        if linear == "torch":
            self.scaled_mm_schemes = scaled_mm.supported_schemes(self.gpu, self.dtype)
        if moe == "torch":
            grouped_mm.check_support(self.gpu, self.dtype)
            self.uses_grouped_mm = True
        if gdn_prefill == "fla":
            chunked_delta_rule.check_support(self.dtype)
            self.uses_fla = True
        self.uses_humming = linear == "humming", moe == "humming"
        if any(self.uses_humming):
            flag = "--linear-backend" if linear == "humming" else "--moe-backend"
            self.humming = Humming(flag, self.device, self.dtype)

    # Weights

    def for_matmuls(self, matrix: Matrix, row_unit: int, num_experts: int = 0) -> Matrix:
        if self.uses_humming[num_experts > 0]:
            return self.humming.adopt(matrix, row_unit, num_experts)
        return matrix

    def write_quantized(self, matrix: Matrix, start: int, rows: QuantizedRows) -> None:
        store = self.humming.store if matrix.is_repacked else super().write_quantized
        store(matrix, start, rows)

    def dense(self, matrix: Matrix, rows: Tensor | slice = slice(None)) -> Tensor:
        return (self.humming.dense if matrix.is_repacked else super().dense)(matrix, rows)

    # The forward pass

    def embedding(self, token_ids: Tensor, matrix: Matrix) -> Tensor:
        if not matrix.scheme or matrix.scheme.is_ordered or matrix.is_repacked:
            return super().embedding(token_ids, matrix)
        ids = token_ids.flatten().contiguous()
        out = ids.new_empty(ids.shape[0], matrix.in_features, dtype=self.dtype)
        fields, height = scheme_fields(matrix.scheme), matrix.out_features
        triton_quantized_embedding(out, ids, matrix.data, height, *fields, self.gpu.capability)
        return out.unflatten(0, token_ids.shape)

    def linear(self, x: Tensor, matrix: Matrix, bias: Tensor | None = None) -> Tensor:
        if not self._has_own_matmul(x, matrix):
            return super().linear(x, matrix, bias)
        return self._own_matmul(x, matrix, bias, x.dtype)

    def logits(self, x: Tensor, matrix: Matrix) -> Tensor:
        """Never rounded to 16 bits, which would tie tokens that the model tells apart."""
        if self._has_own_matmul(x, matrix):
            return self._own_matmul(x, matrix, None, torch.float32)
        if x.is_cpu or x.dtype == torch.float32:  # torch has out_dtype only on GPUs
            return torch.mm(x.float(), matrix.data.float().T)
        return torch.mm(x, matrix.data.T, out_dtype=torch.float32)

    def _has_own_matmul(self, x: Tensor, matrix: Matrix) -> bool:
        if matrix.scheme or self.batch_invariant:
            return True
        # A compiled step serves any number of tokens, so its op picks the matmul at run time.
        return self.has_thin_matmul and (torch.compiler.is_compiling() or len(x) <= THIN_TOKENS)

    def _own_matmul(
        self, x: Tensor, matrix: Matrix, bias: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        if matrix.is_repacked:
            return self.humming.linear(x, matrix, bias).to(dtype)
        out = x.new_empty(x.shape[0], matrix.out_features, dtype=dtype)
        scheme = matrix.scheme
        if scheme and scheme in self.scaled_mm_schemes and dtype == x.dtype == self.dtype:
            scaled_mm.torch_scaled_linear(
                out, x, matrix.data, bias, scheme.group, self.gpu.capability, self.gpu.num_sms
            )
        elif scheme:
            triton_quantized_linear(
                out, x, matrix.data, bias, *scheme_fields(scheme), scheme.is_ordered,
                scheme.quantizes_inputs, self.gpu.capability, self.gpu.num_sms,
                self.batch_invariant,
            )  # fmt: skip
        elif self.batch_invariant:
            triton_linear(out, x, matrix.data, bias)
        else:
            triton_thin_linear(out, x, matrix.data, bias, self.gpu.num_sms)
        return out

    def headwise_linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        out = x.new_empty(x.shape[0], x.shape[1], matrix.out_features // x.shape[1])
        triton_linear(out, x, matrix.data, None)
        return out

    def add_lora(self, out: Tensor, x: Tensor, layer: LoRALayer) -> None:
        shape = hidden_shape(1 if x.ndim == 1 else layer.depth, len(layer.widths), layer.max_rank)
        hidden = x.new_empty(x.shape[0], *shape, dtype=torch.float32)
        triton_add_lora(
            out, hidden, x, layer.data, layer.first_entry, layer.depth,
            layer.bounds, layer.widths, layer.tiles,
        )  # fmt: skip

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        out = x.new_empty(x.shape, dtype=self.dtype)
        triton_rms_norm(out, x, None, weight, eps, False)
        return out

    def add_rms_norm(
        self, x: Tensor, residual: Tensor | None, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        out = x.new_empty(x.shape, dtype=self.dtype)
        stream = (
            x.new_empty(x.shape, dtype=torch.float32) if residual is None else residual.contiguous()
        )
        triton_rms_norm(out, x, stream, weight, eps, residual is not None)
        return out, stream

    def add_layer_norm(
        self,
        x: Tensor,
        residual: Tensor | None,
        weight: Tensor,
        bias: Tensor,
        eps: float,
        replaces: bool = False,
    ) -> tuple[Tensor, Tensor]:
        out = x.new_empty(x.shape)
        stream = (
            x.new_empty(x.shape, dtype=torch.float32) if residual is None else residual.contiguous()
        )
        triton_layer_norm(out, x, stream, weight, bias, eps, residual is not None, replaces)
        return out, stream

    def scale_residual(self, x: Tensor, residual: Tensor, scale: Tensor) -> Tensor:
        triton_scale_residual(residual, x, scale)
        return residual

    def activate(self, x: Tensor, kind: str, gated: bool = False) -> Tensor:
        out = x.new_empty(x.shape[0], x.shape[1] // (1 + gated))
        triton_activate(out, x, kind)
        return out

    def gate(self, x: Tensor, gate: Tensor, kind: str, other: Tensor | None = None) -> Tensor:
        out = x.new_empty(x.shape, dtype=self.dtype)
        triton_gate(out, x, gate, other, kind)
        return out

    def soft_cap(self, logits: Tensor, cap: float) -> None:
        triton_soft_cap(logits, cap)

    def silu_and_mul(self, x: Tensor) -> Tensor:
        out = x.new_empty(x.shape[0], x.shape[1] // 2)
        triton_silu_and_mul(out, x)
        return out

    # Hyper-connections

    def add_to_streams(
        self, streams: Tensor | None, x: Tensor, count: int, gates: Tensor | None = None
    ) -> Tensor:
        shape = x.shape[0], count * x.shape[2]
        out = x.new_empty(shape, dtype=torch.float32) if streams is None else streams
        hyper_connection.triton_add_to_streams(out, x, gates, count, streams is None)
        return out

    def mix_streams(self, x: Tensor, gates: Tensor) -> Tensor:
        out = x.new_empty(x.shape[0], x.shape[2])
        hyper_connection.triton_mix_streams(out, x, gates)
        return out

    def gate_by_match(self, value: Tensor, q: Tensor, k: Tensor) -> Tensor:
        out = q.new_empty(q.shape)
        hyper_connection.triton_gate_by_match(out, value, q, k)
        return out

    # Mixtures of experts

    def route(self, logits: Tensor, spec: RoutingSpec) -> Routing:
        weights = logits.new_empty(logits.shape[0], spec.top_k)
        ids = torch.empty_like(weights, dtype=torch.int32)
        triton_route(
            ids, weights, logits, spec.logit_bias, spec.selection_bias, spec.expert_scales,
            spec.normalize, spec.is_sigmoid, spec.scale, spec.num_groups, spec.top_groups,
        )  # fmt: skip
        return Routing(ids, weights, logits.shape[1])

    def experts(
        self,
        x: Tensor,
        routing: Routing,
        up: ExpertProjection,
        down: ExpertProjection,
        activation: ExpertActivation,
    ) -> Tensor:
        ids, (tokens, top_k), out = routing.ids, routing.ids.shape, x.new_empty(x.shape)
        if self.uses_grouped_mm and grouped_mm.serves(up, down, activation, routing.num_experts):
            grouped_mm.torch_grouped_experts(
                out, x, ids, routing.weights, up.matrix.data, down.matrix.data,
                routing.num_experts, activation.kind, activation.is_gated, self.gpu.capability,
            )  # fmt: skip
            return out
        lists = ids.new_empty(routing.num_experts, tokens)
        counts = ids.new_empty(routing.num_experts)
        experts.triton_list_pairs(lists, counts, ids)
        widths = down.matrix.in_features, up.matrix.in_features
        for own, width, weights in zip((up, down), widths, (None, routing.weights), strict=True):
            source, x, scheme = x, x.new_empty(tokens * top_k, width), own.matrix.scheme
            updates = is_adapted = None
            if lora := own.lora:
                updates = x.new_empty(tokens * top_k, sum(lora.widths))
                is_adapted = ids.new_zeros(tokens * top_k)
                triton_expert_lora(
                    updates, is_adapted, source, ids, lora.data, lora.first_entry,
                    len(lora.widths), lora.max_rank, lora.tiles,
                )  # fmt: skip
            if own.matrix.is_repacked:
                humming_experts.project(
                    x, source, own, self.humming.locks, lists, counts, ids, updates, is_adapted,
                    activation if weights is None else None,
                )  # fmt: skip
                continue
            experts.triton_grouped_linear(
                x, source, own.matrix.data, own.bias, weights, lists, counts, ids, own.orders,
                updates, is_adapted,
                activation.kind, activation.is_gated, activation.alpha, activation.limit,
                *scheme_fields(scheme), self.gpu.capability, self.batch_invariant,
            )  # fmt: skip
        experts.triton_add_choices(
            out, x, ids, routing.weights if down.matrix.is_repacked else None
        )
        return out

    # Attention

    def check_attention(self, spec: AttentionSpec, block_size: int) -> None:
        if spec.value_dim > MAX_HEAD_DIM:
            raise ConfigError(
                f"Triton attention serves head sizes up to {MAX_HEAD_DIM}, and the model's is "
                f"{spec.value_dim}. Pass --attention-backend reference."
            )

    def attention_tiles(self, spec: AttentionSpec) -> AttentionTiles:
        return self.fixed_tiles or attention_tiles(
            self.gpu, self.dtype, self.kv_dtype, spec.head_dim, self.batch_invariant
        )

    def decode_len(self, spec: AttentionSpec) -> int:
        return self.attention_tiles(spec).short.tokens(spec.num_heads // spec.num_kv_heads)

    def rotate_and_cache(
        self, q: Tensor, k: Tensor, v: Tensor, cos_sin: Tensor, cache: KVCache, batch: ForwardBatch
    ) -> Tensor:
        out, slot_mapping = q.new_empty(q.shape), batch.slot_mapping[cache.group]
        stored = cache.data, cache.scales
        triton_rotate_and_cache(out, q, k, v, cos_sin, *stored, batch.positions, slot_mapping)
        return out

    def rotate_queries(self, q: Tensor, cos_sin: Tensor, positions: Tensor) -> Tensor:
        out = q.new_empty(q.shape)
        triton_rotate_queries(out, q, cos_sin, positions)
        return out

    def rotate_and_cache_latent(
        self,
        q: tuple[Tensor, Tensor],
        k: tuple[Tensor, Tensor],
        rotation: LatentRotation,
        cache: KVCache,
        batch: ForwardBatch,
    ) -> Tensor:
        out = q[0].new_empty(*q[0].shape[:2], q[0].shape[2] + q[1].shape[2])
        triton_rotate_and_cache_latent(
            out, *q, *k, rotation.cos_sin, rotation.is_interleaved, rotation.query_scales,
            cache.data, batch.positions, batch.slot_mapping[cache.group],
        )  # fmt: skip
        return out

    def paged_attention(
        self, q: Tensor, cache: KVCache, batch: ForwardBatch, spec: AttentionSpec
    ) -> Tensor:
        tiles = self.attention_tiles(spec)
        if batch.prefixes and spec.is_causal and not spec.window:
            return cascade_attention(self._attend_in_tiles, q, cache, batch, spec, tiles)
        return self._attend_in_tiles(q, cache, batch, spec, tiles)

    def _attend_in_tiles(
        self,
        q: Tensor,
        cache: KVCache,
        batch: ForwardBatch,
        spec: AttentionSpec,
        tiles: AttentionTiles,
        log_sums: Tensor | None = None,
    ) -> Tensor:
        out, (short, long) = q.new_empty(*q.shape[:2], spec.value_dim), tiles
        triton_paged_attention(
            out, log_sums, q, cache.data, cache.scales, batch.block_tables[cache.group],
            batch.query_start, batch.seq_lens, batch.slots, batch.max_query_len, spec.sinks,
            spec.relative_bias, spec.scale, spec.window or 0, spec.soft_cap or 0.0, spec.is_causal,
            [*short, *long], self.gpu.num_sms, self.gpu.capability >= 89, self.batch_invariant,
        )  # fmt: skip
        return out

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
        places = batch.positions, batch.slot_mapping[cache.group]
        size = cache.spec.group_size
        indexer.triton_cache_index_keys(cache.data, k, weight, eps, cos_sin, *places, size)

    def select_groups(self, q: Tensor, cache: IndexCache, batch: ForwardBatch) -> Tensor:
        out, size = batch.slots.new_empty(len(q), cache.spec.num_selected), cache.spec.group_size
        counts = (batch.positions + 1) // size * (batch.slot_mapping[cache.group] >= 0)
        table = batch.block_tables[cache.group]
        indexer.triton_select_groups(out, q, cache.data, table, batch.token_slots(), counts, size)
        return out

    def sparse_attention(
        self, q: Tensor, selected: Tensor, cache: KVCache, batch: ForwardBatch, spec: AttentionSpec
    ) -> Tensor:
        assert spec.index
        groups, tokens = indexer.as_requests(selected, cache, batch, spec.index)
        return self._attend_in_tiles(q, groups, tokens, spec, self.attention_tiles(spec))

    # Recurrent layers

    def causal_conv(
        self,
        x: Tensor,
        weight: Tensor,
        cache: StateCache,
        batch: ForwardBatch,
        bias: Tensor | None = None,
        silu: bool = True,
    ) -> Tensor:
        out, requests = x.new_empty(x.shape), (batch.query_start, batch.seq_lens, batch.slots)
        triton_causal_conv(out, x, weight, bias, cache.conv, *requests, batch.max_query_len, silu)
        return out

    def gated_delta_rule(
        self,
        qkv: Tensor,
        b: Tensor,
        a: Tensor,
        cache: StateCache,
        batch: ForwardBatch,
        spec: DeltaRuleSpec,
    ) -> Tensor:
        out = qkv.new_empty(qkv.shape[0], spec.num_value_heads, spec.value_dim)
        arguments = (
            out, qkv, b, a, spec.a_log, spec.dt_bias,
            cache.state, cache.draft_log, cache.num_replayed, cache.num_drafts,
            batch.query_start, batch.seq_lens, batch.slots, spec.num_key_heads,
        )  # fmt: skip
        if self.uses_fla:
            chunked_delta_rule.fla_gated_delta_rule(*arguments, batch.max_query_len)
        else:
            triton_gated_delta_rule(*arguments)
        return out

    def selective_scan(
        self, xbc: Tensor, dt: Tensor, cache: StateCache, batch: ForwardBatch, spec: ScanSpec
    ) -> Tensor:
        out = xbc.new_empty(xbc.shape[0], spec.num_heads, spec.head_dim)
        triton_selective_scan(
            out, xbc, dt, spec.a_log, spec.dt_bias, spec.skip,
            cache.state, cache.draft_log, cache.num_replayed, cache.num_drafts,
            batch.query_start, batch.seq_lens, batch.slots, spec.num_groups,
        )  # fmt: skip
        return out

    # Sampling

    def apply_penalties(self, logits: Tensor, p: PenaltyRows) -> None:
        triton_apply_penalties(
            logits, p.rows, p.history, p.slots, p.prompt_lens, p.seq_lens,
            p.repetition, p.frequency, p.presence,
        )  # fmt: skip

    def apply_masks(self, logits: Tensor, rows: Tensor, masks: Tensor) -> None:
        triton_apply_masks(logits, rows, masks)

    def sample(self, logits: Tensor, rows: SamplingRows) -> Tensor:
        out = logits.new_empty(logits.shape[0], dtype=torch.int32)
        options = (rows.temperature, rows.top_k, rows.top_p, rows.min_p, rows.keys)
        triton_sample(out, logits, *options, rows.all_greedy)
        return out

    def sample_share(self, logits: Tensor, first_id: int, rows: SamplingRows) -> Tensor:
        return sample_share(logits, first_id, rows, self.ranks.collectives.max)

    def count_accepted(
        self, accepted: Tensor, token_ids: Tensor, history: Tensor, checks: Tensor
    ) -> None:
        triton_count_accepted(accepted, token_ids, history, checks)

    def skip_accepted(
        self, batch: ForwardBatch, accepted: Tensor, block_size: int, shift: int
    ) -> Tensor:
        assert batch.history is not None
        offsets = torch.empty_like(batch.slots)
        triton_skip_accepted(
            offsets, batch.token_ids, batch.positions, batch.seq_lens, batch.slot_mapping,
            batch.query_start, batch.slots, batch.block_tables, batch.history, accepted,
            block_size, shift,
        )  # fmt: skip
        return offsets

    def logprobs(self, logits: Tensor, token_ids: Tensor, k: int) -> tuple[Tensor, Tensor, Tensor]:
        logprobs = logits.new_empty(logits.shape[0], 1 + k)
        ids = torch.empty_like(logprobs, dtype=torch.int32)
        ranks = ids.new_empty(logits.shape[0])
        triton_logprobs(ids, logprobs, ranks, logits, token_ids.int().contiguous())
        return ids, logprobs, ranks
