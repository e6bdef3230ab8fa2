"""Multi-token prediction (MTP): a draft head of one layer, trained and stored with its model.

It shares the model's embedding and LM head. spec_decode/head.py says how it is run.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from minivllm.kernels.reference import Kernels
from minivllm.kernels.types import ForwardBatch
from minivllm.layers.linear import Linear
from minivllm.layers.rotary import Rotary
from minivllm.models.causal_lm import CausalLM
from minivllm.models.llama import make_norm
from minivllm.models.shape import DecoderShape, require

# An appended head's tensors, under their names in `MTPHead.mtp`. None: a copy of the model's.
_APPENDED_NAMES = {
    "enorm": "pre_fc_norm_embedding",
    "hnorm": "pre_fc_norm_hidden",
    "eh_proj": "fc",
    "shared_head.norm": "norm",
    "shared_head.head": None,
    "embed_tokens": None,
}


class MTPHead(CausalLM):
    """A family's subclass reads the shape, and makes the layer as its own model would."""

    shape: DecoderShape
    target_embedding: Callable[[Tensor], Tensor]
    target_logits: Callable[[Tensor], Tensor]
    read_shape: Callable[[dict[str, Any]], DecoderShape]

    def __init__(self, fields: dict[str, Any], kernels: Kernels) -> None:
        super().__init__()
        require(fields, "mtp_use_dedicated_embeddings", False)
        self.shape = shape = self.read_shape(fields)
        self.kernels, self.tied_weights = kernels, {}
        self.mtp: Any = nn.Module()
        self.mtp.pre_fc_norm_embedding = make_norm(shape, kernels)
        self.mtp.pre_fc_norm_hidden = make_norm(shape, kernels)
        self.mtp.fc = Linear(kernels, 2 * shape.hidden_size, shape.hidden_size, bias=False)
        rotary = Rotary(kernels.device, shape.head_dim, shape.rope_parameters)
        self.mtp.layers = nn.ModuleList([self.make_layer(fields, rotary)])
        self.mtp.norm = make_norm(shape, kernels)

    def make_layer(self, fields: dict[str, Any], rotary: Rotary) -> nn.Module:
        raise NotImplementedError

    def project(self, hidden: Tensor) -> Tensor:
        """The head's states are the model's final hidden states, after their norm."""
        return hidden

    def write_kv(self, batch: ForwardBatch, states: Tensor) -> None:
        layer = self.mtp.layers[0]
        layer.self_attn.write_kv(layer.input_layernorm(self._with_tokens(states, batch)), batch)

    def forward(self, batch: ForwardBatch, states: Tensor) -> Tensor:  # type: ignore[override]
        """Overwrites the states with those of the next positions."""
        x, residual = self.mtp.layers[0](self._with_tokens(states, batch), None, batch)
        hidden = self.mtp.norm.add(x, residual)[0]
        self.kernels.write_sum(states, hidden)
        return hidden

    def compute_logits(self, hidden: Tensor) -> Tensor:
        return self.target_logits(hidden)

    def _with_tokens(self, states: Tensor, batch: ForwardBatch) -> Tensor:
        tokens = self.mtp.pre_fc_norm_embedding(self.target_embedding(batch.token_ids))
        return self.mtp.fc(self.kernels.join(tokens, self.mtp.pre_fc_norm_hidden(states)))

    def own_name(self, stored: str) -> str | None:
        return stored if stored.startswith("mtp.") else None


class AppendedMTPHead(MTPHead):
    """A head that is stored as one more layer of its model, as DeepSeek-V3's and GLM's are."""

    def own_name(self, stored: str) -> str | None:
        if without_mtp_layer(stored, self.shape) is not None:
            return None
        name = stored.split(".", 3)[3]
        for theirs, own in _APPENDED_NAMES.items():
            if name.startswith(theirs):
                return own and f"mtp.{own}{name.removeprefix(theirs)}"
        return f"mtp.layers.0.{name}"


def without_mtp_layer(stored: str, shape: DecoderShape) -> str | None:
    """`own_name` for a model whose checkpoint may hold an AppendedMTPHead."""
    return None if stored.startswith(f"model.layers.{len(shape.windows)}.") else stored
