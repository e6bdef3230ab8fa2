import pytest
import torch

from minivllm.kernels.cpu import available_isas
from tests.checkpoints import save_tiny
from tests.generation import load, our_logprobs, random_prompt, their_logprobs

LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 5000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 128,
}
TINY = {
    "llama": ("llama", {}),
    "llama, tied and sharded": ("llama", {"tie_word_embeddings": True, "shard_size": "100KB"}),
    "llama, biases": ("llama", {"attention_bias": True, "mlp_bias": True, "rms_norm_eps": 0.05}),
    "llama, odd sizes": (
        "llama",
        {
            "vocab_size": 257,
            "hidden_size": 75,
            "intermediate_size": 51,
            "num_attention_heads": 5,
            "num_key_value_heads": 1,
            "head_dim": 22,
        },
    ),
    "llama 3 rotary": ("llama", {"rope_parameters": LLAMA3}),
    "linear rotary": (
        "llama",
        {"rope_parameters": {"rope_type": "linear", "rope_theta": 900.0, "factor": 3.0}},
    ),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "qwen3, windows": (
        "qwen3",
        {
            "num_hidden_layers": 5,
            "use_sliding_window": True,
            "sliding_window": 24,
            "max_window_layers": 2,
            "tie_word_embeddings": True,
        },
    ),
}
TEXT = (
    "The lighthouse keeper climbed the stairs every evening at dusk. He trimmed the wick, wiped "
    "the salt from the glass and wrote the weather in a book that nobody read. In 1912 a storm "
    "took the roof from his cottage, and he slept for a month beside the lamp. def mean(xs): "
    "return sum(xs) / len(xs). Water boils at a lower temperature on a mountain because the air "
    "presses on it less."
)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("case", TINY)
def test_tiny_checkpoints_in_fp32(tmp_path, case, backend):
    architecture, fields = TINY[case]
    model = save_tiny(tmp_path, architecture, **fields)
    llm = load(model, attention_backend=backend, max_num_batched_tokens=100)

    tokens, ours = our_logprobs(llm, random_prompt(290))

    torch.testing.assert_close(ours, their_logprobs(model, tokens), rtol=0, atol=1e-3)


@pytest.fixture(scope="module")
def text_ids(smollm):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(smollm).encode(TEXT)


def test_smollm_in_fp32(smollm, text_ids):
    tokens, ours = our_logprobs(load(smollm, dtype="float32"), text_ids, max_tokens=24)
    torch.testing.assert_close(ours, their_logprobs(smollm, tokens), rtol=0, atol=1e-3)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.full
def test_smollm_in_half_precision_is_as_near_to_fp32_as_transformers_is(smollm, text_ids, dtype):
    exact = their_logprobs(smollm, text_ids)
    their_error = (their_logprobs(smollm, text_ids, getattr(torch, dtype)) - exact).abs()

    for isa in available_isas():
        _, ours = our_logprobs(load(smollm, dtype=dtype, cpu_isa=isa), text_ids, max_tokens=1)
        error = (ours[:-1] - exact).abs()
        assert error.mean() <= their_error.mean(), isa
        assert error.max() <= their_error.max(), isa
