"""Constraints and reasoning, on a random model that knows nothing of either."""

import json
import pickle
import random
import re
import subprocess
import sys
from queue import SimpleQueue

import jsonschema
import pytest
import tokenizers

from stoker.checkpoint.tokenizer import Tokenizer
from stoker.config import Config
from stoker.engine.grammar.vocabulary import Vocabulary
from stoker.engine.request import LOOP, Failed, Reasoning, Request, SamplingParams
from stoker.engine.stopping import has_looped
from stoker.errors import RequestError
from stoker.llm.loading import load_model
from tests.tiny import random_tokens, save_tiny

PROMPT, EOS = random_tokens(20), 257
# Tokens that straddle markers, in the padding of the tiny vocabulary.
ADDED = ["<think>", "</think>", "]x", "]\n", "\n\n"]
THINK, OPEN = Reasoning("<think>", "</think>"), Reasoning("<think>", "</think>", inside=True)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    save_tiny(folder := tmp_path_factory.mktemp("llama"))
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.add_tokens(ADDED)
    backend.save(str(folder / "tokenizer.json"))
    return str(folder)


@pytest.fixture(scope="module")
def model(folder):
    model = load_model(Config(model=folder, threads=1))
    yield model
    model.engine.close()


def generate(model, reasoning=None, favour=(), **params):
    """Each choice's text and last event. `favour` has biases by a token's text."""
    bias = {model.tokenizer.encode(text, add_special_tokens=False)[0]: value for text, value in dict(favour).items()}
    params = SamplingParams(**{"seed": 0, "max_tokens": 200, "logit_bias": bias} | params)
    events, texts, last = SimpleQueue(), [""] * params.n, {}
    model.engine.submit(Request("a", PROMPT, params, reasoning=reasoning), events.put)
    events.get(timeout=60)
    while len(last) < params.n:
        event = events.get(timeout=60)
        assert not isinstance(event, Failed), event
        texts[event.choice_index] += event.text
        if event.finish_reason:
            last[event.choice_index] = event
    return [(text, last[index]) for index, text in enumerate(texts)]


def random_schema(rng, depth=0):
    leaves = [
        {"type": "string", "minLength": 1, "maxLength": 4},
        {"type": "string", "pattern": "^[a-c]{2}-[0-9]$"},
        {"type": "integer", "minimum": -7, "maximum": 120},
        {"type": "number", "exclusiveMinimum": 0, "maximum": 1.5},
        {"type": "number", "exclusiveMinimum": -1.5, "exclusiveMaximum": -1},
        {"type": "integer", "multipleOf": 7, "minimum": 1, "maximum": 2**64},
        {"type": ["boolean", "null"]},
        {"type": "array", "prefixItems": [{"const": 1}, {"oneOf": [{"type": "null"}, {"const": ""}]}], "items": False},
        {"type": "object", "patternProperties": {"^x$": {"const": 0}}, "additionalProperties": False},
        {"enum": ["é", 'a"b', 3, "</s>"]},
    ]
    kind = rng.choice(["leaf"] * depth * 2 + ["object", "array", "anyOf"]) if depth < 3 else "leaf"
    if kind == "leaf":
        return rng.choice(leaves)
    children = [random_schema(rng, depth + 1) for _ in range(rng.randint(1, 3))]
    if kind == "object":
        properties = dict(zip("abc", children, strict=False))
        return {"type": kind, "properties": properties, "required": ["a"], "additionalProperties": False}
    return {"anyOf": children} if kind == "anyOf" else {"type": kind, "items": children[0], "maxItems": 3}


def test_whatever_finishes_validates(model):
    finished = 0
    for seed in range(25):
        schema = random_schema(random.Random(seed))
        for text, last in generate(model, json_schema=schema, seed=seed, n=4, favour={",": 2, "]": 2, "}": 2}):
            if last.finish_reason == "stop":
                jsonschema.validate(json.loads(text), schema)
                finished += 1
    assert finished > 80


def test_a_property_may_be_named_like_a_keyword(model):
    properties = {"x-guidance": {"const": {"maximum": 1.5, "exclusiveMinimum": 0}}}
    schema = {"type": "object", "properties": properties, "required": ["x-guidance"], "additionalProperties": False}
    ((text, _),) = generate(model, json_schema=schema, favour=dict.fromkeys(" \n\r\t", -100))
    assert json.loads(text) == {"x-guidance": {"maximum": 1.5, "exclusiveMinimum": 0}}


def test_json_that_a_stop_string_cuts_is_not_passed_off_as_finished(model):
    ((text, last),) = generate(model, json_schema={"const": "a b"}, stop="b")
    assert (text, last.finish_reason, last.stop_reason) == ('"a ', "length", "b")


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"regex": r"[a-f]{3}/\d+é"}, r"[a-f]{3}/\d+é"),
        ({"choices": ["yes", "yes, sir", 'n"o', "😀", "</s>"]}, 'yes|yes, sir|n"o|😀|</s>'),
        ({"choices": [f"item {number}" for number in range(3000)]}, r"item \d+"),
        ({"grammar": 'start: "(" start ")" | "x"'}, r"\(*x\)*"),
        ({"grammar": 'root ::= ("a" | "b") [0-9]'}, "[ab][0-9]"),
        ({"grammar": 'start: <[256]> "<think>" "a"', "skip_special_tokens": False}, "<s><think>a"),
        ({"regex": "ab?", "ignore_eos": True}, "ab?"),
    ],
)
def test_each_kind_of_constraint(model, constraint, pattern):
    for text, last in generate(model, n=8, **constraint):
        assert re.fullmatch(pattern, text) and last.finish_reason == "stop"


def test_whitespace_is_bounded(model):
    ((text, last),) = generate(model, json_schema={"type": "object"}, favour={" ": 100, "}": 50})
    assert (text, last.finish_reason) == ("{" + " " * 32 + "}", "stop")


@pytest.mark.parametrize(
    ("params", "cause"),
    [
        ({"json_schema": {"type": "colour"}}, "Invalid type: colour"),
        ({"json_schema": {"minLength": "two"}}, "minLength is malformed"),
        ({"json_schema": {"pattern": "(a"}}, "pattern is malformed"),
        ({"json_schema": {"$ref": "#"}}, "no text can satisfy it"),
        ({"json_schema": {"const": {1, 2}}}, "cannot be used"),
        ({"json_schema": {"uniqueItems": True, "x-guidance": {"lenient": True}}}, "x-guidance"),
        ({"json_schema": {"type": "integer", "minimum": 0.2, "maximum": 0.8}}, "no text can satisfy it"),
        ({"json_schema": {"required": [f"p{index}" for index in range(10_001)]}}, "over the limit of 10000"),
        ({"json_schema": "{}"}, "must be an object"),
        ({"regex": "(a"}, "unclosed group"),
        ({"regex": "\ud800"}, "surrogates"),
        ({"grammar": "start: missing"}, "missing"),
        ({"grammar": "root ::= ("}, "GBNF"),
        ({"choices": []}, "one or more"),
        ({"choices": "ab"}, "a list"),
        ({"regex": "a", "grammar": "b"}, "together"),
        ({"regex": "a", "min_tokens": 3}, "decides where"),
        ({"thinking_budget": -1}, "at least 0"),
    ],
)
def test_a_bad_constraint_is_refused_with_its_cause(model, params, cause):
    with pytest.raises(RequestError, match=cause) as caught:
        pickle.loads(pickle.dumps(model.engine.checker))(Request("a", PROMPT, SamplingParams(**params)))
    assert caught.value.param == list(params)[-1]


def test_a_grammar_that_leads_nowhere_fails_the_request(model):
    with pytest.raises(AssertionError, match="the grammar could not be followed"):
        generate(model, grammar='start: /[ab]/ endless\nendless: endless "c"')


def test_reasoning_is_free_and_the_answer_is_bound(model):
    replies = generate(model, OPEN, regex="[0-9]{3}", n=8, favour={"</think>": 4, "</s>": 4}, thinking_budget=60)
    assert all(re.fullmatch(r"(?s).*</think>\n{0,4}\d{3}", text) for text, _ in replies)
    assert len({last.reasoning_tokens for _, last in replies}) > 2


@pytest.mark.parametrize("reasoning", [THINK, Reasoning("[a]", "[/a]")])
def test_a_model_may_reason_or_not(model, reasoning):
    replies = generate(model, reasoning, regex=r"\[[b-c]\]", n=24, thinking_budget=5)
    start, end = re.escape(reasoning.start), re.escape(reasoning.end)
    for text, last in replies:
        assert re.fullmatch(rf"(?s)({start}.*{end}\n*)?\[[b-c]\]", text)
        assert text.startswith(reasoning.start) == (last.reasoning_tokens > 0)
    assert len({text.startswith(reasoning.start) for text, _ in replies}) == 2


def test_no_token_runs_past_the_closing_marker_into_a_bound_answer(model):
    closing = Reasoning("[", "]", inside=True)
    assert generate(model, closing, regex="a", favour={"]x": 100, "]\n": 50, "a": 20})[0][0] == "]\na"
    assert generate(model, closing, stop="x", favour={"]x": 100})[0][0] == "]"


def test_an_answer_can_have_its_own_header(model):
    harmony = Reasoning("<s>think:", "<s>.", answer="<s>say:")
    replies = generate(model, harmony, regex="a", n=12, thinking_budget=0, skip_special_tokens=False)
    assert {text for text, _ in replies} == {"<s>say:a", "<s>think:<s>.<s>say:a"}


def test_a_budget_closes_the_reasoning(model):
    for reasoning, expected in ((OPEN, 4), (Reasoning("[a]", "[/a]", inside=True), 7)):
        ((text, last),) = generate(model, reasoning, favour={"z": 100}, thinking_budget=3, max_tokens=9)
        assert (text, last.reasoning_tokens) == (f"zzz{reasoning.end}" + "z" * (9 - expected), expected)


def test_stop_strings_apply_only_to_the_answer(model):
    ((text, last),) = generate(model, OPEN, favour={"z": 100}, thinking_budget=3, stop="zz")
    assert (text, last.stop_reason) == ("zzz</think>", "zz")
    assert generate(model, OPEN, favour={"\n": 100}, thinking_budget=1, stop="\n", max_tokens=3)[0][0] == "\n</think>\n"
    assert generate(model, THINK, favour={"<": 100}, stop="<<")[0][0] == ""
    assert generate(model, Reasoning("<<", ">"), favour={"<": 100}, stop="<", max_tokens=3)[0][0] == "<<<"


def test_a_loop_is_cut_short_only_on_request(model):
    ((text, last),) = generate(model, favour={"z": 100}, stop_on_loop=True)
    assert (len(text), last.finish_reason, last.stop_reason) == (192, "length", LOOP)
    assert len(generate(model, favour={"z": 100})[0][0]) == 200


@pytest.mark.parametrize("period", [1, 7, 50, 512])
def test_loops_of_any_length_are_found_and_near_repeats_are_not(period):
    passage = [0] * 40 + random_tokens(472) if period == 512 else random_tokens(period)
    looping = random_tokens(100, 1) + passage * (2600 // period)
    first = next(count for count in range(len(looping)) if has_looped(looping[:count], count))
    assert 0 <= first - 100 - max(192, 4 * period) < 16
    counting = [token for line in range(40) for token in (*passage[:50], 1000 + line)]
    assert not any(has_looped(counting[:count], count) for count in range(len(counting)))


def test_forced_text_gains_no_space_from_the_tokenizer():
    pieces = ["▁", "a", "b", "\n", "ab", "▁ab"]
    bpe = tokenizers.models.BPE({piece: index for index, piece in enumerate(pieces)}, [("a", "b"), ("▁", "ab")])
    backend = tokenizers.Tokenizer(bpe)
    backend.pre_tokenizer, backend.decoder = tokenizers.pre_tokenizers.Metaspace(), tokenizers.decoders.Metaspace()
    vocabulary = Vocabulary(Tokenizer(backend), len(pieces))
    assert (vocabulary(b"ab"), vocabulary(b" ab")) == ([4], [5])


def test_a_seed_for_the_engine_makes_unseeded_requests_repeatable(folder):
    def replies():
        model = load_model(Config(model=folder, threads=1, seed=3))
        texts = [generate(model, seed=None, max_tokens=8, ignore_eos=True)[0][0] for _ in range(2)]
        model.engine.close()
        return texts

    first = replies()
    assert first == replies() and first[0] != first[1]


def test_the_libraries_are_not_imported_until_they_are_needed():
    code = "import sys, stoker.server.app, stoker.llm; assert not {'llguidance', 'jsonschema_rs'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", code], check=True)
