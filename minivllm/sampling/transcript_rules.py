"""TranscriptRules: Whisper's suppressed tokens and timestamp rules."""

from __future__ import annotations

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from minivllm.config.speech import SpeechConfig
from minivllm.kernels.transfer import Transfer
from minivllm.protocol.step import AdmittedRequest, TokenMasks
from minivllm.sampling.token_rules import TokenRules


class TranscriptRules(TokenRules):
    """Applies to a request whose prompt ends where the transcript begins.

    The prompt's last token decides whether timestamps are generated. After a shorter prompt no rule
    applies, so that the model can predict the language and task tokens.
    """

    def __init__(self, transfer: Transfer, history: Tensor, speech: SpeechConfig) -> None:
        super().__init__(transfer, history)
        self._speech = speech
        self._suppressed = np.array([*speech.suppressed, speech.no_timestamps], np.int64)
        self._suppressed_first = np.array(speech.suppressed_first, np.int64)
        self._begins = np.zeros(len(history), np.int64)  # each slot's transcript start, or 0
        self._is_timed = np.zeros(len(history), np.bool_)

    def admit(self, admitted: AdmittedRequest) -> None:
        super().admit(admitted)
        speech, prompt = self._speech, admitted.request.prompt_token_ids
        timed_endings = speech.tasks.values() if speech.is_multilingual else [speech.start]
        is_timed = prompt[-1] in timed_endings
        self._is_timed[admitted.slot] = is_timed
        self._begins[admitted.slot] = len(prompt) * (is_timed or prompt[-1] == speech.no_timestamps)

    def apply_to_any(self, slots: NDArray[np.int32], num_logits: int) -> bool:
        return True

    def apply(
        self,
        logits: Tensor,
        slots: NDArray[np.int32],
        positions: NDArray[np.int32],
        masks: TokenMasks | None,
    ) -> None:
        super().apply(logits, slots, positions, masks)
        begins, starts = self._begins[slots], np.arange(len(slots))[:, None] * logits.shape[1]
        always = starts[begins > 0] + self._suppressed
        at_first = starts[begins == positions] + self._suppressed_first
        logits.view(-1).index_fill_(0, self._upload(np.append(always, at_first)), -torch.inf)
        if len(rows := np.flatnonzero(self._is_timed[slots])):
            timed = self._upload(rows)
            ordered = self._ordered(logits[timed], slots[rows], positions[rows, None])
            logits.index_copy_(0, timed, ordered)

    def _ordered(
        self, logits: Tensor, slots: NDArray[np.int32], positions: NDArray[np.int32]
    ) -> Tensor:
        """Mask logits so that a segment is timestamp, text, later timestamp. Flags are [R, 1]."""
        speech, upload, first = self._speech, self._upload, self._speech.first_timestamp
        lengths = positions - self._begins[slots, None]
        # The output in reverse, as timestamp indices: negative for text and before its start.
        back = np.arange(1, max(2, lengths.max()) + 1)
        tokens = self._history[upload(slots[:, None]), upload(np.maximum(positions - back, 0))]
        times = torch.where(upload(back <= lengths), tokens - first, -1)
        is_new, is_after_time = upload(lengths == 0), times[:, :1] >= 0
        has_opened = is_after_time & ((times[:, 1:2] >= 0) | upload(lengths < 2))
        has_closed = is_after_time & ~has_opened

        others, stamps = logits[:, :first], logits[:, first:]
        offered = torch.arange(stamps.shape[1], device=logits.device)
        is_early = offered <= times.amax(1, keepdim=True) - has_closed.int()
        is_late = is_new & (offered > speech.max_initial_timestamp)
        stamps.masked_fill_(has_opened | is_early | is_late, -torch.inf)
        others[:, : speech.end].masked_fill_(has_closed, -torch.inf)
        # Force a timestamp if all timestamps together are likelier than any other single token.
        is_likelier = stamps.logsumexp(1, keepdim=True) > others.amax(1, keepdim=True)
        others.masked_fill_(is_new | is_likelier, -torch.inf)
        return logits
