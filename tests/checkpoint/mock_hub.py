"""Enough of the hub's HTTP interface, on loopback, for the real client to download from."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants

_ROUTE = re.compile(r"(?:/api/models)?/([^/]+/[^/]+)/(revision|tree|resolve)/([^/]+)/?(.*)")


@contextmanager
def mock_hub(cache, monkeypatch):
    """The client in this process uses it, and `cache`."""
    server = MockHub()
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    monkeypatch.setattr(
        constants, "HUGGINGFACE_CO_URL_TEMPLATE", server.url + "/{repo_id}/resolve/{revision}/{filename}"
    )
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    try:
        yield server
    finally:
        server.stop()


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories = {}
        self.private = {}
        self.gated = {}
        self.outage = False
        self.requests = 0
        self.downloads = []
        self.ranges = True
        self.bytes_sent = 0
        self.alter = lambda name, first, data: data  # what is sent of a range, which may be less
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def publish(self, repository, folder, revision="main"):
        paths = sorted(path for path in folder.rglob("*") if path.is_file())
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
        commit = _digest(b"".join(files.values()))
        self.repositories.setdefault(repository, {}).update({revision: (commit, files), commit: (commit, files)})
        return commit

    def stop(self):
        self.shutdown()
        self.server_close()


def _digest(data):
    return hashlib.sha1(data).hexdigest()


def _etag(name, data):
    return hashlib.sha256(data).hexdigest() if name.endswith((".gguf", ".safetensors")) else _digest(data)


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.requests += 1
        route = _ROUTE.fullmatch(urlsplit(self.path).path)
        if hub.outage or not route:
            return self._send(503 if hub.outage else 404)
        repository, action, revision, name = map(unquote, route.groups())
        token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        if repository not in hub.repositories or hub.private.get(repository, token) != token:
            return self._send(401, headers={"X-Error-Code": "RepoNotFound"})
        if revision not in hub.repositories[repository]:
            return self._send(404, headers={"X-Error-Code": "RevisionNotFound"})
        commit, files = hub.repositories[repository][revision]
        if action == "revision":
            return self._json({"id": repository, "sha": commit, "siblings": [{"rfilename": n} for n in files]})
        if action == "tree":
            return self._json(
                [{"type": "file", "path": n, "size": len(d), "oid": _digest(d)} for n, d in files.items()]
            )
        if hub.gated.get(repository, token) != token:
            return self._send(403, headers={"X-Error-Code": "GatedRepo"})
        if self.command == "GET":
            hub.downloads.append(name)
        data, headers = files[name], {"X-Repo-Commit": commit, "ETag": f'"{_etag(name, files[name])}"'}
        if hub.ranges and (asked := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))):
            first, last = int(asked[1]), min(int(asked[2]), len(data) - 1)
            headers = {"Content-Range": f"bytes {first}-{last}/{len(data)}", "Content-Length": last + 1 - first}
            return self._send(206, hub.alter(name, first, data[first : last + 1]), headers)
        return self._send(200, data, headers)

    do_HEAD = do_GET

    def _json(self, value):
        self._send(200, json.dumps(value).encode(), {"Content-Type": "application/json"})

    def _send(self, status, body=b"", headers=None):
        self.send_response(status)
        for key, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.server.bytes_sent += len(body)
            with suppress(ConnectionError):
                self.wfile.write(body)

    def log_message(self, *_):
        pass
