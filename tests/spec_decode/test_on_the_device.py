"""On a GPU, the host launches a step's draft passes and its check while the last check runs."""

import functools
import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from minivllm import SamplingParams
from minivllm.sampling_params import StructuredOutputsParams
from minivllm.spec_decode.policy import AdaptivePolicy
from tests.checkpoints import save_tiny
from tests.engine.text.small_tokenizers import byte_level
from tests.executor.in_workers import spoil_draft_model
from tests.generation import bits, generate, load, random_prompt
from tests.spec_decode.mtp_heads import Head
from tests.spec_decode.scripted import counted, counts, proposer_of
from tests.spec_decode.test_draft_model import drafted_by
from tests.spec_decode.test_mtp import fixed
from tests.worker.gpu.simulate import PlainKernels, mixed_answers, rehearse, runner_of, save_hybrid

PROMPTS = [random_prompt(9), random_prompt(5, seed=1)]
PARAMS = SamplingParams(seed=0, max_tokens=15, ignore_eos=True, logprobs=1, frequency_penalty=0.5)
# With so few tokens to choose from, any draft is right about half of the time.
COIN = SamplingParams(seed=0, max_tokens=40, temperature=2, allowed_token_ids=[7, 8], logprobs=0)
GRAPHS = {"compilation_config": {"cudagraph_capture_sizes": [2, 8]}}


class PlanningKernels(PlainKernels):
    plans_on_host = True


@pytest.fixture(scope="module")
def plain(model):
    return rehearse(model, enforce_eager=True)


def trace(llm):
    """Collects d for a draft pass, T for the target's, s for its sampling, and w for a wait."""
    runner, events = runner_of(llm), []
    proposer, record_event = runner.drafter.proposer, runner.gpu.record_event

    def noting(event, call):
        return lambda *args: (events.append(event), call(*args))[1]

    proposer.extend = noting("d", proposer.extend)
    runner.forward = noting("T", runner.forward)
    runner.sampler.sample = noting("s", runner.sampler.sample)
    runner.gpu.record_event = lambda: noting("w", record_event())
    return events


def spy_on_drafts(llm):
    """Collects each draft token's logits, with the tokens before it and how many are drafts."""
    proposer, found = proposer_of(llm), []
    history, sample_next = proposer.runner.inputs.history, proposer.sample_next

    def spy(drafts, layout, logits):
        offsets = [0] * len(drafts) if layout.offsets is None else layout.offsets.clone()
        for draft, offset, row in zip(drafts, offsets, logits, strict=True):
            tokens = history[draft.slot].clone()
            found.append((tokens, draft.end, offset, len(draft.token_ids), row.clone()))
        sample_next(drafts, layout, logits)

    proposer.sample_next = spy
    return lambda: [
        (tokens[: end + offset].tolist(), int(offset), depth, logits)
        for tokens, end, offset, depth, logits in found
    ]


def test_a_step_is_launched_before_the_host_waits_for_the_check_before_it(model, plain):
    llm = rehearse(model, **drafted_by(model), **GRAPHS)
    events, proposer, rows = trace(llm), proposer_of(llm), []
    forward = proposer._forward
    proposer._forward = lambda layout: rows.append(layout.max_query_len) or forward(layout)
    with runner_of(llm).gpu.forbid_syncs():
        results, drafted, accepted = counted(llm, PROMPTS, PARAMS)
    assert [*map(bits, results)] == [*map(bits, generate(plain, PROMPTS, PARAMS))]
    assert accepted == drafted == 18
    assert re.fullmatch("TsTw+(sdddTw+){3}sTw+sw+", "".join(events))
    assert rows[-3:] == [2, 1, 1]  # the KV of accepted drafts is not computed again


def test_requests_that_stop_inside_a_draft_leave_no_count_to_their_slots(model, plain):
    """The penalty makes each token depend on the last few, for the draft too."""
    llm = rehearse(model, **drafted_by(model), **GRAPHS, max_num_seqs=3)
    shared = {"allowed_token_ids": [7, 8, 9], "stop_token_ids": [9], "frequency_penalty": 2}
    params = [replace(COIN, seed=i, max_tokens=24, min_tokens=i * 2, **shared) for i in range(8)]
    prompts = [random_prompt(3 + i, seed=i) for i in range(8)]
    with runner_of(llm).gpu.forbid_syncs():
        results = generate(llm, prompts, params)
        assert [*map(bits, results)] == [*map(bits, generate(plain, prompts, params))]
        unstopped = [replace(each, min_tokens=0, stop_token_ids=[]) for each in params]
        _, drafted, accepted = counted(llm, prompts, unstopped)
    assert {result.outputs[0].finish_reason for result in results} == {"stop"}
    assert accepted == drafted > 100


def test_the_adaptive_policy_does_not_wait_either(model, plain, monkeypatch):
    """Its estimates are fixed here, since they would follow the speed of this machine."""
    llm = rehearse(model, **drafted_by(model, adaptive=True), **GRAPHS)
    policy = runner_of(llm).drafter.policy
    for rows in (2, 2, 8):
        policy._costs.record(2, rows, 1.0)
    policy.note_rate(10**6, 1.0)
    proposer_of(llm).relative_cost = 0.01
    monkeypatch.setattr(AdaptivePolicy, "learn_costs", lambda *_: None)
    events, before = trace(llm), policy._acceptance.mean
    with runner_of(llm).gpu.forbid_syncs():
        results, drafted, accepted = counted(llm, PROMPTS, PARAMS)
    assert [*map(bits, results)] == [*map(bits, generate(plain, PROMPTS, PARAMS))]
    assert accepted == drafted > 0
    assert re.search("(sdddTw+){2}", "".join(events))
    assert "dw" not in "".join(events)
    assert policy._acceptance.mean > before


@pytest.mark.parametrize("options", [{"async_scheduling": False}, {"kernels": PlanningKernels}])
def test_steps_that_cannot_overlap_keep_their_drafts_on_the_device(model, plain, options):
    llm = rehearse(model, **drafted_by(model), **GRAPHS, **options)
    events = trace(llm)
    with runner_of(llm).gpu.forbid_syncs():
        results, drafted, accepted = counted(llm, PROMPTS, PARAMS)
    assert [*map(bits, results)] == [*map(bits, generate(plain, PROMPTS, PARAMS))]
    assert accepted == drafted > 0
    assert "dddTsw" in "".join(events)
    assert "sd" not in "".join(events)


def test_a_draft_model_follows_any_number_of_accepted_tokens(model, plain, tmp_path):
    """A draft's logits are right only if all of its KV is."""
    other = save_tiny(tmp_path, hidden_size=32, num_key_value_heads=1)
    llm = rehearse(model, **drafted_by(other), **GRAPHS, block_size=4)
    read = spy_on_drafts(llm)
    with runner_of(llm).gpu.forbid_syncs():
        results = generate(llm, PROMPTS, COIN)
        longer = [[*r.prompt_token_ids, *r.outputs[0].token_ids] for r in results]
        generate(llm, longer, PARAMS)  # its prefix hit has the draft's KV too
    assert [*map(bits, results)] == [*map(bits, generate(plain, PROMPTS, COIN))]
    assert {offset for _, offset, _, _ in read()} == {0, 1, 2, 3}
    reference = AutoModelForCausalLM.from_pretrained(other).requires_grad_(False)
    for tokens, _, _, logits in read():
        expected = reference(torch.tensor([tokens])).logits[0, -1]
        torch.testing.assert_close(logits, expected, rtol=0, atol=1e-3)


def test_the_head_of_a_recurrent_model_follows_any_number_of_accepted_tokens(tmp_path):
    head = Head(save_hybrid(tmp_path, tie_word_embeddings=False)).save()
    llm = rehearse(head.folder, speculative_config=fixed(3), **GRAPHS, block_size=4)
    plain = rehearse(head.folder, spec_method="none", enforce_eager=True, block_size=4)
    read, params = spy_on_drafts(llm), replace(COIN, max_tokens=70)  # past a state's snapshot
    with runner_of(llm).gpu.forbid_syncs():
        results = generate(llm, PROMPTS, params)
    assert [*map(bits, results)] == [*map(bits, generate(plain, PROMPTS, params))]
    assert {offset for _, offset, _, _ in read()} == {0, 1, 2, 3}
    for tokens, _, depth, logits in read()[::5]:
        torch.testing.assert_close(logits, head.draft_logits(tokens, depth), rtol=0, atol=1e-3)
    longer = [[*PROMPTS[0], *results[0].outputs[0].token_ids]]
    (again,), (expected,) = (generate(each, longer, PARAMS) for each in (llm, plain))
    assert again.num_cached_tokens == 64
    assert bits(again) == bits(expected)


@pytest.mark.parametrize("length", range(5, 10))
def test_a_request_fails_just_where_it_would_without_drafts(model, length):
    """So some fail after accepted tokens, when the next step has already been launched."""

    def run(llm):
        sampler = runner_of(llm).sampler
        sample = sampler.sample

        def spoil(logits, slots, positions, masks):
            is_spoiled = (sampler._options["seed"][slots] == 1) & (positions == 9 + length)
            for row in np.flatnonzero(is_spoiled):
                logits[row] = torch.nan
            return sample(logits, slots, positions, masks)

        sampler.sample = spoil
        engine, finished = llm.llm_engine, {}
        for seed in (1, 0):
            prompt = {"prompt_token_ids": PROMPTS[0]}
            engine.add_request(str(seed), prompt, replace(PARAMS, seed=seed))
        while engine.has_unfinished_requests():
            finished |= {output.request_id: bits(output) for output in engine.step()}
        return finished

    found = run(rehearse(model, **drafted_by(model), enforce_eager=True))
    assert found == run(rehearse(model, enforce_eager=True))
    ((token_ids, _, finish_reason),), _ = found["1"]
    assert (len(token_ids), finish_reason) == (length, "error")


def test_grammars_read_their_drafts_from_the_device(tmp_path):
    pytest.importorskip("llguidance")
    from tests.engine.text.structured.conftest import save_with_tokenizer

    model = save_with_tokenizer(tmp_path, byte_level())
    start = functools.partial(rehearse, model, skip_tokenizer_init=False, enforce_eager=True)
    llm = start(**drafted_by(model))
    a, b, c = (llm.get_tokenizer().encode(t, add_special_tokens=False)[0] for t in "abc")
    coin = replace(COIN, allowed_token_ids=[a, b, c], ignore_eos=False)
    params = [
        replace(coin, structured_outputs=regex and StructuredOutputsParams(regex=regex))
        for regex in ("([ab][bc]){30}", "[ab]{9}d", None)  # the second can never end
    ]
    with runner_of(llm).gpu.forbid_syncs():
        results, drafted, accepted = counted(llm, PROMPTS[:1] * 3, params)
    assert [*map(bits, results)] == [*map(bits, generate(start(), PROMPTS[:1] * 3, params))]
    assert [result.outputs[0].finish_reason for result in results] == ["length", "error", "length"]
    assert drafted > accepted > 20


@pytest.mark.slow
def test_rejected_drafts_and_preemption_change_no_bit(model, plain, tmp_path):
    other = save_tiny(tmp_path, hidden_size=32, num_key_value_heads=1)
    llm = rehearse(
        model,
        **drafted_by(other),
        **GRAPHS,
        block_size=4,
        num_gpu_blocks_override=40,
        max_model_len=64,
    )
    with runner_of(llm).gpu.forbid_syncs():
        assert mixed_answers(llm) == mixed_answers(plain)
    drafted, accepted = counts(llm)
    assert drafted > accepted > 0
    assert any(m.value for m in llm.get_metrics() if m.name == "vllm:num_preemptions")


@pytest.mark.full
def test_the_head_of_a_recurrent_model_on_the_triton_kernels(tmp_path):
    """Batch-invariant, so that neither drafts nor padding change a bit."""
    model = Head(save_hybrid(tmp_path, tie_word_embeddings=False)).save().folder
    options = {"device": "auto", "attention_backend": "triton", "batch_invariant": True}
    options |= {"max_num_seqs": 2, "max_num_batched_tokens": 8, "max_model_len": 32}
    start = functools.partial(load, model, num_gpu_blocks_override=16, **options)
    params = SamplingParams(
        seed=0, temperature=9, max_tokens=7, allowed_token_ids=[7, 8], logprobs=0
    )
    llm = start(speculative_config=fixed(2), compilation_config={"cudagraph_capture_sizes": [2, 4]})
    events = trace(llm)
    with runner_of(llm).gpu.forbid_syncs():
        (result,), _, accepted = counted(llm, [[3, 4, 5]], params)
    (expected,) = generate(start(spec_method="none", enforce_eager=True), [[3, 4, 5]], params)
    assert bits(result) == bits(expected)
    assert accepted
    assert "ddT" in "".join(events)


def test_a_pending_draft_ends_at_an_eos_token(model, plain):
    llm = rehearse(model, **drafted_by(model), enforce_eager=True)
    eos = llm.llm_engine.model_config.eos_token_ids[0]
    params = [
        SamplingParams(seed=0, max_tokens=12, min_tokens=least, logit_bias={eos: 100}, logprobs=0)
        for least in (1, 2, 3, 4)
    ]
    results = generate(llm, PROMPTS * 2, params)
    assert [len(result.outputs[0].token_ids) for result in results] == [2, 3, 4, 5]
    assert [*map(bits, results)] == [*map(bits, generate(plain, PROMPTS * 2, params))]


@pytest.mark.full
def test_ranks_whose_copies_of_a_draft_model_differ_check_the_same_drafts(tmp_path):
    model = save_tiny(tmp_path, num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=2)
    options = {"attention_backend": "triton", "enforce_eager": True, "max_model_len": 32}
    options |= {"max_num_seqs": 1, "max_num_batched_tokens": 8, "num_gpu_blocks_override": 8}
    llm = load(model, tensor_parallel_size=2, **options, **drafted_by(model))
    llm.collective_rpc(spoil_draft_model, args=(1,))
    params = replace(PARAMS, temperature=0, max_tokens=11)
    (result,), drafted, accepted = counted(llm, [[3, 4, 5]], params)
    llm.llm_engine.shutdown()
    (expected,) = generate(load(model), [[3, 4, 5]], params)
    assert result.outputs[0].token_ids == expected.outputs[0].token_ids
    assert accepted == drafted == 6
