import pytest

from minivllm import LLM, SamplingParams
from minivllm.sampling_params import StructuredOutputsParams
from tests.checkpoints import save_tiny
from tests.engine.text.small_tokenizers import byte_level

pytest.importorskip("llguidance")


def save_with_tokenizer(folder, tokenizer):
    """A random model, which writes whatever it is allowed to. Its table has ids without text."""
    from transformers import PreTrainedTokenizerFast

    wrapped = PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>")
    wrapped.add_tokens(["<think>", "</think>", "<tool_call>"])
    wrapped.add_tokens(["<|call|>", "<|turn|>"], special_tokens=True)
    wrapped.save_pretrained(folder)
    return save_tiny(folder, vocab_size=384, bos_token_id=0, eos_token_id=1)


@pytest.fixture(scope="package")
def model(tmp_path_factory):
    return save_with_tokenizer(tmp_path_factory.mktemp("model"), byte_level())


@pytest.fixture(scope="package")
def llm(model):
    return LLM(model, device="cpu", num_threads=1)


def bias(llm, weights):
    """A logit_bias, from texts of one token each."""
    encode = llm.get_tokenizer().encode
    ids = {text: encode(text, add_special_tokens=False) for text in weights}
    assert all(len(each) == 1 for each in ids.values()), ids
    return {ids[text][0]: weight for text, weight in weights.items()}


def closing(llm):
    """Without it, a random model takes hundreds of tokens to end each string."""
    return bias(llm, {'"': 4, "}": 2, "]": 2, ",": 2})


def choices(llm, constraint, prompt="the cat", **fields):
    structured = constraint and StructuredOutputsParams(**constraint)
    fields = {"n": 16, "seed": 0, "max_tokens": 300} | fields
    params = SamplingParams(structured_outputs=structured, **fields)
    return llm.generate(prompt, params, use_tqdm=False)[0].outputs


def texts(llm, constraint, prompt="the cat", **fields):
    """Of choices that must all reach their end."""
    found = choices(llm, constraint, prompt, **fields)
    assert [choice.text for choice in found if choice.finish_reason != "stop"] == []
    return [choice.text for choice in found]
