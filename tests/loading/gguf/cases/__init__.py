"""A tiny checkpoint of each family that llama.cpp converts. Every module here lists some in CASES.

A case is a function of (folder, width) that saves the checkpoint. Fixtures have a hidden size of
NARROW, and the files that llama.cpp quantizes one of WIDE, which K-quants need.
"""

import importlib
import pkgutil
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.checkpoints import save_tiny
from tests.loading.test_loading import edit_weights

NARROW, WIDE = 32, 256
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
TEMPLATE = "{% for m in messages %}<|im_start|>{{ m.content }}<|im_end|>{% endfor %}"
VOCAB_SIZE = 272


def all_cases():
    modules = (
        importlib.import_module(f"{__name__}.{m.name}") for m in pkgutil.iter_modules(__path__)
    )
    return {name: case for module in modules for name, case in module.CASES.items()}


def save_case(folder, model_type, width, **fields):
    sizes = {"hidden_size": width, "intermediate_size": width, "head_dim": width // 4}
    save_tiny(folder, model_type, **sizes | {"vocab_size": VOCAB_SIZE} | fields)
    save_tokenizer(folder)


def save_tokenizer(folder, more_special=()):
    """Bytes and a few merges. llama_cpp.py tells the converter that it splits as GPT-2's does."""
    from transformers import PreTrainedTokenizerFast

    merges = [("h", "e"), ("Ġ", "t"), ("Ġt", "he"), ("Ġ", "Ġ"), ("1", "2")]
    tokens = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    backend = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens([*SPECIAL, *more_special])
    special = {"bos_token": SPECIAL[1], "eos_token": SPECIAL[2], "chat_template": TEMPLATE}
    PreTrainedTokenizerFast(tokenizer_object=backend, **special).save_pretrained(folder)


def save(name, folder, width):
    """With weights that float16 holds exactly, so that converting them rounds nothing."""

    def rounded(weights):
        weights.update({k: w.half().float() for k, w in weights.items() if w.is_floating_point()})

    Path(folder).mkdir(exist_ok=True)
    all_cases()[name](folder, width)
    edit_weights(folder, rounded)
    return str(folder)
