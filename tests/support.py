"""Names and places that many tests share."""

import shutil
from pathlib import Path

import pytest

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOL_360M = "HuggingFaceTB/SmolLM2-360M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
ROOT = Path(__file__).parent.parent


def shared(path):
    found = ROOT.parent / "shared" / path
    if not found.exists():
        pytest.skip(f"needs ../shared/{path}")
    return found


def llama_cpp(program):
    found = shutil.which(program)
    if not found:
        pytest.skip(f"needs llama.cpp's {program} on PATH")
    return found
