import copy
import random
import re

import pytest

from stoker.engine.request import Failed
from stoker.server import transport
from tests.server.blocks.wire import ASKED, BODIES, CITY, events_of
from tests.server.harness import PATIENCE

pytestmark = pytest.mark.parametrize("path", BODIES)


@pytest.fixture(scope="module")
def stalled(stage):
    with stage[0].serving(stalled=True) as served:
        yield served


@pytest.mark.parametrize("outcome", ["answered", "failed", "dropped"])
def test_a_long_prefill_has_heartbeats_that_are_events(bot, stalled, monkeypatch, path, outcome):
    monkeypatch.setattr(transport, "HEARTBEAT_SECONDS", 0.01)
    opening, beat, answered, failed = {
        "/v1/responses": ("response.created", "response.in_progress", "response.completed", "response.failed"),
        "/v1/messages": ("message_start", "ping", "message_stop", "error"),
    }[path]
    with stalled.http.stream("POST", path, json=BODIES[path] | {"stream": True}) as reply:
        events = events_of(reply)
        assert [next(events)["type"] for _ in range(4)] == [opening, beat, beat, beat]
        request, sink = stalled.engine.submitted.get(timeout=PATIENCE)
        if outcome == "answered":
            bot.model.engine.submit(request, sink)
            kinds = [each["type"] for each in events]
            assert kinds[-1] == answered and opening not in kinds
        elif outcome == "failed":
            sink(Failed("the worker died"))
            *_, last = events
            assert (last["type"], last.get("response", last)["error"]["message"]) == (failed, "the worker died")
    if outcome != "answered":
        assert stalled.engine.aborted.get(timeout=PATIENCE) == request.id


def test_an_overlong_prompt_is_refused_before_the_stream_and_a_large_limit_is_clamped(http, path):
    text = " a" * 5000
    long = {"input": text} if path == "/v1/responses" else {"system": text}
    refused = http.post(path, json=BODIES[path] | long | {"stream": True})
    assert refused.status_code == 400
    assert re.fullmatch(r"prompt is too long: 50\d\d tokens > 4096", refused.json()["error"]["message"])
    counter = path + ("/input_tokens" if path == "/v1/responses" else "/count_tokens")
    assert http.post(counter, json=BODIES[path] | long).json()["input_tokens"] > 5000
    assert http.post(path, json=BODIES[path] | {"max_tokens": 10**6, "max_output_tokens": 10**6}).is_success


def test_sampling_fields_reach_the_engine_or_are_refused(bot, http, path):
    given = {"temperature": 0.3, "top_p": 0.8, "top_k": 7, "min_p": 0.1, "seed": 5, "presence_penalty": 0.5}
    http.post(path, json=BODIES[path] | given | {"never_heard_of": 1}).raise_for_status()
    assert {name: getattr(bot.requests[-1].params, name) for name in given} == given
    assert http.post(path, json=BODIES[path] | {"typical_p": 0.5}).status_code == 400


FULL = {
    "/v1/responses": {
        "input": [
            {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "a"}]},
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "b"}], "encrypted_content": "stoker1:?"},
            {"type": "custom_tool_call", "call_id": "c", "name": "g", "namespace": "n", "input": "x"},
            {"type": "custom_tool_call_output", "call_id": "c", "output": [{"type": "input_file"}]},
        ],
        "tools": [
            {"type": "function", "name": "f", "parameters": CITY},
            {"type": "namespace", "name": "n", "tools": [{"type": "custom", "name": "g", "format": {"type": "text"}}]},
        ],
        "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "namespace", "name": "n"}]},
        "reasoning": {"effort": "low", "summary": "auto"},
        "max_output_tokens": 2,
    },
    "/v1/messages": {
        "system": [{"type": "text", "text": "a"}],
        "messages": [
            *ASKED,
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "", "signature": "stoker1:/w=="},
                    {"type": "tool_use", "id": "c", "name": "f", "input": {}},
                ],
            },
            {
                "role": "user",
                "content": [
                    {"type": "tool_result", "tool_use_id": "c", "content": [{"type": "text", "text": "b"}]},
                    {"type": "document", "source": {"type": "content", "content": "c"}},
                ],
            },
        ],
        "tools": [{"name": "f", "input_schema": CITY, "input_examples": [{}]}],
        "tool_choice": {"type": "auto"},
        "thinking": {"type": "enabled", "budget_tokens": 1},
        "max_tokens": 2,
    },
}


def places(value):
    for key in range(len(value)) if isinstance(value, list) else value if isinstance(value, dict) else ():
        yield value, key
        yield from places(value[key])


def test_no_mangled_body_gives_a_500(http, path):
    assert http.post(path, json=BODIES[path] | FULL[path]).is_success
    rng = random.Random(0)
    for _ in range(200):
        body = copy.deepcopy(BODIES[path] | FULL[path])
        holder, key = rng.choice(list(places(body)))
        holder[key] = rng.choice([None, -1, True, "", "x", [], [1], [{}], {}, {"type": []}])
        assert http.post(path, json=body).status_code in (200, 400, 404), body
