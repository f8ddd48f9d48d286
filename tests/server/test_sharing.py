"""One server among many clients: their caches, and their places in its queue."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.server.harness import NAME, PATIENCE, error_of, serving

TEXT = "A long enough text that only this file sends, " * 4
MESSAGES = [{"role": "user", "content": TEXT}]
BODIES = {
    "/v1/completions": {"prompt": TEXT, "max_tokens": 1},
    "/v1/chat/completions": {"messages": MESSAGES, "max_tokens": 1, "best_of": 2},
    "/v1/responses": {"input": TEXT, "max_output_tokens": 16},
    "/v1/messages": {"messages": MESSAGES, "max_tokens": 1},
    "/api/chat": {"messages": MESSAGES, "stream": False, "options": {"num_predict": 1}},
    "/v1/systemone": {"state": TEXT, "questions": {"a": {"type": "noul", "instructions": "Long?"}}},
}


@pytest.mark.parametrize("path", BODIES)
def test_only_the_same_salt_finds_a_cached_prompt(served, path):
    def cached(salt):
        before = served.engine.stats().cached_tokens
        response = served.http.post(path, json=BODIES[path] | {"model": NAME, "cache_salt": salt})
        assert response.is_success, response.text
        return served.engine.stats().cached_tokens - before

    served.engine.flush_cache()
    assert [cached("one"), cached("two"), cached(None)] == [0, 0, 0]
    assert cached("one") > 30


@pytest.mark.parametrize("salt", ["", 1, ["a"]])
def test_a_bad_salt(http, salt):
    response = http.post("/v1/completions", json={"prompt": "a", "cache_salt": salt})
    assert error_of(response, 400)["param"] == "cache_salt"


def test_a_full_queue_is_a_429_in_every_protocol(llm):
    with serving(llm, stalled=True, max_requests=1) as served, ThreadPoolExecutor() as pool:
        first = pool.submit(served.http.post, "/v1/completions", json=BODIES["/v1/completions"])
        held = served.engine.submitted.get(timeout=PATIENCE)
        refusals = [served.http.post(path, json=body | {"model": NAME}) for path, body in BODIES.items()]
        healthy = served.http.get("/health").is_success
        served.engine.stalled = False
        served.engine.submit(*held)
        assert first.result().is_success and healthy
        for refusal in refusals:
            assert (refusal.status_code, refusal.headers["retry-after"]) == (429, "1")
            assert "--max-requests" in json.dumps(refusal.json())
        assert served.http.post("/v1/completions", json=BODIES["/v1/completions"]).is_success
