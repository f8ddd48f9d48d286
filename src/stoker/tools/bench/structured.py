"""What a JSON schema costs in decode speed."""

from contextlib import closing
from dataclasses import replace

from stoker.config import Config
from stoker.engine.request import SamplingParams
from stoker.llm.loading import load_model
from stoker.tools.bench.decoding import Comparison, by_turns, compare, decode, small_cache

_BOOK = {
    "title": {"type": "string", "maxLength": 60},
    "year": {"type": "integer", "minimum": 1500, "maximum": 2030},
    "genre": {"enum": ["novel", "poetry", "history", "science"]},
    "tags": {"type": "array", "items": {"type": "string"}, "maxItems": 3},
    "summary": {"type": "string"},
}
_SCHEMA = {
    "type": "array",
    "minItems": 100,  # so that the reply is as long as the free one
    "items": {"type": "object", "properties": _BOOK, "required": list(_BOOK), "additionalProperties": False},
}
_PROMPT = "A JSON list of famous books, each with a title, a year, a genre, tags and a summary:\n\n"


def measure_structured(config: Config, tokens: int, rounds: int) -> Comparison:
    model = load_model(small_cache(config))
    params = SamplingParams(max_tokens=tokens, temperature=0.8, ignore_eos=True)
    with closing(model.engine):
        pairs = by_turns(
            lambda seed: decode(model, _PROMPT, replace(params, seed=seed)),
            lambda seed: decode(model, _PROMPT, replace(params, seed=seed, json_schema=_SCHEMA)),
            rounds,
        )
    return compare(pairs)
