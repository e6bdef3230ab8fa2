"""However a request is scheduled, the head drafts what it would from the whole text at once."""

import functools

import pytest
import torch
from safetensors.torch import load_file, save_file

from minivllm import SamplingParams
from tests.checkpoints import save_tiny
from tests.generation import bits, generate, load, random_prompt
from tests.spec_decode.eagle3.conftest import config_for, with_head
from tests.spec_decode.eagle3.heads import plain_logits, run_target, save_head, train
from tests.spec_decode.scripted import counted
from tests.spec_decode.test_on_the_device import trace
from tests.test_invariance import spy_on_preemption
from tests.worker.gpu.simulate import rehearse, runner_of
from tests.worker.kv_transfer.helpers import flush, on_disk, restored_tokens

PROMPTS = [random_prompt(21 + 9 * seed, seed) for seed in range(3)]


def params(**changes):
    return SamplingParams(**{"temperature": 0, "max_tokens": 16, "ignore_eos": True} | changes)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its last layer has a window. Its embeddings are large, or the text would be mere noise."""
    window = {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 3}
    folder = save_tiny(tmp_path_factory.mktemp("model"), "qwen3", num_hidden_layers=4, **window)
    weights = {name: w.clone() for name, w in load_file(f"{folder}/model.safetensors").items()}
    weights["model.embed_tokens.weight"] *= 25
    save_file(weights, f"{folder}/model.safetensors")
    return folder


@pytest.fixture(scope="module")
def head(model, tmp_path_factory):
    return train(save_head(tmp_path_factory.mktemp("head"), model), model)


@pytest.fixture(scope="module")
def assert_right(model, head):
    """Of each draft's first token. Returns the texts that those follow."""
    from transformers import AutoModelForCausalLM

    target = AutoModelForCausalLM.from_pretrained(model)
    weights = load_file(f"{head}/model.safetensors")

    @functools.cache
    def expected(tokens):
        return plain_logits(weights, *run_target(target, torch.tensor([tokens]))[:2])[0]

    def check(drafts):
        texts = sorted((tokens for tokens, depth in drafts if not depth), key=len)
        assert len(texts) > 3
        for tokens in texts:
            whole = next(text for text in reversed(texts) if text[: len(tokens)] == tokens)
            wanted = expected(whole)[len(tokens) - 2]
            torch.testing.assert_close(drafts[tokens, 0][weights["t2d"]], wanted, rtol=0, atol=1e-3)
        return texts

    return check


@pytest.mark.parametrize("temperature", [0, 0.8])
def test_a_trained_head_is_right_far_more_often_than_a_random_one(
    model, head, tmp_path, temperature
):
    prompts = [random_prompt(8, seed) for seed in range(16)]
    options = params(temperature=temperature, seed=1, logprobs=1, max_tokens=24)
    plain, shares = [bits(result) for result in generate(load(model), prompts, options)], []
    for each in head, save_head(tmp_path, model):
        llm = with_head(model, each, 1, max_num_seqs=16, num_gpu_blocks_override=200)
        results, drafted, accepted = counted(llm, prompts, options)
        assert [bits(result) for result in results] == plain
        assert drafted > 150
        shares.append(accepted / drafted)
    assert shares[0] > max(0.25, 3 * shares[1])


def test_in_chunks_and_after_accepted_drafts(model, head, drafts, assert_right):
    llm = with_head(model, head, max_num_batched_tokens=13)
    _, _, accepted = counted(llm, PROMPTS, params())
    assert accepted
    assert_right(drafts)


def test_after_a_prefix_that_ends_with_a_block(model, head, drafts, assert_right):
    """A position's KV depends on the next token, so the block before a difference is not shared."""
    llm, first = with_head(model, head), random_prompt(50)
    generate(llm, [first], params(max_tokens=1))
    others = [first[:length] + random_prompt(3, seed=1) for length in (32, 33)]
    assert [result.num_cached_tokens for result in generate(llm, others, params())] == [16, 32]
    assert_right(drafts)


def test_after_a_cached_answer_and_in_choices(model, head, drafts, assert_right):
    llm = with_head(model, head, block_size=4, max_model_len=64)
    (result,) = generate(llm, PROMPTS[:1], params())
    longer = [*PROMPTS[0], *result.outputs[0].token_ids, 9, 9]
    (result,) = generate(llm, [longer], params(temperature=1, seed=0, n=2, max_tokens=8))
    assert result.num_cached_tokens == 36
    assert_right(drafts)


@pytest.mark.parametrize("caching", [False, True])
def test_after_preemption(model, head, drafts, assert_right, monkeypatch, caching):
    victims = spy_on_preemption(monkeypatch)
    limits = {"max_model_len": 64, "num_gpu_blocks_override": 100, "block_size": 4}
    llm = with_head(model, head, enable_prefix_caching=caching, **limits)
    generate(llm, PROMPTS[:2], params(max_tokens=30))
    texts = assert_right(drafts)
    assert any(length > prompt for prompt, length in victims)
    assert sum(text[:30] == tuple(PROMPTS[1]) and len(text) > victims[0][1] for text in texts) > 1


def test_after_steps_without_drafts(model, head, drafts, assert_right):
    config = config_for(head, disable_by_batch_size=1)
    llm = with_head(model, head, speculative_config=config, async_scheduling=True)
    generate(llm, PROMPTS[:2], [params(max_tokens=40), params(max_tokens=20)])
    assert len(assert_right(drafts)[0]) >= len(PROMPTS[0]) + 20


def test_after_blocks_come_back_from_disk(model, head, drafts, assert_right, tmp_path):
    writer = with_head(model, head, kv_transfer_config=on_disk(tmp_path))
    generate(writer, PROMPTS[2:], params(max_tokens=1))
    flush(writer)
    reader = with_head(model, head, kv_transfer_config=on_disk(tmp_path))
    generate(reader, PROMPTS[2:], params())
    assert restored_tokens(reader) == 32
    assert_right(drafts)


def test_after_sleep(model, head, drafts, assert_right):
    llm = with_head(model, head, enable_sleep_mode=True)
    llm.sleep(level=2)
    llm.wake_up()
    generate(llm, PROMPTS[:1], params())
    assert_right(drafts)


def test_a_recording_drafts_what_eager_steps_do(model, head, drafts, monkeypatch):
    generate(with_head(model, head, enforce_eager=True), PROMPTS, params())
    eager, llm = dict(drafts), with_head(model, head)
    drafts.clear()
    for module in runner_of(llm).model, runner_of(llm).drafter.proposer.model:
        monkeypatch.setattr(module, "forward", None)
    generate(llm, PROMPTS, params())
    assert drafts.keys() == eager.keys()
    assert all(torch.equal(drafts[key], eager[key]) for key in eager)


@pytest.mark.parametrize("compiles", [False, pytest.param(True, marks=pytest.mark.full)])
def test_on_the_gpu_runner_with_graphs(model, head, drafts, monkeypatch, compiles):
    expected = generate(with_head(model, head), PROMPTS[:2], params(max_tokens=8))
    on_cpu = dict(drafts)
    drafts.clear()
    graphs = {"cudagraph_capture_sizes": [2, 8], "mode": 3 * compiles}
    card = rehearse(model, speculative_config=config_for(head), compilation_config=graphs)
    monkeypatch.setattr(runner_of(card).drafter.proposer.model, "forward", None)
    events, proposer = trace(card), runner_of(card).drafter.proposer
    write_kv = proposer.model.write_kv
    proposer.model.write_kv = lambda *args: (events.append("k"), write_kv(*args))[1]
    results = generate(card, PROMPTS[:2], params(max_tokens=8))
    assert "skdddTw" in "".join(events)  # the head writes its KV and drafts before any wait
    assert "dw" not in "".join(events)
    assert [bits(result) for result in results] == [bits(result) for result in expected]
    shared = drafts.keys() & on_cpu.keys()
    assert {depth for _, depth in shared} == {0, 1, 2}
    for key in shared:
        torch.testing.assert_close(drafts[key], on_cpu[key], rtol=0, atol=1e-3)


@pytest.mark.full
def test_on_the_triton_kernels(tmp_path, drafts):
    from tests.kernels.triton.test_model import HEADS, load_triton

    model = save_tiny(tmp_path / "model", **HEADS | {"num_hidden_layers": 4})
    head, prompts = save_head(tmp_path / "head", model), [random_prompt(9)]
    (expected,) = generate(with_head(model, head, 2), prompts, params(max_tokens=6))
    on_cpu = dict(drafts)
    drafts.clear()
    llm = load_triton(model, speculative_config=config_for(head, 2), max_num_seqs=2)
    (result,) = generate(llm, prompts, params(max_tokens=6))
    assert result.outputs[0].token_ids == expected.outputs[0].token_ids
    shared = drafts.keys() & on_cpu.keys()
    assert {depth for _, depth in shared} == {0, 1}
    for key in shared:
        torch.testing.assert_close(drafts[key], on_cpu[key], rtol=0, atol=2e-3)
