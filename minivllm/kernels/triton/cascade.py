"""Cascade attention: a group of requests attends to its shared prefix in one pass.

Prefix and suffix both run on the ordinary attention kernel. For the prefix, the group acts as one
non-causal request. For the suffix, each request's block table starts after the prefix; keys are
cached after RoPE, so the shift does not matter. The two outputs are merged by their log-sum-exps.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from minivllm.kernels.triton.op import cdiv, op, power_of_2
from minivllm.kernels.triton.pdl import pdl_trigger_and_wait, use_pdl
from minivllm.kernels.triton.tiles import AttentionTiles
from minivllm.kernels.types import AttentionSpec, ForwardBatch, KVCache

_HEADS_PER_PROGRAM = 8


def cascade_attention(
    attend: Callable[..., Tensor],
    q: Tensor,
    cache: KVCache,
    batch: ForwardBatch,
    spec: AttentionSpec,
    tiles: AttentionTiles,
) -> Tensor:
    p = batch.prefixes
    assert p
    queries = q.index_select(0, p.tokens)
    shared_sums, own_sums = (x.new_empty(x.shape[:2], dtype=torch.float32) for x in (queries, q))
    groups = replace(
        batch, query_start=p.query_start, seq_lens=p.lengths, slots=p.slots, max_query_len=len(q)
    )
    whole = replace(spec, is_causal=False, sinks=None)  # the suffix's pass counts the sink
    long_tiles = tiles._replace(short=tiles.long)
    shared = attend(queries, cache, groups, whole, long_tiles, shared_sums)
    tables = batch.block_tables.flatten(1)[..., None]  # a block table may now start at any entry
    rests = replace(batch, seq_lens=p.rest_lens, slots=p.rest_starts, block_tables=tables)
    out = attend(q, cache, rests, spec, tiles, own_sums)
    triton_add_prefixes(out, own_sums, shared, shared_sums, p.tokens, p.query_start[-1:])
    return out


@op("out")
def triton_add_prefixes(
    out: Tensor, sums: Tensor, shared: Tensor, shared_sums: Tensor, tokens: Tensor, count: Tensor
) -> None:
    """Merge the first `count` rows of `shared` into `out[tokens]`. Sums are base-2 log-sum-exp."""
    num_tokens, heads, head_dim = shared.shape
    _add_prefixes[num_tokens, cdiv(heads, _HEADS_PER_PROGRAM)](
        out, sums, shared, shared_sums, tokens, count, heads, head_dim, power_of_2(head_dim),
        _HEADS_PER_PROGRAM, launch_pdl=use_pdl(out),
    )  # fmt: skip


@triton.jit(do_not_specialize=["tokens_ptr", "count_ptr"])
def _add_prefixes(
    out_ptr: tl.tensor, sums_ptr: tl.tensor, shared_ptr: tl.tensor, shared_sums_ptr: tl.tensor,
    tokens_ptr: tl.tensor, count_ptr: tl.tensor, HEADS: tl.constexpr, HEAD_DIM: tl.constexpr,
    WIDTH: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    pdl_trigger_and_wait()
    i = tl.program_id(0)
    if i < tl.load(count_ptr):
        head = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
        d = tl.arange(0, WIDTH)[None, :]
        own_index = tl.load(tokens_ptr + i).to(tl.int64) * HEADS + head
        shared_index = i.to(tl.int64) * HEADS + head
        live = (head < HEADS) & (d < HEAD_DIM)
        own_sum = tl.load(sums_ptr + own_index, head < HEADS, 0.0)
        shared_sum = tl.load(shared_sums_ptr + shared_index, head < HEADS, 0.0)
        top = tl.maximum(own_sum, shared_sum)
        a, b = tl.exp2(own_sum - top), tl.exp2(shared_sum - top)
        own = tl.load(out_ptr + own_index * HEAD_DIM + d, live, 0.0).to(tl.float32)
        shared = tl.load(shared_ptr + shared_index * HEAD_DIM + d, live, 0.0).to(tl.float32)
        tl.store(out_ptr + own_index * HEAD_DIM + d, (own * a + shared * b) * (1 / (a + b)), live)
