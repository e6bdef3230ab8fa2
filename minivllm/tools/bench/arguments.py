"""Parses a benchmark's command line into its dataclasses of options."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from minivllm.config.options.flags import FlagParser, add_flags
from minivllm.config.options.option import check_options


def parse(kind: str, argv: Sequence[str], groups: dict[str, type], **defaults: Any) -> list[Any]:
    """A validated instance of each class in `groups`, whose keys are the headings in the help."""
    parser = FlagParser(prog=f"minivllm bench {kind}", usage="%(prog)s [flags]")
    for title, cls in groups.items():
        add_flags(parser, cls, title)
    parser.set_defaults(**defaults)
    values = vars(parser.parse_args(argv))
    parsed = [
        cls(**{field.name: values[field.name] for field in dataclasses.fields(cls)})
        for cls in groups.values()
    ]
    for args in parsed:
        check_options(args)
    return parsed
