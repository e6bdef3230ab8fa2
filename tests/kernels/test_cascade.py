"""On the C++ kernels, reading a shared prefix together changes no bit."""

from dataclasses import replace

import pytest
import torch

from minivllm import SamplingParams
from minivllm.kernels.cpu import CpuKernels
from minivllm.kernels.reference import Kernels
from minivllm.kernels.types import AttentionSpec
from tests.checkpoints import save_tiny
from tests.generation import bits, generate, load, random_prompt
from tests.kernels.paged import SINKS, Paged, assert_close

SPEC = AttentionSpec(6, 2, 32, 0.2)
# Each request's length, the earlier one that it starts like, and for how many tokens. There are two
# prefixes, the first with a longer one nested in it, and requests that share too little or nothing.
TREE = [(800, 0, 0), (560, 1, 0), (300, 0, 290), (790, 0, 780), (530, 1, 520), (300, 5, 0)]
TREE += [(1030, 0, 780), (280, 1, 200)]


def last_step(kernels, spec, tree, counts, block_size=16):
    paged = Paged(kernels, spec, [length for length, _, _ in tree], block_size)
    for i, (length, parent, tokens) in enumerate(tree):
        blocks = tokens // block_size
        paged.tables[0, i, :blocks] = paged.tables[0, parent, :blocks].clone()
        paged.done[i] = blocks * block_size
        paged.step([(length - counts[i] - paged.done[i]) * (j == i) for j in range(len(tree))])
    return torch.cat(paged.step(counts, padding=1))


def saved_reads(module, spec, tree, counts, block_size=16, threads=2, dtype=torch.bfloat16):
    """Of the last step, for one KV head. Its outputs are checked."""
    plain, kernels = CpuKernels(module, dtype, 1), CpuKernels(module, dtype, threads)
    plain.cascades = False
    ours, theirs = (last_step(k, spec, tree, counts, block_size) for k in (kernels, plain))
    assert torch.equal(ours, theirs)
    assert plain.native.saved_reads == 0
    return kernels.native.saved_reads / spec.num_kv_heads


def test_the_reference_agrees(module):
    kernels = CpuKernels(module, torch.float32, 2), Kernels(torch.device("cpu"), torch.float32)
    assert_close(*(last_step(k, SPEC, TREE, [2] * len(TREE)) for k in kernels), torch.float32)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("threads", [1, 3])
def test_nested_prefixes_with_drafts(module, dtype, threads):
    counts = [1, 4, 3, 5, 1, 2, 7, 1]
    assert saved_reads(module, SPEC, TREE, counts, 16, threads, dtype) == 1 + 3 + 2 + 3


@pytest.mark.parametrize(
    ("changes", "block_size", "saved"),
    [
        ({}, 7, 9),
        ({}, 512, 6),
        ({"soft_cap": 2.0}, 16, 9),
        pytest.param({"sinks": SINKS}, 16, 9, id="sinks"),
        ({"is_causal": False}, 16, 9),
        ({"window": 795}, 16, 3),  # the requests that it has passed read alone
    ],
    ids=str,
)
def test_other_layers_and_blocks(module, changes, block_size, saved):
    spec = replace(SPEC, **changes)
    assert saved_reads(module, spec, TREE, [3] * len(TREE), block_size) == saved


def test_a_prompt_reads_alone_and_many_requests_in_several_bundles(module):
    tree = [(300, 0, 0)] + [(260 + i, 0, 256) for i in range(40)]
    assert saved_reads(module, SPEC, tree, [30] + [1] * 40) == 40 - 2


@pytest.mark.parametrize("eager", [False, True], ids=["recorded", "eager"])
def test_the_option_switches_it_off(tmp_path, eager):
    model, prefixes = save_tiny(tmp_path), [random_prompt(530), random_prompt(270, 1), []]
    prompts = [prefixes[i % 3] + random_prompt(3 + i, 2 + i) for i in range(7)]
    params = SamplingParams(seed=1, n=2, max_tokens=4, ignore_eos=True, logprobs=2)

    def run(**options):
        llm = load(model, enforce_eager=eager, num_gpu_blocks_override=200, **options)
        kernels = llm.llm_engine._core.executor.worker.runner.kernels
        return [bits(r) for r in generate(llm, prompts, params)], kernels.native.saved_reads

    (ours, saved), (plain, none) = run(), run(disable_cascade_attn=True)
    assert ours == plain
    assert saved > none == 0
