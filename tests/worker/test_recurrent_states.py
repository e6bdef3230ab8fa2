"""A hybrid model's state through each way in which a request resumes, and its memory."""

import pytest

from minivllm import ConfigError, SamplingParams
from minivllm.cli.main import main
from minivllm.config.options.secret import VARIABLE
from minivllm.sampling_params import BeamSearchParams
from tests.generation import bits, generate, load, random_prompt
from tests.models.families import save_family
from tests.test_invariance import spy_on_preemption
from tests.worker.kv_transfer.helpers import PARAMS, PROMPT, answer, on_disk, restored_tokens
from tests.worker.kv_transfer.test_disaggregated import CONSUMER, PRODUCER, decode, prefill

LONG = SamplingParams(seed=5, max_tokens=90, ignore_eos=True, logprobs=1)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    sizes = {"linear_num_value_heads": 2, "linear_value_head_dim": 12}
    return save_family(tmp_path_factory.mktemp("model"), "qwen3_5_text", **sizes)


def start(model, **options):
    return load(model, **{"max_model_len": 256, "num_gpu_blocks_override": 200} | options)


@pytest.fixture(scope="module")
def plain(model):
    return start(model, enable_prefix_caching=False)


def test_the_next_turn_resumes_inside_the_reply(model, plain):
    llm = start(model, async_scheduling=True)
    (first,) = generate(llm, [PROMPT], LONG)
    turn = [*PROMPT, *first.outputs[0].token_ids, 9, 9]
    assert answer(llm, turn) == (answer(plain, turn)[0], 128)


def test_a_preempted_request_resumes(model, plain, monkeypatch):
    victims, prompts = spy_on_preemption(monkeypatch), [PROMPT, random_prompt(60, 1)]
    results = generate(start(model, num_gpu_blocks_override=18), prompts, LONG)
    assert any(length > prompt for prompt, length in victims)
    assert list(map(bits, results)) == list(map(bits, generate(plain, prompts, LONG)))


@pytest.mark.parametrize("caching", [True, False])
def test_beams_compute_each_token_once(model, caching):
    def search(llm):
        (result,) = llm.beam_search([PROMPT], BeamSearchParams(3, 20, ignore_eos=True))
        return [(beam.tokens, beam.cum_logprob) for beam in result.sequences]

    llm, counts = start(model, enable_prefix_caching=caching), []
    runner = llm.llm_engine._core.executor.worker.runner
    forward = runner.forward
    runner.forward = lambda layout: counts.append(layout.num_tokens) or forward(layout)
    # Its pool has no room for a snapshot, so every beam is computed from the start.
    assert search(llm) == search(start(model, max_model_len=128, num_gpu_blocks_override=8))
    assert counts == [80, 20] + [3] * 19


def test_a_snapshot_outlives_the_engine_on_disk(model, plain, tmp_path):
    assert answer(start(model, kv_transfer_config=on_disk(tmp_path)))[1] == 0
    reader = start(model, kv_transfer_config=on_disk(tmp_path))
    assert (answer(reader), restored_tokens(reader)) == ((answer(plain)[0], 80), 80)


def test_an_evicted_snapshot_comes_back_from_host_memory(model, plain):
    llm = start(model, num_gpu_blocks_override=20, kv_offloading_size=0.01)
    for seed in range(4):
        answer(llm, random_prompt(100, seed))
    assert (answer(llm), restored_tokens(llm)) == ((answer(plain)[0], 80), 80)


def test_a_decode_instance_pulls_the_snapshot(model, plain, monkeypatch, log):
    monkeypatch.setenv(VARIABLE, "a secret of the tests")
    producer, consumer = (start(model, kv_transfer_config=each) for each in (PRODUCER, CONSUMER))
    for length, cached in ((20, 0), (24, 16), (100, 80), (104, 96)):
        prompt = random_prompt(length, seed=length)
        wanted = answer(plain, prompt)[0]
        assert decode(consumer, prefill(producer, prompt), prompt) == (wanted, cached)
    assert "Recomputing" not in log.text
    for llm in producer, consumer:
        llm.llm_engine.shutdown()


def test_after_sleep(model, plain):
    llm = start(model, enable_sleep_mode=True)
    answer(llm)
    llm.sleep(level=2)
    llm.wake_up()
    assert [answer(llm) for _ in range(2)] == [(answer(plain)[0], hit) for hit in (0, 80)]


def test_states_come_out_of_the_caches_budget(model, capsys):
    llm = load(model, max_model_len=256, kv_cache_memory_bytes=10**6)
    info = llm.llm_engine.info
    states = info.max_num_seqs * info.state_bytes
    assert 1 < info.max_num_seqs < 256
    assert states <= 10**6 // 2 < 0.99 * 10**6 < states + info.kv_cache_bytes <= 10**6
    assert llm.collective_rpc(lambda worker: worker.runner.states.data.nbytes) == [states]
    assert len(generate(llm, [PROMPT] * (info.max_num_seqs + 2), PARAMS)) == info.max_num_seqs + 2

    flags = "--dry-run --max-model-len 256 --kv-cache-memory-bytes 1000000"
    assert main(["serve", model, *flags.split()]) == 0
    assert f"for each of up to {info.max_num_seqs} running requests" in capsys.readouterr().out


def test_more_requests_than_there_is_state_for_are_refused(model):
    with pytest.raises(ConfigError, match=r"recurrent state, so --max-num-seqs 200 needs .* Lower"):
        load(model, max_num_seqs=200, kv_cache_memory_bytes=10**6)


def test_a_recurrent_draft_model_is_refused(model):
    with pytest.raises(ConfigError, match="has recurrent layers"):
        start(model, speculative_config={"model": model})
