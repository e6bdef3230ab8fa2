"""The flags of `minivllm verify`."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from minivllm.config import EngineArgs
from minivllm.config.flags import FlagParser, add_flags
from minivllm.config.option import check_options, option
from minivllm.config.server_args import ServerArgs
from minivllm.protocol.errors import ConfigError


@dataclass(kw_only=True)
class VerifyArgs:
    prompt: str | None = option(None, "The text to compare on. Default: prose and code.")
    prompt_len: int = option(
        384, "Tokens of the longest prompt. A short text goes on in shuffled words.", minimum=2
    )
    max_tokens: int = option(16, "Tokens to generate after each prompt.", minimum=1)
    reference: str | None = option(
        None,
        "The checkpoint that transformers runs, as it is stored, such as the original of a "
        "quantized one. Default: the model, with --hf-overrides.",
    )
    tolerance: float = option(1, "Multiplies every limit.", minimum=0)


def main(argv: Sequence[str]) -> int:
    parser = FlagParser(
        prog="minivllm verify",
        usage="minivllm verify MODEL [flags]",
        description="Run a checkpoint here and in transformers. The status is 1 if they differ.",
    )
    parser.add_argument("model_tag", nargs="?", metavar="MODEL", help="The same as --model.")
    add_flags(parser, VerifyArgs, "comparison")
    add_flags(parser, EngineArgs, "engine")
    add_flags(parser, ServerArgs, "server (unused, so that the flags of serve can be pasted)")
    values = parser.parse_args(argv)
    parser.take_model(values)
    if not values.model:
        parser.error("name a model: minivllm verify HuggingFaceTB/SmolLM2-135M-Instruct")
    args = VerifyArgs(**{f.name: getattr(values, f.name) for f in dataclasses.fields(VerifyArgs)})
    check_options(args)
    if values.lora_modules:
        raise ConfigError("verify cannot compare adapters. Leave --lora-modules out.")

    from minivllm.verify.comparison import verify  # imports torch

    return 0 if verify(args, EngineArgs.from_cli_args(values)) else 1
