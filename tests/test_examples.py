"""The scripts in examples/. The one that tunes is run by tests/tune/experiment."""

import json
import runpy

import pytest

from tests.process import serving
from tests.support import ROOT


def test_extract(capsys):
    runpy.run_path(ROOT / "examples/extract.py")["main"]()
    lines = [line.split(" urgent: ") for line in capsys.readouterr().out.splitlines()]
    assert [json.loads(filled)["city"] for _, filled in lines] == ["Oslo", "Lisbon"]
    assert all(0 < float(chance) < 1 for chance, _ in lines)


@pytest.mark.slow
def test_search(capsys):
    example = runpy.run_path(ROOT / "examples/search.py")
    with serving(example["WRITER"], example["EMBEDDER"]) as (url, _):
        example["main"](url)
    found, answer = capsys.readouterr().out.split("\n", 1)
    assert "blue pot" in found and "blue pot" in answer
