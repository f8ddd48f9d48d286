"""The fleet's app on loopback, in front of real servers whose models say what a test tells them to."""

import dataclasses
import threading
import time
import uuid
from contextlib import closing, contextmanager

import httpx
import uvicorn

from stoker.chat.template import ChatTemplate
from stoker.config import ServerConfig
from stoker.fleet import store
from stoker.fleet.app import create_app
from stoker.server.http.listener import Listener
from tests.scripted import scripted
from tests.server.harness import PATIENCE, pool_of, serving_pool

HELLO = {"chat_history": [{"sender": "You", "message": "Hello"}]}


@contextmanager
def deployment(submission_id, reply, *, template=None, key=None):
    """A bot with a `url`. A token is a byte. `reply` is text, or a function of the prompt."""
    with scripted(respond=reply if callable(reply) else lambda _: reply, small=True) as bot:
        config = ServerConfig(model="scripted", served_model_name=submission_id, api_key=key)
        bot.model = dataclasses.replace(bot.model, template=ChatTemplate.of(bot.tokenizer, template))
        pool = pool_of(bot.model, config)
        with serving_pool(pool, config) as served:
            bot.url = served.url
            yield bot


@contextmanager
def front(fleet):
    """A client of the fleet's app, with a `url`."""
    with closing(Listener("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(create_app(fleet), lifespan="on", ws="none", log_config=None))
        listener.listen()
        thread = threading.Thread(target=server.run, args=([listener.socket],))
        thread.start()
        try:
            with httpx.Client(base_url=listener.url, timeout=PATIENCE, trust_env=False, verify=False) as http:
                http.url = listener.url
                yield http
        finally:
            server.should_exit = True
            thread.join()


def ok(response):
    assert response.status_code == 200, response.text
    return response.json()


def add_votes(fleet, a, b, wins, losses, *, source="human", trusted=True):
    """Written straight to the database, so before the arena first reads it."""
    row = {"source": source, "submission_a": a, "submission_b": b, "length_a": 9, "length_b": 9, "issued_at": 0}
    row["trusted"] = trusted
    scores = [1] * wins + [0] * losses
    if rows := [row | {"id": uuid.uuid4().hex, "score_a": each, "voted_at": time.time()} for each in scores]:
        with fleet.store.engine.begin() as connection:
            connection.execute(store.battles.insert(), rows)
