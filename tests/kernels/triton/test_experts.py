"""The Triton kernels for mixtures of experts: on the card if there is one, else interpreted."""

import pytest
import torch

from minivllm import SamplingParams
from tests.checkpoints import MIXTRAL, QWEN3_MOE, save_tiny
from tests.generation import bits, generate, our_logprobs, random_prompt, their_logprobs
from tests.kernels.experts import (
    OTHER_ACTIVATIONS,
    Mixture,
    check_experts_elsewhere,
    check_routing,
    check_routing_options,
)
from tests.kernels.triton.backend import DEVICE, triton_kernels
from tests.kernels.triton.test_model import HEADS, load_triton, variants_met_only_while_serving
from tests.loading.quantized.matrices import BLOCK_SCHEMES, SCHEMES, name
from tests.worker.gpu.simulate import runner_of


def check(dtype, shape, batches):
    Mixture(triton_kernels(dtype), *shape).check(*batches)


def check_invariance(dtype, shape, tokens):
    mixture = Mixture(triton_kernels(dtype, batch_invariant=True), *shape)
    x, logits = mixture.inputs(tokens)
    x[5], logits[5] = torch.nan, torch.nan
    together = mixture(x, logits)
    for part in (slice(0, 1), slice(tokens - 9, tokens)):
        assert torch.equal(mixture(x[part], logits[part].clone()), together[part])


def test_routing():
    check_routing(triton_kernels())


@pytest.mark.parametrize(
    ("dtype", "tokens"), [(torch.float32, 20), (torch.float16, 20), (torch.bfloat16, 140)], ids=str
)
def test_against_the_reference(dtype, tokens):
    check(dtype, (75, 35, 5, 3, dtype == torch.float16), [tokens])


@pytest.mark.parametrize(("index", "tokens"), [(0, 30), (1, 2), (5, 2), (6, 2)])
def test_quantized_experts(index, tokens):
    check(torch.bfloat16, (136, 40, 3, 2, True, SCHEMES[index]), [tokens])


@pytest.mark.parametrize("scheme", BLOCK_SCHEMES, ids=name)
def test_experts_in_block_schemes(scheme):
    check(torch.bfloat16, (160, 32, 3, 1, True, scheme), [1])


@pytest.mark.parametrize("is_sigmoid", [False, True])
def test_routing_options(is_sigmoid):
    check_routing_options(triton_kernels(), is_sigmoid)


@pytest.mark.parametrize("activation", OTHER_ACTIVATIONS, ids=lambda each: each.kind)
def test_other_activations_with_biases(activation):
    check(torch.float32, (40, 35, 3, 2, True, None, activation), [3])


def test_experts_of_other_ranks_are_skipped():
    ordered = next(scheme for scheme in SCHEMES if scheme.is_ordered)
    check_experts_elsewhere(triton_kernels(torch.float32), ordered, tokens=3)


def test_lists_of_pairs_that_take_several_rounds():
    check(torch.bfloat16, (16, 8, 7, 5, True), [530])


def test_a_token_has_the_same_bits_in_any_batch():
    check_invariance(torch.float32, (32, 16, 4, 2, True), 30)


@pytest.mark.gpu
def test_compiled_at_size():
    assert DEVICE.type == "cuda"
    check_routing(triton_kernels())
    check(torch.bfloat16, (512, 192, 128, 8, True), (1, 33, 1100))
    check(torch.float16, (75, 35, 5, 3, False), (1, 140))
    check_invariance(torch.bfloat16, (512, 192, 8, 2, True), 700)


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", [SCHEMES[i] for i in (0, 1, 5, 6)] + BLOCK_SCHEMES, ids=name)
def test_quantized_experts_compiled(scheme):
    check(torch.bfloat16, (512, 256, 8, 2, True, scheme), (1, 300))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    fields = QWEN3_MOE | HEADS | {"num_hidden_layers": 1, "moe_intermediate_size": 24}
    return save_tiny(tmp_path_factory.mktemp("model"), **fields)


def test_serving_compiles_nothing(model, monkeypatch):
    assert variants_met_only_while_serving(model, monkeypatch) == set()


@pytest.mark.slow
def test_graphs_replay_what_an_eager_step_does_and_never_wait(model, tmp_path):
    def run(**options):
        limits = {"max_num_seqs": 2, "max_num_batched_tokens": 4, "num_gpu_blocks_override": 16}
        llm = load_triton(model, batch_invariant=True, **limits, **options)
        params = [SamplingParams(temperature=0, max_tokens=n, logprobs=0) for n in (1, 2)]
        with runner_of(llm).gpu.forbid_syncs():
            return [bits(result) for result in generate(llm, [[3, 4], [5]], params)]

    graphs = {"cudagraph_capture_sizes": [1, 4], "cache_dir": tmp_path}
    assert run(enforce_eager=False, compilation_config=graphs, optimization_level=2) == run()


def check_model(model, length, **options):
    llm = load_triton(model, max_num_batched_tokens=16, max_num_seqs=4, **options)
    tokens, ours = our_logprobs(llm, random_prompt(length), max_tokens=length // 3)
    torch.testing.assert_close(ours, their_logprobs(model, tokens), rtol=0, atol=1e-3)
    return runner_of(llm).model


@pytest.mark.slow
def test_experts_are_the_first_to_be_offloaded(model):
    loaded = check_model(model, 3, cpu_offload_gb=1e-4)
    matrices = {name: getattr(layer, "matrix", None) for name, layer in loaded.named_modules()}
    on_host = [name for name, matrix in matrices.items() if matrix and matrix.is_offloaded]
    assert on_host == ["model.layers.0.mlp.experts_gate_up", "model.layers.0.mlp.experts_down"]


@pytest.mark.gpu
@pytest.mark.parametrize("offloaded", [0, 1])
@pytest.mark.parametrize("fields", [MIXTRAL, QWEN3_MOE], ids=["mixtral", "qwen3"])
def test_a_model_in_cuda_graphs_matches_transformers(tmp_path, fields, offloaded):
    options = {"enforce_eager": False, "num_gpu_blocks_override": 16, "cpu_offload_gb": offloaded}
    check_model(save_tiny(tmp_path, **fields), 40, **options)
