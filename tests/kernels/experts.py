"""One mixture of experts with random weights, on any backend."""

from dataclasses import replace

import torch

from minivllm.kernels.reference import Kernels
from minivllm.kernels.types import ExpertActivation, ExpertProjection, Matrix, RoutingSpec
from tests.loading.quantized.matrices import random_matrix

SILU = ExpertActivation()
OTHER_ACTIVATIONS = [
    ExpertActivation("gelu_tanh"),
    ExpertActivation("clamped_swiglu", alpha=1.702, limit=0.8),
    ExpertActivation("relu2", is_gated=False),
]


class Mixture:
    def __init__(
        self, kernels, hidden, inner, experts, top_k, normalize, scheme=None, activation=SILU
    ):
        """With any other activation than SiLU, the experts have biases too."""
        self.kernels, self.spec = kernels, RoutingSpec(top_k, normalize)
        self.activation, raised = activation, (1 + activation.is_gated) * inner
        self.hidden, self.experts = hidden, experts
        generator = torch.Generator().manual_seed(0)
        self.projections, self.floats = [], []
        for height, width in [(experts * raised, hidden), (experts * hidden, inner)]:
            if scheme and not scheme.is_rotated:
                plain = replace(scheme, is_ordered=False)
                matrix, weights = random_matrix(kernels, plain, height, width)
            else:
                weights = torch.randn(height, width, generator=generator) / width**0.5
                kernels.write_rows(matrix := kernels.new_matrix(height, width, scheme), 0, weights)
            orders = None
            if scheme and scheme.is_ordered:
                orders = torch.rand(experts, width, generator=generator).argsort()
                columns = orders.repeat_interleave(height // experts, 0)
                weights, orders = (
                    weights.scatter(1, columns, weights),
                    orders.int().to(kernels.device),
                )
            bias = None if activation == SILU else torch.randn(height, generator=generator)
            own_bias = None if bias is None else bias.to(kernels.device, kernels.dtype)
            self.projections.append(ExpertProjection(matrix, own_bias, orders))
            self.floats.append(ExpertProjection(Matrix(weights.float(), height, width), bias))

    def inputs(self, tokens):
        """The rows of x have gaps between them. Expert 1 gets every token, and expert 2 none."""
        generator = torch.Generator().manual_seed(1)
        x = torch.randn(tokens, self.hidden + 16, generator=generator)
        logits = torch.randn(tokens, self.experts, generator=generator)
        logits[:, 1] = logits.max(-1).values + 0.1
        logits[:, 2] -= 20
        device = self.kernels.device
        return x.to(device, self.kernels.dtype)[:, : self.hidden], logits.to(device)

    def __call__(self, x, logits):
        routing = self.kernels.route(logits, self.spec)
        return self.kernels.experts(x, routing, *self.projections, self.activation).cpu()

    def check(self, *batches):
        """Against the reference, in float32."""
        exact = Kernels(torch.device("cpu"), torch.float32)
        limit = {torch.float32: 2e-4, torch.float16: 3e-3, torch.bfloat16: 2e-2}[self.kernels.dtype]
        if self.kernels.rotates and self.projections[0].matrix.scheme:  # inputs get 8 bits
            limit = 0.05
        for x, logits in map(self.inputs, batches):
            routing = exact.route(logits.cpu(), self.spec)
            expected = exact.experts(x.float().cpu(), routing, *self.floats, self.activation)
            error = (self(x, logits) - expected).abs().max()
            assert error < limit * expected.abs().max(), len(x)


def check_routing(kernels):
    """Ties, and the scores of a graph's padding, which may be anything."""
    nan, inf = torch.nan, torch.inf
    rows = [[0, 2, 1, 2, 1], [3] * 5, [nan] * 5, [1, nan, inf, nan, 0], [-inf] * 5]
    logits = torch.tensor(rows, device=kernels.device)
    check_grouped_routing(kernels)
    for normalize in (False, True):
        routing = kernels.route(logits, RoutingSpec(3, normalize))
        ids = routing.ids.tolist()
        assert ids[:2] == [[1, 3, 2], [0, 1, 2]]
        assert all(len(set(row) & set(range(5))) == 3 for row in ids)
        odds = torch.tensor([[2.0, 2, 1, 1, 0], [3] * 5]).exp()
        total = (odds[:, :3] if normalize else odds).sum(-1, keepdim=True)
        torch.testing.assert_close(routing.weights[:2].cpu(), odds[:, :3] / total)


def check_grouped_routing(kernels):
    """Group 0 has the best expert, but not the best two. Groups 1 and 2 tie in the second row."""
    nan, inf = torch.nan, torch.inf
    rows = [[0.9, 0.1, 0.5, 0.6, 0.8, 0.7], [0.1, 0.1, 0.5, 0.5, 0.5, 0.5]]
    logits = torch.cat([torch.tensor(rows).logit(), torch.tensor([[nan], [-inf]]).expand(2, 6)])
    spec = RoutingSpec(2, is_sigmoid=True, scale=3, num_groups=3)
    routing = kernels.route(logits.to(kernels.device), spec)
    assert routing.ids[:2].tolist() == [[4, 5], [2, 3]]
    assert all(len(set(row) & set(range(6))) == 2 for row in routing.ids.tolist())
    torch.testing.assert_close(routing.weights[0].cpu(), torch.tensor([1.6, 1.4]))
    assert routing.weights[3].isfinite().all()


def check_routing_options(kernels, is_sigmoid):
    """Each option alone, and all together, against the reference."""
    generator = torch.Generator().manual_seed(0)
    logits, (a, b, c) = (torch.randn(n, 21, generator=generator) for n in (19, 3))
    options = [
        {"normalize": False},
        {"scale": 2.5},
        {"num_groups": 7, "top_groups": 2},
        {"logit_bias": a},
        {"selection_bias": b / 10},
        {"expert_scales": c},
    ]
    for own in [*options, {k: v for option in options for k, v in option.items()}]:
        spec = RoutingSpec(5, is_sigmoid=is_sigmoid, **own)
        expected = Kernels(torch.device("cpu"), torch.float32).route(logits, spec)
        moved = {k: v.to(kernels.device) for k, v in own.items() if torch.is_tensor(v)}
        routing = kernels.route(logits.to(kernels.device), replace(spec, **moved))
        assert torch.equal(routing.ids.cpu(), expected.ids), own
        torch.testing.assert_close(routing.weights.cpu(), expected.weights)


def check_experts_elsewhere(kernels, scheme=None, tokens=40):
    """Two ranks that each skip the other's experts add up to the whole."""
    mixture = Mixture(kernels, 64, 32, 5, 2, True, scheme)
    x, logits = mixture.inputs(tokens)
    routing, parts = kernels.route(logits, mixture.spec), []
    for is_here in routing.ids < 2, routing.ids >= 2, routing.ids < 0:
        own = replace(routing, ids=routing.ids.masked_fill(~is_here, -1))
        parts.append(kernels.experts(x, own, *mixture.projections, SILU).cpu())
    torch.testing.assert_close(parts[0] + parts[1], mixture(x, logits))
    assert not parts[2].any()
