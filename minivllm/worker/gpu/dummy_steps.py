"""Dummy steps for memory profiling and warm-up: worst cases that reach every kind of kernel."""

from __future__ import annotations

from collections.abc import Iterator

from minivllm.protocol.core import EngineCoreRequest, EngineInfo
from minivllm.protocol.sampling_params import SamplingParams
from minivllm.protocol.step import AdmittedRequest, SchedulerOutput
from minivllm.sampling.logprobs import PROMPT_ROWS
from minivllm.spec_decode.proposer import Proposer
from minivllm.worker.model_runner import BLOCKS_PER_COPY


def dummy_steps(
    info: EngineInfo, vocab_size: int, max_logprobs: int, proposer: Proposer | None = None
) -> Iterator[SchedulerOutput]:
    """The steps allocate no blocks, so the zeroed block tables send all their KV to block 0."""
    most = vocab_size if max_logprobs < 0 else min(max_logprobs, vocab_size)
    longest = info.max_model_len - 1
    seqs = min(info.max_num_seqs, info.max_num_batched_tokens)
    tokens = min(info.max_num_batched_tokens, seqs * longest)

    def step(num_seqs: int, num_tokens: int, *, is_plain: bool = False) -> SchedulerOutput:
        slots = list(range(num_seqs))
        counts = [num_tokens // num_seqs + (slot < num_tokens % num_seqs) for slot in slots]
        starts = [0] * num_seqs
        if counts[0] < PROMPT_ROWS:  # penalties read as far as the longest context
            starts[0] = longest - counts[0]
        admitted, plain = [], SamplingParams(temperature=float(num_tokens == 1), seed=0)
        for slot in slots:
            prompt = [0] * (starts[slot] + counts[slot])
            # The last request's logprob count differs, which forces a copy of the others' logits.
            count = 0 if 0 < slot == num_seqs - 1 else most
            params = plain if is_plain else _costliest(count)
            first = None if is_plain or slot else max(starts[0] + 1, len(prompt) - 2 * PROMPT_ROWS)
            request = EngineCoreRequest("", prompt, params, vocab_size)
            admitted.append(AdmittedRequest(slot, request, prompt, first))
        return SchedulerOutput(
            admitted=admitted,
            block_copies=[(0, 0)] * min(num_seqs, BLOCKS_PER_COPY),
            slots=slots,
            num_computed_tokens=starts,
            num_new_tokens=counts,
            samples=[True] * num_seqs,
        )

    yield step(seqs, tokens)
    yield step(-(-tokens // longest), tokens)
    yield step(seqs, seqs)
    if proposer and seqs < (rows := min(tokens, PROMPT_ROWS)):  # draft rows all need logits
        checked = step(seqs, rows)
        counts = enumerate(checked.num_new_tokens)
        checked.add_drafts({slot: [0] * (count - 1) for slot, count in counts if count > 1})
        yield checked
    if proposer and proposer.is_on_device and min(tokens, longest // 2) >= 2:
        for drafts_in_flight in ({}, {0: 1}):  # a check, and a step behind it
            checked = step(1, 2, is_plain=True)
            checked.num_computed_tokens, checked.drafts_in_flight = [0], drafts_in_flight
            checked.add_drafts({0: [0]})
            yield checked
    for count in (128, 32):  # quantized matmuls have separate kernels for mid-sized batches
        if count < tokens:
            yield step(min(count, seqs), count, is_plain=True)
    yield step(1, 1, is_plain=True)


def _costliest(num_logprobs: int) -> SamplingParams:
    return SamplingParams(
        seed=0,
        top_k=50,
        top_p=0.9,
        min_p=0.01,
        repetition_penalty=1.1,
        logit_bias={0: 1},
        logprobs=num_logprobs,
        prompt_logprobs=num_logprobs,
    )
