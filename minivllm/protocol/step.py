"""The messages between the scheduler and the workers.

A running request keeps one slot: a row of the runner's state. A step sends only what changed.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from minivllm.protocol.core import EngineCoreRequest, TokenLogprobs
from minivllm.protocol.kv_transfer import KVReport, KVTransfers
from minivllm.protocol.pooling import Pooled

NO_BLOCK = -1  # a block table entry for a block that has left the sliding window


@dataclass(slots=True, frozen=True)
class KVCacheSpec:
    """What the model needs of the cache. Each group of layers has its own block table."""

    block_size: int  # tokens
    bytes_per_block: int  # the same in every group, so that one pool serves them all
    windows: tuple[int | None, ...]  # per group; None is full attention
    cross_tokens: int = 0  # encoder output tokens, held per request in one more group
    lookahead: int = 0  # a position's KV also depends on this many of the tokens after it

    @property
    def cross_blocks(self) -> int:
        return -(-self.cross_tokens // self.block_size)

    def blocks_for(self, num_tokens: int, max_step_tokens: int) -> int:
        """The most blocks that one request of this length holds at a time."""
        whole = -(-num_tokens // self.block_size)
        return self.cross_blocks + sum(
            whole if w is None else min(whole, (w + max_step_tokens) // self.block_size + 2)
            for w in self.windows
        )


@dataclass(slots=True)
class AdmittedRequest:
    """A request that takes a slot, for the first time or after preemption."""

    slot: int
    request: EngineCoreRequest
    token_ids: list[int]  # the prompt, and the output so far
    prompt_logprobs_from: int | None  # the first prompt position that still needs a logprob


@dataclass(slots=True)
class SchedulerOutput:
    """One step. The worker applies the fields in this order."""

    released: list[int] = field(default_factory=list)  # slots
    admitted: list[AdmittedRequest] = field(default_factory=list)
    # (slot, KV group, index in the block table, block id)
    new_blocks: list[tuple[int, int, int, int]] = field(default_factory=list)
    block_copies: list[tuple[int, int]] = field(default_factory=list)  # (from, to)
    # (slot, adapter slot, digest of the LoRA adapter to load there), for admitted requests
    adapters: list[tuple[int, int, str]] = field(default_factory=list)
    # (slot, cross-attention block table, whether its KV is already filled), for admitted requests
    cross_tables: list[tuple[int, list[int], bool]] = field(default_factory=list)
    # (slot, index in its request's media), for the items that the encoder runs on
    to_encode: list[tuple[int, int]] = field(default_factory=list)
    kept_encodings: list[bytes] | None = None  # the encoder cache entries to keep; None: all
    kv_transfers: KVTransfers | None = None  # a step with transfers may schedule no request

    # These hold one entry per scheduled request.
    slots: list[int] = field(default_factory=list)
    epochs: list[int] = field(default_factory=list)  # tell apart successive requests in one slot
    num_computed_tokens: list[int] = field(default_factory=list)  # before this step
    num_new_tokens: list[int] = field(default_factory=list)
    samples: list[bool] = field(default_factory=list)  # whether the request samples a token
    last_token_ids: list[int] = field(default_factory=list)  # last new token, for pipeline stages

    # By slot, in a decode-only step: the maximum number of draft tokens, and the draft tokens.
    # `num_new_tokens` includes the draft tokens, and every row of such a step is sampled.
    max_draft_tokens: dict[int, int] = field(default_factory=dict)
    drafts: dict[int, list[int]] = field(default_factory=dict)

    def add_drafts(self, drafts: dict[int, list[int]]) -> None:
        self.drafts = drafts
        self.num_new_tokens = [1 + len(drafts.get(slot, ())) for slot in self.slots]


@dataclass(slots=True)
class TokenMasks:
    """Logit masks for structured output. They are passed to the step's `sample_tokens`."""

    rows: list[int]  # indices among the step's sampled rows
    bits: bytearray  # int32 [rows, words]; token i is bit i % 32 of word i // 32


@dataclass(slots=True)
class ModelRunnerOutput:
    """A step's results, by slot."""

    token_ids: dict[int, list[int]] = field(default_factory=dict)
    logprobs: dict[int, list[TokenLogprobs]] = field(default_factory=dict)
    prompt_logprobs: dict[int, list[TokenLogprobs]] = field(default_factory=dict)
    pooled: dict[int, Pooled] = field(default_factory=dict)
    errors: dict[int, str] = field(default_factory=dict)  # failures of the model or the engine
    refusals: dict[int, str] = field(default_factory=dict)  # failures of a request's own options
    lookahead: int = 0  # the draft tokens per request that the workers want room for next step
    kv_reports: list[KVReport] = field(default_factory=list)  # one per worker, not by slot


# A step that may still be running on the device. Calling it waits for the results.
PendingOutput = Callable[[], ModelRunnerOutput]
