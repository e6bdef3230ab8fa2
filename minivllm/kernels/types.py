"""What the kernels take, beyond plain tensors.

In shapes, T is the tokens of all requests in a step, S the requests, G the KV groups, R the rows
of logits, V the vocabulary and D the head size. Indices are int32 unless marked.
"""

from __future__ import annotations

import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from minivllm.kernels.scheme import Scheme
from minivllm.kernels.step_layout import StepLayout
from minivllm.protocol.lora import ENTRY_WORDS, PANEL, padded


@dataclass(frozen=True)
class SharedPrefixes:
    """For cascade attention: P groups of requests that share a prefix. Kernels may ignore it.

    A padding group has no tokens and a length of 0.
    """

    tokens: Tensor  # indices into T; group p has tokens[query_start[p]:query_start[p + 1]]
    query_start: Tensor  # [P + 1]
    lengths: Tensor  # [P]; a shared prefix is whole blocks, all before the step's own tokens
    slots: Tensor  # [P]; the slot of any request in the group
    rest_lens: Tensor  # [S]; each request's length without its shared prefix
    rest_starts: Tensor  # [S]; where the blocks after the prefix begin, in the flattened table


@dataclass(frozen=True)
class ForwardBatch:
    """The attention metadata and inputs of one step, with all requests' tokens concatenated.

    A graph may pad it. A padding token has slot_mapping -1 and belongs to no request, and its
    outputs are undefined. A padding request has no tokens (query_start repeats) and seq_lens 0.
    """

    token_ids: Tensor  # [T]
    positions: Tensor  # [T]
    query_start: Tensor  # [S + 1]; request s has the tokens query_start[s]:query_start[s + 1]
    seq_lens: Tensor  # [S]; each request's length, including this step's tokens
    slots: Tensor  # [S]; each request's row of the block tables
    block_tables: Tensor  # [G, slots, blocks]; entries that no query can see hold anything
    slot_mapping: Tensor  # [G, T]; where each token's KV goes: block * block_size + offset
    max_query_len: int  # the most tokens that any request has in this step; 1 is a pure decode
    embeds: Tensor | None = None  # [T, hidden]; input embeddings that replace the token lookup
    prefixes: SharedPrefixes | None = None  # only causal layers with no window use cascades
    stream: Tensor | None = None  # float32 [T, hidden], the previous pipeline stage's output
    history: Tensor | None = None  # [slots, max_model_len]; each request's token ids so far
    # The hook replaces Kernels.paged_attention. A piecewise capture ends its CUDA graph there.
    attention_hook: AttentionHook | None = None

    def token_slots(self) -> Tensor:
        """[T]; the slot of each token's request, or for a padding token any slot."""
        tokens = torch.arange(len(self.positions), dtype=torch.int32, device=self.slots.device)
        return self.slots[torch.searchsorted(self.query_start[1:-1], tokens, right=True)]


@dataclass(frozen=True)
class IndexSpec:
    """The indexer of sparse attention, which ranks the groups of tokens that a token has before it.

    A group's key is the mean of its tokens' keys. Its score is the sum, over the query heads, of
    relu(q . key). A token sees its best complete groups, and the incomplete one up to itself.
    """

    num_heads: int
    dim: int
    group_size: int  # tokens; it divides the block size
    num_selected: int  # groups; among equal scores the earliest wins


@dataclass(frozen=True)
class IndexCache:
    """One indexer's keys. The row of a group's last token holds the key of the whole group."""

    data: Tensor  # [blocks, block_size, dim]
    group: int  # the KV group whose blocks these are
    spec: IndexSpec

    @property
    def block_size(self) -> int:
        return self.data.shape[1]


@dataclass(frozen=True)
class AttentionSpec:
    """The shape and the options of one attention layer."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    scale: float
    window: int | None = None  # sliding window: a token sees itself and window - 1 before it
    soft_cap: float | None = None  # soft-capping turns a score into cap * tanh(score / cap)
    # Non-causal queries see all seq_lens keys, even fewer than queries. No keys: undefined output.
    # With a window they see window - 1 keys on each side, and must be the last of the keys' tokens.
    is_causal: bool = True
    # Attention sinks, float32 [heads]: the score of one more key, whose value is zero. It is
    # neither scaled nor capped, and every query sees it.
    sinks: Tensor | None = None
    # For non-causal attention, float32 [heads, 2 * L - 1] with L at least any request's length.
    # Column L - 1 + key position - query position is added to the scaled score.
    relative_bias: Tensor | None = None
    # Latent attention has one KV head, and caches no values: a value is the first `latent_dim`
    # dimensions of its key. The other dimensions are the key's rotary part.
    latent_dim: int = 0
    index: IndexSpec | None = None  # only sparse attention has an indexer

    @property
    def value_dim(self) -> int:
        return self.latent_dim or self.head_dim

    @property
    def special_feature(self) -> str | None:
        """What the layer has, if anything, that only some backends implement."""
        if self.sinks is not None:
            return "attention sinks"
        if self.relative_bias is not None:
            return "relative position bias"
        if self.latent_dim:
            return "latent attention"
        return "sparse attention" if self.index else None

    def __post_init__(self) -> None:
        assert self.relative_bias is None or not (self.is_causal or self.soft_cap)
        assert not self.latent_dim or self.num_kv_heads == 1


@dataclass(frozen=True)
class LatentRotation:
    """How latent attention encodes positions."""

    cos_sin: Tensor  # float32 [positions, rotary_dim]: the cosines, then the sines
    is_interleaved: bool  # dimension 2i pairs with 2i + 1, and not i with i + rotary_dim / 2
    query_scales: Tensor | None = None  # float32 [positions]; multiplies the whole query


@dataclass(frozen=True)
class KVCache:
    """One layer's keys and values. Slots not yet written may hold anything, even NaN."""

    data: Tensor  # [blocks, *Kernels.kv_block_shape(...)]
    block_size: int
    group: int  # the layer's KV group, which selects the block table and slot mapping
    # float32 [2], from the checkpoint: an fp8 cache holds keys and values divided by these.
    scales: Tensor | None = None


AttentionHook = Callable[[Tensor, KVCache, ForwardBatch, AttentionSpec], Tensor]
# Prepares a step's attention on the host, and returns its hook. It takes the step, or None for
# padding alone, and the size of the decode graph that will hold it, or None if it runs unpadded.
AttentionPlanner = Callable[[StepLayout | None, int | None], AttentionHook]


@dataclass(frozen=True)
class DeltaRuleSpec:
    """The shape and the learned decay of one gated delta rule layer."""

    num_key_heads: int
    num_value_heads: int
    key_dim: int
    value_dim: int
    a_log: Tensor  # float32 [value heads]; the decay is exp(-exp(a_log) * softplus(a + dt_bias))
    dt_bias: Tensor  # float32 [value heads]

    @property
    def qkv_width(self) -> int:
        return 2 * self.num_key_heads * self.key_dim + self.num_value_heads * self.value_dim

    @property
    def state_dims(self) -> tuple[int, int, int]:
        return self.num_value_heads, self.key_dim, self.value_dim


@dataclass(frozen=True)
class ScanSpec:
    """The shape and the learned vectors of one Mamba2 layer. A group of heads shares B and C."""

    num_groups: int
    num_heads: int
    state_dim: int  # the size of a group's B, and of its C
    head_dim: int
    # Each vector is float32 [heads].
    a_log: Tensor  # the decay is exp(-exp(a_log) * step)
    dt_bias: Tensor  # the step is softplus(dt + dt_bias)
    skip: Tensor  # Mamba's D: the output also gets skip * x

    @property
    def xbc_width(self) -> int:
        return self.num_heads * self.head_dim + 2 * self.num_groups * self.state_dim

    @property
    def state_dims(self) -> tuple[int, int, int]:
        return self.num_heads, self.state_dim, self.head_dim


@dataclass(frozen=True)
class StateCache:
    """One recurrent layer's memory. A slot's rows may hold anything, even NaN, before position 0.

    Draft tokens may be rejected, so they never enter `state`. Their inputs go to `draft_log`, and
    the next step replays the accepted ones. `conv` and `draft_log` are rings, in which position p
    has the row p % length. K is the most draft tokens of a request. A layer that is only a
    convolution has an empty `state` and `draft_log`.
    """

    conv: Tensor  # [slots, conv width - 1 + K, channels]; the convolution's latest inputs
    state: Tensor  # float32 [slots, *Kernels.state_shape(...)]
    draft_log: Tensor  # [slots, 2K + 1, width]; a token's qkv, b and a, or its xbc and dt
    num_replayed: Tensor  # [S]; the tokens just before this step's that `state` still lacks
    num_drafts: (
        Tensor  # [S]; how many of the request's last tokens are drafts: none, or all but one
    )


MAX_CONV_WIDTH = 16
GATES = ("sigmoid", "silu", "identity")
ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "relu", "relu2")  # relu2 is ReLU, squared
EXPERT_ACTIVATIONS = (*ACTIVATIONS, "clamped_swiglu")


@dataclass(frozen=True)
class Matrix:
    """A weight matrix [out_features, in_features], in the layout that its backend chose."""

    data: Tensor
    out_features: int
    in_features: int
    scheme: Scheme | None = None  # a matrix with no scheme is in the model's dtype
    is_offloaded: bool = False  # the data is in pinned host memory (--cpu-offload-gb)
    is_repacked: bool = False  # the data is in a library's layout: see triton/humming.py
    num_experts: int = 0  # of a repacked matrix, whose layout keeps experts apart


@dataclass(frozen=True)
class RoutingSpec:
    """How a router's logits become each token's experts, and their weights."""

    top_k: int
    normalize: bool = True  # the chosen experts' scores are divided by their sum
    is_sigmoid: bool = False  # a score is the sigmoid of its logit, and not a softmax over all
    scale: float = 1  # multiplies the weights, after normalization
    # Grouped top-k: the experts form equal groups, and a token chooses only within its best
    # `top_groups`. A group is ranked by the sum of its two best experts.
    num_groups: int = 1
    top_groups: int = 1
    # The router's learned vectors, each float32 [experts].
    logit_bias: Tensor | None = None
    selection_bias: Tensor | None = None  # added to the scores to rank experts, not to weigh them
    expert_scales: Tensor | None = None  # like `scale`, for each expert


@dataclass(frozen=True)
class Routing:
    """The experts that each token goes to, best first."""

    # [T, top_k]. `route` gives distinct valid ids, even if the scores were NaN. `experts`
    # also takes -1, for an expert that another rank holds.
    ids: Tensor
    weights: Tensor  # [T, top_k], float32
    num_experts: int


@dataclass(frozen=True)
class ExpertProjection:
    """One projection of all experts. Each expert's N rows follow the previous expert's."""

    matrix: Matrix  # [experts * N, K]
    bias: Tensor | None = None  # [experts * N]
    # The act-order [experts, K]: the index of the input that each column of an expert multiplies.
    orders: Tensor | None = None
    lora: LoRALayer | None = None  # its widths are those of one expert


@dataclass(frozen=True)
class ExpertActivation:
    """What lies between an expert's two projections.

    Gated, it is kind(gate) * up. "clamped_swiglu" is gate * sigmoid(alpha * gate) * (up + 1), with
    gate clamped to `limit` from above, and up from both sides.
    """

    kind: str = "silu"  # one of EXPERT_ACTIVATIONS
    is_gated: bool = True
    alpha: float = 1
    limit: float = 0

    def __post_init__(self) -> None:
        assert self.kind in (EXPERT_ACTIVATIONS if self.is_gated else ACTIVATIONS)


@dataclass(frozen=True)
class LoRALayer:
    """One linear layer's share of the adapters' slots. Each part of its output has its own A, B."""

    data: Tensor  # [adapter slots, elements], laid out as protocol/lora.py says
    first_entry: int  # where this layer's parts begin in an adapter slot's table
    depth: int  # the layer's input features, the matmul's K
    widths: list[int]  # output features of each fused part
    bounds: Tensor  # [parts + 1]: 0 and the running sums of the widths
    max_rank: int
    # [tiles, 2 + TILE_TOKENS]: an adapter slot, a count, and that many tokens in ascending order.
    # Empty tiles come last, and there is at least one. Tokens beyond the input are skipped.
    tiles: Tensor

    def entry(self, slot: int, part: int) -> list[int]:
        """A part's words in a slot's table. For experts, the parts of each follow in turn."""
        words = self.data[slot].view(torch.int32).view(-1, ENTRY_WORDS)
        return words[self.first_entry + part].tolist()

    def factors(self, slot: int, part: int, entry: list[int]) -> LoRAFactors:
        (rank, start, scale, is_dora), width = entry, self.widths[part]
        sizes = [rank * padded(self.depth), rank * padded(width)]
        a, b = self.data[slot, start * PANEL :][: sum(sizes)].float().split(sizes)
        return LoRAFactors(
            a.view(rank, -1)[:, : self.depth],
            b.view(-1, rank, PANEL).transpose(0, 1).flatten(1)[:, :width].T,
            struct.unpack("f", struct.pack("i", scale))[0],
            self.dora_vectors(slot, part, entry) if is_dora else None,
        )

    def dora_vectors(self, slot: int, part: int, entry: list[int]) -> Tensor:
        """A view of the slot."""
        width = self.widths[part]
        start = entry[1] * PANEL + entry[0] * (padded(self.depth) + padded(width))
        floats = self.data[slot, start:].view(torch.float32)
        return floats[: 2 * padded(width)].view(2, -1)[:, :width]


class LoRAFactors(NamedTuple):
    """One adapter's weights for one part of a layer, in float32."""

    a: Tensor  # [rank, K]
    b: Tensor  # [N, rank]
    scale: float
    dora_vectors: Tensor | None  # [2, N]


@dataclass(frozen=True)
class SamplingRows:
    """The sampling parameters of each row of logits. Every tensor is [R]."""

    temperature: Tensor  # float32; a temperature of 0 means greedy sampling
    top_k: Tensor  # 0 disables top-k
    top_p: Tensor  # float32; 1 disables top-p
    min_p: Tensor  # float32; 0 disables min-p
    keys: Tensor  # int64; the seeds of the Gumbel noise, see gumbel.py
    all_greedy: bool  # the host knows this flag, so a backend can skip sampling work without a sync


@dataclass(frozen=True)
class PenaltyRows:
    """The rows of logits that have penalties. Every tensor but `history` is [P]."""

    rows: Tensor  # the logits rows to penalize, without repeats
    history: Tensor  # [slots, max_model_len]: each slot's prompt, then its output
    slots: Tensor
    prompt_lens: Tensor
    seq_lens: Tensor  # how much of the history precedes the token being sampled
    repetition: Tensor  # float32
    frequency: Tensor  # float32
    presence: Tensor  # float32
    max_seq_len: int
