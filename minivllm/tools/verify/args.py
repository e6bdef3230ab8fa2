"""The flags of `minivllm verify` that are not the engine's."""

from __future__ import annotations

from dataclasses import dataclass

from minivllm.config.options.option import option


@dataclass(kw_only=True)
class VerifyArgs:
    prompt: str | None = option(None, "The text to compare on. Default: prose and code.")
    prompt_len: int = option(
        384, "Tokens of the longest prompt. A short text is padded with random words.", minimum=2
    )
    max_tokens: int = option(16, "Tokens to generate after each prompt.", minimum=1)
    reference: str | None = option(
        None,
        "The checkpoint that transformers runs, as it is stored, such as the original of a "
        "quantized one. Default: the model, with --hf-overrides.",
    )
    tolerance: float = option(1, "Multiplies every error limit.", minimum=0)
