"""FlashAttnKernels: the Triton backend, with the FlashAttention 2 that torch ships."""

from __future__ import annotations

import functools

import torch
from torch import Tensor
from torch.nn.attention import varlen

from minivllm.kernels.triton.backend import TritonKernels, backend_refusal
from minivllm.kernels.triton.op import op
from minivllm.kernels.types import AttentionSpec, ForwardBatch, KVCache

BLOCK_SIZE_MULTIPLE = 256
_OLDEST_TORCH = "2.13"  # its varlen_attn takes a block table and a number of splits
_refusal = functools.partial(backend_refusal, "flash_attn")


class FlashAttnKernels(TritonKernels):
    name = "triton, with FlashAttention"
    cascades = False
    pads_mixed_steps = False  # its grid is the requests times max_query_len

    def _check_options(self) -> None:
        if self.dtype not in (torch.float16, torch.bfloat16):
            raise _refusal("computes only in float16 and bfloat16", "Pass --dtype bfloat16")
        if self.kv_dtype != self.dtype:
            raise _refusal("cannot read an fp8 KV cache", "Leave out --kv-cache-dtype")
        if self.batch_invariant:
            raise _refusal("is not batch-invariant", "Leave out --batch-invariant")
        if torch.__version__ < _OLDEST_TORCH:
            raise _refusal(f"needs torch 2.13 or later, not {torch.__version__}", "Upgrade torch")
        _check_device(self.device)

    def check_attention(self, spec: AttentionSpec, block_size: int) -> None:
        if lacks := spec.special_feature:
            raise _refusal(f"has no {lacks}, which this model needs")
        if spec.head_dim % 8 or spec.head_dim > 256:
            sizes = "head sizes that are multiples of 8, up to 256"
            raise _refusal(f"supports {sizes}, and the model's is {spec.head_dim}")
        if block_size % BLOCK_SIZE_MULTIPLE:
            raise _refusal(
                f"needs blocks of a multiple of {BLOCK_SIZE_MULTIPLE} tokens, not {block_size}",
                f"Pass --block-size {BLOCK_SIZE_MULTIPLE}",
            )

    def decode_len(self, spec: AttentionSpec) -> int:
        return 1

    def paged_attention(
        self, q: Tensor, cache: KVCache, batch: ForwardBatch, spec: AttentionSpec
    ) -> Tensor:
        if spec.soft_cap:  # varlen_attn has no argument for it
            return super().paged_attention(q, cache, batch, spec)
        out = q.new_empty(q.shape)
        flash_attn_paged_attention(
            out, q, cache.data, batch.block_tables[cache.group],
            batch.query_start, batch.seq_lens, batch.slots, batch.max_query_len,
            spec.scale, spec.window or 0, spec.is_causal,
        )  # fmt: skip
        return out


@op("out")
def flash_attn_paged_attention(
    out: Tensor,
    q: Tensor,
    cache: Tensor,
    block_table: Tensor,
    query_start: Tensor,
    seq_lens: Tensor,
    slots: Tensor,
    max_query_len: int,
    scale: float,
    window: int,
    is_causal: bool,
) -> None:
    """FlashAttention's tiles never straddle a block, so it reads no block that no query sees."""
    keys, values = cache.unbind(1)
    # Padding comes last, so in such a step row i is request i, as a max_q of 1 makes it assume.
    is_decode = max_query_len == 1 and len(q) == len(seq_lens)
    if window:
        sides = window - 1, 0 if is_causal else window - 1
    else:
        sides = -1, 0 if is_causal and not is_decode else -1
    # Split-KV writes the right rows only where FlashAttention regroups a decode's query heads by
    # KV head. Elsewhere every request's output lands on the first's (pytorch/pytorch#194167).
    may_split = is_decode and not window and q.shape[1] > keys.shape[2]
    result = varlen.varlen_attn(
        q,
        keys,
        values,
        cu_seq_q=query_start,
        cu_seq_k=query_start,  # required, but seqused_k and the block table replace its values
        max_q=1 if is_decode else max(max_query_len, 2),
        max_k=block_table.shape[1] * keys.shape[1],
        scale=scale,
        window_size=sides,
        enable_gqa=True,
        seqused_k=seq_lens,
        block_table=block_table.index_select(0, slots),
        num_splits=None if may_split else 1,
    )
    assert isinstance(result, Tensor)
    out.copy_(result)


def _check_device(device: torch.device) -> None:
    if device.type != "cuda":
        raise _refusal(f"runs only on a CUDA device, not on {device.type}")
    if not torch.backends.cuda.is_flash_attention_available():
        raise _refusal("needs a torch that was built with FlashAttention", "Install PyPI's")
