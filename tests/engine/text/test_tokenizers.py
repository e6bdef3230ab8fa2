"""Tokenizers that transformers loads wrongly by default, or in some of its releases."""

import base64
import json
import shutil
from importlib import resources

import pytest
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

from minivllm.engine.text.split_patterns import TEKKEN
from minivllm.engine.text.tokenizer import _BYTE_OF, get_tokenizer

LLAMA3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
MERGES = [("T", "h"), ("Th", "e"), ("'", "T"), ("h", "e"), ("Ġ", "a")]
SPECIALS = ["<unk>", "<s>", "</s>", *(f"<SPECIAL_{i}>" for i in range(3, 1000))]
MISTRAL = {"model_type": "mistral3", "transformers_version": "4.50.0"}
TEXT = "'The' naïve getHTTPResponse:\n  12345 a/b;/\n龜"


def split_by(backend, pattern):
    split = pre_tokenizers.Split(Regex(pattern), "isolated")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([split, to_bytes])


def save(folder, config, specials):
    """A byte-level tokenizer with Llama 3's regex, which claims to be Llama 2's class."""
    pieces = [*specials, *sorted(_BYTE_OF, key=_BYTE_OF.get), *map("".join, MERGES)]
    backend = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, MERGES))
    backend.add_special_tokens(specials)
    backend.decoder = decoders.ByteLevel()
    split_by(backend, LLAMA3_PATTERN)
    backend.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "LlamaTokenizerFast", "legacy": True}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "config.json").write_text(json.dumps(config))
    return backend


def save_tekken(folder):
    pieces = [*(bytes([i]) for i in range(256)), b"Th", b"The"]
    config = {"pattern": TEKKEN, "default_num_special_tokens": 1000, "version": "v7"}
    config |= {"num_vocab_tokens": len(pieces), "default_vocab_size": 1000 + len(pieces)}
    vocab = [
        {"rank": i, "token_bytes": base64.b64encode(piece).decode(), "token_str": None}
        for i, piece in enumerate(pieces)
    ]
    specials = [{"rank": i, "token_str": s, "is_control": True} for i, s in enumerate(SPECIALS)]
    content = {"config": config, "vocab": vocab, "special_tokens": specials}
    (folder / "tekken.json").write_text(json.dumps(content))


def test_a_byte_level_vocabulary_under_llamas_class(tmp_path):
    """As DeepSeek-R1-Distill-Llama has. transformers before 5.22 drops its spaces."""
    backend = save(tmp_path, {"model_type": "llama"}, SPECIALS[:3])
    tokenizer = get_tokenizer(tmp_path)
    ids = tokenizer.encode(TEXT, add_special_tokens=False)
    assert ids == backend.encode(TEXT).ids
    assert tokenizer.decode(ids) == TEXT


@pytest.mark.parametrize(
    "config", [MISTRAL, MISTRAL | {"transformers_version": "5.1.0"}, {"model_type": "llama"}]
)
def test_mistrals_vocabulary_gets_its_own_regex(tmp_path, config):
    assert save(tmp_path, config, SPECIALS).encode("'The'").tokens == ["'T", "he", "'"]
    assert get_tokenizer(tmp_path).tokenize("'The'") == ["'", "The", "'"]


def test_another_vocabulary_in_a_mistral_model_keeps_its_regex(tmp_path):
    save(tmp_path, MISTRAL, SPECIALS[:3])
    assert get_tokenizer(tmp_path).tokenize("'The'") == ["'T", "he", "'"]


@pytest.mark.parametrize("model_type", ["mistral", "mistral3"])
@pytest.mark.parametrize("removed", [[], ["tokenizer.json", "tokenizer_config.json"]])
def test_a_repository_with_tekken_json(tmp_path, model_type, removed):
    """tests/install runs this with mistral-common installed too, which transformers prefers."""
    save(tmp_path, MISTRAL | {"model_type": model_type}, SPECIALS)
    save_tekken(tmp_path)
    for name in removed:
        (tmp_path / name).unlink()
    backend = get_tokenizer(tmp_path).backend_tokenizer
    assert backend.encode("'The'", add_special_tokens=False).ids == [1039, 1257, 1039]


@pytest.mark.full
def test_the_real_tekken_vocabulary_against_mistrals_library(tmp_path):
    tekken = pytest.importorskip("mistral_common.tokens.tokenizers.tekken")
    file = resources.files("mistral_common") / "data" / "tekken_240911.json"
    expected = tekken.Tekkenizer.from_file(file).encode(TEXT, bos=False, eos=False)
    shutil.copy(file, tmp_path / "tekken.json")
    (tmp_path / "config.json").write_text(json.dumps(MISTRAL))
    tokenizer = get_tokenizer(tmp_path)
    assert tokenizer.encode(TEXT, add_special_tokens=False) == expected

    split_by(tokenizer.backend_tokenizer, LLAMA3_PATTERN)  # as Mistral-Small-3.1 was published
    assert tokenizer.encode(TEXT, add_special_tokens=False) != expected
    tokenizer.backend_tokenizer.save(str(tmp_path / "tokenizer.json"))
    assert get_tokenizer(tmp_path).encode(TEXT, add_special_tokens=False) == expected
