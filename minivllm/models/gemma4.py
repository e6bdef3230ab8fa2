"""Gemma 4's text model, built from its config out of the layers in gemma4_layer.py.

Full-attention layers have larger heads than sliding ones, and may use one projection for keys and
values. In E2B and E4B the last layers read earlier layers' KV, and each layer has a small token
embedding of its own. 26B-A4B has experts beside each MLP.
"""

from __future__ import annotations

import functools
import re
from typing import Any

from torch import Tensor, nn

from minivllm.kernels.types import ExpertActivation, ForwardBatch, RoutingSpec
from minivllm.layers.attention import Attention
from minivllm.layers.linear import Embedding, Linear
from minivllm.layers.mlp import GatedMLP
from minivllm.layers.moe import MoEShape, SparseMLP
from minivllm.layers.norm import RMSNorm
from minivllm.layers.rotary import Rotary
from minivllm.models.gemma4_layer import Gemma4Attention, Gemma4Layer, Gemma4MoELayer
from minivllm.models.llama import LlamaForCausalLM, LlamaModel
from minivllm.models.shape import DecoderShape, activation, layer_windows, number, require, size
from minivllm.protocol.errors import ConfigError

_PLE = "hidden_size_per_layer_input"  # the width of the per-layer embeddings (PLE), or 0
_TOWERS = r"(model\.)?((vision|audio)_tower|embed_(vision|audio)|vision_embedder)\."


class Gemma4ForCausalLM(LlamaForCausalLM):
    """Also the text half of a checkpoint with towers. gemma4_vision.py adds the vision tower."""

    @staticmethod
    def read_shape(fields: dict[str, Any]) -> DecoderShape:
        # "vision" is for image tokens only; see worker/inputs/bidirectional.py.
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
            self.takes_prompt_embeds = False  # per-layer embeddings are looked up by token id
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
        if not self._ple_size:
            return super().run_layers(x, residual, batch)
        inputs = self._per_layer_inputs(x, batch)
        for index, layer in enumerate(self.stage.layers):
            x, residual = layer(x, residual, batch, inputs[:, index])
        return x, residual

    def _per_layer_inputs(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        """[T, layers, dim]: (x projected and normalized + embedding * sqrt(dim)) / sqrt(2)."""
        dim = self._ple_size
        projected = self.per_layer_model_projection(x).unflatten(1, (-1, dim))
        projected = self.per_layer_projection_norm(projected).flatten(1)
        embedded = self.embed_tokens_per_layer(batch.token_ids)
        total = self.kernels.scale_and_add(embedded, (dim / 2) ** 0.5, projected)
        return total.unflatten(1, (-1, dim))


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
