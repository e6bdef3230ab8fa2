"""Launches csrc/cuda/paged_attention.cu: picks the variant, the grid and the arguments."""

from __future__ import annotations

import ctypes
import functools
from typing import NamedTuple

import torch
from torch import Tensor

from minivllm.kernels.cuda.nvrtc import Binary, Module, compile_source
from minivllm.kernels.triton.op import cdiv, op

KERNELS = ("decode_single_pass", "decode_partitioned", "merge_partitions")
_THREADS = 128
_MAX_HEADS_PER_BLOCK = 8  # each query head takes about 20 registers per thread
_BLOCKS_PER_SM = 8  # target grid size: about twice the thread blocks that an SM runs at once
_MIN_PARTITION = 128  # the fewest keys in a split-KV partition
_MAX_PARTITIONS = 64
_NO_WINDOW = 1 << 30
_FORMATS = {
    torch.float32: "Float32",
    torch.float16: "Float16",
    torch.bfloat16: "BFloat16",
    torch.float8_e4m3fn: "Float8E4M3",
    torch.float8_e5m2: "Float8E5M2",
}


class Variant(NamedTuple):
    """The kernel's compile-time parameters. None of them depends on the batch."""

    dtype: torch.dtype
    kv_dtype: torch.dtype
    head_dim: int
    group_size: int  # query heads per KV head
    block_size: int
    has_soft_cap: bool

    @property
    def heads_per_block(self) -> int:
        return max(n for n in range(1, _MAX_HEADS_PER_BLOCK + 1) if self.group_size % n == 0)

    def compile(self, capability: int) -> Binary:
        defines = {
            "QUERY_FORMAT": _FORMATS[self.dtype],
            "CACHE_FORMAT": _FORMATS[self.kv_dtype],
            "HEAD_DIM": self.head_dim,
            "BLOCK_SIZE": self.block_size,
            "HEADS": self.heads_per_block,
            "THREADS": _THREADS,
            "MIN_PARTITION": _MIN_PARTITION,
            "SOFT_CAP": int(self.has_soft_cap),
        }
        return compile_source("paged_attention.cu", defines, capability)


class _Arguments(ctypes.Structure):
    """Mirrors `struct Arguments` of paged_attention.cu, field for field."""

    _fields_ = [
        (name, kind)
        for kind, names in (
            (ctypes.c_void_p, "out q cache query_start seq_lens slots block_table"),
            (ctypes.c_void_p, "partial_out partial_lse"),
            (ctypes.c_int64, "q_token_stride q_head_stride block_stride table_stride"),
            (ctypes.c_int32, "num_heads num_kv_heads num_partitions window"),
            (ctypes.c_float, "scale soft_cap"),
        )
        for name in names.split()
    ]


@functools.cache
def load(variant: Variant, capability: int, device: torch.device) -> Module:
    return Module(variant.compile(capability).cubin, KERNELS, device)


@op("out")
def cuda_paged_attention(
    out: Tensor,
    q: Tensor,
    cache: Tensor,
    block_table: Tensor,
    query_start: Tensor,
    seq_lens: Tensor,
    slots: Tensor,
    scale: float,
    window: int,
    soft_cap: float,
    capability: int,
    num_sms: int,
) -> None:
    """Decode attention, for one token per request. A window or soft_cap of 0 is disabled."""
    _, num_heads, head_dim = q.shape
    _, _, block_size, num_kv_heads, _ = cache.shape
    num_seqs, window = len(seq_lens), min(window or _NO_WINDOW, _NO_WINDOW)
    group_size = num_heads // num_kv_heads
    variant = Variant(q.dtype, cache.dtype, head_dim, group_size, block_size, soft_cap != 0)
    module = load(variant, capability, q.device)

    head_blocks = num_heads // variant.heads_per_block
    longest = min(window, block_table.shape[1] * block_size)
    partitions = min(
        cdiv(_BLOCKS_PER_SM * num_sms, head_blocks * num_seqs),
        cdiv(longest, _MIN_PARTITION),
        _MAX_PARTITIONS,
    )
    arguments = _Arguments(
        out=out.data_ptr(),
        q=q.data_ptr(),
        cache=cache.data_ptr(),
        query_start=query_start.data_ptr(),
        seq_lens=seq_lens.data_ptr(),
        slots=slots.data_ptr(),
        block_table=block_table.data_ptr(),
        q_token_stride=q.stride(0),
        q_head_stride=q.stride(1),
        block_stride=cache.stride(0),
        table_stride=block_table.stride(0),
        num_heads=num_heads,
        num_kv_heads=num_kv_heads,
        num_partitions=partitions,
        window=window,
        scale=scale,
        soft_cap=soft_cap,
    )
    if partitions == 1:
        module.launch("decode_single_pass", (head_blocks, num_seqs, 1), _THREADS, arguments)
        return
    # Safe to free on return: torch's allocator reuses memory only for later work on this stream.
    partial_out = q.new_empty((num_seqs, num_heads, partitions, head_dim), dtype=torch.float32)
    partial_lse = q.new_empty((num_seqs, num_heads, partitions), dtype=torch.float32)
    arguments.partial_out, arguments.partial_lse = partial_out.data_ptr(), partial_lse.data_ptr()
    module.launch("decode_partitioned", (head_blocks, num_seqs, partitions), _THREADS, arguments)
    module.launch("merge_partitions", (num_heads, num_seqs, 1), _THREADS, arguments)
