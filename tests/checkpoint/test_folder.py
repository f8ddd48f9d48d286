import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

from stoker.checkpoint.open import open_checkpoint
from tests.checkpoint.builders import floats, refusal, write_folder, write_gguf, write_json

INDEX = "model.safetensors.index.json"
FIRST, SECOND = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_tensors_read_back_as_the_library_wrote_them(tmp_path, dtype):
    tensors = {name: floats(*shape).astype(dtype) for name, shape in {"v": [7], "m": [5, 3], "s": [2, 4, 6]}.items()}
    safetensors.numpy.save_file(tensors, write_folder(tmp_path) / "model.safetensors", {"format": "pt"})
    weights = open_checkpoint(str(tmp_path)).weights
    assert weights.keys() == tensors.keys()
    for name, tensor in tensors.items():
        np.testing.assert_array_equal(weights[name].floats(), tensor.astype(np.float32))
    with ThreadPoolExecutor(4) as pool:
        rows = list(pool.map(lambda row: weights["s"].read(row, row + 1).tobytes(), range(8)))
    assert b"".join(rows) == tensors["s"].tobytes()
    with pytest.raises(IndexError):
        weights["s"].read(7, 9)


def test_shards_follow_the_index(tmp_path):
    (write_folder(tmp_path, sharded=True) / "consolidated.safetensors").write_text("never opened")
    np.testing.assert_array_equal(open_checkpoint(str(tmp_path)).weights["b"].floats(), floats(8))


def test_a_file_that_shrinks_after_opening(tmp_path):
    weights = open_checkpoint(str(write_folder(tmp_path))).weights
    os.truncate(tmp_path / "model.safetensors", (tmp_path / "model.safetensors").stat().st_size - 1)
    assert "model.safetensors: is truncated" in refusal(weights["b"].floats)


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ({"temperature": 0.6, "top_k": 20, "top_p": None, "max_length": 9}, {"temperature": 0.6, "top_k": 20}),
        ({"temperature": 0.6, "do_sample": False}, {"temperature": 0}),
        ({"do_sample": True}, {}),
    ],
)
def test_sampling_defaults(tmp_path, written, expected):
    write_json(write_folder(tmp_path) / "generation_config.json", written)
    assert open_checkpoint(str(tmp_path)).generation == expected


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("config.json", None, "has no config.json"),
        ("config.json", "{", "config.json: is not valid JSON"),
        pytest.param("config.json", "[" * 100_000, "config.json: is not valid JSON", id="deep"),
        ("config.json", "[]", "config.json: must hold a JSON object"),
        ("config.json", '{"eos_token_id": "2"}', "config.json: eos_token_id must be"),
        ("generation_config.json", '{"top_p": 7}', "generation_config.json: 7 is not a valid top_p"),
        (SECOND, None, f"{SECOND}, which is missing"),
        (SECOND, "", f"{SECOND}: is empty"),
        (SECOND, "version https://git-lfs.github.com/spec/v1\n", f"{SECOND}: is a git-lfs pointer"),
        (SECOND, "<html>Not found</html>", f"{SECOND}: is not a safetensors file"),
        (INDEX, "{}", "has no weight_map"),
        (INDEX, '{"weight_map": {"a": "../model.safetensors"}}', "which is missing"),
        (INDEX, json.dumps({"weight_map": {"b": FIRST}}), f"{FIRST}: lacks tensor b"),
        ("tokenizer.json", None, "has no tokenizer.json"),
        ("tokenizer.json", "{}", "tokenizer.json: cannot build the tokenizer"),
        ("tokenizer_config.json", '{"eos_token": 3}', "tokenizer_config.json: eos_token must be"),
        ("tokenizer_config.json", '{"added_tokens_decoder": [3]}', "tokenizer_config.json: cannot build"),
        ("tokenizer_config.json", '{"chat_template": 3}', "tokenizer_config.json: chat_template must be"),
    ],
)
def test_a_damaged_folder(tmp_path, name, content, expected):
    path = write_folder(tmp_path, sharded=True) / name
    path.unlink() if content is None else path.write_text(content)
    assert expected in refusal(lambda: open_checkpoint(str(tmp_path)).load_tokenizer())


def entry(name="a", dtype="F32", shape=(2,), offsets=(0, 8)):
    return f"{json.dumps(name)}: {json.dumps({'dtype': dtype, 'shape': shape, 'data_offsets': offsets})}"


@pytest.mark.parametrize(
    ("entries", "expected"),
    [
        ([entry(dtype="F8_E5M2")], "unsupported type F8_E5M2; supported: F32, F16, BF16"),
        ([entry(), entry()], "a appears twice"),
        ([entry(), entry("b", offsets=(4, 12))], "tensor b overlaps tensor a"),
        ([entry(shape=[3])], "has 8 bytes, but its shape needs 12"),
        ([entry(offsets=(12, 20))], "runs past the end"),
        ([entry(shape=[2**40, 2**40])], "impossible shape"),
        ([entry("a\nb", shape=[-2])], r"tensor a\nb lacks a valid"),
        ([entry(offsets=(-8, 0))], "lacks a valid"),
        ([entry(shape=[2.0])], "lacks a valid"),
    ],
)
def test_a_header_that_lies(tmp_path, entries, expected):
    header = f"{{{','.join(entries)}}}".encode()
    (write_folder(tmp_path) / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + bytes(16))
    assert expected in refusal(open_checkpoint, str(tmp_path))


def test_a_tensor_in_two_shards(tmp_path):
    safetensors.numpy.save_file({"a": floats(2), "b": floats(2)}, write_folder(tmp_path, sharded=True) / SECOND)
    assert f"{SECOND}: tensor a is also in an earlier file" in refusal(open_checkpoint, str(tmp_path))


def test_paths_that_are_not_models(tmp_path):
    assert "has no model weights" in refusal(open_checkpoint, str(tmp_path))
    os.mkfifo(tmp_path / "pipe")
    assert "not a regular file" in refusal(open_checkpoint, str(tmp_path / "pipe"))
    assert "name the folder" in refusal(open_checkpoint, str(write_folder(tmp_path) / "model.safetensors"))
    assert "has no revision v2" in refusal(open_checkpoint, str(tmp_path), revision="v2")


def test_local_models_do_not_import_the_slow_libraries(tmp_path):
    script = (
        "import sys; from stoker.checkpoint.open import open_checkpoint;"
        "[open_checkpoint(model).load_tokenizer() for model in sys.argv[1:]];"
        "assert not {'huggingface_hub', 'gguf', 'torch'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script, write_folder(tmp_path), write_gguf(tmp_path / "m.gguf")], check=True)
