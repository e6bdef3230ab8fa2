"""Benchmark datasets: random words, repeated prefixes, ShareGPT or the user's prompts."""

from __future__ import annotations

import dataclasses
import functools
import math
import random
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from minivllm.config.options.option import absent, flag, option
from minivllm.protocol.errors import ConfigError
from minivllm.tools.bench.dataset_file import field_of, read_records

_NAMES = ("random", "prefix_repetition", "sharegpt", "custom")


@dataclass(kw_only=True)
class DatasetArgs:
    """A field that starts with a dataset's name applies only to that dataset."""

    dataset_name: str | None = option(
        None,
        "random, prefix_repetition, sharegpt or custom. "
        "Default: sharegpt if there is a --dataset-path, else random.",
    )
    dataset_path: str | None = option(None, "The file of sharegpt or custom: JSON or JSON Lines.")
    num_prompts: int = option(1000, "How many requests to make.", minimum=1)
    input_len: int | None = option(None, "Short for --random-input-len.", minimum=1)
    output_len: int | None = option(None, "The output length of any dataset.", minimum=1)
    no_oversample: bool = option(False, "Make fewer requests, rather than repeat a file's prompts.")
    disable_shuffle: bool = option(False, "Keep the order of the file, or of the prefixes.")
    skip_chat_template: bool = option(False, "Send custom prompts as they are.")

    random_input_len: int = option(1024, "Prompt tokens, after the prefix.", minimum=1)
    random_output_len: int = option(128, "Output tokens.", minimum=1)
    random_range_ratio: float = option(0.0, "Lengths vary by this fraction, up and down.")
    random_prefix_len: int = option(0, "Tokens shared by all prompts.", "--prefix-len", minimum=0)
    prefix_repetition_prefix_len: int = option(256, "Tokens of each shared prefix.", minimum=0)
    prefix_repetition_suffix_len: int = option(256, "Tokens after the prefix.", minimum=1)
    prefix_repetition_num_prefixes: int = option(10, "How many prefixes there are.", minimum=1)
    prefix_repetition_output_len: int = option(128, "Output tokens.", minimum=1)
    sharegpt_output_len: int | None = option(
        None, "Output tokens. Default: as many as the recorded reply has.", minimum=1
    )
    custom_output_len: int = option(256, 'Output tokens; -1 reads each record\'s "output_tokens".')

    hf_name: str | None = absent("Hugging Face datasets")
    hf_subset: str | None = absent("Hugging Face datasets")
    hf_split: str | None = absent("Hugging Face datasets")
    hf_output_len: int | None = absent("Hugging Face datasets")
    sonnet_input_len: int | None = absent("the sonnet dataset")
    sonnet_output_len: int | None = absent("the sonnet dataset")
    sonnet_prefix_len: int | None = absent("the sonnet dataset")
    spec_bench_output_len: int | None = absent("the spec_bench dataset")
    spec_bench_category: str | None = absent("the spec_bench dataset")
    random_batch_size: int = absent("embedding benchmarks", 1)


@dataclass(frozen=True)
class SampleRequest:
    text: str | None  # a prompt has no text if no tokenizer is loaded
    token_ids: list[int]
    output_len: int


class Dataset:
    """Validates the flags and reads the file up front, before a model or tokenizer is loaded."""

    def __init__(self, args: DatasetArgs, seed: int | None, *, has_tokenizer: bool) -> None:
        self.name = _choose_dataset(args)
        self.args = args = _settle_lengths(args, self.name)
        self.rng = random.Random(seed)
        self.records: list[Any] = []
        if args.dataset_path:
            if not has_tokenizer:
                raise ConfigError(f"{self.name} is text. Leave --skip-tokenizer-init out.")
            convert = _first_exchange if self.name == "sharegpt" else self._custom_record
            self.records = read_records(args.dataset_path, convert)

    def sample(self, words: Words, *, for_chat: bool = False) -> list[SampleRequest]:
        """`for_chat` says that the server will apply the chat template."""
        if self.name == "random":
            return self._random(words)
        if self.name == "prefix_repetition":
            return self._prefix_repetition(words)
        if not self.args.disable_shuffle:
            self.rng.shuffle(self.records)
        if self.name == "sharegpt":
            return self._enough(self._sharegpt(words.tokenizer))
        return self._enough(self._custom(words.tokenizer, for_chat))

    def _random(self, words: Words) -> list[SampleRequest]:
        args, rng = self.args, self.rng

        def vary(length: int) -> int:
            spread = round(length * args.random_range_ratio, 6)
            return rng.randint(max(1, math.floor(length - spread)), math.ceil(length + spread))

        prefix = words.draw(rng, args.random_prefix_len)
        own_len = max(1, args.random_input_len - words.num_added_tokens)
        return [
            words.sample(prefix + words.draw(rng, vary(own_len)), vary(args.random_output_len))
            for _ in range(args.num_prompts)
        ]

    def _prefix_repetition(self, words: Words) -> list[SampleRequest]:
        args, samples = self.args, []
        count = args.prefix_repetition_num_prefixes
        prefixes = [words.draw(self.rng, args.prefix_repetition_prefix_len) for _ in range(count)]
        for index in range(args.num_prompts):
            suffix = words.draw(self.rng, args.prefix_repetition_suffix_len)
            prompt = prefixes[index * count // args.num_prompts] + suffix
            samples.append(words.sample(prompt, args.prefix_repetition_output_len))
        if not args.disable_shuffle:
            self.rng.shuffle(samples)
        return samples

    def _sharegpt(self, tokenizer: Any) -> Iterator[SampleRequest]:
        """Filters by length as vLLM does, so that both tools see the same length distribution."""
        fixed_len = self.args.sharegpt_output_len
        for prompt, reply in filter(None, self.records):
            ids = tokenizer.encode(prompt, verbose=False)
            length = fixed_len or len(tokenizer.encode(reply, verbose=False))
            if 4 <= len(ids) <= min(1024, 2048 - length) and (fixed_len or length >= 4):
                yield SampleRequest(prompt, ids, length)

    def _custom(self, tokenizer: Any, for_chat: bool) -> Iterator[SampleRequest]:
        if for_chat and self.args.skip_chat_template:
            raise ConfigError("A chat endpoint applies its template. Use --backend openai.")
        is_plain = for_chat or self.args.skip_chat_template
        if not is_plain and not tokenizer.chat_template:
            raise ConfigError("The tokenizer has no chat template. Pass --skip-chat-template.")
        for text, output_len in self.records:
            if not is_plain:
                chat = [{"role": "user", "content": text}]
                text = tokenizer.apply_chat_template(
                    chat, add_generation_prompt=True, tokenize=False
                )
            ids = tokenizer.encode(text, add_special_tokens=is_plain, verbose=False)
            yield SampleRequest(text, ids, output_len)

    def _custom_record(self, record: dict[str, Any]) -> tuple[str, int]:
        prompt, length = field_of(record, "prompt", str), self.args.custom_output_len
        if not prompt:
            raise ValueError('"prompt" is empty. Fill it in, or remove the record.')
        if length == -1 and (length := field_of(record, "output_tokens", int)) < 1:
            raise ValueError(f'"output_tokens" must be at least 1, got {length}.')
        return prompt, length

    def _enough(self, usable: Iterator[SampleRequest]) -> list[SampleRequest]:
        wanted, path = self.args.num_prompts, self.args.dataset_path
        samples = [sample for _, sample in zip(range(wanted), usable, strict=False)]
        if not samples:
            raise ConfigError(
                f"No conversation in {path} is usable. One needs a prompt of 4 to 1,024 tokens, "
                "then a reply of at least 4, and at most 2,048 in all."
            )
        if len(samples) < wanted:
            found = f"{path} has {len(samples)} usable prompts for {wanted} requests"
            if self.args.no_oversample:
                print(f"{found}, so only those are sent.")
                return samples
            print(f"{found}, so some repeat and may hit a prefix cache. See --no-oversample.")
            samples += self.rng.choices(samples, k=wanted - len(samples))
        return samples


class Words:
    """Random prompts of an exact token count, even after a server re-tokenizes their text."""

    def __init__(self, tokenizer: Any, vocab_size: int) -> None:
        self.tokenizer, self.vocab_size = tokenizer, vocab_size
        self.num_added_tokens = 0 if tokenizer is None else tokenizer.num_special_tokens_to_add()

    def draw(self, rng: random.Random, count: int) -> list[int]:
        return rng.choices(self._ids, k=count)

    def sample(self, ids: list[int], output_len: int) -> SampleRequest:
        if self.tokenizer is None:
            return SampleRequest(None, ids, output_len)
        text = self.tokenizer.decode(ids)
        return SampleRequest(text, self.tokenizer.encode(text, verbose=False), output_len)

    def warmups(self, like: SampleRequest, count: int) -> list[SampleRequest]:
        """Requests as long as `like`, but random, so that they do not warm the prefix cache."""
        rng, length = random.Random(), max(1, len(like.token_ids) - self.num_added_tokens)
        return [self.sample(self.draw(rng, length), like.output_len) for _ in range(count)]

    @functools.cached_property
    def _ids(self) -> list[int]:
        """Ids of tokens that are a space plus a word, which never merge when re-tokenized."""
        tokenizer = self.tokenizer
        if tokenizer is None:
            return list(range(self.vocab_size))
        vocab = {id_: token for token, id_ in tokenizer.get_vocab().items()}
        ids = sorted(set(range(self.vocab_size)) & set(vocab) - set(tokenizer.all_special_ids))
        ids = ([id_ for id_ in ids if re.fullmatch("[Ġ▁][a-z]+", vocab[id_])] or ids)[:4096]
        texts = [tokenizer.decode([id_, id_]) for id_ in ids]
        again = tokenizer(texts, add_special_tokens=False)["input_ids"]
        return [id_ for id_, pair in zip(ids, again, strict=True) if pair == [id_, id_]] or ids


def _first_exchange(record: dict[str, Any]) -> tuple[str, str] | None:
    turns = [field_of(turn, "value", str) for turn in field_of(record, "conversations", list)[:2]]
    return (turns[0], turns[1]) if len(turns) == 2 else None


def _choose_dataset(args: DatasetArgs) -> str:
    name = args.dataset_name or ("sharegpt" if args.dataset_path else "random")
    if name not in _NAMES:
        raise ConfigError(
            f"minivllm does not support the dataset {name!r}. Choose from {', '.join(_NAMES)}."
        )
    if name in ("sharegpt", "custom") and not args.dataset_path:
        raise ConfigError(f"The dataset {name} needs its file. Pass --dataset-path.")
    if name not in ("sharegpt", "custom") and args.dataset_path:
        raise ConfigError(
            f"{name} reads no --dataset-path. Pass --dataset-name sharegpt or custom."
        )
    for field in dataclasses.fields(DatasetArgs):
        owner = next((other for other in _NAMES if field.name.startswith(other)), name)
        owner = "random" if field.name == "input_len" else owner
        if owner != name and getattr(args, field.name) != field.default:
            raise ConfigError(
                f"{flag(field.name)} belongs to the dataset {owner}, not {name}. Leave it out."
            )
    return name


def _settle_lengths(args: DatasetArgs, name: str) -> DatasetArgs:
    """Validate the lengths, and copy --input-len and --output-len to the dataset's fields."""
    if not 0 <= args.random_range_ratio < 1:
        raise ConfigError(
            f"--random-range-ratio must be at least 0 and below 1, got {args.random_range_ratio}."
        )
    if args.custom_output_len < 1 and args.custom_output_len != -1:
        raise ConfigError("--custom-output-len must be at least 1, or -1 for each record's own.")
    if name == "prefix_repetition" and args.prefix_repetition_num_prefixes > args.num_prompts:
        raise ConfigError(
            f"{args.num_prompts} prompts cannot use {args.prefix_repetition_num_prefixes} "
            "prefixes. Raise --num-prompts, or lower --prefix-repetition-num-prefixes."
        )
    for short in ("input_len", "output_len"):
        if (length := getattr(args, short)) is not None:
            own = f"{name}_{short}"
            if getattr(args, own) not in (length, getattr(DatasetArgs, own)):
                raise ConfigError(f"{flag(short)} and {flag(own)} differ. Give one of them.")
            args = dataclasses.replace(args, **{own: length})
    return args
