"""Ollama's protocol, through its SDK."""

import json
from contextlib import closing, contextmanager
from typing import Literal

import ollama
import pydantic
import pytest

from stoker.config import ServerConfig
from stoker.engine.request import Delta, Failed, Prefilled
from stoker.server import transport
from stoker.server.pool import Pool
from tests.scripted import CHATML_WITH_THOUGHTS, scripted
from tests.server.harness import HELLO, NAME, PATIENCE, serving, serving_pool
from tests.tiny import save_tiny

BOTH_WAYS = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


def get_weather(city: str) -> str:
    """Get the current weather in a city.

    Args:
        city: The name of the city
    """
    return '{"celsius": 17, "sky": "clear"}'


def sdk(served):
    return ollama.Client(served.url, timeout=PATIENCE, trust_env=False)


@contextmanager
def speaking(source):
    with scripted(source, small=True, context=2048) as bot, bot.serving() as served, sdk(served) as client:
        bot.client, bot.http = client, served.http
        yield bot


@pytest.fixture(scope="module")
def bot():
    with speaking(CHATML_WITH_THOUGHTS) as running:
        yield running


def chat(client, stream, messages=HELLO, **fields):
    """The last line, with the whole reply in its message."""
    reply = client.chat(NAME, messages, stream=stream, **fields)
    lines = list(reply) if stream else [reply]
    assert [line.done for line in lines] == [False] * (len(lines) - 1) + [True]
    last, pieces = lines[-1], [line.message for line in lines]
    last.logprobs = [each for line in lines for each in line.logprobs or ()]
    last.message = ollama.Message(
        role="assistant",
        content="".join(each.content for each in pieces),
        thinking="".join(each.thinking or "" for each in pieces),
        tool_calls=[call for each in pieces for call in each.tool_calls or ()],
    )
    return last


@BOTH_WAYS
def test_thinking_stops_and_counts(bot, stream):
    bot.say(said := "<think>Is it END?</think>Héllo.END more")
    reply = chat(bot.client, stream, think=True, options={"stop": ["END"]}, logprobs=True, top_logprobs=1)
    assert (reply.message.thinking, reply.message.content, reply.done_reason) == ("Is it END?", "Héllo.", "stop")
    tokens = bot.tokenizer.encode(said.removesuffix(" more"), add_special_tokens=False)
    assert (reply.prompt_eval_count, reply.eval_count) == (len(bot.requests[-1].prompt), len(tokens))
    assert (len(reply.logprobs), reply.logprobs[1].top_logprobs[0].token) == (len(tokens), "I")
    assert 0 < reply.prompt_eval_duration + reply.eval_duration < reply.total_duration

    cut = chat(bot.client, stream, think=False, options={"num_predict": 3})
    assert (cut.message.content, cut.done_reason) == ("Hel", "length")
    assert bot.prompts[-1].endswith("<think></think>")


@BOTH_WAYS
def test_parallel_calls_and_their_results(bot, stream):
    bot.say(bot.calls(("get_weather", {"city": "Oslo\n"}), ("get_time", {})), "Cold.")
    tools = [get_weather, {"type": "function", "function": {"name": "get_time"}}]
    first = chat(bot.client, stream, tools=tools)
    calls = [(call.function.name, call.function.arguments) for call in first.message.tool_calls]
    assert (calls, first.done_reason) == ([("get_weather", {"city": "Oslo\n"}), ("get_time", {})], "stop")

    results = [{"role": "tool", "tool_name": name, "content": f"{name} said"} for name, _ in reversed(calls)]
    assert chat(bot.client, stream, [*HELLO, first.message, *results], tools=tools).message.content == "Cold."
    assert bot.prompts[-1].startswith(bot.prompts[-2])
    assert bot.prompts[-1].index("get_weather said") < bot.prompts[-1].index("get_time said")


def test_the_wire_as_go_clients_use_it(bot):
    tools = [{"type": "function", "function": {"name": "now", "parameters": {"type": "", "properties": None}}}]
    body = {"model": f"{NAME}:latest", "messages": [{"role": "USER", "content": "Hi"}], "tools": tools, "options": None}
    for _ in range(2):
        bot.say(bot.calls(("now", {}), ("now", {})))
        reply = bot.http.post("/api/chat", json=body | {"keep_alive": "5m", "unknown": 1})
    lines = [json.loads(line) for line in reply.text.splitlines()]
    calls = [call for line in lines for call in line["message"].get("tool_calls", ())]
    assert reply.headers["content-type"] == "application/x-ndjson"
    assert ([call["function"]["index"] for call in calls], len({call["id"] for call in calls})) == ([0, 1], 2)
    assert lines[-1]["prompt_eval_cached_count"] == lines[-1]["prompt_eval_count"] - 1


def test_a_loop_is_ended_and_named(bot):
    bot.say("again " * 100)
    body = {"messages": HELLO, "stream": False, "options": {"stop_on_loop": True}}
    assert bot.http.post("/api/chat", json=body).json()["stop_reason"] == "repetition_loop"


def test_a_final_assistant_message_is_continued(bot):
    bot.client.chat(NAME, [*HELLO, {"role": "assistant", "content": "Well,"}])
    assert bot.prompts[-1].endswith("assistant\nWell,")


class Verdict(pydantic.BaseModel):
    sure: Literal["yes"]


@BOTH_WAYS
def test_format_binds_the_answer_and_not_the_thinking(bot, stream):
    bot.say("<think>No JSON here.</think>Nor here.")
    reply = chat(bot.client, stream, format=Verdict.model_json_schema()).message
    assert (reply.thinking, Verdict.model_validate_json(reply.content).sure) == ("No JSON here.", "yes")
    bot.say("No JSON here.")
    assert isinstance(json.loads(chat(bot.client, stream, format="json", think=False).message.content), dict)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (
            {"temperature": 0.5, "top_k": 7.0, "top_p": 0.9, "min_p": 0.1, "seed": 3, "repeat_penalty": 1.2},
            {"temperature": 0.5, "top_k": 7, "top_p": 0.9, "min_p": 0.1, "seed": 3, "repetition_penalty": 1.2},
        ),
        ({"num_predict": -1, "seed": -1, "top_k": None}, {"max_tokens": None, "seed": None, "top_k": None}),
        ({"repeat_penalty": 1.1}, {"repetition_penalty": 1.1, "penalty_window": 64}),
        ({"repeat_penalty": 1.1, "repeat_last_n": 33}, {"repetition_penalty": 1.1, "penalty_window": 33}),
        ({"repeat_penalty": 1.2, "repeat_last_n": 0}, {"penalty_window": 0}),
        ({"num_ctx": 8, "num_gpu": 1, "mirostat": 0, "tfs_z": 1, "repeat_last_n": 64}, {"repetition_penalty": None}),
    ],
)
def test_options_reach_the_engine(bot, options, expected):
    bot.client.generate(NAME, "Hello", options=options)
    assert {name: getattr(bot.requests[-1].params, name) for name in expected} == expected


def test_a_window_of_minus_one_is_the_context(bot):
    bot.client.generate(NAME, "Hello", options={"repeat_last_n": -1})
    assert bot.requests[-1].params.penalty_window == bot.llm._model.engine.max_model_len


@BOTH_WAYS
def test_generate_with_context_gives_the_prompt_of_a_chat(bot, stream):
    context = None
    for question in ("One?", "Two?", "Three?"):
        reply = bot.client.generate(NAME, question, system="Be brief.", context=context, stream=stream)
        lines = list(reply) if stream else [reply]
        assert "".join(line.response for line in lines) == "Hello."
        context = lines[-1].context
    turns = [("system", "Be brief."), ("user", "One?"), ("assistant", "Hello."), ("user", "Two?")]
    turns += [("assistant", "Hello."), ("user", "Three?")]
    bot.client.chat(NAME, [{"role": role, "content": content} for role, content in turns])
    assert bot.requests[-2].prompt == bot.requests[-1].prompt


def test_a_raw_prompt_has_no_template(bot):
    bot.say("<think>a</think>b")
    reply = bot.client.generate(NAME, "<|im_start|>x", raw=True)
    assert (bot.prompts[-1], reply.response, reply.context) == ("<|im_start|>x", "<think>a</think>b", None)


@pytest.mark.parametrize(
    ("route", "fields", "status", "cause"),
    [
        ("chat", {"model": "absent"}, 404, "'absent' does not exist"),
        ("chat", {"messages": [{"role": "robot"}]}, 400, "messages[0].role"),
        ("chat", {"messages": [{"role": "user", "images": ["AA=="]}]}, 400, "images is not supported"),
        ("chat", {"messages": [{"role": "assistant", "tool_calls": [1]}]}, 400, "messages[0].tool_calls[0]"),
        ("chat", {"tools": [{"function": {"parameters": {}}}]}, 400, "tools[0].function.name"),
        ("chat", {"format": "yaml"}, 400, "format must be"),
        ("chat", {"format": {"type": "nothing"}}, 400, "format"),
        ("chat", {"think": "hard"}, 400, "think must be"),
        ("chat", {"top_logprobs": 2}, 400, "needs logprobs"),
        ("chat", {"options": []}, 400, "options"),
        ("chat", {"options": {"num_predict": [1]}}, 400, "options.num_predict must be"),
        ("chat", {"options": {"repeat_penalty": "high"}}, 400, "options.repeat_penalty must be"),
        ("chat", {"options": {"stop": {"a": 1}}}, 400, "options.stop must be"),
        ("chat", {"options": {"mirostat": 2}}, 400, "mirostat is not supported"),
        ("chat", {"options": {"repeat_last_n": "all"}}, 400, "options.repeat_last_n must be"),
        ("generate", {"prompt": "x" * 3000}, 400, "prompt is too long"),
        ("generate", {"suffix": "x"}, 400, "cannot fill in the middle"),
        ("generate", {"template": "{{ .Prompt }}"}, 400, "template is not supported"),
        ("generate", {"raw": True, "system": "x"}, 400, "system cannot be used"),
        ("generate", {"context": [10**9]}, 400, "outside the vocabulary"),
        ("generate", {"model": None, "prompt": "", "keep_alive": 0}, 400, "model is required"),
        ("show", {"model": "absent"}, 404, "'absent' does not exist"),
        ("push", {}, 404, "/api/push"),
        ("pull", {}, 403, "only the models that it was given"),
        ("chat", {"keep_alive": "soon"}, 400, "keep_alive must be"),
    ],
)
def test_errors_are_a_string_that_names_the_cause(bot, route, fields, status, cause):
    reply = bot.http.post(f"/api/{route}", json={"model": NAME, "messages": HELLO, "prompt": "Hello"} | fields)
    assert (reply.status_code, list(reply.json())) == (status, ["error"])
    assert cause in reply.json()["error"]


def test_thinking_is_refused_by_a_model_that_cannot():
    with speaking("{{ messages[-1].content }}") as plain:
        assert plain.client.chat(NAME, HELLO, think=False).message.content == "Hello."
        with pytest.raises(ollama.ResponseError, match="does not support thinking"):
            plain.client.chat(NAME, HELLO, think="high")


def test_heartbeats_and_a_failure_in_mid_stream(bot, monkeypatch):
    monkeypatch.setattr(transport, "HEARTBEAT_SECONDS", 0.01)
    with serving(bot.llm, stalled=True) as served, sdk(served) as client:
        lines = client.chat(NAME, HELLO, stream=True)
        assert [(line.message.content, line.done) for line in (next(lines), next(lines))] == [("", False)] * 2
        _, sink = served.engine.submitted.get(timeout=PATIENCE)
        for event in (Prefilled(0), Delta(0, 5, "So"), Failed("a step failed")):
            sink(event)
        assert next(line for line in lines if line.message.content).message.content == "So"
        with pytest.raises(ollama.ResponseError, match="a step failed"):
            list(lines)


def test_models_are_listed_loaded_and_unloaded(tmp_path):
    save_tiny(tmp_path)
    (template := tmp_path / "thinking.jinja").write_text(CHATML_WITH_THOUGHTS)
    names = {"served_model_name": "a", "extra_model": (f"b:latest={tmp_path}",)}
    config = ServerConfig(model=str(tmp_path), chat_template=str(template), cors=("*",), **names)
    with closing(Pool.open(config)) as pool, serving_pool(pool, config) as served, sdk(served) as client:

        def running():
            return [(each.model, each.context_length) for each in client.ps().models]

        assert [(each.model, each.details.family) for each in client.list().models] == [
            ("a", "llama"),
            ("b:latest", "llama"),
        ]
        cards = served.http.get("/api/tags").json()["models"]
        assert [card["capabilities"] for card in cards] == [client.show(name).capabilities for name in "ab"]
        assert (cards[0]["capabilities"], "thinking" in cards[1]["capabilities"]) == (
            ["completion", "tools", "thinking"],
            False,
        )
        assert client.show("b").modelinfo["llama.context_length"] == 2048
        assert [int(part) for part in served.http.get("/api/version").json()["version"].split(".")] >= [0, 6, 4]

        assert client.chat("b", keep_alive="0s").done_reason == "unload"
        assert (running(), pool.entries[1].loads) == ([("a", 2048)], 0)
        assert client.generate("b").done_reason == "load"
        stop = {"model": "a", "keep_alive": 0}
        assert (
            served.http.post("/api/generate", json=stop, headers={"origin": "https://site.example"}).status_code == 403
        )
        assert running() == [("a", 2048), ("b:latest", 2048)]
        assert client.generate("a", keep_alive=0).done_reason == "unload"
        assert running() == [("b:latest", 2048)]
        reply = client.generate("a", "Hello", options={"num_predict": 1})
        assert 1 < reply.load_duration < reply.total_duration


@pytest.mark.slow
@BOTH_WAYS
def test_granite_calls_a_tool_and_uses_its_result(granite_served, stream):
    messages = [{"role": "user", "content": "What is the weather in Paris?"}]
    fields = {"tools": [get_weather], "options": {"temperature": 0, "num_predict": 60}}
    with sdk(granite_served) as client:
        first = chat(client, stream, messages, **fields).message
        (call,) = first.tool_calls
        assert (call.function.name, call.function.arguments) == ("get_weather", {"city": "Paris"})
        result = {"role": "tool", "tool_name": call.function.name, "content": get_weather(**call.function.arguments)}
        assert "17" in chat(client, stream, [*messages, first, result], **fields).message.content
