"""llama.cpp, driven through its C interface, since its Python class cannot batch requests.

Run as a program with SOURCE, TARGET and a type such as Q4_0, it quantizes a GGUF file.
"""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Sequence
from typing import Any

import llama_cpp as llama
import numpy as np

from benchmarks.engines import TOP_TOKENS
from benchmarks.workloads import WORKLOADS, Job

BATCH_TOKENS = 8192  # of one call; llama.cpp cuts them into steps of its own preferred size
LONGEST_OUTPUT = max(workload.output_len for workload in WORKLOADS.values())


class LlamaCpp:
    def __init__(self, model: str, avx2: bool, repacks: bool, int8_cache: bool) -> None:
        self.int8_cache = int8_cache
        self.version = f"from llama-cpp-python {llama.__version__}"
        llama._logger.set_verbose(False)  # each line of its log is a call into Python
        llama.llama_backend_init()
        features = llama.llama_print_system_info().decode()
        print(features)
        if avx2 and ("AVX512" in features or "AVX2 = 1" not in features):
            raise RuntimeError("The kernels that were loaded are not those built for AVX2.")
        params = llama.llama_model_default_params()
        params.use_extra_bufts = repacks
        self.model = llama.llama_model_load_from_file(model.encode(), params)
        if not self.model:
            raise RuntimeError(f"llama.cpp cannot load {model}.")
        self.vocab_size = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(self.model))
        self.batch = llama.llama_batch_init(BATCH_TOKENS, 0, 1)
        self.contexts: dict[tuple[int, int, int], Any] = {}

    def prepare(self, job: Job) -> None:
        context = self._context_for(job)
        llama.llama_memory_clear(llama.llama_get_memory(context), False)
        if not job.times_prefix:
            self._step(context, [job.prefix], 0)

    def run(self, job: Job) -> list[Sequence[int]]:
        context = self._context_for(job)
        memory = llama.llama_get_memory(context)
        first: list[Sequence[int]] = []
        if job.prefix and job.times_prefix:
            first.append(self._step(context, [job.prefix], 0))
        for sequence in range(1, len(job.suffixes)) if job.prefix else ():
            llama.llama_memory_seq_cp(memory, 0, sequence, -1, -1)
        steps = [self._step(context, job.suffixes, len(job.prefix))]
        prompt_len = len(job.prefix) + len(job.suffixes[0])
        for position in range(prompt_len, prompt_len + job.output_len - 1):
            steps.append(self._step(context, [[token] for token in steps[-1]], position))
        return [*first, *zip(*steps, strict=True)]

    def score(self, tokens: list[int]) -> list[dict[int, float]]:
        context = self._context_for(Job([], [tokens], 1))
        llama.llama_memory_clear(llama.llama_get_memory(context), False)
        rows = self._logits(context, [tokens[:-1]], 0, every_row=True)
        scores = []
        for row, token in zip(rows, tokens[1:], strict=True):
            logprobs = row - row.max() - np.log(np.exp(row - row.max()).sum(dtype=np.float64))
            ids = [token, *np.argpartition(-row, TOP_TOKENS)[:TOP_TOKENS].tolist()]
            scores.append(dict(zip(ids, logprobs[ids].tolist(), strict=True)))
        return scores

    def _step(self, context: Any, sequences: list[list[int]], start: int) -> list[int]:
        return [int(row.argmax()) for row in self._logits(context, sequences, start)]

    def _logits(
        self, context: Any, sequences: list[list[int]], start: int, every_row: bool = False
    ) -> list[np.ndarray]:
        """Compute each sequence's new tokens, from position `start`, for its last one's logits."""
        batch, row, last_rows = self.batch, 0, []
        if sum(map(len, sequences)) > BATCH_TOKENS:
            raise ValueError(f"A step may hold {BATCH_TOKENS} tokens at most.")
        for sequence, tokens in enumerate(sequences):
            for position, token in enumerate(tokens, start):
                batch.token[row], batch.pos[row], batch.logits[row] = token, position, every_row
                batch.n_seq_id[row], batch.seq_id[row][0] = 1, sequence
                row += 1
            batch.logits[row - 1] = True
            last_rows.append(row - 1)
        batch.n_tokens = row
        if status := llama.llama_decode(context, batch):
            raise RuntimeError(f"llama_decode returned {status}.")
        wanted = range(row) if every_row else last_rows
        pointers = [llama.llama_get_logits_ith(context, index) for index in wanted]
        return [np.ctypeslib.as_array(pointer, (self.vocab_size,)) for pointer in pointers]

    def _context_for(self, job: Job) -> Any:
        """Each workload has a context cut to its shape, which is made outside the timed run."""
        requests, own_len = len(job.suffixes), len(job.suffixes[0]) + LONGEST_OUTPUT
        shape = requests, len(job.prefix), own_len
        if shape not in self.contexts:
            params = llama.llama_context_default_params()
            params.n_seq_max, params.n_batch = requests, BATCH_TOKENS
            # One buffer lets sequences share a prefix; without one, a buffer each is faster.
            params.kv_unified = bool(job.prefix)
            params.n_ctx = len(job.prefix) + requests * own_len
            params.n_threads = params.n_threads_batch = len(os.sched_getaffinity(0))
            params.flash_attn_type = llama.LLAMA_FLASH_ATTN_TYPE_ENABLED
            if self.int8_cache:
                params.type_k = params.type_v = llama.GGML_TYPE_Q8_0
            self.contexts[shape] = llama.llama_init_from_model(self.model, params)
            if not self.contexts[shape]:
                raise RuntimeError("llama.cpp cannot create a context.")
        return self.contexts[shape]


def quantize(source: str, target: str, kind: str) -> int:
    params = llama.llama_model_quantize_default_params()
    params.ftype = getattr(llama, f"LLAMA_FTYPE_MOSTLY_{kind}")
    return llama.llama_model_quantize(source.encode(), target.encode(), ctypes.byref(params))


if __name__ == "__main__":
    sys.exit(quantize(*sys.argv[1:]))
