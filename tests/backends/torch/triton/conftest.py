import importlib
import importlib.util
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

collect_ignore_glob = [] if importlib.util.find_spec("triton") else ["test_*.py"]


def _start_interpreter():
    os.environ["TRITON_INTERPRET"] = "1"
    torch.set_num_threads(1)
    importlib.import_module("tests.backends.torch.triton.strict")


@pytest.fixture(scope="session")
def interpreted():
    """Calls a function in a process of its own, as Triton chooses to interpret when it is first imported."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start_interpreter) as child:
        yield lambda function, *arguments: child.submit(function, *arguments).result()
