"""One client, template or child process does not hold up the others."""

import json
import select
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, nullcontext
from http.client import HTTPConnection, IncompleteRead

import psutil
import pytest

from stoker.chat import renderer
from stoker.engine.request import Delta, Prefilled
from stoker.server import transport, web
from stoker.server.http import connections
from stoker.system import children
from tests.fleet.services import wait_for
from tests.scripted import scripted
from tests.server.harness import HELLO, NAME, PATIENCE, error_of, serving

CHAT = {"model": NAME, "messages": HELLO, "max_tokens": 2}
TEXT = {"model": NAME, "prompt": "Hi", "max_tokens": 2}


def connect(served):
    return closing(socket.create_connection(("127.0.0.1", served.port), PATIENCE))


def head(path, size):
    return f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {size}\r\n\r\n".encode()


@pytest.mark.parametrize("sent", [b"", b"POST /v1/comp", head("/v1/completions", 99) + b"{"])
def test_idle_connections_make_way_for_a_request(llm, monkeypatch, caplog, sent):
    monkeypatch.setattr(web, "raise_file_limit", lambda: 16)
    with serving(llm) as served, ExitStack() as stack:
        idle = [stack.enter_context(connect(served)) for _ in range(12)]
        for each in idle:
            each.sendall(sent)
        assert served.http.post("/v1/completions", json=TEXT).status_code == 200
        assert "idle ones are being closed" in caplog.text
        assert select.select(idle, [], [], PATIENCE)[0]


@pytest.mark.parametrize("stalled", [False, True])
def test_idle_connections_cut_a_reply_short_only_if_its_reader_has_stalled(llm, monkeypatch, stalled):
    monkeypatch.setattr(web, "raise_file_limit", lambda: 16)
    monkeypatch.setattr(connections, "_STALLED_SECONDS", 0 if stalled else PATIENCE)
    with serving(llm, stalled=True) as served, ExitStack() as stack:
        reader = stack.enter_context(closing(HTTPConnection("127.0.0.1", served.port, timeout=PATIENCE)))
        reader.request("POST", "/v1/completions", json.dumps(TEXT))
        _, sink = served.engine.submitted.get(timeout=PATIENCE)
        sink(Prefilled(0))
        sink(Delta(0, 5, "a" * 2**25, finish_reason="stop"))  # more than the kernel's buffers hold
        reply = reader.getresponse()
        idle = [stack.enter_context(connect(served)) for _ in range(14)]
        assert select.select(idle, [], [], PATIENCE)[0]
        with pytest.raises(IncompleteRead) if stalled else nullcontext():
            assert len(json.load(reply)["choices"][0]["text"]) == 2**25


def test_a_stream_that_nobody_reads_lets_its_model_go(llm):
    body = json.dumps(TEXT | {"stream": True}).encode()
    with serving(llm, stalled=True) as served, connect(served) as reader:
        reader.sendall(head("/v1/completions", len(body)) + body)
        _, sink = served.engine.submitted.get(timeout=PATIENCE)
        sink(Prefilled(0))
        sink(Delta(0, 5, "a" * 2**25))  # more than the kernel's buffers hold
        assert reader.recv(2**16, socket.MSG_PEEK)
        wait_for(lambda: len(reader.recv(2**16, socket.MSG_PEEK)) > 2**12, "the stream to block")
        sink(Delta(0, 5, "b", finish_reason="stop"))
        assert served.http.post("/v1/models/unload", json={"model": NAME}).json()["state"] == "unloaded"


def test_few_large_bodies_are_in_hand_at_once(llm, monkeypatch):
    monkeypatch.setattr(transport, "_LARGEST_BODIES", 1)
    padded = json.dumps(TEXT).encode() + b" " * 9 * 2**20
    with serving(llm, stalled=True) as served:
        with connect(served) as first:
            first.sendall(head("/v1/completions", len(padded)) + padded)
            served.engine.submitted.get(timeout=PATIENCE)
            assert error_of(served.http.post("/tokenize", content=padded), 429)["code"] == "queue_full"
            assert served.http.post("/tokenize", json={"prompt": "Hi"}).status_code == 200
        wait_for(lambda: served.http.post("/tokenize", content=padded).status_code == 200, "room")


def test_a_body_that_stops_coming_is_given_up(llm, monkeypatch):
    monkeypatch.setattr(transport, "_SILENT_SECONDS", 0.05)
    with serving(llm) as served, connect(served) as client:
        client.sendall(head("/v1/completions", 99) + b"{")
        assert client.recv(12) == b"HTTP/1.1 408"


def test_a_stopped_renderer_shows_in_health_and_its_chat_is_answered_by_another(llm, monkeypatch):
    monkeypatch.setattr(children, "_LOOK_SECONDS", 0.5)
    renderer._service.stop()
    with serving(llm) as served, ThreadPoolExecutor(1) as threads:
        expected = served.http.post("/v1/chat/completions", json=CHAT | {"temperature": 0}).json()["choices"]
        psutil.Process(renderer._service.children[-1].pid).suspend()
        chat = threads.submit(served.http.post, "/v1/chat/completions", json=CHAT | {"temperature": 0})
        wait_for(lambda: served.http.get("/health").status_code == 503, "health to turn")
        assert served.http.post("/v1/completions", json=TEXT).status_code == 200
        assert chat.result().json()["choices"] == expected
        assert served.http.get("/health").status_code == 200


def test_a_slow_template_holds_up_neither_another_model_nor_completions(llm, monkeypatch):
    slow, waiting, go = "{{ messages[0].content }}slow", threading.Event(), threading.Event()
    ask = renderer._service.ask

    def held(message, seconds):
        if slow.encode() in message:
            waiting.set()
            go.wait(PATIENCE)
        return ask(message, seconds)

    with scripted(slow) as bot, bot.serving() as stuck, serving(llm) as served, ThreadPoolExecutor(40) as threads:
        monkeypatch.setattr(renderer._service, "ask", held)
        chats = [threads.submit(stuck.http.post, "/v1/chat/completions", json=CHAT) for _ in range(40)]
        try:
            wait_for(lambda: len(stuck.pool.entries[0].users) == 40 and waiting.is_set(), "the chats to queue")
            assert stuck.http.post("/v1/completions", json=TEXT).status_code == 200
            assert served.http.post("/v1/chat/completions", json=CHAT | {"thinking": False}).status_code == 200
            assert not any(each.done() for each in chats)
        finally:
            go.set()
        assert {each.result().status_code for each in chats} == {200}
