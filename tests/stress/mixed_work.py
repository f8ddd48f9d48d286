"""The soak's requests, and what of an answer must not depend on the load."""

import json
import string
from typing import NamedTuple

from tests.stress.rig import ADAPTER, BASE

SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 8}, "tags": {"type": "array", "maxItems": 2}},
    "required": ["name"],
}
QUESTIONS = {
    "team": {"type": "choice", "instructions": "Which?", "criteria": {"billing": None, "cards": None, "other": None}},
    "angry": {"type": "noul", "instructions": "Angry?"},
}
# Ids, clocks, and counts of cached tokens.
_VARYING = {"id", "created", "created_at", "completed_at", "usage", "latency_ms"}


class Work(NamedTuple):
    kind: str
    path: str
    body: dict


def words(rng, length):
    return "".join(rng.choices(string.ascii_lowercase + "     ", k=length))


def invent(rng, openings):
    """Prompts often begin alike, so that prefixes are shared, split and evicted."""
    text = rng.choice(openings)[: rng.choice([0, 40, 150, 600])] + words(rng, rng.choice([3, 30, 120]))
    common = {"model": rng.choice([BASE, BASE, ADAPTER])} | rng.choice([{}, {}, {"cache_salt": words(rng, 9)}])
    sampled = common | {"seed": rng.randrange(2**32), "temperature": 1.0, "max_tokens": rng.choice([4, 24, 64])}
    chat = sampled | {"messages": [{"role": "user", "content": text}]}
    kinds = {
        "short": ("/v1/completions", sampled | {"prompt": text[-3:], "max_tokens": 2}),
        "long": ("/v1/completions", sampled | {"prompt": words(rng, 900), "max_tokens": 256, "ignore_eos": True}),
        "stream": ("/v1/chat/completions", chat | {"stream": True, "logprobs": True}),
        "forks": ("/v1/completions", sampled | {"prompt": text, "n": 4, "logprobs": 1}),
        "best_of": ("/v1/chat/completions", chat | {"best_of": 3}),
        "grammar": ("/v1/chat/completions", chat | {"json_schema": SCHEMA, "stream": rng.random() < 0.5}),
        "decision": ("/v1/systemone", common | {"state": text, "questions": QUESTIONS}),
        "messages": ("/v1/messages", chat),
        "embedding": ("/v1/embeddings", common | {"input": [text, text[:20]]}),
    }
    [kind] = rng.choices(list(kinds), [0.3 if kind == "long" else 1 for kind in kinds])
    return Work(kind, *kinds[kind])


def essence(work, data):
    if not work.body.get("stream"):
        return json.loads(data, object_hook=lambda found: {k: v for k, v in found.items() if k not in _VARYING})
    *frames, last = (line.removeprefix(b"data: ") for line in data.splitlines() if line.startswith(b"data: "))
    assert last == b"[DONE]", f"a stream ended with {last!r}"
    choices = [choice for frame in frames for choice in json.loads(frame)["choices"]]
    logprobs = [each for choice in choices for each in (choice.get("logprobs") or {}).get("content") or ()]
    return "".join(each["delta"].get("content") or "" for each in choices), logprobs, choices[-1]["finish_reason"]
