"""ToolFormat: the interface of a tool call format, and helpers that the formats share."""

from __future__ import annotations

import ast
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from minivllm.engine.text.parsing.scanner import ParseStep, TextScanner
from minivllm.engine.text.parsing.tags import Json

Tools = Mapping[str, Json]  # maps a tool's name to the JSON schema of its arguments
Calls = Sequence[tuple[str, Json]]  # each tool call is a name and its arguments
NAME = re.compile(r"""[^\x00-\x1f"'\\<>()\[\]{}=]*""")  # a tool name has no format's delimiters
_NOTES = {"title", "description", "default", "examples", "$schema", "$defs", "definitions"}
_CONSTANTS = {"true": True, "false": False, "null": None}
_MAX_PARAMETERS = 32  # the grammar grows with the square of the optional parameters


class ToolFormat(ABC):
    name: str  # the value of --tool-call-parser that selects the format

    @property
    @abstractmethod
    def markers(self) -> tuple[str, ...]:
        """The markers that `read` needs, so the detokenizer must not skip them as special."""

    @abstractmethod
    def read(self, scanner: TextScanner, tools: Tools) -> ParseStep[None]:
        """Parse the rest of the text, emitting content and tool calls."""

    @abstractmethod
    def write(self, calls: Calls) -> str:
        """Format tool calls as the model would write them."""

    @abstractmethod
    def calls_grammar(self, tools: Tools, is_single: bool) -> Json:
        """The grammar of a reply that consists only of valid tool calls."""

    @abstractmethod
    def auto_grammar(self, tools: Tools, is_single: bool) -> Json:
        """The grammar of a free-text reply in which any tool call is valid."""


def dumps(value: Any) -> str:
    """Raises ValueError or TypeError unless the value fits in strict JSON and in UTF-8."""
    return json.dumps(value, ensure_ascii=False, allow_nan=False).encode().decode()


def literal_as_json(text: str) -> str | None:
    """A JSON or Python literal in JSON, or None if the text is neither."""
    text = text.strip()
    for parse in (json.loads, _python_literal):
        try:
            converted = dumps(parse(text))
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError, OverflowError):
            continue
        return text if parse is json.loads else converted
    return None


def _python_literal(text: str) -> Any:
    class Constants(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.AST:
            return ast.Constant(_CONSTANTS[node.id]) if node.id in _CONSTANTS else node

    return ast.literal_eval(
        Constants().visit(ast.parse(f"({text}\n)" if text else "", mode="eval"))
    )


def keywords(schema: Json) -> set[str]:
    """The schema's keywords that constrain a value, leaving out annotations such as title."""
    return set(schema) - _NOTES


def is_flat(schema: Json) -> bool:
    """Whether an object schema constrains nothing but its named properties."""
    properties, required = schema.get("properties"), schema.get("required", [])
    return (
        keywords(schema) <= {"type", "properties", "required", "additionalProperties"}
        and not schema.get("additionalProperties")
        and isinstance(properties, dict)
        and isinstance(required, list)
        and all(isinstance(key, str) and key in properties for key in required)
    )


def parameters(schema: Json) -> list[tuple[str, Json, bool]] | None:
    """Each parameter's name, schema and whether it is required. None if they are inseparable."""
    if not is_flat(schema) or len(properties := schema["properties"]) > _MAX_PARAMETERS:
        return None
    if re.search(r'"\$ref": "(?!#/(\$defs|definitions)/)', json.dumps(schema)):
        return None
    if not all(re.fullmatch(r"[\w.-]+", k) and isinstance(v, dict) for k, v in properties.items()):
        return None
    shared = {key: schema[key] for key in ("$defs", "definitions") if key in schema}
    required = schema.get("required", ())
    return [(key, own | shared, key in required) for key, own in properties.items()]
