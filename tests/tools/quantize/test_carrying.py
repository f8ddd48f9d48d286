"""A file answers as its source does, or is not written."""

import json

import numpy as np
import pytest
import safetensors.numpy

import stoker
from stoker.checkpoint.open import open_checkpoint
from stoker.errors import ConfigError
from tests.checkpoint.builders import floats, refusal
from tests.encoders import declare
from tests.tools.quantize.samples import convert, save_wide


@pytest.fixture
def folder(tmp_path):
    save_wide(tmp_path)
    return tmp_path


def twice(folder):
    return convert(convert(folder, "q8_0", folder / "first.gguf"), "q8_0", folder / "second.gguf")


def test_pooling_prompts_and_length(folder):
    pooling = {"pooling_mode": "mean", "include_prompt": False}
    declare(folder, pooling, length=20, prompts={"query": "Find: "}, default_prompt_name="query")
    with stoker.LLM(twice(folder)) as file, stoker.LLM(folder) as source:
        ours, theirs = (
            np.asarray(llm.embed("a slow brown dog, far too long", truncate=True)) for llm in (file, source)
        )
    assert np.linalg.norm(ours - theirs) < 0.05 * np.linalg.norm(theirs)


def test_every_stop_token(folder, caplog):
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [257, 256, 7, 8, 9]}))
    assert open_checkpoint(str(twice(folder))).load_tokenizer().stop_ids == {257, 256, 7, 8, 9}
    assert "only stoker will end a reply at [7, 8]" in caplog.text


def test_suppressed_tokens(folder):
    (folder / "generation_config.json").write_text(json.dumps({"suppress_tokens": [7], "bad_words_ids": [[9]]}))
    file = open_checkpoint(str(twice(folder)))
    assert (file.load_tokenizer().suppressed_ids, file.ignored_keys) == ({7, 9}, ())


def test_another_models_projector_is_not_inherited(folder):
    (folder / "mmproj-new.gguf").write_text("of an earlier model")
    with pytest.raises(ConfigError, match="would be taken for this model's projector"):
        convert(folder, "q8_0", folder / "new.gguf")
    assert not (folder / "new.gguf").exists()


def with_dense(folder):
    declare(folder, {"pooling_mode": "mean"}, "Dense")
    (folder / "2_Dense").mkdir()
    (folder / "2_Dense/config.json").write_text('{"out_features": 4, "bias": false}')
    safetensors.numpy.save_file({"linear.weight": floats(4, 256)}, folder / "2_Dense/model.safetensors")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (with_dense, "Dense module"),
        (lambda folder: declare(folder, {"pooling_mode": "max"}), "its pooling, max"),
    ],
)
def test_what_gguf_cannot_hold_is_refused(folder, change, cause):
    change(folder)
    assert cause in refusal(convert, folder, "q8_0", folder / "m.gguf")
    assert not (folder / "m.gguf").exists()
