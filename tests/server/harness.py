"""A real server on loopback, in front of an engine that tests can watch and stall."""

import dataclasses
import threading
from contextlib import closing, contextmanager
from queue import SimpleQueue

import httpx
import openai
import pytest

from stoker.config import ServerConfig
from stoker.server.http.listener import Listener
from stoker.server.pool import Entry, Pool
from stoker.server.web import WebServer

NAME = "org/smol"
HELLO = [{"role": "user", "content": "Hello"}]
PATIENCE = 60
# The openai client marks /v1/completions as deprecated.
LEGACY_ROUTE = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


class WatchedEngine:
    """Passes calls on to the real engine. While `stalled`, it keeps requests waiting, as a full engine does."""

    def __init__(self, engine, *, stalled=False):
        self._engine = engine
        self.stalled = stalled
        self.submitted = SimpleQueue()
        self.aborted = SimpleQueue()

    def __getattr__(self, name):
        return getattr(self._engine, name)

    def submit(self, request, sink):
        if not self.stalled:
            self._engine.submit(request, sink)
        self.submitted.put((request, sink))

    def abort(self, request_id):
        self._engine.abort(request_id)
        self.aborted.put(request_id)

    def close(self):
        """The real engine is shared, and stays open."""


@dataclasses.dataclass
class Served:
    url: str
    port: int
    http: httpx.Client
    client: openai.OpenAI
    pool: Pool

    @property
    def engine(self):
        return self.pool.entries[0].model.engine


def pool_of(model, config):
    """A pool of one model that is already loaded."""
    entry = Entry(config)
    entry.adopt(dataclasses.replace(model, name=config.name))
    return Pool([entry], config.aliases)


def serving(llm, *, stalled=False, **settings):
    model = dataclasses.replace(llm._model, engine=WatchedEngine(llm._model.engine, stalled=stalled))
    config = ServerConfig(model=llm._model.name, served_model_name=NAME, **settings)
    return serving_pool(pool_of(model, config), config)


@contextmanager
def serving_pool(pool, config):
    with closing(Listener(config.host, 0)) as listener:
        server, port = WebServer(pool, config, listener), listener.socket.getsockname()[1]
        url = f"http://127.0.0.1:{port}"
        listener.listen()
        thread = threading.Thread(target=server.serve_until_stopped)
        thread.start()
        try:
            with (
                httpx.Client(base_url=url, timeout=PATIENCE, trust_env=False) as http,
                openai.OpenAI(base_url=f"{url}/v1", api_key=config.api_key or "none", max_retries=0) as client,
            ):
                yield Served(url, port, http, client, pool)
        finally:
            server.handle_exit(0, None)
            thread.join()


def error_of(response, status):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert set(error) == {"message", "type", "param", "code"}
    return error
