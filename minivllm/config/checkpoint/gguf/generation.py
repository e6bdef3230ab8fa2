"""What a GGUF file keeps of generation_config.json: sampling defaults, and where a reply ends."""

from __future__ import annotations

from minivllm.config.checkpoint.gguf.metadata import Metadata
from minivllm.config.checkpoint.hf_fields import Fields

_SAMPLING = {"temperature": "temp", "repetition_penalty": "penalty_repeat"}
_SAMPLING |= {name: name for name in ("top_k", "top_p", "min_p")}
# The converter drops a model's list of EOS ids, so llama.cpp too knows the others by their text.
_END_TOKENS = (
    *("<|endoftext|>", "<|im_end|>", "<|end|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>"),
    *("<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>", "<end_of_utterance>"),
    *("<|return|>", "<|call|>", "[EOS]", "[EOT]"),
)


def generation_config(metadata: Metadata) -> Fields:
    header, added = metadata.header, metadata.added_tokens
    ends = {token: added[token] for token in _END_TOKENS if token in added}
    if "<|return|>" in ends:  # in Harmony, <|end|> closes one of a reply's several messages
        ends.pop("<|end|>", None)
    ids = [header.get(f"tokenizer.ggml.{kind}_token_id") for kind in ("eos", "eot", "eom")]
    defaults = {name: header.get(f"general.sampling.{key}") for name, key in _SAMPLING.items()}
    return defaults | {"eos_token_id": [i for i in (*ids, *ends.values()) if i is not None]}
