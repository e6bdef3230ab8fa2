"""Gemma 4's text model: Gemma 3's layer, with a norm on values and a learned scale on its output.

Full-attention layers have larger heads than sliding ones, and may use one projection for keys and
values. In E2B and E4B the last layers read earlier layers' KV, and each layer has a small token
embedding of its own. 26B-A4B has experts beside each MLP.
"""

from __future__ import annotations

import functools
import re
from typing import Any

from torch import Tensor, nn

from minivllm.kernels.reference import Kernels
from minivllm.kernels.types import AttentionSpec, ExpertActivation, ForwardBatch, RoutingSpec
from minivllm.layers.attention import Attention
from minivllm.layers.linear import Embedding, Linear
from minivllm.layers.mlp import GatedMLP
from minivllm.layers.moe import MoEShape, SparseMLP
from minivllm.layers.norm import LayerScale, RMSNorm, UnweightedRMSNorm
from minivllm.layers.parallel import QKVLinear, RowParallelLinear
from minivllm.layers.rotary import Rotary
from minivllm.models.causal_lm import CausalLM
from minivllm.models.llama import LlamaForCausalLM, LlamaModel, make_norm
from minivllm.models.shape import DecoderShape, activation, layer_windows, number, require, size
from minivllm.protocol.errors import ConfigError

SharedKV = dict[int | None, tuple[Tensor, Tensor]]  # window -> the latest such layer's k and v
_PLE = "hidden_size_per_layer_input"  # the width of the per-layer embeddings (PLE), or 0
_TOWERS = r"(model\.)?((vision|audio)_tower|embed_(vision|audio)|vision_embedder)\."


class Gemma4ForCausalLM(LlamaForCausalLM):
    """Also the text half of a checkpoint that was saved with its vision and audio towers."""

    def __new__(cls, fields: dict[str, Any], kernels: Kernels) -> Gemma4ForCausalLM:
        return super().__new__(Gemma4WithPerLayerEmbeddings if fields.get(_PLE) else cls)

    @staticmethod
    def read_shape(fields: dict[str, Any]) -> DecoderShape:
        # "vision" is for image tokens only.
        require(fields, "use_bidirectional_attention", False, "vision")
        if "sliding_rope_parameters" not in fields:
            raise ConfigError(
                "The model's rope_parameters must have an entry for sliding_attention and one for "
                "full_attention. Fix config.json."
            )
        for rope in fields["rope_parameters"], fields["sliding_rope_parameters"]:
            if rope["rope_type"] != "proportional":
                require(rope, "partial_rotary_factor", 1)
        windows = layer_windows(fields, lambda index: (index + 1) % 6 > 0)
        return DecoderShape.read(
            fields | {"use_bidirectional_attention": False},
            partial_rotary=True,
            activation=activation(fields, "hidden_activation", "gelu_pytorch_tanh"),
            windows=(*windows[:-1], None),  # transformers never gives the last layer a window
            sliding_rope_parameters=fields["sliding_rope_parameters"],
            embedding_scale=size(fields, "hidden_size") ** 0.5,
            logit_cap=number(fields, "final_logit_softcapping", 0) or None,
        )

    def make_model(self, fields: dict[str, Any]) -> LlamaModel:
        shape, kernels = self.shape, self.kernels
        self._first_sharing = _first_sharing_layer(fields, shape)
        self._ple_size = size(fields, _PLE) if fields.get(_PLE) else 0
        if kernels.ranks.pp_size > 1 and (self._ple_size or fields.get("num_kv_shared_layers")):
            raise ConfigError(
                "This model has per-layer embeddings or shared KV, which are not passed between "
                "pipeline stages, so --pipeline-parallel-size must be 1. Use "
                "--tensor-parallel-size or --data-parallel-size."
            )
        self._latest: dict[int | None, Attention] = {}  # by window
        self._rotary = functools.cache(lambda like, dim: Rotary(like.device, dim, like.settings))
        model = Gemma4Model(shape, kernels, functools.partial(self.make_layer, fields))
        if self._ple_size:
            model.add_per_layer_embeddings(shape, _ple_vocab_size(fields), self._ple_size)
        return model

    def make_layer(self, fields: dict[str, Any], index: int, rotary: Rotary) -> nn.Module:
        shape, kernels = _layer_shape(fields, self.shape, index), self.kernels
        window, inner = shape.windows[index], shape.intermediate_size
        if index >= self._first_sharing:
            source = self._latest[window]
            if shape.head_dim != source.spec.head_dim:
                raise ConfigError(
                    f"Layer {index} shares KV with a layer of another head_dim. Fix "
                    "per_layer_config in config.json."
                )
            attention = Gemma4Attention(shape, kernels, window, "q", source)
            inner *= 2 if fields.get("use_double_wide_mlp") else 1
        else:
            projections = "qk" if fields.get("attention_k_eq_v") and not window else "qkv"
            rotary = self._rotary(rotary, shape.head_dim)
            attention = Gemma4Attention(shape, kernels, window, projections, rotary)
            self._latest[window] = attention.attn
        mlp = GatedMLP(kernels, shape.hidden_size, inner, bias=False, activation=shape.activation)
        if not fields.get("enable_moe_block"):
            return Gemma4Layer(shape, kernels, attention, mlp, self._ple_size)
        moe = SparseMLP(kernels, _moe_shape(fields, shape))
        return Gemma4MoELayer(shape, kernels, attention, mlp, self._ple_size, moe)

    def own_name(self, stored: str) -> str | None:
        if re.match(_TOWERS, stored):
            return None
        name = re.sub(r"^(model\.language_model|language_model\.model)\.", "model.", stored)
        name = name.replace(".router.scale", ".router.norm.weight")
        name = name.replace(".router.per_expert_scale", ".router.proj.per_expert_scale")
        # Checkpoints may hold key and value weights for sharing layers, which never use them.
        unused = re.match(r"model\.layers\.(\d+)\.self_attn\.[kv]_(proj|norm)\.", name)
        return None if unused and int(unused[1]) >= self._first_sharing else name


class Gemma4WithPerLayerEmbeddings(Gemma4ForCausalLM):
    """Those are looked up by token id, so the runner must refuse --enable-prompt-embeds."""

    embed_input_ids = CausalLM.embed_input_ids


class Gemma4Model(LlamaModel):
    _ple_size = 0

    def add_per_layer_embeddings(self, shape: DecoderShape, vocab_size: int, dim: int) -> None:
        kernels, hidden, width = self.kernels, shape.hidden_size, len(self.layers) * dim
        self._ple_size = dim
        self.embed_tokens_per_layer = Embedding(kernels, vocab_size, width)
        self.per_layer_model_projection = Linear(kernels, hidden, width, bias=False)
        # The projection is scaled by hidden ** -0.5, which to a norm is the same as a larger eps.
        eps = shape.rms_norm_eps * hidden
        self.per_layer_projection_norm = RMSNorm(kernels, dim, eps, scale=0.5**0.5)

    def run_layers(
        self, x: Tensor, residual: Tensor | None, batch: ForwardBatch
    ) -> tuple[Tensor, Tensor | None]:
        shared: SharedKV = {}
        inputs = self._per_layer_inputs(x, batch) if self._ple_size else None
        for index, layer in enumerate(self.stage.layers):
            own = None if inputs is None else inputs[:, index]
            x, residual = layer(x, residual, batch, shared, own)
        return x, residual

    def _per_layer_inputs(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        """[T, layers, dim]: (x projected and normalized + embedding * sqrt(dim)) / sqrt(2)."""
        dim = self._ple_size
        projected = self.per_layer_model_projection(x).unflatten(1, (-1, dim))
        projected = self.per_layer_projection_norm(projected).flatten(1)
        embedded = self.embed_tokens_per_layer(batch.token_ids)
        total = self.kernels.scale_and_add(embedded, (dim / 2) ** 0.5, projected)
        return total.unflatten(1, (-1, dim))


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
        shared: SharedKV,
        per_layer_input: Tensor | None,
    ) -> tuple[Tensor, None]:
        """The layer scalar scales the whole stream, so the output has no separate residual."""
        x, residual = self.input_layernorm.add(x, residual)
        x = self.post_attention_layernorm(self.self_attn(x, batch, shared))
        x, residual = self.feed_forward(x, residual)
        x = self.post_feedforward_layernorm(x)
        if per_layer_input is not None:
            kernels, gate = self.kernels, self.per_layer_input_gate(self._sum(x, residual))
            gated = kernels.activate(kernels.join(gate, per_layer_input), self.activation, True)
            update = self.post_per_layer_input_norm(self.per_layer_projection(gated))
            x = kernels.scale_and_add(update, 1, x)
        return self.layer_scalar(x, residual), None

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

    A sharing layer has no cache. It is given the earlier layer's Attention, and calls that with its
    own queries. The kernel that rotates them also writes the same KV again, which changes nothing.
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
        self.window, self.head_dim = window, shape.head_dim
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

    def forward(self, x: Tensor, batch: ForwardBatch, shared: SharedKV) -> Tensor:
        q, *kv = self.qkv_proj(x).unflatten(1, (-1, self.head_dim)).split(self.heads, dim=1)
        if kv:
            shared[self.window] = self.k_norm(kv[0]), self.v_norm(kv[-1])
        return self.o_proj(self.attn(self.q_norm(q), *shared[self.window], batch))


def _layer_shape(fields: dict[str, Any], shape: DecoderShape, index: int) -> DecoderShape:
    """With the layer's own heads. transformers now saves those under per_layer_config."""
    own: dict[str, Any] = {}
    if (layers := fields.get("per_layer_config")) is not None:
        allowed = {"head_dim", "num_key_value_heads"}
        if not isinstance(layers, dict) or not all(
            str(i).isdecimal() and isinstance(each, dict) and each.keys() <= allowed
            for i, each in layers.items()
        ):
            raise ConfigError(
                "The model's per_layer_config may give only a layer's head_dim and "
                f"num_key_value_heads, got {layers}."
            )
        own = {int(i): each for i, each in layers.items()}.get(index, {})
    elif not shape.windows[index]:
        own["head_dim"] = size(fields, "global_head_dim", 512)
        if fields.get("attention_k_eq_v"):
            count = size(fields, "num_global_key_value_heads", shape.num_kv_heads)
            own["num_key_value_heads"] = count
    return Gemma4ForCausalLM.read_shape(fields | own)


def _moe_shape(fields: dict[str, Any], shape: DecoderShape) -> MoEShape:
    return MoEShape(
        shape.hidden_size,
        size(fields, "moe_intermediate_size"),
        size(fields, "num_experts"),
        RoutingSpec(size(fields, "top_k_experts"), normalize=True),
        router_vectors=("per_expert_scale",),
        activation=ExpertActivation(shape.activation),
    )


def _first_sharing_layer(fields: dict[str, Any], shape: DecoderShape) -> int:
    name, windows = "num_kv_shared_layers", shape.windows
    first = len(windows) - (size(fields, name) if fields.get(name) else 0)
    if first < 1 or set(windows[:first]) != set(windows):
        raise ConfigError(
            f"The model's {name} is {fields[name]} of {len(windows)} layers, which leaves a "
            "sharing layer with no earlier layer of its type to read from. Fix config.json."
        )
    return first


def _ple_vocab_size(fields: dict[str, Any]) -> int:
    rows = size(fields, "vocab_size_per_layer_input", 262_144)
    if rows < fields["vocab_size"]:
        raise ConfigError(
            f"The model's vocab_size_per_layer_input ({rows}) is less than its vocab_size "
            f"({fields['vocab_size']}), so some tokens have no embedding. Fix config.json."
        )
    return rows
