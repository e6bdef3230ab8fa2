"""A GGUF file either loads whole and right, or gets one message with the cause and a remedy."""

import contextlib
import random
import re
import shutil
import struct
from pathlib import Path

import gguf
import numpy as np
import pytest

from minivllm import ConfigError, EngineArgs
from minivllm.engine.text.tokenizer import get_tokenizer
from minivllm.loading.build import build_on_meta
from minivllm.loading.loader import check_headers
from tests.generation import load
from tests.loading.gguf.files import fixture, logprobs, mixed_types, rewrite

SOUND = Path(fixture("qwen3moe")).read_bytes()


def check(model, **options):
    config = EngineArgs(str(model), **options).create_engine_config().model_config
    return check_headers(build_on_meta(config), config)


def with_number(data, after, number, skip=0, kind="<Q"):
    at = data.index(after) + len(after) + skip
    return data[:at] + struct.pack(kind, number) + data[at + struct.calcsize(kind) :]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is not a GGUF file"),
        (b"<html>Not found</html>", "is not a GGUF file"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (SOUND[:20], "truncated or damaged.*download it again"),
        (SOUND[:3000], "truncated or damaged: it has 3,000 bytes"),
        (SOUND[:-64], f"its tensors need {len(SOUND):,}"),
        (with_number(SOUND, b"GGUF", 1, kind="<I"), "of version 1"),
        (with_number(SOUND, b"GGUF", 3, kind=">I"), "big-endian"),
        (with_number(SOUND, b"GGUF", 2**60, skip=4), "claims .* tensors"),
        (with_number(SOUND, b"GGUF", 2**60, skip=12), "claims .* settings"),
        (with_number(SOUND, b"general.architecture", 2**40, skip=4), "its header claims"),
        (with_number(SOUND, b"ggml.tokens", 2**40, skip=8), "claims .* strings"),
        (with_number(SOUND, b"ggml.token_type", 2**40, skip=8), "claims .* numbers"),
        (with_number(SOUND, b"ggml.tokens", 9, skip=4, kind="<I"), "unknown type 9"),
        (with_number(SOUND, b"token_embd.weight", 2**31, kind="<I"), "dimensions"),
        (with_number(SOUND, b"token_embd.weight", 2**50, skip=12), "its tensors need"),
        (with_number(SOUND, b"token_embd.weight", 144, 20, "<I"), "type 144.*such as Q4_K_M"),
        (with_number(SOUND, b"token_embd.weight", 15, 20, "<I"), "type 15, which is not"),
        (with_number(SOUND, b"token_embd.weight", 12, 20, "<I"), "cannot be Q4_K"),
        (with_number(SOUND, b"token_embd.weight", 64, skip=24), "overlap"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damaged_bytes(tmp_path, data, message):
    (file := tmp_path / "model.gguf").write_bytes(data)
    with pytest.raises(ConfigError, match=message):
        check(file)


def test_a_huge_count_is_refused_although_the_file_could_hold_it(tmp_path):
    head = with_number(SOUND, b"ggml.tokens", 2**30, skip=8).partition(b"<|endoftext|>")[0][:-8]
    with (file := tmp_path / "model.gguf").open("wb") as opened:
        opened.write(head)
        opened.truncate(2**34)  # zeros, which read as empty strings and take no space
    with pytest.raises(ConfigError, match="claims 1,073,741,824 strings"):
        check(file)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"general.architecture": "rwkv7"}, "architecture 'rwkv7'.*reads .*qwen3moe.*safetensors"),
        ({"general.type": "adapter"}, "'adapter', and not a whole model"),
        ({"general.type": "mmproj"}, "only a vision tower"),
        ({"qwen3moe.attention.head_count": None}, "lacks qwen3moe.attention.head_count"),
        ({"qwen3moe.attention.head_count": "many"}, "settings .* are wrong|positive integer"),
        ({"qwen3moe.attention.head_count": 2**30}, "head_count is 1,073,741,824"),
        ({"qwen3moe.block_count": 10**7}, "claims 10,000,000 blocks"),
        ({"qwen3moe.block_count": 1}, "unexpected model.layers.1.*convert the model again"),
        ({"qwen3moe.expert_count": 10**7}, "claims 10000000 experts and has 3"),
        ({"qwen3moe.embedding_length": 64}, "has the shape"),
        ({"qwen3moe.logit_scale": 0.5}, "has the setting 'qwen3moe.logit_scale'"),
        ({"prism.hadamard.version": 1}, "has the setting 'prism.hadamard.version'"),
        ({"qwen3moe.attention.causal": False}, "causal is False, which is not supported"),
        ({"qwen3moe.expert_gating_func": 2}, "expert_gating_func is 2"),
        ({"split.count": 3}, "is one of 3 parts"),
    ],
)
def test_wrong_settings(tmp_path, settings, message):
    with pytest.raises(ConfigError, match=message):
        check(rewrite(fixture("qwen3moe"), tmp_path / "model.gguf", settings))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda t: t.pop("blk.1.attn_v.weight"), "lacks model.layers.1.self_attn.v_proj.weight"),
        (lambda t: t.pop("token_embd.weight"), "lacks token_embd.weight"),
        (lambda t: t.update({"blk.0.attn_sinks": np.ones(4, "f4")}), "unexpected blk.0.attn_sinks"),
        (lambda t: t.update({"blk.0.attn_q.weight": np.ones((5, 32), "f4")}), "do not fit"),
    ],
)
def test_wrong_tensors(tmp_path, edit, message):
    with pytest.raises(ConfigError, match=message):
        check(rewrite(fixture("llama"), tmp_path / "model.gguf", edit=edit))


def test_quantized_matrices_that_differ_cannot_be_tied(tmp_path):
    def add_head(tensors):
        tensors["output.weight"] = tensors["token_embd.weight"] * 2

    file = rewrite(fixture("llama"), tmp_path / "m.gguf", edit=add_head, type_of=mixed_types)
    with pytest.raises(ConfigError, match="but they differ in the checkpoint"):
        logprobs(file, hf_overrides={"tie_word_embeddings": True})


def test_a_split_file_needs_all_its_own_parts(tmp_path):
    for name, count in ("a", 12), ("b", 10):
        rewrite(fixture("qwen3moe"), tmp_path / f"{name}.gguf", split_max_tensors=count)
    first, second, third = sorted(tmp_path.glob("a-*"))
    assert check(first) == check(third) == check(fixture("qwen3moe"))
    shutil.copy(tmp_path / "b-00002-of-00003.gguf", second)
    with pytest.raises(ConfigError, match="do not belong together"):
        check(first)
    second.unlink()
    with pytest.raises(ConfigError, match=f"lacks .*{second.name}. Download all"):
        check(first)


def test_options_that_contradict_the_file(tmp_path, tiny_llama):
    floats = fixture("llama")
    quantized = rewrite(floats, tmp_path / "model.gguf", type_of=mixed_types)
    assert check(quantized, quantization="gguf", load_format="gguf") == check(floats)
    assert check(floats, quantization="gguf") == check(floats, quantization="int4")
    for model, options, message in [
        (quantized, {"quantization": "int4"}, "already quantized, as GGUF"),
        (floats, {"load_format": "safetensors"}, "leave --load-format safetensors out"),
        (floats, {"mmproj": "absent.gguf"}, "There is no file absent.gguf"),
        (floats, {"mmproj": floats}, "has the projector type None"),
        (tiny_llama, {"quantization": "gguf"}, "leave --quantization gguf out"),
        (tiny_llama, {"load_format": "gguf"}, "leave --load-format gguf out"),
        (tiny_llama, {"mmproj": floats}, "leave --mmproj out"),
        ("absent.gguf", {}, "There is no file absent.gguf"),
    ]:
        with pytest.raises(ConfigError, match=re.escape(message)):
            check(model, **options)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "qwen35moe", "qwen4exp"])
def test_any_damage_to_the_header_is_harmless_or_gets_a_message(tmp_path, name):
    sound, rng = Path(fixture(name)).read_bytes(), random.Random(0)
    reader = gguf.GGUFReader(fixture(name))
    vocabulary = reader.fields["tokenizer.ggml.tokens"].offset
    places = [*range(vocabulary), *range(0, int(reader.data_offset), 10)]  # mostly the settings
    for index, place in enumerate(rng.sample(places, 250)):
        data = bytearray(sound)
        data[place] = rng.choice([0, 1, 255, data[place] ^ 1 << rng.randrange(8)])
        (file := tmp_path / f"{index}.gguf").write_bytes(data)
        with contextlib.suppress(ConfigError):
            check(file)
            get_tokenizer(file)
        file.unlink()


@pytest.mark.parametrize("name", ["qwen3moe", "gpt-oss"])
@pytest.mark.parametrize("type_of", [None, mixed_types])
def test_a_download_that_left_zeros_is_named(tmp_path, log, name, type_of):
    options = {"type_of": type_of} if type_of else {}
    file = rewrite(fixture(name), tmp_path / "model.gguf", **options)
    logprobs(file)
    assert "only zeros" not in log.text
    for part, named in (
        ("blk.1.attn_output.weight", "o_proj"),
        ("blk.0.ffn_down_exps.weight", "down"),
    ):
        for tensor in gguf.GGUFReader(file, "r+").tensors:
            if tensor.name == part:
                tensor.data[...] = 0
        log.clear()
        logprobs(file)
        assert re.search(rf"only zeros in .*{named}.*download", log.text)


def test_an_eos_outside_the_vocabulary_is_named(tmp_path, log):
    load(fixture("llama"), skip_tokenizer_init=False)
    assert "EOS" not in log.text
    file = rewrite(fixture("llama"), tmp_path / "model.gguf", {"tokenizer.ggml.eos_token_id": 9999})
    load(file, skip_tokenizer_init=False)
    assert "EOS ids [9999]" in log.text
