"""A schema's grammar rules out only what the schema does, and the check of the finished reply rules out the rest."""

import datetime
import enum
import ipaddress
import itertools
import json
import operator
import pathlib
import random
import uuid
from decimal import Decimal
from typing import Annotated, Any, Literal

import jsonschema
import pydantic
import pytest

from stoker.chat import reply_check
from stoker.chat.reply_check import ReplyCheck
from stoker.engine.grammar.compiler import Grammars
from stoker.engine.request import Request, SamplingParams
from stoker.errors import RequestError
from tests.engine.schemas import DEFINITIONS, random_schema, spellings
from tests.scripted import tokenizer_for

DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}
TEXT, WHOLE = {"type": "string"}, {"type": "integer"}


@pytest.fixture(scope="module")
def grammar():
    """From a schema to a test of whether a model could write a text under it, mask by mask."""
    tokenizer = tokenizer_for(" ", small=True)
    grammars = Grammars(tokenizer, tokenizer.vocab_size)

    def of(schema):
        start = grammars.compile(Request("", [0], SamplingParams(json_schema=schema))).matcher

        def accepts(text):
            matcher = start.deep_copy()
            for token in tokenizer.encode(text, add_special_tokens=False):
                if not matcher.compute_bitmask()[token // 8] >> token % 8 & 1:
                    assert not matcher.is_error(), matcher.get_error()
                    return False
                matcher.consume_token(token)
            return matcher.is_accepting()

        return accepts

    return of


@pytest.mark.parametrize("seeds", [range(40), pytest.param(range(40, 1000), marks=pytest.mark.slow)])
def test_instances_of_a_schema_are_accepted_whole_in_every_spelling(grammar, seeds):
    for seed in seeds:
        schema, draw = random_schema(random.Random(seed))
        schema = schema | {"$defs": DEFINITIONS}
        accepts, check = grammar(schema), ReplyCheck(schema)
        for value in (draw() for _ in range(3)):
            for text in spellings(value):
                assert accepts(text), (seed, text)
                assert not check.of_answer(text), (seed, text)


@pytest.mark.parametrize("kind", ["number", "integer"])
def test_exactly_the_numbers_within_the_bounds_are_accepted(grammar, kind):
    bounds = [-(2**63), -1, 0, 1e-7, 0.25, 1.05, 10, 2**53 + 1]
    sizes = ["0.1", "0.25", "0.250", "0.251", "1", "1.00", "1.01", "1.5", "9", "10", "11", "5e-05", "1E-7", "2.6e-1"]
    sizes += ["1e1", "1.1e+15", str(2**53 + 1), str(2**63)]
    texts = ["0", "0.0", *sizes, *(f"-{each}" for each in sizes)]
    lower = {"minimum": operator.ge, "exclusiveMinimum": operator.gt}
    upper = {"maximum": operator.le, "exclusiveMaximum": operator.lt}
    for (low, high), below, above in itertools.product(itertools.combinations(bounds, 2), lower, upper):
        accepts = grammar({"type": [kind, "null"], below: low, above: high})
        for text in texts:
            within = lower[below](Decimal(text), Decimal(str(low))) and upper[above](Decimal(text), Decimal(str(high)))
            assert accepts(text) == (within and (kind == "number" or text.lstrip("-").isdigit())), (low, high, text)


@pytest.mark.parametrize("step", [0.01, 0.125, 0.25, 0.5, 1, 2, 2.5])
@pytest.mark.parametrize("bounds", [{}, {"minimum": -4, "maximum": 4}])
def test_exactly_the_multiples_of_a_step_are_accepted(grammar, step, bounds):
    accepts = grammar({"items": {"type": "number", "multipleOf": step} | bounds})
    sizes = ["0.1", "0.125", "0.25", "0.3", "0.5", "0.75", "1", "1.0", "1.5", "2.5", "3", "4", "4.0", "5.0", "19.99"]
    for text in ("0", "0.0", *sizes, *(f"-{each}" for each in sizes)):
        allowed = not Decimal(text) % Decimal(str(step)) and (not bounds or abs(Decimal(text)) <= 4)
        assert accepts(f"[{text}, {text}]") == allowed, text


def test_a_number_that_suits_two_alternatives_leaves_both_open(grammar):
    short = {"items": {"type": "number"}, "maxItems": 1}
    accepts = grammar({"anyOf": [short, {"items": {"type": "number", "minimum": 0, "maximum": 1}}]})
    assert accepts("[5e-05, 0.5]") and not accepts("[5e05, 0.5]")


def test_a_name_that_the_schema_does_not_mention_waits_for_the_required_ones(grammar):
    schema = {"properties": {"a": WHOLE}, "required": ["a"]}
    accepts = grammar(schema)
    assert accepts('{"a": 1, "z": 2}') and not accepts('{"z": 2, "a": 1}')
    invited, others = grammar(schema | {"additionalProperties": True}), {f"z{each}": 0 for each in range(15)}
    assert invited(json.dumps(others | {"a": 1} | {f"y{each}": 0 for each in range(20)}))
    assert not invited(json.dumps(others | {"y": 0, "a": 1}))


def test_an_object_may_have_thousands_of_optional_properties(grammar):
    names = [f"field_{index}" for index in range(5000)]
    accepts = grammar({"properties": dict.fromkeys(names, WHOLE), "required": names[:1]})
    assert accepts(json.dumps(dict.fromkeys([names[4999], names[0], names[100]], 1)))
    assert not accepts('{"field_4000": "a"}')


def test_required_properties_too_many_to_tell_apart_come_in_order(grammar):
    names = [f"p{index}" for index in range(70)]
    accepts = grammar({"properties": {"other": WHOLE}, "required": names})
    assert accepts(json.dumps(dict.fromkeys(["other", *names], 1)))
    assert not accepts(json.dumps(dict.fromkeys(names[:-1], 1)))


@pytest.mark.parametrize(
    ("name", "texts"),
    [
        ("date", "2024-02-29 2023-02-29 1900-02-29 2000-02-29 2024-04-31 2024-12-31 2024-13-01 24-01-01"),
        ("date-time", "2024-01-31T23:59:59Z 2024-01-31t00:00:00.5-08:00 2024-01-31T24:00:00Z 2024-01-31T10:00:00"),
        ("email", "a.b+c@example.co.uk o'x@a.b a..b@a.b a@-b.c @a.b a"),
        ("hostname", "a a-b.example a-.b a_b"),
        ("ipv4", "0.0.0.0 255.1.10.199 256.0.0.1 01.2.3.4 1.2.3"),
        ("ipv6", ":: ::1 1:: 1:2:3:4:5:6:7:8 1:2:3:4:5:6:7:: 1::2::3 1:2:3:4:5:6:7 1:2:3:4::5:6:7:8 1::d6:1.2.3.4"),
        ("uri", "http://a:b@[::1]:80/c?d=/?#e mailto:a@b urn:a:b file:///a //a http://a:b http://a/%2 http://é a"),
        ("uuid", "123e4567-E89B-02d3-0456-426614174000 123e4567e89b42d3a456426614174000"),
    ],
)
def test_a_format_is_the_same_to_the_grammar_and_the_validator(grammar, name, texts):
    schema = TEXT | {"format": name}
    accepts, check = grammar(schema), ReplyCheck(schema)
    verdicts = [(accepts(text), not check.of_answer(text)) for text in map(json.dumps, texts.split())]
    assert set(verdicts) == {(True, True), (False, False)}, verdicts


# The schema, an instance, a value that breaks it, and whether the grammar alone rules that out.
KEYWORDS = [
    ({"oneOf": [WHOLE, {"type": "number", "minimum": 2}]}, 1, 3, False),
    ({"type": "string", "not": {"const": "x"}}, "y", "x", False),
    ({"items": TEXT, "uniqueItems": True}, ["a", "b"], ["a", "a"], False),
    ({"items": {"enum": ["a", "b"]}, "uniqueItems": True}, ["b", "a"], ["a", "a"], True),
    ({"contains": {"const": 1}}, [0, 1], [0], False),
    (DRAFT_7 | {"dependencies": {"a": ["b"]}}, {"a": 1, "b": 2}, {"a": 1}, False),
    (DRAFT_7 | {"dependencies": {"a": {"required": ["b"]}}}, {"b": 2}, {"a": 1}, False),
    ({"if": {"required": ["a"]}, "then": {"required": ["b"]}}, {}, {"a": 1}, False),
    ({"propertyNames": {"enum": ["a", "b"]}}, {"b": 1}, {"c": 1}, True),
    ({"propertyNames": {"type": "string", "maxLength": 1}}, {"é": 1}, {"ab": 1}, True),
    ({"minProperties": 2, "maxProperties": 2}, {"a": 1, "b": 2}, {"a": 1}, True),
    ({"required": ["a"], "minProperties": 2}, {"a": 1, "b": 2}, {"a": 1}, True),
    (
        {"properties": {"b": WHOLE, "c": WHOLE}, "required": ["a"], "maxProperties": 2},
        {"c": 1, "a": 2},
        {"b": 1, "c": 1, "a": 1},
        True,
    ),
    ({"allOf": [{"properties": {"a": WHOLE}}], "unevaluatedProperties": False}, {"a": 1}, {"b": 1}, True),
    ({"if": {"properties": {"a": WHOLE}}, "unevaluatedProperties": False}, {"a": 1}, {"b": 1}, False),
    ({"pattern": r"^(?=.*\d)\w+$"}, "a1", "ab", False),
    ({"pattern": r"^(.)\1$"}, "aa", "ab", False),
    (
        DRAFT_7 | {"items": [WHOLE], "additionalItems": False},
        [1],
        [1, 2],
        True,
    ),
    ({"$schema": "http://json-schema.org/draft-04/schema#", "minimum": 1, "exclusiveMinimum": True}, 2, 1, True),
    ({"$defs": {"n": WHOLE | {"$anchor": "n"}}, "items": {"$ref": "#n"}}, [1], ["a"], True),
]


@pytest.mark.parametrize(("schema", "good", "bad", "by_grammar"), KEYWORDS)
def test_every_keyword_is_enforced_or_checked(grammar, schema, good, bad, by_grammar):
    reference = jsonschema.validators.validator_for(schema)(schema)
    assert reference.is_valid(good) and not reference.is_valid(bad)
    accepts, check = grammar(schema), ReplyCheck(schema)
    assert accepts(json.dumps(good)) and not check.of_answer(json.dumps(good))
    assert "breaks its schema" in check.of_answer(json.dumps(bad))
    assert accepts(json.dumps(bad)) != by_grammar


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"type": "string", "nullable": True}, None),
        ({"type": "", "enum": None, "items": None, "description": ""}, 1),
        ({"type": "string", "format": "time"}, "10:15:00"),
        ({"type": "string", "format": "time", "pattern": r"^\d\d:\d\d$"}, "10:15"),
        ({"type": "string", "pattern": r"^\é{x}[\d-.]$"}, "é{x}-"),
        (
            {"properties": {"a": {"id": "/a", "items": {"$ref": "#/definitions/n"}}}, "definitions": {"n": WHOLE}},
            {"a": [1]},
        ),
    ],
)
def test_the_dialects_of_schema_generators_are_read_as_they_are_meant(grammar, schema, value):
    assert grammar(schema)(json.dumps(value)) and not ReplyCheck(schema).of_answer(json.dumps(value))


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    kittens: list["Cat"] = []


class Dog(pydantic.BaseModel, extra="allow"):
    kind: Literal["dog"]


Colour = enum.Enum("Colour", {"RED": "red", "TEAL": "teal"})
ID = "123e4567-e89b-42d3-a456-426614174000"
PYDANTIC = [
    (set[str], ["a"]),
    (frozenset[Colour], ["teal"]),
    (tuple[int, str], [1, "a"]),
    (tuple[float, ...], [1e-9, 2]),
    (dict[Colour, int], {"teal": 1}),
    (dict[int, Any], {"1": [None]}),
    (dict[uuid.UUID, bool], {ID: True}),
    (dict[Annotated[str, pydantic.Field(pattern="^k")], int], {"key": 1}),
    (Annotated[Cat | Dog, pydantic.Field(discriminator="kind")], {"kind": "cat", "kittens": [{"kind": "cat"}]}),
    (Dog | None, {"kind": "dog", "age": 3}),
    (Annotated[str, pydantic.Field(pattern=r"(?i)^[a-f]+\z", max_length=9)], "aBc"),
    (Annotated[str, pydantic.Field(pattern="^[[:upper:]][[:alpha:]-]+[^[:digit:][:space:]][[:punct:]]+$")], "Aa-bé[{~"),
    (Annotated[float, pydantic.Field(gt=0, multiple_of=0.25)], 1.75),
    (Decimal, "-12.50"),
    (Annotated[Decimal, pydantic.Field(max_digits=5, decimal_places=2)], "123.45"),
    (datetime.datetime, "2024-02-29T10:00:00+01:00"),
    (datetime.date, "2024-02-29"),
    (datetime.time, "10:15:00.5"),
    (datetime.timedelta, 3605.5),
    (pydantic.UUID4, ID),
    (pathlib.Path, "/tmp/é"),
    (pydantic.HttpUrl, "https://example.com/a?b=c"),
    (pydantic.PostgresDsn, "postgres://a@b:1,c:2/d"),
    (ipaddress.IPv4Address, "10.0.0.1"),
    (pydantic.IPvAnyNetwork, "2001:db8::/32"),
    (bytes, "abc"),
    (pydantic.Base64Str, "aGk="),
    (pydantic.SecretStr, "secret"),
    (pydantic.ByteSize, "1 KiB"),
    (pydantic.JsonValue, {"a": [1, None]}),
    (complex, "1+2j"),
]


@pytest.mark.parametrize(("kind", "value"), PYDANTIC)
def test_what_pydantic_writes_is_accepted_under_its_schema(grammar, kind, value):
    adapter = pydantic.TypeAdapter(kind)
    schema, text = adapter.json_schema(), adapter.dump_json(adapter.validate_python(value)).decode()
    assert grammar(schema)(text) and not ReplyCheck(schema).of_answer(text)


@pytest.mark.parametrize("keyword", ["$ref", "$dynamicRef"])
def test_a_reference_never_reads_a_file(grammar, tmp_path, keyword):
    (file := tmp_path / "schema.json").write_text("{}")
    for schema in ({keyword: file.as_uri()}, {"$id": f"{tmp_path.as_uri()}/", "not": {keyword: file.name}}):
        with pytest.raises(RequestError, match="no other is fetched"):
            grammar(schema)


def fanning_out(keyword):
    levels = {str(at): {keyword: [{"$ref": f"#/$defs/{at + 1}", "minLength": n} for n in (0, 1)]} for at in range(60)}
    return {"$defs": levels | {"60": TEXT}}


@pytest.mark.parametrize(
    "schema",
    [
        fanning_out("oneOf") | {"if": {}, "then": {"$ref": "#/$defs/0"}},
        fanning_out("anyOf") | {"if": {}, "then": {"$ref": "#/$defs/0"}},
        {"items": {"anyOf": [{"pattern": r"^(?:(?=a)a|a)*(b)\1$"}, {}]}},
    ],
)
def test_a_check_that_would_take_for_ever_is_given_up(grammar, schema, monkeypatch):
    monkeypatch.setattr(reply_check, "_SECONDS", 0.1)
    monkeypatch.setattr(reply_check, "_SECONDS_A_CHARACTER", 0)
    grammar(schema)
    assert "cannot be checked" in ReplyCheck(schema).of_answer(
        json.dumps(["a" * 40] * 10_000 if "items" in schema else 1)
    )


def test_alternatives_that_multiply_are_refused(grammar):
    with pytest.raises(RequestError, match="combine in too many ways"):
        grammar(fanning_out("anyOf") | {"$ref": "#/$defs/0"})
