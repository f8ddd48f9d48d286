"""Which replica should take a request: the one that holds its prefix, unless that one is much the busier."""

import hashlib
import threading
from collections import Counter, OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import Any

from stoker.server.http.bodies import Json

# How many more requests than the idlest a replica may have, and still get one that carries on from an earlier one.
# Sharing only a beginning, such as a system prompt, earns less, or one replica would draw every new conversation.
_SLACK_TO_CONTINUE, _SLACK_TO_SHARE = 8, 1
_REMEMBERED = 2**17
# In the order of a prompt. Chat, Responses, Messages, Ollama and System One each use some of them.
_HEADINGS = ("model", "cache_salt", "tools", "system", "instructions")
_CONTENTS = ("messages", "input", "prompt", "state")
# Clients add and drop these between turns, and they leave the prompt as it was.
_WRAPPING = frozenset(("cache_control", "type", "id", "status"))
_BLOCK = 64
_MOST_PARTS = 4096


@dataclass(eq=False)
class Ticket:
    """One request's claim on a replica. `response` names a stored response that it needs."""

    affinity: "Affinity"
    keys: Sequence[bytes]
    response: str | None
    shunned: set[str]
    replica: str | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """It is passed along so that the router can see it, and stays in this process."""
        return type(None), ()


class Affinity:
    """It remembers where requests went, and does not see the caches. Any thread may call it."""

    def __init__(self) -> None:
        self._holders: OrderedDict[bytes, dict[str, bool]] = OrderedDict()  # whether a request ended there
        self._load: Counter[str] = Counter()
        self._last_used: dict[str, int] = {}
        self._open: set[Ticket] = set()
        self._clock, self._lock = 0, threading.Lock()

    @contextmanager
    def ticket(self, keys: Sequence[bytes], response: str | None = None) -> Iterator[Ticket]:
        ticket = Ticket(self, keys, response, set())
        with self._lock:
            self._open.add(ticket)
        try:
            yield ticket
        finally:
            with self._lock:
                self._move(ticket, None)
                self._open.remove(ticket)

    def rank(self, ticket: Ticket, replicas: Sequence[str]) -> list[str]:
        """Best first. The best counts as loaded at once, so that a burst is spread out."""
        with self._lock:
            self._move(ticket, None)
            self._last_used = {each: self._last_used.get(each, 0) for each in replicas}
            idlest = min(self._load[each] for each in replicas)
            owners = self._holders.get(ticket.response.encode(), {}) if ticket.response else {}

            def cost(replica: str) -> tuple[int, ...]:
                depth, continues = self._match(ticket.keys, replica)
                load = self._load[replica]
                worth = depth if load - idlest <= (_SLACK_TO_CONTINUE if continues else _SLACK_TO_SHARE) else 0
                return replica in ticket.shunned, replica not in owners, -worth, load, self._last_used[replica]

            ranked = sorted(replicas, key=cost)
            self._move(ticket, ranked[0])
            return ranked

    def accepted(self, ticket: Ticket, replica: str) -> None:
        with self._lock:
            self._move(ticket, replica)
            # The end first, so that it is forgotten before the beginning through which it is found.
            for index, key in enumerate(reversed(ticket.keys)):
                self._remember(key, replica, ends=index == 0)

    def stored(self, response: str, replica: str) -> None:
        with self._lock:
            self._remember(response.encode(), replica, ends=True)

    def _match(self, keys: Sequence[bytes], replica: str) -> tuple[int, bool]:
        """How many of `keys` it holds, and whether these go on from a whole earlier request."""
        depth, continues = 0, False
        for key in keys:
            if replica not in (holders := self._holders.get(key, {})):
                break
            depth += 1
            continues |= holders[replica] and depth < len(keys)
        return depth, continues

    def _remember(self, key: bytes, replica: str, *, ends: bool) -> None:
        holders = {name: ended for name, ended in self._holders.pop(key, {}).items() if name in self._last_used}
        self._holders[key] = holders | {replica: ends or holders.get(replica, False)}
        if len(self._holders) > _REMEMBERED:
            self._holders.popitem(last=False)

    def _move(self, ticket: Ticket, replica: str | None) -> None:
        if ticket.replica:
            self._load -= Counter([ticket.replica])
        ticket.replica = replica if ticket in self._open else None  # the router may be late for a client that left
        if ticket.replica:
            self._clock += 1
            self._load[ticket.replica] += 1
            self._last_used[ticket.replica] = self._clock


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
