"""The FlashInfer backend: on a GPU with the library if there is one, or else with a mock."""

import ast
import inspect
import subprocess
import sys
import zipfile
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from minivllm import ConfigError, SamplingParams
from minivllm.kernels import flashinfer as backend
from minivllm.kernels.gpu import GPUS
from minivllm.kernels.reference import Kernels
from minivllm.kernels.step_layout import StepLayout
from minivllm.kernels.triton.backend import TritonKernels
from minivllm.kernels.types import AttentionSpec, KVCache
from minivllm.worker.gpu.cuda_device import CudaDevice
from minivllm.worker.gpu.pinned_transfer import PinnedTransfer
from minivllm.worker.gpu.simulated_device import SimulatedDevice
from tests.checkpoints import save_tiny
from tests.generation import generate, load, random_prompt
from tests.kernels.paged import Paged, assert_close
from tests.kernels.triton import fake_flashinfer
from tests.worker.gpu.simulate import runner_of

IS_REAL = torch.cuda.is_available()
SPEC = AttentionSpec(num_heads=4, num_kv_heads=2, head_dim=64, scale=0.2)
Wrapper = fake_flashinfer.BatchPrefillWithPagedKVCacheWrapper


@pytest.fixture(params=["simulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def gpu(request, monkeypatch):
    if (request.param == "cuda") != IS_REAL:
        pytest.skip("needs Triton's interpreter" if IS_REAL else "needs a GPU")
    if IS_REAL:
        pytest.importorskip("flashinfer")
        return CudaDevice()
    monkeypatch.setitem(sys.modules, "flashinfer", fake_flashinfer)
    monkeypatch.setattr(backend, "_check_device", lambda device: None)
    return SimulatedDevice()


def make(gpu, dtype=torch.bfloat16, **options):
    return backend.FlashInferKernels(gpu.device, dtype, gpu.spec, **options)


class Planned(Paged):
    """The reference fills the cache. A step that is checked also runs on the backend."""

    tested = scales = None

    def attend(self, q, batch):
        if not self.tested:
            return q
        gpu, kernels = self.tested
        count = int(batch.seq_lens.count_nonzero())
        tokens, stored = int(batch.query_start[-1]), self.cache.data.to(kernels.kv_dtype)
        exact = stored.float() * (1 if self.scales is None else self.scales.view(2, 1, 1, 1))
        expected = self.kernels.paged_attention(q, KVCache(exact, 16, 0), batch, self.spec)

        requests = batch.slots[:count], batch.query_start[: count + 1], batch.seq_lens[:count]
        layout = StepLayout(*(x.numpy() for x in requests), None, tokens, batch.max_query_len)
        tables, size = batch.block_tables.numpy().clip(0), len(q) if count < len(q) < 8 else None
        plan = kernels.attention_planner([(0, self.spec)], tables, 16, 8, PinnedTransfer(gpu))
        scales = None if self.scales is None else self.scales.to(gpu.device)
        cache, q = KVCache(stored.to(gpu.device), 16, 0, scales), q.to(gpu.device)
        if size:  # captured on padding alone, and replayed for this step
            with gpu.capturing():
                attend = plan(None, size)
                attend(q, cache, None, self.spec)
                gpu.begin_graph()
                actual = attend(q, cache, None, self.spec)
                replay = gpu.end_graph()
            with gpu.forbid_syncs():
                plan(layout, size)
            replay()
        else:
            with gpu.forbid_syncs():
                attend = plan(layout, None)
            actual = attend(q, cache, None, self.spec)
        assert_close(actual[:tokens], expected[:tokens], kernels.dtype)
        return expected


def assert_step_matches(gpu, kernels, spec, new, padding=0, scales=None):
    lengths = [300, 65, 16]
    kernels.check_attention(spec, 16)
    paged = Planned(Kernels(torch.device("cpu"), kernels.dtype), spec, lengths)
    paged.step([length - count for length, count in zip(lengths, new, strict=True)])
    if spec.window:  # the blocks behind the window now hold anything
        for row, done in zip(paged.tables[0], paged.done, strict=True):
            paged.cache.data[row[: max(0, done - spec.window + 1) // 16]] = torch.nan
    paged.tested, paged.scales = (gpu, kernels), scales
    paged.step(new, padding)


STEPS = pytest.mark.parametrize(
    ("new", "padding"),
    [([1, 1, 1], 0), ([1, 1, 1], 2), ([1, 40, 3], 0)],
    ids=["decode", "graph", "mixed"],
)


@STEPS
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    "changes", [{}, {"window": 17}, {"window": 1}, {"soft_cap": 2.0}, {"num_heads": 34}], ids=str
)
def test_matches_the_reference(gpu, dtype, new, padding, changes):
    assert_step_matches(gpu, make(gpu, dtype), replace(SPEC, **changes), new, padding)


@STEPS
@pytest.mark.parametrize(("name", "scales"), [("fp8", [0.3, 1.7]), ("fp8_e5m2", None)])
def test_reads_an_fp8_cache_with_its_scales(gpu, new, padding, name, scales):
    kernels = make(gpu, kv_cache_dtype=name)
    assert_step_matches(gpu, kernels, SPEC, new, padding, scales and torch.tensor(scales))


@pytest.mark.parametrize("num_heads", [8, 64, 256, 1024])
@pytest.mark.skipif(IS_REAL, reason="the mock has the library's sizes")
def test_the_workspace_holds_the_largest_graph(gpu, monkeypatch, num_heads):
    monkeypatch.setattr(fake_flashinfer, "NUM_SMS", GPUS[90].num_sms)
    kernels = backend.FlashInferKernels(gpu.device, torch.bfloat16, GPUS[90])
    layers = [(0, replace(SPEC, num_heads=num_heads, num_kv_heads=8))]
    tables = torch.zeros(1, 512, 2, dtype=torch.int32).numpy()
    plan = kernels.attention_planner(layers, tables, 16, 512, PinnedTransfer(gpu))
    plan(None, 1), plan(None, 512)
    monkeypatch.setattr(backend, "_workspace_bytes", lambda *_: 1 << 20)
    with pytest.raises(AssertionError, match="too small"):
        kernels.attention_planner(layers, tables, 16, 512, PinnedTransfer(gpu))(None, 512)


def test_a_layer_without_a_causal_mask_goes_to_triton(gpu, monkeypatch):
    kernels, spec = make(gpu), replace(SPEC, head_dim=32, is_causal=False)
    kernels.check_attention(spec, 16)
    rest = torch.zeros(1, 1, 1, dtype=torch.int32).numpy(), 16, 1, PinnedTransfer(gpu)
    assert kernels.attention_planner([(0, spec)], *rest) is None
    monkeypatch.setattr(TritonKernels, "paged_attention", lambda *_: "triton")
    attend = kernels.attention_planner([(0, SPEC), (0, spec)], *rest)(None, 1)
    assert attend(None, None, None, spec) == "triton"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """One layer has a window and one has none, so a step has two plans."""
    window = {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1}
    return save_tiny(tmp_path_factory.mktemp("model"), "qwen3", head_dim=64, **window)


def prompt_logprobs(llm, prompts):
    results = generate(llm, prompts, SamplingParams(max_tokens=1, prompt_logprobs=0))
    rows = (
        zip(p[1:], r.prompt_logprobs[1:], strict=True)
        for p, r in zip(prompts, results, strict=True)
    )
    return [[entry[token].logprob for token, entry in row] for row in rows]


@pytest.mark.parametrize("mode", [None, "NONE"], ids=["graphs", "eager"])
def test_a_model_runs_on_it_alone(gpu, model, monkeypatch, mode):
    llm = load(
        model, attention_backend="FLASHINFER", dtype="float16", block_size=4, max_num_seqs=4,
        max_num_batched_tokens=12, max_model_len=32, num_gpu_blocks_override=40,
        compilation_config={"cudagraph_mode": mode} if mode else {"cudagraph_capture_sizes": [4]},
    )  # fmt: skip
    assert bool(runner_of(llm).graphs) == (mode is None)
    monkeypatch.setattr(TritonKernels, "paged_attention", None)
    params = SamplingParams(temperature=0, max_tokens=3, logprobs=0, ignore_eos=True)
    # Alone, the short prompt replays a piecewise graph. The long one takes two eager chunks.
    prompts = [random_prompt(3, seed=1), random_prompt(14, seed=2), random_prompt(2, seed=3)]
    results = generate(llm, prompts[:1], params) + generate(llm, prompts[1:], params)

    outputs = [result.outputs[0] for result in results]
    whole = [[*prompt, *output.token_ids] for prompt, output in zip(prompts, outputs, strict=True)]
    reference = load(model, device="cpu", attention_backend="reference", dtype="float32")
    for output, expected in zip(outputs, prompt_logprobs(reference, whole), strict=True):
        pairs = zip(output.token_ids, output.logprobs, strict=True)
        actual = [entry[token].logprob for token, entry in pairs]
        assert actual == pytest.approx(expected[-3:], abs=0.02)


def test_refuses_torch_compile(gpu, model):
    with pytest.raises(ConfigError, match=r"flashinfer cannot run under torch\.compile"):
        load(model, attention_backend="flashinfer", dtype="float16", optimization_level=2)


@pytest.mark.parametrize(
    ("options", "changes", "message"),
    [
        ({"dtype": torch.float32}, {}, "only in float16 and bfloat16. Pass --dtype bfloat16"),
        ({"batch_invariant": True}, {}, "not batch-invariant"),
        ({}, {"head_dim": 80}, "the model's is 80. Pass --attention-backend triton"),
        ({}, {"sinks": torch.zeros(4)}, "no attention sinks"),
        ({}, {"num_kv_heads": 1, "latent_dim": 32}, "no latent attention"),
    ],
)
def test_refuses(gpu, options, changes, message):
    with pytest.raises(ConfigError, match=message):
        make(gpu, **options).check_attention(replace(SPEC, **changes), 16)


@pytest.mark.parametrize(
    ("installed", "message"),
    [
        (None, r"cannot import FlashInfer.*minivllm\[flashinfer\]"),
        (SimpleNamespace(__version__="0.6.12"), "0.7.8 or later, not 0.6.12"),
        (fake_flashinfer, "only on a CUDA device"),
    ],
)
def test_refuses_without_a_usable_library(monkeypatch, installed, message):
    monkeypatch.setitem(sys.modules, "flashinfer", installed)
    with pytest.raises(ConfigError, match=message):
        make(SimulatedDevice())


@pytest.fixture(scope="module", params=[backend._OLDEST_VERSION, fake_flashinfer.__version__])
def methods(request, tmp_path_factory):
    """The library imports only with CUDA's packages, so its wrapper is read from the wheel."""
    wanted, folder = f"flashinfer-python=={request.param}", tmp_path_factory.mktemp("wheel")
    download = [sys.executable, "-m", "pip", "download", "--no-deps", "-d", folder, wanted]
    subprocess.run(download, check=True)
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        assert Wrapper.__name__ in wheel.read("flashinfer/__init__.py").decode()
        source = ast.parse(wheel.read("flashinfer/prefill.py"))
    (real,) = (node for node in source.body if getattr(node, "name", "") == Wrapper.__name__)
    return {node.name: node for node in real.body if isinstance(node, ast.FunctionDef)}


@pytest.mark.full
def test_the_library_waits_for_a_pinned_schedules_copy_before_it_plans_into_it_again(methods):
    """Steps overlap, so we plan while the copy of the last schedule may still be queued."""
    source = ast.unparse(methods["plan"])
    in_order = [
        "ev = self._pin_memory_copy_events[buf_idx]",
        "ev.synchronize()",
        "self._pin_memory_int_workspace_buffers[buf_idx]",
        "self._cached_module.plan(",
        "self._pin_memory_copy_events[buf_idx].record(",
    ]
    assert sorted(in_order, key=source.index) == in_order


@pytest.mark.full
def test_a_call_that_binds_to_the_mock_binds_to_the_library(methods):
    for name in ("__init__", "reset_workspace_buffer", "plan", "run"):
        arguments = methods[name].args
        positional = [each.arg for each in arguments.args]
        defaults = dict(zip(reversed(positional), reversed(arguments.defaults), strict=False))
        defaults |= zip((a.arg for a in arguments.kwonlyargs), arguments.kw_defaults, strict=True)
        ours = inspect.signature(getattr(Wrapper, name)).parameters
        for index, each in enumerate(ours.values()):
            assert each.kind is each.KEYWORD_ONLY or positional[index] == each.name
            if each.default is not each.empty:
                assert each.default == ast.literal_eval(defaults[each.name])
        assert set(positional) - defaults.keys() <= ours.keys()
