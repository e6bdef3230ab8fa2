"""Which changes make a batch another job, and which leave it the same."""

import dataclasses
import json
import os
import shutil
import time
from pathlib import Path

import pytest

from benchmarks.free_model import write_free_model
from minivllm import AsyncEngineArgs, ConfigError
from minivllm.cli import serve
from minivllm.cli.batch.job import Job
from minivllm.cli.batch.requests import digest
from minivllm.cli.main import main
from minivllm.config.options.option import operational, option
from minivllm.config.options.server_args import ServerArgs
from minivllm.protocol.lora import LoRARequest
from tests.checkpoints import save_tiny

SAVED = Path(__file__).parent / "saved"
CONFIG = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "vocab_size": 9}
FILES = {
    "config.json": json.dumps(CONFIG | {"max_position_embeddings": 64, "dtype": "bfloat16"}),
    "generation_config.json": '{"temperature": 0.5, "eos_token_id": 2}',
    "model.safetensors": "weights",
    "tokenizer.json": "vocabulary",
    "chat_template.jinja": "{{ messages }}",
}


@pytest.fixture
def model(tmp_path):
    """Enough to identify, and not to load."""
    (folder := tmp_path / "model").mkdir()
    for name, text in FILES.items():
        (folder / name).write_text(text)
    return folder


def job(model, flags="", adapters=(), kind=AsyncEngineArgs, **more):
    args = serve.make_parser().parse_args(["--model", str(model), *flags.split()])
    engine_args = dataclasses.replace(kind.from_cli_args(args), **more)
    config = engine_args.create_engine_config()
    return Job.identify(ServerArgs.from_cli_args(args), engine_args, config, adapters)


@pytest.mark.parametrize(
    "flags",
    [
        "--rope-theta 50",
        "--hf-overrides.rms_norm_eps 0.1",
        "--logprobs-mode processed_logprobs",
        "--dtype float32",
        "--quantization int8",
        "--kv-cache-dtype fp8",
        "--seed 1",
        "--generation-config vllm",
        "--override-generation-config.top_k 3",
        "--reasoning-parser none",
        "--structured-outputs-config.disable_any_whitespace true",
        "--default-chat-template-kwargs.enable_thinking false",
        "--tool-call-parser hermes",
        "--response-role bot",
        "--runner pooling",
        "--batch-invariant",
    ],
)
def test_option_that_changes_answers_makes_another_job(model, flags):
    assert job(model, flags).difference_from(job(model).id) == "other settings"


@pytest.mark.parametrize(
    ("flags", "same"),
    [
        ("--max-num-seqs 3 --num-threads 1 --kv-cache-memory-bytes 1G --enforce-eager", ""),
        ("--no-enable-prefix-caching --spec-method ngram -dp 2 --max-n 5 --swap-space 4", ""),
        ("--dtype bfloat16 --override-generation-config.temperature 0.5", ""),
        ("--rope-theta 50", "--hf-overrides.rope_theta 50"),
        ("--reasoning-parser qwen3", "--structured-outputs-config.reasoning_parser qwen3"),
    ],
)
def test_speed_and_spelling_leave_the_job_the_same(model, flags, same):
    assert job(model, flags).id == job(model, same).id


@pytest.mark.parametrize(
    ("name", "text", "difference"),
    [
        ("model.safetensors", "Weights", "other weights or adapters"),
        ("tokenizer.json", "Vocabulary", "another tokenizer or chat template"),
        ("chat_template.jinja", "{{ tools }}", "another tokenizer or chat template"),
        ("tokenizer_config.json", "{}", "another tokenizer or chat template"),
        ("generation_config.json", '{"temperature": 0.5, "eos_token_id": 3}', "other settings"),
        ("config.json", FILES["config.json"].replace("9", "8"), "other settings"),
        ("README.md", "A model.", ""),
    ],
)
def test_files_count_by_content_and_not_by_place(model, tmp_path, name, text, difference):
    before, copy = job(model), shutil.copytree(model, tmp_path / "copy")
    assert job(copy).id == before.id
    (copy / name).write_text(text)
    assert job(copy).difference_from(before.id) == difference


def test_template_file_and_adapter_count_by_content(model, tmp_path):
    (template := tmp_path / "t.jinja").write_text("{{messages}}")
    (weights := tmp_path / "adapter_model.safetensors").write_text("one")
    given = (model, f"--chat-template {template}", [LoRARequest("a", 1, str(tmp_path))])
    before = job(*given)
    assert job(model, "--chat-template {{messages}}", given[2]).id == before.id
    template.write_text("{{tools}}")
    assert job(*given).difference_from(before.id) == "another tokenizer or chat template"
    weights.write_text("two")
    assert job(*given).difference_from(before.id).startswith("other weights or adapters")


def test_environment_counts_like_its_flag(model, monkeypatch):
    flagged = job(model, "--batch-invariant")
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    assert job(model).id == flagged.id


def test_new_option_counts_unless_it_is_marked_or_has_its_default(model):
    @dataclasses.dataclass(kw_only=True)
    class NextRelease(AsyncEngineArgs):
        flavour: int = option(1, "Changes answers.")
        speed: int = operational(1, "Does not.")

    assert job(model, kind=NextRelease, speed=2).id == job(model).id
    assert job(model, kind=NextRelease, flavour=2).id != job(model).id


def test_ids_of_format_2_never_change(model):
    """A change here orphans every unfinished job that users have."""
    assert job(model).id == "1f2603cd954054fd73914615"
    assert job(model, "--runner pooling --seed 7 --rope-theta 50").id == "1f2603cd954054fd2e1b43c6"


def test_file_that_changes_during_the_run_is_noticed(model):
    running = job(model)
    running.require_unchanged()
    (model / "model.safetensors").write_text("other weights")
    with pytest.raises(ConfigError, match=r"model\.safetensors changed while the batch ran"):
        running.require_unchanged()


def test_saved_results_of_format_2_are_recognised(tmp_path):
    """Never write results-2.jsonl again: users hold others like it."""
    out = shutil.copy(SAVED / "results-2.jsonl", tmp_path)
    flags = ["--model", "HuggingFaceTB/SmolLM2-135M-Instruct", "--seed", "7", "--dtype", "float32"]
    assert main(["run-batch", "-i", str(SAVED / "requests.jsonl"), "-o", out, *flags]) == 0
    assert Path(out).read_bytes() == (SAVED / "results-2.jsonl").read_bytes()


class Batch:
    """run-batch in this process, on a tiny model."""

    def __init__(self, folder, capsys):
        self.model, self.source, self.out = folder / "tiny", folder / "in", folder / "out"
        write_free_model(self.model)
        save_tiny(self.model)
        self.count, self.capsys = 0, capsys

    def add_row(self, **body):
        self.count += 1
        body = {"prompt": "w001", "max_tokens": 3} | body
        with self.source.open("a") as file:
            row = {"custom_id": self.count, "url": "/v1/completions", "body": body}
            print(json.dumps(row), file=file)

    def run(self, *flags):
        words = ["run-batch", self.model, "-i", self.source, "-o", self.out, *flags]
        return main(list(map(str, words)))

    def refusal(self, *flags):
        before = self.out.read_bytes()
        assert self.run(*flags) == 1
        assert self.out.read_bytes() == before
        return self.capsys.readouterr().err

    def change_weights(self):
        data = bytearray((path := self.model / "model.safetensors").read_bytes())
        data[-2] ^= 1
        path.write_bytes(data)


@pytest.fixture
def batch(tmp_path, capsys):
    return Batch(tmp_path, capsys)


def test_format_1_resumes_with_every_row_and_then_cannot_be_mixed(batch, tmp_path):
    batch.add_row()
    row = json.loads(batch.source.read_text())
    key = digest([digest([row["custom_id"], row["url"], row["body"]]), 0])
    old = {"id": f"batch-1-{digest({'model': str(batch.model)})[:8]}-{key}", "error": None}
    batch.out.write_text(json.dumps(old) + "\n")
    batch.add_row()
    assert "another model, or of other flags" in batch.refusal("--seed", 1)
    os.utime(batch.out, (time.time() - 600,) * 2)
    assert "changed after" in batch.refusal()

    batch.out.touch()
    assert batch.run("--max-num-seqs", 1) == 0
    first, second = map(json.loads, batch.out.read_text().splitlines())
    assert (first, second["id"][:8], second["error"]) == (old, "batch-2-", None)

    assert "context length" in batch.refusal("--max-model-len", 33)  # also of a complete file
    batch.add_row()
    assert "other settings" in batch.refusal("--rope-theta", 50)
    batch.change_weights()
    batch.out.touch()
    assert "other weights" in batch.refusal()


@pytest.mark.full
def test_job_moves_with_its_model_but_keeps_its_context_length(batch, tmp_path):
    batch.add_row()
    assert batch.run("--max-model-len", 64) == 0
    kept = batch.out.read_text()
    batch.add_row()
    batch.model = shutil.move(batch.model, tmp_path / "moved")
    assert "--max-model-len 64" in batch.refusal("--num-gpu-blocks-override", 2)  # holds 32 tokens
    assert batch.run("--max-model-len", 64, "--num-threads", 1, "--max-num-seqs", 1) == 0
    assert batch.out.read_text().startswith(kept)
    assert batch.out.read_text().count('"error": null') == 2


def test_job_that_answers_nothing_fails(batch):
    batch.add_row(top_p=2)
    assert batch.run() == 1
    assert "No request was answered" in batch.capsys.readouterr().err
    assert "top_p" in json.loads(batch.out.read_text())["error"]["message"]
