"""Where images may come from. Every URL here points at a server that these tests start."""

import asyncio
import base64
import os
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote

import pytest

from stoker.chat.images.sources import Reader, check_folders
from stoker.config import Config
from stoker.errors import ConfigError, RequestError

DATA = bytes(range(250))


def read(source, **settings):
    return Reader(Config(model="m", **settings)).read(source)


def refusal(source, **settings):
    with pytest.raises(RequestError) as raised:
        read(source, **settings)
    return str(raised.value)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        _, action, rest = self.path.split("/", 2)
        with suppress(OSError):
            if action == "drip":  # headers that never end, and never pause for long
                self.wfile.write(b"HTTP/1.1 200 OK\r\nx: ")
                while not self.server.closing.wait(0.02):
                    self.wfile.write(b"x")
            self.send_response({"to": 302, "loop": 307, "missing": 404}.get(action, 200))
            self.send_header("location", self.path if action == "loop" else unquote(rest))
            self.end_headers()
            self.wfile.write(DATA)
            while action == "endless":
                self.wfile.write(DATA * 100)

    def log_message(self, *_):
        pass


@contextmanager
def started():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked, server.closing, server.host = [], threading.Event(), f"127.0.0.1:{server.server_port}"
        server.url, server.allowed = f"http://{server.host}", {"allowed_image_host": (server.host,)}
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()


@pytest.fixture
def site():
    with started() as server:
        yield server


@pytest.fixture
def other():
    with started() as server:
        yield server


def test_data_urls():
    text = base64.b64encode(DATA).decode()
    forms = [text, text.rstrip("="), base64.encodebytes(DATA).decode(), base64.urlsafe_b64encode(DATA).decode()]
    for form in (*forms, quote(text, safe="")):
        assert read(f" DATA:image/png;charset=utf-8;BASE64,{form}\n") == DATA
    assert read(f"data:image/png,{quote(DATA)}") == DATA
    for bad in ("a", "aa*a", "é", "\ud800", "aa==aa"):
        assert "not valid base64" in refusal(f"data:;base64,{bad}")
    assert "no comma" in refusal("data:image/png;base64")
    assert "over the limit of 249 bytes" in refusal(f"data:;base64,{text}", max_image_size=249)
    for source in (text, None, 7, {}):
        assert "as a data URL" in refusal(source)


def test_nothing_is_downloaded_by_default(site):
    assert "--allowed-image-host does not name" in refusal(f"{site.url}/image/")
    assert site.asked == []


def test_an_allowed_host(site, other):
    assert read(f"{site.url}/image/", **site.allowed) == read(f"{site.url}/to//image/", **site.allowed) == DATA
    both = {"allowed_image_host": (site.host, other.host)}
    assert read(f"{site.url}/to/{quote(other.url)}/image/", **both) == DATA

    async def in_a_notebook():
        return read(f"{site.url}/image/", **site.allowed)

    assert asyncio.run(in_a_notebook()) == DATA


def test_no_other_host_or_port_is_reached(site, other, tmp_path):
    (file := tmp_path / "a.png").write_bytes(DATA)
    targets = [f"{other.url}/image/", f"//{other.host}/image/", f"http://{site.host}@{other.host}/image/"]
    targets += [f"http://{other.host}#@{site.host}/", f"ftp://{site.host}/", file.as_uri()]
    for target in targets:
        assert "redirects to" in refusal(f"{site.url}/to//to/{quote(quote(target))}", **site.allowed)
        refusal(target, **site.allowed)
    assert other.host in refusal(f"{other.url}/image/", allowed_image_host=("127.0.0.1",))
    assert other.asked == []


def test_downloads_that_go_wrong(site):
    assert "HTTP 404" in refusal(f"{site.url}/missing/", **site.allowed)
    assert "more than 5 times" in refusal(f"{site.url}/loop/", **site.allowed)
    assert "--max-image-size" in refusal(f"{site.url}/endless/", max_image_size=100_000, **site.allowed)
    assert "within 0.2 s" in refusal(f"{site.url}/drip/", image_fetch_timeout=0.2, **site.allowed)
    assert "not valid" in refusal(f"{site.url}x/image/", **site.allowed)
    assert "could not be downloaded" in refusal(f"https://{site.host}/image/", **site.allowed)


@pytest.fixture
def folder(tmp_path):
    for name in ("allowed/inner/a b.png", "allowed-not/secret.png"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_bytes(DATA)
    return tmp_path / "allowed"


def test_files(folder, tmp_path):
    file, secret = folder / "inner/a b.png", tmp_path / "allowed-not/secret.png"
    for name, target in {"near": file, "far": secret, "out": secret.parent, "loop": folder / "loop"}.items():
        (folder / name).symlink_to(target)
    (tmp_path / "alias").symlink_to(folder)
    os.mkfifo(folder / "pipe")
    allowed = {"allowed_image_folder": (str(tmp_path / "alias"),)}
    assert "--allowed-image-folder" in refusal(str(file))
    assert read(file) == read(DATA) == DATA  # only the program itself can give these
    for name in (str(file), file.as_uri(), f"{folder}/near", f"{folder}/out/../allowed/near"):
        assert read(name, **allowed) == DATA
    outside = [secret, f"{secret}.absent", f"{folder}/far", f"{folder}/out/secret.png", f"{file}\0"]
    for name in (*outside, f"{folder}/../allowed-not/secret.png", f"file://{folder}/%2e%2e/allowed-not/secret.png"):
        assert "is not a file in a folder that" in refusal(str(name), **allowed)
    problems = {"pipe": "not a regular file", "inner": "not a regular", "absent": "No such file", "loop": "cannot be"}
    for name, problem in problems.items():
        assert problem in refusal(f"{folder}/{name}", **allowed)
    assert "--max-image-size" in refusal(str(file), max_image_size=100, **allowed)


def test_a_link_made_after_the_check_is_not_followed(folder, tmp_path, monkeypatch):
    realpath = os.path.realpath

    def check_then_swap(path):
        real = realpath(path)
        if real.endswith("secret.png"):
            (folder / "late").symlink_to(tmp_path / "allowed-not")
        return real

    monkeypatch.setattr(os.path, "realpath", check_then_swap)
    assert "cannot be read" in refusal(f"{folder}/late/secret.png", allowed_image_folder=(str(folder),))


def test_bad_settings(tmp_path):
    hosts = [{"allowed_image_host": (host,)} for host in ("*", "https://site.example", "site.example/a")]
    others = [{"image_fetch_timeout": 0}, {"vision_device": "gpu"}, {"allowed_image_folder": (f"{tmp_path}/absent",)}]
    for settings in (*hosts, *others):
        with pytest.raises(ConfigError, match=next(iter(settings))):
            check_folders(Config(model="m", **settings))
