"""A file that cannot be downloaded is never taken for one that the model does not have."""

import functools
import io
import json
import multiprocessing
import shutil
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from types import SimpleNamespace

import pytest
from packaging.version import Version
from tokenizers import Tokenizer, models

from minivllm.cli.batch.job import Job
from minivllm.config import EngineArgs, ModelConfig
from minivllm.config.checkpoint.locate import locate
from minivllm.config.checkpoint.source import ModelSource
from minivllm.config.options.server_args import ServerArgs
from minivllm.engine.text.tokenizer import get_tokenizer, torch_hidden
from minivllm.protocol.errors import ConfigError
from minivllm.protocol.lora import LoRARequest
from tests.config.mock_hub import HANG_UP, MockHub

MODEL = "owner/model"
TEMPLATES = {"default": "{{ messages[0].content }}", "tool_use": "{{ tools }}"}
EMBEDDER = {
    "config.json": {"architectures": ["BertModel"], "model_type": "bert", "vocab_size": 4},
    "generation_config.json": {"eos_token_id": 3},
    "modules.json": [
        {"path": "", "type": "sentence_transformers.models.Transformer"},
        {"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"},
    ],
    "1_Pooling/config.json": {"pooling_mode_mean_tokens": True},
    "sentence_bert_config.json": {"max_seq_length": 48},
    "config_sentence_transformers.json": {"default_prompt_name": "q", "prompts": {"q": "Q: "}},
}
TOKENIZER = {
    "tokenizer_config.json": {"tokenizer_class": "GPT2Tokenizer"},
    "special_tokens_map.json": {"eos_token": "<end>"},
    "added_tokens.json": {"<end>": 3},
    "chat_template.jinja": TEMPLATES["default"],
    "additional_chat_templates/tool_use.jinja": TEMPLATES["tool_use"],
    "vocab.json": {"a": 0, "b": 1, "ab": 2},
    "merges.txt": "#version: 0.2\na b\n",
}
RIGHT_CONFIG = (("mean",), 48, "Q: ", [3])
RIGHT_TOKENIZER = ([2, 3], "<end>", TEMPLATES)


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))


# These run in the client's process, since the hub's library reads its address at import.
def in_client(function, cache, is_offline):
    from huggingface_hub import constants

    constants.HF_HUB_OFFLINE, time.sleep = is_offline, lambda seconds: None  # between retries
    return function(cache)


def read_config(cache):
    config = ModelConfig.from_args(EngineArgs(MODEL, download_dir=cache))
    return config.pooling.modes, config.max_model_len, config.pooling.prompt, config.eos_token_ids


def read_tokenizer(cache):
    with torch_hidden():
        tokenizer = get_tokenizer(MODEL, download_dir=cache)
    return tokenizer.encode("ab<end>"), tokenizer.eos_token, tokenizer.chat_template


def read_index(cache):
    return locate(EngineArgs(MODEL, download_dir=cache)).read_json("model.safetensors.index.json")


def read_adapter(cache):
    from minivllm.lora.checkpoint import _locate

    model = SimpleNamespace(source=ModelSource(MODEL, None, cache))
    fields, weights = _locate("owner/adapter", model)
    return fields["r"], weights.read_text()


def job_id(cache, model=MODEL, adapter=None, **options):
    args = EngineArgs(model, download_dir=cache, load_format="dummy", **options)
    adapters = [LoRARequest("a", 1, adapter)] if adapter else []
    return Job.identify(ServerArgs(), args, args.create_engine_config(), adapters).id


def read_pickles(cache):
    checkpoint = ModelConfig.from_args(EngineArgs(MODEL, download_dir=cache)).checkpoint
    return checkpoint.is_on_disk(), checkpoint.tensor_names(), checkpoint.is_on_disk()


def why_no_headers(load_format, cache):
    args = EngineArgs(MODEL, download_dir=cache, load_format=load_format)
    checkpoint = ModelConfig.from_args(args).checkpoint
    return checkpoint.hub_metadata() or str(checkpoint.why_no_headers())


def download_all(cache):
    from huggingface_hub import snapshot_download

    snapshot_download(MODEL, cache_dir=cache)


@pytest.fixture(scope="module")
def server():
    with MockHub() as hub, pytest.MonkeyPatch.context() as patch:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        patch.setenv("HF_ENDPOINT", hub.url)
        for name in ("TELEMETRY", "IMPLICIT_TOKEN", "PROGRESS_BARS"):
            patch.setenv(f"HF_HUB_DISABLE_{name}", "1")
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as client:
            client.submit(int).result()  # it has started, with those variables
            patch.undo()
            yield hub, client
        hub.shutdown()


@pytest.fixture
def hub(server, tmp_path):
    server[0].reset(tmp_path)
    write(tmp_path / "model", EMBEDDER | TOKENIZER)
    return server[0]


@pytest.fixture
def run(server, tmp_path):
    def call(function, is_offline=False):
        return server[1].submit(in_client, function, str(tmp_path / "cache"), is_offline).result()

    return call


@pytest.mark.parametrize("name", [name for name in EMBEDDER if name != "config.json"])
def test_an_outage_at_any_file_of_the_config_stops_the_start(hub, run, name):
    hub.faults = {name: 503}
    with pytest.raises(ConfigError, match=f"Cannot get {name}.*503"):
        run(read_config)
    hub.faults = {}
    assert run(read_config) == RIGHT_CONFIG


@pytest.mark.parametrize("name", [*TOKENIZER, "tokenizer.json"])
def test_an_outage_at_any_file_of_the_tokenizer_stops_the_start(hub, run, name):
    hub.faults = {name: 503}
    with pytest.raises(ConfigError, match=f"Cannot get {name}.*503"):
        run(read_tokenizer)
    hub.faults = {}
    assert run(read_tokenizer) == RIGHT_TOKENIZER


@pytest.mark.parametrize("status", [401, 403, 404, 429, 500, HANG_UP])
def test_no_other_failure_means_absent(hub, run, status):
    """This 404 is a proxy's: it lacks the hub's error code, and the model lists the file."""
    hub.faults = {"modules.json": status}
    with pytest.raises(ConfigError, match=r"Cannot get modules\.json"):
        run(read_config)


def test_a_mirrors_plain_404_counts_while_it_lists_the_files(hub, run):
    hub.is_mirror = True
    assert (run(read_config), run(read_tokenizer)) == (RIGHT_CONFIG, RIGHT_TOKENIZER)
    assert run(read_index) is None
    hub.faults = {"": 404}
    with pytest.raises(ConfigError, match="HF_HUB_OFFLINE=1"):
        run(read_index)


OLD_HUB = pytest.mark.skipif(
    Version(version("huggingface-hub")) < Version("2.8"),
    reason="it does not fall back to the cache after a hang-up, so the start is refused",
)


@pytest.mark.parametrize("status", [503, pytest.param(HANG_UP, marks=OLD_HUB)])
@pytest.mark.parametrize("first", [[read_config, read_tokenizer, read_index], [download_all]])
def test_a_cached_model_starts_in_an_outage(hub, run, tmp_path, first, status):
    shutil.rmtree(tmp_path / "model/additional_chat_templates")
    backend = Tokenizer(models.BPE(TOKENIZER["vocab.json"], [("a", "b")]))
    backend.save(str(tmp_path / "model/tokenizer.json"))
    for function in first:
        run(function)
    hub.faults = {"": status}
    assert run(read_config) == RIGHT_CONFIG
    assert run(read_tokenizer) == ([2, 3], "<end>", TEMPLATES["default"])
    assert run(read_index) is None


@pytest.mark.parametrize("is_offline", [True, False], ids=["offline", "outage"])
@pytest.mark.parametrize("has_tokenizer_json", [True, False])
def test_a_batch_that_starts_without_the_hub_resumes_with_it(
    hub, run, tmp_path, is_offline, has_tokenizer_json
):
    """Serving a model leaves some of its files out of the cache, such as a spare vocab.json."""
    if has_tokenizer_json:
        backend = Tokenizer(models.BPE(TOKENIZER["vocab.json"], [("a", "b")]))
        backend.save(str(tmp_path / "model/tokenizer.json"))
    write(tmp_path / "model", {"tokenizer_notes.md": "Unused."})
    run(read_config)
    run(read_tokenizer)
    hub.faults = {"": 503}
    without_hub = run(job_id, is_offline)
    hub.faults = {}
    assert run(job_id) == without_hub == job_id(None, str(tmp_path / "model"))

    write(tmp_path / "model", {"README.md": "A new commit."})
    assert run(job_id) == without_hub
    write(tmp_path / "model", {"tokenizer.json" if has_tokenizer_json else "merges.txt": "other"})
    assert run(job_id) != without_hub


def test_a_batch_does_not_start_without_a_file_that_decides_its_answers(hub, run, tmp_path):
    write(tmp_path / "adapter", {"adapter_config.json": {}, "adapter_model.safetensors": "one"})
    with_adapter = functools.partial(job_id, adapter="owner/adapter")
    for name in ("chat_template.jinja", "adapter_model.safetensors"):
        shutil.rmtree(tmp_path / "cache", ignore_errors=True)
        hub.faults = {name: 503}
        with pytest.raises(ConfigError, match=f"Cannot get {name}"):
            run(with_adapter)
    hub.faults = {}
    assert run(with_adapter) == job_id(None, str(tmp_path / "model"), str(tmp_path / "adapter"))


@pytest.mark.parametrize("name", ["tokenization_own.py", "spiece.model"])
@pytest.mark.parametrize("is_local", [True, False])
def test_tokenizer_files_of_other_names_count_for_a_batch(hub, run, tmp_path, name, is_local):
    folder, is_code = tmp_path / "model", name.endswith(".py")
    if is_code:
        write(folder, {"tokenizer_config.json": {"auto_map": ["tokenization_own.Own", None]}})
    else:
        (folder / "vocab.json").unlink()
        (folder / "merges.txt").unlink()
    model = str(folder) if is_local else MODEL
    identify = functools.partial(job_id, model=model, trust_remote_code=is_code)
    write(folder, {name: "one"})
    before = run(identify)
    assert run(identify, is_offline=True) == before
    write(folder, {name: "two"})
    assert run(identify) != before


def test_what_the_cache_does_not_know_is_absent_only_in_offline_mode(hub, run):
    run(read_config)
    hub.faults = {"": 503}
    with pytest.raises(ConfigError, match="HF_HUB_OFFLINE=1"):
        run(read_index)
    assert run(read_index, is_offline=True) is None
    assert run(read_config, is_offline=True) == RIGHT_CONFIG


def test_an_adapter_follows_its_branch_and_an_outage_is_not_its_absence(hub, run, tmp_path):
    def publish(rank):
        files = {"adapter_config.json": {"r": rank}, "adapter_model.safetensors": f"rank {rank}"}
        write(tmp_path / "adapter", files)

    publish(4)
    for name in ("adapter_config.json", "adapter_model.safetensors"):
        hub.faults = {name: 503}
        with pytest.raises(ConfigError, match=f"Cannot get {name}"):
            run(read_adapter)
    hub.faults = {}
    assert run(read_adapter) == (4, "rank 4")
    publish(8)
    assert run(read_adapter) == (8, "rank 8")


def test_a_broken_link_in_a_folder_is_not_an_absent_file(tmp_path):
    write(tmp_path, EMBEDDER)
    (tmp_path / "modules.json").unlink()
    (tmp_path / "modules.json").symlink_to("../blobs/gone")
    with pytest.raises(ConfigError, match=r"modules\.json is a broken link"):
        ModelConfig.from_args(EngineArgs(str(tmp_path)))


def test_pickled_weights_are_fetched_only_if_safetensors_are_known_to_be_absent(hub, run, tmp_path):
    import torch

    torch.save({"fc.weight": torch.ones(1)}, tmp_path / "model/pytorch_model.bin")
    hub.faults["model.safetensors"] = 503
    with pytest.raises(ConfigError, match="safetensors"):
        run(read_pickles)
    hub.faults.clear()
    assert run(read_pickles) == (False, ["fc.weight"], True)


def log_of_a_download(cache):
    from minivllm.config.checkpoint import download_log

    lines = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(download_log, "are_progress_bars_disabled", lambda: False)
        patch.setattr(download_log.logger, "info", lambda text, *args: lines.append(text % args))
        patch.setattr("sys.stderr", io.StringIO())
        ModelSource(MODEL, None, cache).fetch("config.json")  # small and quick, so not logged
        patch.setattr(download_log, "LOG_SECONDS", 0)
        ModelSource(MODEL, None, cache).fetch("weights")
    return lines


def test_a_download_reports_its_progress_without_a_terminal(hub, run, tmp_path):
    (tmp_path / "model/weights").write_bytes(bytes(25 * 2**20))

    first, *progress, last = run(log_of_a_download)

    assert first == "Downloading owner/model/weights (25.0 MiB)."
    assert progress[0].startswith("Downloading owner/model/weights: 10.0 MiB of 25.0 MiB, ")
    assert last.startswith("Downloaded owner/model/weights in ")
    assert run(log_of_a_download) == []


def test_a_dry_run_says_why_it_has_no_headers_to_check(hub, run, tmp_path):
    def why(load_format):
        return run(functools.partial(why_no_headers, load_format))

    write(tmp_path / "model", {"pytorch_model.bin": "never read"})
    assert "cannot be checked before it is downloaded" in why("auto") == why("pt")
    assert "Leave --load-format safetensors out" in why("safetensors")
