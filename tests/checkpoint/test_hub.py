from contextlib import closing

import pytest
from huggingface_hub import constants, snapshot_download

from stoker.checkpoint.open import open_checkpoint
from stoker.config import Config
from stoker.server.pool import Entry
from tests.checkpoint.builders import refusal, write_folder, write_gguf
from tests.checkpoint.mock_hub import mock_hub
from tests.tiny import save_tiny


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with mock_hub(tmp_path / "cache", monkeypatch) as server:
        server.publish("acme/tiny", write_folder(tmp_path / "tiny", config={"version": 1}))
        yield server


@pytest.fixture
def quants(hub, tmp_path):
    folder = tmp_path / "quants"
    for length, name in enumerate(["m-Q4_K_M", "m-Q4_K_S", "m.BF16", "m.f16", "mmproj-m-f16"], 1):
        write_gguf(folder / f"{name}.gguf", settings={"context_length": length})
    write_gguf(folder / "Q8_0" / "m[1]-Q8_0.gguf", split=2)
    hub.publish("acme/gguf", folder)


def test_only_the_needed_files_are_downloaded_and_only_once(hub, tmp_path):
    folder = write_folder(tmp_path / "big", sharded=True)
    needed = sorted(path.name for path in folder.iterdir())
    for extra in ("onnx/config.json", "original/model.safetensors", "consolidated.safetensors", "x.bin", "x.gguf"):
        (folder / extra).parent.mkdir(exist_ok=True)
        (folder / extra).write_text(extra)
    hub.publish("acme/big", folder)
    for _ in range(2):
        checkpoint = open_checkpoint("acme/big")
        assert checkpoint.weights.keys() == {"a", "b"}
        assert checkpoint.load_tokenizer().vocab_size == 259
        assert sorted(hub.downloads) == needed


def test_revisions(hub, tmp_path):
    commit = hub.publish("acme/tiny", write_folder(tmp_path / "v2", config={"version": 2}), "refs/pr/2")
    for offline in (False, True):
        assert open_checkpoint("acme/tiny", offline=offline).config["version"] == 1
        assert open_checkpoint("acme/tiny@refs/pr/2", offline=offline).config["version"] == 2
        assert open_checkpoint("acme/tiny", revision=commit, offline=offline).config["version"] == 2
    assert "has no revision v9" in refusal(open_checkpoint, "acme/tiny@v9")
    assert "more than one revision" in refusal(open_checkpoint, "acme/tiny@a", revision="b")


def test_a_moved_branch_is_followed(hub, tmp_path):
    open_checkpoint("acme/tiny")
    hub.publish("acme/tiny", write_folder(tmp_path / "v2", config={"version": 2}))
    assert open_checkpoint("acme/tiny").config["version"] == 2


@pytest.mark.parametrize("guard", ["private", "gated"])
def test_tokens(hub, guard):
    getattr(hub, guard)["acme/tiny"] = "right"
    assert guard in refusal(open_checkpoint, "acme/tiny")
    assert "wrong" not in refusal(open_checkpoint, "acme/tiny", token="wrong")
    assert open_checkpoint("acme/tiny", token="right").config["version"] == 1


@pytest.mark.parametrize("by_environment", [False, True])
def test_offline_mode_sends_nothing(hub, monkeypatch, by_environment):
    open_checkpoint("acme/tiny")
    hub.requests = 0
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", by_environment)
    assert open_checkpoint("acme/tiny", offline=not by_environment).config["version"] == 1
    assert "not cached, and offline mode" in refusal(open_checkpoint, "acme/other", offline=not by_environment)
    assert hub.requests == 0


@pytest.mark.parametrize("failure", ["outage", "no server"])
def test_an_unreachable_hub_falls_back_to_the_cache_with_one_line(hub, caplog, failure):
    open_checkpoint("acme/tiny")
    hub.outage = True
    if failure == "no server":
        hub.stop()
    caplog.clear()
    assert open_checkpoint("acme/tiny").config["version"] == 1
    (line,) = [record.getMessage() for record in caplog.records if record.name.startswith("stoker")]
    assert "using the cached copy" in line
    assert "cannot be reached" in refusal(open_checkpoint, "acme/other")


@pytest.mark.parametrize(("tag", "length"), [("q4_k_m", 1), ("m-Q4_K_S.gguf", 2), ("bf16@main", 3), ("F16", 4)])
def test_a_quantisation_is_chosen_by_its_tag(hub, quants, tag, length):
    for offline in (False, True):
        assert open_checkpoint(f"acme/gguf:{tag}", offline=offline).config["max_position_embeddings"] == length
    assert hub.downloads[1:] == ["mmproj-m-f16.gguf"]


def test_a_split_quantisation_in_a_subfolder(hub, quants):
    for offline in (False, True):
        assert len(open_checkpoint("acme/gguf@main:Q8_0", offline=offline).weights) == 3
    parts = [f"Q8_0/m[1]-Q8_0-0000{part}-of-00002.gguf" for part in (1, 2)]
    assert sorted(hub.downloads) == [*parts, "mmproj-m-f16.gguf"]


@pytest.mark.parametrize("model", ["acme/gguf:Q4_K", "acme/gguf"])
def test_a_miss_lists_what_is_there(hub, quants, model):
    assert refusal(open_checkpoint, model).endswith("Q8_0/m[1]-Q8_0, m-Q4_K_M, m-Q4_K_S, m.BF16, m.f16")
    assert not hub.downloads


def test_pytorch_weights_are_refused_before_any_download(hub, tmp_path):
    folder = write_folder(tmp_path / "old")
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    hub.publish("acme/old", folder)
    assert "only PyTorch" in refusal(open_checkpoint, "acme/old")
    assert not hub.downloads


@pytest.mark.parametrize("model", ["./absent", "/absent/model", "models/absent.gguf", "a/b/c", "two\nlines"])
def test_a_missing_path_is_not_sent_to_the_hub(hub, model):
    assert "no such file or folder" in refusal(open_checkpoint, model)
    assert hub.requests == 0


def test_an_update_that_is_cut_short_leaves_the_cached_model(hub, tmp_path, monkeypatch):
    open_checkpoint("acme/tiny")
    hub.publish("acme/tiny", write_folder(tmp_path / "v2", config={"version": 2}))

    def killed(*arguments, allow_patterns, **options):
        if "model.safetensors" in allow_patterns:
            raise KeyboardInterrupt
        return snapshot_download(*arguments, allow_patterns=allow_patterns, **options)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("stoker.checkpoint.hub.snapshot_download", killed)
        open_checkpoint("acme/tiny")
    assert open_checkpoint("acme/tiny", offline=True).config["version"] == 1
    assert [open_checkpoint("acme/tiny", offline=each).config["version"] for each in (False, True)] == [2, 2]


def test_so_does_another_programs_download_of_a_few_files(hub, tmp_path, caplog):
    open_checkpoint("acme/tiny")
    hub.publish("acme/tiny", write_folder(tmp_path / "v2", config={"version": 2}))
    snapshot_download("acme/tiny", allow_patterns=["config.json"])
    assert open_checkpoint("acme/tiny", offline=True).config["version"] == 1
    assert "its latest commit is not all cached" in caplog.text


def test_a_served_model_keeps_the_commit_that_it_started_with(hub, tmp_path):
    for name, context in (("first", 128), ("second", 256)):
        save_tiny(tmp_path / name, max_position_embeddings=context)
    hub.publish("acme/model", tmp_path / "first")
    entry = Entry(Config(model="acme/model"))
    entry.load().close()
    hub.publish("acme/model", tmp_path / "second")
    with closing(entry.load()) as pinned, closing(Entry(entry.config).load()) as fresh:
        assert (pinned.engine.max_model_len, fresh.engine.max_model_len) == (128, 256)
