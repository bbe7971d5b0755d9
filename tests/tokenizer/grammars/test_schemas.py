"""Schemas as generators write them, through llguidance's matcher, with jsonschema as the oracle."""

import cProfile
import datetime
import decimal
import enum
import fractions
import ipaddress
import json
import pathlib
import pstats
import random
import re
import uuid
from typing import Annotated, Literal

import jsonschema
import openai
import pydantic
import pytest
from pydantic import BaseModel, Field

from tests.support.parsed_answers import closed, language, tool
from tokenyard.common.errors import RequestError
from tokenyard.tokenizer.grammars.simplifier import simplify
from tokenyard.tokenizer.parsing.formats import FORMATS

STRING, NUMBER, INTEGER, NULL = ({"type": name} for name in ("string", "number", "integer", "null"))
DRAFT_4, DRAFT_7 = (f"http://json-schema.org/draft-0{number}/schema#" for number in (4, 7))


def accepted(schema, values, strict):
    words = language("text")
    start = words.matcher(words.plan(output={"json_schema": json.dumps(schema), "strict": strict}))

    def fits(value):
        matcher = start.deep_copy()
        return matcher.consume_tokens(words.encode(json.dumps(value))) and matcher.is_accepting()

    return list(filter(fits, values))


def check(schema, good, bad, unenforced=None):
    """Under `strict`, the keyword that is `unenforced` is refused by name."""
    assert accepted(schema, good + bad, strict=False) == good
    if unenforced:
        with pytest.raises(RequestError, match=re.escape(unenforced)):
            accepted(schema, good, strict=True)
    else:
        assert accepted(schema, good + bad, strict=True) == good


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int


class Dog(BaseModel):
    kind: Literal["dog", "pup"] = "dog"
    good: bool = True


class Leaf(BaseModel):
    op: Literal[0] = 0


class Sum(BaseModel):
    op: Literal[1] = 1
    terms: list[Annotated["Leaf | Sum", Field(discriminator="op")]]


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


Pet = Annotated[Cat | Dog, Field(discriminator="kind")]
CAT, UUID = {"kind": "cat", "lives": 9}, "123e4567-e89b-42d3-a456-426614174000"
# A type, values that fit, values that do not, and what cannot be enforced.
PYDANTIC = [
    (Pet, [CAT, {"kind": "pup", "good": False}], [{"kind": "cat", "good": True}, {"kind": "eel"}], None),
    (list[Pet | None], [[CAT, None]], [[1]], None),
    (Sum, [{"op": 1, "terms": [{"op": 0}, {"op": 1, "terms": []}]}], [{"op": 1, "terms": [{"op": 1}]}], None),
    (set[str], [["a", "b"]], [[1], "a"], "uniqueItems"),
    (frozenset[Colour], [["red"]], [["green"]], "uniqueItems"),
    (tuple[int, str], [[1, "a"]], [[1], ["a", 1]], None),
    (dict[Colour, list[int]], [{"red": [1], "blue": []}, {}], [{"green": []}, {"red": 1}], None),
    (dict[Annotated[str, Field(min_length=2)], int], [{"ab": 1}], [{"a": 1}, {"ab": "c"}], None),
    (dict[uuid.UUID, int], [{UUID: 1}], [{UUID: "a"}], "propertyNames"),
    *((each, ["/a b"], [1], None) for each in (pathlib.Path, pydantic.FilePath, bytes, pydantic.SecretStr)),
    (pydantic.UUID4, [UUID], [4], None),
    (pydantic.HttpUrl, ["https://example.com/a"], [""], None),
    (pydantic.IPvAnyAddress | ipaddress.IPv4Network, ["::1"], [1], None),
    (pydantic.Base64Str, ["YQ=="], [1], None),
    (decimal.Decimal, [1.5, "1.5"], [None], None),
    (fractions.Fraction, ["1/3"], [None], None),
    (datetime.datetime | datetime.timedelta, ["2020-02-29T10:00:00Z", "P1D"], [1], None),
    (re.Pattern, ["a+"], [1], "regex"),
    (Annotated[int, Field(gt=0, multiple_of=5)], [5], [0, 7], None),
    (Annotated[str, Field(pattern=re.compile(r"^(?!x)\w+$"), max_length=3)], ["abc"], ["abcd"], "look-around"),
]


@pytest.mark.parametrize(("kind", "good", "bad", "unenforced"), PYDANTIC, ids=lambda value: str(value)[:30])
def test_pydantics_types_are_enforced_as_far_as_they_can_be(kind, good, bad, unenforced):
    model = pydantic.create_model("Arguments", value=(kind, Field(description="The value.")))
    good, bad = ([{"value": value} for value in values] for values in (good, bad))
    for schema in (model.model_json_schema(), openai.pydantic_function_tool(model)["function"]["parameters"]):
        assert list(filter(jsonschema.Draft202012Validator(schema).is_valid, good + bad)) == good
        check(schema, good, bad, unenforced)


def test_a_tag_with_a_default_must_be_written_since_pydantic_picks_the_branch_by_it():
    check(pydantic.TypeAdapter(tuple[Pet, Dog]).json_schema(), [[{"kind": "dog"}, {}]], [[{}, {}]])


def record(names, values=NUMBER, **more):
    return {"type": "object", "propertyNames": names, "additionalProperties": values, **more}


def array(items, **more):
    return {"type": "array", "items": items, **more}


def ref(name):
    return {"$ref": f"#/$defs/{name}"}


HOSTNAME = r"^(?=.{1,253}\.?$)[a-zA-Z0-9](?:[a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?$"
LOOSE_PAIR = {"type": "object", "properties": {"a": INTEGER, "b": INTEGER}}
GENERATED = {
    # zod 4, and zod 3 through zod-to-json-schema.
    "record": (record(STRING), [{"a": 1}, {}], [{"a": "b"}]),
    "enum record": (record(STRING | {"enum": ["a", "b"]}, required=["a"]), [{"a": 1, "b": 2}], [{"a": 1, "c": 2}, {}]),
    "number record": (record(STRING | {"pattern": r"^-?\d+$"}), [{"-1": 1}], [{"a": 1}, {"1": "a"}]),
    "ruled record": (record({"pattern": "^x", "minLength": 2}), [{"xy": 1}], [{"xy": "a"}], "propertyNames"),
    "look-around record": (record({"pattern": "^(?!x)"}), [{"a": 1}], [{"a": "b"}], "look-around"),
    "optional item": (array({"anyOf": [{"not": {}}, STRING]}), [["a"]], [[1]]),
    "never": (closed(["a"], a={"not": {}}), [{}], [{"a": 1}]),
    "own format": (STRING | {"format": "cuid2", "pattern": "^[0-9a-z]+$"}, ["a1"], ["A"]),
    "hostname": (
        closed(a=STRING | {"pattern": HOSTNAME}, b={"pattern": "^b"}),
        [{"a": "a", "b": "b"}],
        [{"a": "a", "b": "c"}],
        "look-around",
    ),
    "tuple": ({"$schema": DRAFT_7} | array([STRING], additionalItems=NUMBER), [["a", 1]], [[1], ["a", "b"]]),
    "shared": (
        closed(a={"oneOf": [STRING, NULL]}, b={"$ref": "#/properties/a/oneOf/0"}),
        [{"a": None, "b": "c"}],
        [{"a": None, "b": None}],
    ),
    # Go's invopop/jsonschema, Rust's schemars and TypeBox.
    "reflected": (
        {"$id": "https://example.com/pkg/t", **ref("T"), "$defs": {"T": closed(n=INTEGER | {"format": "uint8"})}},
        [{"n": 1}],
        [{"n": "a"}],
    ),
    "int64": (INTEGER | {"minimum": -(2**63), "multipleOf": 2}, [-4], [3], "integer range"),
    "float64": (NUMBER | {"minimum": 0, "maximum": 1.7976931348623157e308}, [1.5], [-1]),
    "documented enum": ({"oneOf": [{"const": 1, "title": "One"}, {"const": 2}, {"const": "1"}]}, [1, 2, "1"], [3]),
    "by id": (
        {"$id": "Node"} | closed(["next"], next={"$ref": "Node", "type": "object"}),
        [{"next": {}}],
        [{"next": 1}],
    ),
    "by anchor": (
        {"$defs": {"a/b": STRING | {"$anchor": "s"}}} | closed(a={"$ref": "#s"}, b=ref("a~1b")),
        [{"a": "", "b": ""}],
        [{"a": 1, "b": ""}, {"a": "", "b": 1}],
    ),
    # By hand.
    "draft 4": ({"$schema": DRAFT_4, "minimum": 0, "exclusiveMinimum": True, "contains": STRING}, [1, [1]], [0]),
    "idle": (
        array(STRING, uniqueItems=False, minContains=2, maxItems=2.0, then=False, propertyNames=False),
        [["a", "a"]],
        [["a"] * 3],
    ),
    "not null": ({"not": NULL}, [1, "a", {}], [None]),
    "unevaluated": (LOOSE_PAIR | {"unevaluatedProperties": False}, [{"a": 1}], [{"c": 1}]),
    "met dependency": (
        closed(a=NULL, b=NULL) | {"dependentRequired": {"a": ["b"]}, "maxProperties": 2},
        [{"a": None, "b": None}],
        [{}],
    ),
    "keywords as names": (
        closed(**{"not": NULL, "$ref": {"const": {"not": 1}}}),
        [{"not": None, "$ref": {"not": 1}}],
        [{"not": None, "$ref": {}}],
    ),
    "overlap": ({"oneOf": [INTEGER, NUMBER]}, [1.5], ["a"], "oneOf"),
    "same tag": (
        {"oneOf": [ref("A"), closed(k={"enum": [1.0, 2]})], "$defs": {"A": closed(k={"const": 1})}},
        [{"k": 2}],
        [{"k": 3}],
        "oneOf",
    ),
    "condition": (
        LOOSE_PAIR | {"if": {"required": ["a"]}, "then": {"required": ["b"]}},
        [{"b": 1}],
        [{"b": "c"}],
        '"if"',
    ),
    "negated pattern": (STRING | {"not": {"pattern": "^(?=a)"}}, ["b"], [1], '"not"'),
    "count": (LOOSE_PAIR | {"minProperties": 2}, [{"a": 1, "b": 2}], [{"a": 1, "b": "c"}], "maxProperties"),
    "patterns": (
        {"patternProperties": {"a": NULL, "b": STRING}, "additionalProperties": False},
        [{"a": None, "b": "c"}],
        [{"a": 1}],
        "not disjoint",
    ),
    "beside recursion": (
        closed(["a"], a={"$ref": "#", "required": ["b"]}, b=NULL),
        [{"a": {"b": None}, "b": None}],
        [{"b": 1}],
        "circular",
    ),
}


@pytest.mark.parametrize("case", GENERATED.values(), ids=GENERATED)
def test_other_generators_schemas_are_enforced_as_far_as_they_can_be(case):
    schema, good, bad = case[:3]
    assert list(filter(jsonschema.validators.validator_for(schema)(schema).is_valid, good + bad)) == good
    check(*case)


# jsonschema does not know these dialects.
DIALECTS = {
    "nullable": (closed(a=STRING | {"enum": ["x"], "nullable": True}), [{"a": "x"}, {"a": None}], [{"a": "y"}]),
    "nullable reference": (
        array({"allOf": [{"$ref": "#/components/A"}], "nullable": True}, components={"A": record(STRING)}),
        [[None, {"a": 1}]],
        [[1]],
    ),
    "nullable branches": ({"oneOf": [each | {"nullable": True} for each in (STRING, NUMBER)]}, ["a", 1, None], [[]]),
    "unset in Go": ({"type": "object", "properties": None, "required": None, "enum": None}, [{}], [1]),
    "capitals": ({"type": "ARRAY", "items": {"type": "STRING"}}, [["a"]], [[1]]),
    "draft 3": ({"type": "object", "properties": {"a": STRING | {"required": True}}}, [{"a": "b"}], [{}]),
    "unknown dialect": (STRING | {"$schema": "https://example.com/dialect"}, ["a"], [1]),
    "capitals in a list": ({"type": ["BOOLEAN", "NULL"]}, [True, None], ["a"]),
}


@pytest.mark.parametrize("case", DIALECTS.values(), ids=DIALECTS)
def test_dialects_mean_what_their_authors_do(case):
    check(*case)


@pytest.mark.parametrize(
    ("wrong", "word"),
    [({"type": "str"}, "str"), ({"$ref": "other.json"}, "other.json"), ({"enum": []}, "unsatisfiable")],
)
def test_a_structured_output_with_a_wrong_schema_is_refused_even_if_it_is_not_strict(wrong, word):
    with pytest.raises(RequestError, match=word):
        accepted(closed(a=wrong), [], strict=False)


@pytest.mark.parametrize("parser", [None, "hermes", "llama3_json", "minimax_m2", "mistral"])
def test_odd_tools_block_no_forced_call_and_loosen_no_other_tool(parser):
    words, tags = language("text"), array(STRING, uniqueItems=True)
    odd = closed(path=STRING | {"format": "path"}, tags=tags, gone=ref("Gone"), note=STRING | {"nullable": True})
    tools = [tool("odd", odd), tool("plain", closed(a=INTEGER | {"maximum": 3}), strict=True)]
    plan = words.plan(parser, tools=tools, tool_choice="required")
    write, call = FORMATS[parser or "list"].write, ("odd", {"path": "/a", "tags": ["b"], "gone": 1, "note": None})
    assert words.accepts(plan, write([call]))
    assert words.read(plan.parsing, words.encode(write([call]))).values == [call]
    assert not any(
        words.accepts(plan, write([each])) for each in [("odd", call[1] | {"tags": [1]}), ("plain", {"a": 4})]
    )
    broken = [
        tool("a", array(STRING)),
        tool("b", closed(a=False)),
        tool("c", {"$ref": "#"}),
        tool("d", {"type": "dict"}),
    ]
    plan = words.plan(parser, tools=broken, tool_choice="required")
    assert words.accepts(plan, FORMATS[plan.parsing.call_format].write([(name, {}) for name in "abcd"]))
    with pytest.raises(RequestError, match=r"^tools\[1\].parameters: .*uniqueItems"):
        same = [tool(name, closed(tags=tags), strict=name == "b") for name in "abc"]
        words.matcher(words.plan(parser, tools=same, tool_choice="required"))


SAMPLES = [None, True, 0, 1, 2.5, "", "a", "ab", [], [1], [1, 1], ["a", 1], {}, {"a": 1}, {"a": "a"}, {"b": None}]


def random_schema(chance, depth):
    def inner():
        return random_schema(chance, depth - 1) if depth else chance.choice([True, False, {}, STRING, INTEGER])

    def pick(*values):
        return lambda: chance.choice(values)

    makers = {
        **dict.fromkeys(["not", "if", "then", "items", "contains", "propertyNames", "additionalProperties"], inner),
        **dict.fromkeys(["unevaluatedProperties", "unevaluatedItems"], inner),
        **dict.fromkeys(["oneOf", "anyOf", "allOf"], lambda: [inner(), inner()]),
        **dict.fromkeys(["properties", "patternProperties", "dependentSchemas"], lambda: {"a": inner()}),
        **dict.fromkeys(["minProperties", "maxProperties", "maxItems", "minLength", "minContains"], pick(0, 1, 2)),
        "type": pick("string", "integer", "number", "object", "array", ["null", "string"]),
        "enum": lambda: chance.sample(SAMPLES[:8], 2),
        "pattern": pick("^a", "^(?!a)"),
        "required": pick(["a"], ["b"]),
        "uniqueItems": pick(True, False),
    }
    return {keyword: makers[keyword]() for keyword in chance.sample(list(makers), chance.randint(1, 4))}


def test_simplifying_keeps_a_schemas_values_and_loosening_forbids_none():
    chance = random.Random(0)
    for number in range(300):
        schema = random_schema(chance, number % 3)
        valid = list(filter(jsonschema.Draft202012Validator(schema).is_valid, SAMPLES))
        assert list(filter(jsonschema.Draft202012Validator(simplify(schema)).is_valid, SAMPLES)) == valid, schema
        if valid and number < 100:
            assert accepted(schema, valid, strict=False) == valid, schema


def tagged_union(count):
    branches = {f"B{n}": closed(kind={"const": n}) for n in range(count)}
    return {"oneOf": [ref(name) for name in branches], "$defs": branches}


def shared_enum(count):
    uses = {f"p{n}": {"oneOf": [ref("E"), record(ref("E"))]} for n in range(count)}
    return closed(**uses) | {"$defs": {"E": {"enum": [f"v{n}" for n in range(4 * count)]}}}


def doubling_chain(count):
    links = {f"L{n}": {"oneOf": [ref(f"L{n + 1}")] * 2} for n in range(count)}
    return ref("L0") | {"$defs": links | {f"L{count}": STRING}}


def many_tags(count):
    uses = [{"oneOf": [ref("B")], "discriminator": {"propertyName": f"p{n}"}} for n in range(count)]
    return {"anyOf": uses, "$defs": {"B": {"properties": {f"p{n}": {"const": n} for n in range(count)}}}}


@pytest.mark.parametrize("make", [tagged_union, shared_enum, doubling_chain, many_tags])
def test_the_work_and_the_result_grow_no_faster_than_the_schema(make):
    def cost(count):
        schema = make(count)
        with cProfile.Profile() as profile:
            simple = simplify(schema)
        return pstats.Stats(profile).total_calls, len(json.dumps(simple))

    assert all(large < 2.3 * small for small, large in zip(cost(100), cost(200), strict=True))


def test_a_union_of_many_tags_is_enforced():
    check(tagged_union(300), [{"kind": 299}], [{"kind": 300}])
