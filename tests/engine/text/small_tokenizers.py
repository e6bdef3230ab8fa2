"""Small tokenizers of each family, with the special tokens <s> and </s> as ids 0 and 1."""

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

SPECIAL = ["<s>", "</s>"]
CORPUS = ["the cat and the hat", "naïve café 龜龜 龜🫠 a龜", "a\ufffdb \ufffd\ufffd\n\n"]


def byte_level():
    """As in GPT-2, Llama 3 and Qwen: a token may start and end inside characters."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=300,
        special_tokens=SPECIAL,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(CORPUS, trainer)
    return tokenizer


def sentencepiece(metaspace=False):
    """As in Llama 2: ▁ is a space, which the text's start drops, and rare characters are bytes."""
    merges = [("▁", "t"), ("h", "e"), ("▁t", "he"), ("a", "t"), ("▁", "c"), ("▁c", "at")]
    pieces = [*SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256)), *"▁abcehté\ufffd"]
    pieces += [left + right for left, right in merges]
    vocab = {piece: i for i, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocab, merges, byte_fallback=True))
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    join = [decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence(
        [decoders.Metaspace(), *join]
        if metaspace
        else [decoders.Replace("▁", " "), *join, decoders.Strip(" ", 1, 0)]
    )
    return tokenizer


def word_level():
    """It has no decoder, so it puts a space between any two tokens."""
    tokenizer = Tokenizer(models.WordLevel({"<s>": 0, "</s>": 1, "cat": 2, "hat": 3}, "<s>"))
    tokenizer.add_special_tokens(SPECIAL)
    return tokenizer
