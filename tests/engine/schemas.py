"""Random schemas, each with a function that draws its instances, and the ways in which models spell an instance."""

import json
import re

DEFINITIONS = {"tree": {"type": "array", "items": {"$ref": "#/$defs/tree"}}}
_NAMES = ["a", "ab", "b_c", "Name", "type", "x1"]
_LEAVES = [
    (
        {"type": "string"},
        ["", "café Müller", "日本語 😀", 'a "b" \\ c/d', "1\n2\t3", "\x1b[0m\x7f", "<b>&</b>"],
    ),
    ({"type": "string", "minLength": 2, "maxLength": 3}, ["😀é", "a\nb", '""']),
    ({"type": "string", "pattern": "^[a-zé/]+( [^ ]+)?$"}, ["café", "a/b 😀", 'a "']),
    ({"type": "string", "pattern": r"\d-\w"}, ["é 1-a é", "0-_"]),
    ({"type": "string", "pattern": r"^(?!x)[\w-.]{2,}$"}, ["a-b.c", "ax"]),
    ({"type": "string", "pattern": r"^\p{Lu}\p{L}*$"}, ["Émile", "Ж"]),
    ({"type": "string", "format": "date-time"}, ["2024-02-29T10:00:00Z", "1999-12-31T23:59:59.250+01:00"]),
    ({"type": "string", "format": "uri"}, ["https://example.com/a?b=1&c=%20#d"]),
    ({"type": "string", "format": "ipv6"}, ["2001:db8::1", "::ffff:192.168.0.1"]),
    ({"type": "string", "format": "colour", "not": {"const": "red"}}, ["teal"]),
    ({"type": "integer"}, [0, -12, 2**70]),
    ({"type": "integer", "multipleOf": 7, "minimum": 1, "maximum": 2**64}, [7, 700]),
    ({"type": "integer", "exclusiveMinimum": 2**53, "maximum": 2**63 - 1}, [2**53 + 1, 2**63 - 1]),
    ({"type": "number", "multipleOf": 0.25}, [-0.5, 1.0, 2.75]),
    ({"type": "number", "multipleOf": 2}, [-4, 6]),
    ({"type": "number"}, [1, -0.5, 1e-7, 6.02e23]),
    ({"type": "number", "minimum": 0, "maximum": 1}, [0, 0.0, 1.0, 0.25, 5e-05]),
    ({"type": "number", "exclusiveMinimum": -1e20, "exclusiveMaximum": -1}, [-1.001, -3e17]),
    ({"type": ["boolean", "null"]}, [True, False, None]),
    ({"enum": ["é", "a/b", 'a"b', "😀", 3, 2.5, None]}, ["é", "a/b", 'a"b', "😀", 3, 2.5, None]),
    ({"const": {"k": [1, "é"], "j": None}}, [{"j": None, "k": [1, "é"]}]),
    ({"oneOf": [{"type": "string", "maxLength": 1}, {"type": "string", "minLength": 3}]}, ["a", "abc"]),
    ({"type": "array", "items": {"enum": [1, 2, 3]}, "uniqueItems": True}, [[], [3, 1], [2, 3, 1]]),
    ({"type": "array", "prefixItems": [{"type": "integer"}], "items": {"type": "null"}}, [[], [1], [1, None, None]]),
    ({"type": "object", "propertyNames": {"pattern": "^k"}, "minProperties": 1}, [{"k": 1}, {"kb": [], "ka": {}}]),
    ({"type": "object", "patternProperties": {"^n": {"type": "null"}}, "maxProperties": 2}, [{"z": 1, "no": None}]),
    ({"$ref": "#/$defs/tree"}, [[], [[[]], []]]),
    ({"description": "anything"}, [1.5, "é", [{"a": None}]]),
]


def random_schema(rng, depth=0):
    kind = rng.choice(["leaf"] * depth * 2 + ["object", "object", "array", "anyOf"]) if depth < 3 else "leaf"
    if kind == "leaf":
        schema, values = rng.choice(_LEAVES)
        return schema, lambda: rng.choice(values)
    if kind == "object":
        return random_object(rng, depth + 1)
    (first, draw), (second, draw_second) = (random_schema(rng, depth + 1) for _ in range(2))
    if kind == "anyOf":
        return {"anyOf": [first, second]}, lambda: rng.choice([draw, draw_second])()
    least, most = sorted(rng.choices(range(4), k=2))
    schema = {"type": "array", "items": first, "minItems": least, "maxItems": most}
    return schema, lambda: [draw() for _ in range(rng.randint(least, most))]


def random_object(rng, depth):
    members = {name: random_schema(rng, depth) for name in rng.sample(_NAMES, rng.randint(1, 4))}
    required = [name for name in members if rng.random() < 0.5]
    others, is_open = random_schema(rng, 3), rng.random() < 0.5

    def draw():
        present = [(name, each) for name, (_, each) in members.items() if name in required or rng.random() < 0.6]
        present += [(name, others[1]) for name in ("abc", "other") if is_open and rng.random() < 0.5]
        return {name: each() for name, each in rng.sample(present, len(present))}

    properties = {name: schema for name, (schema, _) in members.items()}
    rest = others[0] if is_open else False
    counts = rng.choice([{}, {"minProperties": len(required), "maxProperties": len(members) + 2}])
    schema = {"type": "object", "properties": properties, "required": required, "additionalProperties": rest}
    return schema | counts, draw


def spellings(value):
    """As Python, JavaScript, C#, Go and PHP write it."""
    plain = json.dumps(value, ensure_ascii=False)
    yield from (plain, json.dumps(value), json.dumps(value, ensure_ascii=False, separators=(",", ":")))
    yield from (json.dumps(value, indent=4), json.dumps(value, indent="\t").replace("\n", "\r\n"))
    yield re.sub(r"\\\\|\\u(\w{4})", lambda each: "\\u" + each[1].upper() if each[1] else each[0], json.dumps(value))
    for escapes in ({"<": r"\u003c", ">": r"\u003e", "&": r"\u0026"}, {"/": r"\/"}):
        yield plain.translate(str.maketrans(escapes))
