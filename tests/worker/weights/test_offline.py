"""Sleep and weight updates on LLM. The oracle is a fresh LLM on the same weights."""

import itertools
import json
import shutil
import threading

import psutil
import pytest
import torch

from minivllm import ConfigError, EngineNotReadyError, RequestError, SamplingParams
from minivllm.v1.metrics.reader import Counter, Gauge, Histogram
from tests import ROOT
from tests.checkpoints import save_tiny
from tests.generation import bits, generate, load, random_prompt
from tests.loading.test_loading import edit_config
from tests.models.test_mistral3 import save_whole
from tests.worker.gpu.simulate import rehearse, runner_of
from tests.worker.weights.conftest import PARAMS, PROMPTS, answers, save_trained, tensors_of

SMALL = {"max_model_len": 128, "num_gpu_blocks_override": 64}
EXTENSION = "tests.worker.weights.extension.Extension"


def start(folder, **options):
    return load(folder, **SMALL | options)


def on_card(folder, **options):
    options |= {"max_num_seqs": 4, "max_num_batched_tokens": 64, "batch_invariant": True}
    return start(folder, device="cuda", dtype="bfloat16", **options)


def rehearsed(folder):
    return rehearse(folder, compilation_config={"cudagraph_capture_sizes": [2, 8]})


def identity(llm):
    return llm.collective_rpc(lambda worker: worker.get_weight_state().identity)[0]


@pytest.fixture(scope="module")
def expected(old, new):
    return {"old": answers(start(old)), "new": answers(start(new))}


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        pytest.param(start, id="float32"),
        pytest.param(lambda folder: start(folder, dtype="bfloat16"), id="bfloat16"),
        pytest.param(lambda folder: start(folder, quantization="int8"), id="int8"),
        pytest.param(lambda folder: start(folder, quantization="int4"), id="int4"),
        pytest.param(lambda folder: start(folder, attention_backend="reference"), id="reference"),
        pytest.param(rehearsed, id="rehearsal"),
        pytest.param(on_card, id="card", marks=pytest.mark.gpu),
    ],
)
def test_a_training_loop_gives_the_bits_of_a_fresh_llm(old, new, make):
    llm, after = make(old), answers(make(new))
    before = answers(llm)
    assert before != after

    llm.update_weights(new)
    assert answers(llm) == after
    llm.update_weights(tensors_of(old))
    assert answers(llm) == before

    llm.sleep(1)
    llm.wake_up()
    assert answers(llm) == before

    llm.sleep(2)
    llm.wake_up(["weights"])
    llm.update_weights(iter(tensors_of(new).items()))
    llm.wake_up(["kv_cache"])
    assert answers(llm) == after

    llm.collective_rpc("reload_weights", kwargs={"weights_path": str(old)})
    llm.sleep(1)
    llm.sleep(2)
    llm.wake_up()  # reads the folder again
    assert answers(llm) == before


def test_gpu_runner_frees_its_storage_and_captures_its_graphs_again(old):
    runner = runner_of(llm := rehearsed(old))
    storages = [t.untyped_storage() for t in (runner.kv_cache, runner.model.lm_head.matrix.data)]
    llm.sleep()
    assert (runner.graphs, [bool(s.nbytes()) for s in storages]) == (None, [False, False])
    llm.wake_up(["weights"])
    assert (runner.graphs, [bool(s.nbytes()) for s in storages]) == (None, [False, True])
    llm.wake_up(["kv_cache"])
    assert runner.graphs is not None


@pytest.fixture(scope="module")
def large(old, tmp_path_factory):
    """A config of 170 MB of weights in bfloat16."""
    fields = json.loads((old / "config.json").read_text())
    fields |= {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 5}
    fields |= {"num_attention_heads": 16, "num_key_value_heads": 16, "head_dim": 64}
    folder = tmp_path_factory.mktemp("large")
    (folder / "config.json").write_text(json.dumps(fields | {"dtype": "bfloat16"}))
    return folder, 2 * 5 * (4 * 1024 + 3 * 4096) * 1024


def test_sleep_at_level_2_returns_the_memory_to_the_system(large):
    folder, weight_bytes = large
    llm, process = start(folder, load_format="dummy"), psutil.Process()
    runner_of(llm).kv_cache.data.fill_(1)
    kv_bytes, awake = llm.llm_engine.info.kv_cache_bytes, process.memory_info().rss
    llm.sleep(1)
    dozing = process.memory_info().rss
    llm.sleep(2)
    assert awake - dozing > 0.95 * kv_bytes
    assert dozing - process.memory_info().rss > 0.95 * weight_bytes


@pytest.mark.gpu
@pytest.mark.parametrize("level", [1, 2])
def test_sleep_returns_the_memory_of_a_card(large, level):
    folder, weight_bytes = large
    llm = on_card(folder, load_format="dummy", num_gpu_blocks_override=2048)
    before, asleep = answers(llm), []
    torch.cuda.empty_cache()
    awake = torch.cuda.memory_reserved()  # ours alone, on a card that other tests share
    for _ in range(2):
        llm.sleep(level)
        asleep.append(torch.cuda.memory_reserved())
        llm.wake_up()
        assert answers(llm) == before
    assert awake - max(asleep) > 0.9 * (weight_bytes + llm.llm_engine.info.kv_cache_bytes)


def test_a_transformers_model_can_be_sent_as_it_is(old, new, expected):
    from transformers import AutoModelForCausalLM

    llm = start(old)
    llm.update_weights(AutoModelForCausalLM.from_pretrained(new).state_dict())  # has lm_head too
    assert answers(llm) == expected["new"]
    llm.update_weights(AutoModelForCausalLM.from_pretrained(old).named_parameters())
    assert answers(llm) == expected["old"]


@pytest.mark.parametrize(
    ("architecture", "fields"),
    [
        ("gpt2", {}),
        ("olmo2", {"pad_token_id": 0}),  # on the transformers backend
        ("mixtral", {"num_local_experts": 3}),
        ("qwen3_moe", {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32}),
    ],
)
def test_state_dicts_whose_layout_is_not_the_checkpoints(tmp_path, architecture, fields):
    from transformers import AutoModelForCausalLM

    folder = save_tiny(tmp_path, architecture, **fields)
    llm = start(folder, load_format="dummy")
    llm.sleep(2)
    llm.wake_up(["weights"])
    llm.update_weights(AutoModelForCausalLM.from_pretrained(folder).state_dict())
    llm.wake_up()
    assert answers(llm) == answers(start(folder))


@pytest.mark.parametrize("case", ["awq-moe", "gptq-act-order", "ct-fp8-block"])
@pytest.mark.parametrize("make", [start, pytest.param(on_card, marks=pytest.mark.gpu)])
def test_quantized_checkpoint_is_loaded_again_in_place(case, make):
    folder, prompt = ROOT / "tests/loading/quantized/packed" / case, [3, 9, 27, 5, 11]
    llm = make(folder, load_format="dummy")
    wanted = bits(generate(make(folder), [prompt], PARAMS)[0])
    llm.update_weights(folder)
    for level in (0, 1, 2):
        llm.sleep(level)
        llm.wake_up()
        assert bits(generate(llm, [prompt], PARAMS)[0]) == wanted


def test_some_tensors_lie_over_the_folder_also_after_sleep(old, tmp_path):
    tuned = save_trained(tmp_path, old, only="q_proj")
    some = {name: t for name, t in tensors_of(tuned).items() if "q_proj" in name}
    llm, wanted = start(old), answers(start(tuned))
    llm.update_weights(some)
    assert answers(llm) == wanted

    llm.sleep(2)
    llm.wake_up()
    with pytest.raises(EngineNotReadyError, match=r"lacks the weights \S+0\S+q_proj.weight and 1"):
        answers(llm)
    llm.update_weights(some)
    assert answers(llm) == wanted


def test_the_folder_may_be_gone_when_new_weights_come(old, new, expected, tmp_path):
    llm = start(shutil.copytree(old, tmp_path / "step-1"))
    llm.sleep(2)
    shutil.rmtree(tmp_path / "step-1")
    llm.wake_up()
    with pytest.raises(EngineNotReadyError, match="lacks the weights"):
        answers(llm)
    llm.update_weights({"update_info": {"weights_path": str(new)}})
    assert answers(llm) == expected["new"]


def test_update_in_parts_runs_nothing_until_it_is_finished(old, new, expected):
    llm = start(old)
    llm.init_weight_transfer_engine({"init_info": {}})
    llm.start_weight_update()
    for pair in tensors_of(new).items():
        llm.update_weights([pair])
    with pytest.raises(EngineNotReadyError, match="finish_weight_update"):
        answers(llm)
    llm.finish_weight_update("step-7")
    assert (answers(llm), llm.get_weight_version()) == (expected["new"], "step-7")


def test_bad_updates_are_refused_and_change_nothing(old, new, expected, tmp_path):
    llm, good = start(old), tensors_of(new)
    other = save_trained(tmp_path / "other", old)
    config = json.loads((old / "config.json").read_text())
    (other / "config.json").write_text(json.dumps(config | {"rope_theta": 5.0, "rms_norm_eps": 1}))
    cut = save_trained(tmp_path / "cut", old)
    (cut / "model.safetensors").write_bytes((new / "model.safetensors").read_bytes()[:-9])
    norm = "model.norm.weight"
    for weights, cause in [
        (good | {"module.x": torch.ones(1)}, "no weight module.x"),
        (good | {norm: torch.ones(3)}, r"must have the shape \[128\], got \[3\]"),
        (good | {norm: torch.ones(128, dtype=torch.int8)}, "whole tensor of floats"),
        (good | {norm: torch.ones(128, device="meta")}, "whole tensor of floats"),
        (good | {"lm_head.weight": torch.ones(256, 128)}, "ties it to"),
        ({}, "Give a folder"),
        (b"\x80\x04pickle", "not a safetensors file"),
        ({"update_info": {"ipc_handles_pickled": "..."}}, "NCCL and IPC"),
        (tmp_path / "nowhere", "no folder"),
        (other, "rms_norm_eps is 1 in the config"),
        (cut, "truncated"),
    ]:
        with pytest.raises(ValueError, match=cause):
            llm.update_weights(weights)
    llm.sleep()
    with pytest.raises(RequestError, match="weights are asleep"):
        llm.update_weights(good)
    with pytest.raises(EngineNotReadyError, match="asleep"):
        answers(llm)
    with pytest.raises(RequestError, match="'kv'"):
        llm.wake_up(["kv"])
    with pytest.raises(RequestError, match="level"):
        llm.sleep(3)
    llm.wake_up()
    assert answers(llm) == expected["old"]


def test_a_nested_config_is_compared_by_the_fields_that_inference_reads(tmp_path):
    save_whole(tmp_path / "old", "mistral")
    new = shutil.copytree(tmp_path / "old", tmp_path / "new")
    text = json.loads((new / "config.json").read_text())["text_config"]
    llm = start(tmp_path / "old")
    edit_config(new, text_config=text | {"dtype": "bfloat16", "use_cache": False})
    llm.update_weights(new)
    rope = text["rope_parameters"] | {"rope_theta": 5.0}
    edit_config(new, text_config=text | {"rope_parameters": rope})
    with pytest.raises(ValueError, match=r"text_config\.rope_theta is 5\.0 in the config"):
        llm.update_weights(new)


def test_interrupted_update_never_runs_on_a_mixture(old, new, expected, monkeypatch):
    llm = start(old)
    with monkeypatch.context() as patch:
        patch.setattr(runner_of(llm).kernels, "write_rows", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            llm.update_weights(new)
    with pytest.raises(EngineNotReadyError, match="lacks the weights"):
        answers(llm)
    llm.update_weights(new)
    assert answers(llm) == expected["new"]


def test_open_request_goes_on_from_its_tokens_with_the_new_weights(old, new):
    engine, params = start(old).llm_engine, SamplingParams(temperature=0, max_tokens=9)
    engine.add_request("a", {"prompt_token_ids": PROMPTS[0]}, params)
    so_far = [engine.step() for _ in range(4)][-1][0].outputs[0].token_ids
    assert not engine.reset_prefix_cache()
    engine.sleep(mode="keep")
    with pytest.raises(EngineNotReadyError):
        engine.step()
    engine.wake_up()
    engine.update_weights(new)
    while engine.has_unfinished_requests():
        (last,) = engine.step()
    params.max_tokens = 5
    (rest,) = generate(start(new), [PROMPTS[0] + so_far], params)
    assert last.outputs[0].token_ids == so_far + rest.outputs[0].token_ids


def test_identity_is_equal_only_for_equal_weights(old, new, tmp_path):
    llm = start(old)
    seen = [identity(llm)]
    assert seen == [identity(start(old))]
    for weights in (new, tensors_of(old), tensors_of(new)):
        llm.update_weights(weights)
        seen.append(identity(llm))
    assert seen[1] == identity(start(new))
    for only in ("q_proj", "k_proj"):  # one folder, written again
        llm.update_weights(save_trained(tmp_path, old, only))
        seen.append(identity(llm))
    assert len(set(seen)) == 6


def test_workers_can_be_called_and_extended(old, new, expected):
    llm = start(old, worker_extension_cls=EXTENSION)
    answers(llm)
    assert llm.collective_rpc("describe", args=("hi",)) == ["hi from rank 0 on cpu"]
    assert llm.apply_model(lambda model: type(model).__name__) == ["LlamaForCausalLM"]
    llm.collective_rpc("receive", args=(new / "model.safetensors",))
    assert answers(llm) == expected["new"]
    # As TRL reaches it, behind the engine's back.
    model = llm.llm_engine.model_executor.driver_worker.model_runner.model
    model.load_weights(tensors_of(old).items())
    assert answers(llm) == expected["old"]
    with pytest.raises(RequestError, match=r"no method 'shutdown'.*reload_weights, describe"):
        llm.collective_rpc("shutdown")
    for path, cause in [
        ("no.such.Class", "cannot|not a class"),
        (EXTENSION[:-9] + "Clashing", "sleep"),
    ]:
        with pytest.raises(ConfigError, match=cause):
            start(old, worker_extension_cls=path)


def test_metrics_count_what_ran(old):
    llm = start(old)
    for _ in range(2):
        generate(llm, [random_prompt(40)], PARAMS)
    llm.sleep(2)
    metrics = {(m.name[5:], m.labels.get("sleep_state")): m for m in llm.get_metrics()}
    labels = {"model_name": str(old), "engine": "0"}
    assert metrics["generation_tokens", None] == Counter("vllm:generation_tokens", labels, 16)
    assert metrics["prefix_cache_hits", None].value == 32
    assert metrics["num_requests_running", None] == Gauge("vllm:num_requests_running", labels, 0)
    gaps = metrics["inter_token_latency_seconds", None]
    assert (type(gaps), gaps.count, gaps.buckets["+Inf"]) == (Histogram, 14, 14)
    states = ("awake", "weights_offloaded", "discard_all")
    assert [metrics["engine_sleep_state", state].value for state in states] == [0, 0, 1]


def test_beam_search_survives_sleep(old):
    engine, results = start(old, async_scheduling=True).llm_engine, []
    params = SamplingParams(n=3, use_beam_search=True, temperature=0, max_tokens=5)
    for naps in ((), (1, 4, 7)):
        engine.add_request("a", {"prompt_token_ids": PROMPTS[0]}, params)
        for step in itertools.count():
            if step in naps:
                engine.sleep(2, mode="keep")
                engine.wake_up()
            if finished := [output for output in engine.step() if output.finished]:
                results.append(bits(finished[0]))
                break
    assert results[0] == results[1]


def test_a_call_times_out_and_the_engine_waits_for_it(old):
    llm, may_end, ended = start(old), threading.Event(), []
    wanted = answers(llm)
    assert llm.collective_rpc(lambda worker, x: x, timeout=120, args=[5]) == [5]
    with pytest.raises(ZeroDivisionError):
        llm.collective_rpc(lambda worker: 1 / 0, timeout=120)

    for method in (lambda worker: ended.append(may_end.wait(120)), lambda worker: ended.append(0)):
        with pytest.raises(TimeoutError, match="still busy"):
            llm.collective_rpc(method, timeout=0.05)
    threading.Timer(0.2, may_end.set).start()
    assert (answers(llm), ended) == (wanted, [True])
