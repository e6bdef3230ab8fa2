"""Latent attention on shuffled pages, and the same attention in float64 with no cache."""

from dataclasses import dataclass

import torch

from minivllm.kernels.types import AttentionSpec, LatentRotation
from tests.kernels.paged import Paged, assert_close, randn


def latent_spec(heads, latent_dim, rotary_dim):
    width = latent_dim + rotary_dim
    return AttentionSpec(heads, 1, width, width**-0.5, latent_dim=latent_dim)


@dataclass
class PagedLatent(Paged):
    is_interleaved: bool = True
    scales_queries: bool = False

    def __post_init__(self):
        self.rotary_dim = self.spec.head_dim - self.spec.latent_dim
        super().__post_init__()
        scales = torch.linspace(1, 2, max(self.lengths), device=self.kernels.device)
        self.scales = scales if self.scales_queries else None

    def rotate_and_cache(self, q, k, v, batch):
        widths = [self.spec.latent_dim, self.rotary_dim]
        q = tuple(part.contiguous() for part in q.split(widths, dim=2))
        rotation = LatentRotation(self.cos_sin, self.is_interleaved, self.scales)
        return self.kernels.rotate_and_cache_latent(
            q, k.split(widths, dim=2), rotation, self.cache, batch
        )

    def exact(self):
        """Rotates by multiplying complex numbers."""
        spec, results = self.spec, []
        for qkv in self.qkv:
            latent, part = qkv.double().split([spec.latent_dim, self.rotary_dim], dim=2)
            pairs = (part[..., 0::2], part[..., 1::2]) if self.is_interleaved else part.chunk(2, 2)
            turns = torch.complex(*self.cos_sin[: len(qkv), None].cpu().double().chunk(2, dim=2))
            part = torch.view_as_real(torch.complex(*pairs) * turns).flatten(2)
            rows = torch.cat([latent, part], dim=2)
            q, k = rows[:, : spec.num_heads], rows[:, spec.num_heads]
            if self.scales_queries:
                q = q * self.scales[: len(q), None, None].cpu()
            scores = torch.einsum("qhd,kd->hqk", q, k) * spec.scale
            scores += torch.full((len(q), len(q)), -torch.inf).triu(1)
            results.append((scores.softmax(-1) @ k[:, : spec.latent_dim]).transpose(0, 1))
        return torch.cat(results)


def check_headwise_linear(kernels, tokens, heads, inputs, outputs):
    dtype, device = kernels.dtype, kernels.device
    weight = (randn(heads * outputs, inputs) / inputs**0.5).to(dtype)
    matrix = kernels.new_matrix(*weight.shape)
    kernels.write_rows(matrix, 0, weight)
    x = randn(tokens, heads + 1, inputs, dtype=dtype, seed=1)
    x[:, heads] = torch.nan
    out = kernels.headwise_linear(x.to(device)[:, :heads], matrix)
    stack = weight.double().unflatten(0, (heads, -1))
    assert_close(out, torch.einsum("thk,hnk->thn", x[:, :heads].double(), stack), dtype)
    assert torch.equal(kernels.headwise_linear(x.to(device)[-1:, :heads], matrix), out[-1:])
