"""The output appears whole or not at all."""

import errno
import os
import shutil
import signal
import subprocess
import sys
import tracemalloc
from contextlib import nullcontext

import pytest

from stoker.checkpoint.open import open_checkpoint
from stoker.errors import ConfigError
from stoker.system import files
from stoker.tools.quantize import writer
from tests.tools.quantize.samples import TEXT, convert, save_wide

KILLED_MIDWAY = """
import contextlib, os, pathlib, signal, sys
from stoker.config import Config
from stoker.tools.quantize.run import quantize_model
progress = lambda *_: contextlib.nullcontext(lambda _: os.kill(os.getpid(), signal.SIGKILL))
quantize_model(Config(model=sys.argv[1], threads=1), "q4_k", pathlib.Path(sys.argv[2]), progress=progress)
"""


@pytest.fixture
def old(tmp_path):
    """An earlier output, which must survive with nothing beside it."""
    path = tmp_path / "out.gguf"
    path.write_text("old")
    yield path
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "old")


def test_the_command_reports_progress_and_sizes(wide, tmp_path):
    (tmp_path / "text").write_text(TEXT, "utf-16")
    options = ["--to", "Q4K", "-o", tmp_path / "out.gguf", "--calibration", tmp_path / "text", "--threads", "1"]
    done = subprocess.run(
        [sys.executable, "-m", "stoker", "quantize", wide[0], *options], capture_output=True, text=True
    )
    assert done.returncode == 0
    assert all(line in done.stderr for line in ("Calibrating: 50%", "Quantising: 100%", "Wrote ", "Q4_K"))
    assert open_checkpoint(str(tmp_path / "out.gguf")).config["model_type"] == "qwen3"


@pytest.mark.skipif(sys.platform != "linux", reason="needs files with no name")
def test_a_kill_leaves_nothing(wide, old):
    assert subprocess.run([sys.executable, "-c", KILLED_MIDWAY, wide[0], old]).returncode == -signal.SIGKILL


@pytest.mark.parametrize("named_draft", [False, True])
def test_a_disk_that_fills_leaves_nothing(wide, old, monkeypatch, named_draft):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def fill_disk(*_):
        monkeypatch.setattr(os, "pwrite", full)
        return nullcontext()

    if named_draft:
        monkeypatch.setattr(files, "_unnamed_draft", lambda _: None)
    with pytest.raises(ConfigError, match=r"cannot write .*out.gguf: No space left"):
        convert(wide[0], "q4_k", old, progress=fill_disk)


def test_too_small_a_disk_is_refused_at_once(old):
    with pytest.raises(ConfigError, match=r"it needs .* free"), writer.atomic_file(old, 2**60):
        pass


def test_inputs_and_impossible_places_are_refused(wide, tmp_path):
    folder = shutil.copytree(wide[0], tmp_path / "model")
    source, link = convert(folder, "q8_0", folder / "source.gguf"), tmp_path / "link.gguf"
    link.symlink_to(source)
    for model, target in ((source, source), (source, link), (link, source), (folder, folder / "model.safetensors")):
        with pytest.raises(ConfigError, match="is one of the inputs"):
            convert(model, "q4_0", target)
    with pytest.raises(ConfigError, match="not an ordinary file"):
        convert(source, "q4_0", tmp_path)
    with pytest.raises(ConfigError, match="No such file or directory"):
        convert(source, "q4_0", tmp_path / "absent" / "out.gguf")


def test_memory_is_less_than_the_largest_tensor(tmp_path):
    save_wide(tmp_path, intermediate_size=16384, num_hidden_layers=1)
    tracemalloc.start()
    try:
        convert(tmp_path, "nvfp4", tmp_path / "out.gguf")
        assert tracemalloc.get_traced_memory()[1] < 4 * 256 * 16384
    finally:
        tracemalloc.stop()
