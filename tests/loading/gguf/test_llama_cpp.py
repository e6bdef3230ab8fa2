"""Files that llama.cpp converts and quantizes here, against their sources and against llama.cpp."""

import pytest
import torch

from minivllm import LLM, EngineArgs, SamplingParams
from minivllm.engine.text.tokenizer import get_tokenizer
from minivllm.loading.loader import float_tensors
from tests import ROOT
from tests.checkpoints import SMOLLM
from tests.executor.test_sharded_engines import assert_alike, engine
from tests.generation import our_logprobs, their_logprobs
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


@pytest.mark.parametrize(
    "name", ["llama", "qwen35moe", "gemma4-shared", "gemma3", "lfm2", "nemotron_h"]
)
def test_fused_tensors_and_split_files(name, tmp_path):
    source = cases.save(name, tmp_path / "source", cases.NARROW)
    flags = ["--fuse-qkv", "--fuse-gate-up-exps", "--split-max-tensors", 9]
    (folder := tmp_path / "parts").mkdir()
    llama_cpp.convert(source, folder / "model.gguf", *flags)
    assert len(list(folder.iterdir())) > 1
    torch.testing.assert_close(logprobs(folder), logprobs(source), rtol=0, atol=1e-3)


@pytest.mark.parametrize("name", ["qwen35", "qwen3next", "glm4moe", "deepseek2-glm"])
@pytest.mark.parametrize("is_apart", [False, True])
def test_the_mtp_head_is_that_of_the_source(name, is_apart, tmp_path):
    def head(model):
        config = EngineArgs(model).create_engine_config().speculative_config
        return dict(float_tensors(config.draft_model_config))

    source = cases.save(name, tmp_path / "source", cases.NARROW)
    file = llama_cpp.convert(source, tmp_path / "tiny-F16.gguf", *["--no-mtp"] * is_apart)
    if is_apart:
        llama_cpp.convert(source, tmp_path / "mtp-tiny-F16.gguf", "--mtp")
    torch.testing.assert_close(head(file), head(source), rtol=0, atol=1e-6)


def test_every_kind_of_quantization_and_tensor_parallelism(tmp_path):
    """Value heads are 64 wide, so their columns move within the blocks of a K-quant."""
    source = cases.save("qwen35moe", tmp_path / "source", cases.WIDE)
    floats, options = (
        llama_cpp.convert(source, tmp_path / "F16.gguf"),
        {"attention_backend": "reference"},
    )
    kinds = "Q2_K Q3_K_M Q4_0 Q4_1 Q5_0 Q5_1 Q5_K_M Q6_K Q8_0 IQ4_NL IQ4_XS MXFP4_MOE IQ3_S TQ2_0"
    for kind in kinds.split():
        file = llama_cpp.quantize(floats, tmp_path / f"{kind}.gguf", kind)
        exact = logprobs(rewrite(file, tmp_path / "dequantized.gguf"))
        # Two have no scheme of their own, and are quantized again, to 8 bits.
        assert gap(logprobs(file, **options), exact) < (
            0.05 if kind in ("IQ3_S", "TQ2_0") else 1e-4
        ), kind
        assert gap(logprobs(file), exact) < 0.05, kind
    file = str(tmp_path / "Q5_K_M.gguf")
    with engine(file, tp=2, **options) as sharded, engine(file, **options) as alone:
        assert_alike(our_logprobs(sharded, TOKENS), our_logprobs(alone, TOKENS))


def test_smollm(tmp_path):
    tokens = get_tokenizer(SMOLLM).encode((ROOT / "benchmarks/opticks.txt").read_text())[:300]
    floats = logprobs(llama_cpp.smollm(), tokens)
    torch.testing.assert_close(floats, their_logprobs(SMOLLM, tokens), rtol=0, atol=2e-3)

    file = llama_cpp.quantize(llama_cpp.smollm(), tmp_path / "Q4_K_M.gguf", "Q4_K_M")
    ours, exact = logprobs(file, tokens), logprobs(rewrite(file, tmp_path / "F32.gguf"), tokens)
    assert gap(ours, exact) < gap(exact, floats) / 2
    assert gap(ours, llama_cpp.logprobs(file, tokens)) < gap(exact, floats) / 2

    question = [{"role": "user", "content": "What is the capital of France?"}]
    (result,) = LLM(file).chat(question, SamplingParams(temperature=0, max_tokens=200))
    assert result.prompt_token_ids == get_tokenizer(SMOLLM).encode(result.prompt)
    assert ("Paris" in result.outputs[0].text, result.outputs[0].finish_reason) == (True, "stop")
