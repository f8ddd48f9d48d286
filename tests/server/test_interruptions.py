import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection

import openai
import pytest

from stoker.engine.request import Delta, Failed, Prefilled
from stoker.server import transport
from tests.server.harness import HELLO, LEGACY_ROUTE, NAME, PATIENCE, error_of, serving


@pytest.mark.parametrize("stalled", [False, True], ids=["running", "queued"])
@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
def test_a_disconnection_aborts(llm, stream, stalled):
    body = {"prompt": ["One", "Two"], "max_tokens": None, "ignore_eos": True, "stream": stream}
    with serving(llm, stalled=stalled) as served:
        with closing(HTTPConnection("127.0.0.1", served.port)) as connection:
            connection.request("POST", "/v1/completions", json.dumps(body))
            ids = {served.engine.submitted.get(timeout=PATIENCE)[0].id for _ in range(2)}
            if stream and not stalled:
                assert connection.getresponse().readline().startswith(b"data: ")
        assert {served.engine.aborted.get(timeout=PATIENCE) for _ in range(2)} == ids


def test_heartbeats_until_the_first_token(llm, monkeypatch):
    monkeypatch.setattr(transport, "HEARTBEAT_SECONDS", 0.01)
    body = {"model": NAME, "messages": HELLO, "max_tokens": 1, "stream": True}
    with serving(llm, stalled=True) as served, served.http.stream("POST", "/v1/chat/completions", json=body) as reply:
        lines = filter(None, reply.iter_lines())
        assert [next(lines), next(lines)] == [": keep-alive"] * 2
        llm._model.engine.submit(*served.engine.submitted.get(timeout=PATIENCE))
        assert list(lines)[-1] == "data: [DONE]"


@LEGACY_ROUTE
def test_a_failure_in_mid_stream_follows_the_text_so_far(llm):
    with serving(llm, stalled=True) as served:
        stream = served.client.completions.create(model=NAME, prompt="a", stream=True)
        _, sink = served.engine.submitted.get(timeout=PATIENCE)
        for event in (Prefilled(0), Delta(0, 5, "so far"), Failed("a step failed")):
            sink(event)
        assert next(stream).choices[0].text == "so far"
        with pytest.raises(openai.APIError, match="a step failed"):
            next(stream)


def test_a_dead_engine(llm):
    with serving(llm, stalled=True) as served, ThreadPoolExecutor() as pool:
        reply = pool.submit(served.http.post, "/v1/completions", json={"prompt": "a"})
        _, sink = served.engine.submitted.get(timeout=PATIENCE)
        served.engine.healthy = False
        sink(Failed("the engine died"))
        assert error_of(reply.result(), 503)["message"] == "the engine died"
        assert error_of(served.http.get("/health"), 503)["type"] == "server_error"
