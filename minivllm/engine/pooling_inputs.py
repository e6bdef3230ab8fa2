"""PoolingInputs: checks and tokenizes a request to embed, classify or score.

Texts are cut before their special tokens are added, so that an encoder never loses those.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from minivllm.config import ModelConfig
from minivllm.engine.renderer import LONG_TEXT, Renderer, check_text, check_token_ids
from minivllm.protocol.core import EngineCoreRequest
from minivllm.protocol.errors import RequestError
from minivllm.protocol.pooling import POOLING_TASKS, Pooling, PoolingParams
from minivllm.protocol.sampling_params import RequestOutputKind, SamplingParams

_PROMPT_KEYS = ("prompt", "prompt_token_ids", "token_type_ids", "cache_salt")
_TOKENIZATION = ("truncate_prompt_tokens", "truncation_side", "add_special_tokens")
_TEXTS_AT_ONCE = 256
_SLICE = 2**16  # characters
_TOKENS_PER_CUT = 64  # more than cutting a text in two can add
# A run of a prompt: the text that stands there, or None and the special tokens; then their type.
_Part = tuple[int | None, list[int], int]
_Check = Callable[[str], object]


@dataclass(frozen=True)
class Pair:
    """The one prompt of a cross-encoder."""

    query: str
    document: str


class PoolingInputs:
    """Thread-safe. Bad input raises RequestError."""

    def __init__(self, config: ModelConfig, renderer: Renderer) -> None:
        self._config, self._renderer = config, renderer
        self._pooling: Any = config.pooling  # if None, no request gets past `checked_params`
        self._num_types = 1
        if config.pooling and config.pooling.is_encoder:
            self._num_types = config.hf_fields.get("type_vocab_size") or 2
        self._layout = functools.cache(functools.partial(_layout, renderer, self._num_types))
        # The scheduler counts the result as the one token that the request ends with.
        final = RequestOutputKind.FINAL_ONLY
        self._sampling = SamplingParams(seed=0, max_tokens=1, detokenize=False, output_kind=final)

    def process(
        self, core_id: str, prompt: Any, given: PoolingParams, priority: int
    ) -> EngineCoreRequest:
        params, config = self.checked_params(given), self._pooling
        prompt = self._tokenized(prompt, params, {}, len)
        ids = check_token_ids(prompt["prompt_token_ids"], self._config.get_vocab_size(), "prompt")
        if (types := prompt.get("token_type_ids")) is not None:
            types = check_token_ids(types, self._num_types, "token_type_ids")
            if len(types) != len(ids):
                raise RequestError(
                    "token_type_ids must have one entry per token, and cannot be truncated.",
                    "token_type_ids",
                )
        if not ids:
            raise RequestError("The input is empty. Give at least one token.", "prompt")
        if (salt := prompt.get("cache_salt")) is not None and not check_text(salt, "cache_salt"):
            raise RequestError("cache_salt must not be empty. Or leave it out.", "cache_salt")
        if params.task == "classify" and not config.is_encoder:  # it reads the last real token
            while len(ids) > 1 and ids[-1] == self._config.hf_fields.get("pad_token_id"):
                ids.pop()
        is_per_token = str(params.task).startswith("token_")
        pooling = Pooling(
            is_per_token,
            reads_every_token=is_per_token or config.modes != ("lasttoken",),
            has_head=params.task != "token_embed",
            dimensions=params.dimensions,
            activation=config.activation if params.use_activation else "identity",
            token_type_ids=types,
        )
        return EngineCoreRequest(
            core_id, ids, self._sampling, 0, priority=priority, cache_salt=salt, pooling=pooling
        )

    def checked_params(
        self, given: Any, tokenization: Mapping[str, Any] | None = None, task: str | None = None
    ) -> PoolingParams:
        """A copy with the model's defaults filled in. Checking it again changes nothing."""
        if not isinstance(given, PoolingParams):
            kind = type(given).__name__
            raise RequestError(f"pooling_params must be a PoolingParams, got {kind}.")
        model, params = self._config, given.clone()
        for name, value in (tokenization or {}).items():
            if name not in _TOKENIZATION:
                keys = ", ".join(_TOKENIZATION)
                raise RequestError(f"tokenization_kwargs takes {keys}, and not {name!a}.", name)
            setattr(params, name, value)
        if task and params.task not in (None, task):
            raise RequestError(f"task is {params.task}, but this call is to {task}.", "task")
        tasks = [each for each in model.supported_tasks if each in POOLING_TASKS]
        task = params.task = task or params.task or next(iter(tasks), "embed")
        params.validate()
        model.require_task(task)
        if params.use_activation is None:
            params.use_activation = self._pooling.use_activation
        if params.dimensions is not None:
            widths = range(1, self._pooling.width(task, model.hf_fields["hidden_size"]) + 1)
            listed = model.hf_fields.get("matryoshka_dimensions")
            if "classify" in task:
                raise RequestError("dimensions is for embeddings. Leave it out.", "dimensions")
            if params.dimensions not in (listed or widths):
                allowed = f"one of {listed}" if listed else f"at most {widths[-1]}"
                raise RequestError(f"dimensions must be {allowed} for this model.", "dimensions")
        elif task == "embed":
            width = self._pooling.width(task, model.hf_fields["hidden_size"])
            if self._pooling.dimensions and self._pooling.dimensions < width:
                params.dimensions = self._pooling.dimensions
        return params

    def tokenize(
        self, prompts: Sequence[Any], params: Sequence[PoolingParams], check: _Check = len
    ) -> Iterator[Any]:
        """Each prompt as one of token ids. Short texts go many at a time, and each only once.

        `check` sees every other text before the tokenizer does, and may raise.
        """
        for start in range(0, len(prompts), _TEXTS_AT_ONCE):
            batch = prompts[start : start + _TEXTS_AT_ONCE]
            texts = list({t for p in batch for t in self._texts_of(p) if len(t) < LONG_TEXT})
            known: dict[str, list[int]] = {}
            if len(texts) > 1:
                self._renderer.encode("")  # there is a tokenizer, and it neither pads nor cuts
                backend = self._renderer.tokenizer.backend_tokenizer
                with contextlib.suppress(TypeError, UnicodeError):  # the bad one is named below
                    found = backend.encode_batch_fast(texts, add_special_tokens=False)
                    known = {text: each.ids for text, each in zip(texts, found, strict=True)}
            for index, prompt in enumerate(batch, start):
                yield self._tokenized(prompt, params[index], known, check)

    def _texts_of(self, prompt: Any) -> list[str]:
        """As the tokenizer is to see them. Token ids have none."""
        if isinstance(prompt, Mapping) and prompt.get("prompt_token_ids") is None:
            prompt = prompt.get("prompt")
        if not isinstance(prompt, str | Pair):
            return []
        texts = [prompt] if isinstance(prompt, str) else [prompt.query, prompt.document]
        texts[0] = self._pooling.prompt + texts[0]
        return [text.lower() for text in texts] if self._pooling.lowercases else texts

    def _trim(self, text: str, params: PoolingParams) -> str:
        """Of a huge text, only the part that can be kept, since tokenizing takes much memory."""
        limit, count, keeps_end = self._config.max_model_len, 0, params.truncation_side == "left"
        for done in range(_SLICE, len(text), _SLICE):
            start = len(text) - done if keeps_end else done - _SLICE
            count += len(self._encode(text[start : start + _SLICE])) - _TOKENS_PER_CUT
            if count > limit:
                self._length(count, params, "over ")
                return text[start:] if keeps_end else text[:done]
        return text

    def _tokenized(
        self, prompt: Any, params: PoolingParams, known: dict[str, list[int]], check: _Check
    ) -> dict[str, Any]:
        texts = self._texts_of(prompt)
        if not isinstance(prompt, Mapping):
            prompt = {} if texts else {"prompt_token_ids": prompt}
        for key, value in prompt.items():
            is_unset = value is None or (isinstance(value, Mapping) and not value)
            if key not in _PROMPT_KEYS and not is_unset:
                raise RequestError(
                    f"Pooling cannot take {key!a}. A prompt's keys are {', '.join(_PROMPT_KEYS)}.",
                    str(key),
                )
        if not texts:
            return {**prompt, "prompt_token_ids": self._cut(prompt.get("prompt_token_ids"), params)}
        bodies = []
        for text in texts:
            if text not in known:
                check(text := self._trim(text, params))
                known[text] = known.get(text) or self._encode(text)
            bodies.append(known[text])
        layout = [p for p in self._layout(len(texts)) if params.add_special_tokens or not p[1]]
        num_special = sum(len(special) for _, special, _ in layout)
        lengths = [len(body) for body in bodies]
        room = self._length(num_special + sum(lengths), params) - num_special
        if room < sum(lengths):
            if room < len(texts):
                raise RequestError(
                    f"truncate_prompt_tokens must be at least {num_special + len(texts)}, as the "
                    f"model adds {num_special} special tokens.",
                    "truncate_prompt_tokens",
                )
            shorter = lengths.index(min(lengths))  # of a pair, the longer text gives way first
            lengths[shorter] = min(lengths[shorter], room // len(texts))
            if len(texts) == 2:
                lengths[1 - shorter] = room - lengths[shorter]
        ids, types = [], []
        for which, part, kind in layout:
            part = part if which is None else _keep(bodies[which], lengths[which], params)
            ids += part
            types += [kind] * len(part)
        given_types = types if any(types) else prompt.get("token_type_ids")
        return {**prompt, "prompt_token_ids": ids, "token_type_ids": given_types}

    def _cut(self, ids: Any, params: PoolingParams) -> Any:
        """Ids that begin and end as a text's would keep those ends."""
        if not isinstance(ids, list):
            ids = check_token_ids(ids, self._config.get_vocab_size(), "prompt")
        if (length := self._length(len(ids), params)) == len(ids):
            return ids
        layout = self._layout(1) if self._renderer.vocabulary else [(0, [], 0)]
        first, last = layout[0][1], layout[-1][1]
        end, room = len(ids) - len(last), length - len(first) - len(last)
        if room > 0 and (ids[: len(first)], ids[end:]) == (first, last):
            return first + _keep(ids[len(first) : end], room, params) + last
        return _keep(ids, length, params)

    def _length(self, count: int, params: PoolingParams, qualifier: str = "") -> int:
        """How many of a prompt's tokens stay."""
        limit, keep = self._config.max_model_len, params.truncate_prompt_tokens
        if (length := min(count, limit if keep == -1 else keep or count)) > limit:
            raise RequestError(
                f"This model's maximum context length is {limit} tokens, but the input has "
                f"{qualifier}{count}. Shorten it, or set truncate_prompt_tokens to -1.",
                "prompt",
            )
        return length

    def _encode(self, text: str) -> list[int]:
        return self._renderer.encode(text, add_special_tokens=False)


def _layout(renderer: Renderer, num_types: int, num_texts: int) -> list[_Part]:
    """Where the tokenizer puts its special tokens, learnt from a sample."""
    renderer.encode("")
    sample = renderer.tokenizer.backend_tokenizer.encode(*["a"] * num_texts)
    has_types = num_types > 1 and "token_type_ids" in renderer.tokenizer.model_input_names
    tokens = zip(sample.sequence_ids, sample.type_ids, sample.ids, strict=True)
    return [
        (which, [token[2] for token in run] if which is None else [], kind * has_types)
        for (which, kind), run in itertools.groupby(tokens, key=lambda token: token[:2])
    ]


def _keep(ids: list[int], count: int, params: PoolingParams) -> list[int]:
    return ids[len(ids) - count :] if params.truncation_side == "left" else ids[:count]
