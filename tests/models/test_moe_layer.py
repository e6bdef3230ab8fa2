"""SparseMLP's options, each against a transformers block that has them."""

import pytest
import torch
from transformers import AutoConfig

from minivllm.kernels.cpu import CpuKernels, native_module
from minivllm.kernels.reference import Kernels
from minivllm.kernels.types import ExpertActivation, RoutingSpec
from minivllm.layers.moe import MoEShape, SharedExpert, SparseMLP, unstack
from minivllm.models.causal_lm import CausalLM
from tests.kernels.paged import randn

HIDDEN, INNER, EXPERTS = 40, 27, 12


@pytest.fixture(params=["cpu", "reference"])
def kernels(request):
    if request.param == "cpu":
        return CpuKernels(native_module("auto"), torch.float32, 2)
    return Kernels(torch.device("cpu"), torch.float32)


def randomized(block):
    for seed, tensor in enumerate(block.state_dict().values()):
        tensor.copy_(randn(*tensor.shape, seed=seed) / 4)
    return block.requires_grad_(False)


def loaded(kernels, shape, tensors):
    model = CausalLM()
    model.mlp = SparseMLP(kernels, shape)
    weights = model.weights()
    for whole, tensor in tensors.items():
        for name, _, part in unstack(f"mlp.{whole}", tensor.shape):
            weights.pop(name).write(0, tensor[part or ...])
    assert not weights
    return model.mlp


def test_grouped_sigmoid_routing_and_ungated_experts(kernels):
    from transformers.models.nemotron_h.modeling_nemotron_h import NemotronHMoE

    config = AutoConfig.for_model(
        "nemotron_h", hidden_size=HIDDEN, moe_intermediate_size=INNER, n_routed_experts=EXPERTS,
        moe_shared_expert_intermediate_size=19, num_experts_per_tok=3, n_group=4, topk_group=2,
        routed_scaling_factor=2.5,
    )  # fmt: skip
    theirs, x = randomized(NemotronHMoE(config)), randn(50, HIDDEN, seed=99)
    routing = RoutingSpec(3, is_sigmoid=True, scale=2.5, num_groups=4, top_groups=2)
    shape = MoEShape(
        HIDDEN, INNER, EXPERTS, routing, ("e_score_correction_bias",),
        ExpertActivation("relu2", is_gated=False), shared=SharedExpert(19),
    )  # fmt: skip
    ours = loaded(kernels, shape, theirs.state_dict())
    torch.testing.assert_close(ours(x), theirs(x), rtol=0, atol=1e-4)


def test_a_router_with_its_own_input_and_a_scale_for_each_expert(kernels):
    from transformers.models.gemma4.modeling_gemma4 import Gemma4TextExperts, Gemma4TextRouter

    config = AutoConfig.for_model(
        "gemma4_text", hidden_size=HIDDEN, moe_intermediate_size=INNER, num_experts=EXPERTS,
        top_k_experts=3,
    )  # fmt: skip
    router, experts = randomized(Gemma4TextRouter(config)), randomized(Gemma4TextExperts(config))
    tensors = {"gate.weight": router.proj.weight, "gate.per_expert_scale": router.per_expert_scale}
    shape = MoEShape(
        HIDDEN, INNER, EXPERTS, RoutingSpec(3), ("per_expert_scale",), ExpertActivation("gelu_tanh")
    )
    ours = loaded(kernels, shape, tensors | experts.state_dict(prefix="experts."))
    x, other = randn(2, 50, HIDDEN, seed=99)
    _, weights, ids = router(other)
    router_input = router.norm(other) * router.scale / HIDDEN**0.5
    torch.testing.assert_close(ours(x, router_input), experts(x, ids, weights), rtol=0, atol=1e-4)
