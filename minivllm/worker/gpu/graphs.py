"""StepGraphs: CUDA graphs of the forward pass, for steps padded to a few sizes."""

from __future__ import annotations

import bisect
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import Tensor

from minivllm.config import CompilationConfig, CUDAGraphMode
from minivllm.kernels.reference import Kernels
from minivllm.kernels.step_layout import StepLayout
from minivllm.kernels.types import AttentionPlanner, AttentionSpec, ForwardBatch, KVCache
from minivllm.worker.gpu.cascade import Cascade
from minivllm.worker.gpu.cuda_device import CudaDevice
from minivllm.worker.input_batch import InputBatch
from minivllm.worker.inputs.lora import LoRASlots

Replay = Callable[[], None]


@dataclass(frozen=True)
class GraphSizes:
    """Capture sizes in tokens, ascending. A step is padded to the next, or else runs eagerly."""

    decode: list[int]  # the sizes of full graphs, for steps of up to `decode_len` tokens a request
    mixed: list[int]  # the sizes of graphs for steps with prefills or longer drafts
    is_piecewise: bool  # whether attention runs eagerly between the pieces of a mixed graph
    decode_len: int = 1  # more lets decode graphs check drafts, without launching prefill kernels

    @classmethod
    def plan(
        cls, config: CompilationConfig, max_num_seqs: int, step_tokens: int, decode_len: int = 1
    ) -> GraphSizes:
        mode = config.cudagraph_mode or CUDAGraphMode.FULL_AND_PIECEWISE
        sizes = config.cudagraph_capture_sizes
        # Beyond a few hundred tokens, the GPU's work hides Python's launch overhead.
        limit = config.max_cudagraph_capture_size or max(sizes or [512, max_num_seqs])
        limit = min(limit, step_tokens)
        if not sizes:
            sizes = [1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, 512, 32)]
            sizes += [*range(512, limit, 64), limit]
        mixed = sorted({min(size, limit) for size in sizes})
        decode = sorted({min(size, max_num_seqs * decode_len) for size in mixed})
        return cls(
            decode=decode if "FULL" in mode.name else [],
            mixed=[] if mode in (CUDAGraphMode.NONE, CUDAGraphMode.FULL_DECODE_ONLY) else mixed,
            is_piecewise=mode is not CUDAGraphMode.FULL,
            decode_len=decode_len,
        )

    @property
    def largest(self) -> int:
        return max(self.decode + self.mixed, default=0)

    def by_kind(self, cascade: Cascade | None) -> dict[tuple[bool, bool], list[int]]:
        """The sizes to capture, by whether the step only decodes and whether its graph cascades."""
        sizes = {(True, False): self.decode, (False, False): self.mixed}
        if cascade:
            sizes[True, True] = cascade.graph_sizes(self.decode)
            if not self.is_piecewise:  # or else attention is not in the graph
                sizes[False, True] = cascade.graph_sizes(self.mixed)
        return sizes


class _Key(NamedTuple):
    size: int
    is_decode: bool
    cascades: bool
    has_lora: bool


@dataclass(frozen=True)
class _Piece:
    """A graph, and the attention that follows it."""

    replay: Replay
    q: Tensor
    out: Tensor
    cache: KVCache
    spec: AttentionSpec
    own: ForwardBatch | None  # cross attention has its own sequence lengths and block tables


class StepGraphs:
    """A tensor that outlives its graph is copied to a buffer that all capture sizes share.

    So the graphs' memory pool is only as large as the largest graph needs. The LM head is not
    captured: it is launched while the graph still runs, and only for the unpadded rows.
    """

    def __init__(
        self,
        gpu: CudaDevice,
        kernels: Kernels,
        inputs: InputBatch,
        sizes: GraphSizes,
        forward: Callable[[ForwardBatch], Tensor],
        cascade: Cascade | None = None,
        adapters: LoRASlots | None = None,
        plan_attention: AttentionPlanner | None = None,
    ) -> None:
        self._gpu, self._kernels, self._inputs, self._sizes = gpu, kernels, inputs, sizes
        self._buffers: dict[tuple[object, ...], Tensor] = {}
        self._graphs: dict[_Key, tuple[list[_Piece], Replay, Tensor]] = {}
        self._cascade, self._adapters, self._plan_attention = cascade, adapters, plan_attention
        self._sizes_by_kind = sizes.by_kind(cascade)
        wanted = [
            _Key(size, *kind, has_lora)
            for kind, own_sizes in self._sizes_by_kind.items()
            for size in own_sizes
            for has_lora in (adapters.variants if adapters else [False])
        ]
        with gpu.capturing():
            for key in sorted(wanted, reverse=True):  # smaller graphs reuse the larger ones' memory
                if adapters:
                    adapters.attach(key.has_lora)
                num_seqs = min(key.size, len(inputs.history))
                longest = min(sizes.decode_len, key.size) if key.is_decode else key.size
                batch = inputs.batch(key.size, num_seqs, longest)
                batch = cascade.attach(batch) if cascade and key.cascades else batch
                if plan_attention and key.is_decode:
                    batch = replace(batch, attention_hook=plan_attention(None, key.size))
                is_piecewise = sizes.is_piecewise and not key.is_decode
                self._graphs[key] = self._capture(forward, batch, is_piecewise)

    def __len__(self) -> int:
        return len(self._graphs)

    def replay(self, layout: StepLayout) -> Tensor | None:
        """The hidden states, valid until the next replay. None if no graph holds the step."""
        count = layout.num_tokens
        is_short = layout.max_query_len <= self._sizes.decode_len
        is_decode = is_short and count <= max(self._sizes.decode[-1:] or [0])
        cascade = self._cascade if self._cascade and self._cascade.is_on else None
        cascades = bool(cascade) and (is_decode, True) in self._sizes_by_kind
        sizes = self._sizes_by_kind[is_decode, cascades]
        index = bisect.bisect_left(sizes, count)
        if index == len(sizes):
            return None
        has_lora = self._adapters is not None and self._adapters.is_attached
        pieces, replay_rest, hidden = self._graphs[
            _Key(sizes[index], is_decode, cascades, has_lora)
        ]
        if self._plan_attention and is_decode:
            self._plan_attention(layout, sizes[index])
        if pieces:
            batch = self._inputs.batch(count, len(layout.slots), layout.max_query_len)
            batch = cascade.attach(batch) if cascade else batch
            plan = self._plan_attention
            attend = plan(layout, None) if plan else self._kernels.paged_attention
            for piece in pieces:
                piece.replay()
                seen = batch
                if own := piece.own:
                    lengths = own.seq_lens[: len(layout.slots)]
                    seen = replace(batch, seq_lens=lengths, block_tables=own.block_tables)
                piece.out[:count].copy_(attend(piece.q[:count], piece.cache, seen, piece.spec))
        replay_rest()
        return hidden

    def _capture(
        self, forward: Callable[[ForwardBatch], Tensor], batch: ForwardBatch, is_piecewise: bool
    ) -> tuple[list[_Piece], Replay, Tensor]:
        gpu, attend = self._gpu, self._kernels.paged_attention
        pieces: list[_Piece] = []
        tables = batch.block_tables

        def warm_up(q: Tensor, cache: KVCache, batch: ForwardBatch, spec: AttentionSpec) -> Tensor:
            self._buffer("q", q), self._buffer("out", q[..., : spec.value_dim])
            return attend(q, cache, batch, spec)

        def cut(q: Tensor, cache: KVCache, batch: ForwardBatch, spec: AttentionSpec) -> Tensor:
            q, out = self._buffer("q", q).copy_(q), self._buffer("out", q[..., : spec.value_dim])
            own = None if batch.block_tables is tables else batch
            pieces.append(_Piece(gpu.end_graph(), q, out, cache, spec, own))
            gpu.begin_graph()
            return out

        # A warm-up run compiles kernels and allocates buffers outside of any graph.
        first = replace(batch, attention_hook=warm_up) if is_piecewise else batch
        hidden = self._buffer("hidden", forward(first))
        gpu.begin_graph()
        hidden.copy_(forward(replace(batch, attention_hook=cut) if is_piecewise else batch))
        return pieces, gpu.end_graph(), hidden

    def _buffer(self, role: str, like: Tensor) -> Tensor:
        key = (role, like.dtype, *like.shape[1:])
        if key not in self._buffers:
            self._buffers[key] = like.new_zeros(self._sizes.largest, *like.shape[1:])
        return self._buffers[key][: len(like)]
