"""GPT-2: learned positions, LayerNorm, an ungated MLP, and matrices stored transposed."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from minivllm.kernels.reference import Kernels
from minivllm.kernels.types import AttentionSpec, ForwardBatch
from minivllm.layers.attention import Attention
from minivllm.layers.linear import Embedding, Linear
from minivllm.layers.norm import LayerNorm
from minivllm.layers.parallel import QKVLinear, RowParallelLinear
from minivllm.layers.rotary import Rotary
from minivllm.layers.stage import Stage
from minivllm.models.causal_lm import CausalLM
from minivllm.models.shape import (
    ModelShape,
    activation,
    number,
    require,
    require_causal,
    size,
    split_heads,
)


class GPT2LMHeadModel(CausalLM):
    stage: Stage

    def __init__(self, fields: dict[str, Any], kernels: Kernels) -> None:
        super().__init__()
        require(fields, "add_cross_attention", False)
        require_causal(fields)
        self.kernels = kernels
        width, heads = split_heads(fields, "hidden_size", "num_attention_heads")
        windows = (None,) * size(fields, "num_hidden_layers")
        inner = size(fields, "n_inner", 4 * width)
        self.shape = shape = ModelShape(size(fields, "vocab_size"), width, inner, windows)
        no_rotary = Rotary(kernels.device, width // heads, None)
        blocks = (GPT2Block(fields, shape, kernels, no_rotary, i) for i in range(len(windows)))
        self.transformer = parts = nn.Module()
        parts.wte = Embedding(kernels, shape.vocab_size, width)
        self.max_positions = size(fields, "max_position_embeddings")
        parts.wpe = Embedding(kernels, self.max_positions, width)
        parts.h = nn.ModuleList(blocks)
        self.stage = Stage(kernels, parts.h, width)
        parts.ln_f = LayerNorm(kernels, width, number(fields, "layer_norm_epsilon", 1e-5))
        is_tied = fields.get("tie_word_embeddings", True)
        self.lm_head = parts.wte if is_tied else Embedding(kernels, shape.vocab_size, width)
        self.tied_weights = {"lm_head.weight": "transformer.wte.weight"} if is_tied else {}

    def forward(self, batch: ForwardBatch) -> Tensor:
        parts: Any = self.transformer
        if self.stage.is_first:
            x = parts.wte(batch.token_ids) if batch.embeds is None else batch.embeds
            x, residual = self.kernels.scale_and_add(x, 1, parts.wpe(batch.positions)), None
        else:
            x, residual = self.stage.resume(batch)
        for block in self.stage.layers:
            x, residual = block(x, residual, batch)
        return self.stage.output(*parts.ln_f.add(x, residual))

    def embed_input_ids(self, token_ids: Tensor) -> Tensor:
        return self.get_submodule("transformer.wte")(token_ids)

    def compute_logits(self, hidden: Tensor) -> Tensor:
        return self.lm_head.logits(hidden)

    def own_name(self, stored: str) -> str | None:
        if stored.endswith((".attn.bias", ".attn.masked_bias")):  # skip the stored causal mask
            return None
        return stored if stored.startswith(("transformer.", "lm_head")) else f"transformer.{stored}"


class GPT2Block(nn.Module):
    def __init__(
        self,
        fields: dict[str, Any],
        shape: ModelShape,
        kernels: Kernels,
        no_rotary: Rotary,
        index: int,
    ) -> None:
        super().__init__()
        width, inner, dim = shape.hidden_size, shape.intermediate_size, no_rotary.head_dim
        scale = dim**-0.5 if fields.get("scale_attn_weights", True) else 1
        if fields.get("scale_attn_by_inverse_layer_idx"):
            scale /= index + 1
        eps = number(fields, "layer_norm_epsilon", 1e-5)
        conv1d: dict[str, Any] = {"bias": True, "transposed": True}
        self.kernels = kernels
        self.activation = activation(fields, "activation_function", "gelu_new")
        self.ln_1, self.ln_2 = LayerNorm(kernels, width, eps), LayerNorm(kernels, width, eps)
        qkv = QKVLinear(kernels, width, (width // dim,) * 2, dim, stored_fused=True, **conv1d)
        out = RowParallelLinear(kernels, width, width, dim, **conv1d)
        self.attn = nn.ModuleDict({"c_attn": qkv, "c_proj": out})
        up = Linear(kernels, width, inner, rows=[kernels.ranks.share(inner)], **conv1d)
        down = RowParallelLinear(kernels, inner, width, **conv1d)
        self.mlp = nn.ModuleDict({"c_fc": up, "c_proj": down})
        spec = AttentionSpec(qkv.heads[0], qkv.heads[1], dim, scale)
        self.paged = Attention(kernels, spec, no_rotary)

    def forward(
        self, x: Tensor, residual: Tensor | None, batch: ForwardBatch
    ) -> tuple[Tensor, Tensor]:
        x, residual = self.ln_1.add(x, residual)
        q, k, v = self.attn["c_attn"](x).unflatten(1, (3, self.paged.spec.num_heads, -1)).unbind(1)
        x, residual = self.ln_2.add(self.attn["c_proj"](self.paged(q, k, v, batch)), residual)
        x = self.kernels.activate(self.mlp["c_fc"](x), self.activation)
        return self.mlp["c_proj"](x), residual
