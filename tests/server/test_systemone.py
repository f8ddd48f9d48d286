"""A real server on loopback, driven by TypeSafe's own SDK."""

import json
import random
import sys

import pytest
import typesafe_sdk as sdk

import stoker
from tests.decisions.asking import EXACT, QUESTIONS, STATE
from tests.server.harness import NAME, PATIENCE, serving
from tests.tiny import save_tiny

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

KEY, LIMIT = "sesame", 1 << 18
BODY = {"state": STATE, "questions": QUESTIONS}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    save_tiny(folder := tmp_path_factory.mktemp("tiny"))
    with stoker.LLM(folder, **EXACT) as llm:
        yield llm


@pytest.fixture(scope="module")
def served(tiny):
    with serving(tiny, api_key=KEY, max_body_size=LIMIT) as running:
        running.http.headers["authorization"] = f"Bearer {KEY}"
        yield running


def connect(served, key=KEY, **options):
    assert served.url.startswith("http://127.0.0.1:")
    return sdk.TypeSafeClient(api_key=key, base_url=served.url, timeout=PATIENCE, **options)


@pytest.fixture(scope="module")
def client(served):
    with connect(served) as client:
        yield client


def test_the_sdk_gets_typed_answers_under_its_default_model_name(client, tiny):
    questions = {
        "billing": sdk.Noul(instructions="About money?"),
        "tone": sdk.Choice(instructions="Tone?", criteria={"calm": None, "mad": "upset"}),
        "urgency": sdk.Score(criteria=QUESTIONS["urgency"]["criteria"]),
    }
    response = client.system_one(STATE, questions)
    billing, tone, urgency = response.answers.values()
    assert (response.model, response.usage.output_tokens) == (NAME, 0)
    assert response.request_id != client.system_one(STATE, questions).request_id
    assert 0 < billing.noul < 1
    assert tone.choice == max(tone.probabilities, key=tone.probabilities.get)
    assert list(urgency.legend.values()) == QUESTIONS["urgency"]["criteria"]
    assert urgency.score == tiny.decide(STATE, QUESTIONS)["answers"]["urgency"]["score"]


def test_every_listed_model_answers_and_other_clients_keep_their_list(client, served):
    names = [each.name for each in client.models.list().models]
    assert names == [NAME, "jev-latest", "kev-latest"]
    assert {client.system_one("Hi", QUESTIONS, model=name).model for name in names} == {NAME}
    assert served.http.get("/v1/models").json()["data"][0]["id"] == NAME


def test_the_sdk_compresses_a_long_body_and_the_answer_is_the_same(served):
    with connect(served, compression="zstd") as packed, connect(served, compression=False) as plain:
        first, second = (each.system_one("word " * 220, QUESTIONS) for each in (packed, plain))
    assert first.raw_http_response.request.headers["content-encoding"] == "zstd"
    assert first.answers == second.answers


def test_compressed_bodies_are_capped_and_checked(served):
    def post(content, encoding="zstd"):
        return served.http.post("/v1/systemone", content=content, headers={"content-encoding": encoding})

    body = json.dumps(BODY).encode()
    assert post(zstd.compress(body[:9]) + zstd.compress(body[9:].ljust(LIMIT - 9))).status_code == 200
    assert post(zstd.compress(body.ljust(LIMIT + 1))).status_code == 413
    assert post(zstd.compress(b" " * (1 << 20)) * 4000).status_code == 413
    for broken in (body, zstd.compress(body)[:-5]):
        assert "not valid zstd" in post(broken).json()["detail"]
    assert post(body, "gzip").status_code == 415


def choice(criteria):
    return {"questions": {"q": {"type": "choice", "criteria": criteria}}}


@pytest.mark.parametrize(
    ("changes", "location"),
    [
        ({"state": None}, "state"),
        ({"model": 1}, "model"),
        ({"questions": {}}, "questions"),
        ({"questions": {"q": "Why?"}}, "questions.q"),
        ({"questions": {"q": {}}}, "questions.q.type"),
        ({"questions": {"q": {"type": "choice"}}}, "questions.q.choice.criteria"),
        (choice(["a"]), "questions.q.choice.criteria"),
        (choice({"a": 1}), "questions.q.choice.criteria.a"),
        ({"questions": {"q": {"type": "score", "criteria": []}}}, "questions.q.score.criteria"),
        ({"questions": {"q": {"type": "score", "criteria": ["a", None]}}}, "questions.q.score.criteria.1"),
        ({"questions": {"q": {"type": "noul", "criteria": {"yes": "a"}}}}, "questions.q.noul.criteria.yes"),
        ({"thinking": True}, "thinking"),
        ({"thinking_threshold": 2}, "thinking_threshold"),
        ({"orders": 0}, "orders"),
    ],
)
def test_a_wrong_shape_is_a_422_with_its_path(client, changes, location):
    with pytest.raises(sdk.TypeSafeUnprocessableEntityError, match=f"422 {location}: ") as caught:
        client.system_one(STATE, QUESTIONS, extra_body=changes)
    assert caught.value.body["detail"][0]["loc"][0] == "body"
    assert caught.value.request_id


@pytest.mark.parametrize(
    ("changes", "kind", "cause"),
    [
        ({"model": "other"}, "api_usage_error", "does not exist"),
        ({"think": "auto"}, "api_usage_error", "unknown field 'think'"),
        ({"questions": {"q": {"type": "box"}}}, "api_usage_error", "questions.q.type must be"),
        ({"assets": {"a": {}}}, "api_usage_error", "only text"),
        ({"state": "x" * 2048}, "max_tokens_exceeded", r"too long: \d+ tokens > 2048"),
        (choice({}), None, "1 to 255 options"),
        (choice(dict.fromkeys(map(str, range(256)))), None, "1 to 255 options"),
        ({"questions": {"q": {"type": "noul"}}}, None, "needs instructions or criteria"),
        ({"state": json.loads("[" * 33 + "]" * 33)}, None, "nested more than 32"),
        (
            {"questions": dict.fromkeys(map(str, range(65)), QUESTIONS["tone"])}
            | {"thinking": "auto", "thinking_votes": 64},
            None,
            "split the request",
        ),
    ],
)
def test_an_exceeded_limit_is_a_400(client, changes, kind, cause):
    with pytest.raises(sdk.TypeSafeBadRequestError, match=cause) as caught:
        client.system_one(STATE, QUESTIONS, extra_body=changes)
    detail = caught.value.body["detail"]
    assert detail["error_type"] == kind if kind else isinstance(detail, str)


def test_a_wrong_key_bad_json_and_multipart_are_refused_in_the_protocols_shapes(served):
    with connect(served, "wrong") as client, pytest.raises(sdk.TypeSafeAuthenticationError) as caught:
        client.models.list()
    assert caught.value.body["detail"]["error_type"] == "authentication_error"
    response = served.http.post("/v1/systemone", content=b"{", headers={"x-typesafe-request-id": "mine"})
    assert (response.status_code, response.headers["x-typesafe-request-id"]) == (422, "mine")
    assert "multipart" in served.http.post("/v1/systemone", files={"request": b"{}"}).json()["detail"]["message"]


def test_separate_gives_the_same_answers_and_counts_the_state_each_time(served):
    body = BODY | {"thinking": "always", "thinking_budget": 5, "thinking_votes": 2}
    together, apart = (served.http.post(f"/v1/systemone{each}", json=body).json() for each in ("", "/separate"))
    assert apart["answers"] == together["answers"]
    assert apart["usage"]["input_tokens"] > together["usage"]["input_tokens"] + 2 * 80
    latest = served.http.get("/v1/stats").json()["recent"][0]
    assert latest["generated_tokens"] == apart["usage"]["output_tokens"] > 0


def test_permute_shuffles_as_kev_does(served, tiny):
    body = {"request": BODY | {"model": "kev-latest"}, "question": "tone", "n_perm": 4, "seed": 3}
    result, shuffler = served.http.post("/v1/systemone/permute", json=body).json(), random.Random(3)
    criteria = QUESTIONS["tone"]["criteria"]
    assert len(result["runs"]) == 4
    for number, run in enumerate(result["runs"]):
        order = list(criteria)
        if number:
            shuffler.shuffle(order)
        question = QUESTIONS["tone"] | {"criteria": {name: criteria[name] for name in order}}
        assert run["order"] == order
        assert run["probabilities"] == tiny.decide(STATE, {"q": question})["answers"]["q"]["probabilities"]
    calm = [run["probabilities"]["calm"] for run in result["runs"]]
    assert result["spread"]["calm"] == max(calm) - min(calm) > 0
    assert result["argmax_stable"] == (len({run["choice"] for run in result["runs"]}) == 1)
    for changes in ({"question": "billing"}, {"n_perm": 65}, {"seed": "x"}, {"request": {}}):
        response = served.http.post("/v1/systemone/permute", json=body | changes)
        assert (response.status_code, response.json()["detail"][0]["loc"][1]) == (422, *changes)


def test_a_client_that_leaves_aborts_its_questions(tiny):
    with serving(tiny, stalled=True) as served:
        with connect(served, retry=sdk.RetryPolicy(max_retries=0)) as client, pytest.raises(sdk.TypeSafeError):
            client.system_one(STATE, QUESTIONS, timeout=0.2)
        submitted = {served.engine.submitted.get(timeout=PATIENCE)[0].id for _ in QUESTIONS}
        assert {served.engine.aborted.get(timeout=PATIENCE) for _ in QUESTIONS} == submitted
