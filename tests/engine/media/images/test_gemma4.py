"""Images on Gemma 4: causal or bidirectional, and checkpoints that lack a part."""

import json
import shutil
from pathlib import Path

import pytest
import transformers

from benchmarks.servers import serve
from minivllm import LLM, ConfigError, SamplingParams
from minivllm.cli.main import main
from minivllm.protocol.errors import RequestError
from tests.checkpoints import SMOLLM
from tests.engine.media.images import test_engine
from tests.engine.media.images.models import GEMMA_IMAGE, GEMMAS, data_url, file_of, picture
from tests.engine.media.images.test_engine import GREEDY, IMAGES, SCORED, _WithBias, run
from tests.engine.media.images.test_qwen3 import marked, metric
from tests.engine.media.images.test_server import CHAT, FLAGS, chat
from tests.generation import bits
from tests.loading.test_loading import edit_config, edit_weights
from tests.worker.gpu.simulate import rehearse, runner_of

SMALL = {"device": "cpu", "max_model_len": 256, "num_gpu_blocks_override": 200}
URL = data_url(file_of(IMAGES[0]))


def prompt_of(*images, **options):
    return test_engine.prompt_of(*images, mark=GEMMA_IMAGE, **options)


def assert_matches(llm, folder, tolerance=1e-3, **options):
    test_engine.assert_matches(llm, folder, GEMMA_IMAGE, tolerance, **options)


@pytest.fixture(scope="module")
def llm(gemma4):
    return LLM(gemma4("bidirectional"), max_num_batched_tokens=71, **SMALL)


def test_bidirectional_images_match_transformers(llm, gemma4):
    assert runner_of(llm)._graph
    assert_matches(llm, gemma4("bidirectional"))


def test_causal_images_in_small_chunks_match_transformers(gemma4):
    assert_matches(LLM(gemma4("causal"), max_num_batched_tokens=11, **SMALL), gemma4("causal"))


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("name", GEMMAS)
def test_one_image_and_several_in_one_step(gemma4, name, backend):
    llm = LLM(gemma4(name), attention_backend=backend, **SMALL)
    assert_matches(llm, gemma4(name), images=[picture(3, 41, 43)])
    assert_matches(llm, gemma4(name), images=[*IMAGES, picture(2, 300, 7)])


def test_a_cache_hit_that_ends_inside_an_image_changes_no_bit(llm):
    llm.reset_prefix_cache()
    prompt = prompt_of(picture(2, 100, 70), text="")
    (first,), (second,) = run(llm, prompt), run(llm, prompt)
    hit = second.num_cached_tokens
    assert second.prompt_token_ids[hit - 1 : hit + 2] == [49152] * 3
    assert bits(second) == bits(first)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", GEMMAS)
def test_chunks_hits_preemption_and_neighbours_change_no_bit(gemma4, name, dtype):
    prompts = ["Only text", prompt_of(*IMAGES), prompt_of(IMAGES[0], text="")]
    prompts += [prompt_of(picture(2, 300, 7)), prompt_of(IMAGES[0], picture(3, 41, 43))]
    params = SamplingParams(seed=1, max_tokens=60, n=2, ignore_eos=True, logprobs=1)
    options = SMALL | {"dtype": dtype}
    llm = LLM(gemma4(name), enable_prefix_caching=False, **options)
    alone = [bits(run(llm, prompt, params)[0]) for prompt in prompts]
    assert [bits(result) for result in run(llm, prompts, params)] == alone
    options |= {"num_gpu_blocks_override": 48, "max_num_batched_tokens": 73, "num_threads": 1}
    tight = LLM(gemma4(name), async_scheduling=True, **options)
    for _ in range(2):
        assert [bits(result) for result in run(tight, prompts, params)] == alone
    assert metric(tight, "num_preemptions") > 0
    assert metric(tight, "prefix_cache_hits") > 0


@pytest.mark.slow
def test_a_draft_model_changes_no_bit(llm, gemma4):
    """The draft has a tower of its own, and the largest image takes a whole step."""
    draft = {"model": gemma4("causal"), "num_speculative_tokens": 3, "adaptive": False}
    fast = LLM(
        gemma4("bidirectional"), speculative_config=draft, max_num_batched_tokens=70, **SMALL
    )
    prompts = [prompt_of(*IMAGES), "Only text", prompt_of(picture(2, 100, 70))]
    assert [*map(bits, run(fast, prompts))] == [*map(bits, run(llm, prompts))]
    assert metric(fast, "spec_decode_num_draft_tokens") > 0


def test_the_size_of_an_image(llm):
    def ask(length):
        return run(llm, prompt_of(IMAGES[0]) | {"mm_processor_kwargs": {"max_soft_tokens": length}})

    with pytest.raises(RequestError, match=r"has 135 tokens.*--max-num-batched-tokens is 71"):
        ask(140)
    with pytest.raises(RequestError, match=r"must be one of \(70, 140"):
        ask(100)


@pytest.mark.slow
def test_the_default_step_holds_an_image_and_a_chunk_limit_is_named(gemma4):
    options = SMALL | {"max_model_len": 512, "mm_processor_kwargs": {"max_soft_tokens": 1120}}
    llm = LLM(gemma4("bidirectional"), max_num_seqs=1000, **options)
    assert runner_of(llm).info.max_num_batched_tokens == 2120
    llm = LLM(gemma4("bidirectional"), long_prefill_token_threshold=50, **SMALL)
    with pytest.raises(RequestError, match="--long-prefill-token-threshold is 50"):
        run(llm, prompt_of(IMAGES[0]))


@pytest.mark.slow
def test_chat_in_python_and_over_http(llm, gemma4):
    body = chat(URL, max_tokens=8, ignore_eos=True, logprobs=True)
    (result,) = llm.chat(body["messages"], GREEDY, use_tqdm=False)
    text = f"<|im_start|>user\n{GEMMA_IMAGE}What?<|im_end|>\n<|im_start|>"
    (plain,) = run(llm, {"prompt": text, "multi_modal_data": {"image": IMAGES[0]}})
    assert bits(result) == bits(plain)
    with serve(gemma4("bidirectional"), *FLAGS, "--max-model-len", "512") as server:
        (choice,) = server.post(CHAT, body).json()["choices"]
        total = sum(entry["logprob"] for entry in choice["logprobs"]["content"])
        assert total == pytest.approx(result.outputs[0].cumulative_logprob, abs=1e-4)
        reply = server.post(CHAT, body | {"mm_processor_kwargs": {"max_soft_tokens": 280}})
        assert reply.json()["usage"]["prompt_tokens"] > 256
        reply = server.post(CHAT, body | {"mm_processor_kwargs": {"max_soft_tokens": 560}})
        assert reply.status_code == 400


def drop_tower(folder):
    edit_weights(folder, lambda weights: [weights.pop(n) for n in list(weights) if "vision" in n])


def drop_image_tokens(folder):
    transformers.AutoTokenizer.from_pretrained(SMOLLM).save_pretrained(folder)


def spoil_processor(folder):
    settings = {"image_processor": {"max_soft_tokens": 3}}
    Path(folder, "processor_config.json").write_text(json.dumps(settings))


DAMAGES = {
    "lacks tower": drop_tower,
    "vision_config is missing": lambda folder: edit_config(folder, vision_config=None),
    "missing or wrong": lambda f: edit_config(f, vision_config={"hidden_activation": "unknown"}),
    "lacks preprocessor_config.json": lambda f: Path(f, "processor_config.json").unlink(),
    "a token for images": drop_image_tokens,
    "has a wrong setting": spoil_processor,
}
QUICK, *OTHERS = DAMAGES


@pytest.mark.parametrize("reason", [QUICK, *marked(pytest.mark.slow, *OTHERS)])
def test_a_checkpoint_that_cannot_take_images_names_the_flag_for_text(
    llm, gemma4, tmp_path, reason
):
    shutil.copytree(gemma4("bidirectional"), tmp_path, dirs_exist_ok=True)
    DAMAGES[reason](tmp_path)
    with pytest.raises(ConfigError, match=f"{reason}.*--language-model-only"):
        LLM(str(tmp_path), **SMALL)
    text_only = LLM(str(tmp_path), language_model_only=True, **SMALL)
    assert bits(run(text_only, "Only text", SCORED)[0]) == bits(run(llm, "Only text", SCORED)[0])


@pytest.mark.slow
def test_language_model_only(gemma4):
    """Text has the same bits as with a tower, even in rows that an image has used before."""
    whole, text = LLM(gemma4("wide window"), **SMALL), "Only text, but enough for several rows."
    run(whole, prompt_of(IMAGES[0]))
    llm = LLM(gemma4("wide window"), language_model_only=True, **SMALL)
    assert runner_of(llm).model.tower is None
    assert bits(run(llm, text, SCORED)[0]) == bits(run(whole, text, SCORED)[0])
    with pytest.raises(RequestError, match="--language-model-only"):
        run(llm, prompt_of(IMAGES[0]))


@pytest.mark.slow
@pytest.mark.parametrize("level", [None, *marked(pytest.mark.full, 2)])
def test_on_the_gpu_runner(gemma4, level):
    options = {"skip_tokenizer_init": False, "max_num_seqs": 2, "optimization_level": level}
    options |= {"max_num_batched_tokens": 72, "max_model_len": 256}
    llm = rehearse(gemma4("bidirectional"), _WithBias, **options)
    assert runner_of(llm).graphs
    assert_matches(llm, gemma4("bidirectional"))


@pytest.mark.gpu
@pytest.mark.parametrize("name", GEMMAS)
def test_on_a_gpu(gemma4, name):
    llm = LLM(gemma4(name), dtype="float32", **SMALL | {"device": "cuda"})
    assert_matches(llm, gemma4(name), 2e-2)


@pytest.mark.full
@pytest.mark.parametrize(("name", "kind"), [("causal", "tensor"), ("bidirectional", "pipeline")])
def test_on_several_workers(gemma4, name, kind):
    llm = LLM(gemma4(name), **{f"{kind}_parallel_size": 2}, **SMALL)
    assert_matches(llm, gemma4(name))
    llm.llm_engine.shutdown()


@pytest.mark.full
def test_verify(gemma4):
    flags = "--prompt-len 40 --max-tokens 4 --device cpu --max-model-len 64"
    assert main(["verify", gemma4("wide window"), *flags.split()]) == 0
