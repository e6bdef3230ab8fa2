"""Every family, from small files that llama.cpp's converter wrote. See make_fixtures.py."""

import json

import pytest
import torch

from minivllm.layers.linear import Linear
from tests.generation import load
from tests.loading.gguf.cases import all_cases
from tests.loading.gguf.files import FIXTURES, fixture, logprobs, mixed_types, rewrite


@pytest.mark.parametrize("name", all_cases())
def test_a_file_gives_the_logprobs_of_its_source(name):
    theirs = torch.tensor(json.loads((FIXTURES / f"{name}.json").read_text()))
    torch.testing.assert_close(logprobs(fixture(name)), theirs, rtol=0, atol=1e-3)


@pytest.mark.parametrize("name", all_cases())
def test_a_quantized_file_gives_the_logprobs_of_its_dequantized_weights(name, tmp_path):
    quantized = rewrite(fixture(name), tmp_path / "quantized.gguf", type_of=mixed_types)
    floats = rewrite(quantized, tmp_path / "floats.gguf")
    # The reference kernels do not round their inputs.
    ours = logprobs(quantized, attention_backend="reference")
    torch.testing.assert_close(ours, logprobs(floats), rtol=0, atol=1e-3)


def test_matrices_keep_their_types_also_with_reordered_rows_and_columns(tmp_path):
    def codes(model):
        layers = ((path, m) for path, m in model.named_modules() if isinstance(m, Linear))
        return {path: m.matrix.scheme and m.matrix.scheme.code for path, m in layers}

    file = rewrite(fixture("qwen35moe"), tmp_path / "model.gguf", type_of=mixed_types)
    (found,) = load(file).apply_model(codes)
    assert found["model.embed_tokens"] == "int8"
    assert found["model.layers.0.linear_attn.out_proj"] == "int4"
    assert found["model.layers.0.linear_attn.in_proj_qkvz.sections.0"] == "int4"
    assert found["model.layers.0.linear_attn.in_proj_qkvz.sections.1"] == "int8"
    assert found["model.layers.0.mlp.experts_down"] == "int5"
