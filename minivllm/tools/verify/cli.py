"""`minivllm verify`: reads its flags, and starts the comparison."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from minivllm.config import EngineArgs
from minivllm.config.options.flags import FlagParser, add_flags
from minivllm.config.options.option import check_options
from minivllm.config.options.server_args import ServerArgs
from minivllm.protocol.errors import ConfigError
from minivllm.tools.verify.args import VerifyArgs


def main(argv: Sequence[str]) -> int:
    parser = FlagParser(
        prog="minivllm verify",
        usage="minivllm verify MODEL [flags]",
        description="Compare a checkpoint in minivllm and transformers. Exits 1 if they differ.",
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

    from minivllm.tools.verify.comparison import verify  # imports torch

    return 0 if verify(args, EngineArgs.from_cli_args(values)) else 1
