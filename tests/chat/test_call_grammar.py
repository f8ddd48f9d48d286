"""Whatever a model writes under a call's grammar parses as a call, and jsonschema accepts its arguments."""

import itertools
import json
import random

import jsonschema
import numpy as np
import pytest

from stoker.chat.conversation import Tool
from stoker.chat.formats.grammar import call_grammar
from stoker.chat.formats.pattern import ReplyFormat
from stoker.chat.formats.table import TOOL_FORMATS
from stoker.chat.formats.writing import write_calls
from stoker.chat.parsing.reply import ReplyParser
from stoker.engine.grammar.compiler import Grammars
from stoker.engine.request import Request, SamplingParams
from tests.chat.templates import messages_of
from tests.engine.schemas import DEFINITIONS, random_object
from tests.scripted import tokenizer_for

SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "minLength": 1, "maxLength": 6},
        "days": {"anyOf": [{"type": "integer", "minimum": 1, "maximum": 9}, {"type": "null"}]},
        "place": {"$ref": "#/$defs/place"},
        "unit": {"enum": ["c", "f"]},
    },
    "required": ["city", "unit"],
    "$defs": {"place": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2}},
}
TOOLS = Tool("get", "", SCHEMA, strict=True), Tool("get_time", strict=True)
GOOD = "get", {"city": "Oslo", "days": 2, "place": [True], "unit": "c"}


class Bound:
    def __init__(self, name, *, required, tools=TOOLS, **constraint):
        self.form = form = TOOL_FORMATS[name]
        thoughts = messages_of(name)
        self.tokenizer = tokenizer_for(" ".join((*form.markers, thoughts.answer if thoughts else "")), small=True)
        self.layout = ReplyFormat(form, tools, thoughts, parallel_calls=name != "gpt-oss")
        grammar = call_grammar(self.layout, self.tokenizer.special_ids, SamplingParams(**constraint), required=required)
        request = Request("", [0], SamplingParams(grammar=grammar))
        self.start = Grammars(self.tokenizer, self.tokenizer.vocab_size).compile(request).matcher

    def accepts(self, text):
        matcher, tokens = self.start.deep_copy(), self.tokenizer.encode(text, add_special_tokens=False)
        return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()

    def babble(self, generator):
        matcher, tokens = self.start.deep_copy(), []
        while not matcher.is_stopped():
            mask = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
            tokens.append(int(generator.choice(np.flatnonzero(mask))))
            assert matcher.consume_token(tokens[-1]), matcher.get_error()
        return self.tokenizer.decode(token for token in tokens if token not in self.tokenizer.stop_ids)


@pytest.mark.parametrize("name", TOOL_FORMATS)
def test_a_required_call_is_always_valid(name):
    bound, schemas = Bound(name, required=True), {tool.name: tool.parameters for tool in TOOLS}
    assert bound.accepts(write_calls(bound.form, [GOOD]))
    assert not bound.accepts("No.")
    for seed in range(12):
        text = bound.babble(random.Random(seed))
        parsed = ReplyParser(bound.layout).push(text, "stop")
        assert parsed.calls, text
        assert not parsed.text, text
        for call in parsed.calls:
            jsonschema.validate(json.loads(call.arguments), schemas[call.name])


@pytest.mark.parametrize("name", TOOL_FORMATS)
def test_a_strict_tool_leaves_the_choice_but_binds_the_call(name):
    bound = Bound(name, required=False)
    answer, thoughts = "No < or [ today.", bound.layout.reasoning
    assert bound.accepts(thoughts.answer + answer + thoughts.answer_end if thoughts else answer)
    assert bound.accepts(write_calls(bound.form, [GOOD]))
    for bad in (("get", {"city": "Oslo"}), ("get", GOOD[1] | {"days": 10}), ("put", {})):
        assert not bound.accepts(write_calls(bound.form, [bad])), bad


@pytest.mark.parametrize("name", ["hermes", "llama-3", "llama-4", "granite", "mistral-nemo"])
def test_a_json_answer_may_start_as_a_call_does(name):
    schema = {"anyOf": [{"type": "array"}, {"type": "object", "properties": {"name": {}}, "required": ["name"]}]}
    bound = Bound(name, required=False, json_schema=schema)
    for text in ('{"name": "Ada"}', '[{"name": "Ada"}]', write_calls(bound.form, [GOOD])):
        assert bound.accepts(text), text
    assert not bound.accepts('{"age": 36}')


@pytest.mark.parametrize("name", TOOL_FORMATS)
@pytest.mark.parametrize("strict", [False, True])
def test_arguments_come_in_any_order_and_only_once(name, strict):
    bound = Bound(name, required=True, tools=(Tool("get", "", SCHEMA, strict=strict),))
    for order in itertools.permutations(GOOD[1].items()):
        assert bound.accepts(write_calls(bound.form, [("get", dict(order))])), order
    twice = write_calls(bound.form, [("get", GOOD[1] | {"dayz": 3})]).replace("dayz", "days")
    assert not bound.accepts(twice)


@pytest.mark.parametrize("name", TOOL_FORMATS)
def test_calls_generated_from_a_schema_are_accepted_whole(name):
    for seed in range(8):
        rng = random.Random(seed)
        schema, draw = random_object(rng, 1)
        schema["$defs"] = DEFINITIONS
        bound = Bound(name, required=True, tools=(Tool("get", "", schema, strict=True),))
        for _ in range(4):
            text = write_calls(bound.form, [("get", draw())])
            assert bound.accepts(text), (schema, text)


_KIND = {"properties": {"kind": {"type": "string"}}}
_CODE = {"properties": {"code": {"type": "string"}}, "required": ["code"]}


@pytest.mark.parametrize("name", TOOL_FORMATS)
@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(
    "schema",
    [
        _KIND | {"if": {"required": ["kind"]}, "then": _CODE},
        _KIND | {"dependencies": {"kind": _CODE}},
        {"anyOf": [_KIND, _CODE]},
        _KIND | {"additionalProperties": {"type": "string"}},
        _KIND | {"patternProperties": {"^c": {"type": "string"}}},
    ],
)
def test_an_argument_is_kept_with_its_type_wherever_the_schema_mentions_it(name, strict, schema):
    bound = Bound(name, required=True, tools=(Tool("get", "", schema, strict=strict),))
    text = write_calls(bound.form, [("get", arguments := {"kind": "zip", "code": "10115"})])
    assert bound.accepts(text)
    [call] = ReplyParser(bound.layout).push(text, "stop").calls
    assert json.loads(call.arguments) == arguments


@pytest.mark.parametrize("name", TOOL_FORMATS)
def test_the_keys_of_a_map_need_not_be_identifiers(name):
    bound = Bound(name, required=True, tools=(Tool("get", "", {"properties": {"headers": {"type": "object"}}}),))
    arguments = {"headers": {"Content-Type": "a", "2024": 1, "first name": None, "größe": 2, "a/b.c": True}}
    text = write_calls(bound.form, [("get", arguments)])
    assert bound.accepts(text)
    [call] = ReplyParser(bound.layout).push(text, "stop").calls
    assert json.loads(call.arguments) == arguments


def test_a_header_tells_the_user_from_a_tool_that_starts_alike():
    bound = Bound("glimmer", required=False, tools=(Tool("update", strict=True), Tool("user_info", strict=True)))
    assert bound.accepts(write_calls(bound.form, [("update", {}), ("user_info", {})]))
    assert bound.accepts(" to=user<|message|>Yes.")


def test_inkling_may_speak_and_then_call():
    bound = Bound("inkling", required=False)
    call = '<|message_model|>get<|content_invoke_tool_json|>{"name":"get","args":{"city":"Oslo","unit":"c"}}'
    assert bound.accepts(f"<|message_model|><|content_text|>Looking.<|end_message|>{call}<|end_message|>")
