"""StructuredOutputsParams: the form that a request's output must have."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from minivllm.protocol.errors import RequestError

KINDS = ("json", "regex", "choice", "grammar", "json_object", "structural_tag")
MAX_GRAMMAR_LENGTH = 2**20  # the longest grammar accepted, in characters


@dataclass
class StructuredOutputsParams:
    """Exactly one of the kinds, and options for JSON. Public. See docs/sampling.md."""

    json: Any = None  # a JSON schema: a dict, its text, or a pydantic model
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None  # a grammar is written in llama.cpp's EBNF, or in Lark
    json_object: bool | None = None
    disable_fallback: bool = False  # the option is ignored, as llguidance is the only backend
    disable_any_whitespace: bool = False
    disable_additional_properties: bool = False
    whitespace_pattern: str | None = None
    structural_tag: Any = None  # a structural tag is a dict, or its JSON text

    def __post_init__(self) -> None:
        self.kind()

    @staticmethod
    def from_dict(fields: dict[str, Any]) -> StructuredOutputsParams:
        """Build the params from untrusted JSON, in which any key or type may be wrong."""
        given = {name: value for name, value in fields.items() if value is not None}
        for name, value in given.items():
            if name not in GuidedDecodingParams.__dataclass_fields__:
                fault = f"has no key {name!a:.80}"
            elif name.startswith(("disable_", "json_object")) and not isinstance(value, bool):
                fault = f"takes true or false for {name}"
            else:
                continue
            raise RequestError(f"structured_outputs {fault}.", "structured_outputs")
        return GuidedDecodingParams(**given)

    def kind(self) -> str:
        """The name of the one kind that is set."""
        kinds = [kind for kind in KINDS if getattr(self, kind) is not None]
        if "json_object" in kinds and not self.json_object:
            kinds.remove("json_object")
        if len(kinds) != 1:
            raise RequestError(
                f"Structured output takes exactly one of {', '.join(KINDS)}, "
                f"got {' and '.join(kinds) or 'none'}.",
                "structured_outputs",
            )
        return kinds[0]


@dataclass
class GuidedDecodingParams(StructuredOutputsParams):
    """vLLM's older name for StructuredOutputsParams. Public."""

    backend: str | None = None  # the option is ignored, as llguidance is the only backend
