import hashlib
import os
import shutil
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub import scan_cache_dir, snapshot_download

import stoker
from stoker.checkpoint.leases import InUseError
from stoker.checkpoint.library import choose, list_library, remove
from stoker.checkpoint.open import open_checkpoint
from stoker.checkpoint.pull import PullError
from stoker.checkpoint.recipes import Recipe, recipe_path
from stoker.errors import ModelError, StokerError
from tests.checkpoint.stores.builders import manifest_of, publish, state_of
from tests.library import CHAT, EMBED, GGUF, pull, served_library
from tests.lora import edit_config, save_adapter
from tests.support import ROOT
from tests.tiny import save_tiny

pytestmark = pytest.mark.usefixtures("library_hub")
WEIGHTS = "model.safetensors"


def names():
    return [each.name for each in list_library()]


def rm(name):
    remove(choose(name, list_library(), guess=False), list_library())


@pytest.fixture
def stores(tmp_path, published):
    weights = published / GGUF / "chat-Q8_0.gguf"
    publish(tmp_path / "ollama", "library/theirs/latest", manifest_of(tmp_path / "ollama", weights))
    shutil.copytree(published / GGUF, tmp_path / "home/.lmstudio/models/them/chat")


def test_every_store_is_listed_under_names_that_open(stores):
    pull(CHAT, f"{GGUF}:Q4_0", f"{GGUF}:Q8_0")
    Recipe(name="mine", base=CHAT).save()
    theirs = ["lmstudio:them/chat:Q4_0", "lmstudio:them/chat:Q8_0"]
    assert names() == [CHAT, f"{GGUF}:Q4_0", f"{GGUF}:Q8_0", *theirs, "mine", "theirs:latest"]
    for model in list_library():
        path = open_checkpoint(model.name, offline=True).path
        assert path == open_checkpoint(model.source).path == open_checkpoint(model.as_base, offline=True).path
        assert model.size == (path / WEIGHTS if path.is_dir() else path).stat().st_size


def test_spellings(stores):
    pull(CHAT, f"{GGUF}:Q4_0", f"{GGUF}:Q8_0")
    models = list_library()
    for asked, meant in {
        "hf.co/ACME/chat:latest": CHAT,
        f"https://huggingface.co/{CHAT}": CHAT,
        f"hf.co/{GGUF}:q4_0": f"{GGUF}:Q4_0",
        f"{GGUF}:chat-Q4_0.gguf": f"{GGUF}:Q4_0",
        f"{GGUF}:latest": f"{GGUF}:Q8_0",
        "theirs": "theirs:latest",
        "ollama:theirs": "theirs:latest",
        "lmstudio:them/chat": "lmstudio:them/chat:Q8_0",
    }.items():
        assert choose(asked, models).name == meant, asked
    for asked in ("", "chat", f"{CHAT}:Q4_0", f"{CHAT}@v2", f"{GGUF}:Q5_0", models[0].source, "\0"):
        assert choose(asked, models) is None, asked
    assert choose(GGUF, models, guess=False) is None


def test_a_pull_is_what_the_hubs_client_would_have_written(library_hub, published):
    folder = pull(CHAT)
    library_hub.downloads.clear()
    assert Path(snapshot_download(CHAT)) == folder
    assert (library_hub.downloads, scan_cache_dir().warnings) == ([], [])
    assert all(each.read_bytes() == (published / CHAT / each.name).read_bytes() for each in folder.iterdir())


@pytest.mark.parametrize("ranges", [True, False])
def test_a_pull_that_is_stopped_goes_on_where_it_was(library_hub, published, ranges):
    whole, starts = (published / CHAT / WEIGHTS).read_bytes(), []

    def stop(blob, held):
        if blob.name == WEIGHTS and held:
            raise StokerError("stopped")

    with pytest.raises(StokerError, match="stopped"):
        pull(CHAT, report=stop)
    assert names() == []
    library_hub.ranges = ranges
    folder = pull(CHAT, report=lambda blob, held: blob.name == WEIGHTS and starts.append(held))
    assert 0 < starts[0] < len(whole) == starts[-1]
    assert (folder / WEIGHTS).read_bytes() == whole


def test_broken_connections_are_taken_up_and_damage_is_found(library_hub, published):
    library_hub.alter = lambda name, first, data: data[:-1] + b"!" if len(data) > 100_000 else data
    with pytest.raises(PullError, match="came damaged"):
        pull(CHAT)
    library_hub.alter = lambda name, first, data: data[:200_000]
    assert (pull(CHAT) / WEIGHTS).read_bytes() == (published / CHAT / WEIGHTS).read_bytes()


def test_a_full_disk_is_one_line_before_or_during_the_download(library_hub, published, tmp_path, monkeypatch):
    with (
        monkeypatch.context() as patch,
        pytest.raises(PullError, match=r"^acme/chat needs .* more, and .* has 1 KiB free$"),
    ):
        patch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
        pull(CHAT)
    digest = hashlib.sha256((published / CHAT / WEIGHTS).read_bytes()).hexdigest()
    (full := tmp_path / f"cache/models--acme--chat/blobs/{digest}.incomplete").symlink_to("/dev/full")
    with pytest.raises(StokerError, match=r"^cannot write [^\n]*: No space left on device$"):
        pull(CHAT)
    full.unlink()
    pull(CHAT)
    assert names() == [CHAT]


def test_what_cannot_run_is_refused_before_its_weights_come(library_hub, published, tmp_path):
    folder = shutil.copytree(published / CHAT, tmp_path / "odd")
    (folder / "config.json").write_text('{"model_type": "whisper"}')
    library_hub.publish("acme/odd", folder)
    with pytest.raises(ModelError, match=r"^acme/odd: .*whisper"):
        pull("acme/odd")
    assert library_hub.bytes_sent < 50_000


def test_a_pull_fails_without_the_hub_though_the_model_is_cached(library_hub):
    pull(CHAT)
    library_hub.outage = True
    with pytest.raises(PullError, match="cannot be reached"):
        pull(CHAT)


def test_a_removal_takes_every_commit_of_that_model_and_no_other(library_hub, published, tmp_path):
    pull(EMBED, f"{GGUF}:Q4_0", f"{GGUF}:Q8_0")
    (shutil.copytree(published / GGUF, tmp_path / "next") / "README.md").write_text("New")
    library_hub.publish(GGUF, tmp_path / "next")
    pull(f"{GGUF}:Q4_0")
    rm(f"{GGUF}:Q4_0")
    assert names() == [f"{GGUF}:Q8_0", EMBED]
    [blob] = (tmp_path / "cache/models--acme--chat-GGUF/blobs").iterdir()
    assert open_checkpoint(f"{GGUF}:Q8_0", offline=True).path.resolve() == blob
    rm(GGUF)
    rm(EMBED)
    assert list((tmp_path / "cache").glob("models--*")) == []


def test_other_programs_stores_are_never_changed(stores, tmp_path):
    before = state_of(tmp_path)
    for name in names():
        with pytest.raises(ModelError, match="store, which stoker never changes"):
            rm(name)
    assert state_of(tmp_path) == before


@pytest.mark.parametrize("name", [CHAT, f"{GGUF}:Q4_0"])
def test_a_model_that_is_loaded_or_made_into_another_stays(name):
    pull(name)
    with closing(stoker.LLM(name, threads=1)), pytest.raises(InUseError, match="is in use"):
        rm(name)
    Recipe(name="mine", base=list_library()[0].as_base).save()
    with pytest.raises(InUseError, match="has the weights of mine"):
        rm(name)
    rm("mine")
    rm(name)
    assert names() == []


def test_a_made_model_of_version_1_opens_and_a_later_one_is_named():
    pull(CHAT)
    os.makedirs((path := recipe_path("Mario:v1")).parent)
    path.write_text(text := (ROOT / "tests/checkpoint/made_model_v1.json").read_text())
    preset = open_checkpoint("mario:v1").preset
    assert (preset.system, preset.messages, preset.stops) == ("You are Mario.", (("user", "Hi"),), ("Luigi",))
    assert preset.params == {"temperature": 0.5, "max_tokens": 7}
    path.write_text(text.replace('"version": 1', '"version": 2'))
    problems = []
    assert [each.name for each in list_library(problems)] == [CHAT]
    assert "has version 2" in problems[0]


def test_an_adapter_is_pulled_with_its_base(library_hub, tmp_path):
    save_adapter(tmp_path / "lora", save_tiny(tmp_path / "base"))
    edit_config(tmp_path / "lora", base_model_name_or_path=CHAT)
    library_hub.publish("acme/lora", tmp_path / "lora")
    pull("acme/lora")
    with served_library() as served:
        assert served.http.post("/v1/completions", json={"model": "acme/lora", "prompt": "a"}).is_success
        assert served.http.request("DELETE", "/api/delete", json={"model": CHAT}).status_code == 409


def test_side_files_go_with_the_last_model_that_needs_them(library_hub, tmp_path):
    sides, parts = ["mmproj-m-F16.gguf", "mtp-m-Q8_0.gguf"], [f"m-Q8_0-0000{each}-of-00002.gguf" for each in (1, 2)]
    (tmp_path / "files").mkdir()
    for name in ("m-Q4_0.gguf", *parts, *sides):
        (tmp_path / "files" / name).write_text(name)
    library_hub.publish("acme/m", tmp_path / "files")
    folder = Path(snapshot_download("acme/m"))
    assert names() == ["acme/m:Q4_0", "acme/m:Q8_0"]
    rm("acme/m:Q8_0")
    assert sorted(os.listdir(folder)) == ["m-Q4_0.gguf", *sides]
    rm("acme/m")
    assert not folder.exists()
