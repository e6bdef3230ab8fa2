"""Flags that contradict each other are refused by name, and the command line still beats a file."""

import json

import pytest

from minivllm import AsyncEngineArgs, ConfigError, EngineArgs
from minivllm.cli.main import main
from minivllm.cli.serve import make_parser
from minivllm.config.options import conflicts
from minivllm.config.options.server_args import ServerArgs

HOST_BYTES = "--kv-transfer-config.kv_connector_extra_config.cpu_bytes_to_use"
REASONING = "--structured-outputs-config.reasoning_parser"


@pytest.fixture
def model(tmp_path):
    config = {"vocab_size": 9, "max_position_embeddings": 64, "dtype": "bfloat16"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    return str(tmp_path)


@pytest.fixture
def resolve(model, tmp_path):
    def run(line, yaml=None):
        words = ["--model", model, *line.split()]
        if yaml:
            (tmp_path / "f.yaml").write_text(yaml)
            words += ["--config", str(tmp_path / "f.yaml")]
        args = make_parser().parse_args(words)
        config = AsyncEngineArgs.from_cli_args(args).create_engine_config()
        return ServerArgs.from_cli_args(args), config

    return run


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("-sc.method ngram -sc.method eagle3", "--speculative-config.method is given twice"),
        ('--hf-overrides.a.b 2 --hf-overrides {"a":{"b":1}}', "--hf-overrides.a.b is given twice"),
        ('--hf-overrides {"a":1} --hf-overrides={"a":2}', "--hf-overrides.a is given twice"),
        ("--hf-overrides.a 1 --hf-overrides.a.b 2", "--hf-overrides.a is given twice"),
        ("-cc 3 -cc.mode 0", "--compilation-config is given twice"),
        ("--spec-tokens 2 -sc.num_speculative_tokens 3", "is 3, and --spec-tokens is 2"),
        (f"--reasoning-parser qwen3 {REASONING} mistral", f"'qwen3', and {REASONING} is"),
        (f"--kv-offloading-size 1 {HOST_BYTES} 5", "is 5, and --kv-offloading-size asks"),
        ("--enforce-eager -O3", "--enforce-eager leaves --optimization-level without"),
        ("--enforce-eager -cc 3", "--enforce-eager leaves --compilation-config without"),
        ("--enforce-eager -cc.cudagraph_mode FULL", "leaves --compilation-config.cudagraph_mode"),
        ("-cc.level 0 -cc.mode 3", "level contradicts mode"),
        ("-cc.use_cudagraph false -cc.cudagraph_mode FULL", "use_cudagraph contradicts"),
        ("-cc.use_inductor false -cc.backend inductor", "use_inductor contradicts"),
        ("-cc.cudagraph_capture_sizes [] -cc.cudagraph_mode FULL", "sizes contradicts"),
        ("--uds s --port 8000", "--uds leaves --port without"),
        ("--host 0.0.0.0 --uds s", "--uds leaves --host without"),
        ("--no-enable-lora --lora-modules a=b", "--lora-modules contradicts --no-enable-lora"),
        ("--allow-credentials", "no effect without --allowed-origins"),
        ("--kv-cache-memory-bytes 1G --num-gpu-blocks-override 9", "leaves --kv-cache-memory"),
    ],
)
def test_contradiction_is_refused_by_name(resolve, capsys, line, cause):
    with pytest.raises((ConfigError, SystemExit)) as error:
        resolve(line)
    assert cause in str(error.value) + capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "more"),
    [
        ("-sc.method ngram", '-sc {"method":"ngram"} --spec-method ngram -sc.method ngram'),
        (f"{REASONING} qwen3", "--reasoning-parser qwen3"),
        ("--kv-offloading-size 1", f"{HOST_BYTES} {2**30}"),
        ("--attention-backend triton", "--attention-config.backend TRITON_ATTN"),
        ("--enforce-eager", "-O0 -cc.cudagraph_mode none -cc.use_cudagraph false"),
        ("-cc.mode VLLM_COMPILE", "-cc.level 3"),
        ("-O2", "--no-enforce-eager"),
    ],
)
def test_equal_values_pass(resolve, line, more):
    assert resolve(f"{line} {more}") == resolve(line)


def test_json_flag_given_twice_keeps_the_keys_of_both(resolve):
    _, config = resolve('--hf-overrides {"a":1} --hf-overrides {"b":2}')
    assert config.model_config.hf_overrides == {"a": 1, "b": 2}


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("--uds s", "--port 8000"),
        ("--enforce-eager", "--optimization-level 3"),
        ("--enforce-eager", "--compilation-config.cudagraph_mode FULL"),
        ("--rope-theta 50", "--hf-overrides.rope_theta 60"),
        ("--reasoning-parser qwen3", f"{REASONING} mistral"),
        ("--attention-backend cpu", "--attention-config.backend reference"),
        ("--kv-offloading-size 1", f"{HOST_BYTES} 5"),
        ("--num-gpu-blocks-override 9", "--kv-cache-memory-bytes 1G"),
        ("--skip-tokenizer-init", "--tokenizer t"),
        ("--hf-overrides.a 1", "--hf-overrides.a 2"),
    ],
)
def test_command_line_beats_the_file_in_any_spelling(resolve, one, other):
    for typed, in_file in ((one, other), (other, one)):
        key, _, value = in_file.removeprefix("--").partition(" ")
        assert resolve(typed, f"{key}: {value or 'true'}") == resolve(typed)


@pytest.mark.parametrize(
    ("yaml", "line", "meaning"),
    [
        ("uds: s\nhost: 0.0.0.0\nport: 9", "", "--uds s"),
        ("enforce-eager: true\noptimization-level: 3", "", "--enforce-eager"),
    ],
)
def test_file_with_a_key_that_has_no_effect_still_opens(resolve, log, yaml, line, meaning):
    assert resolve(line, yaml) == resolve(meaning)
    assert "In the --config file, " in log.text


def test_the_sizes_of_adapters_only_get_a_warning_while_lora_is_off(resolve, log):
    yaml = "enable-lora: true\nmax-loras: 4\nlora-modules: [a=b]"
    assert resolve("--no-enable-lora", yaml) == resolve("")
    assert "Ignoring --max-loras: --enable-lora is off." in log.text


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"enforce_eager": True, "optimization_level": 2}, "leaves --optimization-level"),
        ({"dtype": "int8"}, "pass --quantization int8"),
    ],
)
def test_keywords_are_checked_like_flags(model, options, cause):
    with pytest.raises(ConfigError, match=cause):
        EngineArgs(model, **options).create_engine_config()


@pytest.mark.parametrize("method", ["awq", "int3"])
def test_error_of_the_draft_names_the_drafts_flag(resolve, model, method):
    with pytest.raises(ConfigError, match=r"-sc\.quantization") as error:
        resolve(f"-sc.model {model} -sc.quantization {method}")
    assert "--quantization" not in str(error.value)


@pytest.mark.parametrize("command", ["serve", "run-batch", "verify"])
def test_two_models_are_refused(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "a/b", "--model", "c/d"])
    assert "both name the model" in capsys.readouterr().err


def test_rules_name_real_options():
    rules = conflicts.ALTERNATIVES + conflicts.OVERRIDES
    names = {name.partition(".")[0] for rule in rules for name in (rule.first, rule.second)}
    assert names - vars(make_parser().parse_args([])).keys() == {"base_url"}  # of bench serve
