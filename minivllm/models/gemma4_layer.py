"""Gemma 4's decoder layer: Gemma 3's, with a norm on values and a learned scale on its output."""

from __future__ import annotations

from torch import Tensor, nn

from minivllm.kernels.reference import Kernels
from minivllm.kernels.types import AttentionSpec, ForwardBatch
from minivllm.layers.attention import Attention
from minivllm.layers.linear import Linear
from minivllm.layers.moe import SparseMLP
from minivllm.layers.norm import LayerScale, RMSNorm, UnweightedRMSNorm
from minivllm.layers.parallel import QKVLinear, RowParallelLinear
from minivllm.layers.rotary import Rotary
from minivllm.models.llama import make_norm
from minivllm.models.shape import DecoderShape


class Gemma4Layer(nn.Module):
    def __init__(
        self,
        shape: DecoderShape,
        kernels: Kernels,
        attention: nn.Module,
        mlp: nn.Module,
        ple_size: int,
    ) -> None:
        super().__init__()
        self.kernels, self.activation = kernels, shape.activation
        self.input_layernorm = make_norm(shape, kernels)
        self.self_attn = attention
        self.post_attention_layernorm = make_norm(shape, kernels)
        self.pre_feedforward_layernorm = make_norm(shape, kernels)
        self.mlp = mlp
        self.post_feedforward_layernorm = make_norm(shape, kernels)
        self.layer_scalar = LayerScale(kernels, shape.hidden_size)
        if ple_size:
            self.per_layer_input_gate = Linear(kernels, shape.hidden_size, ple_size, bias=False)
            self.per_layer_projection = Linear(kernels, ple_size, shape.hidden_size, bias=False)
            self.post_per_layer_input_norm = make_norm(shape, kernels)

    def forward(
        self,
        x: Tensor,
        residual: Tensor | None,
        batch: ForwardBatch,
        per_layer_input: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        x, residual = self.input_layernorm.add(x, residual)
        x = self.post_attention_layernorm(self.self_attn(x, batch))
        x, residual = self.feed_forward(x, residual)
        x = self.post_feedforward_layernorm(x)
        if per_layer_input is not None:
            kernels, gate = self.kernels, self.per_layer_input_gate(self._sum(x, residual))
            gated = kernels.activate(kernels.join(gate, per_layer_input), self.activation, True)
            update = self.post_per_layer_input_norm(self.per_layer_projection(gated))
            x = kernels.scale_and_add(update, 1, x)
        return self.layer_scalar(x, residual)

    def feed_forward(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        x, residual = self.pre_feedforward_layernorm.add(x, residual)
        return self.mlp(x), residual

    def _sum(self, x: Tensor, residual: Tensor) -> Tensor:
        total = self.kernels.allocate(x.shape, x.dtype)
        self.kernels.write_sum(total, x, residual)
        return total


class Gemma4MoELayer(Gemma4Layer):
    """The experts run beside the dense MLP. They and their router each have their own norm."""

    def __init__(
        self,
        shape: DecoderShape,
        kernels: Kernels,
        attention: nn.Module,
        mlp: nn.Module,
        ple_size: int,
        moe: SparseMLP,
    ) -> None:
        super().__init__(shape, kernels, attention, mlp, ple_size)
        self.post_feedforward_layernorm_1 = make_norm(shape, kernels)
        self.pre_feedforward_layernorm_2 = make_norm(shape, kernels)
        self.post_feedforward_layernorm_2 = make_norm(shape, kernels)
        # A module's first path names its weights, so these come before `moe`, which holds them too.
        width = shape.hidden_size
        norm = RMSNorm(kernels, width, shape.rms_norm_eps, scale=width**-0.5)
        self.router = nn.ModuleDict({"norm": norm, "proj": moe.gate})
        self.experts_gate_up, self.experts_down = moe.experts_gate_up, moe.experts_down
        self.moe = moe

    def feed_forward(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        stream = self._sum(x, residual)
        dense, residual = super().feed_forward(x, residual)
        dense = self.post_feedforward_layernorm_1(dense)
        routed = self.moe(self.pre_feedforward_layernorm_2(stream), self.router["norm"](stream))
        routed = self.post_feedforward_layernorm_2(routed)
        return self.kernels.scale_and_add(dense, 1, routed), residual


class Gemma4Attention(nn.Module):
    """`projections` is "qkv", "qk" if values come from k_proj, or "q" if the layer shares KV.

    A sharing layer has no cache. It is given the earlier layer's Attention, and calls that with
    queries alone.
    """

    def __init__(
        self,
        shape: DecoderShape,
        kernels: Kernels,
        window: int | None,
        projections: str,
        source: Attention | Rotary,
    ) -> None:
        super().__init__()
        self.head_dim = shape.head_dim
        width, heads, dim = shape.hidden_size, (shape.num_heads, shape.num_kv_heads), shape.head_dim
        bias = shape.attention_bias
        self.qkv_proj = QKVLinear(kernels, width, heads, dim, projections=projections, bias=bias)
        self.heads = self.qkv_proj.heads
        self.o_proj = RowParallelLinear(kernels, heads[0] * dim, width, dim, bias=bias)
        self.q_norm = make_norm(shape, kernels, dim)
        if isinstance(source, Rotary):
            self.k_norm = make_norm(shape, kernels, dim)
            self.v_norm = UnweightedRMSNorm(kernels, dim, shape.rms_norm_eps)
            spec = AttentionSpec(self.heads[0], self.heads[1], dim, 1.0, window)
            source = Attention(kernels, spec, source)
        self.attn = source

    def forward(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        q, *kv = self.qkv_proj(x).unflatten(1, (-1, self.head_dim)).split(self.heads, dim=1)
        k, v = (self.k_norm(kv[0]), self.v_norm(kv[-1])) if kv else (None, None)
        return self.o_proj(self.attn(self.q_norm(q), k, v, batch))
