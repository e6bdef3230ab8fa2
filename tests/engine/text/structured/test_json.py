"""JSON schemas: every finished output validates, and what cannot be enforced is refused."""

import enum
import json
import re
from pathlib import Path
from typing import Annotated, Literal

import pytest
from pydantic import UUID4, BaseModel, Field, SecretStr, TypeAdapter

from minivllm import LLM, ConfigError, RequestError, SamplingParams
from minivllm.sampling_params import GuidedDecodingParams, StructuredOutputsParams
from tests.engine.text.structured.conftest import bias, choices, closing, texts
from tests.engine.text.structured.schemas import Cat, varied_schemas

PAIR = {"type": "array", "items": {"type": "null"}, "minItems": 2, "maxItems": 2}


def count_valid(llm, schemas, make_prompt, **fields):
    """The schemas with a finished output, and those outputs. Each must validate."""
    from jsonschema import Draft202012Validator as Validator

    params = [
        SamplingParams(
            temperature=1, seed=i, structured_outputs=StructuredOutputsParams(json=schema), **fields
        )
        for i, schema in enumerate(schemas)
    ]
    results = llm.generate([make_prompt(schema) for schema in schemas], params, use_tqdm=False)
    counts = []
    for schema, result in zip(schemas, results, strict=True):
        assert {choice.finish_reason for choice in result.outputs} <= {"stop", "length"}
        finished = [choice.text for choice in result.outputs if choice.finish_reason == "stop"]
        for text in finished:
            Validator(schema).validate(json.loads(text))
        counts.append(len(finished))
    return sum(map(bool, counts)), sum(counts)


def test_every_finished_output_validates(llm):
    fields = {"n": 3, "max_tokens": 300, "logit_bias": closing(llm)}
    num_schemas, _ = count_valid(llm, varied_schemas(120), lambda _: "the cat", **fields)
    assert num_schemas >= 110


@pytest.mark.full
def test_every_finished_output_of_a_real_model_validates(smollm):
    llm = LLM(smollm)
    ask = [{"role": "user", "content": "Write a short example in JSON."}]
    prompt = llm.get_tokenizer().apply_chat_template(
        ask, tokenize=False, add_generation_prompt=True
    )
    num_schemas, _ = count_valid(llm, varied_schemas(160), lambda _: prompt, max_tokens=150)
    print(f"{num_schemas} of 160 schemas finished, and all of those validate")
    assert num_schemas >= 100


def test_a_schema_may_be_a_dict_its_text_or_a_model_in_either_spelling(llm):
    schema = Cat.model_json_schema()
    found = [texts(llm, {"json": form}) for form in (schema, json.dumps(schema), Cat)]
    old = SamplingParams(n=16, seed=0, max_tokens=300, guided_decoding=GuidedDecodingParams(schema))
    found.append(
        [choice.text for choice in llm.generate("the cat", old, use_tqdm=False)[0].outputs]
    )
    assert all(each == found[0] for each in found)
    assert len({Cat.model_validate_json(text).lives for text in found[0]}) > 1
    assert schema == Cat.model_json_schema()


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class On(BaseModel):
    level: bool = True
    kind: Literal["on"] = "on"


class Off(BaseModel):
    kind: Literal["off"] = "off"


@pytest.mark.parametrize(
    "annotation",
    [
        Annotated[On | Off, Field(discriminator="kind")],
        dict[Colour, bool],
        dict[Literal["a", "b"], Colour],
        UUID4,
        tuple[Path, SecretStr, bytes],
        Annotated[int, Field(ge=-(2**63), lt=2**63)],
        Annotated[float, Field(ge=0, le=1.7e308)],
    ],
)
def test_types_as_people_write_them_in_pydantic(llm, annotation):
    adapter = TypeAdapter(annotation)
    constraint = {"json": adapter.json_schema(), "disable_any_whitespace": True}
    found = choices(llm, constraint, logit_bias=closing(llm))
    values = [adapter.validate_json(each.text) for each in found if each.finish_reason == "stop"]
    assert len(set(map(repr, values))) > 2


def test_json_object_is_any_object(llm):
    found = choices(llm, {"json_object": True}, logit_bias=closing(llm))
    values = [json.loads(choice.text) for choice in found if choice.finish_reason == "stop"]
    assert all(isinstance(value, dict) for value in values)
    assert any(values)


def test_a_model_that_wants_only_whitespace_still_ends(llm):
    lover = bias(llm, {" ": 50, "\n": 60, "\t": 40})
    for constraint in ({"json": PAIR}, {"grammar": f"start: %json {json.dumps(PAIR)}"}):
        for text in texts(llm, constraint, logit_bias=lover, n=2):
            assert json.loads(text) == [None, None]
            assert 2 < max(map(len, re.findall(r"\s+", text))) <= 28


def test_whitespace_options(llm, model):
    fields = {"logit_bias": bias(llm, {" ": 50}), "n": 1}
    assert texts(llm, {"json": PAIR, "disable_any_whitespace": True}, **fields) == ["[null,null]"]
    assert texts(llm, {"json": PAIR, "whitespace_pattern": " ?"}, **fields) == ["[ null , null ]"]
    compact = LLM(model, structured_outputs_config={"disable_any_whitespace": True})
    assert texts(compact, {"json": PAIR}, **fields) == ["[null,null]"]
    with pytest.raises(ConfigError, match="no key 'white'"):
        LLM(model, structured_outputs_config={"white": True})


def test_other_keys_come_only_where_a_schema_asks_for_them(llm):
    schema = {"type": "object", "properties": {"a": {"type": "null"}}, "required": ["a"]}
    fields = {"logit_bias": bias(llm, {",": 30}), "max_tokens": 12, "n": 1}
    compact = {"disable_any_whitespace": True}
    assert texts(llm, {"json": schema} | compact, **fields) == ['{"a":null}']
    for opened in (schema | {"additionalProperties": True}, {"allOf": [schema, schema]}):
        (choice,) = choices(llm, {"json": opened} | compact, **fields)
        assert choice.text.startswith('{"a":null,"')
    closed = {"json": {"allOf": [schema, schema]}, "disable_additional_properties": True}
    assert texts(llm, closed | compact, **fields) == ['{"a":null}']


def nested(depth):
    schema = {"type": "null"}
    for _ in range(depth):
        schema = {"type": "array", "items": schema}
    return schema


def chained(length):
    links = {f"d{i}": {"items": {"$ref": f"#/$defs/d{i + 1}"}} for i in range(length)}
    return {"$defs": links | {f"d{length}": {}}, "$ref": "#/$defs/d0"}


UNIQUE = {"type": "array", "uniqueItems": True}
REFUSED = {
    "uniqueItems": UNIQUE,
    "not supported": UNIQUE | {"x-guidance": {"lenient": True}},
    "does not exist": {"$ref": "#/nowhere"},
    "does not fetch": {"$ref": "other.json"},
    "use anyOf": {"oneOf": [{"type": "integer"}, {"type": "number"}]},
    "Unknown format": {"type": "string", "format": "colour"},
    "Unsatisfiable": {"type": "string", "minLength": 3, "maxLength": 2},
    "No text matches": {"$ref": "#"},
    "rounded": {"const": 2**53 + 1},
    "propertyNames": {"type": "object", "propertyNames": {"enum": ["a", "bb"], "minLength": 2}},
    "would admit anything": {"name": "pair", "schema": PAIR},
    "Expecting": "{",
    "JSON object": [],
    "not JSON serializable": {"enum": {1, 2}},
    "recursion limit": nested(200),
    "It is nested too deeply": nested(3000),
    "references are nested too deeply": chained(3000),  # overflows llguidance's stack
    "longer than": {"const": "a" * 2**20},
}


@pytest.mark.parametrize("reason", REFUSED)
def test_a_schema_that_cannot_be_enforced_is_refused_with_the_reason(llm, reason):
    with pytest.raises(RequestError, match=f"(?s)JSON schema cannot be enforced.*{reason}"):
        choices(llm, {"json": REFUSED[reason]})
    assert texts(llm, {"json": {"const": reason}}, n=1) == [json.dumps(reason)]


def test_an_object_may_have_hundreds_of_optional_keys(llm):
    wide = {"type": "object", "properties": {f"a{i}": {"type": "null"} for i in range(300)}}
    for text in texts(llm, {"json": wide}, n=2, logit_bias=bias(llm, {"}": 5})):
        assert json.loads(text).keys() <= wide["properties"].keys()


def test_a_schema_that_takes_too_long_is_refused(model, monkeypatch):
    monkeypatch.setattr("minivllm.engine.text.structured.trial.MAX_SECONDS", 0.2)
    wide = {"type": "object", "properties": {f"a{i}": {"type": "null"} for i in range(4000)}}
    llm = LLM(model)
    with pytest.raises(RequestError, match=r"more than 0\.2 seconds"):
        choices(llm, {"json": wide})
    assert texts(llm, {"choice": ["fine"]}, n=1) == ["fine"]
