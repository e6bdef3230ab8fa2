"""Whole models with --linear-backend humming and --moe-backend humming, beside Triton's."""

import pytest
import torch
from safetensors.torch import load_file
from torch._dynamo.utils import counters

from minivllm import SamplingParams
from minivllm.kernels.ranks import Ranks
from minivllm.kernels.reference import Kernels
from minivllm.layers.linear import Linear
from minivllm.loading import loader, stored
from minivllm.loading.build import build_model
from minivllm.loading.quantized import packed
from minivllm.worker.kernel_libraries import log_libraries
from minivllm.worker.weights import store
from tests.checkpoints import QWEN3_MOE, save_tiny
from tests.executor.shards import model_config
from tests.generation import bits, generate, random_prompt
from tests.kernels.triton import fake_humming
from tests.kernels.triton.backend import DEVICE, triton_kernels
from tests.kernels.triton.test_humming import BF16, calls, with_humming  # noqa: F401
from tests.kernels.triton.test_model import load_triton
from tests.loading.quantized.matrices import error
from tests.loading.quantized.packed_models import PACKED
from tests.lora.adapters import save_adapter
from tests.worker.gpu.simulate import runner_of, save_hybrid

# isort: split
from minivllm.kernels.triton import humming

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("calls")]
HUMMING = {"linear_backend": "humming", "moe_backend": "humming"}
SIZES = {"hidden_size": 256, "head_dim": 64, "num_attention_heads": 2, "num_key_value_heads": 2}
SIZES |= {"num_hidden_layers": 1, "intermediate_size": 256}
# Every token takes both experts, so that no rounding can change its route.
EXPERTS = QWEN3_MOE | {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
PARAMS = SamplingParams(temperature=0, max_tokens=1, logprobs=0, prompt_logprobs=0)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("model"), **SIZES | EXPERTS)


def start(model, **options):
    fixed = {"max_num_seqs": 1, "max_num_batched_tokens": 4, "num_gpu_blocks_override": 8}
    return load_triton(model, dtype="bfloat16", quantization="int4", **fixed | options)


def logprobs(llm, lora=None):
    prompt = random_prompt(4)
    (result,) = llm.generate(
        {"prompt_token_ids": prompt}, PARAMS, lora_request=lora, use_tqdm=False
    )
    pairs = zip(result.prompt_logprobs[1:], prompt[1:], strict=True)
    return torch.tensor([entry[token].logprob for entry, token in pairs])


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0.06)


def matrices(model):
    return [layer.matrix for layer in model.modules() if isinstance(layer, Linear)]


def test_updates_sleep_and_memory(model, monkeypatch):
    for module in stored, store:  # chunks that end within a panel
        monkeypatch.setattr(module, "CHUNK_ELEMENTS", 100 * 256)
    ours, theirs = start(model, **HUMMING), start(model)
    assert [m.is_repacked for m in matrices(runner_of(ours).model) if m.scheme] == [True] * 4
    sizes = [[m.data.nbytes for m in matrices(runner_of(llm).model)] for llm in (ours, theirs)]
    assert sizes[0] == sizes[1]
    assert_close(before := logprobs(ours), logprobs(theirs))

    # One part of a fused matrix, and one of one expert.
    weights = load_file(f"{model}/model.safetensors")
    update = [(n, -x) for n, x in weights.items() if "v_proj" in n or "experts.1.up" in n]
    assert len(update) == 2
    for llm in ours, theirs:
        llm.apply_model(lambda model: model.load_weights(update))
    assert_close(after := logprobs(ours), logprobs(theirs))
    assert (after - before).abs().max() > 0.3
    ours.sleep(1)
    ours.wake_up()
    assert logprobs(ours).equal(after)
    ours.sleep(2)
    ours.wake_up()
    ours.collective_rpc("reload_weights")
    assert logprobs(ours).equal(before)


def test_compiled_in_graphs_with_no_wait(model, tmp_path):
    def run(llm):
        with runner_of(llm).gpu.forbid_syncs():
            return bits(generate(llm, [random_prompt(3)], PARAMS)[0])

    graphs = {"cudagraph_capture_sizes": [3], "mode": 3, "backend": "eager", "cache_dir": tmp_path}
    counters.clear()
    llm = start(model, enforce_eager=False, compilation_config=graphs, **HUMMING)
    assert run(llm) == run(start(model, **HUMMING))
    assert not counters["graph_break"]


@pytest.mark.full
def test_lora_on_experts_and_dora(model, tmp_path):
    stacks = {"target_modules": ["q_proj"], "target_parameters": ["gate_up_proj", "down_proj"]}
    dora = {"target_modules": ["v_proj", "o_proj"], "use_dora": True}
    ours, theirs = (start(model, enable_lora=True, **options) for options in (HUMMING, {}))
    for index, config in enumerate([stacks, dora]):
        lora = save_adapter(model, str(tmp_path / str(index)), size=1, r=8, **config)
        assert_close(logprobs(ours, lora), logprobs(theirs, lora))
        assert (logprobs(ours, lora) - logprobs(ours)).abs().max() > 0.2


@pytest.mark.full
def test_offloaded_matrices_stay_on_triton(model, log):
    """The smaller of the two stacks of experts leaves the GPU."""
    llm = start(model, cpu_offload_gb=1e-6, **HUMMING)
    log.set_level("INFO", "minivllm")
    log_libraries(runner_of(llm).model, runner_of(llm).config)
    assert "--moe-backend humming takes 1 of 2 quantized" in log.text
    assert "--linear-backend humming takes 2 of 2 quantized" in log.text
    assert_close(logprobs(llm), logprobs(start(model)))


@pytest.mark.full
def test_a_draft_model(model):
    draft = {"model": model, "quantization": "int4", "num_speculative_tokens": 1}
    llm = start(model, speculative_config=draft, **HUMMING)
    llm.sleep()
    llm.wake_up()
    runner = runner_of(llm)
    pairs = [*zip(matrices(runner.model), matrices(runner.drafter.proposer.model), strict=True)]
    assert sum(own.is_repacked and own.data.equal(target.data) for target, own in pairs) == 4
    params = SamplingParams(temperature=0, max_tokens=3, ignore_eos=True)
    ours, plain = (generate(each, [[5, 6]], params)[0] for each in (llm, start(model, **HUMMING)))
    assert bits(ours) == bits(plain)


def test_a_model_with_nothing_to_take_gets_a_warning(tiny_llama, log):
    options = {"max_num_seqs": 1, "max_num_batched_tokens": 2, "num_gpu_blocks_override": 8}
    load_triton(tiny_llama, dtype="bfloat16", linear_backend="humming", **options)
    assert {x.levelname for x in log.records if "humming takes 0 of 0" in x.message} == {"WARNING"}


@pytest.mark.parametrize("splits_experts", [False, True])
def test_a_tensor_parallel_rank_holds_its_shard(model, splits_experts):
    config, shards = model_config(model, dtype="bfloat16", quantization="int4"), []
    for kernels in with_humming(), triton_kernels(BF16):
        kernels.ranks = Ranks(1, 2, 0, 1, splits_experts)
        loader.load_weights(built := build_model(config, kernels), config)
        shards.append((kernels, built.model.layers[0]))
    (_, ours), (kernels, theirs) = shards
    assert [m.is_repacked for m in matrices(ours) if m.scheme] == [True] * 4
    x = torch.randn(3, 256, device=kernels.device).bfloat16()
    for own, other in zip(matrices(ours.self_attn), matrices(theirs.self_attn), strict=True):
        expected = kernels.dense(other)
        torch.testing.assert_close(shards[0][0].dense(own), expected, rtol=0.02, atol=0)
    ours.mlp._is_divided = theirs.mlp._is_divided = False  # there is no other rank to add to
    assert (ours.mlp(x) - theirs.mlp(x)).norm() < 0.02 * theirs.mlp(x).norm()


@pytest.mark.skipif(DEVICE.type == "cuda", reason="reads the mock's layout")
@pytest.mark.parametrize("case", [*sorted(path.name for path in PACKED.iterdir()), "hybrid"])
def test_every_format_loads_in_small_chunks(case, monkeypatch, tmp_path):
    """The hybrid's attention has gates, whose rows arrive in another order than they are stored."""
    monkeypatch.setitem(humming._PADDING, "pad_n_to_multiple", 64)  # so that tiny matrices fit
    for module in stored, packed:
        monkeypatch.setattr(module, "CHUNK_ELEMENTS", 24 * 64)
    if case == "hybrid":
        sizes = {"head_dim": 64, "linear_key_head_dim": 64, "linear_value_head_dim": 64}
        config = model_config(save_hybrid(tmp_path, **sizes), quantization="int4")
    else:
        config = model_config(str(PACKED / case))
    kernels, reference = with_humming(), Kernels(DEVICE, torch.float32)
    ours, theirs = (build_model(config, each) for each in (kernels, reference))
    for each in ours, theirs:
        loader.load_weights(each, config)
    pairs = [
        pair for pair in zip(matrices(ours), matrices(theirs), strict=True) if pair[0].is_repacked
    ]
    assert pairs or case in ("ct-fp8-block", "fp8-stacked-moe")  # their sizes rule it out
    for own, other in pairs:
        if own.num_experts:
            layout = kernels.humming.format(own)
            tensors = layout.tensors(own.data)
            each = ({k: x[e] for k, x in tensors.items()} for e in range(own.num_experts))
            weights = torch.cat([fake_humming._dequantized(layout.config, x) for x in each])
        else:
            weights = kernels.dense(own)
        assert error(weights, reference.dense(other).double()) < 0.01
