"""Seeded chi-square tests against what transformers' logits processors give."""

import numpy as np
import pytest
import torch
from scipy import stats
from transformers import generation as hf

from minivllm import SamplingParams
from minivllm.kernels.cpu import CpuKernels, native_module
from minivllm.kernels.gumbel import gumbel, row_keys
from minivllm.kernels.types import SamplingRows
from tests.checkpoints import save_tiny
from tests.generation import generate, load, random_prompt, their_logits

PROMPT = random_prompt(30, vocab_size=40)
DRAWS = 4000
CASES = [
    ({}, []),
    ({"temperature": 0.6}, [hf.TemperatureLogitsWarper(0.6)]),
    ({"temperature": 2.5}, [hf.TemperatureLogitsWarper(2.5)]),
    ({"top_k": 5}, [hf.TopKLogitsWarper(5)]),
    ({"top_p": 0.7}, [hf.TopPLogitsWarper(0.7)]),
    ({"min_p": 0.1}, [hf.MinPLogitsWarper(0.1)]),
    ({"repetition_penalty": 1.8}, [hf.RepetitionPenaltyLogitsProcessor(1.8)]),
    (
        {"logit_bias": {4: 2.5, 9: -1.0}},
        [hf.SequenceBiasLogitsProcessor([[[4], 2.5], [[9], -1.0]])],
    ),
    (
        {"repetition_penalty": 1.3, "temperature": 1.4, "min_p": 0.03, "top_k": 15, "top_p": 0.85},
        [
            hf.RepetitionPenaltyLogitsProcessor(1.3),
            hf.TemperatureLogitsWarper(1.4),
            hf.MinPLogitsWarper(0.03),
            hf.TopKLogitsWarper(15),
            hf.TopPLogitsWarper(0.85),
        ],
    ),
]


def p_value(tokens, probabilities):
    counts = np.bincount(tokens, minlength=len(probabilities))
    expected = probabilities / probabilities.sum() * len(tokens)
    assert not counts[expected == 0].any(), "a forbidden token was drawn"
    rare, common = (expected > 0) & (expected < 5), expected >= 5
    pooled = [np.append(x[common], [x[rare].sum()] * int(rare.any())) for x in (counts, expected)]
    return stats.chisquare(*pooled).pvalue


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = save_tiny(tmp_path_factory.mktemp("model"), vocab_size=40)
    return folder, their_logits(folder, PROMPT)[-1:]


@pytest.fixture(scope="module", params=["cpu", pytest.param("reference", marks=pytest.mark.full)])
def llm(request, model):
    return load(model[0], attention_backend=request.param)


@pytest.mark.parametrize(("options", "processors"), CASES, ids=[str(case[0]) for case in CASES])
def test_first_tokens(model, llm, options, processors):
    scores = hf.LogitsProcessorList(processors)(torch.tensor([PROMPT]), model[1].clone())
    params = SamplingParams(n=DRAWS, seed=1, max_tokens=1, **options)
    tokens = [choice.token_ids[0] for choice in generate(llm, [PROMPT], params)[0].outputs]

    assert p_value(tokens, scores[0].double().softmax(-1).numpy()) > 1e-3
    # The test has the power to tell: it rejects the same draws at another temperature.
    assert p_value(tokens, (scores[0] * 1.3).double().softmax(-1).numpy()) < 1e-3


def keys(seeds=0, choices=0, positions=0):
    seeds, choices, positions = np.broadcast_arrays(seeds, choices, positions)
    return torch.from_numpy(
        row_keys(seeds.astype(np.int64), choices.astype(np.int32), positions.astype(np.int32))
    )


@pytest.mark.parametrize("axis", ["seeds", "choices", "positions"])
def test_neighbouring_draws_are_independent(axis):
    winners = gumbel(keys(**{axis: np.arange(40_000)}), 8).argmax(-1).numpy()
    assert p_value(winners[::2] * 8 + winners[1::2], np.ones(64)) > 1e-3


def test_the_tail_of_a_large_vocabulary_keeps_its_probability():
    # 150,000 tokens of probability 1e-7 each: noise with too few bits would never pick one.
    logits = torch.full((500, 150_001), float(np.log(1e-7)))
    logits[:, 0] = float(np.log(1 - 0.015))
    kernels, ones = CpuKernels(native_module("auto"), torch.float32, 2), torch.ones(500)
    hits = 0
    for seed in range(16):
        rows = SamplingRows(
            ones, (ones * 0).int(), ones, ones * 0, keys(seed, np.arange(500)), False
        )
        hits += int((kernels.sample(logits, rows) > 0).sum())
    assert stats.binomtest(hits, 8000, 0.015).pvalue > 1e-3
