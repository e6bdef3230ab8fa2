import pytest

from minivllm import LLM


@pytest.fixture(scope="package")
def llm(tiny_llama):
    return LLM(tiny_llama, max_model_len=64, num_gpu_blocks_override=256)


@pytest.fixture(scope="package")
def force(llm):
    """The sampling field that makes the model say one token again and again."""

    def force(text):
        [token] = llm.get_tokenizer().encode(text)
        return {"logit_bias": {token: 100}}

    return force
