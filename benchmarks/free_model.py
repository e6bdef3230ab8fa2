"""A model that costs next to nothing, so that what is left to time is the engine around it."""

from __future__ import annotations

import json
from pathlib import Path

VOCAB_SIZE = 256


def write_free_model(folder: Path, *, window: int | None = 16) -> str:
    """Load the folder with `load_format="dummy"`. Every token is a word, and none is EOS.

    The window keeps the cost of attention from growing with the context.
    """
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    config = {
        "architectures": ["Qwen3ForCausalLM"],
        "model_type": "qwen3",
        "vocab_size": VOCAB_SIZE,
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
        "head_dim": 16,
        "max_position_embeddings": 32768,
        "use_sliding_window": window is not None,
        "sliding_window": window,
        "max_window_layers": 0,
    }
    words = {f"Ġw{i:03}": i for i in range(VOCAB_SIZE)}  # Ġ is byte-level BPE's space
    tokenizer = Tokenizer(models.WordLevel(words, unk_token="Ġw000"))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True, use_regex=True)
    tokenizer.decoder = decoders.ByteLevel()
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "chat_template": "{% for message in messages %}{{ message.content }}{% endfor %}",
    }
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)
