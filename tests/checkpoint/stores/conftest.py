import pytest
from huggingface_hub import constants


@pytest.fixture
def store(tmp_path, monkeypatch):
    """Ollama's, in a home of its own, with no hub."""
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return tmp_path / "ollama"
