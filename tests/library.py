"""A home with a library of its own, and a hub on loopback that has tiny models."""

from contextlib import closing, contextmanager

from typer.testing import CliRunner

from stoker.checkpoint.hub_name import parse_hub_name
from stoker.cli import app
from stoker.config import ServerConfig, resolve
from stoker.server import library
from stoker.server.pool import Pool
from tests.checkpoint.mock_hub import mock_hub
from tests.encoders import save_classifier, save_embedder
from tests.server.harness import serving_pool
from tests.tiny import save_tiny

CHAT, EMBED, RANK, GGUF = "acme/chat", "acme/embed", "acme/rank", "acme/chat-GGUF"


def write_repositories(root):
    save_tiny(root / CHAT)
    save_embedder(root / EMBED)
    save_classifier(root / RANK, labels=("score",))
    (root / GGUF).mkdir()
    for tag in ("Q8_0", "Q4_0"):
        quantize(["quantize", str(root / CHAT), "--to", tag, "-o", str(root / GGUF / f"chat-{tag}.gguf")])
    return root


def quantize(arguments):
    assert CliRunner().invoke(app, [*arguments, "--threads", "1"]).exit_code == 0


@contextmanager
def own_home(published, tmp_path, monkeypatch):
    """Child processes get the same home and hub."""
    with mock_hub(tmp_path / "cache", monkeypatch) as server:
        places = {"HOME": "home", "OLLAMA_MODELS": "ollama", "HF_HUB_CACHE": "cache", "HF_HOME": "hf"}
        for variable, folder in (places | {f"XDG_{each}_HOME": each for each in ("DATA", "CACHE", "STATE")}).items():
            monkeypatch.setenv(variable, str(tmp_path / folder))
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setenv("STOKER_URL", server.url)  # so that no command looks for a server of the user's
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        for name in (CHAT, EMBED, RANK, GGUF):
            server.publish(name, published / name)
        yield server


def pull(*names, report=lambda blob, held: None):
    return [library.pull(parse_hub_name(name), ServerConfig(), report) for name in names][-1]


@contextmanager
def served_library(file=None, **settings):
    config = resolve(ServerConfig, {"threads": 1} | settings, file)
    with closing(Pool.open(config)) as pool, serving_pool(pool, config) as served:
        yield served
