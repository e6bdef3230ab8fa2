"""The rest of the engine on a GGUF model."""

import json
import subprocess
import sys

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from safetensors.torch import save_file

from benchmarks.servers import serve
from minivllm import ConfigError, EngineArgs, SamplingParams
from minivllm.cli.main import main
from minivllm.loading.loader import float_tensors
from minivllm.protocol.errors import RequestError
from minivllm.tools.bench.serve import _load_tokenizer
from minivllm.tools.bench.serve_args import ServeArgs
from tests.executor.test_sharded_engines import assert_alike, engine
from tests.generation import bits, generate, load, our_logprobs
from tests.loading.gguf import cases
from tests.loading.gguf.files import TOKENS, fixture, logprobs, mixed_types, rewrite
from tests.lora.adapters import KINDS, SCORED, run, save_adapter
from tests.spec_decode.scripted import counted

GREEDY = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True, logprobs=0)
FIXED = {"num_speculative_tokens": 2, "adaptive": False}


@pytest.fixture
def quantized(tmp_path):
    return lambda name: rewrite(fixture(name), tmp_path / f"{name}.gguf", type_of=mixed_types)


def config_of(model, **options):
    return EngineArgs(str(model), **options).create_engine_config()


def as_safetensors(name, folder):
    """The fixture's source, as test_fixtures.py shows."""
    config = config_of(fixture(name)).model_config
    cases.save_tokenizer(folder)
    save_file(dict(float_tensors(config)), folder / "model.safetensors")
    fields = config.checkpoint.read_json("config.json") | {"dtype": "float32"}
    (folder / "config.json").write_text(json.dumps(fields))
    return str(folder)


def test_defaults_come_from_the_file(tmp_path):
    settings = {"general.sampling.temp": 0.6, "general.sampling.top_k": 20}
    file = rewrite(
        fixture("llama"), tmp_path / "a.gguf", settings | {"tokenizer.ggml.eot_token_id": 9}
    )
    config = config_of(file).model_config
    assert config.sampling_defaults == {"temperature": 0.6, "top_k": 20}
    assert config.eos_token_ids == [0, 2, 9]  # <|endoftext|> is known by its text
    assert (config.dtype, config.quantization, config.max_model_len) == ("bfloat16", None, 1024)


def test_a_file_of_floats_is_quantized_on_request():
    (scheme,) = load(fixture("llama"), quantization="int4").apply_model(
        lambda model: model.model.layers[0].mlp.gate_up_proj.matrix.scheme
    )
    assert scheme.bits == 4


def test_a_pooling_type_makes_an_embedder(tmp_path):
    file = rewrite(fixture("qwen3"), tmp_path / "a.gguf", {"qwen3.pooling_type": 1})
    source, prompt = (
        as_safetensors("qwen3", tmp_path / "source"),
        {"prompt_token_ids": TOKENS},
    )
    theirs = load(source, runner="pooling", pooler_config={"pooling_type": "MEAN"})
    a, b = (llm.embed(prompt)[0].outputs.embedding for llm in (load(file, dtype="float32"), theirs))
    torch.testing.assert_close(a, b, rtol=0, atol=1e-4)


def test_nvfp4_has_a_scale_for_each_matrix(tmp_path):
    """The gguf package writes no NVFP4, so the blocks are random."""
    source, rng = tmp_path / "source.gguf", np.random.default_rng(0)
    reader, name = gguf.GGUFReader(fixture("qwen35moe")), "blk.0.ssm_out"
    blocks = rng.integers(0, 0x7F, (32, 2 * 36), np.uint8) & 0x3F
    assert next(t for t in reader.tensors if t.name == f"{name}.weight").data.shape == (32, 128)
    scales = {f"{name}.scale": np.float32([0.05]), f"{name}.input_scale": np.float32([3])}
    raw = {f"{name}.weight": (blocks, Type.NVFP4)}
    rewrite(fixture("qwen35moe"), source, edit=lambda t: t.update(scales), raw=raw)
    values = {f"{name}.weight": 0.05 * gguf.dequantize(blocks, Type.NVFP4)}
    floats = rewrite(
        fixture("qwen35moe"), tmp_path / "floats.gguf", edit=lambda t: t.update(values)
    )
    ours = logprobs(source, attention_backend="reference")
    torch.testing.assert_close(ours, logprobs(floats), rtol=0, atol=1e-3)


def test_an_mtp_head_drafts_also_from_a_file_of_its_own(quantized, tmp_path):
    def only(keeps):
        return lambda tensors: [tensors.pop(name) for name in list(tensors) if not keeps(name)]

    whole, options = quantized("qwen35"), {"type_of": mixed_types}
    without = {"qwen35.block_count": 2, "qwen35.nextn_predict_layers": None}
    file = rewrite(
        fixture("qwen35"),
        tmp_path / "Tiny-Q4_0.gguf",
        without,
        only(lambda n: "blk.2" not in n),
        **options,
    )
    assert config_of(file).speculative_config is None
    (plain,) = generate(load(file), [TOKENS], GREEDY)
    head = rewrite(
        fixture("qwen35"),
        tmp_path / "mtp-Tiny-Q4_0.gguf",
        {},
        only(lambda n: "blk.2" in n),
        **options,
    )
    for model in whole, file:
        llm = load(model, speculative_config=FIXED | {"method": "mtp"}, disable_log_stats=False)
        (result,), drafted, _ = counted(llm, [TOKENS], GREEDY)
        assert (bits(result), drafted > 0) == (bits(plain), True)
    # The files of a model are what a start downloads.
    assert config_of(file).model_config.source.gguf.all == [file, head]
    for options in {"spec_method": "none"}, {"spec_method": "ngram"}, {"runner": "pooling"}:
        assert config_of(file, **options).model_config.source.gguf.all == [file]
    draft = config_of(whole, spec_model=file).speculative_config.draft_model_config
    assert draft.source.gguf.all == [file]
    with pytest.raises(ConfigError, match="only an MTP head"):
        config_of(head)


def test_a_gguf_model_drafts_for_its_source(quantized, tmp_path):
    source = as_safetensors("llama", tmp_path / "source")
    speculation = FIXED | {"model": quantized("llama")}
    llm = load(source, speculative_config=speculation, disable_log_stats=False)
    (result,), _, accepted = counted(llm, [TOKENS], GREEDY)
    assert (bits(result), accepted > 0) == (bits(generate(load(source), [TOKENS], GREEDY)[0]), True)
    tokens = gguf.GGUFReader(fixture("llama")).fields["tokenizer.ggml.tokens"].contents()
    other = rewrite(
        fixture("llama"), tmp_path / "other.gguf", {"tokenizer.ggml.tokens": tokens[::-1]}
    )
    with pytest.raises(ConfigError, match="vocabulary of the draft"):
        config_of(source, speculative_config={"model": other})


@pytest.mark.slow
def test_an_adapter_of_the_source_applies(quantized, tmp_path):
    source = as_safetensors("llama", tmp_path / "source")
    lora, file = save_adapter(source, str(tmp_path / "all"), **KINDS["all"]), quantized("llama")

    def scores(model, lora=lora):
        llm = load(model, enable_lora=True, dtype="float32", attention_backend="reference")
        entries = run(llm, [lora], SCORED)[0].prompt_logprobs[1:]
        return torch.tensor([next(iter(entry.values())).logprob for entry in entries])

    torch.testing.assert_close(scores(fixture("llama")), scores(source), rtol=0, atol=1e-3)
    floats = rewrite(file, tmp_path / "floats.gguf")
    torch.testing.assert_close(scores(file), scores(floats), rtol=0, atol=1e-3)
    with_copies = save_adapter(source, str(tmp_path / "copies"), **KINDS["patterns"])
    ours, theirs = (scores(model, with_copies) for model in (fixture("llama"), source))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-3)
    dora = save_adapter(source, str(tmp_path / "dora"), use_dora=True, **KINDS["all"])
    torch.testing.assert_close(scores(file, dora), scores(floats, dora), rtol=0, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("module", ["in_proj_qkvz", "in_proj_ba"])
def test_an_adapter_on_matrices_that_the_converter_takes_apart_is_refused(tmp_path, module):
    source = cases.save("qwen3next", tmp_path / "source", cases.NARROW)
    lora = save_adapter(source, str(tmp_path / "adapter"), r=4, target_modules=[module])
    with pytest.raises(RequestError, match=module):
        run(load(fixture("qwen3next"), enable_lora=True), [lora])


def test_weights_are_read_again_after_sleep_but_not_from_other_files(quantized, tiny_llama):
    llm = load(quantized("llama"), enable_sleep_mode=True)
    before = bits(generate(llm, [TOKENS], GREEDY)[0])
    llm.sleep(level=2)
    llm.wake_up()
    llm.collective_rpc("reload_weights")
    assert bits(generate(llm, [TOKENS], GREEDY)[0]) == before
    with pytest.raises((ConfigError, RequestError), match="Start a new engine"):
        llm.collective_rpc("reload_weights", args=(tiny_llama,))


@pytest.mark.parametrize(
    ("tp", "pp"),
    [pytest.param(2, 1, marks=pytest.mark.slow), pytest.param(1, 2, marks=pytest.mark.full)],
)
def test_parallel_ranks(quantized, tp, pp):
    file, options = quantized("qwen35moe"), {"attention_backend": "reference"}
    options |= {"speculative_config": {"method": "none"}, "enable_expert_parallel": tp > 1}
    with engine(file, tp, pp, **options) as sharded:
        ours = our_logprobs(sharded, TOKENS)
    with engine(file, attention_backend="reference") as alone:
        assert_alike(ours, our_logprobs(alone, TOKENS))


def test_dry_run(quantized, capsys, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    assert main(["serve", quantized("qwen35moe"), "--dry-run"]) == 0
    report = capsys.readouterr().out
    assert all(part in report for part in ("headers match the config", "in gguf", "its MTP head"))


@pytest.mark.slow
@pytest.mark.parametrize("name", cases.all_cases())
def test_verify(quantized, capsys, name):
    flags = ["--prompt-len", "60", "--max-tokens", "3", "--device", "cpu", "--dtype", "float32"]
    # With its tokenizer, the engine never generates the ids that pad the vocabulary.
    status = main(["verify", quantized(name), "--skip-tokenizer-init", *flags])
    assert status == 0, "".join(capsys.readouterr())


@pytest.mark.slow
def test_verify_against_the_original(quantized, tmp_path, capsys):
    flags = ["--prompt-len", "60", "--max-tokens", "3", "--device", "cpu", "--reference"]
    status = main(
        ["verify", quantized("llama"), *flags, as_safetensors("llama", tmp_path / "source")]
    )
    assert status == 0, "".join(capsys.readouterr())


@pytest.mark.slow
def test_a_batch_resumes_only_on_the_same_file(quantized, tmp_path):
    def run_batch(model):
        words = ["run-batch", "--model", model, "-i", requests, "-o", tmp_path / "results.jsonl"]
        command = [sys.executable, "-m", "minivllm", *words]
        return subprocess.run(command, capture_output=True, text=True)

    row = {"custom_id": "a", "method": "POST", "url": "/v1/completions"}
    requests = tmp_path / "requests.jsonl"
    requests.write_text(json.dumps(row | {"body": {"prompt": "the", "max_tokens": 2}}) + "\n")
    assert "Answers: 1" in run_batch(quantized("llama")).stderr
    assert "other weights" in run_batch(fixture("llama")).stderr


@pytest.mark.slow
def test_the_transformers_backend(quantized):
    file, options = quantized("llama"), {"attention_backend": "reference"}
    theirs = logprobs(file, model_impl="transformers", **options)
    torch.testing.assert_close(theirs, logprobs(file, **options), rtol=0, atol=1e-3)


@pytest.mark.slow
def test_serve(quantized):
    with serve(file := quantized("qwen35")) as server:
        body = {"model": file, "messages": [{"role": "user", "content": "hi"}], "max_tokens": 3}
        reply = server.post("/v1/chat/completions", body | {"ignore_eos": True}).json()
        assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (4, 3)
        assert not any("libtorch" in each.path for each in server.processes()[0].memory_maps())


def test_a_dry_run_refuses_an_unknown_tokenizer(tmp_path, capsys):
    file = rewrite(fixture("llama"), tmp_path / "old.gguf", {"tokenizer.ggml.pre": None})
    assert main(["serve", file, "--dry-run"]) != 0
    assert "an unnamed pre-tokenizer" in capsys.readouterr().err


def test_bench_serve_takes_the_files_tokenizer():
    assert _load_tokenizer(fixture("llama"), ServeArgs()).encode(" the") == [261]


def test_the_files_suppressed_tokens_are_not_sampled(tmp_path):
    (free,) = generate(load(fixture("llama")), [TOKENS], GREEDY)
    banned = sorted(set(free.outputs[0].token_ids))
    settings = {"tokenizer.ggml.suppress_tokens": banned}
    llm = load(rewrite(fixture("llama"), tmp_path / "model.gguf", settings))
    assert not set(generate(llm, [TOKENS], GREEDY)[0].outputs[0].token_ids) & set(banned)
