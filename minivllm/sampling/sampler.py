"""Sampler: keeps each slot's sampling parameters, and samples a step's tokens."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from minivllm.config import VllmConfig
from minivllm.kernels.gumbel import row_keys
from minivllm.kernels.reference import NO_TOKEN, Kernels
from minivllm.kernels.transfer import Transfer
from minivllm.kernels.types import PenaltyRows, SamplingRows
from minivllm.protocol.step import AdmittedRequest, ModelRunnerOutput, TokenMasks
from minivllm.sampling.logprobs import (
    OutputCallback,
    listed_logprobs,
    logprobs_reader,
    processed_logits,
)
from minivllm.sampling.processors import LogitsProcessors
from minivllm.sampling.token_rules import TokenRules
from minivllm.sampling.transcript_rules import TranscriptRules

_NO_LOGPROBS = -1
_SLOT = np.dtype(
    [
        ("temperature", "f4"),
        ("top_k", "i4"),
        ("top_p", "f4"),
        ("min_p", "f4"),
        ("seed", "i8"),
        ("choice", "i4"),
        ("prompt_len", "i4"),
        ("repetition", "f4"),
        ("frequency", "f4"),
        ("presence", "f4"),
        ("num_logprobs", "i4"),
        ("has_listed_ids", "?"),
        ("is_beam", "?"),
    ],
    align=True,
)
_ALL_FORBIDDEN = (
    "The request's options together forbid every token at this point of the output. Loosen one "
    "of them: structured output, allowed_token_ids, bad_words, min_tokens or a logits processor."
)
_NAN_LOGITS = (
    "No token could be sampled, as the model gave NaN logits. Try --dtype bfloat16 or float32, "
    "and check the checkpoint."
)


class Offsets(NamedTuple):
    """How far the rows' true positions lie past those that the host knows."""

    values: Tensor  # [rows], on the device
    most: int


class Sampler:
    """Keeps no state but the parameters: each step recomputes penalties from the token history."""

    def __init__(
        self, config: VllmConfig, kernels: Kernels, transfer: Transfer, history: Tensor
    ) -> None:
        self._kernels = kernels
        self._transfer = transfer
        self._history = history
        self._options = np.zeros(len(history), _SLOT)
        self._listed_ids: list[list[int] | None] = [None] * len(history)  # logprob_token_ids
        speech, where = config.model_config.speech, (transfer, history)
        suppressed = config.model_config.suppressed_token_ids
        self._rules = TranscriptRules(*where, speech) if speech else TokenRules(*where, suppressed)
        self._processors = LogitsProcessors(config, kernels.device, transfer)
        self._logprobs_are_raw = config.logprobs_mode.startswith("raw")
        self._logprobs_are_logits = config.logprobs_mode.endswith("logits")

    def sample(
        self,
        logits: Tensor,
        slots: NDArray[np.int32],
        positions: NDArray[np.int32],
        masks: TokenMasks | None = None,
    ) -> tuple[Tensor, list[OutputCallback]]:
        """Sample each slot's token at `positions`. The logits are overwritten.

        With speculative decoding a slot has several rows, in order. Its draft tokens must then
        already be in the token history.
        """
        options = self._options.take(slots)  # take() is much faster than structured indexing
        penalised = np.flatnonzero(_has_penalties(options))
        wants_logprobs = (options["num_logprobs"] != _NO_LOGPROBS).any()
        has_rules = self._rules.apply_to_any(slots, logits.shape[1])
        processors = self._processors if self._processors.held else None
        edits_logits = len(penalised) or has_rules or masks or processors
        keeps_raw = wants_logprobs and self._logprobs_are_raw and edits_logits
        logprob_source = logits.clone() if keeps_raw else logits
        # If a restricted row yields no token, either its options masked every token or the model
        # gave NaN. A NaN hidden state reaches every logit, so one raw column tells which.
        restricted = {*self._rules.rows_with_rules(slots), *(masks.rows if masks else ())}
        restricted.update(range(len(slots)) if processors else ())
        first_logits = [logits[:, 0].clone()] if restricted else []

        if processors:  # processors run before the masks, so they cannot unmask a forbidden token
            processors.apply(logits, slots.tolist())
        if has_rules:
            self._rules.apply(logits, slots, positions, masks)
        if masks:
            words = np.frombuffer(masks.bits, np.int32)
            masked, bits = self._transfer.upload_all(np.array(masks.rows, np.int32), words)
            self._kernels.apply_masks(logits, masked, bits.view(len(masks.rows), -1))
        if len(penalised):
            self._penalise(logits, penalised, slots[penalised], positions[penalised])
        rows = self._upload_rows(options, positions)
        if processors and not rows.all_greedy:
            processors.apply_after_temperature(logits, slots.tolist(), rows.temperature)
        token_ids = self._kernels.sample(logits, rows)
        if processors and (group := self._kernels.ranks.tp_group):
            group.broadcast(token_ids, 0).wait()  # custom processors may differ between TP ranks

        readers = [self._token_reader(slots, restricted, token_ids, *first_logits)]
        if processors:
            readers.append(processors.reader(slots.tolist()))
        if keeps_raw and options["is_beam"].any():  # beam search needs the masked logits
            beams = self._transfer.upload(np.flatnonzero(options["is_beam"]))
            logprob_source.index_copy_(0, beams, logits[beams])
        if wants_logprobs and not self._logprobs_are_raw and not rows.all_greedy:
            truncates = (options["top_k"] > 0) | (options["top_p"] < 1) | (options["min_p"] > 0)
            logprob_source = processed_logits(logits, rows, token_ids, bool(truncates.any()))
        if wants_logprobs:
            readers += self._logprobs(logprob_source, token_ids, slots)
        return token_ids, readers

    def sample_drafts(
        self,
        logits: Tensor,
        slots: NDArray[np.int32],
        positions: NDArray[np.int32],
        offsets: Offsets | None,
    ) -> Tensor:
        """The tokens that `sample` would give, and nothing else.

        min_tokens and bad words go by the positions without offsets, which can only cost a draft.
        """
        options = self._options.take(slots)
        if self._rules.apply_to_any(slots, logits.shape[1]):
            self._rules.apply(logits, slots, positions, None)
        if len(penalised := np.flatnonzero(_has_penalties(options))):
            self._penalise(logits, penalised, slots[penalised], positions[penalised], offsets)
        return self._kernels.sample(logits, self._upload_rows(options, positions, offsets))

    def can_sample_shares(self, slots: NDArray[np.int32], masks: TokenMasks | None) -> bool:
        """Whether tensor-parallel ranks can skip gathering the logits of these rows."""
        if self._kernels.ranks.tp_size == 1 or not self._kernels.samples_shares:
            return False
        options = self._options.take(slots)
        truncates = (options["temperature"] > 0) & ((options["top_k"] > 0) | (options["top_p"] < 1))
        wants_logprobs = options["num_logprobs"] != _NO_LOGPROBS
        has_edits = masks or self._processors.held or self._rules.rows_with_rules(slots)
        return not (has_edits or (truncates | wants_logprobs | _has_penalties(options)).any())

    def sample_share(
        self, logits: Tensor, first_id: int, slots: NDArray[np.int32], positions: NDArray[np.int32]
    ) -> tuple[Tensor, list[OutputCallback]]:
        """Like `sample`, on this rank's columns of the logits, which start at `first_id`."""
        self._rules.mask_vocabulary(logits, slots, first_id)
        rows = self._upload_rows(self._options.take(slots), positions)
        token_ids = self._kernels.sample_share(logits, first_id, rows)
        return token_ids, [self._token_reader(slots, set(), token_ids)]

    def admit(self, admitted: AdmittedRequest) -> None:
        request, params = admitted.request, admitted.request.params
        self._options[admitted.slot] = (
            params.temperature,
            min(max(params.top_k, 0), 2**31 - 1),
            max(params.top_p, 1e-30),  # top_p must stay above 0 in float32
            params.min_p,
            params.seed,
            request.choice_index,
            len(request.prompt_token_ids),
            params.repetition_penalty,
            params.frequency_penalty,
            params.presence_penalty,
            _NO_LOGPROBS if params.logprobs is None else params.logprobs,
            bool(params.logprob_token_ids),
            params.use_beam_search,
        )
        self._listed_ids[admitted.slot] = params.logprob_token_ids
        self._rules.admit(admitted)
        self._processors.admit(admitted)

    def release(self, slot: int) -> None:
        self._rules.release(slot)
        self._processors.release(slot)

    def _upload_rows(
        self,
        options: NDArray[np.void],
        positions: NDArray[np.int32],
        offsets: Offsets | None = None,
    ) -> SamplingRows:
        all_greedy, seeds = not options["temperature"].any(), np.array(options["seed"])
        if offsets and not all_greedy:  # hash each possible position, and let the device pick
            positions = positions + np.arange(offsets.most + 1, dtype=np.int32)[:, None]
        keys = seeds if all_greedy else row_keys(seeds, options["choice"], positions).ravel()
        temperature, top_k, top_p, min_p, device_keys = self._transfer.upload_all(
            options["temperature"], options["top_k"], options["top_p"], options["min_p"], keys
        )
        if offsets and not all_greedy:
            device_keys = device_keys.view(-1, len(seeds)).gather(0, offsets.values.long()[None])[0]
        return SamplingRows(temperature, top_k, top_p, min_p, device_keys, all_greedy)

    def _penalise(
        self,
        logits: Tensor,
        rows: NDArray[np.intp],
        slots: NDArray[np.int32],
        positions: NDArray[np.int32],
        offsets: Offsets | None = None,
    ) -> None:
        options, longest = self._options.take(slots), int(positions.max())
        columns = {
            "rows": rows.astype(np.int32),
            "slots": slots,
            "prompt_lens": options["prompt_len"],
            "seq_lens": positions,
        } | {name: options[name] for name in ("repetition", "frequency", "presence")}
        tensors = dict(zip(columns, self._transfer.upload_all(*columns.values()), strict=True))
        if offsets:
            tensors["seq_lens"] += offsets.values[tensors["rows"]]
            longest = min(longest + offsets.most, self._history.shape[1])
        penalties = PenaltyRows(history=self._history, max_seq_len=longest, **tensors)
        self._kernels.apply_penalties(logits, penalties)

    def _logprobs(
        self, logits: Tensor, token_ids: Tensor, slots: NDArray[np.int32]
    ) -> Iterator[OutputCallback]:
        """The sampled tokens' logprobs, with one kernel call for each number and kind of others."""
        transfer, options = self._transfer, self._options.take(slots)
        counts, are_listed = options["num_logprobs"], options["has_listed_ids"]
        token_ids = token_ids.clamp(min=0)
        for count, is_listed in sorted({*zip(counts.tolist(), are_listed.tolist(), strict=True)}):
            if count == _NO_LOGPROBS:
                continue
            rows = np.flatnonzero((counts == count) & (are_listed == is_listed))
            chosen = slice(None) if len(rows) == len(slots) else transfer.upload(rows)
            source, sampled, owners = logits[chosen], token_ids[chosen], slots[rows].tolist()
            if is_listed:
                listed = transfer.upload(np.array([self._listed_ids[s] for s in owners], np.int32))
                ids, values, ranks = listed_logprobs(self._kernels, source, sampled, listed)
            else:
                ids, values, ranks = self._kernels.logprobs(source, sampled, count)
            if self._logprobs_are_logits:
                values = source.gather(1, ids.long())
            yield logprobs_reader(transfer, (ids, values, ranks), owners, are_top=not is_listed)

    def _token_reader(
        self, slots: NDArray[np.int32], restricted: set[int], *results: Tensor
    ) -> OutputCallback:
        """`results` are the token ids and, if any row is restricted, each row's first logit."""
        wait = self._transfer.download(*results)

        def read_into(output: ModelRunnerOutput) -> None:
            token_ids, *first_logits = wait()
            for row, (slot, token_id) in enumerate(zip(slots.tolist(), token_ids, strict=True)):
                if slot in output.errors or slot in output.refusals:
                    continue  # an earlier draft position of this request has failed
                if token_id != NO_TOKEN:
                    output.token_ids.setdefault(slot, []).append(token_id)
                elif row in restricted and math.isfinite(first_logits[0][row]):
                    output.refusals[slot] = _ALL_FORBIDDEN
                else:
                    output.errors[slot] = _NAN_LOGITS

        return read_into


def _has_penalties(options: NDArray[np.void]) -> NDArray[np.bool_]:
    return (options["repetition"] != 1) | (options["frequency"] != 0) | (options["presence"] != 0)
