"""What the kernels take, beyond plain tensors.

In shapes, T is the tokens of all requests in a step, S the requests, G the KV groups, R the rows
of logits, V the vocabulary and D the head size. Indices are int32 unless marked.
"""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class SharedPrefixes:
    """P groups of requests, each of which may read its first keys once. It is only a hint.

    A padding group has no tokens and a length of 0.
    """

    tokens: Tensor  # places among the T; group p has tokens[query_start[p]:query_start[p + 1]]
    query_start: Tensor  # [P + 1]
    lengths: Tensor  # [P]; whole blocks, all before the step's own tokens
    slots: Tensor  # [P]; of any member
    rest_lens: Tensor  # [S]; seq_lens, less the prefix
    rest_starts: Tensor  # [S]; where the blocks after the prefix begin, in the flattened table


@dataclass(frozen=True)
class ForwardBatch:
    """One step's requests, laid end to end.

    A graph may pad it. A padding token has slot_mapping -1 and belongs to no request, and its
    outputs are undefined. A padding request has no tokens (query_start repeats) and seq_lens 0.
    """

    token_ids: Tensor  # [T]
    positions: Tensor  # [T]
    query_start: Tensor  # [S + 1]; request s has the tokens query_start[s]:query_start[s + 1]
    seq_lens: Tensor  # [S]; with this step's tokens, which are the last ones
    slots: Tensor  # [S]; each request's row of the block tables
    block_tables: Tensor  # [G, slots, blocks]; entries that no query can see hold anything
    slot_mapping: Tensor  # [G, T]; where each token's KV goes: block * block_size + offset
    max_query_len: int  # no request has more tokens in this step; 1 is a pure decode
    embeds: Tensor | None = None  # [T, hidden], in place of those of the token ids
    prefixes: SharedPrefixes | None = None  # for causal layers with no window
    stream: Tensor | None = None  # float32 [T, hidden], from the stage before; it is overwritten


@dataclass(frozen=True)
class AttentionSpec:
    """The arithmetic of one attention layer."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    scale: float
    window: int | None = None  # a token sees itself and the window - 1 before it
    soft_cap: float | None = None  # scores become cap * tanh(score / cap)
    # If not, each query sees all of its request's seq_lens keys, which may be fewer than the
    # queries. With no keys its output is undefined.
    is_causal: bool = True

    def __post_init__(self) -> None:
        assert self.is_causal or not self.window, "a window looks back from the query's position"


@dataclass(frozen=True)
class KVCache:
    """One layer's keys and values. Places not yet written may hold anything, even NaN."""

    data: Tensor  # [blocks, *Kernels.kv_block_shape(...)]
    block_size: int
    group: int  # which block table and slot mapping it follows


ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "relu")

# For --quantization on the C++ kernels: the bits of the layers' weights, and of the matrices with a
# row per token. Those keep 8, since their errors go straight into the logits.
QUANTIZATIONS = {"int8": (8, 8), "int4": (4, 8)}
BYTES_PER_WEIGHT = {8: 1.01, 4: 0.575}  # with the scales


@dataclass(frozen=True)
class Scheme:
    """How a matrix is quantized, whatever the checkpoint's format. See quantized.py."""

    code: str  # "int4" (0 to 15), "int8" (signed) or "fp8" (e4m3)
    group: int = 0  # weights in a row that share a scale: 32, 64 or 128, or 0 for all of them
    is_ordered: bool = False  # the columns are in an order of their own
    rounds_inputs: bool = False  # inputs may be rounded to the weights' code, where that is faster

    @property
    def bits(self) -> int:
        return 4 if self.code == "int4" else 8


@dataclass(frozen=True)
class Matrix:
    """A weight matrix [out_features, in_features], in the layout that its back end chose."""

    data: Tensor
    out_features: int
    in_features: int
    bits: int = 0  # of weights that the C++ kernels round themselves
    scheme: Scheme | None = None  # with neither, the weights are floats in the model's type


@dataclass(frozen=True)
class Routing:
    """The experts that each token goes to, likeliest first."""

    # [T, top_k]. `route` gives distinct ones in range, even if the scores were NaN. `experts`
    # also takes -1, for one that another rank holds.
    ids: Tensor
    weights: Tensor  # [T, top_k], float32
    num_experts: int


# For each of a mixture's two matrices, None or [experts, in_features]: the input that each column
# of an expert's weights multiplies.
Orders = tuple[Tensor | None, Tensor | None]


@dataclass(frozen=True)
class LoRALayer:
    """One linear layer's share of the adapters' slots. Each part of its output has its own A, B."""

    data: Tensor  # [adapter slots, elements], laid out as protocol/lora.py says
    first_entry: int  # of its parts, in a slot's table
    depth: int  # K
    widths: list[int]  # of the parts
    bounds: Tensor  # [parts + 1]: 0 and the running sums of the widths
    max_rank: int
    # [tiles, 2 + TILE_TOKENS]: an adapter slot, a count, and that many tokens in ascending order.
    # Empty tiles come last, and there is at least one. Tokens beyond the input are passed over.
    tiles: Tensor


@dataclass(frozen=True)
class SamplingRows:
    """How to draw from each row of logits. Every tensor is [R]."""

    temperature: Tensor  # float32; 0 is greedy
    top_k: Tensor  # 0 is off
    top_p: Tensor  # float32; 1 is off
    min_p: Tensor  # float32; 0 is off
    keys: Tensor  # int64; see noise.py
    all_greedy: bool  # known on the host, so that a back end can skip work without waiting


@dataclass(frozen=True)
class PenaltyRows:
    """The rows of logits that have penalties. Every tensor but `history` is [P]."""

    rows: Tensor  # of the logits, each at most once
    history: Tensor  # [slots, max_model_len]: each slot's prompt, then its output
    slots: Tensor
    prompt_lens: Tensor
    seq_lens: Tensor  # how much of the history precedes the token being drawn
    repetition: Tensor  # float32
    frequency: Tensor  # float32
    presence: Tensor  # float32
    max_seq_len: int
