"""FlashInferKernels: the Triton backend, with causal attention from the FlashInfer library.

FlashInfer works in two calls. `plan` runs on the host once per step: it divides the step's keys
among thread blocks, and queues a copy of that schedule. `run` launches the kernel for one layer,
and can be captured in a graph. Whatever has no plan runs on the Triton kernel.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.torch_version import TorchVersion

from minivllm.kernels.step_layout import StepLayout
from minivllm.kernels.transfer import Transfer
from minivllm.kernels.triton.backend import TritonKernels, backend_refusal
from minivllm.kernels.triton.op import cdiv
from minivllm.kernels.types import (
    AttentionHook,
    AttentionPlanner,
    AttentionSpec,
    ForwardBatch,
    KVCache,
)

HEAD_DIMS = (64, 128, 256)
# Earlier ones are unchecked. They may need a larger workspace, or let `plan` overwrite a pinned
# schedule that the GPU has yet to copy. This one takes turns on two, each guarded by an event.
_OLDEST_VERSION = "0.7.8"
_refusal = functools.partial(backend_refusal, "flashinfer")
_LONGEST_TILE = 128  # the most (token, query head) rows that a thread block takes

_Kind = tuple[int, AttentionSpec]  # layers with the same KV group and spec share a plan


class FlashInferKernels(TritonKernels):
    name = "triton, with FlashInfer"
    cascades = False
    pads_mixed_steps = False  # a mixed step's plan chooses its tile and its grid
    plans_on_host = True

    def _check_options(self) -> None:
        if self.dtype not in (torch.float16, torch.bfloat16):
            raise _refusal("computes only in float16 and bfloat16", "Pass --dtype bfloat16")
        if self.batch_invariant:
            raise _refusal("is not batch-invariant", "Leave out --batch-invariant")
        _check_package()
        _check_device(self.device)

    def check_attention(self, spec: AttentionSpec, block_size: int) -> None:
        super().check_attention(spec, block_size)
        if not spec.is_causal:
            return
        if lacks := spec.special_feature:
            raise _refusal(f"has no {lacks}, which this model needs")
        if spec.head_dim not in HEAD_DIMS:
            raise _refusal(f"supports head sizes {HEAD_DIMS}, and the model's is {spec.head_dim}")

    def decode_len(self, spec: AttentionSpec) -> int:
        return 1

    def attention_planner(
        self,
        layers: Iterable[tuple[int, AttentionSpec]],
        block_tables: NDArray[np.int32],
        block_size: int,
        largest_graph: int,
        transfer: Transfer,
    ) -> AttentionPlanner | None:
        kinds = list(dict.fromkeys(kind for kind in layers if kind[1].is_causal))
        if not kinds:
            return None
        return _Planner(self, kinds, block_tables, block_size, largest_graph, transfer).plan


class _Planner:
    """Holds a wrapper for each kind of layer and decode graph, and one for all other steps."""

    def __init__(
        self,
        kernels: FlashInferKernels,
        kinds: list[_Kind],
        block_tables: NDArray[np.int32],
        block_size: int,
        largest_graph: int,
        transfer: Transfer,
    ) -> None:
        import flashinfer

        self._kernels, self._transfer = kernels, transfer
        self._tables, self._block_size = block_tables, block_size
        size = max(_workspace_bytes(spec, largest_graph, kernels.gpu.num_sms) for _, spec in kinds)
        self._workspace = torch.zeros(size, dtype=torch.uint8, device=kernels.device)
        # "fa2" runs on every GPU, and its grid in a graph depends only on the batch size.
        self._new_wrapper = functools.partial(
            flashinfer.BatchPrefillWithPagedKVCacheWrapper, self._workspace, "NHD", backend="fa2"
        )
        self._wrappers: dict[int | None, dict[_Kind, Any]] = {
            None: {kind: self._new_wrapper() for kind in kinds}
        }
        # Every replay follows its own plan, so the graphs of all sizes can share these buffers:
        # query offsets, page offsets, pages, last pages' lengths, and FlashInfer's schedule.
        most, width = largest_graph, block_tables.shape[2]
        schedule = 16 * (most + 2 * kernels.gpu.num_sms) + 1024
        sizes = most + 1, most + 1, most * width, most, schedule
        self._buffers = {kind: [transfer.zeros((n,)) for n in sizes] for kind in kinds}

    def plan(self, layout: StepLayout | None, graph_size: int | None) -> AttentionHook:
        if graph_size:
            # A padding request has one query, and one key in a block that exists.
            query_start = np.arange(graph_size + 1, dtype=np.int32)
            slots, seq_lens = np.zeros(graph_size, np.int32), np.ones(graph_size, np.int32)
            if layout:
                count = len(layout.slots)
                slots[:count], seq_lens[:count] = layout.slots, layout.seq_lens
            if graph_size not in self._wrappers:
                self._wrappers[graph_size] = self._graph_wrappers(graph_size)
        else:
            assert layout
            query_start, slots, seq_lens = layout.query_start, layout.slots, layout.seq_lens
        wrappers, stage = self._wrappers[graph_size], self._transfer.stage
        for (group, spec), wrapper in wrappers.items():
            offsets, pages, last_lens = _visible_pages(
                self._tables[group], slots, query_start, seq_lens, spec.window, self._block_size
            )
            # `plan` reads the offsets and lengths on the host, so it would wait for them if they
            # were on the device. The pages it only copies, and it waits unless they are there.
            wrapper.plan(
                stage(query_start),
                stage(offsets),
                self._transfer.upload(pages),
                stage(last_lens),
                num_qo_heads=spec.num_heads,
                num_kv_heads=spec.num_kv_heads,
                head_dim_qk=spec.head_dim,
                page_size=self._block_size,
                causal=True,
                sm_scale=spec.scale,
                window_left=spec.window - 1 if spec.window else -1,
                logits_soft_cap=spec.soft_cap,
                q_data_type=self._kernels.dtype,
                kv_data_type=self._kernels.kv_dtype,
                uniform_q_len=1 if graph_size else None,
            )
        return functools.partial(self._attend, wrappers)

    def _attend(
        self,
        wrappers: dict[_Kind, Any],
        q: Tensor,
        cache: KVCache,
        batch: ForwardBatch,
        spec: AttentionSpec,
    ) -> Tensor:
        if not spec.is_causal:
            return self._kernels.paged_attention(q, cache, batch, spec)
        out = q.new_empty(q.shape)
        # `run` takes the scales only as host numbers, which a graph would keep past a reload.
        if cache.scales is not None:
            q = q * cache.scales[0]
        wrappers[cache.group, spec].run(q, cache.data, out=out)
        return out if cache.scales is None else out.mul_(cache.scales[1])

    def _graph_wrappers(self, size: int) -> dict[_Kind, Any]:
        wrappers = {}
        for kind, (query_start, offsets, pages, last_lens, schedule) in self._buffers.items():
            wrappers[kind] = wrapper = self._new_wrapper(
                use_cuda_graph=True,
                qo_indptr_buf=query_start[: size + 1],
                paged_kv_indptr_buf=offsets[: size + 1],
                paged_kv_indices_buf=pages,
                paged_kv_last_page_len_buf=last_lens[:size],
            )
            # Or else each wrapper would keep 8 MiB on the GPU, and twice that in pinned memory.
            wrapper.reset_workspace_buffer(self._workspace, schedule.view(torch.uint8))
        return wrappers


def _visible_pages(
    table: NDArray[np.int32],
    slots: NDArray[np.int32],
    query_start: NDArray[np.int32],
    seq_lens: NDArray[np.int32],
    window: int | None,
    block_size: int,
) -> tuple[NDArray[np.int32], NDArray[np.int32], NDArray[np.int32]]:
    """The block table in FlashInfer's form: offsets [S + 1], pages, and last pages' lengths [S].

    Blocks behind the window are left out: they were freed, and a masked NaN would still spread.
    """
    lasts, last_offsets = np.divmod(seq_lens - 1, block_size)
    firsts = np.zeros_like(lasts)
    if window:
        firsts = np.maximum(seq_lens - np.diff(query_start) - window + 1, 0) // block_size
    counts = lasts + 1 - firsts
    offsets = np.zeros(len(slots) + 1, np.int32)
    np.cumsum(counts, out=offsets[1:])
    columns = np.arange(offsets[-1]) + (firsts - offsets[:-1]).repeat(counts)
    return offsets, table[slots.repeat(counts), columns], last_offsets + 1


def _workspace_bytes(spec: AttentionSpec, largest_graph: int, num_sms: int) -> int:
    """Room for split-KV's partial results: a float32 output and log-sum for each row of a tile.

    An eager step is split only up to two thread blocks per SM. A graph is always split.
    """
    group = spec.num_heads // spec.num_kv_heads
    decode_rows = 16 if group <= 16 else cdiv(group, _LONGEST_TILE) * _LONGEST_TILE
    rows = max(2 * num_sms * _LONGEST_TILE, largest_graph * spec.num_kv_heads * decode_rows)
    return (rows + spec.num_heads) * (spec.head_dim + 1) * 4 + 32  # it rounds up, and aligns


def _check_package() -> None:
    install = "Install it with `pip install 'minivllm[flashinfer]'`"
    try:
        import flashinfer
    except ImportError as error:
        raise _refusal(f"cannot import FlashInfer ({error})", install) from error
    if TorchVersion(version := flashinfer.__version__) < _OLDEST_VERSION:
        raise _refusal(f"needs FlashInfer {_OLDEST_VERSION} or later, not {version}", install)


def _check_device(device: torch.device) -> None:
    if device.type != "cuda":
        raise _refusal(f"runs only on a CUDA device, not on {device.type}")
