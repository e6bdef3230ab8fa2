"""The messages between the front end and EngineCore.

They are plain dataclasses, which msgspec encodes, so the engine in one process needs no codec.
Times are `time.monotonic()` readings in the core's process.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Literal

from minivllm.protocol.lora import LoRATarget
from minivllm.protocol.media import MediaItem
from minivllm.protocol.pooling import Pooled, Pooling
from minivllm.protocol.sampling_params import SamplingParams

FinishReason = Literal["stop", "length", "abort", "error"]


@dataclass(slots=True)
class TokenTable:
    """The vocabulary as bytes. The core receives it only when a request has a constraint."""

    tokens: list[bytes]  # the bytes of each token id
    special_ids: list[int]  # special tokens match no text: a grammar must name them explicitly
    eos_ids: list[int]


@dataclass(slots=True)
class Thinking:
    """A reasoning model's start and end markers. The grammar applies only after the end marker."""

    start: bytes
    end: bytes
    is_open: bool  # the prompt has the reasoning start marker; else the model may emit or skip it
    budget: int | None  # after this many thinking tokens, the reasoning end marker is forced
    may_end: bool = False  # the output may end inside the reasoning, as the grammar needs no text


@dataclass(slots=True)
class Constraint:
    grammar: str | None  # the grammar is in llguidance's Lark syntax, and known to compile
    thinking: Thinking | None
    table: TokenTable | None  # the token table is None if the core already has it


@dataclass(slots=True)
class EngineCoreRequest:
    """One choice of one validated request. The core checks nothing again.

    `params.seed` is set, `params.max_tokens` is set and fits the context, and every id is in the
    vocabulary. The core reads `params.n` only for a beam search, and no field that concerns text.
    """

    request_id: str  # the front end makes each request id, and never reuses one
    prompt_token_ids: list[int]
    params: SamplingParams
    vocab_size: int  # token ids from vocab_size up have no text, and are never sampled
    output_token_ids: list[int] = field(default_factory=list)  # a resumed request's output so far
    eos_token_ids: list[int] = field(default_factory=list)  # ignore_eos leaves the EOS list empty
    bad_words_token_ids: list[list[int]] = field(default_factory=list)
    choice_index: int = 0
    parent_id: str | None = None  # the id of choice 0, whose prompt blocks the other choices share
    priority: int = 0  # a lower priority value is served first
    cache_salt: str | None = None
    constraint: Constraint | None = None
    adapter: str | None = None  # the digest of a LoRA adapter already sent to the workers
    media: list[MediaItem] = field(default_factory=list)
    pooling: Pooling | None = None  # a pooling request returns a Pooled instead of a token
    offers_kv: bool = False  # a decode instance will ask for the prompt's blocks
    kv_source: list[str] = field(default_factory=list)  # the addresses of a prefill instance's KV

    def choice_ids(self) -> list[str]:
        others = (f"{self.request_id}.{index}" for index in range(1, self.params.n))
        return [self.request_id, *others]


@dataclass(slots=True)
class TokenLogprobs:
    """One position's logprobs: first the sampled or prompt token, then the top-k, best first."""

    token_ids: list[int]
    logprobs: list[float]
    rank: int  # the rank of the sampled or prompt token, where 1 is the most likely
    are_top: bool = True  # false if the other tokens are a request's logprob_token_ids


@dataclass(slots=True)
class FirstOutput:
    """The per-request data that is sent only once, with the first token."""

    num_cached_tokens: int
    scheduled_time: float
    prompt_logprobs: list[TokenLogprobs] | None = None  # the first prompt token has no logprob
    kv_source: list[str] | None = None  # the workers' signed addresses, if the request offers KV


@dataclass(slots=True)
class EngineCoreOutput:
    """One request's progress in one step. An aborted request gets none."""

    request_id: str
    token_ids: list[int]  # new tokens only, with the EOS or stop token that ended the request
    finish_reason: FinishReason | None = None  # only a request's last output has a finish reason
    stop_reason: int | None = None  # the matched entry of stop_token_ids; None for EOS
    logprobs: list[TokenLogprobs] | None = None  # each new token has one logprobs entry
    first: FirstOutput | None = None
    error: str | None = None  # the error message, when finish_reason is "error"
    pooled: Pooled | None = None
    is_client_error: bool = False  # the error is due to the request's own options


@dataclass(slots=True)
class SchedulerStats:
    """The scheduler's state, and what it counted since the last report."""

    num_running: int = 0
    num_waiting: int = 0
    kv_cache_usage: float = 0.0  # the fraction of KV blocks that requests hold
    num_preemptions: int = 0
    prefix_cache_queries: int = 0  # prefix cache queries and hits are counted in tokens
    prefix_cache_hits: int = 0
    external_cache_queries: int = 0  # prefix cache misses looked up in a KV connector, in tokens
    external_cache_hits: int = 0
    num_step_tokens: int = 0  # the number of tokens that the model computed in the step
    num_prefill_tokens: int = 0  # those of them that were of prompts, or computed again
    drafts: list[tuple[int, int]] = field(default_factory=list)  # (draft tokens, accepted tokens)


@dataclass(slots=True)
class EngineCoreOutputs:
    """Everything that one step produced."""

    outputs: list[EngineCoreOutput]
    stats: SchedulerStats
    timestamp: float  # the time at which the step ended
    duration: float = 0.0  # the step's duration, or 0 for outputs that do not come from a step


@dataclass(slots=True, frozen=True)
class EngineInfo:
    """The values that the engine resolved at start-up, from the device and its memory."""

    device: str  # the device type is "cpu" or "cuda"
    device_name: str
    kernels: str
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    num_blocks: int
    kv_cache_tokens: int
    kv_cache_bytes: int
    max_steps_in_flight: int
    overlaps_drafts: bool = False  # whether a step may be scheduled while one checks drafts
    state_bytes: int = 0  # with recurrent layers: the state of one running request
    snapshot_blocks: int = 0  # the KV blocks that a cached copy of that state takes
    # With --enable-lora: (in_features, out_features) of each LoRA target layer, by name.
    lora_targets: dict[str, LoRATarget] = field(default_factory=dict, repr=False, hash=False)
    weights_identity: str = field(default="", repr=False, compare=False)  # a core process sets it


@dataclass(slots=True, frozen=True)
class Footprint:
    """The memory that a loaded model takes on its device, in bytes. The cache includes states."""

    info: EngineInfo
    device_bytes: int  # what all models together may take there
    other_bytes: int  # the weights, a step's buffers and the process itself
    cache_bytes: int
    least_cache_bytes: int  # the cache may shrink to this, to make room for other models
    full_context_bytes: int  # the cache that one request of max_model_len needs

    @property
    def total_bytes(self) -> int:
        return self.other_bytes + self.cache_bytes

    def with_least_cache(self) -> Footprint:
        return replace(self, cache_bytes=self.least_cache_bytes)
