"""head.pt as PyTorch writes it, and as it must not be."""

import os
import pickle
import random
import zipfile

import numpy as np
import pytest
import torch

from stoker.checkpoint.pointer_head import read_pointer_head
from stoker.checkpoint.torch_file import read_torch_file
from stoker.errors import ModelError
from tests.decisions.kev import head_file


def save(folder, **changes):
    torch.save(head_file("acme/base", **{"weights": "full"} | changes), folder / "head.pt")
    with zipfile.ZipFile(folder / "head.pt") as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def rewrite(folder, members, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(folder / "head.pt", "w", compression) as archive:
        for name, data in members.items():
            archive.writestr(name, data)


@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64])
def test_views_and_parameters_read_as_torch_has_them(tmp_path, dtype, protocol):
    whole = torch.randn(6, 8).to(dtype)
    tensors = {"whole": torch.nn.Parameter(whole), "view": whole.T[1::2, 2:], "scalar": whole[2, 3]}
    torch.save(tensors | {"plain": [1, -(2**70), 0.5, None, ("é", True)]}, tmp_path / "x.pt", pickle_protocol=protocol)
    read = read_torch_file(tmp_path / "x.pt")
    assert read["plain"] == [1, -(2**70), 0.5, None, ("é", True)]
    for name, tensor in tensors.items():
        np.testing.assert_array_equal(read[name].floats(), tensor.detach().float().numpy())


def test_code_is_never_run(tmp_path):
    class Maker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    save(tmp_path, args=Maker())
    with pytest.raises(ModelError, match=r"would run \w+\.mkdir"):
        read_pointer_head(tmp_path)
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"base": None}, "base must be"),
        ({"temperature": 0}, "temperature must be"),
        ({"temperature": float("nan")}, "temperature must be"),
        ({"head_dim": 256}, "do not fit its head_dim"),
        ({"head": {"q.weight": torch.ones(2)}}, "must hold the tensors"),
        ({"weights": "lora"}, "the folder's are 'full'"),
        ({"option_isolation": True}, "option_isolation is not supported"),
        ({"delimiters": [1, 2]}, "five token ids"),
        ({"head": head_file("")["head"] | {"q.bias": torch.full([16], torch.inf)}}, "not finite"),
        ({"head": head_file("")["head"] | {"q.bias": torch.ones(1).expand(1 << 40)}}, "does not fit its storage"),
        ({"head": head_file("")["head"] | {"q.bias": torch.arange(16)}}, "does not hold floats"),
    ],
)
def test_a_bad_field_is_named(tmp_path, changes, cause):
    save(tmp_path, **changes)
    with pytest.raises(ModelError, match=cause):
        read_pointer_head(tmp_path)


def test_another_programs_head_is_left_alone(tmp_path, caplog):
    torch.save(torch.nn.Linear(2, 2).state_dict(), tmp_path / "head.pt")
    assert read_pointer_head(tmp_path) is None
    assert "is not used" in caplog.text


def test_small_files_cannot_take_much_memory_or_time(tmp_path):
    members = save(tmp_path)
    huge_memo_index, doubling_key = b"Nr\xff\xff\xff\x7f", b"})" + b"q\x00h\x00\x86" * 10_000 + b"Ns"
    rewrite(tmp_path, members | {"head/data.pkl": b"\x80\x02" + huge_memo_index + doubling_key + b"."})
    assert read_torch_file(tmp_path / "head.pt") == {}
    for changed, compression, cause in [
        ({}, zipfile.ZIP_BZIP2, "compressed"),
        ({"head/data.pkl": pickle.dumps("x" * (1 << 22))}, zipfile.ZIP_STORED, "over"),
        ({"head/data/0": b"\0" * 16}, zipfile.ZIP_STORED, "does not fit its storage"),
    ]:
        rewrite(tmp_path, members | changed, compression)
        with pytest.raises(ModelError, match=cause):
            read_pointer_head(tmp_path)


def test_damage_anywhere_gives_a_head_or_a_model_error(tmp_path):
    members, rng, refused = save(tmp_path), random.Random(0), 0
    whole = (tmp_path / "head.pt").read_bytes()
    for turn in range(400):
        data = bytearray(members["head/data.pkl"] if turn % 4 else whole)
        data[-1 - rng.randrange(min(len(data), 800))] = rng.randrange(256)
        rewrite(tmp_path, members | {"head/data.pkl": data}) if turn % 4 else (tmp_path / "head.pt").write_bytes(data)
        try:
            read_pointer_head(tmp_path)
        except ModelError:
            refused += 1
    assert refused > 200
