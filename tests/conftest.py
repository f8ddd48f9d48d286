import pytest
import torch

import stoker
from tests.support import GRANITE, SMOL


@pytest.fixture(autouse=True)
def seeded_torch():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def llm():
    with stoker.LLM(SMOL) as model:
        yield model


@pytest.fixture(scope="session")
def granite_served():
    """A server with a real model that calls tools, for slow tests. They share its prefix cache."""
    from tests.server.harness import serving

    with stoker.LLM(GRANITE, quant="q8_0", max_model_len=8192) as model, serving(model) as served:
        yield served
