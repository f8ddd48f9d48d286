import pytest

import stoker
from stoker.chat.images.encoder import Encoder
from tests.chat.images.towers import SETTINGS, save_gemma, save_gemma4, save_llama4, save_pixtral, save_qwen, save_smol


@pytest.fixture(scope="session")
def qwen(tmp_path_factory):
    return save_qwen(tmp_path_factory.mktemp("qwen"))


@pytest.fixture(scope="session")
def smol(tmp_path_factory):
    return save_smol(tmp_path_factory.mktemp("smol"))


@pytest.fixture(scope="session")
def gemma(tmp_path_factory):
    return save_gemma(tmp_path_factory.mktemp("gemma"))


@pytest.fixture(scope="session")
def pixtral(tmp_path_factory):
    return save_pixtral(tmp_path_factory.mktemp("pixtral"))


@pytest.fixture(scope="session")
def llama4(tmp_path_factory):
    return save_llama4(tmp_path_factory.mktemp("llama4"))


@pytest.fixture(scope="session")
def gemma4_e2b(tmp_path_factory):
    return save_gemma4(tmp_path_factory.mktemp("gemma4"), "e2b")


@pytest.fixture(scope="session")
def gemma4_26b(tmp_path_factory):
    return save_gemma4(tmp_path_factory.mktemp("gemma4"), "26b")


@pytest.fixture(scope="session")
def gemma4_12b(tmp_path_factory):
    return save_gemma4(tmp_path_factory.mktemp("gemma4"), "12b")


@pytest.fixture(scope="module")
def seeing(qwen):
    with stoker.LLM(qwen.folder, **SETTINGS) as llm:
        yield llm


@pytest.fixture
def encodings(monkeypatch):
    """Each piece that a tower encodes."""
    pieces, encode = [], Encoder.encode
    monkeypatch.setattr(
        Encoder, "encode", lambda self, piece, check: pieces.append(piece) or encode(self, piece, check)
    )
    return pieces
