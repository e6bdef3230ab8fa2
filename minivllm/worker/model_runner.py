"""ModelRunner: turns a SchedulerOutput into a forward pass and sampled tokens, on any device."""

from __future__ import annotations

import abc
import time
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from minivllm.config import VllmConfig
from minivllm.kernels.reference import Kernels
from minivllm.kernels.step_layout import StepLayout
from minivllm.kernels.transfer import Transfer
from minivllm.kernels.types import ForwardBatch
from minivllm.layers.cached import RecurrentLayer, cached_layers
from minivllm.loading.build import build_model, weight_bytes
from minivllm.models.causal_lm import CausalLM
from minivllm.models.pooling import PoolingModel
from minivllm.protocol.core import EngineInfo
from minivllm.protocol.step import (
    AdmittedRequest,
    ModelRunnerOutput,
    PendingOutput,
    SchedulerOutput,
    TokenMasks,
)
from minivllm.sampling.logprobs import OutputCallback, PromptLogprobs
from minivllm.sampling.sampler import Sampler
from minivllm.worker.input_batch import InputBatch
from minivllm.worker.inputs.audio_encoder import AudioEncoder
from minivllm.worker.inputs.lora import LoRASlots
from minivllm.worker.inputs.media import MediaInputs, takes_media
from minivllm.worker.kv_cache import KVCacheLayout
from minivllm.worker.pooler import Pooler
from minivllm.worker.recurrent_states import RecurrentStates

if TYPE_CHECKING:
    from minivllm.spec_decode.drafter import Drafter

BLOCKS_PER_COPY = 16  # copying KV blocks in small batches bounds the temporary memory


class KVCacheRoom(NamedTuple):
    default: int  # the KV cache's size in bytes when the user gives none
    available: int  # the largest KV cache, in bytes, that the user may ask for
    remedy: str  # a clause for error messages that says how to get a larger KV cache
    # For a plan of several models: what this worker takes beside its cache, and what all may take.
    other_bytes: int = 0
    device_bytes: int = 0


class SlotPart(Protocol):
    """A part of the runner with state for each running request, such as the sampler."""

    def admit(self, admitted: AdmittedRequest) -> None:
        """Must overwrite all of the slot's state: after a core reset, `release` is not called."""

    def release(self, slot: int) -> None: ...


class InputPart(Protocol):
    """A part of the runner that prepares other inputs: adapters, images, audio or token types."""

    def prepare(self, step: SchedulerOutput, layout: StepLayout) -> OutputCallback | None:
        """Fill the inputs for the step. Returns a callback that reports failed requests."""


class Stepper(Protocol):
    """The runner, or a wrapper around it: the KV connector or a pipeline stage."""

    def execute_model(self, step: SchedulerOutput) -> None: ...

    def sample_tokens(self, masks: TokenMasks | None = None) -> PendingOutput: ...


class ModelRunner(abc.ABC):
    """Subclasses hold only what differs by device: memory, defaults and graphs."""

    device_name: str
    is_asynchronous: bool  # whether a kernel launch returns before its work is done
    drafter: Drafter | None = None
    adapters: LoRASlots | None = None
    states: RecurrentStates | None = None
    pooler: Pooler | None
    audio: AudioEncoder | None
    media: MediaInputs | None
    inputs: InputBatch
    kv_cache: Tensor

    def __init__(self, config: VllmConfig, kernels: Kernels, transfer: Transfer) -> None:
        self.config = config
        self.kernels = kernels
        self.transfer = transfer
        kernels.cascades &= not config.device_config.disable_cascade_attn

    @torch.inference_mode()
    def propose_drafts(self, step: SchedulerOutput) -> dict[int, list[int]]:
        """Called before `execute_model`, for every step that has room for drafts."""
        assert self.drafter
        self._begin(step)
        return self.drafter.propose(step)

    @torch.inference_mode()
    def execute_model(self, step: SchedulerOutput) -> None:
        """Apply the step's changes to the persistent batch, and launch the forward pass."""
        for slot in step.released:
            for part in self.parts:
                part.release(slot)
        for admitted in step.admitted:
            self.inputs.admit(admitted)
            for part in self.parts:
                part.admit(admitted)
        if not step.max_draft_tokens:  # or else `propose_drafts` has done it
            self._begin(step)
        if self.drafter:
            self.drafter.prepare(step)
        layout = self.inputs.prepare(step)
        self._failures = [part.prepare(step, layout) for part in self.input_parts]
        if self.media and (images := self.media.bidirectional):  # no graph holds their attention
            batch = self.inputs.batch(layout.num_tokens, len(layout.slots), layout.max_query_len)
            self.executed = layout, self.run_model(replace(batch, attention_hook=images.attend))
        else:
            self.executed = layout, self.forward(layout)
        if self.states:
            self.states.save(step.state_saves)

    def _begin(self, step: SchedulerOutput) -> None:
        """What must be done once, before the step's first pass of the draft or the target."""
        self.inputs.add_blocks(step.new_blocks)
        if self.drafter:
            self.drafter.acceptance.begin(step)
        # Cached blocks are read before any write, as the step may have evicted and reused them.
        if self.states:
            self.states.restore(step.state_restores)
        for start in range(0, len(step.block_copies), BLOCKS_PER_COPY):
            copies = step.block_copies[start : start + BLOCKS_PER_COPY]
            source, target = self.transfer.upload(np.array(copies).T)
            self.kv_cache[:, target] = self.kv_cache[:, source]

    @torch.inference_mode()
    def sample_tokens(self, masks: TokenMasks | None = None) -> PendingOutput:
        """Launch sampling. Calling the result waits for the device, and copies to the host."""
        layout, hidden = self.executed
        del self.executed
        if self.drafter:
            layout = self.drafter.acceptance.true_layout(layout)
        if self.states:
            self.states.advance(layout)
        readers: list[OutputCallback] = []
        if self.kernels.ranks.is_last_stage:
            pooler = self.pooler
            readers = pooler.pool(hidden, layout) if pooler else self._sample(layout, hidden, masks)
        readers += filter(None, self._failures)

        def wait() -> ModelRunnerOutput:
            output = ModelRunnerOutput()
            for read_into in readers:
                read_into(output)
            return output

        return self.drafter.verify(layout, wait) if self.drafter else wait

    def _sample(
        self, layout: StepLayout, hidden: Tensor, masks: TokenMasks | None
    ) -> list[OutputCallback]:
        readers = self.prompt_logprobs.compute(
            self.compute_logits, hidden, layout.slots, layout.query_start, layout.seq_lens
        )
        slots, positions = layout.sample_positions()
        if len(slots):
            if len(slots) == layout.num_tokens:
                last_hidden = hidden[: len(slots)]
            else:
                last_hidden = hidden[self.transfer.upload(layout.sample_rows())]
            if share := self._logits_share(last_hidden, slots, masks):
                token_ids, sampler_readers = self.sampler.sample_share(*share, slots, positions)
            else:
                logits = self.compute_logits(last_hidden, slots)
                token_ids, sampler_readers = self.sampler.sample(logits, slots, positions, masks)
            if self.drafter:
                self.drafter.acceptance.compare(layout, token_ids)
            self.inputs.append_tokens(slots, positions, token_ids)
            readers += sampler_readers
        return readers

    def _logits_share(
        self, hidden: Tensor, slots: np.ndarray, masks: TokenMasks | None
    ) -> tuple[Tensor, int] | None:
        """A tensor-parallel rank's columns of the logits, if the sampler needs no more."""
        if not self.sampler.can_sample_shares(slots, masks):
            return None
        if self.adapters and self.adapters.are_used_by(slots):
            return None
        return self.model.compute_logits_share(hidden)

    def forward(self, layout: StepLayout) -> Tensor:
        """The hidden state of each token; rows past the step's tokens are undefined."""
        return self.eager(self.model)(layout)

    def run_model(self, batch: ForwardBatch) -> Tensor:
        """The forward pass without a graph."""
        return self.model(batch)

    def eager(self, forward: Callable[[ForwardBatch], Tensor]) -> Callable[[StepLayout], Tensor]:
        batch = self.inputs.batch
        return lambda step: forward(batch(step.num_tokens, len(step.slots), step.max_query_len))

    @abc.abstractmethod
    def graphed(self, forward: Callable[[ForwardBatch], Tensor]) -> Callable[[StepLayout], Tensor]:
        """Like `eager`, but it replays a captured graph. This is for draft models."""

    def start_timer(self) -> Callable[[], Callable[[], float]]:
        """Calling the result stops the timer. Calling that result gives the seconds."""
        started = time.perf_counter()

        def stop() -> Callable[[], float]:
            seconds = time.perf_counter() - started
            return lambda: seconds

        return stop

    def compute_logits(self, hidden: Tensor, slots: np.ndarray | int) -> Tensor:
        """`slots` has the slot of each row's request, or one slot for all rows."""
        if self.adapters:
            return self.adapters.compute_logits(self.model, hidden, slots)
        return self.model.compute_logits(hidden)

    # The start-up methods follow, in the order in which they are called.

    def count_weight_bytes(self) -> int:
        size = weight_bytes(self.config.model_config, self.kernels)
        speculation = self.config.speculative_config
        if speculation and (draft := speculation.draft_model_config):
            size += weight_bytes(draft, self.kernels)
        return size

    @abc.abstractmethod
    def check_room_for_weights(self, weight_bytes: int) -> None: ...

    def build_model(self) -> CausalLM:
        return build_model(self.config.model_config, self.kernels)

    def set_model(self, model: CausalLM) -> None:
        """Called before the weights load, so that a model that cannot be served fails early."""
        self.model = model
        if self.config.speculative_config:
            from minivllm.spec_decode.drafter import Drafter

            self.drafter = Drafter(self)
        proposer = self.drafter.proposer if self.drafter else None
        cached = cached_layers(nn.ModuleList([model, *(proposer.kv_modules if proposer else ())]))
        self.kv_layout = KVCacheLayout(cached, self.kernels, self.config.cache_config.block_size)
        spec = self.kv_layout.spec
        self.kv_cache_spec = proposer.plan_kv_cache(spec) if proposer else spec
        if recurrent := [layer for layer in cached if isinstance(layer, RecurrentLayer)]:
            speculation = self.config.speculative_config
            sizes = spec.bytes_per_block, speculation.num_speculative_tokens if speculation else 0
            self.states = RecurrentStates(recurrent, self.kernels, self.transfer, *sizes)
        self._takes_media = takes_media(self.config, model)
        if self.config.lora_config:
            self.adapters = LoRASlots(self.config, model, self.kernels, self.transfer)

    @abc.abstractmethod
    def default_batch_limits(self) -> tuple[int, int]:
        """The default max_num_seqs and max_num_batched_tokens."""

    @abc.abstractmethod
    def kv_cache_room(self, max_num_seqs: int, step_tokens: int, one_request: int) -> KVCacheRoom:
        """`one_request` is the bytes of KV for a request of full length, and of a few states."""

    @torch.inference_mode()
    def initialize(self, info: EngineInfo) -> None:
        """Allocate the KV cache and the input buffers, at fixed addresses for graph replay."""
        self.info = info
        self.model.set_max_length(info.max_model_len)
        self.kv_cache = self.kv_layout.allocate(info.num_blocks)
        if self.states:
            self.states.allocate(info, self.kv_cache)
        self.inputs = InputBatch(info, self.kv_cache_spec, self.kernels, self.transfer)
        if not self.kernels.ranks.is_first_stage:
            shape = (
                info.max_num_batched_tokens,
                self.model.num_streams * self.model.shape.hidden_size,
            )
            self.inputs.stream = torch.zeros(shape, dtype=torch.float32, device=self.kernels.device)
        self._make_parts(info)

    def _make_parts(self, info: EngineInfo) -> None:
        model, spec, transfer = self.model, self.kv_cache_spec, self.transfer
        self.sampler = Sampler(self.config, self.kernels, transfer, self.inputs.history)
        self.prompt_logprobs = PromptLogprobs(self.kernels, transfer, self.inputs.history)
        self.audio = self.pooler = self.media = None
        if spec.cross_tokens:
            self.audio = AudioEncoder(model, spec, info.max_num_seqs, transfer)
        if self.adapters:
            token_ids = self.inputs.batch(info.max_num_batched_tokens, 1, 1).token_ids
            self.adapters.allocate(info, token_ids, is_asynchronous=self.is_asynchronous)
        if self._takes_media:
            self.media = MediaInputs(
                model, self.kernels, transfer, self.inputs, info, self.adapters
            )
        if self.drafter:
            self.drafter.initialize()
        self.parts: list[SlotPart] = [self.sampler, self.prompt_logprobs]
        if isinstance(model, PoolingModel):
            self.pooler = Pooler(model, info, transfer, self.adapters)
            self.parts = [self.pooler]
        self.parts += [part for part in (self.media, self.drafter) if part]
        present = (self.states, self.audio, self.adapters, self.media, self.pooler)
        self.input_parts: list[InputPart] = [part for part in present if part]

    @abc.abstractmethod
    def capture_graphs(self) -> None: ...

    @abc.abstractmethod
    def release_graphs(self) -> None:
        """For sleep mode. Also returns the memory of freed tensors to the system."""

    def shutdown(self) -> None:
        vars(self).clear()
