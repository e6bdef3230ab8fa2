"""Images on Qwen3.5 and Qwen3-VL, and every vision family without its tower."""

import shutil
from pathlib import Path

import pytest
import transformers

from minivllm import LLM, ConfigError, EngineArgs, SamplingParams
from minivllm.cli.main import main
from minivllm.protocol.errors import RequestError
from tests.engine.media.images.models import QWEN_IMAGE, picture
from tests.engine.media.images.test_engine import (
    GREEDY,
    IMAGES,
    SCORED,
    SMALL,
    _WithBias,
    assert_matches,
    prompt_of,
    run,
    watch_encoder,
)
from tests.generation import bits
from tests.loading.test_loading import edit_weights
from tests.lora.adapters import save_adapter
from tests.spec_decode.eagle3.heads import save_head
from tests.spec_decode.mtp_heads import Head
from tests.worker.gpu.simulate import rehearse, runner_of

DENSE = ["qwen3_5", "qwen3_vl"]
MOE = ["qwen3_5_moe", "qwen3_vl_moe"]


def marked(mark, *names):
    return [pytest.param(name, marks=mark) for name in names]


def metric(llm, name):
    return next(m.value for m in llm.get_metrics() if m.name == f"vllm:{name}")


@pytest.mark.parametrize("name", DENSE + marked(pytest.mark.slow, *MOE))
def test_matches_transformers(qwen3, name):
    llm = LLM(qwen3(name), max_num_batched_tokens=11, **SMALL)
    assert runner_of(llm)._graph
    assert_matches(llm, qwen3(name), QWEN_IMAGE, 1e-3)


@pytest.mark.slow
def test_experts_stacked_as_qwen3_vl_publishes_them(qwen3, tmp_path):
    def transpose(weights):
        stacks = {name: w.mT.contiguous() for name, w in weights.items() if ".experts." in name}
        assert {w.shape for w in stacks.values()} == {(5, 64, 64), (5, 32, 64)}
        weights.update(stacks)

    shutil.copytree(qwen3("qwen3_vl_moe"), tmp_path, dirs_exist_ok=True)
    edit_weights(tmp_path, transpose)
    assert_matches(LLM(str(tmp_path), **SMALL), qwen3("qwen3_vl_moe"), QWEN_IMAGE, 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3_vl", *marked(pytest.mark.full, "qwen3_5")])
@pytest.mark.parametrize("level", [1, *marked(pytest.mark.full, 2)])
def test_on_the_gpu_runner(qwen3, name, level):
    options = {"skip_tokenizer_init": False, "max_num_seqs": 2, "optimization_level": level}
    llm = rehearse(qwen3(name), _WithBias, **options)
    assert runner_of(llm).graphs
    assert_matches(llm, qwen3(name), QWEN_IMAGE, 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", DENSE)
def test_chunks_preemption_and_neighbours_change_no_bit(qwen3, name):
    prompts = [prompt_of(*IMAGES), "Only text", prompt_of(IMAGES[1]), prompt_of(picture(2))]
    params = SamplingParams(seed=1, max_tokens=40, n=2, ignore_eos=True, logprobs=1)
    llm = LLM(qwen3(name), enable_prefix_caching=False, **SMALL)
    alone = [bits(run(llm, prompt, params)[0]) for prompt in prompts]
    options = {"max_model_len": 112, "num_gpu_blocks_override": 8, "max_num_batched_tokens": 7}
    tight = LLM(qwen3(name), device="cpu", async_scheduling=True, **options)
    assert [bits(result) for result in run(tight, prompts, params)] == alone
    assert metric(tight, "num_preemptions") > 0


@pytest.mark.slow
def test_mtp_and_state_snapshots_in_and_after_an_image_change_no_bit(qwen3, tmp_path):
    folder = Head(str(shutil.copytree(qwen3("qwen3_5"), tmp_path / "mtp"))).save().folder
    plain = LLM(qwen3("qwen3_5"), enable_prefix_caching=False, **SMALL)
    options = {"max_num_batched_tokens": 13, "num_gpu_blocks_override": 256}
    llm = LLM(folder, speculative_config={"method": "mtp", "adaptive": False}, **SMALL | options)
    assert EngineArgs(folder).create_engine_config().speculative_config.method == "mtp"

    def ask(seed, text):
        prompt = prompt_of(picture(seed, 224, 192), text=text)  # the image is tokens 4 to 46
        with watch_encoder(llm) as encoder:
            (result,) = run(llm, prompt)
        assert bits(result) == bits(run(plain, prompt)[0])
        return encoder.call_count, result.num_cached_tokens

    assert ask(0, "Why?") == (1, 0)
    assert ask(0, "Say what" + " and so on" * 4) == (0, 32)
    assert ask(0, "Say what" + " and so on" * 5) == (0, 48)
    assert ask(1, "Why?") == (1, 0)
    assert metric(llm, "spec_decode_num_draft_tokens") > 0


@pytest.mark.full
@pytest.mark.parametrize("name", DENSE)
def test_an_eagle3_head_changes_no_bit(qwen3, tmp_path, name):
    Path(tmp_path, "config.json").write_text('{"vocab_size": 49216, "hidden_size": 64}')
    draft = {"method": "eagle3", "model": save_head(tmp_path / "head", tmp_path), "adaptive": False}
    llm = LLM(qwen3(name), speculative_config=draft | {"num_speculative_tokens": 3}, **SMALL)
    prompt = prompt_of(*IMAGES)
    assert bits(run(llm, prompt)[0]) == bits(run(LLM(qwen3(name), **SMALL), prompt)[0])
    assert metric(llm, "spec_decode_num_draft_tokens") > 0


@pytest.mark.slow
def test_a_failing_encoder_leaves_no_state_behind(qwen3):
    llm = LLM(qwen3("qwen3_5"), **SMALL | {"num_gpu_blocks_override": 256})
    prompt = prompt_of(picture(5, 224, 192), text=" and so on" * 9)
    expected = bits(run(llm, prompt)[0])
    llm.reset_prefix_cache()
    with watch_encoder(llm) as encoder:
        encoder.side_effect = MemoryError
        assert [r.outputs[0].finish_reason for r in run(llm, [prompt] * 2)] == ["error"] * 2
    assert bits(run(llm, prompt)[0]) == expected


@pytest.mark.parametrize(
    "name", ["qwen3_vl", *marked(pytest.mark.slow, "qwen3_5", "qwen", "idefics3")]
)
def test_language_model_only(request, qwen3, tmp_path, name):
    """Text has the same bits as with a tower, even in rows that an image has used before."""
    folder = qwen3(name) if "qwen3" in name else request.getfixturevalue(name)
    prompt = prompt_of(IMAGES[0], mark="<image>" if name == "idefics3" else QWEN_IMAGE)
    whole, text = LLM(folder, **SMALL), "Only text, and enough of it to fill several rows."
    run(whole, prompt)
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    Path(tmp_path, "preprocessor_config.json").unlink()
    edit_weights(tmp_path, lambda weights: weights.pop(next(n for n in weights if "vis" in n)))
    llm = LLM(str(tmp_path), language_model_only=True, **SMALL)
    assert runner_of(llm).model.tower is None
    assert bits(run(llm, text, SCORED)[0]) == bits(run(whole, text, SCORED)[0])
    with pytest.raises(RequestError, match="--language-model-only"):
        run(llm, prompt)
    for engine, kind in (llm, "image_url"), (whole, "video_url"):
        with pytest.raises(RequestError, match=f"takes no content of type '{kind}'"):
            engine.chat([{"role": "user", "content": [{"type": kind, kind: {"url": "data:,"}}]}])


@pytest.mark.full
@pytest.mark.parametrize("name", DENSE)
def test_an_adapter_on_the_text_model(qwen3, tmp_path, name):
    from peft import PeftModel

    def base():
        return transformers.AutoModelForImageTextToText.from_pretrained(qwen3(name))

    lora = save_adapter(base(), tmp_path / "lora", r=4, target_modules=["q_proj", "down_proj"])
    merged = shutil.copytree(qwen3(name), tmp_path / "merged")
    PeftModel.from_pretrained(base(), lora.path).merge_and_unload().save_pretrained(merged)
    llm, prompt = LLM(qwen3(name), enable_lora=True, **SMALL), prompt_of(*IMAGES)
    (ours,) = llm.generate(prompt, GREEDY, lora_request=lora, use_tqdm=False)
    (theirs,) = run(LLM(str(merged), **SMALL), prompt)
    ours, theirs = (result.outputs[0].cumulative_logprob for result in (ours, theirs))
    assert ours == pytest.approx(theirs, abs=1e-3)


@pytest.mark.full
@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_vl_moe"])
@pytest.mark.parametrize("kind", ["tensor", "pipeline"])
def test_on_several_workers(qwen3, name, kind):
    llm = LLM(qwen3(name), **{f"{kind}_parallel_size": 2}, **SMALL)
    assert_matches(llm, qwen3(name), QWEN_IMAGE, 1e-3)
    llm.llm_engine.shutdown()


@pytest.mark.full
def test_a_first_stage_without_all_deepstack_layers_is_refused(qwen3):
    with pytest.raises(ConfigError, match=r"first 2 layers.*holds only 1"):
        LLM(qwen3("qwen3_vl"), pipeline_parallel_size=3, **SMALL)


@pytest.mark.full
@pytest.mark.parametrize("name", DENSE + MOE)
def test_verify(qwen3, name):
    flags = "--prompt-len 40 --max-tokens 4 --device cpu --max-model-len 64"
    assert main(["verify", qwen3(name), *flags.split()]) == 0


@pytest.mark.full
def test_images_on_a_quantized_model(qwen3):
    llm = LLM(qwen3("qwen3_vl"), quantization="int8", dtype="bfloat16", **SMALL)
    assert_matches(llm, qwen3("qwen3_vl"), QWEN_IMAGE, 0.6)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"rope_parameters": {"mrope_interleaved": False}}, "mrope_interleaved is False"),
        ({"rope_parameters": {"mrope_section": [4, 4]}}, "must be three numbers"),
        ({"hidden_size": 32}, "out_hidden_size"),
        ({"use_sliding_window": True}, "use_sliding_window is True"),
    ],
)
def test_a_setting_that_cannot_be_served_is_named(qwen3, fields, message):
    with pytest.raises(ConfigError, match=message):
        LLM(qwen3("qwen3_vl"), hf_overrides=fields, **SMALL)


@pytest.mark.parametrize(
    "name", ["qwen3_5", *marked(pytest.mark.slow, "qwen3_vl", "gemma4", "idefics3")]
)
def test_a_vision_model_embeds_text_without_its_tower(request, qwen3, gemma4, name):
    import torch
    from transformers import AutoModel

    if name == "idefics3":
        folder = request.getfixturevalue(name)
    else:
        folder = gemma4("causal") if name == "gemma4" else qwen3(name)
    with pytest.raises(ConfigError, match="needs --language-model-only"):
        LLM(folder, runner="pooling", **SMALL)
    llm, tokens = LLM(folder, runner="pooling", language_model_only=True, **SMALL), [7, 90, 31, 8]
    (result,) = llm.embed({"prompt_token_ids": tokens}, use_tqdm=False)
    last = AutoModel.from_pretrained(folder)(torch.tensor([tokens])).last_hidden_state[0, -1]
    assert result.outputs.embedding == pytest.approx((last / last.norm()).tolist(), abs=1e-4)
