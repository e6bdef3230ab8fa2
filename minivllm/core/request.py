"""Request: one sequence as the scheduler sees it."""

from __future__ import annotations

import enum

from minivllm.protocol.core import EngineCoreRequest, FinishReason, FirstOutput, TokenLogprobs

NO_SLOT = -1


class Status(enum.Enum):
    FORKING = enum.auto()  # with n > 1, the other choices wait for choice 0 to compute the prompt
    WAITING = enum.auto()
    ADMITTED = enum.auto()  # the request joins the batch in the step that is being scheduled
    RUNNING = enum.auto()
    FINISHED = enum.auto()


class Request:
    """There is no prefill or decode phase: steps bring `num_computed_tokens` up to `num_tokens`."""

    def __init__(self, spec: EngineCoreRequest, priority_key: tuple[int, ...]) -> None:
        assert spec.params.max_tokens is not None
        self.spec = spec
        # The lowest (priority, arrival[, beam]) key is scheduled first and preempted last.
        self.priority_key = priority_key
        self.status = Status.WAITING
        self.slot = NO_SLOT
        self.is_beam = spec.params.use_beam_search
        self.token_ids = spec.prompt_token_ids + spec.output_token_ids
        self.num_prompt_tokens = len(spec.prompt_token_ids)
        self.max_num_tokens = self.num_prompt_tokens + spec.params.max_tokens
        # Both token counts advance when a step is scheduled, so they include the steps in flight.
        self.num_tokens = len(self.token_ids)
        self.num_computed_tokens = 0
        self.num_reserved_tokens = 0  # up to this length, the request needs no new resources
        self.block_hashes: list[bytes] = []  # the KV cache manager hashes blocks on demand
        self.forks: list[Request] = []  # the other choices, which wait for this request's prefill
        self.is_decoding = False  # it has sampled a token since it was last admitted
        self.first: FirstOutput | None = None  # the first output's data is set on first admission
        wants_logprobs = spec.params.prompt_logprobs is not None and not spec.output_token_ids
        self.prompt_logprobs: list[TokenLogprobs] | None = [] if wants_logprobs else None

    def __lt__(self, other: Request) -> bool:
        return self.priority_key < other.priority_key

    @property
    def prompt_logprobs_from(self) -> int | None:
        """The first prompt position that still lacks its logprob, if any does."""
        if self.prompt_logprobs is None or len(self.prompt_logprobs) + 1 >= self.num_prompt_tokens:
            return None
        return len(self.prompt_logprobs) + 1

    @property
    def max_reusable_tokens(self) -> int:
        """The longest usable prefix cache hit. A token whose logits are needed is recomputed."""
        if self.spec.pooling and self.spec.pooling.reads_every_token:
            return 0
        return (self.prompt_logprobs_from or self.num_tokens) - 1

    def append(self, token_id: int) -> tuple[FinishReason | None, int | None]:
        """Add a sampled token. Returns the finish reason and stop token, if it ends the request."""
        self.token_ids.append(token_id)
        if token_id in self.spec.eos_token_ids:
            return "stop", None
        if token_id in (self.spec.params.stop_token_ids or ()):
            return "stop", token_id
        return ("length" if len(self.token_ids) >= self.max_num_tokens else None), None
