"""A stream hears heartbeats while its model loads, and each SDK still reads what follows."""

import threading

import anthropic
import ollama
import openai
import pytest

from stoker.config import ServerConfig
from stoker.server import pool as pool_module
from stoker.server import transport
from stoker.server.pool import Entry, Pool
from tests.scripted import CHATML_WITH_THOUGHTS, scripted
from tests.server.blocks.wire import message, respond
from tests.server.harness import NAME, PATIENCE, serving_pool
from tests.server.test_tools import accumulated


@pytest.fixture(scope="module")
def bot():
    with scripted(CHATML_WITH_THOUGHTS, small=True, context=1000) as running:
        yield running


@pytest.fixture
def cold(bot, monkeypatch):
    """Makes a server whose model loads only once two heartbeats have been sent."""
    opened, beats = transport.Client._open, threading.Semaphore(0)
    monkeypatch.setattr(transport, "HEARTBEAT_SECONDS", 0.01)
    monkeypatch.setattr(transport.Client, "_open", lambda *given: beats.release() or opened(*given))
    monkeypatch.setattr(pool_module, "return_memory", lambda: None)

    def load(entry):
        assert beats.acquire(timeout=PATIENCE) and beats.acquire(timeout=PATIENCE)
        return bot.model

    monkeypatch.setattr(Entry, "load", load)
    config = ServerConfig(model=NAME)
    with serving_pool(Pool([Entry(config)]), config) as served:
        yield served


def chat(served, content):
    return accumulated(served.client, {"model": NAME, "messages": asking(content)}).choices[0].message.content


def responses(served, content):
    response = respond(served.client, True, input=content)
    if response.error:
        raise openai.OpenAIError(response.error.message)
    assert served.client.responses.retrieve(response.id).output_text == response.output_text
    return response.output_text


def messages(served, content):
    with anthropic.Anthropic(base_url=served.url, api_key="none", max_retries=0) as claude:
        return message(claude, True, messages=asking(content)).content[0].text


def ollama_chat(served, content):
    with ollama.Client(served.url, trust_env=False) as client:
        return "".join(each.message.content for each in client.chat(NAME, asking(content), stream=True))


def ollama_generate(served, content):
    with ollama.Client(served.url, trust_env=False) as client:
        return "".join(each.response for each in client.generate(NAME, content, stream=True))


def asking(content):
    return [{"role": "user", "content": content}]


CLIENTS = pytest.mark.parametrize("client", [chat, responses, messages, ollama_chat, ollama_generate])


@CLIENTS
def test_the_answer_follows_the_heartbeats(cold, client):
    assert client(cold, "Hi") == "Hello."


@CLIENTS
def test_a_refusal_follows_them_as_an_error_in_the_stream(cold, client):
    with pytest.raises((openai.OpenAIError, anthropic.APIStatusError, ollama.ResponseError), match="too long"):
        client(cold, "x" * 2000)


def test_a_request_that_only_loads_ends_with_its_answer(cold):
    with ollama.Client(cold.url, trust_env=False) as client:
        assert list(client.generate(NAME, stream=True))[-1].done_reason == "load"
