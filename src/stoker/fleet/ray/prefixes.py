"""Fingerprints of a request's beginnings, in any protocol, without a tokenizer."""

import hashlib
from collections.abc import Iterator
from itertools import islice

from stoker.server.http.bodies import Json

# In the order of a prompt. Chat, Responses, Messages, Ollama and System One each use some of them.
_HEADINGS = ("model", "cache_salt", "tools", "system", "instructions")
_CONTENTS = ("messages", "input", "prompt", "state")
# Clients add and drop these between turns, and they leave the prompt as it was.
_WRAPPING = frozenset(("cache_control", "type", "id", "status"))
_BLOCK = 64
_MOST_PARTS = 4096


def fingerprints(body: Json) -> list[bytes]:
    """One for each message, or each block of a raw prompt. Each depends on all that comes before it."""
    digest = hashlib.blake2b(digest_size=12)
    digest.update(_text([body.get(name) for name in _HEADINGS]))
    found = []
    for part in islice(_parts(body), _MOST_PARTS):
        digest.update(_text(part) + b"\0")
        found.append(digest.digest())
    return found


def _parts(body: Json) -> Iterator[object]:
    for name in _CONTENTS:
        match content := body.get(name):
            case str() if name == "input":
                yield {"role": "user", "content": content}
            case str() | [int(), *_]:
                # A last, partial block will have changed by the next turn.
                whole = len(content) // _BLOCK * _BLOCK or len(content)
                yield from (content[start : start + _BLOCK] for start in range(0, whole, _BLOCK))
            case list():
                yield from content
            case dict():
                yield content


def _text(value: object) -> bytes:
    pieces, rest = [], [value]
    while rest:
        match item := rest.pop():
            case dict():
                rest += (item[key] for key in sorted(item, reverse=True) if key not in _WRAPPING)
            case list():
                rest += reversed(item)
            case _ if item is not None:
                pieces.append(str(item))
    return "\1".join(pieces).encode(errors="replace")
