import pytest

import stoker
from tests.support import SMOL


@pytest.fixture(scope="session")
def llm():
    with stoker.LLM(SMOL) as model:
        yield model
