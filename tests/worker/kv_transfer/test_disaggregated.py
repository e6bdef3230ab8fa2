"""A prefill engine and a decode engine in this process, with the real link between them."""

import copy
import shutil
import socket
import threading
from pathlib import Path

import pytest
import zmq
from safetensors.torch import load_file

from benchmarks.servers import wait_for
from minivllm import ConfigError, EngineArgs, SamplingParams
from minivllm.config.options.secret import VARIABLE, cluster_secret
from minivllm.core import kv_connector
from minivllm.ipc.curve import secure
from minivllm.protocol.errors import RequestError
from minivllm.worker.kv_transfer import link as kv_link
from minivllm.worker.kv_transfer.link import KVLink
from tests.checkpoints import save_tiny
from tests.engine.media.images.models import QWEN_IMAGE, picture, save_qwen
from tests.generation import bits, random_prompt
from tests.lora.adapters import KINDS, save_adapter
from tests.worker.gpu.simulate import rehearse, runner_of, save_windowed
from tests.worker.kv_transfer import helpers
from tests.worker.kv_transfer.helpers import PARAMS, PROMPT, flush, on_disk, restored_tokens
from tests.worker.weights.conftest import save_trained

SECRET = "a secret of the tests"
ONE_TOKEN = SamplingParams(max_tokens=1)
BLOCK_BYTES = 8192


@pytest.fixture(autouse=True)
def secret(monkeypatch):
    monkeypatch.setenv(VARIABLE, SECRET)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def expected(model):
    return bits(ask(helpers.start(model)))


@pytest.fixture
def start():
    """Engines that close their sockets when the test ends."""
    engines = []

    def start(model, config, make=helpers.start, **options):
        engines.append(make(model, kv_transfer_config=config, **options))
        return engines[-1]

    yield start
    for llm in engines:
        llm.llm_engine.shutdown()


def nixl(role="kv_both", keys=(), **extra):
    return {
        "kv_connector": "NixlConnector",
        "kv_role": role,
        "kv_connector_extra_config": extra,
    } | (dict(keys))


PRODUCER, CONSUMER = nixl("kv_producer"), nixl("kv_consumer", kv_transfer_timeout=120)


def with_transfer(params, transfer):
    params = copy.copy(params)
    params.extra_args = transfer and {"kv_transfer_params": transfer}
    return params


def ask(llm, transfer=None, prompt=PROMPT, params=PARAMS, **options):
    prompt = {"prompt_token_ids": prompt} if isinstance(prompt, list) else prompt
    return llm.generate([prompt], with_transfer(params, transfer), use_tqdm=False, **options)[0]


def prefill(llm, prompt=PROMPT, **options):
    return ask(llm, {"do_remote_decode": True}, prompt, ONE_TOKEN, **options).kv_transfer_params


def decode(llm, transfer, prompt=PROMPT, params=PARAMS, **options):
    result = ask(llm, transfer, prompt, params, **options)
    return bits(result), result.num_cached_tokens


def connector_of(llm):
    return llm.collective_rpc(lambda worker: worker._connector)[0]


def test_a_copy_of_the_checkpoint_takes_all_but_the_last_block(model, start, tmp_path):
    producer = start(model, PRODUCER, max_num_batched_tokens=7)
    consumer = start(str(shutil.copytree(model, tmp_path / "copy")), CONSUMER, num_threads=2)
    alone = helpers.start(model)
    for length, cached in ((1, 0), (16, 0), (17, 16), (96, 80), (100, 96)):
        prompt = random_prompt(length, seed=length)
        wanted = bits(ask(alone, prompt=prompt))
        assert decode(consumer, prefill(producer, prompt), prompt) == (wanted, cached)
    assert not connector_of(consumer)._pulled
    assert ask(producer).kv_transfer_params is None


@pytest.mark.parametrize("overlapped", [False, True])
def test_a_crowd_with_windows_choices_beams_and_preemption(start, tmp_path, log, overlapped):
    model = save_windowed(tmp_path)
    prompts = [random_prompt(50, seed % 4) + random_prompt(seed, 9) for seed in range(1, 13)]
    prompts = [{"prompt_token_ids": prompt} for prompt in prompts]
    sampled = SamplingParams(seed=1, max_tokens=40, ignore_eos=True, logprobs=1, n=2)
    beams = SamplingParams(max_tokens=4, logprobs=1, n=2, use_beam_search=True)
    params = [beams] + [sampled] * 11
    wanted = [*map(bits, helpers.start(model).generate(prompts, params, use_tqdm=False))]
    options = {"num_gpu_blocks_override": 24, "block_size": 12, "async_scheduling": overlapped}
    producer, consumer = start(model, PRODUCER, **options), start(model, CONSUMER, **options)

    first = [with_transfer(each, {"do_remote_decode": True}) for each in params]
    offers = producer.generate(prompts, first, use_tqdm=False)
    second = [with_transfer(p, o.kv_transfer_params) for p, o in zip(params, offers, strict=True)]
    results = consumer.generate(prompts, second, use_tqdm=False)

    assert [*map(bits, results)] == wanted
    whole_blocks = [(len(prompt["prompt_token_ids"]) - 1) // 12 * 12 for prompt in prompts]
    assert [result.num_cached_tokens for result in results] == whole_blocks
    assert "Recomputing" not in log.text


def test_adapters_and_salts_keep_their_blocks_apart(model, start, tmp_path):
    own, other = (save_adapter(model, tmp_path / str(s), s, **KINDS["all"]) for s in (0, 1))
    producer, consumer = (start(model, role, enable_lora=True) for role in (PRODUCER, CONSUMER))
    transfer = prefill(producer, lora_request=own)
    salted = {"prompt_token_ids": PROMPT, "cache_salt": "a"}

    assert decode(consumer, transfer, lora_request=other)[1] == decode(consumer, transfer)[1] == 0
    assert decode(consumer, transfer, salted, lora_request=own)[1] == 0
    wanted = bits(ask(helpers.start(model, enable_lora=True), lora_request=own))
    assert decode(consumer, transfer, lora_request=own) == (wanted, 96)


def test_images(start, tmp_path):
    model, options = save_qwen(tmp_path), {"skip_tokenizer_init": False}
    text = f"Look: {QWEN_IMAGE}" + "What is this? " * 5
    own, other = ({"prompt": text, "multi_modal_data": {"image": picture(s)}} for s in (0, 1))
    producer, consumer = (start(model, role, **options) for role in (PRODUCER, CONSUMER))
    transfer = prefill(producer, own)
    assert producer.reset_prefix_cache()
    wanted = ask(producer, prompt=own)

    assert decode(consumer, transfer, other)[1] == 0
    cached = (len(wanted.prompt_token_ids) - 1) // 16 * 16
    assert decode(consumer, transfer, own) == (bits(wanted), cached)


def test_offload_on_both_sides(model, expected, start, tmp_path):
    def both(link, folder):
        members = {"connectors": [link, on_disk(tmp_path / folder)]}
        return {"kv_connector": "MultiConnector", "kv_connector_extra_config": members}

    earlier = start(model, both(PRODUCER, "p"))
    ask(earlier)
    flush(earlier)
    producer = start(model, both(PRODUCER, "p"))
    consumer = start(model, both(CONSUMER, "d"), kv_offloading_size=0.01)

    assert decode(consumer, prefill(producer)) == (expected, 96)
    assert restored_tokens(producer) == 96
    flush(consumer)
    assert decode(start(model, on_disk(tmp_path / "d")), None) == (expected, 96)


def test_a_decoder_with_a_draft_model(model, expected, start):
    itself = {"method": "draft_model", "model": model, "adaptive": False}
    consumer = start(model, CONSUMER, speculative_config=itself)
    assert decode(consumer, prefill(start(model, PRODUCER))) == (expected, 96)


def test_the_gpu_runner_never_waits_for_the_card(model, start):
    producer, consumer = (start(model, nixl(), rehearse, enforce_eager=True) for _ in range(2))
    with runner_of(producer).gpu.forbid_syncs():
        wanted, transfer = bits(ask(producer)), prefill(producer)
    with runner_of(consumer).gpu.forbid_syncs():
        assert decode(consumer, transfer) == (wanted, 96)


def test_a_cached_prompt_leaves_a_little_in_each_step(model, expected, start, monkeypatch):
    monkeypatch.setattr(kv_connector, "STEP_OFFER_BYTES", 2 * BLOCK_BYTES)
    monkeypatch.setattr(kv_link, "BATCH_BYTES", 4 * BLOCK_BYTES)
    producer, counts = start(model, PRODUCER), []
    ask(producer)
    connector = connector_of(producer)
    before = connector._before_forward
    connector._before_forward = lambda step: (counts.append(len(step.offered)), before(step))

    assert decode(start(model, CONSUMER), prefill(producer)) == (expected, 96)
    assert [*filter(None, counts)] == [2, 2, 2]


def test_other_weights_or_settings_are_explained_once(model, start, tmp_path, log):
    producer = start(model, PRODUCER)
    trained = save_trained(tmp_path / "trained", Path(model), only="k_proj")
    for other, options, cause in (
        (trained, {}, "differs in weights."),
        (model, {"block_size": 8}, "block size (16 there, 8 here)"),
    ):
        consumer, alone = start(other, CONSUMER, **options), helpers.start(other, **options)
        for prompt in (PROMPT, random_prompt(100, seed=1)):
            wanted = bits(ask(alone, prompt=prompt))
            assert decode(consumer, prefill(producer, prompt), prompt) == (wanted, 0)
        assert sum(cause in record.getMessage() for record in set(log.records)) == 1


def test_another_device_can_be_excused(model, expected, start, monkeypatch):
    transfer = prefill(start(model, PRODUCER))
    monkeypatch.setattr("minivllm.worker.host.processor_name", lambda: "another")
    assert decode(start(model, CONSUMER), transfer) == (expected, 0)
    assert decode(start(model, nixl(enforce_handshake_compat=False)), transfer) == (expected, 96)


def test_weight_updates_on_either_side(model, expected, start, tmp_path):
    trained = save_trained(tmp_path / "trained", Path(model))
    after = bits(ask(helpers.start(trained)))
    producer, consumer = start(model, PRODUCER), start(model, CONSUMER)

    def handed_over():
        for llm in (producer, consumer):
            assert llm.reset_prefix_cache()
            ask(llm, prompt=[5])
            connector_of(llm)._link._facts.result()
        return decode(consumer, prefill(producer))

    prefill(producer)
    producer.update_weights(trained)
    assert handed_over() == (expected, 0)
    consumer.update_weights(shutil.copytree(trained, tmp_path / "copy"))
    assert handed_over() == (after, 96)
    producer.update_weights(load_file(f"{model}/model.safetensors"))
    assert handed_over() == (after, 0)
    producer.update_weights(trained)
    producer.apply_model(id)
    assert handed_over() == (after, 0)


def test_a_damaged_block_and_those_after_it_are_recomputed(
    model, expected, start, monkeypatch, log
):
    def damaged(link, keys, reply=KVLink._reply):
        frames = reply(link, keys)
        frames[6] = frames[6].copy()  # the third block's data
        frames[6].flat[100] ^= 1
        return frames

    monkeypatch.setattr(KVLink, "_reply", damaged)
    assert decode(start(model, CONSUMER), prefill(start(model, PRODUCER))) == (expected, 32)
    assert "sent a damaged block" in log.text


def test_a_dead_producer_is_not_waited_for(model, expected, start, log):
    producer = start(model, PRODUCER)
    transfer = prefill(producer)
    producer.llm_engine.shutdown()
    assert decode(start(model, CONSUMER), transfer) == (expected, 0)
    assert "cannot be reached" in log.text


@pytest.fixture
def stalled(model, start):
    """What a producer gave that does not answer, and an event that lets it."""
    producer, go_on = start(model, PRODUCER), threading.Event()
    link = connector_of(producer)._link
    link._reply = lambda keys, reply=link._reply: (go_on.wait(), reply(keys))[1]
    yield prefill(producer), go_on
    go_on.set()


def test_a_slow_producer_is_given_up(model, expected, start, stalled, log):
    assert decode(start(model, nixl(kv_transfer_timeout=0.2)), stalled[0]) == (expected, 0)
    assert "took over 0.2 seconds" in log.text


@pytest.mark.parametrize("is_aborted", [False, True])
def test_other_requests_and_transfers_pass_a_stalled_one(
    model, expected, start, stalled, is_aborted
):
    consumer, (transfer, go_on), other = start(model, CONSUMER), stalled, random_prompt(100, 1)
    engine, outputs = consumer.llm_engine, []
    engine.add_request("waiter", {"prompt_token_ids": PROMPT}, with_transfer(PARAMS, transfer))
    params = with_transfer(PARAMS, prefill(start(model, PRODUCER), other))
    engine.add_request("other", {"prompt_token_ids": other}, params)
    while not (outputs and outputs[-1].finished):
        outputs += engine.step()
    assert {(output.request_id, output.num_cached_tokens) for output in outputs} == {("other", 96)}

    if is_aborted:
        engine.abort_request("waiter")
    go_on.set()
    while engine.has_unfinished_requests() or engine._core.has_work():
        outputs += (
            engine.step() if engine.has_unfinished_requests() else engine._core.step().outputs
        )
    assert is_aborted or (bits(outputs[-1]), outputs[-1].num_cached_tokens) == (expected, 96)
    assert not connector_of(consumer)._pulled
    assert engine._core.scheduler.kv_cache.block_pool.usage == 0


def test_what_nobody_fetches_is_bounded_in_size_and_time(model, expected, start, log):
    producer = start(model, nixl(keys={"kv_buffer_size": 8 * BLOCK_BYTES}))
    transfer = prefill(producer)
    prefill(producer, random_prompt(100, seed=1))
    assert len(connector_of(producer)._link._offers) == 8
    assert producer.llm_engine._core.scheduler.kv_cache.block_pool.usage == 0
    assert decode(start(model, CONSUMER), transfer) == (expected, 0)
    assert "kv_buffer_size" in log.text

    producer = start(model, nixl(kv_lease_duration=0.01))
    prefill(producer)
    wait_for(lambda: not connector_of(producer)._link._offers)


def test_a_request_cannot_choose_where_the_decoder_connects(model, expected, start, log):
    transfer, consumer = prefill(start(model, PRODUCER)), start(model, CONSUMER)
    with socket.create_server(("127.0.0.1", 0)) as own:
        port, signature = own.getsockname()[1], transfer["remote_workers"][0].partition("#")[2]
        edited = {"remote_port": port, "remote_workers": [f"127.0.0.1:{port}#{signature}"]}
        assert decode(consumer, transfer | edited) == (expected, 0)
        own.setblocking(False)
        with pytest.raises(BlockingIOError):
            own.accept()
    assert VARIABLE in log.text


@pytest.mark.parametrize("offered", [SECRET, "another secret, as long", None])
def test_the_producer_answers_only_who_has_the_secret(model, start, offered):
    transfer = prefill(start(model, PRODUCER))
    ends = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED
    with zmq.Context() as context, context.socket(zmq.REQ) as client:
        if offered:
            secure(client, offered.encode(), "kv", is_server=False)
        with client.get_monitor_socket(ends) as events:
            client.connect(f"tcp://127.0.0.1:{transfer['remote_port']}")
            first = int.from_bytes(events.recv_multipart()[0][:2], "little")
            client.disable_monitor()
    assert (first == zmq.EVENT_HANDSHAKE_SUCCEEDED) == (offered == SECRET)


def test_one_machine_needs_no_secret(model, expected, start, tmp_path, monkeypatch):
    monkeypatch.delenv(VARIABLE)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert decode(start(model, CONSUMER), prefill(start(model, PRODUCER))) == (expected, 96)
    (file,) = tmp_path.glob("minivllm/*")
    assert (file.stat().st_mode & 0o777, file.read_bytes()) == (0o600, cluster_secret())
    with pytest.raises(ConfigError, match=f"KV transfer on 10.0.0.1 needs .* Set {VARIABLE}"):
        EngineArgs(
            model, kv_transfer_config=nixl(keys={"kv_ip": "10.0.0.1"})
        ).create_engine_config()


def test_vllms_variables_and_a_busy_port(model, start, monkeypatch, log):
    monkeypatch.setenv("VLLM_NIXL_SIDE_CHANNEL_HOST", "localhost")
    with socket.create_server(("127.0.0.1", 0)) as own:
        monkeypatch.setenv("VLLM_NIXL_SIDE_CHANNEL_PORT", str(port := own.getsockname()[1]))
        with pytest.raises(ConfigError, match=f"Cannot offer KV blocks on localhost, port {port}"):
            start(model, PRODUCER)
    tuned = nixl(keys={"kv_buffer_device": "cuda"}, backends=["UCX"])
    assert prefill(start(model, tuned))["remote_port"] == port
    assert "Ignoring backends" in log.text
    assert "Ignoring kv_buffer_device" in log.text


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (nixl("prefill"), "kv_role must be"),
        (nixl(keys={"kv_port": 70000}), "kv_port must be at most 65535"),
        (nixl(keys={"kv_buffer_size": "1G"}), "kv_buffer_size must be a number"),
        (nixl(keys={"kv_rank": 0}), "not support .*kv_rank is 0"),
        (nixl(kv_transfer_timeout="long"), "kv_transfer_timeout must be a number"),
        (nixl(kv_lease_duration=0), "kv_lease_duration must be at least"),
        (nixl(enforce_handshake_compat="no"), "must be true or false"),
        (nixl(bidirectional_kv_xfer=True), "no key 'bidirectional_kv_xfer'"),
        ({"kv_connector": "MultiConnector"}, 'needs "connectors"'),
    ],
)
def test_bad_options(model, config, message):
    with pytest.raises(ConfigError, match=message):
        EngineArgs(model, kv_transfer_config=config).create_engine_config()


def test_bad_requests(model, start):
    pull = {"do_remote_prefill": True}
    producer, consumer = start(model, PRODUCER), start(model, CONSUMER)
    for llm, transfer, message in (
        (helpers.start(model), {"do_remote_decode": True}, "needs an engine .*NixlConnector"),
        (consumer, {"do_remote_decode": True}, "this is a kv_consumer"),
        (producer, prefill(producer), "this is a kv_producer"),
        (consumer, {"a": 1}, "must have do_remote_decode or"),
        (consumer, pull | {"remote_host": "127.0.0.1", "remote_port": 1}, "with remote_workers"),
        (consumer, pull | {"remote_workers": []}, "with remote_workers"),
        (consumer, pull | {"remote_workers": [1]}, "with remote_workers"),
    ):
        with pytest.raises(RequestError, match=message):
            ask(llm, transfer)
