"""Varied JSON schemas: those that pydantic writes, and seeded random ones."""

import datetime
import enum
import random
import uuid
from typing import Annotated, Literal

from pydantic import BaseModel, Field

LEAVES = [
    {"type": "string"},
    {"type": "string", "minLength": 2, "maxLength": 6},
    {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
    {"type": "string", "pattern": "^(a|bc)+é?$", "maxLength": 7},
    {"type": "string", "format": "uuid"},
    {"type": "string", "format": "ipv4"},
    {"type": "integer"},
    {"type": "integer", "minimum": -17, "exclusiveMaximum": 230},
    {"type": "integer", "multipleOf": 7, "minimum": 1, "maximum": 999},
    {"type": "number"},
    {"type": "number", "exclusiveMinimum": 0, "maximum": 1.5},
    {"type": "boolean"},
    {"type": ["string", "null"], "maxLength": 3},
    {"enum": ["red", 'a "b"', "龜🫠", "</s>", "<think>", 3, None, [1, 2]]},
    {"const": {"type": "array", "uniqueItems": False, "properties": {"a": 1}}},
    {"allOf": [{"type": "integer", "minimum": 5}, {"maximum": 50}]},
    {"oneOf": [{"type": "boolean"}, {"type": "integer"}]},
]
KEYS = ["id", "name", "a b", "naïve", 'q"', "type", "properties", "const", "x/y"]


class Colour(enum.Enum):
    RED = "red"
    GREEN = "green"


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = Field(ge=0, le=9)


class Dog(BaseModel):
    kind: Literal["dog"]
    colour: Colour | None = None


class Owner(BaseModel):
    id: uuid.UUID
    pets: list[Annotated[Cat | Dog, Field(discriminator="kind")]] = Field(max_length=3)
    since: datetime.date
    place: tuple[float, float]
    scores: dict[str, int]


class Tree(BaseModel):
    value: bool
    children: list["Tree"] = Field(default=[], max_length=2)


def _object(rng, depth):
    keys = rng.sample(KEYS, rng.randint(1, 3))
    schema = {
        "type": "object",
        "properties": {key: _value(rng, depth - 1) for key in keys},
        "required": rng.sample(keys, rng.randint(0, len(keys))),
    }
    extra = rng.choice([None, None, False, {"type": "boolean"}])
    return schema if extra is None else schema | {"additionalProperties": extra}


def _value(rng, depth):
    match rng.randrange(8) if depth else None:
        case 0 | 1:
            return _object(rng, depth)
        case 2:
            bounds = {"minItems": rng.randint(0, 2), "maxItems": rng.randint(2, 3)}
            return {"type": "array", "items": _value(rng, depth - 1)} | bounds
        case 3:
            items = [_value(rng, 0), _value(rng, depth - 1)]
            return {"type": "array", "prefixItems": items, "items": False, "minItems": 1}
        case 4:
            return {"anyOf": [_value(rng, depth - 1), _value(rng, 0)]}
        case 5:
            return {"$ref": "#/$defs/shared"}
    return rng.choice(LEAVES)


def varied_schemas(count):
    rng = random.Random(0)
    schemas = [*LEAVES, *(model.model_json_schema() for model in (Cat, Dog, Owner, Tree))]
    a, b = ({"type": "object", "properties": {k: {"type": "null"}}, "required": [k]} for k in "ab")
    schemas.append({"allOf": [a, b]})
    while len(schemas) < count:
        schemas.append(_object(rng, 3) | {"$defs": {"shared": rng.choice(LEAVES)}})
    return schemas
