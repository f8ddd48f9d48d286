"""Images by every route, through each protocol's own client."""

import json
import threading
from concurrent.futures import CancelledError

import anthropic
import ollama
import pytest
from typer.testing import CliRunner

from stoker.chat.images.encoder import Encoder
from stoker.cli import app
from tests.chat.images.towers import data_url, encoded, file_of, picture, question
from tests.server.harness import NAME, PATIENCE, error_of, serving

IMAGE = picture(40, 24)
PART = {"type": "image_url", "image_url": {"url": data_url(IMAGE)}}
TEXT = {"type": "text", "text": "What?"}
CHAT = "/v1/chat/completions"


def block(data):
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}


def chat_body(*parts, role="user", **fields):
    return {"model": NAME, "messages": [{"role": role, "content": list(parts)}], "max_tokens": 2} | fields


@pytest.fixture(scope="module")
def served(seeing):
    with serving(seeing) as running:
        yield running


def last_request(served):
    return [served.engine.submitted.get(timeout=PATIENCE) for _ in range(served.engine.submitted.qsize() or 1)][-1][0]


def test_every_protocol_gives_the_same_prompt_and_reply(served, seeing):
    expected = seeing.chat([question(file_of(IMAGE), "What?")], max_tokens=5, temperature=0)
    claude = anthropic.Anthropic(base_url=served.url, api_key="none", max_retries=0)
    llama, options = ollama.Client(served.url), {"num_predict": 5, "temperature": 0}
    items = [{"type": "input_image", "image_url": data_url(IMAGE)}, {"type": "input_text", "text": "What?"}]
    chat = chat_body(PART, TEXT, max_tokens=5, temperature=0)
    messages = chat_body(block(encoded(IMAGE)), TEXT)["messages"]
    chunks = served.client.chat.completions.create(**chat, stream=True)
    response = served.client.responses.create(
        model=NAME, input=[{"role": "user", "content": items}], max_output_tokens=5, temperature=0
    )
    message = claude.messages.create(model=NAME, messages=messages, max_tokens=5, extra_body={"temperature": 0})
    asked = {"role": "user", "content": "What?", "images": [file_of(IMAGE)]}
    generated = llama.generate(NAME, "What?", images=[file_of(IMAGE)], options=options)
    replies = [
        served.client.chat.completions.create(**chat).choices[0].message.content,
        "".join(chunk.choices[0].delta.content or "" for chunk in chunks),
        response.output_text,
        message.content[0].text,
        llama.chat(NAME, [asked], options=options).message.content,
        generated.response,
    ]
    assert replies == [expected.text] * 6 and generated.context is None
    for _ in replies:
        request = served.engine.submitted.get(timeout=PATIENCE)[0]
        assert request.prompt == expected.prompt_token_ids and len(request.media) == 1

    assert claude.messages.count_tokens(model=NAME, messages=messages).input_tokens == len(request.prompt)
    assert served.http.post("/tokenize", json=chat).json()["tokens"] == request.prompt
    served.client.responses.create(model=NAME, input="Why?", previous_response_id=response.id, max_output_tokens=1)
    assert last_request(served).media[0].key == request.media[0].key
    assert "vision" in llama.show(NAME).capabilities and served.http.get("/props").json()["modalities"]["vision"]


def test_images_in_tool_results_follow_their_results(served):
    uses = [{"type": "tool_use", "id": name, "name": "look", "input": {}} for name in "abc"]
    contents = {"c": "AAAA", "b": encoded(picture(64, 32)), "a": encoded(picture(32, 64))}
    results = [
        {"type": "tool_result", "tool_use_id": name, "content": [block(data)]} for name, data in contents.items()
    ]
    turns = [{"role": "user", "content": "Go"}, {"role": "assistant", "content": uses}]
    body = {"model": NAME, "max_tokens": 1, "messages": [*turns, {"role": "user", "content": results}]}
    assert served.http.post("/v1/messages", json=body).status_code == 200
    request = last_request(served)
    assert [each.grid for each in request.media] == [(8, 4), (4, 8)]
    assert "[image left out: the image is corrupt" in served.pool.entries[0].model.detokenize(request.prompt)


def test_low_detail(served, monkeypatch):
    monkeypatch.setattr("stoker.chat.images.vision._LOW_DETAIL_TOKENS", 8)
    for detail, grid in (("high", (6, 12)), ("low", (2, 4))):
        part = {"type": "image_url", "image_url": {"url": data_url(picture(96, 48)), "detail": detail}}
        served.client.chat.completions.create(**chat_body(part))
        assert last_request(served).media[0].grid == grid


def part_with(url):
    return {"type": "image_url", "image_url": {"url": url}}


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (chat_body(part_with(data_url(file_of(IMAGE)[:200])), stream=True), "is corrupt"),
        (chat_body(part_with("data:image/png;base64,?")), "not valid base64"),
        (chat_body(part_with(data_url(picture(1, 300)))), "200 times the other"),
        (chat_body(part_with("cat.png")), "--allowed-image-folder"),
        (chat_body(part_with(["a"])), "as a data URL"),
        (chat_body({"type": "image_url"}), "as a data URL"),
        (chat_body(PART, role="system"), "only a user's message or a tool's result"),
    ],
    ids=range(7),
)
def test_a_bad_image_gets_a_400(served, body, message):
    error = error_of(served.http.post(CHAT, json=body), 400)
    assert message in error["message"] and (error["param"], error["code"]) == (
        "messages[0].content[0]",
        "invalid_image",
    )


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        (CHAT, None, "--allowed-image-host"),
        ("/v1/messages", chat_body(block("AAAA")), "messages[0].content[0]: the image is corrupt"),
        (
            "/v1/responses",
            {"input": [{"role": "user", "content": [{"type": "input_image", "file_id": "a"}]}]},
            "data URL",
        ),
        ("/api/chat", {"messages": [{"role": "user", "images": ["AAAA"]}]}, "messages[0].images[0]: the image is"),
        ("/api/generate", {"prompt": "a", "images": ["AAAA"], "raw": True}, "images cannot be used, with raw"),
        ("/api/generate", {"prompt": "a", "images": ["AAAA"], "context": [1]}, "context cannot be used with images"),
    ],
    ids=range(6),
)
def test_each_protocol_says_what_is_wrong(served, path, body, message):
    response = served.http.post(path, json={"model": NAME} | (body or chat_body(part_with(f"{served.url}/a.png"))))
    assert response.status_code == 400 and message in response.text


def test_a_stream_begins_before_the_image_is_encoded_and_leaving_stops_that(served, monkeypatch):
    begun, stopped = threading.Event(), threading.Event()

    def endless(self, piece, check):
        begun.set()
        with pytest.raises(CancelledError):
            for _ in range(PATIENCE * 100):
                check()
                stopped.wait(0.01)
        stopped.set()
        check()

    monkeypatch.setattr(Encoder, "encode", endless)
    with served.http.stream(
        "POST", CHAT, json=chat_body(part_with(data_url(picture(11, 11))), stream=True)
    ) as response:
        assert response.status_code == 200 and begun.wait(PATIENCE)
        assert served.http.post(CHAT, json=chat_body(TEXT)).status_code == 200
    assert stopped.wait(PATIENCE)


def test_a_batch_file(qwen, tmp_path):
    IMAGE.save(file := tmp_path / "a.png")
    parts = {"data": PART, "file": part_with(file.as_uri()), "bad": part_with("data:,")}
    bodies = {name: chat_body(part, temperature=0, logprobs=True, model=None) for name, part in parts.items()}
    lines = (json.dumps({"custom_id": name, "url": CHAT, "body": body}) for name, body in bodies.items())
    (tmp_path / "in.jsonl").write_text("\n".join(lines))
    files = [f"{tmp_path}/in.jsonl", "-o", f"{tmp_path}/out.jsonl", "--allowed-image-folder", str(tmp_path)]
    CliRunner().invoke(app, ["batch", str(qwen.folder), *files], catch_exceptions=False)
    done = {each["custom_id"]: each["response"] for each in map(json.loads, (tmp_path / "out.jsonl").open())}
    assert done["data"]["body"]["choices"] == done["file"]["body"]["choices"] and done["bad"]["status_code"] == 400
