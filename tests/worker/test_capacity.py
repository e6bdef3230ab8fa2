"""Sizing the KV cache from the memory that is really there."""

import psutil
import pytest

from minivllm import SamplingParams
from minivllm.protocol.errors import ConfigError
from minivllm.worker import host
from tests.checkpoints import save_tiny
from tests.generation import generate, load

MIB = 2**20
TOKEN_BYTES = 2 * 2 * 2 * 16 * 4  # layers, K and V, heads, head size, float32


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("model"), max_position_embeddings=100_000)


def cache_bytes(llm):
    return llm.llm_engine.vllm_config.cache_config.num_gpu_blocks * 16 * TOKEN_BYTES


def with_memory(monkeypatch, available):
    monkeypatch.setattr(host, "memory_bytes", lambda: (2 * available, available))


def test_the_default_is_a_quarter_of_what_is_available_and_is_not_touched(model, monkeypatch):
    with_memory(monkeypatch, 8000 * MIB)
    before = psutil.Process().memory_info().rss
    llm = load(model)
    generate(llm, [[1, 2, 3]], SamplingParams())
    assert cache_bytes(llm) == pytest.approx(2000 * MIB, rel=0.01)
    assert psutil.Process().memory_info().rss - before < 100 * MIB


def test_the_default_grows_to_hold_one_full_request(model, monkeypatch):
    with_memory(monkeypatch, 100 * MIB)
    llm = load(model)
    assert (llm.model_config.max_model_len, cache_bytes(llm)) == (100_000, 100_000 * TOKEN_BYTES)


def test_a_context_that_does_not_fit_is_lowered_and_can_be_filled(model, log):
    llm = load(model, kv_cache_memory_bytes=100 * TOKEN_BYTES)
    assert "Lowering --max-model-len to 96" in log.text
    (result,) = generate(llm, [[5] * 90], SamplingParams(max_tokens=None, ignore_eos=True))
    assert len(result.outputs[0].token_ids) == 6


def test_gpu_memory_utilization_caps_the_engine_on_a_cpu_too(model, monkeypatch):
    with_memory(monkeypatch, 8000 * MIB)
    assert cache_bytes(load(model, gpu_memory_utilization=0.01)) == pytest.approx(
        160 * MIB, rel=0.01
    )


def test_vllms_variable_sizes_the_cache(model, monkeypatch):
    monkeypatch.setenv("VLLM_CPU_KVCACHE_SPACE", "1")
    assert cache_bytes(load(model)) == 2**30


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_gpu_blocks_override": 4, "max_model_len": 65}, "Pass --max-model-len 64, or raise"),
        ({"kv_cache_memory_bytes": 10}, "too little memory.*raise --kv-cache-memory-bytes"),
        ({"kv_cache_memory_bytes": 2**50}, "only .* is available"),
        ({"gpu_memory_utilization": 1e-7}, "the weights need.*Raise --gpu-memory-utilization"),
        ({"load_format": "dummy", "hf_overrides": {"hidden_size": 2**31}}, "the weights need"),
        ({"enable_chunked_prefill": False, "max_num_batched_tokens": 64}, "a whole request"),
    ],
)
def test_what_cannot_fit_is_refused_with_a_remedy(model, options, message):
    with pytest.raises(ConfigError, match=message):
        load(model, **options)


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{content}\n")
    return root


def test_cgroup_v2_limits_of_an_ancestor(tmp_path):
    files = {
        "proc/self/cgroup": "0::/pod/app",
        "sys/fs/cgroup/pod/app/memory.max": "max",
        "sys/fs/cgroup/pod/app/cpu.max": "max 100000",
        "sys/fs/cgroup/pod/memory.max": 500 * MIB,
        "sys/fs/cgroup/pod/memory.current": 300 * MIB,
        "sys/fs/cgroup/pod/memory.stat": f"anon 1\ninactive_file {100 * MIB}",
        "sys/fs/cgroup/pod/cpu.max": "150000 100000",
    }
    assert host.memory_bytes(write(tmp_path, files)) == (500 * MIB, 300 * MIB)
    assert host.usable_cores(tmp_path) == 1


def test_cgroup_v1_limits_in_a_container_that_sees_only_its_own_folder(tmp_path):
    files = {
        "proc/self/cgroup": "4:memory:/docker/abc\n1:cpu,cpuacct:/docker/abc",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": 400 * MIB,
        "sys/fs/cgroup/memory/memory.usage_in_bytes": 100 * MIB,
        "sys/fs/cgroup/cpu/cpu.cfs_quota_us": 50000,
        "sys/fs/cgroup/cpu/cpu.cfs_period_us": 100000,
    }
    assert host.memory_bytes(write(tmp_path, files)) == (400 * MIB, 300 * MIB)
    assert host.usable_cores(tmp_path) == 1
