"""The Triton kernels of sparse attention and hyper-connections."""

import pytest
import torch

from minivllm.kernels.triton import indexer
from tests.kernels.qwen4 import check_hyper_connections, check_sparse_attention, sparse_spec
from tests.kernels.triton.backend import DTYPES, triton_kernels


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_hyper_connections(dtype):
    check_hyper_connections(triton_kernels(dtype))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "backend", "options"),
    [
        (torch.float32, {}, {"has_ties": True, "block_size": 6}),
        pytest.param(torch.bfloat16, {"batch_invariant": True}, {}, marks=pytest.mark.full),
    ],
    ids=str,
)
def test_sparse_attention(dtype, backend, options, monkeypatch):
    """Tiles are shrunk, so that the scores take several launches and several iterations."""
    monkeypatch.setattr(indexer, "_MAX_SCORES", 400)
    monkeypatch.setattr(indexer, "_SCORES", 32)
    monkeypatch.setattr(indexer, "_KEYS", 16)
    monkeypatch.setattr(indexer, "_SCORING_PROGRAMS", 2)
    kernels, spec = (
        triton_kernels(dtype, num_sms=1, **backend),
        sparse_spec(1 + (dtype != torch.float32), 5, (2, 1)),
    )
    check_sparse_attention(kernels, spec, [37, 3], [[33, 0], [3, 2], [1, 1]], **options)
