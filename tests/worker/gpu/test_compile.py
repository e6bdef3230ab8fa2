"""torch.compile takes the whole model at start-up, and never again while it serves."""

import pytest
import torch
from torch._dynamo.utils import counters

from minivllm import SamplingParams
from minivllm.layers.mlp import GatedMLP
from minivllm.protocol.errors import ConfigError
from tests.generation import generate, load, our_logprobs, random_prompt
from tests.worker.gpu.simulate import mixed_answers, rehearse, runner_of, save_windowed

TRACE_ONLY = {"mode": 3, "backend": "eager", "cudagraph_capture_sizes": [1, 4, 16]}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_windowed(tmp_path_factory.mktemp("model"))


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path))
    counters.clear()
    return tmp_path / "torch_compile_cache"


def test_a_compiled_model_in_graphs_gives_the_same_bits(model):
    llm = rehearse(model, compilation_config=TRACE_ONLY)
    assert counters["stats"]["unique_graphs"] == 2  # for one token, and for more
    assert mixed_answers(llm) == mixed_answers(rehearse(model, enforce_eager=True))
    assert counters["stats"]["unique_graphs"] == 2
    assert not counters["graph_break"]


@pytest.mark.full
def test_inductor_compiles_the_triton_back_end_and_keeps_it_on_disk(model, cache):
    def start(**options):
        small = {"max_num_batched_tokens": 4, "max_model_len": 32, "num_gpu_blocks_override": 8}
        config = {"cudagraph_mode": "NONE"}
        return load(
            model, device="auto", attention_backend="triton", compilation_config=config,
            **small, **options,
        )  # fmt: skip

    prompt = random_prompt(3)
    tokens, logprobs = our_logprobs(start(optimization_level=2), prompt, 2)
    expected_tokens, expected = our_logprobs(load(model), prompt, 2)
    assert tokens == expected_tokens
    torch.testing.assert_close(logprobs, expected, atol=1e-4, rtol=0)
    assert (counters["stats"]["unique_graphs"], counters["inductor"]["fxgraph_cache_miss"]) == (
        2,
        2,
    )
    assert not counters["graph_break"]
    assert any((cache / "fxgraph").iterdir())

    torch.compiler.reset()
    start(optimization_level=2)
    assert [counters["inductor"][f"fxgraph_cache_{x}"] for x in ("miss", "hit")] == [2, 2]


def test_a_planted_graph_break_is_caught(model, monkeypatch):
    def breaking(self, x):
        return x if x.sum() > 0 else -x

    monkeypatch.setattr(GatedMLP, "forward", breaking)
    with pytest.raises(torch._dynamo.exc.TorchDynamoException, match=r"(?i)data-dependent"):
        rehearse(model, compilation_config=TRACE_ONLY)


@pytest.mark.slow
def test_a_planted_recompilation_is_caught(model, monkeypatch):
    monkeypatch.setattr(GatedMLP, "forward", lambda self, x: x * self.gain, raising=True)
    monkeypatch.setattr(GatedMLP, "gain", 1, raising=False)
    llm = rehearse(model, compilation_config=TRACE_ONLY | {"cudagraph_mode": "NONE"})
    for layer in runner_of(llm).model.model.layers:
        layer.mlp.gain = 2
    generate(llm, [[1, 2]], SamplingParams(max_tokens=1))
    assert counters["stats"]["unique_graphs"] > 2


def test_a_cache_folder_that_cannot_be_made_is_refused(model, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ConfigError, match=r"Choose another folder with -cc\.cache_dir"):
        rehearse(model, compilation_config=TRACE_ONLY | {"cache_dir": tmp_path / "file" / "x"})
