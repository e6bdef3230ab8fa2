"""--gdn-prefill-backend fla: long prompts in flash-linear-attention's chunked gated delta rule.

It multiplies 64 tokens at a time on tensor cores, where recurrent.py goes token by token. The GPU
picks a step's longest requests for it, so the host never waits and a CUDA graph can replay the
choice. recurrent.py runs all others, and every request that replays or checks drafts.
"""

from __future__ import annotations

import importlib
import inspect
from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from minivllm.kernels.triton.op import cdiv, op
from minivllm.kernels.triton.recurrent import triton_gated_delta_rule
from minivllm.protocol.errors import ConfigError

LEAST_TOKENS = 256  # a request with fewer is not worth the library's launches
MOST_REQUESTS = 16  # each takes copies of its state; with more, recurrent.py fills the GPU anyway
MAX_KEY_DIM = 256  # the library's limit
_TILE = 1024


def check_support(dtype: torch.dtype) -> None:
    if dtype == torch.float32:  # the library would multiply in TF32
        raise ConfigError("--gdn-prefill-backend fla needs --dtype bfloat16 or float16.")
    remedy = "Run: pip install 'minivllm[fla]'"
    try:
        parameters = inspect.signature(_library()).parameters
    except ImportError as error:
        raise ConfigError(
            f"--gdn-prefill-backend fla cannot import flash-linear-attention ({error}). {remedy}"
        ) from error
    if "use_graph" not in parameters:  # an older release swallows keywords that it does not know
        raise ConfigError(f"--gdn-prefill-backend fla needs a later fla-core. {remedy}")


def _library() -> Callable[..., tuple[Tensor, Tensor]]:
    return importlib.import_module("fla.ops.gated_delta_rule").chunk_gated_delta_rule


@op("out", "state", "log")
def fla_gated_delta_rule(
    out: Tensor, qkv: Tensor, b: Tensor, a: Tensor, a_log: Tensor, dt_bias: Tensor,
    state: Tensor, log: Tensor, num_replayed: Tensor, num_drafts: Tensor,
    query_start: Tensor, seq_lens: Tensor, slots: Tensor, key_heads: int, max_query_len: int,
) -> None:  # fmt: skip
    """`triton_gated_delta_rule`, with the long requests in the library."""
    (_, heads, key_dim, value_dim), tokens = state.shape, len(qkv)
    # This goes by the step's tokens, so that the largest step at start-up tunes the library's
    # kernels and counts their memory, however its tokens are divided among requests.
    most, is_chunked = min(len(slots), tokens // LEAST_TOKENS, MOST_REQUESTS), None
    if most and max_query_len > 1 and key_dim <= MAX_KEY_DIM:
        counts = query_start.diff()
        has_no_drafts = (num_replayed + num_drafts)[: len(slots)] == 0  # they may be longer
        is_long = (counts >= LEAST_TOKENS) & has_no_drafts
        lengths, chosen = (counts * is_long).topk(most)  # the library wants empty requests last
        is_chunked = torch.zeros_like(counts).index_copy_(0, chosen, lengths)

        # Pack the chosen requests' tokens. The library ignores the rows after them.
        bounds = functional.pad(lengths.cumsum(0), (1, 0))
        place = torch.arange(tokens, device=qkv.device)
        owner = torch.searchsorted(bounds[1:-1], place, right=True)
        rows = torch.where(
            place < bounds[-1], place + (query_start[chosen] - bounds[:-1])[owner], -1
        )
        sources, keys = rows.clamp(min=0), key_heads * key_dim
        q, k, v, b_packed, a_packed = (
            x.index_select(0, sources)[None]
            for x in (*qkv.split([keys, keys, heads * value_dim], 1), b, a)
        )

        # Before position 0, a slot may hold anything.
        own_slots, has_state = slots[chosen].long(), (lengths > 0) & (seq_lens[chosen] > lengths)
        initial = state.index_select(0, own_slots).masked_fill_(~has_state[:, None, None, None], 0)
        outputs, final = _library()(
            q.unflatten(2, (key_heads, -1)), k.unflatten(2, (key_heads, -1)),
            v.unflatten(2, (heads, -1)), g=a_packed, beta=b_packed, A_log=a_log, dt_bias=dt_bias,
            initial_state=initial, output_final_state=True, cu_seqlens=bounds, use_graph=True,
            use_qk_l2norm_in_kernel=True, use_gate_in_kernel=True, use_beta_sigmoid_in_kernel=True,
        )  # fmt: skip
        scatter_rows(out, outputs[0], rows)
        scatter_rows(state, final, torch.where(lengths > 0, own_slots, -1))
    triton_gated_delta_rule(
        out, qkv, b, a, a_log, dt_bias, state, log, num_replayed, num_drafts,
        query_start, seq_lens, slots, key_heads, is_chunked,
    )  # fmt: skip


def scatter_rows(target: Tensor, source: Tensor, rows: Tensor) -> None:
    """target[rows[i]] = source[i], unless rows[i] is -1. In torch, that mask would need a sync."""
    size = source[0].numel()
    _scatter_rows[len(rows), cdiv(size, _TILE)](
        target, source.contiguous(), rows, target.stride(0), size, _TILE
    )


@triton.jit
def _scatter_rows(
    target_ptr: tl.tensor, source_ptr: tl.tensor, rows_ptr: tl.tensor, stride: int,
    SIZE: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    i, j = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    row = tl.load(rows_ptr + i)
    live = (row >= 0) & (j < SIZE)
    tl.store(target_ptr + row * stride + j, tl.load(source_ptr + i * SIZE + j, live), live)
