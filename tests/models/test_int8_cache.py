"""--kv-cache-dtype int8 in whole engines."""

import pytest

from minivllm.protocol.errors import ConfigError
from tests.checkpoints import save_tiny
from tests.executor.test_sharded_engines import engine
from tests.generation import load, our_logprobs, random_prompt
from tests.models.families import FAMILIES, LATENTS, LENGTH, save_family

INT8 = {"kv_cache_dtype": "int8"}
# Windows with soft caps, heads of two sizes, sinks, and recurrent layers.
QUICK = ["gemma2", "gemma4_text", "gpt_oss", "qwen3_5_text"]


def difference(llm, other):
    prompt = random_prompt(250)
    ours, theirs = (our_logprobs(each, prompt, 1)[1][:-1] for each in (llm, other))
    return (ours - theirs).abs().mean()


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.full] * (name not in QUICK))
        for name in FAMILIES
        if name not in LATENTS and "qwen4" not in name
    ],
)
@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_logprobs_change_about_as_much_as_in_bfloat16(tmp_path, name, backend):
    model = save_family(tmp_path, name)
    options = {"max_model_len": LENGTH, "max_num_batched_tokens": 99}
    exact, llm = load(model, **options), load(model, **options, **INT8, attention_backend=backend)
    limit = 3 * difference(load(model, **options, dtype="bfloat16"), exact)
    assert 1e-3 < difference(llm, exact) < limit


@pytest.mark.full
def test_tensor_parallelism(tmp_path):
    model = save_tiny(tmp_path)
    with engine(model, **INT8) as one, engine(model, tp=2, **INT8) as llm:
        assert difference(llm, one) < 0.005  # the int8 cache itself makes a difference of 0.036


def test_the_same_memory_holds_nearly_twice_the_tokens(tmp_path):
    model, options = save_tiny(tmp_path, head_dim=64), {"kv_cache_memory_bytes": 2**23}
    ours, plain = (load(model, dtype="bfloat16", **options, **own) for own in (INT8, {}))
    ratio = ours.llm_engine.info.kv_cache_tokens / plain.llm_engine.info.kv_cache_tokens
    assert ratio == pytest.approx(128 / 68, rel=0.01)


def test_latent_attention_is_refused(tmp_path):
    with pytest.raises(ConfigError, match=r"latent attention.* Leave --kv-cache-dtype out"):
        load(save_family(tmp_path, "deepseek_v3"), **INT8)
