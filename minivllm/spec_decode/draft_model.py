"""Proposers that run a draft model on the target's slots, block tables and input buffers."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any, cast

import numpy as np
from torch import Tensor, nn
from torch.nn import functional

from minivllm.kernels.step_layout import StepLayout
from minivllm.kernels.types import ForwardBatch
from minivllm.layers.attention import Attention
from minivllm.layers.cached import cached_layers
from minivllm.layers.linear import Linear
from minivllm.loading.build import build_model
from minivllm.loading.loader import load_weights
from minivllm.loading.weight_cache import CachedWeights
from minivllm.protocol.cache import FULL, RECURRENT, KVCacheSpec
from minivllm.protocol.errors import ConfigError
from minivllm.protocol.step import AdmittedRequest, SchedulerOutput
from minivllm.sampling.sampler import Offsets
from minivllm.spec_decode.proposer import PENDING, Draft, Proposer
from minivllm.spec_decode.runner import Runner

# A draft KV backlog of more tokens than this runs alone, so a shared prefix is computed once.
SHORT_BACKLOG = 16
_NO_TAG = 0  # for KV whose tokens or positions the host does not know yet


class ModelProposer(Proposer):
    """Base class of the proposers that have their own weights."""

    def __init__(self, runner: Runner, **fields: Any) -> None:
        super().__init__(runner)
        self.is_on_device = runner.is_asynchronous
        config = self.config.draft_model_config
        assert config is not None
        self.model_config = replace(config, hf_fields=config.hf_fields | fields)
        self.model = build_model(self.model_config, runner.kernels)
        # Compare unsharded sizes: shards may be uneven, and all ranks must draft alike.
        copies = runner.kernels.ranks.tp_size if config.is_replicated else 1
        self.relative_cost = copies * num_weights(self.model) / num_weights(runner.model)

    def load_weights(self) -> None:
        model, config, runner = self.model, self.model_config, self.runner
        self._cached = CachedWeights.create(model, config, runner.kernels, runner.config)
        if self._cached:
            self._cached.load()
        else:
            load_weights(model, config)

    def flush_weights(self) -> None:
        if self._cached:
            self._cached.flush()

    def capture_graphs(self) -> None:
        is_eager = self.config.enforce_eager or not self.model.is_capturable
        self._forward = (self.runner.eager if is_eager else self.runner.graphed)(self._run_model)

    def sleep(self) -> tuple[list[Tensor], list[Tensor]]:
        self._forward = self.runner.eager(self._run_model)
        return [m.matrix.data for m in self.model.modules() if isinstance(m, Linear)], []

    def _run_model(self, batch: ForwardBatch) -> Tensor:
        return self.model(replace(batch, embeds=None))  # input embeddings fit only the target model

    def prepare(
        self, drafts: list[Draft], starts: list[int], counts: list[int], shift: int = 0
    ) -> StepLayout:
        """Fill the inputs for a pass over `counts` tokens of each draft, from `starts` on."""
        step = SchedulerOutput(num_computed_tokens=starts, num_new_tokens=counts)
        step.slots = [draft.slot for draft in drafts]
        step.drafts_in_flight = {d.slot: d.drafts_in_flight for d in drafts if d.drafts_in_flight}
        return self.runner.inputs.prepare(step, shift)

    def sample_next(self, drafts: list[Draft], layout: StepLayout, logits: Tensor) -> None:
        """Sample one token per draft from its row of `logits`, and append it to the history too.

        The target samples that position with the same parameters and Gumbel noise, so the
        acceptance rate is about the same at any temperature. On a GPU the token stays pending: the
        next pass reads it from the history, so the host launches that pass without waiting.
        """
        runner, slots = self.runner, layout.slots
        if extra := runner.model.shape.vocab_size - logits.shape[1]:
            logits = functional.pad(logits, (0, extra), value=-math.inf).contiguous()
        positions = np.array([draft.end for draft in drafts], np.int32)
        offsets = None
        if layout.offsets is not None:
            offsets = Offsets(layout.offsets, max(draft.drafts_in_flight for draft in drafts))
        token_ids = runner.sampler.sample_drafts(logits, slots, positions, offsets)
        group = runner.kernels.ranks.tp_group
        if group and self.is_on_device and self.model_config.is_replicated:
            group.broadcast(token_ids, 0).wait()  # ranks must check the same, but may round apart
        runner.inputs.append_tokens(slots, positions, token_ids, layout.offsets)
        if self.is_on_device:
            for draft in drafts:
                draft.token_ids.append(PENDING)
            return
        _, logprobs, _ = runner.kernels.logprobs(logits, token_ids.clamp(min=0), 0)
        sampled = zip(drafts, token_ids.tolist(), logprobs.tolist(), strict=True)
        for draft, token_id, (logprob,) in sampled:
            draft.add(token_id, math.exp(logprob))


class DraftModelProposer(ModelProposer):
    """Drafts with a smaller model, whose KV cache mirrors the target's blocks and fills lazily.

    A position's tag, a hash of the tokens up to it, tells whether its KV is valid. So requests
    reuse cached prefixes and accepted draft tokens, and reallocating a block needs no notification.
    """

    def plan_kv_cache(self, spec: KVCacheSpec) -> KVCacheSpec:
        kernels = self.runner.kernels
        layers = cached_layers(self.model)
        if any(layer.cache_group == RECURRENT for layer in layers):
            raise ConfigError(
                f"In --speculative-config, the draft {self.model_config.model} has recurrent "
                "layers, whose state cannot be rolled back to the last accepted token. Choose a "
                "draft with attention only, or the method mtp or ngram."
            )
        self._layers = cast(list[Attention], layers)
        for each in dict.fromkeys(layer.spec for layer in self._layers):
            kernels.check_attention(each, spec.block_size)
        self._block_size = spec.block_size
        self._shape = max((m.block_shape(spec.block_size) for m in self._layers), key=math.prod)
        size = len(self._layers) * math.prod(self._shape) * kernels.kv_dtype.itemsize
        # The draft KV needs a block table with every token. Without one, group 0 becomes one.
        whole = [i for i, group in enumerate(spec.kv_groups) if group.keeps_every_token]
        groups = spec.groups if whole else (FULL, *spec.groups[1:])
        self._group = whole[0] if whole else 0
        return replace(spec, bytes_per_block=spec.bytes_per_block + size, groups=groups)

    def initialize(self) -> None:
        runner, info = self.runner, self.runner.info
        self._max_length = min(self.model_config.max_model_len, info.max_model_len)
        self.model.set_max_length(self._max_length)
        self._kv_cache = runner.kernels.new_kv_cache(
            len(self._layers), info.num_blocks, self._shape
        )
        for layer, data in zip(self._layers, self._kv_cache, strict=True):
            layer.bind_cache(data, self._block_size, self._group)
        self._tags = np.zeros((info.num_blocks, self._block_size), np.int64)
        self._known: dict[int, tuple[int, int]] = {}  # slot -> (tokens with draft KV, last tag)
        self._unsettled: dict[int, set[Draft]] = {}  # slot -> its drafts in steps in flight

    def capture_graphs(self) -> None:
        self._clamp_token_ids()
        super().capture_graphs()

    def sleep(self) -> tuple[list[Tensor], list[Tensor]]:
        self._tags = np.zeros(self._tags.shape, np.int64)
        return super().sleep()[0], [self._kv_cache]

    def admit(self, admitted: AdmittedRequest) -> None:
        self._known[admitted.slot] = 0, hash((admitted.request.cache_salt,))

    def release(self, slot: int) -> None:
        self._unsettled.pop(slot, None)

    def backlog(self, draft: Draft) -> float:
        if draft.end + draft.drafts_in_flight + draft.room > self._max_length:
            return math.inf
        if draft.drafts_in_flight and not self._unsettled.get(draft.slot):
            return math.inf  # it is behind, and how far depends on the step in flight
        # Every draft pass covers two tokens, so those two are not part of the backlog.
        return max(0, draft.end - self._first_missing(draft)[0] - 2)

    def extend(self, drafts: list[Draft]) -> None:
        step_tokens = self.runner.info.max_num_batched_tokens
        drafts = drafts[: step_tokens // 2]  # no step could check more
        share = min(SHORT_BACKLOG, step_tokens // len(drafts))
        for draft in drafts:
            while (missing := draft.end - self._first_missing(draft)[0]) > share:
                self._compute([draft], min(missing - 1, step_tokens))
            if self.is_on_device:
                self._unsettled.setdefault(draft.slot, set()).add(draft)
        layout, hidden = self._compute(drafts, share)
        self.sample_next(drafts, layout, self.model.compute_logits(hidden))

    def settle(self, drafts: list[Draft]) -> None:
        """Tag what the device drafted. However many it accepted, only two tokens may lack KV."""
        for draft in drafts:
            if draft in (unsettled := self._unsettled.get(draft.slot, set())):
                unsettled.remove(draft)
                start, tag = self._known[draft.slot]
                for position in range(start, len(draft.context) - 2):
                    self._tags[self._place(draft, position)] = tag = hash((tag, draft[position]))
                    self._known[draft.slot] = position + 1, tag

    def _compute(self, drafts: list[Draft], most: int) -> tuple[StepLayout, Tensor]:
        """Run up to `most` uncomputed tokens of each draft. Returns each last hidden state."""
        starts, counts = [], []
        for draft in drafts:
            start, tag = self._first_missing(draft)
            end = min(draft.end, start + most)
            known_end = len(draft.context) if self.is_on_device else end
            for position in range(start, end + draft.drafts_in_flight):
                tag = hash((tag, draft[position])) if tag and position < known_end else _NO_TAG
                self._tags[self._place(draft, position)] = tag
            starts.append(start)
            counts.append(end - start)
        layout = self.prepare(drafts, starts, counts)
        self._clamp_token_ids()
        hidden = self._forward(layout)
        if layout.max_query_len == 1:
            return layout, hidden[: len(drafts)]
        return layout, hidden[self.runner.transfer.upload(layout.query_start[1:] - 1)]

    def _first_missing(self, draft: Draft) -> tuple[int, int]:
        """The first position without valid draft KV, and the tag of the position before it.

        The last token always counts as missing, because its logits are needed.
        """
        if draft.is_pending:
            return draft.end - 1, _NO_TAG
        if draft.drafts_in_flight:  # see `settle`
            return draft.end - 2, _NO_TAG
        position, tag = self._known[draft.slot]
        while position < draft.end - 1:
            wanted = hash((tag, draft[position]))
            if self._tags[self._place(draft, position)] != wanted:
                break
            position, tag = position + 1, wanted
            if position < len(draft.context):
                self._known[draft.slot] = position, tag
        return position, tag

    def _place(self, draft: Draft, position: int) -> tuple[int, int]:
        index, offset = divmod(position, self._block_size)
        return self.runner.inputs.host_block_tables[self._group, draft.slot, index], offset

    def _clamp_token_ids(self) -> None:
        """Clamp prompt ids that exist only in the padding of the target's larger vocabulary."""
        runner, size = self.runner, self.model.shape.vocab_size
        if size < runner.model.shape.vocab_size:
            batch = runner.inputs.batch(runner.info.max_num_batched_tokens, 1, 1)
            batch.token_ids.clamp_(0, size - 1)


def num_weights(model: nn.Module) -> int:
    layers = (module for module in model.modules() if isinstance(module, Linear))
    return sum(m.in_features * sum(m.parts("").values()) for m in layers)
