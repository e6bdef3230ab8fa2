"""What a GGUF file keeps of generation_config.json: sampling defaults, EOS and suppressed ids."""

from __future__ import annotations

from minivllm.config.checkpoint.gguf.metadata import Metadata
from minivllm.config.checkpoint.gguf.tokens import END_TOKENS
from minivllm.config.checkpoint.hf_fields import Fields

_SAMPLING = {"temperature": "temp", "repetition_penalty": "penalty_repeat"}
_SAMPLING |= {name: name for name in ("top_k", "top_p", "min_p")}


def generation_config(metadata: Metadata) -> Fields:
    header, added = metadata.header, metadata.added_tokens
    ends = {token: added[token] for token in END_TOKENS if token in added}
    if "<|return|>" in ends:  # in Harmony, <|end|> closes one of a reply's several messages
        ends.pop("<|end|>", None)
    ids = [header.get(f"tokenizer.ggml.{kind}_token_id") for kind in ("eos", "eot", "eom")]
    defaults = {name: header.get(f"general.sampling.{key}") for name, key in _SAMPLING.items()}
    defaults["suppress_tokens"] = header.get("tokenizer.ggml.suppress_tokens")
    return defaults | {"eos_token_id": [i for i in (*ids, *ends.values()) if i is not None]}
