"""What only a fresh interpreter can show, and the names that scripts import."""

import importlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

import minivllm


def python(*arguments):
    result = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.slow
def test_vllm_script_runs_with_only_its_import_changed(smollm):
    script = """
import gc, sys, weakref
from minivllm import LLM, SamplingParams

gc.disable()
llm = LLM(model=sys.argv[1], tensor_parallel_size=1, dtype="float16", trust_remote_code=True,
          enforce_eager=True, block_size=16, enable_prefix_caching=False)
outputs = llm.generate(["The capital of France is"], SamplingParams(temperature=0, max_tokens=2))
for output in outputs:
    print(output.prompt + output.outputs[0].text)

assert not {"zmq", "msgspec", "fastapi", "prometheus_client"} & set(sys.modules)
engine = weakref.ref(llm.llm_engine)
del llm
assert engine() is None
"""
    assert python("-c", script, smollm).startswith("The capital of France is Paris")


def test_imports_are_lazy_and_deleting_an_llm_returns_its_memory(smollm):
    script = """
import gc, sys, psutil
import minivllm
from minivllm import LLM, SamplingParams
assert not {"torch", "transformers"} & set(sys.modules)

gc.disable()
llm = LLM(sys.argv[1], skip_tokenizer_init=True, max_model_len=64, dtype="bfloat16")
outputs = llm.generate([5, 6], SamplingParams(max_tokens=2))
assert "transformers" not in sys.modules
before = psutil.Process().memory_info().rss
del llm
print(before - psutil.Process().memory_info().rss)
"""
    weight_bytes = 2 * 134_000_000

    assert int(python("-c", script, smollm)) > 0.8 * weight_bytes


@pytest.mark.parametrize(
    ("module", "names"),
    [
        ("outputs", "RequestOutput CompletionOutput PoolingRequestOutput"),
        ("sampling_params", "SamplingParams RequestOutputKind BeamSearchParams"),
        ("pooling_params", "PoolingParams"),
        ("inputs", "TextPrompt TokensPrompt PromptType"),
        ("logprobs", "Logprob SampleLogprobs PromptLogprobs"),
        ("config", "VllmConfig ModelConfig PoolerConfig"),
        ("tokenizers", "get_tokenizer"),
        ("lora.request", "LoRARequest"),
        ("utils", "FlexibleArgumentParser random_uuid"),
        ("engine.arg_utils", "EngineArgs AsyncEngineArgs"),
        ("engine.llm_engine", "LLMEngine"),
        ("engine.async_llm_engine", "AsyncLLMEngine"),
        ("v1.engine.llm_engine", "LLMEngine"),
        ("v1.engine.async_llm", "AsyncLLM"),
    ],
)
def test_vllm_import_path_gives_the_same_object_as_the_top_level(module, names):
    imported = importlib.import_module(f"minivllm.{module}")
    for name in names.split():
        found = getattr(imported, name)
        assert getattr(minivllm, name, found) is found


def test_every_top_level_name_exists_and_type_checkers_see_it():
    source = Path(minivllm.__file__).read_text()
    modules = map(importlib.import_module, re.findall(r"from (\S+) import \*", source))
    starred = [name for module in modules for name in getattr(module, "__all__", vars(module))]
    for name in minivllm.__all__:
        assert getattr(minivllm, name)
        assert f" {name} as {name}" in source or name in starred
