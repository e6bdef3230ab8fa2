"""Sampler: keeps each slot's sampling options, and draws a step's tokens."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from minivllm.kernels.noise import row_keys
from minivllm.kernels.reference import NO_TOKEN, Kernels
from minivllm.kernels.transfer import Transfer
from minivllm.kernels.types import PenaltyRows, SamplingRows
from minivllm.protocol.step import AdmittedRequest, ModelRunnerOutput
from minivllm.sampling.logprobs import Reader, sampled_logprobs
from minivllm.sampling.token_rules import TokenRules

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
    ]
)
_NO_TOKEN_ERROR = (
    "No token could be sampled. Either allowed_token_ids, bad_words and min_tokens together "
    "forbid every token, or the model gave NaN logits: try --dtype bfloat16 or float32, and check "
    "the checkpoint."
)


class Sampler:
    """It has no state beyond the options: penalties are counted afresh from the tokens."""

    def __init__(self, kernels: Kernels, transfer: Transfer, history: Tensor) -> None:
        self._kernels = kernels
        self._transfer = transfer
        self._history = history
        self._options = np.zeros(len(history), _SLOT)
        self._rules = TokenRules(transfer, history)

    def sample(
        self, logits: Tensor, slots: NDArray[np.int32], positions: NDArray[np.int32]
    ) -> tuple[Tensor, list[Reader]]:
        """Draw each slot's token at `positions`. The logits are overwritten."""
        options = self._options.take(slots)  # for records, much faster than indexing
        penalised = np.flatnonzero(
            (options["repetition"] != 1) | (options["frequency"] != 0) | (options["presence"] != 0)
        )
        wants_logprobs = (options["num_logprobs"] != _NO_LOGPROBS).any()
        edits_logits = len(penalised) or self._rules.apply_to_any(slots, logits.shape[1])
        raw_logits = logits.clone() if wants_logprobs and edits_logits else logits

        if edits_logits:
            self._rules.apply(logits, slots, positions)
        if len(penalised):
            self._penalise(logits, penalised, slots[penalised], positions[penalised])
        all_greedy = not options["temperature"].any()
        seeds = np.array(options["seed"])
        keys = seeds if all_greedy else row_keys(seeds, options["choice"], positions)
        temperature, top_k, top_p, min_p, device_keys = self._transfer.upload_all(
            options["temperature"], options["top_k"], options["top_p"], options["min_p"], keys
        )
        rows = SamplingRows(temperature, top_k, top_p, min_p, device_keys, all_greedy)
        token_ids = self._kernels.sample(logits, rows)

        readers = [self._token_reader(token_ids, slots)]
        if wants_logprobs:
            readers += sampled_logprobs(
                self._kernels, self._transfer, raw_logits, token_ids, slots, options["num_logprobs"]
            )
        return token_ids, readers

    def admit(self, admitted: AdmittedRequest) -> None:
        request, params = admitted.request, admitted.request.params
        self._options[admitted.slot] = (
            params.temperature,
            min(max(params.top_k, 0), 2**31 - 1),
            max(params.top_p, 1e-30),  # stays above 0 in float32
            params.min_p,
            params.seed,
            request.choice_index,
            len(request.prompt_token_ids),
            params.repetition_penalty,
            params.frequency_penalty,
            params.presence_penalty,
            _NO_LOGPROBS if params.logprobs is None else params.logprobs,
        )
        self._rules.admit(admitted)

    def release(self, slot: int) -> None:
        self._rules.release(slot)

    def _penalise(
        self,
        logits: Tensor,
        rows: NDArray[np.intp],
        slots: NDArray[np.int32],
        positions: NDArray[np.int32],
    ) -> None:
        options = self._options.take(slots)
        columns = {
            "rows": rows.astype(np.int32),
            "slots": slots,
            "prompt_lens": options["prompt_len"],
            "seq_lens": positions,
        } | {name: options[name] for name in ("repetition", "frequency", "presence")}
        tensors = dict(zip(columns, self._transfer.upload_all(*columns.values()), strict=True))
        penalties = PenaltyRows(history=self._history, max_seq_len=int(positions.max()), **tensors)
        self._kernels.apply_penalties(logits, penalties)

    def _token_reader(self, token_ids: Tensor, slots: NDArray[np.int32]) -> Reader:
        wait = self._transfer.download(token_ids)

        def read_into(output: ModelRunnerOutput) -> None:
            for slot, token_id in zip(slots.tolist(), wait()[0], strict=True):
                if token_id == NO_TOKEN:
                    output.errors[slot] = _NO_TOKEN_ERROR
                else:
                    output.token_ids[slot] = [token_id]

        return read_into
