"""What is over a limit is refused by name, within a cap on the server's memory and processor time."""

import json
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from stoker.chat.conversation import MAX_MESSAGES, MAX_TOOLS
from stoker.engine.grammar.compiler import MAX_SOURCE
from stoker.server.http.bodies import MAX_DEPTH
from tests.process import memory
from tests.stress.rig import BASE, ask, tiny_server

CHAT, TEXT, DECIDE = "/v1/chat/completions", "/v1/completions", "/v1/systemone"
HELLO = [{"role": "user", "content": "Hi"}]
NOUL = {"type": "noul", "instructions": "?"}
MOST_BYTES, MOST_CPU_SECONDS = 1 << 30, 30  # far above the usual, so that only a runaway fails


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with tiny_server(tmp_path_factory.mktemp("limits"), "--kv-cache-memory=64MiB") as running:
        yield running


def nested(depth):
    schema = {"type": "string"}
    for _ in range(depth):
        schema = {"type": "array", "items": schema}
    return schema


def tools(count, schema=None):
    parameters = {"type": "object", "properties": {"a": schema or {"type": "string"}}}
    return [{"type": "function", "function": {"name": f"t{i}", "parameters": parameters}} for i in range(count)]


OVER = {
    "depth": (TEXT, lambda: {"prompt": "a", "json_schema": nested(MAX_DEPTH)}, f"{MAX_DEPTH} levels"),
    "empty lists": (TEXT, lambda: {"prompt": [[]] * 3_000_000}, "4096"),
    "messages": (CHAT, lambda: {"messages": HELLO * (MAX_MESSAGES + 1)}, f"limit of {MAX_MESSAGES}"),
    "the most messages": (CHAT, lambda: {"messages": HELLO * MAX_MESSAGES}, "too long"),
    "tools": (CHAT, lambda: {"messages": HELLO, "tools": tools(MAX_TOOLS + 1)}, f"limit of {MAX_TOOLS}"),
    "n": (TEXT, lambda: {"prompt": "a", "n": 129}, "128"),
    "stops": (TEXT, lambda: {"prompt": "a", "stop": ["a"] * 1_000_000}, "at most 64"),
    "schema": (TEXT, lambda: {"prompt": "a", "json_schema": {"const": "a" * MAX_SOURCE}}, f"limit of {MAX_SOURCE}"),
    "repetition": (TEXT, lambda: {"prompt": "a", "regex": "((a{1000}){1000}){1000}(?<=a)"}, "regex cannot be used"),
    "questions": (DECIDE, lambda: {"state": "a", "questions": dict.fromkeys(range(200_000), NOUL)}, "4096"),
    "logprobs": (TEXT, lambda: {"prompt": [1] * 2000, "echo": True, "n": 128, "logprobs": 128}, "limit of 1048576"),
    "tokens": (TEXT, lambda: {"prompt": ["a"] * 4096, "max_tokens": 2000}, "limit of 2097152"),
    "tokenizing": ("/tokenize", lambda: {"prompt": "1," * 7_000_000}, "over 2097152 tokens"),
    "inputs": ("/v1/embeddings", lambda: {"input": ["a"] * 1_000_000}, "4096"),
}


@pytest.mark.parametrize("name", OVER)
def test_a_refusal_names_the_limit_and_costs_little(server, name):
    (address, process), (path, body, cause) = server, OVER[name]
    before = sum(psutil.Process(process.pid).cpu_times()[:2])
    status, answer = ask(address, path, {"model": BASE} | body())
    assert status == 400 and cause in json.dumps(answer), answer
    assert sum(psutil.Process(process.pid).cpu_times()[:2]) - before < MOST_CPU_SECONDS
    assert memory(process, "VmHWM") < MOST_BYTES


@pytest.mark.slow
def test_tokenising_takes_bounded_memory_in_all_routes_together(server):
    def chat(megabytes):
        return {"model": BASE, "messages": [{"role": "user", "content": "1,23,456\n" * (megabytes * 110_000)}]}

    with ThreadPoolExecutor(13) as threads:
        counting = threads.submit(ask, server[0], "/v1/messages/count_tokens", chat(12))
        refusals = threads.map(lambda _: ask(server[0], CHAT, chat(1))[0], range(12))
    assert (set(refusals), counting.result()[1]["input_tokens"] > 10**7) == ({400}, True)
    assert memory(server[1], "VmHWM") < MOST_BYTES


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_the_deepest_body_breaks_nothing(server, choice):
    deep = nested(MAX_DEPTH - 8)
    for fields in ({"json_schema": deep}, {"tools": tools(1, deep), "tool_choice": choice}):
        assert ask(server[0], CHAT, {"model": BASE, "messages": HELLO, "max_tokens": 2} | fields)[0] in (200, 400)
