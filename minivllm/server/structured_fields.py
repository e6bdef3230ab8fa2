"""The request fields that ask for structured output, in all their spellings."""

from __future__ import annotations

from functools import cached_property
from typing import Any

from pydantic import BaseModel, Field

from minivllm.protocol.errors import RequestError
from minivllm.protocol.structured_outputs import KINDS, StructuredOutputsParams


class StructuredFields(BaseModel):
    response_format: dict[str, Any] | None = Field(
        None, description="Its type is text, json_object, json_schema or structural_tag."
    )
    structured_outputs: dict[str, Any] | None = Field(
        None, description=f"One of {', '.join(KINDS)}."
    )
    # vLLM's older fields.
    guided_json: Any = None
    guided_regex: Any = None
    guided_choice: Any = None
    guided_grammar: Any = None
    guided_whitespace_pattern: str | None = None
    structural_tag: Any = None

    @cached_property
    def constraint(self) -> StructuredOutputsParams | None:
        asked = self.constraint_fields()
        if len(asked) > 1:
            names = " and ".join(asked)
            raise RequestError(f"{names} each constrain the output. Give one.", next(iter(asked)))
        options = {"whitespace_pattern": self.guided_whitespace_pattern}
        options |= self.structured_outputs or {}
        if not asked and not any(options.values()):
            return None
        return StructuredOutputsParams.from_dict(options | next(iter(asked.values()), {}))

    def constraint_fields(self) -> dict[str, dict[str, Any]]:
        """By field, the kind of constraint that it asks for."""
        given = self.structured_outputs or {}
        asked = {
            "response_format": _from_response_format(self.response_format or {"type": "text"}),
            "structured_outputs": {kind: given.get(kind) for kind in KINDS},
            "guided_json": {"json": self.guided_json},
            "guided_regex": {"regex": self.guided_regex},
            "guided_choice": {"choice": self.guided_choice},
            "guided_grammar": {"grammar": self.guided_grammar},
            "structural_tag": {"structural_tag": self.structural_tag},
        }
        return {
            name: kinds
            for name, kinds in asked.items()
            if any(value is not None and value is not False for value in kinds.values())
        }


def _from_response_format(given: dict[str, Any]) -> dict[str, Any]:
    match given:
        case {"type": "text"}:
            return {}
        case {"type": "json_schema", "json_schema": {"schema": schema}} if schema is not None:
            return {"json": schema}
        case {"type": "json_object", "schema": dict(schema)}:  # llama.cpp's and Fireworks' form
            return {"json": schema}
        case {"type": "json_object"}:
            return {"json_object": True}
        case {"type": "structural_tag"}:
            return {"structural_tag": given}
        case {"type": "json_schema"}:
            fault = 'lacks its schema: {"type": "json_schema", "json_schema": {"schema": ...}}'
        case _:
            fault = "must have the type text, json_object, json_schema or structural_tag"
    raise RequestError(f"response_format {fault}.", "response_format")
