import pickle
from collections import Counter
from contextlib import ExitStack

import pytest

from stoker import ConfigError
from stoker.config import ServerConfig
from stoker.fleet.ray.affinity import Affinity, fingerprints

REPLICAS = ["a", "b", "c"]


def chat(*texts, system="Be brief."):
    turns = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
    return {"model": "m", "messages": [{"role": "system", "content": system}, *turns]}


def route(affinity, body, stack=None, replicas=REPLICAS, response=None):
    """With a `stack`, the request stays in flight."""
    with ExitStack() as own:
        ticket = (stack or own).enter_context(affinity.ticket(fingerprints(body), response))
        best = affinity.rank(ticket, replicas)[0]
        affinity.accepted(ticket, best)
        return best


def blocks(text, **more):
    return [{"type": "text", "text": text, **more}]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (chat("Hi"), chat("Hi", "Hello", "More")),
        (chat(blocks("Hi", cache_control={"type": "ephemeral"})), chat("Hi", "Hello", blocks("More"))),
        ({"input": "Hi"}, {"input": [{"type": "message", "role": "user", "content": blocks("Hi")}, {"role": "x"}]}),
        ({"prompt": "word " * 30}, {"prompt": "word " * 60}),
        ({"prompt": list(range(100))}, {"prompt": list(range(200))}),
    ],
)
def test_a_follow_up_begins_with_the_fingerprints_of_its_first_turn(first, second):
    before, after = fingerprints(first), fingerprints(second)
    assert before and before == after[: len(before)] and len(after) > len(before)


@pytest.mark.parametrize("change", [{"model": "adapter"}, {"tools": [{"name": "f"}]}, {"system": "Other"}])
def test_what_heads_a_prompt_changes_every_fingerprint(change):
    assert not set(fingerprints(chat("Hi"))) & set(fingerprints(chat("Hi") | change))


def test_chats_with_one_system_prompt_spread_out_and_then_stay_put():
    affinity = Affinity()
    with ExitStack() as stack:
        homes = [route(affinity, chat(f"Topic {index}"), stack) for index in range(30)]
    assert all(9 <= count <= 11 for count in Counter(homes).values())
    with ExitStack() as stack:
        order = sorted(range(30), key=lambda index: index * 7 % 30)
        assert all(route(affinity, chat(f"Topic {i}", "Yes", "More"), stack) == homes[i] for i in order)


def test_a_swamped_replica_gives_up_its_conversation():
    affinity = Affinity()
    home = route(affinity, chat("Hi"))
    with ExitStack() as stack:
        taken = [route(affinity, chat("Hi", "Yes", f"More {index}"), stack) for index in range(10)]
    assert taken[:9] == [home] * 9 and taken[9] != home


def test_a_conversation_moves_when_its_replica_goes_and_stays_there():
    affinity = Affinity()
    home = route(affinity, chat("Hi"))
    left = [each for each in REPLICAS if each != home]
    moved = route(affinity, chat("Hi", "Yes", "More"), replicas=left)
    assert route(affinity, chat("Hi", "Yes", "More", "Yes", "Again"), replicas=[*left, "new"]) == moved


def test_a_stored_response_is_asked_of_its_replica_however_busy():
    affinity = Affinity()
    route(affinity, {})
    affinity.stored("resp_1", "b")
    with ExitStack() as stack:
        assert {route(affinity, {}, stack, response="resp_1") for _ in range(20)} == {"b"}


def test_a_client_that_left_adds_no_load():
    affinity = Affinity()
    home = route(affinity, chat("Hi"))
    for _ in range(20):
        with affinity.ticket(fingerprints(chat("Hi", "Yes", "More"))) as ticket:
            assert pickle.loads(pickle.dumps(ticket)) is None
        affinity.rank(ticket, [home])
    assert route(affinity, chat("Hi", "Yes", "More")) == home


def test_a_range_of_replicas_must_not_be_empty():
    with pytest.raises(ConfigError, match="max_replicas is 2"):
        ServerConfig(model="m", replicas=3, max_replicas=2)
