"""The golden files, and how today's values are compared with theirs.

Release 0.1.0 (commit b9305ac) wrote all of v1/, in the folder `MADE_IN`, from the random model `base` and the generated
files in `data`. Its runs were stopped part-way, or their outputs cut in the middle of a line, as a kill leaves them.
The fleet's databases are SQL dumps. `model-answers.json` and `fleet/responses.json` are what that release read back.

They stand for what users have on disk, so they are never regenerated or edited: if a test fails, mend the code or add
a migration. A new version of a format gets a folder of its own.
"""

import json
from pathlib import Path

import pytest

V1 = Path(__file__).with_name("v1")
MADE_IN = "/tmp/golden"
ON_CPU = ("--device", "cpu", "--threads", "1")


def read_json(path):
    return json.loads(Path(path).read_bytes())


def assert_holds(today, stored, tolerance=0.0, where="$"):
    """Every stored value is there. An object may have gained keys."""
    if isinstance(stored, dict):
        assert stored.keys() <= today.keys(), where
        for key, value in stored.items():
            assert_holds(today[key], value, tolerance, f"{where}.{key}")
    elif isinstance(stored, list):
        assert len(today) == len(stored), where
        for index, value in enumerate(stored):
            assert_holds(today[index], value, tolerance, f"{where}[{index}]")
    elif isinstance(stored, float):
        assert today == pytest.approx(stored, abs=tolerance, rel=0), where
    else:
        assert (today, type(today)) == (stored, type(stored)), where


def assert_keeps_keys(today, stored):
    """Every stored key is there, with the same type. One that was null may have any."""
    assert _typed_keys(stored) - _typed_keys(today) == set()


def _typed_keys(value, where="$"):
    found = {where} if value is None else {where, f"{where}: {type(value).__name__}"}
    if isinstance(value, dict):
        return found.union(*(_typed_keys(each, f"{where}.{key}") for key, each in value.items()))
    if isinstance(value, list):
        return found.union(*(_typed_keys(each, f"{where}[]") for each in value))
    return found
