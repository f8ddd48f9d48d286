"""The faults that the soak injects. Each returns once the server has recovered, and raises if it does not."""

import json
import math
import resource
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from http.client import HTTPConnection, IncompleteRead

import psutil

from stoker.server.web import DRAIN_SECONDS
from tests.stress.capped import MOST_FILES, is_alive, send_signal
from tests.stress.clients import Unavailable, check_status, compare, uncached, wait_until
from tests.stress.mixed_work import Work, essence, words
from tests.stress.rig import PATIENCE, ask, sent

SMALL, LARGE = "small", "large"  # the budget holds the first beside the hybrid, and the second only without it
CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
MOST_ENDING_SECONDS = DRAIN_SECONDS + 7

_SEEDED = {"seed": 0, "temperature": 1.0, "ignore_eos": True}
_HELLO = _SEEDED | {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 16}
GREETINGS = {name: Work("greeting", CHAT, _HELLO | {"model": name}) for name in (SMALL, LARGE)}
# More than the sockets' buffers hold.
LONG_STREAM = Work(
    "long stream",
    CHAT,
    _HELLO | {"model": SMALL, "stream": True, "max_tokens": 700, "logprobs": True, "top_logprobs": 128},
)


def huge_reply(scale):
    """At a scale of 1, just within the limit on a reply."""
    body = {"model": SMALL, "prompt": [*range(250)] * 8, "max_tokens": 1, "echo": True, "logprobs": 128}
    return Work("huge reply", TEXT, _SEEDED | body | {"n": math.ceil(4 * scale)})


def signal_children(server, role, number, work, expected):
    """`work` needs a child of that role."""

    def recovered():
        with suppress(Unavailable):
            compare(server.address, uncached(work), expected)
            return not all(map(is_alive, victims)) and ask(server.address, "/health")[0] == 200

    victims = wait_until(lambda: server.children(role), "a child to signal")
    send_signal(victims, number)
    try:
        wait_until(recovered, "a new child, and /health")
    finally:
        send_signal(victims, signal.SIGCONT)  # a spare one, which no request has reached


def terminate_with_children_stopped(server, work):
    """While `work` waits for one of them. Returns the seconds that the server took to end."""
    send_signal(wait_until(server.children, "a child to stop"), signal.SIGSTOP)
    with sent(server.address, work.path, uncached(work).body):
        time.sleep(0.5)
        began = time.monotonic()
        server.process.terminate()
        assert (status := server.process.wait(MOST_ENDING_SECONDS)) == 0, f"the server ended with status {status}"
    seconds = time.monotonic() - began
    psutil.wait_procs(server.survivors(), timeout=2)
    assert not server.survivors(), "a child outlived the server"
    return seconds


def stall_reader(server, expected):
    """Its model must be free to leave. If the stream is whole when it is read at last, it must be right."""
    with closing(HTTPConnection(server.address)) as connection:
        connection.sock = socket.socket()
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.sock.settimeout(PATIENCE)
        connection.sock.connect((connection.host, connection.port))
        connection.request("POST", LONG_STREAM.path, json.dumps(LONG_STREAM.body))
        check_status(response := connection.getresponse(), b"")
        assert ask(server.address, "/v1/models/unload", {"model": SMALL})[0] == 200
        with suppress(IncompleteRead, ConnectionResetError):  # the server may give up on it
            assert essence(LONG_STREAM, response.read()) == expected, "the stream differs from the idle server's"


def hold_idle_connections(server, rng, expected):
    """Some send nothing, and some the start of a request."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 2 * MOST_FILES), hard))
    host, port = server.address.split(":")
    with ExitStack() as stack:
        for _ in range(MOST_FILES + rng.randrange(10, 300)):
            connection = stack.enter_context(socket.create_connection((host, port), PATIENCE))
            with suppress(ConnectionError):
                connection.sendall(rng.choice([b"", b"", b"GET /health HTTP/1.1\r\n"]))
        compare(server.address, GREETINGS[SMALL], expected)
        time.sleep(rng.uniform(1, 3))


def send_csv(server, rng, scale):
    """Twelve chats that are too long for the context, and a far longer one whose tokens are counted."""

    def post(path, megabytes, status):
        text = row * int(scale * megabytes * 10**6 / len(row))
        with sent(server.address, path, {"model": SMALL, "messages": [{"role": "user", "content": text}]}) as waiting:
            response = waiting.getresponse()
            check_status(response, data := response.read(), status)
        if status == 200:
            assert 0 < json.loads(data)["input_tokens"] - len(text) < 50, "a token is a byte, but the count differs"
        else:
            assert json.loads(data)["error"]["code"] == "context_length_exceeded", data[:300]

    row = ",".join(str(rng.randrange(1000)) for _ in range(20)) + "\n"
    with ThreadPoolExecutor(13) as threads:
        counting = threads.submit(post, "/v1/messages/count_tokens", rng.randint(10, 15), 200)
        for each in [counting, *[threads.submit(post, CHAT, 1, 400) for _ in range(12)]]:
            each.result()


def ask_for_huge_replies(server, rng, work, expected):
    status, refusal = ask(server.address, TEXT, work.body | {"n": rng.randint(5, 128)})
    assert status == 400 and "over the limit" in refusal["error"]["message"], refusal
    compare(server.address, work, expected)


def swap_models(server, rng, expected):
    """`expected` has each model's greeting."""
    before = _loads(server)
    names = [SMALL, LARGE, *rng.choices([SMALL, LARGE], k=4)]
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(lambda name: compare(server.address, GREETINGS[name], expected[name]), names))
    wait_until(lambda: _loads(server)[0] > before[0], "the first model to leave and come back")


def shrink_cache(server, rng):
    """The small model's own cache would keep this prompt, but the busy one beside it needs the room."""

    def shrank():
        body = {"model": SMALL, "prompt": words(rng, 1500), "max_tokens": 1}
        assert ask(server.address, TEXT, body)[0] == 200
        before = _loads(server)
        time.sleep(1)
        status, again = ask(server.address, TEXT, body)
        assert status == 200, again
        return again["usage"]["prompt_tokens_details"]["cached_tokens"] < 1499 and _loads(server) == before

    wait_until(shrank, "a cache to shrink")


def _loads(server):
    return [model["loads"] for model in ask(server.address, "/v1/stats")[1]["models"]]
