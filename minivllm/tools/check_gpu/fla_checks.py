"""The stage `fla`: flash-linear-attention's gated delta rule on prompts, beside Triton's."""

from __future__ import annotations

import functools
from dataclasses import replace

import torch
from torch import Tensor

from minivllm.kernels.reference import Kernels
from minivllm.kernels.triton.chunked_delta_rule import MOST_REQUESTS
from minivllm.kernels.types import DeltaRuleSpec, ForwardBatch, StateCache
from minivllm.tools.check_gpu.checkpoint import Checkpoint
from minivllm.tools.check_gpu.kernel_checks import compare
from minivllm.tools.check_gpu.library import Library
from minivllm.tools.check_gpu.paged import paged_batch
from minivllm.tools.check_gpu.report import Row
from minivllm.tools.check_gpu.stage import Skip, StageContext

FLA = Library(
    "gdn_prefill_backend",
    "fla",
    "fla.ops.gated_delta_rule.chunk_gated_delta_rule",
    {"chunked_delta_rule.LEAST_TOKENS": 2},  # decodes stay on Triton
)


def check_fla(stage: StageContext) -> None:
    if not FLA.loads(stage):
        return
    if stage.is_simulated:
        with stage.row(f"{FLA}: runs"):
            raise Skip("needs a GPU, on which it times its kernels to tune them")
        return
    check_delta_rule(stage)


def check_delta_rule(stage: StageContext) -> None:
    plan = stage.plan
    steps = {f"a prompt of {tokens:,}": [tokens] for tokens in plan.library_tokens if tokens > 1}
    length, decodes = plan.prefills[0], plan.batches[1]
    steps[f"a prompt of {length:,} among {decodes} decodes"] = [1, length] + [1] * (decodes - 1)
    many = min(MOST_REQUESTS, plan.batches[-1])
    steps[f"{many} prompts of {length:,}"] = [length] * many
    FLA.sweep(stage, functools.partial(DeltaRuleLayer, stage), steps)
    FLA.check_model(stage, "Qwen3.5", lambda: Checkpoint(stage, plan.delta_net))


class DeltaRuleLayer:
    """One recurrent layer of Qwen3.5. A step's size is the list of its requests' new tokens."""

    def __init__(self, stage: StageContext, kernels: Kernels) -> None:
        self._stage, self._kernels, model = stage, kernels, stage.plan.delta_net
        names = "num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim"
        key_heads, heads, key_dim, value_dim = (model[f"linear_{name}"] for name in names)
        # Some heads remember hundreds of tokens, so a state that is lost between chunks shows.
        a_log = torch.linspace(-7, 0, heads, device=kernels.device)
        self._spec = DeltaRuleSpec(key_heads, heads, key_dim, value_dim, a_log, a_log.cos())

    def _inputs(self, new: list[int]) -> tuple[Tensor, Tensor, Tensor, StateCache, ForwardBatch]:
        """Every other request goes on from a state. The rest begin, in slots that hold NaN."""
        torch.manual_seed(sum(new))
        spec, device, heads = self._spec, self._kernels.device, self._spec.num_value_heads
        contexts = [count + 7 * (index % 2) for index, count in enumerate(new, 1)]
        batch, _ = paged_batch(contexts, new, 16, max(contexts), device)
        widths = [spec.qkv_width, heads, heads]
        tokens = torch.randn(sum(new), sum(widths), device=device).to(self._kernels.dtype)
        state = torch.randn(len(new), *spec.state_dims, device=device)
        state[1::2] = torch.nan
        log, no_drafts = tokens.new_zeros(len(new), 1, sum(widths)), torch.zeros_like(batch.slots)
        qkv, b, a = tokens.split(widths, 1)
        return qkv, b, a, StateCache(log[:, :0], state, log, no_drafts, no_drafts), batch

    def launch(self, new: list[int]) -> object:
        return self._kernels.gated_delta_rule(*self._inputs(new), self._spec)

    def check(self, row: Row, new: list[int]) -> None:
        qkv, b, a, cache, batch = self._inputs(new)
        reference = Kernels(self._kernels.device, torch.float32)
        exact = replace(cache, state=cache.state.clone())
        expected = reference.gated_delta_rule(qkv.float(), b, a, exact, batch, self._spec)
        actual = self._kernels.gated_delta_rule(qkv, b, a, cache, batch, self._spec)
        compare(row, "the outputs", actual.flatten(1), expected.flatten(1))
        compare(row, "the states", cache.state.flatten(2), exact.state.flatten(2), actual.dtype)

    def measure(self, row: Row, new: list[int]) -> None:
        inputs = self._inputs(new)
        seconds = self._stage.seconds(lambda: self._kernels.gated_delta_rule(*inputs, self._spec))
        row.value, row.unit = sum(new) / seconds, "tokens/s"
        row.details["microseconds"] = 1e6 * seconds
