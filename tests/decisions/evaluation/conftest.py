import csv
import itertools
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.decisions.evaluation.samples import QUESTIONS, TEXTS, records, write_lines
from tests.tiny import save_tiny


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    save_tiny(folder := tmp_path_factory.mktemp("decider"))
    return folder


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_lines(tmp_path / "data.jsonl", records(6))


@pytest.fixture
def table(tmp_path):
    (tmp_path / "questions.json").write_text(json.dumps(QUESTIONS))
    with (tmp_path / "in.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([["+id", "Text"], *enumerate(TEXTS)])
    return tmp_path / "in.csv", "--questions", tmp_path / "questions.json"


class OtherServer(BaseHTTPRequestHandler):
    """Gives only the protocol's own fields, rounded, after any statuses in `server.refusals`."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.seen.append((self.path, self.headers["authorization"], body))
        answers = {
            "colour": {"type": "choice", "probabilities": {"=blue": 0.0, "green": 0.33, "red": 0.66}},
            "odd": {"type": "noul", "noul": 0.9},
            "size": {"type": "score", "probabilities": {"0": 0.2, "1": 0.3, "2": 0.5}},
        }
        status = self.server.refusals.pop(0) if self.server.refusals else 200
        self.send_response(status)
        self.end_headers()
        reply = {"model": next(self.server.models), "answers": answers} if status == 200 else {"detail": "no"}
        self.wfile.write(json.dumps(reply).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def other_server():
    with ThreadingHTTPServer(("127.0.0.1", 0), OtherServer) as server:
        server.seen, server.refusals, server.url = [], [], f"http://127.0.0.1:{server.server_port}"
        server.models = itertools.repeat("other")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()
