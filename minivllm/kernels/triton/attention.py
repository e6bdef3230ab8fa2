"""Paged attention: one kernel for prefill and decode, and a small one that merges split-KV parts.

A program computes a tile of rows. A row is one query head of one token. The rows of a tile share a
request and a KV head, so each key is loaded once for all of them.

Keys are cut into segments, each of which gives an online softmax state (max, sum, accumulator). If
a tile has more than its share of the step's keys, several programs take a segment each (split-KV)
and `_merge` combines them. In batch-invariant mode segments lie at fixed positions and are merged
left to right, so the tile's only program and `_merge` give bit-identical results.
"""

from __future__ import annotations

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from minivllm.kernels.triton.fp8 import as_stored, decode
from minivllm.kernels.triton.op import cdiv, op, power_of_2
from minivllm.kernels.triton.pdl import pdl_trigger_and_wait, use_pdl
from minivllm.kernels.triton.splits import MAX_SPLITS, assignment
from minivllm.kernels.triton.tiles import Tile

INVARIANT_SEGMENT = 512  # keys per segment in batch-invariant mode
_MAX_PARTS_BYTES = 64 << 20
_PROGRAMS_PER_SM = 2  # split-KV target: enough loads in flight to saturate memory bandwidth
_MERGES_PER_TILE = 8
_NO_LIMIT = 1 << 30
_LOG2_E = tl.constexpr(math.log2(math.e))
# The initial running max. It is finite, so that a row that has seen no key yet gives no NaN.
_LOWEST = tl.constexpr(-1e30)


@op("out", "log_sums")
def triton_paged_attention(
    out: Tensor,
    log_sums: Tensor | None,
    q: Tensor,
    cache: Tensor,
    kv_scales: Tensor | None,
    block_table: Tensor,
    query_start: Tensor,
    seq_lens: Tensor,
    slots: Tensor,
    max_query_len: int,
    sinks: Tensor | None,
    relative_bias: Tensor | None,
    scale: float,
    window: int,
    soft_cap: float,
    is_causal: bool,
    tiles: list[int],
    num_sms: int,
    native_fp8: bool,
    batch_invariant: bool,
) -> None:
    """`tiles` holds the fields of the short Tile, then the long. A window or cap of 0 is off.

    log_sums [T, heads] receives each row's log-sum-exp in base 2, for cascade attention to merge.
    """
    num_tokens, heads, head_dim = out.shape
    rotary_dim = q.shape[2] - head_dim  # only latent attention has keys wider than its values
    _, _, block_size, kv_heads, _ = cache.shape
    num_seqs, group, width = len(seq_lens), heads // kv_heads, max(power_of_2(head_dim), 16)
    cache, fp8 = as_stored(cache)
    segment = INVARIANT_SEGMENT if batch_invariant else 0
    window = min(window or _NO_LIMIT, _NO_LIMIT)
    context = block_table.shape[1] * block_size
    bias_width = 0 if relative_bias is None else relative_bias.shape[1]

    def launch(tile: Tile, skipped: int) -> None:
        """Run the requests with over `skipped` new tokens; with -1, those that fit one tile."""
        packed = min(group, tile.rows)  # query heads in a tile
        tokens = tile.rows // packed
        rows = min(max_query_len, tokens) * packed  # the most rows of a tile that can be in use
        per_tile = kv_heads * cdiv(group, packed)
        programs = per_tile * num_seqs
        if skipped >= 0:  # a prefill launch needs the full tiles, plus a partial tile per request
            requests = min(num_seqs, cdiv(num_tokens, skipped + 1))
            programs = per_tile * (num_tokens // tokens + requests)
        if not batch_invariant:
            splits = cdiv(num_sms * _PROGRAMS_PER_SM, per_tile)
            owners, segments = per_tile, 2 * splits
            grid, merged = (programs + per_tile * splits, 1), per_tile * splits
        else:
            splits = min(num_sms * _PROGRAMS_PER_SM // programs, MAX_SPLITS.value)
            owners, segments = programs, cdiv(context, segment)
            splits = min(splits, segments)
            if splits < 2 or programs * rows * segments * width * 4 > _MAX_PARTS_BYTES:
                splits = 1
            grid, merged = (programs, splits), programs if splits > 1 else 0
        # Per row and segment: the accumulator, then the max and the sum, padded for alignment.
        shape = (owners, rows, segments, width + 4) if merged else (1,)
        parts = torch.empty(shape, dtype=torch.float32, device=q.device)
        step = (query_start, seq_lens, num_seqs, skipped, window, splits)
        common = (out, log_sums, sinks, parts, *step)
        sizes = (rows, segments, kv_heads, group, head_dim, width, segment, is_causal)
        # With FMA fusion, `_attention` and `_merge` could round the same merge differently.
        options = {"enable_fp_fusion": not batch_invariant, "launch_pdl": use_pdl(q)}
        # Without maxnreg=255, ptxas spills in the batch-invariant and emulated-fp8 kernels.
        is_tight = batch_invariant or (fp8 and not native_fp8)
        _attention[grid](
            *common, *sizes, kv_scales,
            q, cache, block_table, slots, block_table.stride(0), *q.stride()[:2],
            scale, soft_cap, *cache.stride()[:2], block_size, tile.rows, tile.keys, soft_cap > 0,
            fp8, native_fp8 and fp8 == 3, rotary_dim, max(power_of_2(rotary_dim), 16),
            relative_bias, bias_width,
            num_warps=tile.warps, num_stages=tile.stages,
            maxnreg=tile.registers or (255 if is_tight else None), **options,
        )  # fmt: skip
        if merged:
            grid = merged, min(rows, _MERGES_PER_TILE)
            registers = 255 if batch_invariant else None
            _merge[grid](*common, *sizes, tile.rows, tile.keys, maxnreg=registers, **options)

    # Decodes get their own launch even beside a prefill: a long tile would be nearly all padding.
    short, long = Tile(*tiles[:5]), Tile(*tiles[5:])
    short_tokens = short.tokens(group)
    if max_query_len <= short_tokens:
        launch(short, -1)
    elif num_seqs == 1:
        launch(long, 0)
    else:
        launch(short, -1)
        launch(long, short_tokens)


# Arguments that vary by step. Triton would otherwise recompile for a 1, or for a new alignment.
_PER_STEP = ["query_start_ptr", "seq_lens_ptr", "num_seqs", "skipped", "window", "splits"]
_PER_STEP += ["part_rows", "part_segments"]


@triton.jit(do_not_specialize=[*_PER_STEP, "table_ptr", "slots_ptr", "table_stride"])
def _attention(
    out_ptr: tl.tensor, log_sums_ptr: tl.tensor, sinks_ptr: tl.tensor, parts_ptr: tl.tensor,
    query_start_ptr: tl.tensor, seq_lens_ptr: tl.tensor,
    num_seqs: int, skipped: int, window: int, splits: int, part_rows: int, part_segments: int,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr, WIDTH: tl.constexpr,
    SEGMENT: tl.constexpr, CAUSAL: tl.constexpr,
    kv_scales_ptr: tl.tensor,
    q_ptr: tl.tensor, cache_ptr: tl.tensor, table_ptr: tl.tensor, slots_ptr: tl.tensor,
    table_stride: int, q_token_stride: tl.tensor, q_head_stride: tl.tensor,
    scale: float, soft_cap: float,
    BLOCK_STRIDE: tl.constexpr, TO_VALUES: tl.constexpr, BLOCK_SIZE: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, CAPPED: tl.constexpr, FP8: tl.constexpr,
    NATIVE_FP8: tl.constexpr, ROTARY_DIM: tl.constexpr, ROTARY_WIDTH: tl.constexpr,
    bias_ptr: tl.tensor, BIAS_WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    pdl_trigger_and_wait()
    row, d = tl.arange(0, ROWS), tl.arange(0, WIDTH)[None, :]
    seq, tile, heads, split, splits, owner, first_part = assignment(
        query_start_ptr, seq_lens_ptr, num_seqs, skipped, window, splits, KV_HEADS, GROUP, ROWS,
        KEYS, BY_LENGTH=not SEGMENT, IS_MERGE=False,
    )  # fmt: skip
    if split == MAX_SPLITS:
        return
    kv_head, token, head, live, position, first_position, end = _locate(
        seq, tile, heads, row, query_start_ptr, seq_lens_ptr, skipped, window, GROUP, ROWS, CAUSAL
    )
    table_ptr += tl.load(slots_ptr + seq).to(tl.int64) * table_stride
    begin = tl.maximum(first_position - window + 1, 0)  # the first key in the tile's window
    origin, length, segments = _segments(begin, end, splits, KEYS, SEGMENT)
    if (end == 0) | (split >= segments):
        return

    if kv_scales_ptr is not None:
        scale *= tl.load(kv_scales_ptr)
    q_ptr += token[:, None] * q_token_stride + head[:, None] * q_head_stride
    q = tl.load(q_ptr + d, live[:, None] & (d < HEAD_DIM), 0.0)
    q_rope = q
    if ROTARY_DIM:  # latent attention's rotary part is a tile of its own, as tiles are powers of 2
        r = tl.arange(0, ROTARY_WIDTH)[None, :]
        q_rope = tl.load(q_ptr + HEAD_DIM + r, live[:, None] & (r < ROTARY_DIM), 0.0)
    cache_ptr += kv_head * HEAD_DIM
    if BIAS_WIDTH:  # each row's bias for key 0; a padding row reads that of the table's first row
        bias_ptr += tl.where(live, head * BIAS_WIDTH - position, 0)[:, None] + BIAS_WIDTH // 2

    # A prefill tile is compute-bound. Keys that all its rows see are processed without masks,
    # and the other keys in smaller key tiles, which leaves registers for the masks.
    IS_PREFILL: tl.constexpr = ROWS >= 64 and not SEGMENT
    MASKED_KEYS: tl.constexpr = 32 if IS_PREFILL and KEYS > 32 else KEYS
    top, total, acc = _empty(ROWS, WIDTH)
    # Without SEGMENT the loop bounds are constants, so the loop and its state compile away.
    for i in range(tl.cdiv(segments - split, splits) if SEGMENT else 1):
        segment = split + i * splits
        start = origin + segment * length
        start, stop = tl.maximum(start, begin // KEYS * KEYS), tl.minimum(start + length, end)
        clear = start
        if IS_PREFILL:
            clear = tl.minimum((first_position if CAUSAL else end) // KEYS * KEYS, stop)
            clear = tl.where(end <= window, tl.maximum(clear, start), start)
        part = _attend(
            _empty(ROWS, WIDTH), q, q_rope, position, begin, window, clear, stop, cache_ptr,
            table_ptr, scale, soft_cap, KV_HEADS, HEAD_DIM, BLOCK_STRIDE, BLOCK_SIZE, MASKED_KEYS,
            CAPPED, FP8, NATIVE_FP8, ROTARY_DIM, TO_VALUES, CAUSAL, bias_ptr, MASKED=True,
        )  # fmt: skip
        if IS_PREFILL:  # last, so that no register holds anything for the masks meanwhile
            part = _attend(
                part, q, q_rope, position, begin, window, start, clear, cache_ptr, table_ptr, scale,
                soft_cap, KV_HEADS, HEAD_DIM, BLOCK_STRIDE, BLOCK_SIZE, KEYS, CAPPED, FP8,
                NATIVE_FP8, ROTARY_DIM, TO_VALUES, CAUSAL, bias_ptr, MASKED=False,
            )  # fmt: skip
        part_top, part_total, part_acc = part
        # Recomputing the row indices is cheaper than holding them in registers through the loops.
        _, token, head, live, _, _, _ = _locate(
            seq, tile, heads, row, query_start_ptr, seq_lens_ptr, skipped, window, GROUP, ROWS,
            CAUSAL,
        )  # fmt: skip
        if kv_scales_ptr is not None:
            part_acc *= tl.load(kv_scales_ptr + 1)
        if splits > 1:
            part_ptr = parts_ptr + (first_part + segment) * (WIDTH + 4)
            place = (owner * part_rows + row) * part_segments * (WIDTH + 4)
            tl.store(part_ptr + (place[:, None] + d), part_acc, live[:, None])  # 32-bit offsets
            part_ptr += place
            tl.store(part_ptr + WIDTH, part_top, live)
            tl.store(part_ptr + WIDTH + 1, part_total, live)
        if SEGMENT:
            top, total, acc = _fold(top, total, acc, part_top, part_total, part_acc)
        else:
            top, total, acc = part_top, part_total, part_acc
    if splits == 1:
        if sinks_ptr is not None:
            top, total, acc = _with_sink(top, total, acc, tl.load(sinks_ptr + head, live, 0.0))
        out_place = (token * (KV_HEADS * GROUP) + head)[:, None] * HEAD_DIM + d
        tl.store(out_ptr + out_place, _normalised(total, acc), live[:, None] & (d < HEAD_DIM))
        if log_sums_ptr is not None:
            log_sum = top + tl.log2(tl.where(live, total, 1.0))
            tl.store(log_sums_ptr + token * (KV_HEADS * GROUP) + head, log_sum, live)


@triton.jit
def _attend(
    state: tl.tuple, q: tl.tensor, q_rope: tl.tensor, position: tl.tensor, begin: int,
    window: tl.tensor, start: int, stop: int, cache_ptr: tl.tensor, table_ptr: tl.tensor,
    scale: float, soft_cap: float, KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr, BLOCK_SIZE: tl.constexpr, KEYS: tl.constexpr, CAPPED: tl.constexpr,
    FP8: tl.constexpr, NATIVE_FP8: tl.constexpr, ROTARY_DIM: tl.constexpr, TO_VALUES: tl.constexpr,
    CAUSAL: tl.constexpr, bias_ptr: tl.tensor, MASKED: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Online softmax in base 2: add the keys start:stop to a (max, sum, accumulator) state."""
    top, total, acc = state
    d = tl.arange(0, q.shape[1])[None, :]
    to_base_2 = (soft_cap if CAPPED else scale) * _LOG2_E
    for first_key in range(start, stop, KEYS):
        key = first_key + tl.arange(0, KEYS)
        # Blocks before the sliding window may be freed, and slots past the end may hold NaN.
        exists = (key >= begin) & (key < stop) if MASKED else tl.full((KEYS,), 1, tl.int1)
        index, offset = key // BLOCK_SIZE, key % BLOCK_SIZE
        if KEYS % BLOCK_SIZE == 0:  # key tiles start at a block, so the offsets are loop-invariant
            index = first_key // BLOCK_SIZE + tl.arange(0, KEYS) // BLOCK_SIZE
            offset = tl.arange(0, KEYS) % BLOCK_SIZE
        block = tl.load(table_ptr + index, exists, 0).to(tl.int64)
        key_ptr = cache_ptr + block * BLOCK_STRIDE + offset * (KV_HEADS * HEAD_DIM + ROTARY_DIM)
        k_ptr, mask = key_ptr[:, None] + d, exists[:, None] & (d < HEAD_DIM)
        k = decode(tl.load(k_ptr, mask, 0), FP8, NATIVE_FP8).to(q.dtype)
        scores = tl.dot(q, tl.trans(k), input_precision="tf32x3")
        if ROTARY_DIM:
            r = tl.arange(0, q_rope.shape[1])[None, :]
            k_rope = tl.load(key_ptr[:, None] + HEAD_DIM + r, exists[:, None] & (r < ROTARY_DIM), 0)
            k_rope = decode(k_rope, FP8, NATIVE_FP8).to(q.dtype)
            scores = tl.dot(q_rope, tl.trans(k_rope), scores, input_precision="tf32x3")
        if CAPPED:
            scores = 2 / (1 + tl.exp(scores * (-2 * scale / soft_cap))) - 1  # tanh, through exp
        if bias_ptr is not None:
            scores += tl.load(bias_ptr + key[None, :], exists[None, :], 0.0) / scale
        if MASKED and not CAUSAL:
            is_seen = exists[None, :] & (tl.abs(position[:, None] - key[None, :]) < window)
            scores = tl.where(is_seen, scores, float("-inf"))
        elif MASKED:
            # The unsigned distance wraps around for a key after the query, which masks that key.
            distance = (position[:, None] - key[None, :]).to(tl.uint32)
            scores = tl.where(distance < window.to(tl.uint32), scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1) * to_base_2)
        weights = tl.exp2(scores * to_base_2 - new_top[:, None])
        shrink = tl.exp2(top - new_top)
        top, total = new_top, total * shrink + tl.sum(weights, 1)
        if ROTARY_DIM:
            v = k
        else:
            v = tl.load(k_ptr + TO_VALUES, mask, 0)
            v = decode(v, FP8, NATIVE_FP8).to(q.dtype)
        acc = tl.dot(weights.to(q.dtype), v, acc * shrink[:, None], input_precision="tf32x3")
    return top, total, acc


@triton.jit(do_not_specialize=[*_PER_STEP, "tile_rows", "tile_keys"])
def _merge(
    out_ptr: tl.tensor, log_sums_ptr: tl.tensor, sinks_ptr: tl.tensor, parts_ptr: tl.tensor,
    query_start_ptr: tl.tensor, seq_lens_ptr: tl.tensor,
    num_seqs: int, skipped: int, window: int, splits: int, part_rows: int, part_segments: int,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr, WIDTH: tl.constexpr,
    SEGMENT: tl.constexpr, CAUSAL: tl.constexpr, tile_rows: int, tile_keys: int,
) -> None:  # fmt: skip
    """Merge the split-KV partial results. Each program handles some of a tile's rows."""
    pdl_trigger_and_wait()
    seq, tile, heads, split, splits, owner, first_part = assignment(
        query_start_ptr, seq_lens_ptr, num_seqs, skipped, window, splits, KV_HEADS, GROUP,
        tile_rows, tile_keys, BY_LENGTH=not SEGMENT, IS_MERGE=True,
    )  # fmt: skip
    if split != 1:
        return
    d = tl.arange(0, WIDTH)[None, :]
    for row in range(tl.program_id(1), part_rows, tl.num_programs(1)):
        _, token, head, live, _, first_position, end = _locate(
            seq, tile, heads, row, query_start_ptr, seq_lens_ptr, skipped, window, GROUP, tile_rows,
            CAUSAL,
        )  # fmt: skip
        if live:
            begin = tl.maximum(first_position - window + 1, 0)
            segments = _segments(begin, end, splits, tile_keys, SEGMENT)[2]
            part_ptr = parts_ptr + (
                ((owner * part_rows + row) * part_segments + first_part) * (WIDTH + 4)
            )
            top, total, acc = _merged(part_ptr, segments, WIDTH, SEGMENT)
            if sinks_ptr is not None:
                sink = tl.load(sinks_ptr + head + tl.arange(0, 1))
                top, total, acc = _with_sink(top, total, acc, sink)
            place = token * (KV_HEADS * GROUP) + head
            tl.store(out_ptr + place * HEAD_DIM + d, _normalised(total, acc), d < HEAD_DIM)
            if log_sums_ptr is not None:
                tl.store(log_sums_ptr + place + tl.arange(0, 1), top + tl.log2(total))


@triton.jit
def _merged(
    parts_ptr: tl.tensor, segments: int, WIDTH: tl.constexpr, SEGMENT: tl.constexpr
) -> tuple[tl.tensor, ...]:
    d = tl.arange(0, WIDTH)[None, :]
    if SEGMENT:
        top, total, acc = _empty(1, WIDTH)
        for segment in tl.range(segments, loop_unroll_factor=4):
            part_ptr = parts_ptr + segment * (WIDTH + 4) + tl.arange(0, 1)
            part_top, part_total = tl.load(part_ptr + WIDTH), tl.load(part_ptr + WIDTH + 1)
            part_acc = tl.load(part_ptr[:, None] + d)
            top, total, acc = _fold(top, total, acc, part_top, part_total, part_acc)
    else:
        written = tl.arange(0, MAX_SPLITS) < segments
        part_ptr = parts_ptr + tl.arange(0, MAX_SPLITS) * (WIDTH + 4)
        tops = tl.load(part_ptr + WIDTH, written, _LOWEST)
        totals = tl.load(part_ptr + WIDTH + 1, written, 0.0)
        accs = tl.load(part_ptr[:, None] + d, written[:, None], 0.0)
        top = tl.max(tops)
        shares = tl.exp2(tops - top)
        total = tl.sum(totals * shares, 0, keep_dims=True)
        acc = tl.sum(accs * shares[:, None], 0, keep_dims=True)
    return top, total, acc


@triton.jit
def _locate(
    seq: int, tile: int, heads: int, row: tl.tensor, query_start_ptr: tl.tensor,
    seq_lens_ptr: tl.tensor, skipped: int, window: int, GROUP: tl.constexpr, tile_rows: int,
    CAUSAL: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Map a tile's rows to tokens and heads. `end` is 0 if this launch skips the request."""
    packed = tl.minimum(GROUP, tile_rows)
    tokens, slices = tile_rows // packed, (GROUP + packed - 1) // packed
    kv_head, member = heads // slices, heads % slices * packed + row % packed
    first_token = tl.load(query_start_ptr + seq)
    count = tl.load(query_start_ptr + seq + 1) - first_token
    seq_len = tl.load(seq_lens_ptr + seq)
    offset = tile * tokens
    served = ((skipped >= 0) | (count <= tokens)) & (offset < count)

    first_position = seq_len - count + offset
    end = tl.where(served, tl.minimum(first_position + tokens, seq_len), 0)
    position = first_position + row // packed
    live = (position < end) & (member < GROUP)
    if not CAUSAL:  # the window reaches ahead too; positions are negative if queries outnumber keys
        end = tl.where(served, tl.minimum(first_position + tokens - 1 + window, seq_len), 0)
        live = (end > 0) & (row // packed < tl.minimum(count - offset, tokens)) & (member < GROUP)
    token = (first_token + offset + row // packed).to(tl.int64)
    return kv_head, token, kv_head * GROUP + member, live, position, first_position, end


@triton.jit
def _segments(
    begin: int, end: int, splits: int, keys: int, SEGMENT: tl.constexpr
) -> tuple[int, int, int]:
    """Return the first segment's start, the segment length and the number of segments."""
    if SEGMENT:
        origin, length = begin // SEGMENT * SEGMENT, SEGMENT
    else:
        origin = begin // keys * keys
        length = tl.maximum((end - origin + splits * keys - 1) // (splits * keys), 1) * keys
    return origin, length, (end - origin + length - 1) // length


@triton.jit
def _empty(ROWS: tl.constexpr, WIDTH: tl.constexpr) -> tuple[tl.tensor, ...]:
    top = tl.full((ROWS,), _LOWEST, tl.float32)
    return top, tl.full((ROWS,), 0, tl.float32), tl.full((ROWS, WIDTH), 0, tl.float32)


@triton.jit
def _fold(
    top: tl.tensor, total: tl.tensor, acc: tl.tensor,
    part_top: tl.tensor, part_total: tl.tensor, part_acc: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Merge two online softmax states. A fully masked segment leaves a row bit-identical."""
    new_top = tl.maximum(top, part_top)
    old, new = tl.exp2(top - new_top), tl.exp2(part_top - new_top)
    return new_top, total * old + part_total * new, acc * old[:, None] + part_acc * new[:, None]


@triton.jit
def _with_sink(
    top: tl.tensor, total: tl.tensor, acc: tl.tensor, sink: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Merge a key whose value is zero. Only the program that writes a row's output does so."""
    return _fold(top, total, acc, sink * _LOG2_E, tl.zeros_like(total) + 1, tl.zeros_like(acc))


@triton.jit
def _normalised(total: tl.tensor, acc: tl.tensor) -> tl.tensor:
    return acc * (1 / tl.where(total == 0, 1.0, total))[:, None]  # padding rows sum to 0
