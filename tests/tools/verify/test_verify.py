"""`minivllm verify` passes what is right, and finds where a planted fault lies."""

import pytest

from minivllm.cli.main import main
from minivllm.layers import rotary
from minivllm.models.llama import LlamaForCausalLM
from tests.checkpoints import SMOLLM, save_tiny
from tests.loading.test_loading import edit_weights
from tests.models.families import save_family

GPT2 = "openai-community/gpt2"
TINY = ("--skip-tokenizer-init", "--prompt-len", "100", "--max-num-batched-tokens", "48")
SHORT = ("--prompt-len", "48", "--max-tokens", "3")


@pytest.fixture
def verify(capsys):
    def run(*args):
        status = main(["verify", *map(str, args), "--device", "cpu"])
        return status, "".join(capsys.readouterr())

    return run


@pytest.fixture
def wrong_base(monkeypatch):
    plain = rotary._plain
    monkeypatch.setattr(rotary, "_plain", lambda theta, dim: plain(theta / 10, dim))


@pytest.mark.parametrize("model", [SMOLLM, GPT2])
@pytest.mark.full
def test_real_models_pass(verify, model):
    status, report = verify(model, *SHORT)
    assert (status, "PASS" in report) == (0, True), report


@pytest.mark.parametrize("flags", ["", "--dtype bfloat16 -q int4"])
def test_a_wrong_rotary_base_is_caught(verify, tmp_path, wrong_base, flags):
    status, report = verify(save_tiny(tmp_path), *TINY, *flags.split())
    assert (status, "the first to diverge is layer 0 (model.layers.0)" in report) == (1, True)


@pytest.mark.full
@pytest.mark.parametrize("flags", ["--dtype half", "--dtype bfloat16", "-q int8", "-q int4"])
def test_each_precision_passes_and_shows_a_wrong_base(verify, flags, request):
    for model in (SMOLLM, GPT2):
        status, report = verify(model, *flags.split())
        assert status == 0, report
    request.getfixturevalue("wrong_base")
    status, report = verify(SMOLLM, *flags.split())
    assert (status, "the first to diverge is layer 0 " in report) == (1, True), report


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["", "--dtype bfloat16", "-q int8", "--model-impl transformers"])
def test_the_users_flags_apply(verify, tmp_path, flags):
    model = save_family(tmp_path, "phi3")
    status, report = verify(model, *TINY, "--max-model-len", 200, "--port", 1, *flags.split())
    assert (status, "3 of 3 agree" in report) == (0, True), report


@pytest.mark.full
@pytest.mark.parametrize("flag", ["-tp", "-pp"])
def test_workers_in_other_processes_are_compared(verify, tmp_path, flag):
    model = save_tiny(tmp_path)
    status, report = verify(model, *TINY, flag, 2)
    assert (status, "3 of 3 agree" in report) == (0, True), report

    status, report = verify(model, *TINY, flag, 2, "--rope-theta", 300, "--reference", model)
    assert (status, "the first to diverge is layer 0 " in report) == (1, True), report


@pytest.mark.slow
def test_overrides_reach_both_sides_unless_a_reference_is_named(verify, tmp_path):
    model = save_family(tmp_path, "gemma3_text")
    status, report = verify(model, *TINY, "--rope-theta", 300)
    assert (status, "Both sides" in report) == (0, True), report
    status, report = verify(model, *TINY, "--rope-theta", 300, "--reference", model)
    assert status == 1
    assert "3 of 4 agree" in report  # only the layer without a window has that base
    assert "the first to diverge is layer 1 " in report


@pytest.mark.slow
def test_a_fault_in_the_head_is_told_from_one_in_a_layer(verify, tmp_path, monkeypatch):
    logits = LlamaForCausalLM.compute_logits
    monkeypatch.setattr(LlamaForCausalLM, "compute_logits", lambda *args: logits(*args) * 1.01)
    status, report = verify(save_tiny(tmp_path), *TINY)
    assert (status, "no layer diverges" in report) == (1, True)
    assert verify(tmp_path, *TINY, "--tolerance", 100)[0] == 0


def test_nan_is_a_mismatch_with_a_place(verify, tmp_path):
    name = "model.layers.1.mlp.up_proj.weight"
    edit_weights(save_tiny(tmp_path), lambda weights: weights[name].mul_(1e6))
    status, report = verify(tmp_path, *TINY, "--dtype", "half")
    assert (status, "failed" in report, "diverge is layer 1" in report) == (1, True, True), report


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--load-format dummy", "real weights"),
        ("--max-tokens 1024", "no room for a prompt"),
        ("--runner pooling", "not pooling or speech"),
        ("--prompt hello", "needs a tokenizer"),
        ("--lora-modules sql=adapters/sql", "cannot compare adapters"),
    ],
)
def test_what_cannot_be_compared_is_refused(verify, tmp_path, flags, message):
    status, report = verify(save_tiny(tmp_path), *TINY, *flags.split())
    assert (status, message in report) == (1, True), report


def test_padding_that_is_likeliest_but_never_sampled_is_no_mismatch(verify, tmp_path):
    model = save_tiny(tmp_path / "padded", tokenizer=True, vocab_size=49152 + 64)
    edit_weights(model, lambda weights: weights["lm_head.weight"][49152:].mul_(4))
    status, report = verify(model, *SHORT)
    assert (status, "agrees at 9 of 9" in report) == (0, True), report

    status, report = verify(model, *SHORT, "--reference", save_tiny(tmp_path, tokenizer=True))
    assert (status, "49152" in report and "padding" in report) == (1, True), report
