"""InputProcessor: fully validates a request, and turns it into an EngineCoreRequest.

The core trusts its input and batches all requests into each step. Anything that could fail there
must therefore fail here, where it affects no other request.
"""

from __future__ import annotations

import asyncio
import copy
import itertools
import logging
import numbers
import random
import threading
import time
from collections.abc import Callable, Mapping, Sequence, Sized
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

from minivllm.config import VllmConfig
from minivllm.config.reasoning import reasoning_markers
from minivllm.config.sampling import load_logits_processors
from minivllm.engine.adapters import Adapter
from minivllm.engine.kv_transfer_params import KEY, read_kv_transfer_params
from minivllm.engine.media.prompt import (
    check_fits_a_step,
    read_embeds_prompt,
    read_images,
    without_tokens,
)
from minivllm.engine.pooling_inputs import PoolingInputs
from minivllm.engine.text.renderer import (
    LONG_TEXT,
    Renderer,
    check_cache_salt,
    check_text,
    check_token_ids,
)
from minivllm.protocol.core import Constraint, EngineCoreRequest
from minivllm.protocol.errors import RequestError
from minivllm.protocol.inputs import PromptType
from minivllm.protocol.lora import LoRARequest
from minivllm.protocol.media import MediaItem
from minivllm.protocol.pooling import PoolingParams
from minivllm.protocol.sampling_params import TOKEN_ID_FIELDS, SamplingParams

if TYPE_CHECKING:
    from minivllm.engine.media.audio_features import AudioFeatureExtractor
    from minivllm.engine.text.structured.builder import ConstraintBuilder

logger = logging.getLogger(__name__)

_PROMPT_KEYS = ("prompt", "prompt_token_ids", "cache_salt")
_MEDIA_KEYS = ("multi_modal_data", "mm_processor_kwargs", "prompt_embeds")
_TOKEN_LISTS = (*TOKEN_ID_FIELDS, "logit_bias")
_CONSTRAINTS = ("structured_outputs", "guided_decoding", "thinking_token_budget")
_LONG_TOKEN_IDS = 16384  # validating a prompt of this many token ids takes about a millisecond
# Threads for requests with a grammar, which mostly wait for the grammar-checking process. In the
# event loop's small default pool, a few slow grammars would block every other request.
_GRAMMAR_THREADS = ThreadPoolExecutor(1024, "grammar-trial")


@dataclass(slots=True)
class ProcessedRequest:
    request_id: str  # the caller chooses the request id, so it may not be unique
    prompt: str | None
    core: EngineCoreRequest  # the core request of choice 0
    queued_ts: float  # time.monotonic() at arrival
    lora_request: LoRARequest | None = None
    adapter: Adapter | None = None  # a request's reference keeps its LoRA adapter loaded

    def use_adapter(self, lora_request: LoRARequest, adapter: Adapter) -> None:
        self.lora_request, self.adapter, self.core.adapter = lora_request, adapter, adapter.digest
        if adapter.adapts_tower:  # the encoder cache must keep its outputs apart
            self.core.media = [item.keyed_by(adapter.digest) for item in self.core.media]


class _BadWords(list[list[int]]):
    """The token sequences that `bad_words` bans. A subclass, as a list has no weak references."""


class InputProcessor:
    """Thread-safe. `config` must include the sizes that the core chose at start-up."""

    def __init__(self, config: VllmConfig, renderer: Renderer) -> None:
        model = config.model_config
        self._renderer = renderer
        self._max_model_len = model.max_model_len
        self._has_priorities = config.scheduler_config.policy == "priority"
        self._num_ids = model.get_vocab_size()
        self._max_logprobs = self._num_ids if model.max_logprobs == -1 else model.max_logprobs
        # Embedding tables are often padded beyond the tokenizer's last id.
        self._num_ids_with_text = self._num_ids
        eos_ids = set(model.eos_token_ids)
        if renderer.vocabulary is not None:
            self._num_ids_with_text = min(self._num_ids, renderer.vocabulary.size)
            eos_ids.add(renderer.tokenizer.eos_token_id)
        self._eos_ids = sorted(i for i in eos_ids if i is not None and 0 <= i < self._num_ids)
        unreachable = sorted(i for i in eos_ids if i and i >= self._num_ids_with_text)
        if unreachable and not model.pooling:
            logger.warning(
                "The EOS ids %s are outside the vocabulary of %d tokens, so they never end a "
                "reply. If replies run on, send stop_token_ids, or get the model again.",
                unreachable,
                self._num_ids_with_text,
            )
        seeds = random.Random(model.seed)
        # Maps a request's id to a seed, for requests that specify none.
        self.seed_for: Callable[[str], int] = lambda request_id: seeds.getrandbits(63)
        self._ids = itertools.count()
        self.pooling = PoolingInputs(model, renderer)
        self._config = config
        self._processors = load_logits_processors(config.logits_processors)
        self._constraints: ConstraintBuilder | None = None
        self._constraints_lock = threading.Lock()
        self._reasoning_markers = reasoning_markers(config.reasoning_parser)
        # Open requests with the same bad words share one tokenization of them.
        self._bad_words: WeakValueDictionary[tuple[str, ...], _BadWords] = WeakValueDictionary()
        self.features: AudioFeatureExtractor | None = None
        if model.speech:
            from minivllm.engine.media.audio_features import AudioFeatureExtractor

            self.features = AudioFeatureExtractor(model.speech, renderer)

    def process(
        self,
        request_id: str,
        prompt: PromptType,
        params: SamplingParams | PoolingParams,
        priority: int = 0,
        arrival_time: float | None = None,
        *,
        is_validated: bool = False,
    ) -> ProcessedRequest:
        """Raises RequestError. The caller's prompt and params are never modified.

        The API server validates params once for all prompts of an HTTP request, with
        `check_against_model` or `pooling.checked_params`, and then passes `is_validated`.
        """
        queued_ts = time.monotonic() - (0 if arrival_time is None else time.time() - arrival_time)
        priority = self._checked_priority(priority)
        if isinstance(params, PoolingParams):
            params = params if is_validated else self.pooling.checked_params(params)
            core = self.pooling.process(str(next(self._ids)), prompt, params, priority)
            return ProcessedRequest(request_id, None, core, queued_ts)
        params = copy.copy(params) if is_validated else self._validated_copy(params)
        prompt = self.features.read_prompt(prompt) if self.features else prompt
        text, token_ids, cache_salt, media = self._read_prompt(prompt, params)

        keep, params.truncate_prompt_tokens = params.truncate_prompt_tokens, None
        keep = self._max_model_len - 1 if keep == -1 else keep
        if keep and len(token_ids) > keep:
            text, token_ids, media = self._truncate(text, token_ids, media, keep, params)
        self._fit_to_context(params, len(token_ids))
        least = self._config.scheduler_config.stream_interval
        params.stream_interval = max(params.stream_interval or 1, least)
        if media:
            check_fits_a_step(media, self._config.scheduler_config)

        request = EngineCoreRequest(
            request_id=str(next(self._ids)),
            prompt_token_ids=token_ids,
            params=params,
            vocab_size=self._num_ids_with_text,
            eos_token_ids=[] if params.ignore_eos else self._eos_ids,
            bad_words_token_ids=self._bad_sequences(params.bad_words or []),
            priority=priority,
            cache_salt=cache_salt,
            media=media,
        )
        _check_something_can_be_sampled(request, self._config.model_config.suppressed_token_ids)
        if params.extra_args and KEY in params.extra_args:
            params.extra_args = dict(params.extra_args)
            given = params.extra_args.pop(KEY)
            request.offers_kv, request.kv_source = read_kv_transfer_params(given, self._config)
        if is_constrained(params):
            request.constraint = self._constraint(params, token_ids)
            params.structured_outputs = None
        if params.seed is None:
            params.seed = self.seed_for(request_id)
        return ProcessedRequest(request_id, text, request, queued_ts)

    async def process_async(
        self, request_id: str, prompt: PromptType, params: Any, *args: Any, **kwargs: Any
    ) -> ProcessedRequest:
        """`process`, with the same arguments, in a thread if it would block the event loop."""
        process = partial(self.process, request_id, prompt, params, *args, **kwargs)
        if not self.is_slow(prompt, params):
            return process()
        threads = _GRAMMAR_THREADS if is_constrained(params) else None
        return await asyncio.get_running_loop().run_in_executor(threads, process)

    def trim(self, text: str, params: SamplingParams, param: str = "prompt") -> str:
        """Reject a text far longer than the context, or cut it down if it is to be truncated."""
        if len(text) <= 6 * self._max_model_len:  # few prompts that fit have more characters
            return text
        keeps_end = params.truncation_side != "right"
        text, count = self._renderer.trim(text, self._max_model_len, keeps_end, param)
        if count and not self._is_truncated(params):
            raise self._too_long(f"over {count}", params)
        return text

    @staticmethod
    def is_slow(prompt: Any, params: Any) -> bool:
        """Whether `process` would block an event loop. The arguments may still be invalid."""
        if isinstance(prompt, Mapping):
            if any(prompt.get(key) is not None for key in (*_MEDIA_KEYS, "encoder_prompt")):
                return True
            token_ids = prompt.get("prompt_token_ids")
            prompt = prompt.get("prompt") if token_ids is None else token_ids
        limit = LONG_TEXT if isinstance(prompt, str) else _LONG_TOKEN_IDS
        lists = (getattr(params, name, None) for name in _TOKEN_LISTS)
        return (
            (isinstance(prompt, str | list | tuple) and len(prompt) >= limit)
            or bool(getattr(params, "bad_words", None))
            or is_constrained(params)
            or any(isinstance(ids, Sized) and len(ids) > 1024 for ids in lists)
        )

    def _read_prompt(
        self, prompt: Any, params: SamplingParams
    ) -> tuple[str | None, list[int], str | None, list[MediaItem]]:
        """The prompt's text, token ids, cache salt and media items."""
        if isinstance(prompt, str):
            prompt = {"prompt": prompt}
        elif not isinstance(prompt, Mapping):
            prompt = {"prompt_token_ids": prompt}
        for key, value in prompt.items():
            is_unset = value is None or (isinstance(value, Mapping) and not value)
            if key not in (*_PROMPT_KEYS, *_MEDIA_KEYS, "media") and not is_unset:
                raise RequestError(
                    f"minivllm does not support {key!a} in a prompt. "
                    f"A prompt's keys are {', '.join(_PROMPT_KEYS + _MEDIA_KEYS)}.",
                    str(key),
                )
        model = self._config.model_config
        if prompt.get("prompt_embeds") is not None:
            prompt = read_embeds_prompt(prompt, params, model)
        text, token_ids, cache_salt = (prompt.get(key) for key in _PROMPT_KEYS)
        if text is None and token_ids is None:
            raise RequestError(
                "A prompt must be a string, a list of token ids, "
                "or a dict with prompt or prompt_token_ids.",
                "prompt",
            )
        if token_ids is None:
            text = self.trim(check_text(text, "prompt"), params)
            token_ids = self._renderer.encode(text)
        elif text is not None:
            check_text(text, "prompt")
        if isinstance(token_ids, list) and not self._is_truncated(params):
            self._fit_to_context(params, len(token_ids))  # reject a huge prompt before scanning it
        # The tokenizer's own output is validated, as a tokenizer may have ids that the model lacks.
        token_ids = check_token_ids(token_ids, self._num_ids, "prompt")
        if not token_ids:
            raise RequestError("The prompt is empty. Give at least one token.", "prompt")
        cache_salt = check_cache_salt(cache_salt)
        token_ids, media = read_images(prompt, token_ids, self._renderer.images, model)
        return text, token_ids, cache_salt, media

    def _truncate(
        self,
        text: str | None,
        token_ids: list[int],
        media: list[MediaItem],
        keep: int,
        params: SamplingParams,
    ) -> tuple[str | None, list[int], list[MediaItem]]:
        """Cut a prompt down to `keep` tokens. A text keeps its BOS, which the model relies on."""
        renderer = self._renderer
        text = text if renderer.vocabulary else None
        has_bos = text is not None and token_ids[0] == renderer.tokenizer.bos_token_id
        start = keep if params.truncation_side == "right" else int(has_bos)
        end = start + len(token_ids) - keep
        kept = token_ids[:start] + token_ids[end:]
        if text is not None:
            text = renderer.decode(kept[1:] if renderer.has_added_bos(text, token_ids) else kept)
        return text, kept, without_tokens(media, start, end)

    def _validated_copy(self, given: SamplingParams) -> SamplingParams:
        """A Python caller may have assigned fields since the constructor validated them."""
        self._config.model_config.require_task("generate", "transcription")
        if not isinstance(given, SamplingParams):
            raise RequestError(
                f"sampling_params must be a SamplingParams, got {type(given).__name__}.",
                "sampling_params",
            )
        params = copy.copy(given)
        params.validate()  # validation also replaces each list and dict in the params with a copy
        self.check_against_model(params)
        return params

    def check_against_model(self, params: SamplingParams) -> None:
        """Run the checks that SamplingParams cannot do alone, and normalize `params` in place."""
        params.best_of = None
        for name in _TOKEN_LISTS:
            if token_ids := getattr(params, name):
                check_token_ids(list(token_ids), self._num_ids, name)
        if params.allowed_token_ids:  # without duplicates, the vocabulary size bounds the id list
            params.allowed_token_ids = list(dict.fromkeys(params.allowed_token_ids))
        for name in ("logprobs", "prompt_logprobs"):
            if name == "logprobs" and params.logprob_token_ids:  # the list has its own limit
                params.logprobs = len(params.logprob_token_ids)
            elif (asked := getattr(params, name)) is not None:
                count = self._num_ids if asked == -1 else min(asked, self._num_ids)
                if count > self._max_logprobs:
                    raise RequestError(
                        f"{name} asks for {count} logprobs per token, but the limit is "
                        f"{self._max_logprobs}. Ask for fewer, or raise --max-logprobs.",
                        name,
                    )
                setattr(params, name, count)
        if params.stop and self._renderer.vocabulary is None:
            raise RequestError(
                "stop needs a tokenizer. Use stop_token_ids, or start without "
                "--skip-tokenizer-init.",
                "stop",
            )
        if params.use_beam_search and self._config.logprobs_mode.endswith("logits"):
            raise RequestError(
                f"Beam search needs logprobs, and --logprobs-mode is {self._config.logprobs_mode}.",
                "use_beam_search",
            )
        self._check_for_processors(params)

    def _check_for_processors(self, params: SamplingParams) -> None:
        if params.extra_args and params.extra_args.keys() != {KEY} and not self._processors:
            raise RequestError(
                "extra_args (vllm_xargs over HTTP) are for logits processors, and this engine has "
                "none. Leave them out, or start with --logits-processors.",
                "vllm_xargs",
            )
        for processor in self._processors:
            try:
                processor.validate_params(params)
            except ValueError as error:
                raise RequestError(f"{processor.__name__}: {error}", "vllm_xargs") from error

    def _constraint(self, params: SamplingParams, token_ids: list[int]) -> Constraint | None:
        vocabulary = self._renderer.vocabulary
        if vocabulary is None or not vocabulary.is_context_free:
            raise RequestError(
                "Structured output needs a tokenizer whose tokens decode the same in any context, "
                "and this engine has none.",
                "structured_outputs",
            )
        with self._constraints_lock:
            if self._constraints is None:
                from minivllm.engine.text.structured.builder import ConstraintBuilder

                config, size = self._config.structured_outputs_config, self._num_ids_with_text
                self._constraints = ConstraintBuilder(config, vocabulary, size, self._eos_ids)
        params.reasoning_markers = params.reasoning_markers or self._reasoning_markers
        return self._constraints.build(params, token_ids)

    def _checked_priority(self, priority: Any) -> int:
        if not isinstance(priority, numbers.Integral) or not -(2**63) <= int(priority) < 2**63:
            raise RequestError(
                f"priority must be a 64-bit integer, got {priority!a:.80}.", "priority"
            )
        if priority and not self._has_priorities:
            raise RequestError(
                f"priority is {priority}, but this engine serves in order of arrival. "
                "Leave it out, or start with --scheduling-policy priority.",
                "priority",
            )
        return int(priority)

    def _fit_to_context(self, params: SamplingParams, num_prompt_tokens: int) -> None:
        room = self._max_model_len - num_prompt_tokens
        if room < max(1, params.min_tokens):
            raise self._too_long(str(num_prompt_tokens), params, blames_min_tokens=room >= 1)
        params.max_tokens = min(params.max_tokens or room, room)

    def _is_truncated(self, params: SamplingParams) -> bool:
        """Whether truncate_prompt_tokens makes every prompt fit the context length."""
        keep = params.truncate_prompt_tokens
        return keep is not None and keep < self._max_model_len

    def _too_long(
        self, count: str, params: SamplingParams, blames_min_tokens: bool = False
    ) -> RequestError:
        return RequestError(
            f"This model's maximum context length is {self._max_model_len} tokens, but the "
            f"prompt has {count} and the output needs at least "
            f"{max(1, params.min_tokens)}{' (min_tokens)' if params.min_tokens else ''}. "
            "Shorten the prompt, set truncate_prompt_tokens, or raise --max-model-len.",
            "min_tokens" if blames_min_tokens else "prompt",
        )

    def _bad_sequences(self, words: list[str]) -> list[list[int]]:
        """Tokenize each bad word with and without a leading space, as the tokens differ."""
        if not words:
            return []
        if (known := self._bad_words.get(tuple(words))) is not None:
            return known
        sequences = _BadWords()
        for word in words:
            bare = word.lstrip()
            for form in dict.fromkeys([word, bare, f" {bare}"] if bare else [word]):
                token_ids = self._renderer.encode(form, add_special_tokens=False, param="bad_words")
                if token_ids and max(token_ids) < self._num_ids:  # out-of-range ids are not sampled
                    sequences.append(token_ids)
        self._bad_words[tuple(words)] = sequences
        return sequences


def is_constrained(params: Any) -> bool:
    """Whether the params ask for structured output or a thinking budget. They may be invalid."""
    return any(getattr(params, name, None) is not None for name in _CONSTRAINTS)


def _check_something_can_be_sampled(request: EngineCoreRequest, suppressed: Sequence[int]) -> None:
    params = request.params
    # A multi-token bad word bans its last token at some steps, so count that token as banned.
    banned = {sequence[-1] for sequence in request.bad_words_token_ids}.union(suppressed)
    if params.min_tokens:
        banned.update(request.eos_token_ids, params.stop_token_ids or ())
    candidates = params.allowed_token_ids or range(request.vocab_size)
    if not any(token < request.vocab_size and token not in banned for token in candidates):
        name = "allowed_token_ids" if params.allowed_token_ids else "stop_token_ids"
        raise RequestError(
            f"{name} leaves no token to sample: each ends a bad word, or is a stop token that "
            "min_tokens suppresses, or one of the model's suppress_tokens, or an id that the "
            "tokenizer lacks. Allow more tokens.",
            name,
        )
