"""flash-attn 2.8.3 in plain torch: its signatures, its checks, and which keys it reads.

The checks are those of mha_fwd_kvcache and mha_varlen_fwd in its csrc/flash_attn/flash_api.cpp.
"""

import itertools

import torch

__version__ = "2.8.3"
TILE = 128  # it reads keys in whole tiles, also those that the window hides


def flash_attn_with_kvcache(
    q, k_cache, v_cache, k=None, v=None, rotary_cos=None, rotary_sin=None, cache_seqlens=None,
    cache_batch_idx=None, cache_leftpad=None, block_table=None, softmax_scale=None, causal=False,
    window_size=(-1, -1), softcap=0.0, rotary_interleaved=True, alibi_slopes=None, num_splits=0,
    return_softmax_lse=False,
):  # fmt: skip
    assert q.ndim == 4
    assert cache_batch_idx is None, "not with a block table"
    assert cache_seqlens.dtype == torch.int32
    assert cache_seqlens.shape == (len(q),)
    _check(q, k_cache, v_cache, block_table, len(q))
    options = softmax_scale, causal, window_size, softcap
    requests = zip(q, block_table, cache_seqlens.tolist(), strict=True)
    return torch.stack([_attend(x, k_cache, v_cache, row, n, *options) for x, row, n in requests])


def flash_attn_varlen_func(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p=0.0,
    softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None,
    deterministic=False, return_attn_probs=False, block_table=None,
):  # fmt: skip
    batch_size = len(cu_seqlens_q) - 1
    assert q.ndim == 3
    for offsets in (cu_seqlens_q, cu_seqlens_k):
        assert offsets.dtype == torch.int32
        assert offsets.is_contiguous()
        assert offsets.shape == (batch_size + 1,)
    _check(q, k, v, block_table, batch_size)
    if max_seqlen_q == 1 and q.shape[1] > k.shape[2] and max(window_size) < 0:
        assert len(q) == batch_size, "it reshapes q, and ignores cu_seqlens_q"
    out = torch.full_like(q, torch.nan)
    options = softmax_scale, causal, window_size, softcap
    spans = itertools.pairwise(cu_seqlens_q.tolist())
    for (a, b), row, length in zip(spans, block_table, cu_seqlens_k.diff().tolist(), strict=True):
        assert b - a <= max_seqlen_q
        assert length <= max_seqlen_k
        out[a:b] = _attend(q[a:b], k, v, row, length, *options)
    return out


def _check(q, k, v, block_table, batch_size):
    assert q.dtype in (torch.float16, torch.bfloat16)
    assert q.dtype == k.dtype == v.dtype
    assert k.shape == v.shape
    _, block_size, kv_heads, head_dim = k.shape
    assert block_size % 256 == 0, "the block size must be divisible by 256"
    assert q.shape[-1] == head_dim <= 256
    assert head_dim % 8 == 0
    assert q.shape[-2] % kv_heads == 0
    assert k.stride(-1) == v.stride(-1) == block_table.stride(-1) == 1
    assert block_table.dtype == torch.int32
    assert len(block_table) == batch_size > 0


def _attend(q, k_cache, v_cache, row, length, scale, causal, window_size, softcap):
    if not len(q) or not length:
        return torch.zeros_like(q)
    left, right = window_size[0], 0 if causal else window_size[1]
    queries = torch.arange(length - len(q), length)[:, None]  # aligned with the last keys
    keys = torch.arange(0 if left < 0 else max(0, length - len(q) - left) // TILE * TILE, length)
    blocks, offsets = row[keys // k_cache.shape[1]], keys % k_cache.shape[1]
    group = q.shape[1] // k_cache.shape[2]
    k, v = (x[blocks, offsets].float().repeat_interleave(group, 1) for x in (k_cache, v_cache))
    scores = torch.einsum("qhd,khd->hqk", q.float(), k) * (scale or q.shape[-1] ** -0.5)
    if softcap > 0:
        scores = softcap * torch.tanh(scores / softcap)
    hidden = (left >= 0) & (keys < queries - left) | (right >= 0) & (keys > queries + right)
    weights = scores.masked_fill(hidden, -torch.inf).softmax(-1)
    return torch.einsum("hqk,khd->qhd", weights, v).to(q.dtype)
