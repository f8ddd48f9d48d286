import asyncio
import socket
from contextlib import closing

import httpx
import pytest

from stoker.config import ServerConfig
from stoker.errors import ConfigError
from stoker.server.app import create_app
from stoker.server.http.listener import Listener
from tests.server.harness import NAME, error_of, pool_of, serving

SITE = "https://site.example"
PREFLIGHT = {"origin": SITE, "access-control-request-method": "POST", "access-control-request-headers": "authorization"}


@pytest.mark.parametrize("origin", [SITE, "null", "http://127.0.0.1:1"])
def test_other_origins_are_refused(http, origin):
    response = http.post("/tokenize", content='{"prompt": "a"}', headers={"origin": origin})
    assert error_of(response, 403)["code"] == "origin_not_allowed"
    assert "access-control-allow-origin" not in response.headers


@pytest.mark.parametrize(
    "origin", ["http://localhost:5173", "https://127.0.0.1", "app://obsidian.md", "vscode-webview://a"]
)
def test_local_apps_may_call_ollamas_routes_only(http, origin):
    headers = {"origin": origin}
    for response in (http.options("/api/chat", headers=PREFLIGHT | headers), http.get("/api/version", headers=headers)):
        assert (response.status_code, response.headers["access-control-allow-origin"]) == (200, origin)
    body = {"model": NAME, "prompt": "Hi", "options": {"num_predict": 1}}
    assert http.post("/api/generate", json=body, headers=headers).status_code == 200
    assert http.post("/api/generate", json={"model": NAME, "keep_alive": 0}, headers=headers).status_code == 403
    assert http.get("/v1/stats", headers=headers).status_code == 403


@pytest.mark.parametrize("origin", [SITE, "null", "http://localhost.site.example", "http://localhost:80@site.example"])
def test_web_origins_may_not_call_ollamas_routes(http, origin):
    assert http.get("/api/version", headers={"origin": origin}).status_code == 403


def test_a_container_may_call_ollamas_routes_only(http):
    def status(path, host):
        return http.get(path, headers={"host": host}).status_code

    docker = "host.docker.internal:11434"
    assert [status("/api/version", docker), status("/v1/stats", docker)] == [200, 403]
    assert status("/api/version", "site.example") == 403


def test_its_own_origin_is_allowed(served):
    assert served.http.get("/health", headers={"origin": served.url}).status_code == 200


@pytest.mark.parametrize(
    ("host", "status"),
    [("localhost:80", 200), ("LOCALHOST", 200), ("[::1]:80", 200), ("site.example", 403), ("127.0.0.1.example", 403)],
)
def test_the_host_header(http, host, status):
    assert http.get("/health", headers={"host": host}).status_code == status


def test_named_origins_and_hosts(llm):
    with serving(llm, cors=(SITE.upper(),), allowed_host=("llm.example",), api_key="key") as served:
        assert served.http.options("/v1/completions", headers=PREFLIGHT).headers["access-control-allow-origin"] == SITE
        refused = served.http.get("/v1/models", headers={"origin": SITE})
        assert (refused.status_code, refused.headers["access-control-allow-origin"]) == (401, SITE)
        assert served.http.get("/health", headers={"origin": "https://other.example"}).status_code == 403
        assert served.http.get("/health", headers={"host": "llm.example:443"}).status_code == 200


def test_a_server_opened_to_all(llm):
    config = ServerConfig(model=NAME, host="0.0.0.0", cors=("*",))
    app = create_app(pool_of(llm._model, config), config, on_loopback=False)
    request = httpx.Request("GET", "http://llm.example/v1/models", headers={"origin": SITE})
    response = asyncio.run(httpx.ASGITransport(app).handle_async_request(request))
    assert (response.status_code, response.headers["access-control-allow-origin"]) == (200, "*")


def test_the_api_key(llm):
    with serving(llm, api_key="secret") as served:
        for offered in (b"", b"Bearer secre", b"Basic secret", "Bearer sécret".encode()):
            response = served.http.get("/v1/models", headers={"authorization": offered})
            assert error_of(response, 401)["code"] == "invalid_api_key"
        assert served.http.post("/tokenize", json={"prompt": "a"}).status_code == 401
        assert served.http.get("/health").status_code == 200
        assert served.http.get("/v1/models", headers={"x-api-key": "secret"}).status_code == 200
        assert served.client.models.list().data[0].id == NAME


def test_the_body_limit(llm):
    body = b'{"prompt": "a"}'.ljust(1000)
    with serving(llm, max_body_size=1000) as served:
        assert served.http.post("/tokenize", content=body).status_code == 200
        for too_large in (body + b" ", iter([body, b" "]), body * 5000):
            assert error_of(served.http.post("/tokenize", content=too_large), 413)["code"] == "request_too_large"


def test_a_reserved_port_is_neither_free_nor_open():
    with closing(Listener("127.0.0.1", 0)) as listener:
        with pytest.raises(ConfigError, match="already in use"):
            Listener("127.0.0.1", listener.socket.getsockname()[1])
        with pytest.raises(httpx.ConnectError):
            httpx.get(listener.url, trust_env=False)


def test_a_port_can_be_taken_again_at_once():
    with closing(Listener("127.0.0.1", 0)) as first:
        first.listen()
        address = first.socket.getsockname()
        with socket.create_connection(address):
            first.socket.accept()[0].close()
    with closing(Listener(*address)) as second:
        second.listen()
        assert second.url == first.url
