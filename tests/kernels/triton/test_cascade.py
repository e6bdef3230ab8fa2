"""Cascade attention in Triton: the plan, the kernels, and whole steps in graphs."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from minivllm import SamplingParams
from minivllm.kernels.step_layout import StepLayout
from minivllm.kernels.transfer import Transfer
from minivllm.kernels.types import AttentionSpec, ForwardBatch, KVCache
from minivllm.protocol.cache import FULL, KVCacheSpec
from minivllm.protocol.core import EngineInfo
from minivllm.tools.check_gpu.speculation import REPEATING
from minivllm.worker.gpu import cascade
from tests.checkpoints import save_tiny
from tests.generation import generate, load, random_prompt
from tests.kernels.paged import assert_close, ints, randn
from tests.kernels.triton.backend import DEVICE, reference, triton_kernels
from tests.worker.gpu.simulate import runner_of

# isort: split
from minivllm.kernels.triton import cascade as kernel


def planned(requests, padding=0):
    """A request is its length, its new tokens, the earlier one that it starts like, and how far.

    The KV is Llama-3.1-8B's. Returns the batch, which has prefixes only if they pay.
    """
    lengths, counts, _, _ = np.array(requests, np.int32).T
    seqs, tokens, longest = len(requests), int(counts.sum()), int(lengths.max())
    slots, width = np.arange(seqs, dtype=np.int32)[::-1], -(-longest // 16)
    table = np.random.default_rng(0).permutation(seqs * width).astype(np.int32).reshape(seqs, -1)
    for slot, (_, _, parent, alike) in zip(slots, requests, strict=True):
        table[slot, : alike // 16] = table[slots[parent], : alike // 16]
    starts = np.cumsum([0, *counts], dtype=np.int32)
    info = EngineInfo("", "", "", longest, seqs + padding, tokens + padding, 1, 0, 0, 1)
    inputs, spec = SimpleNamespace(host_block_tables=table[None]), KVCacheSpec(16, 65536, (FULL,))
    finder = cascade.Cascade(info, spec, 1, inputs, Transfer(), is_allowed=True)
    finder.plan(StepLayout(slots, starts, lengths, None, tokens, counts.max()))

    padded = [[*starts, *[tokens] * padding], *([*x, *[0] * padding] for x in (lengths, slots))]
    fields = ints([0] * (tokens + padding)), None, *map(ints, padded), torch.from_numpy(table[None])
    batch = ForwardBatch(*fields, None, int(counts.max()))
    return finder.attach(batch) if finder.is_on else batch


def groups(batch):
    """The length of each prefix, and the tokens that read it."""
    p = batch.prefixes
    spans = zip(p.lengths.tolist(), p.query_start, p.query_start[1:], strict=False) if p else []
    return sorted((length, p.tokens[a:b].tolist()) for length, a, b in spans if length)


@pytest.mark.parametrize(
    ("requests", "expected"),
    [
        ([(4100, 1, 0, 4000)] * 32, [(3840, list(range(32)))]),
        ([(4100, 1, 0, 4000)] * 8, []),
        ([(4100, 1, 0, 200)] * 32, []),
        ([(4100, 17, 0, 4000)] * 32, []),
        (
            [(9000, 1, 0, 8192)] * 8 + [(600, 1, 0, 512)] * 90,
            [(512, list(range(8, 98))), (8192, list(range(8)))],
        ),
    ],
    ids=["pays", "too few", "too short", "prompts", "nested"],
)
def test_the_plan(requests, expected):
    assert groups(planned(requests)) == expected


@pytest.fixture
def eagerly(monkeypatch):
    """Short prefixes pay. Returns the number of tokens that read one, in each call so far."""
    monkeypatch.setattr(cascade, "UNIT", 16)
    monkeypatch.setattr(cascade, "LEAST_SAVED_BYTES", 1)
    counts, run = [], kernel._add_prefixes.run
    monkeypatch.setattr(
        kernel._add_prefixes, "run", lambda *a, **k: [counts.append(a[5].clone()), run(*a, **k)]
    )
    return counts


def moved(value):
    if hasattr(value, "__dataclass_fields__"):
        return type(value)(*map(moved, vars(value).values()))
    return value.to(DEVICE) if torch.is_tensor(value) else value


@pytest.mark.parametrize(
    ("dtype", "num_sms", "changes"),
    [
        pytest.param(torch.float32, 1, {"soft_cap": 3.0}, marks=pytest.mark.full),
        (torch.float16, 3, {}),
        pytest.param(
            torch.float16, 3, {"sinks": torch.tensor([3.0, 6, 200])}, marks=pytest.mark.slow
        ),
    ],
    ids=["whole", "split", "sinks"],
)
def test_two_groups_with_drafts_among_other_requests(eagerly, dtype, num_sms, changes):
    requests = [(150, 1, 0, 0), (40, 2, 1, 0), (30, 20, 2, 0), (290, 3, 0, 144), (36, 1, 1, 32)]
    requests += [(147, 2, 0, 144), (33, 1, 1, 32), (9, 1, 7, 0), (160, 1, 0, 144), (50, 4, 1, 32)]
    batch, spec = planned(requests, padding=2), replace(AttentionSpec(3, 1, 24, 0.4), **changes)
    assert groups(batch) == [
        (32, [1, 2, 26, 29, 32, 33, 34, 35]),
        (144, [0, 23, 24, 25, 27, 28, 31]),
    ]
    q = randn(len(batch.token_ids), 3, 24, dtype=dtype)
    cache = KVCache(randn(batch.block_tables.numel(), 2, 16, 1, 24, dtype=dtype, seed=1), 16, 0)

    kernels = triton_kernels(dtype, num_sms=num_sms)
    actual = kernels.paged_attention(*map(moved, (q, cache, batch, spec)))

    assert_close(actual[:-2], reference(dtype).paged_attention(q, cache, batch, spec)[:-2], dtype)
    assert eagerly == [15]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its second layer has a window, and must not cascade."""
    window = {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    return save_tiny(tmp_path_factory.mktemp("model"), "qwen3", **window, **heads)


def load_triton(model, **options):
    limits = {"max_num_seqs": 6, "max_num_batched_tokens": 32, "max_model_len": 64}
    return load(
        model, device="auto", attention_backend="triton", dtype="float32",
        num_gpu_blocks_override=64, **limits, **options,
    )  # fmt: skip


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"compilation_config": {"cudagraph_capture_sizes": [6, 12]}},
        {"compilation_config": {"cudagraph_capture_sizes": [6, 12], "cudagraph_mode": "PIECEWISE"}},
        pytest.param({"enforce_eager": True}, marks=pytest.mark.full),
    ],
    ids=["graphs", "piecewise", "eager"],
)
def test_a_model_answers_as_on_the_cpu(model, eagerly, options):
    """A mixed step, a decode, and a step with no group."""
    prefix = random_prompt(16)
    prompts = [prefix + random_prompt(2, i + 1) for i in range(4)] + [[5, 6]]
    params = [SamplingParams(temperature=0, max_tokens=n, logprobs=0) for n in (2, 2, 2, 3, 3)]

    def answers(llm):
        generate(llm, [[*prefix, 3]], SamplingParams(max_tokens=1))
        eagerly.clear()
        outputs = [result.outputs[0] for result in generate(llm, prompts, params)]
        return [(t, x.logprob) for out in outputs for e in out.logprobs for t, x in e.items()]

    expected, llm = answers(load(model, dtype="float32")), load_triton(model, **options)
    with runner_of(llm).gpu.forbid_syncs():
        actual = answers(llm)
    torch.testing.assert_close(torch.tensor(actual), torch.tensor(expected), rtol=0, atol=1e-4)
    assert eagerly == [8, 4] or DEVICE.type == "cuda"  # a real graph launches with no Python


@pytest.mark.slow
def test_a_step_behind_accepted_drafts_cascades(model, eagerly):
    prefix = random_prompt(16)
    prompts = [prefix + random_prompt(1, i + 1) for i in range(4)]
    params = SamplingParams(temperature=0, max_tokens=6, logprobs=0, allowed_token_ids=[7])

    def logprobs(llm):
        generate(llm, [[*prefix, 3]], SamplingParams(max_tokens=1))
        results = generate(llm, prompts, params)
        return torch.tensor([[e[7].logprob for e in r.outputs[0].logprobs] for r in results])

    drafts = REPEATING | {"num_speculative_tokens": 1}
    llm = load_triton(model, enforce_eager=True, speculative_config=drafts)
    cascade, offsets = runner_of(llm).cascade, []
    plan = cascade.plan
    cascade.plan = lambda step: [plan(step), offsets.append(cascade.is_on and step.offsets)]
    expected = logprobs(load(model, dtype="float32"))
    torch.testing.assert_close(logprobs(llm), expected, rtol=0, atol=1e-4)
    assert any(torch.is_tensor(each) and each.all() for each in offsets)


@pytest.mark.parametrize(
    "options", [{}, {"disable_cascade_attn": True}, {"batch_invariant": True}], ids=str
)
def test_options_that_switch_it_off(model, eagerly, options):
    llm = load_triton(model, enforce_eager=True, **options)
    runner = runner_of(llm)
    assert runner.cascade.graph_sizes([6]) == ([] if options else [6])
    runner.inputs.host_block_tables[:] = 1  # all share everything
    slots, starts = np.arange(6), np.arange(7)
    runner.cascade.plan(StepLayout(slots, starts, np.full(6, 40), None, 6, 1))
    assert runner.cascade.is_on == (not options)
