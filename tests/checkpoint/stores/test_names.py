import errno
import json
from pathlib import Path

import pytest

from stoker.checkpoint.identity import find_identity
from stoker.checkpoint.open import locate, open_checkpoint, open_headers
from stoker.checkpoint.stores import ollama
from stoker.checkpoint.stores.catalog import list_stores, stored_names
from stoker.config import Config
from tests.checkpoint.builders import refusal, write_gguf
from tests.checkpoint.stores.builders import CHATML, KIND, add_blob, manifest_of, publish, state_of

V2 = "manifests-v2/ollama.com"


@pytest.fixture
def model(store, tmp_path):
    """A manifest, of a model that is known by its context length."""

    def make(length=128, keys=None, **layers):
        weights = write_gguf(tmp_path / "source.gguf", settings={"context_length": length}, keys=keys)
        return manifest_of(store, weights, **layers)

    return make


def length_of(name):
    return open_checkpoint(name).config["max_position_embeddings"]


def test_each_way_to_name_a_model_of_ollama(store, model):
    publish(store, "library/tiny/latest", model(1))
    publish(store, "library/tiny/1B", model(2))
    publish(store, "me/tiny/latest", model(3))
    publish(store, "owner/Tiny-GGUF/Q8_0", model(4), "manifests/hf.co")
    before = state_of(store)
    names = {"tiny": 1, "ollama:tiny": 1, "registry.ollama.ai/library/tiny": 1, "Tiny:1b": 2, "library/tiny:1B": 2}
    names |= {"me/tiny": 3, "ollama:me/tiny:latest": 3, "hf.co/owner/Tiny-GGUF:Q8_0": 4}
    assert {name: length_of(name) for name in names} == names
    assert stored_names() == ["hf.co/owner/Tiny-GGUF:Q8_0", "tiny:1B", "tiny:latest", "ollama:me/tiny:latest"]
    assert [length_of(name) for name in stored_names()] == [4, 2, 1, 3]
    assert open_headers("tiny:1b").config["max_position_embeddings"] == 2
    assert "not in that program's store" in refusal(open_checkpoint, "ollama:tiny:2b")
    assert "did you mean 'tiny:latest'?" in refusal(open_checkpoint, "ollama:tinny")
    assert state_of(store) == before


def test_paths_and_hub_ids_win_and_the_fleet_sees_no_store(store, model, tmp_path, monkeypatch):
    for place in ("acme/tiny/latest", "library/bare/latest", "library/near/q8_0"):
        publish(store, place, model(1))
    for repository in ("acme--tiny", "bare"):
        cached = tmp_path / "cache" / f"models--{repository}"
        write_gguf(cached / "snapshots" / ("a" * 40) / "m.gguf", settings={"context_length": 2})
        (cached / "refs").mkdir()
        (cached / "refs" / "main").write_text("a" * 40)
    assert [length_of(name) for name in ("acme/tiny", "bare", "ollama:acme/tiny", "bare:latest")] == [2, 2, 1, 1]
    assert "is not cached" in refusal(locate, "near:q8_0")
    assert "is not cached" in refusal(open_checkpoint, "near:q8_0", revision="v2")
    write_gguf(tmp_path / "near" / "m-Q8_0.gguf", settings={"context_length": 3})
    monkeypatch.chdir(tmp_path)
    assert length_of("near:q8_0") == 3


def test_the_newer_layout_wins_and_a_list_gives_the_best_build_that_is_there(store, model):
    publish(store, "library/tiny/1b", model(1))
    builds = [
        {"format": "safetensors", "runner": "mlx", **model(2)},
        {"format": "gguf", "runner": "ggml", **model(3)},
        {"format": "gguf", "runner": "llamacpp", "digest": (digest := add_blob(store, model(4)))},
    ]
    publish(store, "library/tiny/1b", {"manifests": builds}, V2)
    assert (length_of("tiny:1b"), stored_names()) == (4, ["tiny:1b"])
    (store / "blobs" / digest.replace(":", "-")).unlink()
    assert length_of("tiny:1b") == 3
    publish(store, "library/tiny/1b", {"manifests": builds[:1]}, V2)
    assert "lists no GGUF build" in refusal(open_checkpoint, "tiny:1b")


def test_a_damaged_model_names_its_cause_and_hides_no_other(store, model):
    def naming(digest):
        return {"layers": [{"mediaType": f"{KIND}model", "digest": digest}]}

    cases = {
        "the model blob is missing": naming("sha256:" + "0" * 64),
        "not a SHA-256 digest": naming("sha256:../../source.gguf\n"),
        "is damaged": '{"layers": [',
        "Expected `array": {"layers": 3},
        "is a safetensors model": manifest_of(store, tensor="x"),
        "cloud model": {"layers": None},
        "GGUF adapter": model(adapter="x"),
        "is not a GGUF file": manifest_of(store, model="plain text"),
        "stop must be a list": model(params={"stop": "x"}),
        "not a valid temperature": model(params={"temperature": "hot"}),
        "not UTF-8": model(system=b"\xff"),
    }
    publish(store, "library/sound/1b", model())
    for cause, manifest in cases.items():
        publish(store, "library/broken/1b", manifest)
        assert cause in refusal(open_checkpoint, "broken:1b")
        assert length_of("sound:1b") == 128


def test_a_store_that_is_damaged_or_unreadable_hides_only_its_own(store, model, tmp_path, monkeypatch):
    monkeypatch.delenv("OLLAMA_MODELS")
    monkeypatch.setattr(ollama, "_SERVICE", store)
    own = tmp_path / ".ollama" / "models"
    publish(store, "library/tiny/1b", model(5))
    publish(own, "library/tiny/1b", "{")
    assert length_of("tiny:1b") == 5

    def iterdir(folder, real=Path.iterdir):  # permissions do not bind root
        if folder.is_relative_to(own):
            raise PermissionError(errno.EACCES, "Permission denied")
        return real(folder)

    monkeypatch.setattr(Path, "iterdir", iterdir)
    assert (length_of("tiny:1b"), stored_names()) == (5, ["tiny:1b"])
    assert f"{own / 'manifests-v2'}: cannot be read: Permission denied" in refusal(open_checkpoint, "other:1b")


def test_lm_studio_wherever_it_was_moved(store, tmp_path):
    (tmp_path / ".lmstudio-home-pointer").write_text(f"{tmp_path / 'moved'}\n")
    for length, root in enumerate((".lmstudio/models", "moved/models", "disk"), 1):
        write_gguf(tmp_path / root / "pub" / f"m{length}" / "m-Q8_0.gguf", settings={"context_length": length})
    write_gguf(tmp_path / "disk" / "pub" / "m3" / "m-Q4_0.gguf", settings={"context_length": 4})
    (tmp_path / "disk" / "pub" / "empty").mkdir()
    (tmp_path / "moved" / "settings.json").write_text(json.dumps({"downloadsFolder": str(tmp_path / "disk")}))
    (tmp_path / ".lmstudio" / "settings.json").write_text("{")
    names = {"lmstudio:pub/m1": 1, "pub/M2": 2, "lmstudio:pub/m3:q8_0": 3, "pub/m3/m-Q4_0.gguf": 4}
    assert {name: length_of(name) for name in names} == names
    assert sorted(stored_names()) == [f"lmstudio:pub/m{number}" for number in (1, 2, 3)]
    assert "is not valid JSON" in list_stores().problems[0]
    assert "has no GGUF file for Q2_K" in refusal(open_checkpoint, "lmstudio:pub/m3:Q2_K")


def test_the_files_own_template_wins_and_unknown_parameters_are_reported(store, model):
    publish(store, "library/go/1b", model(template=CHATML, params={"num_ctx": 9, "mirostat": 2, "top_k": 7}))
    publish(store, "library/built-in/1b", model(template="{{ .Prompt }}", config={"renderer": "qwen3.5"}))
    publish(store, "library/both/1b", model(template=CHATML, keys={"tokenizer.chat_template": "own"}))
    publish(store, "library/base/1b", model(template="{{ .Prompt }}"))
    go, built_in, both, base = (open_checkpoint(f"{name}:1b") for name in ("go", "built-in", "both", "base"))
    assert (go.ignored_keys, go.generation) == (("mirostat",), {"top_k": 7})
    assert "<|im_start|>" in go.load_tokenizer().chat_template
    assert "<function=" in built_in.load_tokenizer().chat_template
    assert (both.load_tokenizer().chat_template, base.load_tokenizer().chat_template) == ("own", None)


def test_the_identity_covers_what_a_manifest_adds(store, model):
    def identity(**layers):
        publish(store, "library/tiny/1b", model(**layers))
        return find_identity(Config(model="tiny:1b"))

    changes = [{}, {"system": "a"}, {"system": "b"}, {"template": CHATML}, {"length": 64}]
    changes += [{"params": {"stop": ["a"]}}, {"params": {"top_k": 2}}, {"messages": [{"role": "user", "content": "a"}]}]
    assert len({identity(**each) for each in changes}) == len(changes)
    assert identity(license="MIT") == identity()
