"""DecoderShape: the checked fields of config.json that decoder architectures have in common."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from minivllm.protocol.errors import ConfigError


@dataclass(frozen=True)
class DecoderShape:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    windows: tuple[int | None, ...]  # per layer; None is full attention
    rms_norm_eps: float
    rope_parameters: dict[str, Any]
    attention_bias: bool
    mlp_bias: bool
    qk_norm: bool
    tie_word_embeddings: bool

    @classmethod
    def read(cls, fields: dict[str, Any], **own: Any) -> DecoderShape:
        """`own` holds what the architecture decides for itself. Defaults are transformers'."""
        require(fields, "hidden_act", "silu", "swish")
        require(fields, "rope_interleaved", False)
        require(fields, "is_causal", True)
        hidden_size, num_heads = size(fields, "hidden_size"), size(fields, "num_attention_heads")
        num_kv_heads = size(fields, "num_key_value_heads", num_heads)
        if num_heads % num_kv_heads:
            raise ConfigError(
                f"The model's num_attention_heads ({num_heads}) must be a multiple of its "
                f"num_key_value_heads ({num_kv_heads}). Mend config.json."
            )
        eps = fields.get("rms_norm_eps", 1e-6)
        if not isinstance(eps, int | float) or eps < 0:
            raise ConfigError(f"The model's rms_norm_eps cannot be {eps!r}. Mend config.json.")
        common: dict[str, Any] = {
            "vocab_size": size(fields, "vocab_size"),
            "hidden_size": hidden_size,
            "intermediate_size": size(fields, "intermediate_size"),
            "num_heads": num_heads,
            "num_kv_heads": num_kv_heads,
            "head_dim": size(fields, "head_dim", hidden_size // num_heads),
            "windows": (None,) * size(fields, "num_hidden_layers"),
            "rms_norm_eps": float(eps),
            "rope_parameters": fields["rope_parameters"],
            "attention_bias": bool(fields.get("attention_bias")),
            "mlp_bias": bool(fields.get("mlp_bias")),
            "qk_norm": False,
            "tie_word_embeddings": bool(fields.get("tie_word_embeddings")),
        }
        return cls(**common | own)


def size(fields: dict[str, Any], name: str, default: int | None = None) -> int:
    value = default if fields.get(name) is None else fields[name]
    if not isinstance(value, int) or value < 1:
        raise ConfigError(
            f"The model's {name} must be a positive integer, got {value!r}. Mend config.json."
        )
    return value


def require(fields: dict[str, Any], name: str, *supported: Any) -> None:
    """Refuse a setting that changes the arithmetic in a way that we do not implement."""
    if fields.get(name) is not None and fields[name] not in supported:
        raise ConfigError(
            f"The model's {name} is {fields[name]!r}, which is not supported. "
            f"This architecture runs with {supported[0]!r}."
        )
