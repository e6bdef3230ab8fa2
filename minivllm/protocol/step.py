"""The messages between the scheduler and the workers.

A running request keeps one slot: a row of the runner's state. A step sends only what changed.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from minivllm.protocol.core import EngineCoreRequest, TokenLogprobs
from minivllm.protocol.kv_transfer import KVReport, KVTransfers
from minivllm.protocol.pooling import Pooled


@dataclass(slots=True)
class AdmittedRequest:
    """A request that takes a slot, for the first time or after preemption."""

    slot: int
    request: EngineCoreRequest
    token_ids: list[int]  # the request's prompt, followed by its output so far
    prompt_logprobs_from: int | None  # the first prompt position that still needs a logprob


@dataclass(slots=True)
class SchedulerOutput:
    """One step. The worker reads the blocks to copy or offload before it writes to any."""

    released: list[int] = field(default_factory=list)  # the slots of finished or preempted requests
    admitted: list[AdmittedRequest] = field(default_factory=list)
    # A newly allocated block is (slot, KV group, index in the block table, block id).
    new_blocks: list[tuple[int, int, int, int]] = field(default_factory=list)
    # A recurrent model's snapshot is (slot, blocks). Saves come last, after the forward pass.
    state_restores: list[tuple[int, list[int]]] = field(default_factory=list)
    state_saves: list[tuple[int, list[int]]] = field(default_factory=list)
    block_copies: list[tuple[int, int]] = field(default_factory=list)  # (source, target) block ids
    # An admitted LoRA request has (slot, adapter slot, digest of the adapter to load there).
    adapters: list[tuple[int, int, str]] = field(default_factory=list)
    # An admitted audio request has (slot, cross-attention block table, whether its KV is filled).
    cross_tables: list[tuple[int, list[int], bool]] = field(default_factory=list)
    # The encoder runs on these media items, each given as (slot, index in the request's media).
    to_encode: list[tuple[int, int]] = field(default_factory=list)
    kept_encodings: list[bytes] | None = None  # the encoder cache keeps these entries; None: all
    kv_transfers: KVTransfers | None = None  # a step may carry KV transfers and no request

    # Each list below holds one entry per scheduled request.
    slots: list[int] = field(default_factory=list)
    epochs: list[int] = field(default_factory=list)  # an epoch tells apart the requests of a slot
    num_computed_tokens: list[int] = field(default_factory=list)  # the counts exclude this step
    num_new_tokens: list[int] = field(default_factory=list)
    samples: list[bool] = field(default_factory=list)  # whether the request samples a token
    last_token_ids: list[int] = field(default_factory=list)  # pipeline stages need these tokens

    # By slot, for requests that decode: the limit on their draft tokens, and their draft tokens.
    # `num_new_tokens` includes the draft tokens, and a token is sampled after each of them.
    max_draft_tokens: dict[int, int] = field(default_factory=dict)
    drafts: dict[int, list[int]] = field(default_factory=dict)
    # Grammar masks need the draft tokens. Otherwise a GPU may keep them, and `drafts` has -1s.
    reads_drafts: bool = False
    # By slot, the number of draft tokens that the step before this one is still checking. The
    # accepted ones are not in `num_computed_tokens`, so the device adds them.
    drafts_in_flight: dict[int, int] = field(default_factory=dict)

    def add_drafts(self, drafts: dict[int, list[int]]) -> None:
        self.drafts = drafts
        counts = zip(self.slots, self.num_new_tokens, strict=True)
        self.num_new_tokens = [1 + len(drafts[slot]) if slot in drafts else n for slot, n in counts]


@dataclass(slots=True)
class TokenMasks:
    """Logit masks for structured output. They are passed to the step's `sample_tokens`."""

    rows: list[int]  # each mask's index among the step's sampled rows
    bits: bytearray  # int32 [rows, words]; token i is bit i % 32 of word i // 32


@dataclass(slots=True)
class ModelRunnerOutput:
    """A step's results, by slot."""

    token_ids: dict[int, list[int]] = field(default_factory=dict)
    logprobs: dict[int, list[TokenLogprobs]] = field(default_factory=dict)
    prompt_logprobs: dict[int, list[TokenLogprobs]] = field(default_factory=dict)
    pooled: dict[int, Pooled] = field(default_factory=dict)
    errors: dict[int, str] = field(default_factory=dict)  # the model or the engine failed
    refusals: dict[int, str] = field(default_factory=dict)  # a request's own options failed
    lookahead: int = 0  # the workers want room for this many draft tokens per request next step
    kv_reports: list[KVReport] = field(default_factory=list)  # each worker adds one KV report


# A step that may still be running on the device. Calling it waits for the results.
PendingOutput = Callable[[], ModelRunnerOutput]
