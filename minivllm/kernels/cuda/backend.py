"""CudaKernels: the Triton backend, with decode attention in CUDA C++."""

from __future__ import annotations

from torch import Tensor

from minivllm.kernels.cuda import attention
from minivllm.kernels.triton.backend import TritonKernels
from minivllm.kernels.types import AttentionSpec, ForwardBatch, KVCache
from minivllm.protocol.errors import ConfigError


class CudaKernels(TritonKernels):
    """Falls back to Triton for several new tokens of a request, cascades and a scaled cache.

    A decode query sees all of its request's keys, so the CUDA kernel needs no causal mask.
    """

    name = "triton, with CUDA decode attention"

    def _check_options(self) -> None:
        if self.batch_invariant:
            raise ConfigError(
                "--attention-backend cuda is not batch-invariant: the batch size decides how "
                "it splits a context into partitions. Pass --attention-backend triton."
            )

    def check_attention(self, spec: AttentionSpec, block_size: int) -> None:
        """Validate the layer and compile its kernel variant now, so that no step compiles."""
        super().check_attention(spec, block_size)
        if lacks := spec.special_feature:
            raise ConfigError(
                f"--attention-backend cuda has no {lacks}, which this model needs. "
                "Pass --attention-backend triton."
            )
        if spec.head_dim % 8 or spec.head_dim > 256:
            raise ConfigError(
                "--attention-backend cuda needs a head size that is a multiple of 8, up to 256, "
                f"but this model's is {spec.head_dim}. Pass --attention-backend triton."
            )
        group_size = spec.num_heads // spec.num_kv_heads
        variant = attention.Variant(
            self.dtype, self.kv_dtype, spec.head_dim, group_size, block_size, bool(spec.soft_cap)
        )
        attention.load(variant, self.gpu.capability, self.device)

    def decode_len(self, spec: AttentionSpec) -> int:
        return 1

    def paged_attention(
        self, q: Tensor, cache: KVCache, batch: ForwardBatch, spec: AttentionSpec
    ) -> Tensor:
        if batch.max_query_len > 1 or batch.prefixes or cache.scales is not None:
            return super().paged_attention(q, cache, batch, spec)
        out = q.new_empty(q.shape)
        attention.cuda_paged_attention(
            out, q, cache.data, batch.block_tables[cache.group],
            batch.query_start, batch.seq_lens, batch.slots,
            spec.scale, spec.window or 0, spec.soft_cap or 0.0,
            self.gpu.capability, self.gpu.num_sms,
        )  # fmt: skip
        return out
