"""What the core does for any protocol, shown on a made-up one."""

import json

import pytest

from stoker.engine.request import Delta, SamplingParams
from stoker.llm.job import Job
from stoker.server import app, transport
from stoker.server.exchange import Exchange
from stoker.server.http.framing import NDJSON, ndjson, sse
from stoker.server.protocol import ModelRoute, Protocol, Route
from tests.server.harness import NAME, PATIENCE, error_of, serving

KEY = {"x-api-key": "key"}


class Lines(Exchange):
    def answer(self):
        return {"text": self.job.completions()[0].text}

    def first_frames(self):
        return ndjson({"open": True})

    def frames(self):
        return b"".join(ndjson({"text": event.text}) for _, event in self.job.take() if isinstance(event, Delta))

    def last_frames(self):
        return ndjson({"done": True})

    def heartbeat(self):
        return ndjson({})


def say(model, body):
    params = SamplingParams(max_tokens=3, temperature=0)
    return Lines(Job(model.engine, [model.plain_request("One, two,", params)]), body.get("stream", False))


TOY = Protocol(
    [
        ModelRoute("/toy/say", say),
        Route("GET", "/toy/echo/{word}", lambda call: dict(call.params)),
        Route("GET", "/toy/broken", lambda call: 1 / 0),
        Route("GET", "/v1/models", lambda call: {each.name: each.state for each in call.pool.entries}),
    ],
    error_body=lambda problem: {"oops": problem.status},
    stream_type=NDJSON,
    model_name=lambda body: body.get("name"),
    prefix="/toy/",
    header="toy-version",
)


@pytest.fixture(scope="module")
def toy(llm):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(app, "protocols", lambda config, real=app.protocols: [*real(config), TOY])
        with serving(llm, api_key="key", max_body_size=1000, alias=("claude-*",)) as served:
            yield served


@pytest.mark.parametrize(
    ("status", "method", "path", "headers", "body"),
    [
        (400, "POST", "/toy/say", KEY, "{"),
        (401, "POST", "/toy/say", {}, "{}"),
        (403, "POST", "/toy/say", KEY | {"origin": "https://site.example"}, "{}"),
        (403, "POST", "/toy/say", KEY | {"host": "site.example"}, "{}"),
        (404, "POST", "/toy/say", KEY, '{"name": "other"}'),
        (404, "GET", "/toy/nothing", KEY, ""),
        (404, "GET", "/nothing", KEY | {"toy-version": "1"}, ""),
        (405, "GET", "/toy/say", KEY, ""),
        (413, "POST", "/toy/say", KEY, " " * 1001),
        (500, "GET", "/toy/broken", KEY, ""),
    ],
)
def test_every_error_has_the_protocols_shape(toy, status, method, path, headers, body):
    response = toy.http.request(method, path, headers=headers, content=body)
    assert (response.status_code, response.json()) == (status, {"oops": status})


def test_a_header_wins_a_shared_path(toy):
    assert toy.client.models.list().data[0].id == NAME
    assert toy.http.get("/v1/models", headers=KEY | {"toy-version": "1"}).json() == {NAME: "loaded"}


def test_parameters_head_and_a_trailing_slash(toy):
    assert toy.http.get("/toy/echo/a/?b=c", headers=KEY).json() == {"word": "a", "b": "c"}
    assert toy.http.head("/health").status_code == 200


def test_a_stream_opens_at_once_and_beats_in_its_own_framing(toy, llm, monkeypatch):
    whole = toy.http.post("/toy/say", json={}, headers={"authorization": "Bearer key"}).json()["text"]
    toy.engine.submitted.get()
    monkeypatch.setattr(transport, "HEARTBEAT_SECONDS", 0.01)
    monkeypatch.setattr(toy.engine, "stalled", True)
    with toy.http.stream("POST", "/toy/say", json={"stream": True}, headers=KEY) as reply:
        lines = map(json.loads, reply.iter_lines())
        assert (reply.headers["content-type"], next(lines), next(lines)) == (NDJSON, {"open": True}, {})
        llm._model.engine.submit(*toy.engine.submitted.get(timeout=PATIENCE))
        *texts, last = lines
    assert ("".join(each.get("text", "") for each in texts), last) == (whole, {"done": True})


def test_an_alias_is_answered_under_the_true_name(toy):
    body = {"prompt": "a", "max_tokens": 0}
    assert toy.http.post("/v1/completions", json=body | {"model": "claude-x"}, headers=KEY).json()["model"] == NAME
    refused = toy.http.post("/v1/completions", json=body | {"model": "gpt-5"}, headers=KEY)
    assert "--alias" in error_of(refused, 404)["message"]


def test_a_named_event():
    assert sse({"a": "\n"}, "ping") == b'event: ping\ndata: {"a":"\\n"}\n\n'
