"""Images and embeddings through LLM: against transformers, and against the engine itself."""

from unittest import mock

import pytest
import torch
import transformers
from PIL import Image, ImageDraw

from minivllm import LLM, ConfigError, SamplingParams
from minivllm.protocol.errors import RequestError
from tests.checkpoints import save_tiny
from tests.engine.media.images.models import GEMMA_IMAGE, QWEN_IMAGE, picture, their_inputs
from tests.generation import bits, generate, load, random_prompt
from tests.worker.gpu.simulate import PlainKernels, rehearse, runner_of

GREEDY = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True, logprobs=0)
SCORED = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True, logprobs=0, prompt_logprobs=0)
SMALL = {"device": "cpu", "max_model_len": 256, "num_gpu_blocks_override": 64}
IMAGES = [picture(0), picture(1, 60, 170)]


@pytest.fixture(scope="module")
def llm(qwen):
    return LLM(
        qwen,
        limit_mm_per_prompt={"image": 3, "video": 0},
        mm_processor_kwargs={"max_pixels": 40000},
        **SMALL,
    )


def prompt_of(*images, text="What is this?", mark=QWEN_IMAGE):
    text = "".join(f"Look: {mark}" for _ in images) + text
    return {"prompt": text, "multi_modal_data": {"image": list(images)}}


def run(llm, prompts, params=GREEDY):
    return llm.generate(prompts, params, use_tqdm=False)


def watch_encoder(llm):
    model = runner_of(llm).model
    return mock.patch.object(model, "embed_image", wraps=model.embed_image)


def assert_matches(llm, folder, mark, tolerance=2e-4, images=IMAGES):
    prompt = prompt_of(*images, mark=mark)
    (result,) = run(llm, prompt, SCORED)
    inputs = their_inputs(folder, prompt["prompt"], images)
    assert result.prompt_token_ids == inputs["input_ids"][0].tolist()
    ids = torch.tensor([[*result.prompt_token_ids, *result.outputs[0].token_ids]])
    inputs |= {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    if mark in (QWEN_IMAGE, GEMMA_IMAGE):
        inputs["mm_token_type_ids"] = (ids == 49152).int()
    with torch.no_grad():
        logits = transformers.AutoModelForImageTextToText.from_pretrained(folder)(**inputs).logits
    theirs = logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0]
    entries = result.prompt_logprobs[1:] + result.outputs[0].logprobs
    ours = [entry[token].logprob for entry, token in zip(entries, ids[0, 1:].tolist(), strict=True)]
    assert (torch.tensor(ours) - theirs).abs().max() < tolerance


def test_qwen_matches_transformers(llm, qwen):
    assert runner_of(llm)._graph
    assert_matches(llm, qwen, QWEN_IMAGE)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-4), ("bfloat16", 0.3)])
def test_idefics3_matches_transformers(idefics3, dtype, tolerance):
    assert_matches(LLM(idefics3, dtype=dtype, **SMALL), idefics3, "<image>", tolerance)


class _WithBias(PlainKernels):
    def linear(self, x, matrix, bias=None):
        return super().linear(x, matrix) + (0 if bias is None else bias)


@pytest.mark.parametrize(
    "options",
    [{}, pytest.param({"optimization_level": 2}, marks=pytest.mark.full)],
    ids=["graphs", "compiled"],
)
def test_on_the_gpu_runner(qwen, options):
    llm = rehearse(qwen, _WithBias, skip_tokenizer_init=False, max_num_seqs=2, **options)
    assert runner_of(llm).graphs
    assert_matches(llm, qwen, QWEN_IMAGE)


@pytest.mark.gpu
def test_on_a_card(qwen, idefics3):
    for folder, mark in [(qwen, QWEN_IMAGE), (idefics3, "<image>")]:
        assert_matches(LLM(folder, **SMALL | {"device": "cuda"}), folder, mark, 2e-2)


def test_chunks_preemption_and_neighbours_change_no_bit(llm, qwen):
    prompts = [prompt_of(*IMAGES), "Only text", prompt_of(IMAGES[1]), prompt_of(picture(2))]
    params = SamplingParams(seed=1, max_tokens=40, n=2, ignore_eos=True, logprobs=1)
    alone = [bits(run(llm, prompt, params)[0]) for prompt in prompts]
    options = {"max_model_len": 112, "num_gpu_blocks_override": 8, "max_num_batched_tokens": 7}
    tight = LLM(qwen, device="cpu", async_scheduling=True, enforce_eager=True, **options)
    assert [bits(result) for result in run(tight, prompts, params)] == alone
    assert next(m.value for m in tight.get_metrics() if m.name == "vllm:num_preemptions") > 0


def test_drafts_change_no_bit(llm, qwen):
    draft = {"model": save_tiny(f"{qwen}/draft", vocab_size=49216), "adaptive": False}
    drafting = LLM(qwen, speculative_config=draft | {"num_speculative_tokens": 3}, **SMALL)
    prompts = [prompt_of(*IMAGES), prompt_of(picture(2))]
    assert [*map(bits, run(drafting, prompts))] == [*map(bits, run(llm, prompts))]


def test_the_same_image_skips_the_encoder_and_another_does_not(llm):
    def ask(prompt):
        with watch_encoder(llm) as encoder:
            (result,) = run(llm, prompt)
        return encoder.call_count, result.num_cached_tokens, bits(result)

    assert llm.reset_prefix_cache()
    first, other = prompt_of(picture(3, 180, 180)), prompt_of(picture(4, 180, 180))
    assert ask(first)[:2] == (1, 0)
    assert ask(first | {"prompt": first["prompt"] + " And why?"})[:2] == (0, 32)
    assert ask(first | {"prompt": "Now. " + first["prompt"]})[:2] == (0, 0)
    assert (answer := ask(other))[:2] == (1, 0)
    assert answer[2] != ask(first)[2]
    assert llm.reset_prefix_cache()
    assert ask(other) == answer


def test_a_failing_encoder_ends_only_its_requests_and_leaves_nothing_behind(llm):
    bad, good = prompt_of(picture(5, 180, 180), text=" and so on" * 9), prompt_of(picture(6))
    expected = [bits(result) for result in run(llm, [bad, good])]
    llm.reset_prefix_cache()
    encode = runner_of(llm).model.embed_image
    with watch_encoder(llm) as encoder:
        encoder.side_effect = lambda a: 1 / 0 if a["grid"].tolist() == [6, 6] else encode(a)
        failed, sharing, fine = run(llm, [bad, bad, good])
    assert [r.outputs[0].finish_reason for r in (failed, sharing)] == ["error", "error"]
    assert "image encoder failed" in failed.outputs[0].stop_reason
    assert [bits(run(llm, bad)[0]), bits(fine)] == expected


def test_chat_takes_parts_and_options(llm):
    def chat(*parts, **options):
        return llm.chat([{"role": "user", "content": parts}], GREEDY, False, **options)[0]

    part = {"type": "image_pil", "image_pil": picture(0, 196, 196)}
    result = chat("a", "b", part, part, "c")
    assert result.prompt == f"<|im_start|>user\na\nb{QWEN_IMAGE * 2}c<|im_end|>\n<|im_start|>"
    assert result.prompt_token_ids.count(49152) == 2 * 49
    assert "Hello" in chat("Hello").prompt
    for options in ({"max_pixels": 7056}, {"size": {"longest_edge": 7056}}):
        assert chat(part, mm_processor_kwargs=options).prompt_token_ids.count(49152) == 9
    only_text = "{% for m in messages %}{{ m.content + '.' }}{% endfor %}"
    assert chat("a", part, chat_template=only_text).prompt == f"a{QWEN_IMAGE}."
    with pytest.raises(RequestError, match="in its text"):
        chat("<|image_pad|>", part)


def test_truncation_keeps_an_image_in_its_place(llm):
    (whole,) = run(llm, prompt := prompt_of(IMAGES[0]))
    params = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True, logprobs=0)
    params.truncate_prompt_tokens = len(whole.prompt_token_ids)
    longer = prompt | {"prompt": "Far too much.\n" + prompt["prompt"]}
    assert bits(run(llm, longer, params)[0]) == bits(whole)
    params.truncate_prompt_tokens = 10
    with pytest.raises(RequestError, match="would cut off"):
        run(llm, prompt, params)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"prompt": "No place"}, "0 times, for 1 images"),
        (prompt_of(*IMAGES, *IMAGES), "--limit-mm-per-prompt"),
        (prompt_of(picture(0, 900, 2)), "Image 1 does not suit"),
        ({"multi_modal_data": {"video": []}}, "must be"),
        ({"mm_processor_kwargs": {"patch_size": 1}}, "takes only"),
        ({"mm_processor_kwargs": {"size": {"shortest_edge": 10**12}}}, "from 1 to"),
        ({"mm_processor_kwargs": {"min_pixels": 500**2}}, "maximum context length"),
        ({"prompt_embeds": torch.zeros(2, 64)}, "--enable-prompt-embeds"),
    ],
    ids=range(8),
)
def test_bad_prompts(llm, change, cause):
    with pytest.raises(RequestError, match=cause):
        run(llm, prompt_of(IMAGES[0]) | change)


@pytest.mark.parametrize(
    "option",
    [
        {"limit_mm_per_prompt": {"image": -1}},
        {"mm_processor_kwargs": {"fps": 1}},
        {"language_model_only": True, "limit_mm_per_prompt": {"image": 2}},
        {"language_model_only": True, "mm_processor_kwargs": {"max_pixels": 9999}},
        {"allowed_media_domains": ["https://example.com"]},
        {"allowed_local_media_path": "/no/such/folder"},
    ],
    ids=lambda option: next(iter(option)),
)
def test_bad_options(qwen, option):
    with pytest.raises(ConfigError, match="--" + next(iter(option)).replace("_", "-")):
        LLM(qwen, **option)


@pytest.mark.parametrize("architecture", ["llama", "gemma", "gpt2"])
def test_a_prompts_own_embeddings_give_its_answer(tmp_path, architecture):
    folder, ids = save_tiny(tmp_path, architecture), random_prompt(40)
    llm = load(folder, enable_prompt_embeds=True, max_num_batched_tokens=13)
    table = transformers.AutoModelForCausalLM.from_pretrained(folder).get_input_embeddings()
    embeds = table(torch.tensor(ids))
    (expected,), (result,) = generate(llm, [ids], GREEDY), run(llm, {"prompt_embeds": embeds})
    assert bits(result) == bits(expected)
    (changed,) = run(llm, {"prompt_embeds": torch.cat([embeds[:20], -embeds[20:]])})
    assert (changed.num_cached_tokens, bits(changed) == bits(result)) == (16, False)


@pytest.mark.full
def test_smolvlm_gives_transformers_answers():
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    circle, square = Image.new("RGB", (320, 240), "white"), Image.new("RGB", (400, 150), "yellow")
    ImageDraw.Draw(circle).ellipse((90, 50, 230, 190), "red")
    ImageDraw.Draw(square).rectangle((40, 30, 130, 120), "blue")
    llm = LLM(name, dtype="float32", **SMALL | {"max_model_len": 512})
    model = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    processor = transformers.AutoProcessor.from_pretrained(name, backend="pil")
    cases = [(circle, {"do_image_splitting": False}), (square, {"size": {"longest_edge": 1024}})]
    for (image, options), colour in zip(cases, ["red", "blue"], strict=True):
        parts = [{"type": "image", "image": image}, {"type": "text", "text": "What do you see?"}]
        messages = [{"role": "user", "content": parts}]
        text = processor.apply_chat_template(messages, add_generation_prompt=True)
        inputs = processor(text=text, images=[image], return_tensors="pt", **options)
        theirs = model.generate(**inputs, do_sample=False, max_new_tokens=24)[0].tolist()
        params = SamplingParams(temperature=0, max_tokens=24)
        (ours,) = llm.chat(messages, params, False, mm_processor_kwargs=options)
        assert [*ours.prompt_token_ids, *ours.outputs[0].token_ids] == theirs
        assert colour in ours.outputs[0].text
