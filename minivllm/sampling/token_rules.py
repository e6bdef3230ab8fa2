"""TokenRules: the options that favour or forbid particular tokens."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from minivllm.kernels.transfer import Transfer
from minivllm.protocol.core import EngineCoreRequest
from minivllm.protocol.step import AdmittedRequest

_ANY_TOKEN = -1


@dataclass(frozen=True)
class _Rules:
    allowed: NDArray[np.int64]  # empty allows all
    biased: NDArray[np.int64]  # logit_bias, and bad words of one token with a bias of -inf
    biases: NDArray[np.float32]
    enders: NDArray[np.int64]  # forbidden before `first_end_position`
    first_end_position: int
    phrases: list[list[int]]  # bad words of several tokens
    prompt_len: int

    @classmethod
    def of(cls, request: EngineCoreRequest) -> _Rules | None:
        params, words = request.params, request.bad_words_token_ids
        if not (params.allowed_token_ids or params.logit_bias or params.min_tokens or words):
            return None
        biases = (params.logit_bias or {}) | {word[0]: -np.inf for word in words if len(word) == 1}
        return cls(
            allowed=np.array(params.allowed_token_ids or [], np.int64),
            biased=np.array(list(biases), np.int64),
            biases=np.array(list(biases.values()), np.float32),
            enders=np.array(request.eos_token_ids + (params.stop_token_ids or []), np.int64),
            first_end_position=len(request.prompt_token_ids) + params.min_tokens,
            phrases=[word for word in words if len(word) > 1],
            prompt_len=len(request.prompt_token_ids),
        )


class TokenRules:
    def __init__(self, transfer: Transfer, history: Tensor) -> None:
        self._upload = transfer.upload
        self._history = history
        self._rules: dict[int, _Rules] = {}  # by slot; most requests have none
        self._vocab_sizes = np.zeros(len(history), np.int64)

    def admit(self, admitted: AdmittedRequest) -> None:
        self.release(admitted.slot)
        self._vocab_sizes[admitted.slot] = admitted.request.vocab_size
        if rules := _Rules.of(admitted.request):
            self._rules[admitted.slot] = rules

    def release(self, slot: int) -> None:
        self._rules.pop(slot, None)

    def apply_to_any(self, slots: NDArray[np.int32], num_logits: int) -> bool:
        return bool(self._rules) or bool(self._vocab_sizes[slots].min() < num_logits)

    def apply(self, logits: Tensor, slots: NDArray[np.int32], positions: NDArray[np.int32]) -> None:
        """In place, on contiguous logits [R, V]."""
        width, flat, upload = logits.shape[1], logits.view(-1), self._upload
        vocab_sizes = self._vocab_sizes[slots]
        for size in np.unique(vocab_sizes[vocab_sizes < width]).tolist():
            logits[:, size:].index_fill_(0, upload(np.flatnonzero(vocab_sizes == size)), -torch.inf)

        ruled = [(r, self._rules[s]) for r, s in enumerate(slots.tolist()) if s in self._rules]
        if limited := [(row, rules) for row, rules in ruled if len(rules.allowed)]:
            places = upload(np.concatenate([row * width + rules.allowed for row, rules in limited]))
            kept = flat[places]
            logits.index_fill_(0, upload(np.array([row for row, _ in limited])), -torch.inf)
            flat[places] = kept
        if biased := [(row, rules) for row, rules in ruled if len(rules.biased)]:
            places = upload(np.concatenate([row * width + rules.biased for row, rules in biased]))
            flat.index_add_(
                0, places, upload(np.concatenate([rules.biases for _, rules in biased]))
            )
        early = [r * width + x.enders for r, x in ruled if positions[r] < x.first_end_position]
        if early:
            flat.index_fill_(0, upload(np.concatenate(early)), -torch.inf)
        phrases = [
            (row, phrase)
            for row, rules in ruled
            for phrase in rules.phrases
            if len(phrase) - 1 <= positions[row] - rules.prompt_len  # only the output counts
        ]
        if phrases:
            self._forbid_last_tokens(logits, phrases, slots, positions)

    def _forbid_last_tokens(
        self,
        logits: Tensor,
        phrases: list[tuple[int, list[int]]],
        slots: NDArray[np.int32],
        positions: NDArray[np.int32],
    ) -> None:
        """Forbid the end of each phrase whose beginning the output ends with."""
        longest = max(len(phrase) for _, phrase in phrases)
        rows = np.array([row for row, _ in phrases])
        padded = np.array([[_ANY_TOKEN] * (longest - len(p)) + p for _, p in phrases])
        recent = np.maximum(positions[rows, None] + np.arange(1 - longest, 0), 0)
        written = self._history[self._upload(slots[rows, None]), self._upload(recent)]
        beginnings = self._upload(padded[:, :-1])
        matches = ((written == beginnings) | (beginnings == _ANY_TOKEN)).all(-1)
        places = self._upload(rows * logits.shape[1] + padded[:, -1])
        logits.view(-1).index_add_(0, places, torch.where(matches, -torch.inf, 0.0))
