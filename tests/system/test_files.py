import errno
from pathlib import Path

import pytest

from stoker.errors import ConfigError
from stoker.system import files
from stoker.system.files import replacing, replacing_folder, write_bytes


def contents(folder):
    return {each.relative_to(folder).as_posix(): each.is_file() and each.read_text() for each in folder.rglob("*")}


@pytest.mark.parametrize("named_draft", [False, True])
def test_a_file_is_replaced_whole_or_not_at_all(tmp_path, monkeypatch, named_draft):
    if named_draft:
        monkeypatch.setattr(files, "_unnamed_draft", lambda _: None)
    write_bytes(tmp_path / "a", b"old")
    with pytest.raises(KeyError), replacing(tmp_path / "a") as draft:
        draft.write(0, b"ne")
        raise KeyError
    assert contents(tmp_path) == {"a": "old"}
    write_bytes(tmp_path / "a", b"new")
    assert contents(tmp_path) == {"a": "new"}


def test_a_folder_that_cannot_take_its_place_leaves_the_old_one(tmp_path, monkeypatch):
    def rename(path, target, rename=Path.rename):
        if path.name == "new":
            raise OSError(errno.ENOSPC, "No space left")
        rename(path, target)

    with replacing_folder(tmp_path / "out") as draft:
        (draft / "a").write_text("old")
    monkeypatch.setattr(Path, "rename", rename)
    with pytest.raises(OSError, match="No space"), replacing_folder(tmp_path / "out") as draft:
        (draft / "a").write_text("new")
    assert contents(tmp_path) == {"out": False, "out/a": "old"}


def test_what_a_kill_left_of_a_folder_is_cleared_but_not_a_running_draft(tmp_path):
    (tmp_path / ".out.partial/new").mkdir(parents=True)
    (tmp_path / ".out.partial/new/half").touch()
    with replacing_folder(tmp_path / "out") as draft:
        (draft / "a").write_text("new")
        with pytest.raises(ConfigError, match="another run is writing"), replacing_folder(tmp_path / "out"):
            pass
    assert contents(tmp_path) == {"out": False, "out/a": "new"}
