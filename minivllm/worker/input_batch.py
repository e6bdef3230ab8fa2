"""InputBatch: each slot's tokens and block tables, and the model's inputs built from them.

This is the persistent batch. The host knows every token's position, but the newest token ids stay
on the device, so building a step never waits for the previous step. If that step checks drafts, the
device also adds to the positions the number that it accepts.
"""

from __future__ import annotations

import itertools

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from minivllm.kernels.reference import Kernels
from minivllm.kernels.step_layout import StepLayout
from minivllm.kernels.transfer import Transfer
from minivllm.kernels.types import ForwardBatch
from minivllm.protocol.cache import KVCacheSpec
from minivllm.protocol.core import EngineInfo
from minivllm.protocol.step import AdmittedRequest, SchedulerOutput


class InputBatch:
    embeds: Tensor | None = None  # MediaInputs allocates and fills the input embeddings
    stream: Tensor | None = None  # float32: the hidden states from the previous pipeline stage

    def __init__(
        self, info: EngineInfo, spec: KVCacheSpec, kernels: Kernels, transfer: Transfer
    ) -> None:
        self._kernels, self._transfer = kernels, transfer
        self._block_size = spec.block_size
        groups, seqs, tokens = len(spec.kv_groups), info.max_num_seqs, info.max_num_batched_tokens
        table_shape = (groups, seqs, -(-info.max_model_len // spec.block_size))
        self.history = transfer.zeros((seqs, info.max_model_len))  # each slot's prompt and output
        self._flat_history = self.history.view(-1)
        self.accepted = transfer.zeros((seqs,))  # each slot's accepted drafts in the last check
        self._block_tables = transfer.zeros(table_shape)
        self.host_block_tables = np.zeros(table_shape, np.int32)
        self._token_ids = transfer.zeros((tokens,))

        # The per-step index arrays share one buffer, so that one copy uploads them all.
        self._splits = np.cumsum([seqs + 1, seqs, seqs, tokens, tokens * groups])
        self._host_buffer = np.zeros(self._splits[-1], np.int32)
        self._buffer = transfer.zeros(self._host_buffer.shape)
        self._host_fields = np.split(self._host_buffer, self._splits[:-1])
        self._fields = self._buffer.tensor_split(self._splits[:-1].tolist())
        self._num_groups = groups
        self.clear()

    def clear(self) -> None:
        """Reset the inputs to padding, on which a graph can be captured safely."""
        self._host_buffer[:] = 0
        self._host_fields[-1][:] = -1
        self._transfer.write(self._buffer, self._host_buffer)

    def admit(self, admitted: AdmittedRequest) -> None:
        token_ids = np.array(admitted.token_ids, np.int32)
        self._transfer.write(self.history[admitted.slot, : len(token_ids)], token_ids)

    def prepare(self, step: SchedulerOutput, shift: int = 0) -> StepLayout:
        """Fill the model's inputs. The rest of each buffer is set to valid padding.

        Position p gets the token at p + shift, as a draft head needs.
        """
        slots = np.array(step.slots, np.int32)
        starts = np.array(step.num_computed_tokens, np.int32)
        num_seqs, num_tokens = len(slots), sum(step.num_new_tokens)
        if num_tokens == num_seqs:  # most steps only decode
            query_start = np.arange(num_seqs + 1, dtype=np.int32)
            token_slots, positions, seq_lens, max_query_len = slots, starts, starts + 1, 1
        else:
            counts = np.array(step.num_new_tokens, np.int32)
            query_start = np.zeros(num_seqs + 1, np.int32)
            np.cumsum(counts, out=query_start[1:])
            token_slots, seq_lens = slots.repeat(counts), starts + counts
            positions = np.arange(num_tokens) + (starts - query_start[:-1]).repeat(counts)
            max_query_len = max(step.num_new_tokens)
        index, offset = np.divmod(positions, self._block_size)
        slot_mapping = self.host_block_tables[:, token_slots, index] * self._block_size + offset

        *fields, host_mapping = self._host_fields
        contents = (query_start, seq_lens, slots, positions)
        for field, content, padding in zip(fields, contents, (num_tokens, 0, 0, 0), strict=True):
            field[: len(content)] = content
            field[len(content) :] = padding
        host_mapping[:] = -1
        host_mapping.reshape(self._num_groups, -1)[:, :num_tokens] = slot_mapping
        self._transfer.write(self._buffer, self._host_buffer)
        places = self._places(token_slots, positions + shift)
        torch.index_select(self._flat_history, 0, places, out=self._token_ids[:num_tokens])
        samples = np.frombuffer(bytes(step.samples), np.bool_)
        drafts = offsets = None
        if step.drafts:
            drafts = np.array([len(step.drafts.get(slot, ())) for slot in step.slots], np.int32)
        if step.drafts_in_flight:
            batch = self.batch(num_tokens, num_seqs, max_query_len)
            offsets = self._kernels.skip_accepted(batch, self.accepted, self._block_size, shift)
        sizes = num_tokens, max_query_len
        return StepLayout(slots, query_start, seq_lens, samples, *sizes, drafts, offsets)

    def batch(self, num_tokens: int, num_seqs: int, max_query_len: int) -> ForwardBatch:
        """Views of the inputs. Sizes above the step's own give a padded batch."""
        query_start, seq_lens, slots, positions, slot_mapping = self._fields
        return ForwardBatch(
            token_ids=self._token_ids[:num_tokens],
            positions=positions[:num_tokens],
            query_start=query_start[: num_seqs + 1],
            seq_lens=seq_lens[:num_seqs],
            slots=slots[:num_seqs],
            block_tables=self._block_tables,
            slot_mapping=slot_mapping.view(self._num_groups, -1)[:, :num_tokens],
            max_query_len=max_query_len,
            embeds=None if self.embeds is None else self.embeds[:num_tokens],
            history=self.history,
            stream=None if self.stream is None else self.stream[:num_tokens],
        )

    def append_tokens(
        self,
        slots: NDArray[np.int32],
        positions: NDArray[np.int32],
        token_ids: Tensor,
        offsets: Tensor | None = None,
    ) -> None:
        places = self._places(slots, positions, offsets)
        # A failed sample (-1) may be fed to one more step before the scheduler ends the request.
        self._flat_history.index_copy_(0, places, token_ids.clamp(min=0))

    def read_tokens(
        self, slots: NDArray[np.int32], positions: NDArray[np.int32], offsets: Tensor | None
    ) -> list[int]:
        """This waits for all that the device has queued."""
        token_ids = self._flat_history[self._places(slots, positions, offsets)]
        return self._transfer.download(token_ids)()[0]

    def _places(
        self,
        slots: NDArray[np.int32],
        positions: NDArray[np.integer],
        offsets: Tensor | None = None,
    ) -> Tensor:
        places = self._transfer.upload(slots.astype(np.int64) * self.history.shape[1] + positions)
        return places if offsets is None else places.add_(offsets)

    def add_blocks(self, new_blocks: list[tuple[int, int, int, int]]) -> None:
        if not new_blocks:
            return
        flat = np.fromiter(itertools.chain.from_iterable(new_blocks), np.int32)
        slots, groups, indices, blocks = flat.reshape(-1, 4).T
        self.host_block_tables[groups, slots, indices] = blocks
        places = np.ravel_multi_index((groups, slots, indices), self.host_block_tables.shape)
        self._block_tables.view(-1).index_copy_(0, *self._transfer.upload_all(places, blocks))
