"""Choosing among a repository's GGUF files, and the ways to name one."""

import logging

import pytest

from stoker.checkpoint.hub import Repository
from stoker.checkpoint.hub_name import HubName, parse_hub_name
from stoker.checkpoint.library import choose, list_library
from stoker.checkpoint.open import locate, open_checkpoint, open_headers, pinned
from stoker.checkpoint.selection import best_fitting, choose_gguf, drafter_for, projector_for
from tests.checkpoint.builders import floats, refusal, write_folder, write_gguf
from tests.checkpoint.test_hub import hub  # noqa: F401

SIDE_FILES = [
    *("MTP/mtp-m-Q4_0", "MTP/m-Q4_0", "mtp-m-Q4_0", "m-Q4_0-MTP", "dflash-m-Q4_0", "m-DFlash-Q4_0", "m-eagle3-Q4_0"),
    *("m-assistant-Q4_0", "mmproj-m-Q4_0", "imatrix_unsloth"),
]
SIZES = {"m-BF16": 160, "m-Q8_0": 85, "m-Q6_K": 66, "m-UD-Q4_K_XL": 51, "m-Q4_K_M": 49, "m-Q3_K_M": 40, "m-IQ1_S": 20}


def files(*stems):
    return [f"{stem}.gguf" for stem in stems]


@pytest.mark.parametrize("side", SIDE_FILES)
def test_a_side_file_is_not_the_model(side):
    for tag in ("Q4_0", None):
        assert choose_gguf(files("m-Q4_0", side), tag, "repo") == "m-Q4_0.gguf"
    assert "has no GGUF file for Q4_0" in refusal(choose_gguf, files("m-Q8_0", side), "Q4_0", "repo")


@pytest.mark.parametrize(
    ("stems", "tag", "chosen"),
    [
        (["m-MTP-Q4_0", "m-Q8_0"], "Q4_0", "m-MTP-Q4_0"),
        (["m-mtp-Q4_0", "m-mtp-Q8_0", "other-Q8_0"], "Q4_0", "m-mtp-Q4_0"),
        (["m-draft-Q4_0", "m-Q4_0"], "m-draft-q4_0", "m-draft-Q4_0"),
        (["m-Q4_K_M", "m-UD-Q4_K_M"], "Q4_K_M", "m-Q4_K_M"),
        (["m-Q4_K_M", "m-UD-Q4_K_M"], "UD-Q4_K_M", "m-UD-Q4_K_M"),
        (["m-Q8_0", "m-UD-Q4_K_M"], "Q4_K_M", "m-UD-Q4_K_M"),
        (["m-q4_0", "m-q4_0-00001-of-00002", "m-q4_0-00002-of-00002"], "Q4_0", "m-q4_0"),
    ],
)
def test_tags(stems, tag, chosen):
    assert choose_gguf(files(*stems), tag, "repo") == f"{chosen}.gguf"


@pytest.mark.parametrize(
    ("memory", "chosen"), [(9999, "m-Q8_0"), (300, "m-Q6_K"), (200, "m-Q4_K_M"), (60, "m-Q3_K_M"), (30, "m-IQ1_S")]
)
def test_the_best_that_fits_wins_in_any_company(memory, chosen):
    assert best_fitting(SIZES, memory, "repo") == chosen
    for other in SIZES:
        assert best_fitting({name: SIZES[name] for name in (other, chosen)}, memory, "repo") == chosen


def test_nothing_is_chosen_that_is_too_large_or_may_be_another_model():
    assert refusal(best_fitting, SIZES, 25, "repo").endswith("add :m-IQ1_S")
    assert best_fitting({"m-1B-Q8_0": 1, "m-3B-Q8_0": 3}, 100, "repo") is None


@pytest.mark.parametrize(
    ("stems", "projector"),
    [
        (["m-Q4_0", "m-UD-Q2_K_XL", "mmproj-BF16", "mmproj-F16", "mmproj-F32"], "mmproj-F16"),
        (["Q8_0/m-Q8_0-00001-of-00002", "mmproj-model-f16"], "mmproj-model-f16"),
        (["m-4b.Q4_0", "m-4b.mmproj-Q8_0", "m-12b.Q4_0", "m-12b.mmproj-f16"], "m-4b.mmproj-Q8_0"),
        (["m-Q8_0", "mmproj-m-Q8_0", "mmproj-m-f16"], "mmproj-m-Q8_0"),
        (["text-Q4_0", "m-Q4_0", "mmproj-m-f16"], None),
        (["text-Q4_0", "m-Q4_0", "mmproj-F16"], None),
        (["a/m-Q4_0", "b/mmproj-F16"], None),
    ],
)
def test_the_first_files_projector(stems, projector):
    assert projector_for(files(*stems), f"{stems[0]}.gguf") == (projector and f"{projector}.gguf")


@pytest.mark.parametrize(
    ("name", "revision", "quant"),
    [
        ("hf.co/a/b", None, None),
        ("hf.co/a/b:latest", None, None),
        ("huggingface.co/a/b@v2:Q8_0", "v2", "Q8_0"),
        ("https://huggingface.co/a/b/", None, None),
        ("https://huggingface.co/a/b?library=transformers#usage", None, None),
        ("https://huggingface.co/a/b?show_file_info=m.gguf", None, "m.gguf"),
        ("https://huggingface.co/a/b/tree/refs%2Fpr%2F2", "refs/pr/2", None),
        ("https://huggingface.co/a/b/tree/main/Q8_0", "main", "Q8_0"),
        ("https://huggingface.co/a/b/blob/refs/pr/2/config.json", "refs/pr/2", None),
        ("https://hf.co/a/b/resolve/main/Q8_0/m%5B1%5D.gguf?download=true", "main", "Q8_0/m[1].gguf"),
    ],
)
def test_addresses(name, revision, quant):
    assert parse_hub_name(name) == HubName("a/b", frozenset([revision] if revision else []), quant)


@pytest.mark.parametrize("name", ["https://example.com/a/b", "hf.co/datasets/a/b", "hf.co/a/b/discussions/1"])
def test_other_addresses_are_no_names(name):
    assert parse_hub_name(name) is None


@pytest.mark.parametrize(
    ("model", "others", "drafter"),
    [
        ("Qwen3.6-27B-Q4_K_M", ["mtp-Qwen3.6-27B-BF16", "mtp-Qwen3.6-27B-Q8_0", "mtp-Qwen3.6-27B-Q4_0"], 2),
        ("gemma-4-12b-it-UD-Q4_K_XL", ["MTP/mtp-gemma-4-12b-it-F16", "mtp-gemma-4-12B-it"], 1),
        ("Q8_0/m-Q8_0-00001-of-00002", ["MTP/mtp-m-F16"], 0),
        ("Qwen3.6-27B-Q8_0", ["mtp-Qwen3.5-27B-Q8_0", "other/mtp-Qwen3.6-27B-Q8_0", "mtp-Q8_0"], None),
        ("mtp-m-Q8_0", ["mtp-m-Q4_0"], None),
    ],
)
def test_a_side_file_with_a_drafter_is_named_after_its_model(model, others, drafter):
    found = drafter_for(files(model, *others), f"{model}.gguf")
    assert found == (None if drafter is None else f"{others[drafter]}.gguf")


@pytest.fixture
def memory(hub, tmp_path, monkeypatch):  # noqa: F811
    """Publishes a repository, and sets the machine's memory as a multiple of a file's size."""
    for stem in ("m-Q4_K_M", "m-Q8_0", "m-F16", "mmproj-F16", "mmproj-F32", "MTP/mtp-m-Q4_K_M"):
        size = write_gguf(tmp_path / "quants" / f"{stem}.gguf", keys={"general.name": stem}).stat().st_size
    hub.publish("acme/gguf", tmp_path / "quants")
    return lambda times: monkeypatch.setattr("stoker.checkpoint.hub.memory_limit", lambda: times * size)


def test_the_choice_is_told_brings_its_side_files_and_holds_offline(hub, memory, caplog):  # noqa: F811
    memory(2)
    with caplog.at_level(logging.INFO, "stoker"):
        assert open_checkpoint("acme/gguf").path.name == "m-Q4_K_M.gguf"
    assert "chose m-Q4_K_M.gguf" in caplog.text
    assert hub.downloads.pop(0) == "m-F16.gguf"  # for its header, which here is most of it
    assert hub.downloads == files("m-Q4_K_M", "mmproj-F16", "MTP/mtp-m-Q4_K_M")
    assert open_checkpoint("acme/gguf").drafter.name == open_headers("acme/gguf").drafter.name == "mtp-m-Q4_K_M.gguf"
    assert open_checkpoint("https://huggingface.co/acme/gguf/blob/main/m-Q8_0.gguf").path.name == "m-Q8_0.gguf"
    assert open_checkpoint("hf.co/acme/gguf", offline=True).path.name == "m-Q4_K_M.gguf"


def test_a_plan_and_every_load_of_a_server_get_the_same_file(memory):
    memory(8)
    assert open_headers("acme/gguf").path.name == "m-Q8_0.gguf"
    with pinned({}):
        for times in (8, 2):
            memory(times)
            assert open_checkpoint("acme/gguf").path.name == "m-Q8_0.gguf"


def test_a_table_that_stays_on_disk_takes_no_memory(hub, tmp_path, monkeypatch):  # noqa: F811
    table = {"per_layer_token_embd.weight": floats(4096, 32)}
    for stem in ("m-Q4_K_M", "m-Q8_0"):
        size = write_gguf(tmp_path / "quants" / f"{stem}.gguf", tensors=table).stat().st_size
    hub.publish("acme/table", tmp_path / "quants")
    for module in ("hub", "library"):
        monkeypatch.setattr(f"stoker.checkpoint.{module}.memory_limit", lambda: size // 10)
    repository = Repository("acme/table", "main", None)
    assert repository.fetch(None, offline=False).name == "m-Q8_0.gguf"
    repository.fetch("Q4_K_M", offline=False)
    assert repository.fetch(None, offline=True).name == choose("acme/table", list_library()).file == "m-Q8_0.gguf"


def test_a_near_miss_of_a_local_models_name(hub, tmp_path):  # noqa: F811
    open_checkpoint("acme/tiny")
    for name, offline in (("acme/tinyy", False), ("acne/Tiny:Q4_0", True), ("tiny", True)):
        assert refusal(open_checkpoint, name, offline=offline).endswith("did you mean 'acme/tiny'?")
    for path in (write_gguf(tmp_path / "my-Q4_0.gguf"), write_folder(tmp_path / "my-model")):
        assert refusal(open_checkpoint, str(path).replace("my-", "my_")).endswith(f"did you mean '{path}'?")
    assert "did you mean" not in refusal(open_checkpoint, "acme/huge")
    assert "did you mean" not in refusal(open_checkpoint, "acme/tiny@v9", offline=True)
    assert "did you mean" not in refusal(locate, "acme/tinyy")
