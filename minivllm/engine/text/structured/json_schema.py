"""Prepares a JSON schema for llguidance, which refuses whatever it cannot enforce."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from llguidance import regex_to_lark

# The whitespace allowed between JSON tokens: enough for pretty-printing, too little to loop on.
WHITESPACE = r"[ \t]{1,2}|(\r?\n){1,2}[ \t]{0,24}"
_HOLD_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_HOLD_SCHEMAS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")
_WITHOUT_EFFECT: list[tuple[str, Any]] = [
    ("uniqueItems", False),
    ("propertyNames", {"type": "string"}),
]
_WITHOUT_EFFECT += [("format", name) for name in ("path", "password", "binary", "enum")]
_WRAPPER = {"name", "description", "schema", "strict"}  # response_format's keys around a schema
_UUID = "^[0-9a-f]{8}-[0-9a-f]{4}-%s[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$"
_BOUND_SIGNS = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}
_LARGEST = 2**53  # llguidance computes with doubles, which are exact only up to 2**53


@dataclass(frozen=True)
class JsonStyle:
    whitespace: str  # a regex for the gap between two JSON tokens; empty allows none
    closes_all_objects: bool

    def expression(self, given: Any) -> str:
        """The Lark expression for the values that the schema admits. Raises ValueError."""
        # The JSON round trip makes a deep copy of the schema.
        schema = json.loads(given if isinstance(given, str) else json.dumps(given))
        schema = {} if schema is True else schema
        if not isinstance(schema, dict):
            raise ValueError("A schema must be a JSON object")
        if isinstance(schema.get("schema"), dict) and schema.keys() <= _WRAPPER:
            raise ValueError(
                'It has no keywords, and would admit anything. Give what is under "schema"'
            )
        nodes = list(_subschemas(schema))
        is_composed = any(map(_depends_on_others, nodes))
        for node in nodes:
            _reword(node, schema)
            json.loads(json.dumps([node.get("const"), node.get("enum")]), parse_int=_check_exact)
            if "properties" in node and (
                self.closes_all_objects or (not is_composed and _lists_its_keys(node))
            ):
                node.setdefault("additionalProperties", False)
        # Overwrite the schema's own llguidance options, which could allow inexact enforcement.
        schema["x-guidance"] = (
            {"whitespace_pattern": self.whitespace}
            if self.whitespace
            else {"whitespace_flexible": False}
        )
        return "%json " + json.dumps(schema, allow_nan=False)


def regex_expression(pattern: Any) -> str:
    r"""\d and \w are ASCII, as in a JSON schema."""
    if not isinstance(pattern, str):
        raise ValueError("A regex must be a string")
    return f"/{regex_to_lark(pattern, 'dw')}/" if pattern else '""'


def _reword(node: dict[str, Any], root: dict[str, Any]) -> None:
    """Rewrite idioms of pydantic and the like for llguidance, without admitting any new value."""
    for keyword, value in _WITHOUT_EFFECT:
        if node.get(keyword) == value:
            del node[keyword]
    for keyword, sign in _BOUND_SIGNS.items():
        if isinstance(bound := node.get(keyword), int | float) and sign * bound > _LARGEST:
            node[keyword] = sign * _LARGEST
    if re.fullmatch("uuid[1-8]", str(node.get("format"))) and "pattern" not in node:
        node["pattern"] = _UUID % node.pop("format")[-1]
    match node:  # require the discriminator, which pydantic leaves optional if it has a default
        case {"oneOf": _, "discriminator": {"propertyName": str(tag)}} if "required" not in node:
            node["required"] = [tag]
    keys = _listed_strings(node.get("propertyNames"), root)
    if keys and not node.keys() & {"properties", "patternProperties"}:
        del node["propertyNames"]
        node["properties"] = dict.fromkeys(keys, node.get("additionalProperties", True))
        node["additionalProperties"] = False


def _listed_strings(schema: Any, root: dict[str, Any]) -> list[str] | None:
    """The strings that the schema admits, if it is a plain enum. Otherwise None."""
    match schema, root:
        case {"$ref": str(target), **others}, {"$defs": dict(named)} if not others:
            return _listed_strings(named.get(target.removeprefix("#/$defs/")), {})
        case ({"enum": list(values), **others}, _) if (
            others.keys() <= {"type", "title", "description"}
            and others.get("type", "string") == "string"
        ):
            return [value for value in values if isinstance(value, str)]
    return None


def _subschemas(schema: Any) -> Iterator[dict[str, Any]]:
    """The schema and all schemas nested in it, but not the data in keywords such as const."""
    if isinstance(schema, list):
        for item in schema:
            yield from _subschemas(item)
    elif isinstance(schema, dict):
        yield schema
        for keyword, value in schema.items():
            if keyword in _HOLD_NAMED_SCHEMAS and isinstance(value, dict):
                yield from _subschemas(list(value.values()))
            elif keyword in _HOLD_SCHEMAS:
                yield from _subschemas(value)


def _lists_its_keys(node: dict[str, Any]) -> bool:
    """Whether an object schema seems to list all its keys, so that others should be forbidden."""
    listed, required = node["properties"], node.get("required", [])
    return (
        isinstance(listed, dict)
        and isinstance(required, list)
        and bool(listed)
        and all(isinstance(key, str) and key in listed for key in required)
        and not node.keys() & {"patternProperties", "minProperties"}
    )


def _depends_on_others(node: dict[str, Any]) -> bool:
    """Whether the node combines schemas, so that forbidding extra keys would change its meaning."""
    parts = sum(keyword in node for keyword in ("$ref", "anyOf", "oneOf"))
    parts += bool(node.keys() & {"properties", "required", "minProperties", "const", "enum"})
    parts += len(node["allOf"]) if isinstance(node.get("allOf"), list) else 0
    return parts > 1 or ("oneOf" in node and "discriminator" not in node)


def _check_exact(digits: str) -> None:
    if abs(int(digits)) > _LARGEST:
        raise ValueError(f"The constant {digits[:30]} is beyond 2**53, and would be rounded")
