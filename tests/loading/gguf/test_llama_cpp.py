"""Files that llama.cpp converts and quantizes here, against their sources and against llama.cpp."""

import pytest
import torch

from minivllm.engine.text.tokenizer import get_tokenizer
from tests.generation import their_logprobs
from tests.loading.gguf import cases, llama_cpp
from tests.loading.gguf.files import TOKENS, logprobs, rewrite

pytestmark = pytest.mark.full
TEXT = "<|im_start|>In  the 3456 héllo 🦙\n\n<|im_end|>"


def gap(ours, theirs):
    """The median, since rounding now and then sends a token to another expert."""
    return float((ours - theirs).abs().median())


@pytest.mark.parametrize("name", cases.all_cases())
def test_a_family(name, tmp_path):
    source = cases.save(name, tmp_path / "source", cases.WIDE)
    file = llama_cpp.convert(source, tmp_path / "F16.gguf")
    assert get_tokenizer(file).encode(TEXT) == get_tokenizer(source).encode(TEXT)
    ours, theirs = logprobs(file), their_logprobs(source, TOKENS, attn_implementation="eager")
    torch.testing.assert_close(ours, theirs, rtol=0, atol=2e-3)
    assert gap(ours, llama_cpp.logprobs(file, TOKENS)) < 0.01

    quantized = llama_cpp.quantize(file, tmp_path / "Q4_K_M.gguf", "Q4_K_M")
    exact = logprobs(rewrite(quantized, tmp_path / "dequantized.gguf"))
    unrounded = logprobs(quantized, attention_backend="reference")
    torch.testing.assert_close(unrounded, exact, rtol=0, atol=2e-3)
    # Both engines round a matmul's inputs to 8 bits, which costs far less than 4-bit weights do.
    rounded, limit = logprobs(quantized), gap(exact, ours) / 2
    assert gap(rounded, exact) < limit
    assert gap(rounded, llama_cpp.logprobs(quantized, TOKENS)) < limit


@pytest.mark.parametrize("name", ["llama", "qwen35moe"])
def test_fused_tensors_and_split_files(name, tmp_path):
    source = cases.save(name, tmp_path / "source", cases.NARROW)
    flags = ["--fuse-qkv", "--fuse-gate-up-exps", "--split-max-tensors", 9]
    (folder := tmp_path / "parts").mkdir()
    llama_cpp.convert(source, folder / "model.gguf", *flags)
    assert len(list(folder.iterdir())) > 1
    torch.testing.assert_close(logprobs(folder), logprobs(source), rtol=0, atol=1e-3)
