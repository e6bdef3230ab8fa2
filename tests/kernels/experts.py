"""One mixture of experts with random weights, on any backend."""

from dataclasses import replace

import torch

from minivllm.kernels.reference import Kernels
from minivllm.kernels.types import Matrix
from tests.loading.quantized.matrices import random_matrix


class Mixture:
    def __init__(self, kernels, hidden, inner, experts, top_k, normalize, scheme=None):
        self.kernels, self.top_k, self.normalize = kernels, top_k, normalize
        self.hidden, self.experts = hidden, experts
        generator = torch.Generator().manual_seed(0)
        self.matrices, self.orders, self.floats = [], [], []
        for height, width in [(experts * 2 * inner, hidden), (experts * hidden, inner)]:
            if scheme:
                plain = replace(scheme, is_ordered=False)
                matrix, weights = random_matrix(kernels, plain, height, width)
            else:
                weights = torch.randn(height, width, generator=generator) / width**0.5
                kernels.write_rows(matrix := kernels.new_matrix(height, width), 0, weights)
            orders = None
            if scheme and scheme.is_ordered:
                orders = torch.rand(experts, width, generator=generator).argsort()
                columns = orders.repeat_interleave(height // experts, 0)
                weights, orders = (
                    weights.scatter(1, columns, weights),
                    orders.int().to(kernels.device),
                )
            self.matrices.append(matrix)
            self.orders.append(orders)
            self.floats.append(Matrix(weights.float(), height, width))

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
        routing = self.kernels.route(logits, self.top_k, self.normalize)
        return self.kernels.experts(x, routing, *self.matrices, self.orders).cpu()

    def check(self, *batches):
        """Against the reference, in float32."""
        exact = Kernels(torch.device("cpu"), torch.float32)
        limit = {torch.float32: 2e-4, torch.float16: 3e-3, torch.bfloat16: 2e-2}[self.kernels.dtype]
        for x, logits in map(self.inputs, batches):
            routing = exact.route(logits.cpu(), self.top_k, self.normalize)
            expected = exact.experts(x.float().cpu(), routing, *self.floats)
            error = (self(x, logits) - expected).abs().max()
            assert error < limit * expected.abs().max(), len(x)


def check_routing(kernels):
    """Ties, and the scores of a graph's padding, which may be anything."""
    nan, inf = torch.nan, torch.inf
    rows = [[0, 2, 1, 2, 1], [3] * 5, [nan] * 5, [1, nan, inf, nan, 0], [-inf] * 5]
    logits = torch.tensor(rows, device=kernels.device)
    for normalize in (False, True):
        routing = kernels.route(logits, 3, normalize)
        ids = routing.ids.tolist()
        assert ids[:2] == [[1, 3, 2], [0, 1, 2]]
        assert all(len(set(row) & set(range(5))) == 3 for row in ids)
        odds = torch.tensor([[2.0, 2, 1, 1, 0], [3] * 5]).exp()
        total = (odds[:, :3] if normalize else odds).sum(-1, keepdim=True)
        torch.testing.assert_close(routing.weights[:2].cpu(), odds[:, :3] / total)


def check_experts_elsewhere(kernels, scheme=None, tokens=40):
    """Two ranks that each skip the other's experts add up to the whole."""
    mixture = Mixture(kernels, 64, 32, 5, 2, True, scheme)
    x, logits = mixture.inputs(tokens)
    routing, parts = kernels.route(logits, 2, True), []
    for is_here in routing.ids < 2, routing.ids >= 2, routing.ids < 0:
        own = replace(routing, ids=routing.ids.masked_fill(~is_here, -1))
        parts.append(kernels.experts(x, own, *mixture.matrices, mixture.orders).cpu())
    torch.testing.assert_close(parts[0] + parts[1], mixture(x, logits))
    assert not parts[2].any()
