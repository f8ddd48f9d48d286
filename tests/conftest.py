import pytest
import torch

import stoker
from tests.support import SMOL


@pytest.fixture(autouse=True)
def seeded_torch():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def llm():
    with stoker.LLM(SMOL) as model:
        yield model
