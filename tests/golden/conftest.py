import shutil

import pytest
from huggingface_hub import constants

from tests.golden.stored import MADE_IN, V1


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """The working folder, which holds a copy of the golden files."""
    shutil.copytree(V1, tmp_path, symlinks=True, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    # A tuning folder names its base by absolute path.
    for path in tmp_path.glob("tun*/*.json"):
        path.write_text(path.read_text("utf-8").replace(MADE_IN, tmp_path.as_posix()), "utf-8")
    # An experiment's records hold digests of that path, so its base is a hub id in an offline cache.
    repo, commit = tmp_path / "hub/models--golden--base", "1" * 40
    shutil.copytree(V1 / "base", repo / "snapshots" / commit)
    (repo / "refs").mkdir()
    (repo / "refs/main").write_text(commit)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return tmp_path
