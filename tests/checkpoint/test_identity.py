import hashlib
import os
import shutil

import pytest

from stoker.checkpoint import identity
from stoker.checkpoint.identity import file_digest, find_identity
from stoker.config import Config
from tests.golden.stored import V1


def of(model, **settings):
    return find_identity(Config(model=str(model), **settings))


def test_names_times_and_other_files_do_not_count(tmp_path):
    copy = shutil.copytree(V1 / "base", tmp_path / "copy", copy_function=shutil.copy)
    (copy / "notes.txt").write_text("mine")
    assert of(copy, threads=1) == of(V1 / "base")
    assert of(shutil.copy(V1 / "calibrated.gguf", tmp_path / "other.gguf")) == of(V1 / "calibrated.gguf")


def test_all_that_bears_on_an_answer_counts(tmp_path):
    base, adapter = shutil.copytree(V1 / "base", tmp_path / "base"), shutil.copytree(V1 / "tuned", tmp_path / "tuned")
    (tmp_path / "template.jinja").write_text("{{ messages }}")
    found = [
        of(base),
        of(base, quant="q8_0"),
        of(base, chat_template=str(tmp_path / "template.jinja")),
        of(base, decisions=str(V1 / "decisions.json")),
        of(base, lora=(f"a={adapter}",)),
        of(base, lora=(f"b={adapter}",)),
    ]
    for path in (base / "model.safetensors", adapter / "adapter_model.safetensors"):
        data = bytearray(path.read_bytes())
        data[-4] ^= 1
        path.write_bytes(data)
        found.append(of(base, lora=(f"a={adapter}",)))
    assert len(set(found)) == len(found)


def test_a_large_file_is_read_again_only_once_it_has_changed(tmp_path, monkeypatch):
    monkeypatch.setattr(identity, "_WORTH_REMEMBERING", 0)
    monkeypatch.setattr(identity.platformdirs, "user_cache_path", lambda _: tmp_path / "cache")
    (path := tmp_path / "weights").write_bytes(b"old")
    os.utime(path, (1, 1))
    assert file_digest(path) == hashlib.sha256(b"old").hexdigest()
    with monkeypatch.context() as patch:
        patch.setattr(identity, "_read_digest", lambda _: pytest.fail("it was read again"))
        assert file_digest(path) == hashlib.sha256(b"old").hexdigest()
    path.write_bytes(b"new")
    assert file_digest(path) == hashlib.sha256(b"new").hexdigest()
