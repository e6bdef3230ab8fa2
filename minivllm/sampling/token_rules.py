"""TokenRules: applies allowed_token_ids, logit_bias, bad_words and min_tokens to the logits."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from weakref import WeakValueDictionary

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from minivllm.kernels.transfer import Transfer
from minivllm.protocol.core import EngineCoreRequest
from minivllm.protocol.step import AdmittedRequest, TokenMasks

# The most token ids that one batch of rows may hold, which bounds the index arrays.
_IDS_PER_BATCH = 2**18


class _Rules:
    """One request's token options as arrays, shared by its n choices."""

    def __init__(self, request: EngineCoreRequest) -> None:
        params, words = request.params, request.bad_words_token_ids
        self.request = request  # keeps alive the objects whose id() is the key in `_shared`
        self.prompt_len = len(request.prompt_token_ids)
        self.allowed = np.array(params.allowed_token_ids or [], np.int64)  # no ids: any is allowed
        biases = (params.logit_bias or {}) | {word[0]: -np.inf for word in words if len(word) == 1}
        self.biased = np.array(list(biases), np.int64)
        self.biases = np.array(list(biases.values()), np.float32)
        # EOS and stop tokens, which min_tokens forbids before `first_end_position`.
        stop_ids = [*request.eos_token_ids, *(params.stop_token_ids or ())]
        self.stop_ids = np.unique(stop_ids).astype(np.int64)
        self.first_end_position = self.prompt_len + params.min_tokens

        # Multi-token bad words, shortest first. `prefix_ids` joins them without their last tokens.
        phrases = sorted((word for word in words if len(word) > 1), key=len)
        self.last_ids = np.array([phrase[-1] for phrase in phrases], np.int64)
        self.prefix_lens = np.array([len(phrase) - 1 for phrase in phrases], np.int64)
        prefixes = itertools.chain.from_iterable(phrase[:-1] for phrase in phrases)
        self.prefix_ids = np.fromiter(prefixes, np.int32)
        self.size = len(self.allowed) + len(self.biased) + len(self.stop_ids) + len(self.prefix_ids)


_Rows = list[tuple[int, _Rules]]


class TokenRules:
    def __init__(self, transfer: Transfer, history: Tensor, suppressed: Sequence[int] = ()) -> None:
        self._upload, self._fill_rows = transfer.upload, transfer.fill_rows
        self._history = history
        self._never_sampled = np.array(suppressed, np.int64)  # the model's own, for every request
        self._rules: dict[int, _Rules] = {}  # slot -> token rules; most requests have none
        self._shared: WeakValueDictionary[tuple[int, int], _Rules] = WeakValueDictionary()
        self._vocab_sizes = np.zeros(len(history), np.int64)

    def admit(self, admitted: AdmittedRequest) -> None:
        request, params = admitted.request, admitted.request.params
        self.release(admitted.slot)
        self._vocab_sizes[admitted.slot] = request.vocab_size
        lists = (params.allowed_token_ids, params.logit_bias, request.bad_words_token_ids)
        if any(lists) or params.min_tokens:
            key = id(params), id(request.prompt_token_ids)  # a request's n choices share one key
            rules = self._shared.get(key) or _Rules(request)
            self._rules[admitted.slot] = self._shared[key] = rules

    def release(self, slot: int) -> None:
        self._rules.pop(slot, None)

    def apply_to_any(self, slots: NDArray[np.int32], num_logits: int) -> bool:
        has_lists = bool(self._rules or len(self._never_sampled))
        return has_lists or bool(self._vocab_sizes[slots].min() < num_logits)

    def rows_with_rules(self, slots: NDArray[np.int32]) -> list[int]:
        if not self._rules:
            return []
        return [row for row, slot in enumerate(slots.tolist()) if slot in self._rules]

    def apply(
        self,
        logits: Tensor,
        slots: NDArray[np.int32],
        positions: NDArray[np.int32],
        masks: TokenMasks | None,
    ) -> None:
        """Edit contiguous logits [R, V] in place. The grammar `masks` are read, not applied."""
        self.mask_vocabulary(logits, slots)
        ruled = [(row, self._rules[int(slots[row])]) for row in self.rows_with_rules(slots)]
        for batch in _batches(ruled):
            self._apply_lists(logits, batch)
            self._apply_min_tokens(logits, batch, positions, masks)
            self._apply_phrases(logits, batch, slots, positions)

    def mask_vocabulary(self, logits: Tensor, slots: NDArray[np.int32], first_id: int = 0) -> None:
        """Forbid suppressed ids and those that the tokenizer lacks. Logits start at `first_id`."""
        columns = self._never_sampled - first_id
        if len(columns := columns[(columns >= 0) & (columns < logits.shape[1])]):
            self._fill_rows(logits.T, columns, -torch.inf)
        sizes = np.maximum(self._vocab_sizes[slots] - first_id, 0)
        for size in np.unique(sizes[sizes < logits.shape[1]]).tolist():
            self._fill_rows(logits[:, size:], np.flatnonzero(sizes == size), -torch.inf)

    def _apply_lists(self, logits: Tensor, ruled: _Rows) -> None:
        """Apply allowed_token_ids, logit_bias, and single-token bad words."""
        width, flat, upload = logits.shape[1], logits.view(-1), self._upload
        if limited := [(row, rules) for row, rules in ruled if len(rules.allowed)]:
            allowed = [row * width + rules.allowed for row, rules in limited]
            indices = upload(np.concatenate(allowed))
            kept = flat[indices]
            self._fill_rows(logits, np.array([row for row, _ in limited]), -torch.inf)
            flat[indices] = kept
        if biased := [(row, rules) for row, rules in ruled if len(rules.biased)]:
            indices = upload(np.concatenate([row * width + rules.biased for row, rules in biased]))
            biases = upload(np.concatenate([rules.biases for _, rules in biased]))
            flat.index_add_(0, indices, biases)

    def _apply_min_tokens(
        self, logits: Tensor, ruled: _Rows, positions: NDArray[np.int32], masks: TokenMasks | None
    ) -> None:
        early = [
            row * logits.shape[1] + rules.stop_ids
            for row, rules in ruled
            if positions[row] < rules.first_end_position
            and not _grammar_has_finished(masks, row, rules.stop_ids)
        ]
        if early:
            logits.view(-1).index_fill_(0, self._upload(np.concatenate(early)), -torch.inf)

    def _apply_phrases(
        self, logits: Tensor, ruled: _Rows, slots: NDArray[np.int32], positions: NDArray[np.int32]
    ) -> None:
        """Forbid the last token of each bad word whose prefix the output ends with."""
        parts = []
        for row, rules in ruled:
            # Only prefixes that fit in the output can match: the prompt does not count.
            count = rules.prefix_lens.searchsorted(positions[row] - rules.prompt_len, "right")
            if count:
                lens = rules.prefix_lens[:count]
                last_ids = rules.last_ids[:count]
                parts.append((np.full(count, row), lens, last_ids, rules.prefix_ids[: lens.sum()]))
        if not parts:
            return
        rows, lens, last_ids, prefix_ids = map(np.concatenate, zip(*parts, strict=True))
        # For each prefix token: its phrase, and the position in the history to compare it with.
        phrase = np.repeat(np.arange(len(lens)), lens)
        position = np.arange(len(phrase)) + (positions[rows] - lens.cumsum())[phrase]
        upload = self._upload
        written = self._history[upload(slots[rows][phrase]), upload(position)]
        differs = (written != upload(prefix_ids)).float()
        num_different = differs.new_zeros(len(lens)).index_add_(0, upload(phrase), differs)
        indices = upload(rows * logits.shape[1] + last_ids)
        logits.view(-1).index_add_(0, indices, torch.where(num_different == 0, -torch.inf, 0.0))


def _batches(ruled: _Rows) -> Iterator[_Rows]:
    start = size = 0
    for end, (_, rules) in enumerate(ruled, 1):
        size += rules.size
        if size >= _IDS_PER_BATCH or end == len(ruled):
            yield ruled[start:end]
            start, size = end, 0


def _grammar_has_finished(masks: TokenMasks | None, row: int, stop_ids: NDArray[np.int64]) -> bool:
    """Whether the row's grammar mask allows only EOS and stop tokens."""
    if masks is None or row not in masks.rows:
        return False
    bits = np.frombuffer(masks.bits, np.uint8).reshape(len(masks.rows), -1)[masks.rows.index(row)]
    allowed = np.unpackbits(bits, bitorder="little")
    allowed[stop_ids[stop_ids < len(allowed)]] = 0
    return not allowed.any()
