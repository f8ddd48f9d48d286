import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from stoker.errors import ConfigError
from stoker.system.http import client, server_url, shown


class Redirecting(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.seen.append((self.path, self.headers["authorization"]))
        self.send_response(307)
        self.send_header("location", "/elsewhere")
        self.end_headers()

    def log_message(self, *_):
        pass


def test_a_key_goes_through_no_proxy_and_follows_no_redirect(monkeypatch):
    with HTTPServer(("127.0.0.1", 0), Redirecting) as server:
        server.seen, url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        monkeypatch.setenv("http_proxy", url)  # which would be asked for the whole URL, not a path
        monkeypatch.setenv("no_proxy", "")
        try:
            with client(f"{url}/base", "secret", seconds=120) as http:
                assert http.get("/a").status_code == 307
        finally:
            server.shutdown()
    assert server.seen == [("/base/a", "Bearer secret")]


@pytest.mark.parametrize("key", ["sécret", "secret\n"])
def test_a_key_that_cannot_be_sent_is_not_quoted(key):
    with pytest.raises(ConfigError, match=r"^the API key has a character that HTTP cannot carry$"):
        client(key=key)


def test_urls():
    assert shown(server_url("me:password@localhost:8000/v1/")) == "http://localhost:8000/v1"
    assert [server_url(each) for each in ("ftp://localhost", "http://", "localhost:99999", "localhost:x")] == [None] * 4
