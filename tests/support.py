"""Names and places that many tests share."""

import re
import shutil
import subprocess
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


def llama_perplexity(model, text, chunks):
    command = [llama_cpp("llama-perplexity"), "-m", model, "-f", text, "-c", "512", "--chunks", str(chunks)]
    done = subprocess.run(command, check=True, capture_output=True, text=True)
    return float(re.search(r"Final estimate: PPL = ([\d.]+)", done.stdout + done.stderr)[1])
