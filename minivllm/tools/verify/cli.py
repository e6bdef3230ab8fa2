"""`minivllm verify`: reads its flags, and starts the comparison."""

from __future__ import annotations

from collections.abc import Sequence

from minivllm.config import EngineArgs
from minivllm.config.options.flags import command_parser
from minivllm.config.options.option import check_options, from_attributes
from minivllm.config.options.server_args import ServerArgs
from minivllm.protocol.errors import ConfigError
from minivllm.tools.verify.args import VerifyArgs


def main(argv: Sequence[str]) -> int:
    about = "Compare a checkpoint in minivllm and transformers. Exits 1 if they differ."
    unused = "server (unused, so that the flags of serve can be pasted)"
    groups = {"comparison": VerifyArgs, "engine": EngineArgs, unused: ServerArgs}
    parser = command_parser("verify", "MODEL [flags]", groups, description=about)
    values = parser.parse_args(argv)
    parser.take_model(values)
    if not values.model:
        parser.error("name a model: minivllm verify HuggingFaceTB/SmolLM2-135M-Instruct")
    args = from_attributes(VerifyArgs, values)
    check_options(args)
    if values.lora_modules:
        raise ConfigError("verify cannot compare adapters. Leave --lora-modules out.")

    from minivllm.tools.verify.comparison import verify  # imported late, as it loads torch

    return 0 if verify(args, EngineArgs.from_cli_args(values)) else 1
