"""StructuredOutputsParams: the form that a request's output must have."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, TypeVar

from minivllm.protocol.errors import RequestError

KINDS = ("json", "regex", "choice", "grammar", "json_object", "structural_tag")
MAX_GRAMMAR_LENGTH = 2**20  # characters
_Self = TypeVar("_Self", bound="StructuredOutputsParams")


@dataclass
class StructuredOutputsParams:
    """Exactly one of the kinds, and options for JSON. Public. See docs/sampling.md."""

    json: Any = None  # a JSON schema: a dict, its text, or a pydantic model
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None  # EBNF as in llama.cpp, or Lark
    json_object: bool | None = None
    disable_fallback: bool = False  # ignored: llguidance is the only backend
    disable_any_whitespace: bool = False
    disable_additional_properties: bool = False
    whitespace_pattern: str | None = None
    structural_tag: Any = None  # a dict, or its text

    def __post_init__(self) -> None:
        self.kind()

    @classmethod
    def from_optional(cls: type[_Self], **fields: Any) -> _Self | None:
        """Like the constructor, but None if no kind is given."""
        given = {name: value for name, value in fields.items() if value is not None}
        return cls(**given) if _kinds_in(given) else None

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
        kinds = _kinds_in(vars(self))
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

    backend: str | None = None  # ignored: llguidance is the only backend


def _kinds_in(fields: dict[str, Any]) -> list[str]:
    return [k for k in KINDS if fields.get(k) is not None and (k != "json_object" or fields[k])]
