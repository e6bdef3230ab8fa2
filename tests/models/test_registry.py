"""Models from outside the package, in this process and in the core's."""

import os
import re
import subprocess
import sys

import pytest
from transformers import CONFIG_MAPPING

from benchmarks.servers import serve
from minivllm import ModelRegistry
from minivllm.config.family import families_by_architecture
from minivllm.config.model_registry import find_model_class, load_model_class
from minivllm.engine.media import processors
from minivllm.models.causal_lm import CausalLM
from minivllm.models.llama import LlamaForCausalLM
from minivllm.protocol.errors import ConfigError
from tests import ROOT
from tests.checkpoints import save_tiny
from tests.generation import load, our_logprobs
from tests.loading.test_loading import edit_config
from tests.models.families import assert_matches
from tests.worker.gpu.simulate import runner_of

GUIDE = ROOT / "docs/adding-a-model.md"
EXAMPLE = re.findall(r"```python\n(.*?)```", GUIDE.read_text(), re.DOTALL)[0]
GRANITE = {"embedding_multiplier": 3.0, "attention_multiplier": 0.4, "logits_scaling": 0.5}
GRANITE["residual_multiplier"] = 0.22  # as in the published ones
SCRIPT = """
import asyncio, sys
from minivllm import AsyncEngineArgs, AsyncLLM, ModelRegistry, SamplingParams

async def main():
    ModelRegistry.register_model("GraniteForCausalLM", GraniteForCausalLM)
    args = AsyncEngineArgs(sys.argv[1], skip_tokenizer_init=True, device="cpu", model_impl="vllm")
    engine, params = AsyncLLM.from_engine_args(args), SamplingParams(max_tokens=3, ignore_eos=True)
    async for output in engine.generate({"prompt_token_ids": [5]}, params, "a"):
        pass
    print(len(output.outputs[0].token_ids), "tokens")
    engine.shutdown()
"""


@pytest.fixture(autouse=True)
def registry(monkeypatch):
    monkeypatch.setattr(ModelRegistry, "_registered", {})


@pytest.fixture(scope="module")
def granite(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("granite"), "granite", **GRANITE)


@pytest.fixture
def package(tmp_path, monkeypatch):
    """The guide's example, as a module that can be imported."""
    (tmp_path / "my_models.py").write_text(EXAMPLE)
    monkeypatch.syspath_prepend(tmp_path)
    return tmp_path


def test_the_guides_example_by_name(granite, package):
    ModelRegistry.register_model("GraniteForCausalLM", "my_models:GraniteForCausalLM")
    assert_matches(load(granite, model_impl="vllm"), granite)


@pytest.fixture
def installed(package):
    (info := package / "my_models-1.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: my-models\nVersion: 1\n")
    points = "[minivllm.models]\nGraniteForCausalLM = my_models:GraniteForCausalLM\n"
    (info / "entry_points.txt").write_text(points)
    return package


def test_an_entry_point(granite, installed):
    assert {"GraniteForCausalLM", "GPT2LMHeadModel"} < set(ModelRegistry.get_supported_archs())
    assert load(granite).model_config.model_class == "my_models:GraniteForCausalLM"


@pytest.mark.full
@pytest.mark.parametrize("impl", ["vllm", "transformers"])
def test_the_server_runs_a_plugin_and_the_transformers_back_end(granite, installed, impl):
    expected, _ = our_logprobs(load(granite), [5, 6, 7], max_tokens=4)
    flags = ("--skip-tokenizer-init", "--device", "cpu", "--model-impl", impl)
    body = {"prompt": [5, 6, 7], "max_tokens": 4, "temperature": 0, "return_token_ids": True}
    with serve(granite, *flags, env={"PYTHONPATH": os.pathsep.join(sys.path)}) as server:
        (choice,) = server.post("/v1/completions", body).json()["choices"]
        assert ("transformers backend" in server.log) == (impl == "transformers")
    assert choice["token_ids"] == expected[3:]


def test_a_class_goes_before_ours(tmp_path):
    class Mine(LlamaForCausalLM):
        pass

    ModelRegistry.register_model("LlamaForCausalLM", Mine)
    assert isinstance(runner_of(load(save_tiny(tmp_path))).model, Mine)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("start", "expected"),
    [
        ("if __name__ == '__main__':\n    asyncio.run(main())", "3 tokens"),
        pytest.param("asyncio.run(main())", "its work under `if __name__", marks=pytest.mark.full),
    ],
    ids=["guarded", "unguarded"],
)
def test_a_class_of_the_main_script_reaches_the_cores_process(granite, tmp_path, start, expected):
    (script := tmp_path / "serve.py").write_text(EXAMPLE + SCRIPT + start)
    result = subprocess.run([sys.executable, script, granite], capture_output=True, text=True)
    assert expected in result.stdout + result.stderr


@pytest.mark.parametrize("name", families_by_architecture())
def test_each_entry_of_the_table_names_a_class(name):
    family = families_by_architecture()[name]
    model_class = load_model_class(find_model_class({"architectures": [name]}))
    assert bool(family.image_processor) == (model_class.embed_image is not CausalLM.embed_image)
    assert not family.image_processor or hasattr(processors, family.image_processor)
    assert family.model_type in CONFIG_MAPPING


def test_reading_a_config_imports_neither_torch_nor_a_model(granite):
    code = (
        "import sys, minivllm; minivllm.EngineArgs(sys.argv[1]).create_engine_config()\n"
        "print([m for m in sys.modules if m.startswith(('torch', 'transf', 'minivllm.models.'))])"
    )
    result = subprocess.run([sys.executable, "-c", code, granite], capture_output=True, text=True)
    assert result.stdout == "['minivllm.models.families']\n"


def test_what_is_no_model_class_is_named(tmp_path):
    with pytest.raises(ConfigError, match="builtins:dict is not a subclass"):
        ModelRegistry.register_model("Name", dict)
    with pytest.raises(ConfigError, match="'module:Class'"):
        ModelRegistry.register_model("Name", "my_models.Class")
    ModelRegistry.register_model("Name", "no_such_module:Class")
    edit_config(save_tiny(tmp_path), architectures=["Name"])
    with pytest.raises(ConfigError, match="Cannot import the model class no_such_module:Class"):
        load(str(tmp_path))
