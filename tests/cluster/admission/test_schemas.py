"""Whatever a schema's grammar allows is valid against that schema, and can be finished. Random walks show it."""

import datetime
import enum
import json
import random
import uuid
from decimal import Decimal
from typing import Annotated, Any, Literal

import jsonschema
import numpy
import pydantic
import pytest
from pydantic import BaseModel, Field, StringConstraints

from shardstep import InvalidRequest, Sampling
from shardstep.cluster.admission.grammar_compiler import GrammarCompiler
from shardstep.cluster.api.checks import check_sampling
from shardstep.engine.sampling.grammars import Grammars, Vocabulary
from support.models import byte_tokenizer

TOKENIZER = byte_tokenizer()
EOS = TOKENIZER.eos_token_id
VOCABULARY = Vocabulary(TOKENIZER.backend_tokenizer.to_str(), len(TOKENIZER), (EOS,))
COMPILER, GRAMMARS = GrammarCompiler(VOCABULARY), Grammars(VOCABULARY)
WEIGHTS = numpy.ones(len(TOKENIZER))
WEIGHTS[TOKENIZER.encode('",]}')] = 30, 5, 5, 5
WEIGHTS[TOKENIZER.encode("eE")] = 0.01  # Python reads a huge exponent as infinity.

INTEGER, STRING = {"type": "integer"}, {"type": "string"}


def start(schema):
    grammar, _ = COMPILER.grammar_of(check_sampling(Sampling(json_schema=schema)))
    return GRAMMARS.compile(grammar)


def walks(schema, count=40, seed=0):
    """Texts of random tokens that the grammar allows. One that grows too long is given up."""
    first, rng, texts = start(schema), random.Random(seed), []
    for _ in range(count):
        matcher, token_ids = first.deep_copy(), []
        while len(token_ids) < 600 and EOS not in token_ids[-1:]:
            mask = numpy.unpackbits(numpy.frombuffer(matcher.compute_bitmask(), numpy.uint8), bitorder="little")
            assert not matcher.is_error(), TOKENIZER.decode(token_ids)
            (allowed,) = mask.nonzero()
            token_ids.append(int(rng.choices(allowed, WEIGHTS[allowed])[0]))
            matcher.consume_token(token_ids[-1])
        texts += [TOKENIZER.decode(token_ids[:-1])] if token_ids[-1] == EOS else []
    assert texts
    return texts


def allows(schema, value):
    text = value if isinstance(value, bytes) else json.dumps(value, separators=(",", ":")).encode()
    token_ids = [*TOKENIZER.encode(text.decode()), EOS]
    return start(schema).validate_tokens(token_ids) == len(token_ids)


def record(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = 9


class BlackDog(BaseModel):
    kind: Literal["dog", "hound"] = "dog"
    colour: Literal["black"] = "black"


class WhiteDog(BaseModel):
    kind: Literal["dog", "hound"] = "dog"
    colour: Literal["white"] = "white"


class Sum(BaseModel):
    kind: Literal["sum"] = "sum"
    terms: list[Annotated["Sum | Cat", Field(discriminator="kind")]] = Field(max_length=2)


class Colour(enum.Enum):
    RED = "red"
    GREEN = "green"


class Level(enum.IntEnum):
    LOW = -1
    HIGH = 20


class Person(BaseModel):
    """Fields whose names are keywords."""

    type: Colour = Field(Colour.RED, description="Beside a $ref.")
    properties: str | None = None
    default: "Person | None" = None
    required: bool


Dog = Annotated[BlackDog | WhiteDog, Field(discriminator="colour")]
TYPES = [
    (Annotated[Cat | BlackDog, Field(discriminator="kind")], {"kind": "hound"}),
    (Annotated[Cat | Dog, Field(discriminator="kind")] | None, {"kind": "dog", "colour": "white"}),
    (Sum, {"terms": [{"kind": "sum", "terms": []}, {"kind": "cat", "lives": 1}]}),
    (Person, {"type": "green", "properties": None, "default": {"required": False}, "required": True}),
    (dict[Literal["a", "b"], int], {"b": 1}),
    (Annotated[dict[Literal["a", "b"], int], Field(min_length=1)], {"a": 1, "b": 2}),
    (dict[Colour, Cat], {"red": {}, "green": {"lives": 2}}),
    (dict[uuid.UUID, bool], {str(uuid.UUID(int=1)): True}),
    (dict[datetime.date, bool], {"2024-02-29": True}),
    (dict[Annotated[str, StringConstraints(pattern="^a+$")], int], {"aa": 1}),
    (dict[Annotated[str, StringConstraints(max_length=2)], int], {"xy": 1}),
    (dict[str, Any], {"any": [1, {"thing": None}]}),
    (tuple[int, str], [1, "a"]),
    (tuple[()], []),
    (set[Colour], ["green", "red"]),
    (frozenset[Literal[tuple("abcdefgh")]], ["a", "h"]),
    (Literal[1, "1", None, True], "1"),
    (Annotated[int, Field(ge=-(2**63), le=2**63 - 1)], 10**18),
    (Annotated[int, Field(gt=-7, lt=50, multiple_of=7)], 49),
    (Annotated[float, Field(gt=0, le=1.5)], 0.25),
    (Annotated[float, Field(gt=0, le=0.5)], 0.001),
    (Annotated[float, Field(ge=1.5, lt=2, multiple_of=0.25)], 1.75),
    (Annotated[float, Field(ge=-3.4e38, le=3.4e38)], 0.25),
    (Annotated[str, Field(min_length=2, max_length=4, pattern="^[a-c]+$")], "abc"),
    (Decimal, 1.5),
    (list[Annotated[Decimal, Field(gt=0, le=9)] | None], [1.5, None]),
    (str | float, "text"),
    (int | str, "text"),
    (datetime.date, "2000-02-29"),
    (datetime.datetime, "2024-12-31T23:59:59Z"),
    (datetime.time, "23:59:59Z"),
]


@pytest.mark.parametrize(("kind", "example"), TYPES)
def test_pydantic_reads_whatever_the_grammar_of_its_schema_allows(kind, example):
    adapter = pydantic.TypeAdapter(kind)
    schema = adapter.json_schema()
    for text in walks(schema):
        jsonschema.validate(json.loads(text), schema)
        adapter.validate_json(text)
    assert allows(schema, example)


def test_the_keys_of_an_int_enum_are_written_as_text_that_pydantic_reads():
    adapter = pydantic.TypeAdapter(dict[Level, bool])
    assert {key for text in walks(adapter.json_schema()) for key in adapter.validate_json(text)} == set(Level)
    assert allows(adapter.json_schema(), {"-1": True, "20": False})


DECIMAL = r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"
EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}
BASE = {"$defs": {"base": record("a", a=INTEGER)}}
SCHEMAS = [
    ({"type": ["number", "string"]}, "text"),
    ({"anyOf": [{"type": "number"}, STRING], "enum": ["text"]}, "text"),
    ({"anyOf": [{"type": "number"}, STRING | {"maxLength": 4}]}, "text"),
    ({"anyOf": [{"type": "number"}, STRING | {"pattern": DECIMAL.replace("*\\.", "{0,3}\\.")}]}, 1.5),
    (STRING | {"pattern": DECIMAL}, "-1.50"),
    (STRING | {"pattern": EMAIL, "format": "email"}, "a.b@c.org"),
    ({"anyOf": [{"not": {}}, INTEGER]}, 1),
    (DRAFT_7 | {"type": "array", "items": [INTEGER, STRING], "additionalItems": False}, [1, "a"]),
    (DRAFT_7 | {"$ref": "#/definitions/a~1b", "definitions": {"a/b": record(next={"$ref": "#"})}}, {"next": {}}),
    ({"$id": "urn:a", "$ref": "#b", "$defs": {"b": INTEGER | {"$anchor": "b"}}}, 1),
    ({"type": "object", "propertyNames": STRING, "additionalProperties": INTEGER}, {"any": 1}),
    ({"propertyNames": {"enum": ["a", "b"]}, "additionalProperties": INTEGER, "required": ["b"]}, {"b": 1}),
    (BASE | {"allOf": [{"$ref": "#/$defs/base"}, record("b", b=STRING)]}, {"a": 1, "b": ""}),
    (BASE | {"$ref": "#/$defs/base"} | record(b=STRING), {"a": 1, "b": ""}),
    ({"allOf": [record(a=record(x=INTEGER)), record(a=record("y", y=INTEGER))]}, {"a": {"x": 1, "y": 2}}),
    (record("b", a=INTEGER), {"a": 1, "b": [None]}),
    (record(a=INTEGER) | {"anyOf": [record("b", b=STRING), record("c", c=STRING)]}, {"a": 1, "c": ""}),
    (record(a=INTEGER, b=INTEGER) | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]}, {"b": 1}),
    ({"oneOf": [record("a", a=INTEGER), record("b", b=INTEGER)]}, {"b": 1}),
    ({"oneOf": [record("a", a=INTEGER), record("a", a=STRING), STRING]}, {"a": ""}),
    ({"oneOf": [{"type": "array", "items": INTEGER}, {"type": "array", "items": STRING}]}, [""]),
    ({"oneOf": [INTEGER | {"maximum": 3}, INTEGER | {"minimum": 4}, {"enum": ["a", "b"]}, {"enum": ["b"]}]}, "a"),
    ({"oneOf": [{"const": f"c{i}", "title": "A country"} for i in range(250)]}, "c249"),
    ({"oneOf": [record(kind={"const": i}, size=INTEGER) for i in range(60)]}, {"kind": 59}),
    ({"enum": ["a", "bb", 3, {"c": 1}], "maxLength": 1, "not": {"const": 3}, "required": ["c"]}, {"c": 1}),
    (record("a", a=INTEGER) | {"patternProperties": {"^a$": {"minimum": 5}}, "additionalProperties": False}, {"a": 5}),
    (record(a=INTEGER, b=INTEGER) | {"patternProperties": {"^(a|b)$": {"minimum": 5}}}, {"b": 5}),
    (record(a=INTEGER) | {"patternProperties": {"^a+$": {"type": "number"}}}, {"a": 1, "aa": 0.5}),
    ({"patternProperties": {".*": INTEGER}, "additionalProperties": True}, {"any": 1}),
    (record(a=INTEGER) | {"additionalProperties": STRING}, {"a": 1, "b": ""}),
    (record(a={"$ref": "#/$defs/loop"}) | {"$defs": {"loop": record("a", a={"$ref": "#/$defs/loop"})}}, {}),
    (record(a=record("b", b=STRING | {"minLength": 2, "maxLength": 1})), {}),
    ({"type": "array", "items": INTEGER, "uniqueItems": False}, [1, 1]),
    ({}, [1, {"a": None}]),
]


@pytest.mark.parametrize(("schema", "example"), SCHEMAS)
def test_whatever_the_grammar_allows_fits_the_schema(schema, example):
    validator = jsonschema.validators.validator_for(schema)(schema)
    for text in walks(schema):
        validator.validate(json.loads(text))
    assert allows(schema, example)


def test_an_object_with_properties_is_closed_unless_its_schema_opens_it():
    schema = record(a=INTEGER)
    assert not allows(schema, {"b": 1}) and not allows({"type": "array", "items": {"allOf": [schema]}}, [{"b": 1}])
    assert allows(schema | {"additionalProperties": True}, {"b": 1}) and allows({"type": "object"}, {"b": 1})
    assert not allows({"properties": {"a": INTEGER}}, "no object")


def test_an_exclusive_bound_holds_in_a_short_range():
    assert not allows({"type": "number", "exclusiveMinimum": 0, "maximum": 0.5}, 0)
    assert not allows({"type": "number", "minimum": -1.5, "exclusiveMaximum": -1}, -1)


def test_a_free_key_cannot_spell_a_declared_one():
    assert not allows(record(a=INTEGER) | {"additionalProperties": True}, b'{"\\u0061":null}')


@pytest.mark.parametrize(("name", "text"), [("date", "2023-02-29"), ("date", "0000-01-01"), ("time", "10:10:60Z")])
def test_a_day_or_a_second_that_does_not_exist_is_not_allowed(name, text):
    assert not allows(STRING | {"format": name}, text)


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        (
            record(a={"type": "array", "uniqueItems": True}),
            "at #/properties/a, uniqueItems .* a list in place of a set",
        ),
        ({"oneOf": [STRING, STRING | {"maxLength": 3}]}, "could also fit #/oneOf/1.* Use anyOf"),
        (record(a=STRING | {"pattern": "(?=a)"}), "at #/properties/a, a regex has look-around"),
        (STRING | {"pattern": "(a"}, "a regex is not valid: unclosed group"),
        (record(a={"if": STRING, "then": STRING}), "if, at #/properties/a, cannot be enforced"),
        ({"patternProperties": {"a": INTEGER, "b": STRING}}, "one key can match both"),
        ({"type": "object", "minProperties": 2}, "can repeat"),
        (record(a={}, b={}, c={}) | {"minProperties": 2}, "on optional properties"),
        ({"propertyNames": {"pattern": "a", "maxLength": 3}}, "propertyNames can be enforced only"),
        ({"propertyNames": {"enum": [1, 2]}}, "keys of a JSON object are text"),
        ({"$ref": "#"}, "refers to itself"),
        (record("a", a={"$ref": "#"}), "requires itself"),
        ({"$ref": "#/$defs/missing"}, "names nothing"),
        (record(a="string"), "'string' stands where a schema belongs"),
        (record(a={"type": "str"}), "'str' is not a valid type, at #/properties/a"),
        ({"required": "a"}, "not a valid required"),
        ({"allOf": [{"anyOf": [{"minimum": i}, {"maximum": i}]} for i in range(40)]}, "too costly"),
        ({"$ref": "#/a/0", "a": [{"$ref": f"#/a/{i + 1}"} for i in range(2000)]}, "chain of references"),
    ],
)
def test_what_cannot_be_enforced_is_refused_in_the_users_terms(schema, cause):
    with pytest.raises(InvalidRequest, match=cause) as refusal:
        start(schema)
    assert refusal.value.param == "json_schema"
    assert not any(word in str(refusal.value) for word in ("coerce", "lenient", "%json", "llguidance"))


def random_schema(rng, depth):
    def inner():
        return random_schema(rng, depth - 1)

    leaves = [INTEGER, STRING, {"type": ["null", "boolean"]}, {"const": "a"}, {"enum": ["a", "b", 1]}, {}, False]
    leaves += [INTEGER | {"minimum": 1}, {"type": "number", "maximum": 1}, {"pattern": "^a", "maxLength": 2}]
    if not depth or rng.random() < 0.2:
        return rng.choice(leaves)
    keywords = {
        "type": lambda: rng.choice(["object", "object", "array"]),
        "properties": lambda: {key: inner() for key in rng.sample("abc", 2)},
        "required": lambda: rng.sample("abc", 1),
        "additionalProperties": inner,
        "patternProperties": lambda: {rng.choice(["^a$", "^[ab]", "^c+$", ".*"]): inner()},
        "propertyNames": lambda: rng.choice([{"enum": ["a", "b"]}, {"maxLength": 1}, {"pattern": "^[ac]$"}]),
        "items": lambda: rng.choice([inner(), {"$ref": "#"}]),
        "prefixItems": lambda: [inner()],
        "uniqueItems": lambda: True,
        "not": inner,
        **dict.fromkeys(("minItems", "maxItems", "minProperties", "maxProperties"), lambda: rng.randrange(3)),
        **dict.fromkeys(("allOf", "anyOf", "oneOf"), lambda: [inner(), inner()]),
    }
    names = rng.choices(list(keywords), [4 if name in ("type", "properties") else 1 for name in keywords], k=4)
    return {name: keywords[name]() for name in names}


def test_a_random_schema_is_either_refused_or_enforced_to_the_end():
    num_enforced = 0
    for seed in range(300):
        schema = {"allOf": [random_schema(random.Random(seed), 2)]}
        try:
            texts = walks(schema, 8, seed)
        except InvalidRequest:
            continue
        assert all(map(jsonschema.Draft202012Validator(schema).is_valid, map(json.loads, texts))), (schema, texts)
        num_enforced += 1
    assert num_enforced > 150
