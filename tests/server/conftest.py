import pytest

from tests.server.harness import serving


@pytest.fixture(scope="session")
def served(llm):
    with serving(llm) as running:
        yield running


@pytest.fixture
def client(served):
    return served.client


@pytest.fixture
def http(served):
    return served.http
