"""Top-k routing for a mixture of experts. A program holds all the scores of a few tokens."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from minivllm.kernels.triton.op import cdiv, op, power_of_2
from minivllm.kernels.triton.pdl import pdl_trigger_and_wait, use_pdl


@op("ids", "weights")
def triton_route(
    ids: Tensor, weights: Tensor, logits: Tensor,
    logit_bias: Tensor | None, selection_bias: Tensor | None, expert_scales: Tensor | None,
    normalize: bool, is_sigmoid: bool, scale: float, num_groups: int, top_groups: int,
) -> None:  # fmt: skip
    """The arguments after `logits` are the fields of a RoutingSpec."""
    tokens, experts = logits.shape
    width = power_of_2(experts)
    rows = max(512 // width, 1)
    _route[(cdiv(tokens, rows),)](
        ids, weights, logits, logit_bias, selection_bias, expert_scales, tokens, experts,
        ids.shape[1], normalize, is_sigmoid, scale, num_groups, top_groups, rows, width,
        enable_fp_fusion=False, launch_pdl=use_pdl(ids),
    )  # fmt: skip


@triton.jit(do_not_specialize=["tokens"])
def _route(
    ids_ptr: tl.tensor, weights_ptr: tl.tensor, logits_ptr: tl.tensor, logit_bias_ptr: tl.tensor,
    selection_bias_ptr: tl.tensor, scales_ptr: tl.tensor, tokens: int, EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr, NORMALIZE: tl.constexpr, SIGMOID: tl.constexpr, SCALE: tl.constexpr,
    GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    pdl_trigger_and_wait()
    token = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    expert = tl.arange(0, WIDTH)[None, :]
    live = (token < tokens) & (expert < EXPERTS)
    logits = tl.load(logits_ptr + token * EXPERTS + expert, live, -float("inf"))
    if logit_bias_ptr is not None:
        logits += tl.load(logit_bias_ptr + expert, expert < EXPERTS, 0.0)
    keys = tl.where(logits == logits, logits, -float("inf"))  # CUDA graph padding may be NaN
    if SIGMOID:
        odds = 1 / (1 + tl.exp(-logits))
        scores = odds
    else:
        odds = tl.exp(logits - tl.max(keys, 1)[:, None])
        scores = odds / tl.sum(odds, 1)[:, None]

    if selection_bias_ptr is not None or GROUPS > 1:
        keys = scores
        if selection_bias_ptr is not None:
            keys += tl.load(selection_bias_ptr + expert, expert < EXPERTS, 0.0)
        keys = tl.where(live & (keys == keys), keys, -float("inf"))
    if GROUPS > 1:
        keys = _in_best_groups(keys, expert, EXPERTS // GROUPS, GROUPS, TOP_GROUPS)
    choice = tl.full((ROWS, WIDTH), TOP_K, tl.int32)  # TOP_K marks an expert as not chosen
    for i in range(TOP_K):
        choice = tl.where(expert == _best(keys, choice == TOP_K, expert)[1], i, choice)

    if NORMALIZE:
        odds = tl.where(choice < TOP_K, odds, 0.0)
        scores = odds / (tl.sum(odds, 1)[:, None] + 1e-20)  # sigmoids may all be 0
    if scales_ptr is not None:
        scores *= tl.load(scales_ptr + expert, expert < EXPERTS, 0.0)
    pair, chosen = token * TOP_K + choice, live & (choice < TOP_K)
    tl.store(ids_ptr + pair, expert, chosen)
    tl.store(weights_ptr + pair, scores * SCALE, chosen)


@triton.jit
def _in_best_groups(
    keys: tl.tensor, expert: tl.tensor, SIZE: tl.constexpr, GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The keys, with -inf outside each row's best groups."""
    group = expert // SIZE
    sums = tl.full(keys.shape, -float("inf"), tl.float32)  # each expert holds its group's sum
    for g in range(GROUPS):
        top, first = _best(keys, group == g, expert)
        second = tl.max(tl.where((group == g) & (expert != first), keys, -float("inf")), 1)
        sums = tl.where(group == g, top + second[:, None], sums)
    is_dropped = tl.full(keys.shape, 1, tl.int1)
    for _ in range(TOP_GROUPS):
        is_dropped &= group != _best(sums, is_dropped, expert)[1] // SIZE
    return tl.where(is_dropped, -float("inf"), keys)


@triton.jit
def _best(keys: tl.tensor, among: tl.tensor, expert: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Each row's largest key where `among` is set, and the first expert that has it."""
    top = tl.max(tl.where(among, keys, -float("inf")), 1)[:, None]
    return top, tl.min(tl.where(among & (keys == top), expert, keys.shape[1]), 1)[:, None]
