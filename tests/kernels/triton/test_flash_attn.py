"""The flash-attn backend: on a card with the package if there is one, else with a stand-in."""

import importlib.util
import inspect
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from minivllm import ConfigError
from minivllm.kernels import flash_attn as backend
from minivllm.kernels.gpu import GPUS
from minivllm.kernels.types import AttentionSpec, ForwardBatch, KVCache
from tests.kernels.non_causal import attend_to_all
from tests.kernels.paged import ints, randn
from tests.kernels.triton import fake_flash_attn as stand_in
from tests.kernels.triton.prefilled import assert_step_matches

IS_REAL = torch.cuda.is_available() and importlib.util.find_spec("flash_attn") is not None
DEVICE = torch.device("cuda" if IS_REAL else "cpu")
SPEC = AttentionSpec(num_heads=4, num_kv_heads=2, head_dim=32, scale=0.3)


@pytest.fixture
def package(monkeypatch):
    if not IS_REAL:
        if torch.cuda.is_available():
            pytest.skip("needs flash-attn, or no card")
        monkeypatch.setitem(sys.modules, "flash_attn", stand_in)
        monkeypatch.setattr(backend, "_check_device", lambda device: None)


def make(dtype=torch.bfloat16, gpu=GPUS[90], device=DEVICE, **options):
    return backend.FlashAttnKernels(device, dtype, gpu, **options)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("padding", [0, 2])
@pytest.mark.parametrize("new", [[1, 1, 1], [1, 300, 3]], ids=["decode", "mixed"])
@pytest.mark.parametrize("changes", [{}, {"window": 9}, {"window": 1}, {"soft_cap": 2.0}], ids=str)
def test_matches_the_reference(package, dtype, padding, new, changes):
    spec = replace(SPEC, **changes)
    assert_step_matches(make(dtype), spec, [600, 513, 4], new, 256, padding)


@pytest.mark.parametrize("queries", [[1, 1], [4, 9]], ids=str)
def test_without_a_causal_mask(package, queries):
    attend_to_all(make(), SPEC, [20, 3], queries, 256)


def test_a_decode_step_with_more_rows_than_requests(package):
    q, data = randn(4, 4, 32, dtype=torch.float16), randn(1, 2, 256, 2, 32, dtype=torch.float16)
    indices = [ints(x).to(DEVICE) for x in ([], [], [0, 1], [1], [0], [[[0]]], [])]
    cache, batch = KVCache(data.to(DEVICE), 256, 0), ForwardBatch(*indices, max_query_len=1)

    out = make(torch.float16).paged_attention(q.to(DEVICE), cache, batch, SPEC)

    assert torch.equal(out[0].cpu(), data[0, 1, 0].repeat_interleave(2, 0))  # the only value


@pytest.mark.skipif(IS_REAL, reason="tests the stand-in")
def test_the_stand_in_catches_a_wrong_window_and_a_wrong_block_size(package, monkeypatch):
    kernels, real = make(), stand_in.flash_attn_with_kvcache
    monkeypatch.setattr(backend, "BLOCK_SIZE_MULTIPLE", 16)
    with pytest.raises(AssertionError, match="divisible by 256"):
        assert_step_matches(kernels, SPEC, [40], [1], 16)

    def one_too_wide(*args, window_size, **kwargs):
        return real(*args, window_size=(window_size[0] + 1, 0), **kwargs)

    monkeypatch.setattr(stand_in, "flash_attn_with_kvcache", one_too_wide)
    with pytest.raises(AssertionError, match="not close"):
        assert_step_matches(kernels, replace(SPEC, window=9), [40], [1], 256)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["flash_attn_with_kvcache", "flash_attn_varlen_func"])
def test_the_stand_in_has_the_real_signatures(name):
    def defaults(module):
        parameters = inspect.signature(getattr(module, name)).parameters
        return [(p.name, p.default) for p in parameters.values()]

    assert defaults(stand_in) == defaults(pytest.importorskip("flash_attn"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gpu": replace(GPUS[80], name="T4", capability=75)}, "the T4 has 7.5.*reference"),
        ({"dtype": torch.float32}, "only in float16 and bfloat16. Pass --dtype bfloat16"),
        ({"kv_cache_dtype": "fp8"}, "fp8 KV cache. Leave out --kv-cache-dtype"),
        ({"batch_invariant": True}, "not batch-invariant"),
    ],
)
def test_refuses_options(package, options, message):
    with pytest.raises(ConfigError, match=message):
        make(**options)


@pytest.mark.parametrize(
    ("head_dim", "block_size", "message"),
    [(128, 16, "not 16. Pass --block-size 256"), (20, 256, "is 20"), (512, 256, "is 512")],
)
def test_refuses_shapes(package, head_dim, block_size, message):
    with pytest.raises(ConfigError, match=message):
        make().check_attention(replace(SPEC, head_dim=head_dim), block_size)


def test_refuses_sinks(package):
    with pytest.raises(ConfigError, match="flash_attn has no attention sinks"):
        make().check_attention(replace(SPEC, sinks=torch.zeros(SPEC.num_heads)), 256)


@pytest.mark.parametrize(
    ("installed", "message"),
    [
        (None, "needs the package flash-attn. Install it with `pip install"),
        (SimpleNamespace(__version__="2.5.9.post1", flash_attn_with_kvcache=0), "from 2.6 on"),
        (SimpleNamespace(), "from 2.6 on"),
        (stand_in, "only on a CUDA device"),
    ],
)
def test_refuses_without_a_usable_package(monkeypatch, installed, message):
    monkeypatch.setitem(sys.modules, "flash_attn", installed)
    with pytest.raises(ConfigError, match=message):
        make(device=torch.device("cpu"))


def test_explains_a_package_built_for_another_torch(monkeypatch, tmp_path):
    (tmp_path / "flash_attn.py").write_text("raise ImportError('undefined symbol: _ZN3c10')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "flash_attn", raising=False)
    with pytest.raises(ConfigError, match=r"undefined symbol.*Build it again"):
        make()
