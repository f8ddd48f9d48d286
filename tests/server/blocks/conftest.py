import anthropic
import pytest

from tests.scripted import scripted
from tests.server.blocks.wire import KEEPS_THOUGHTS


@pytest.fixture(scope="session")
def stage():
    with scripted(KEEPS_THOUGHTS, context=4096) as bot, bot.serving() as served:
        yield bot, served


@pytest.fixture
def bot(stage):
    stage[0].say()
    return stage[0]


@pytest.fixture
def served(stage):
    return stage[1]


@pytest.fixture
def claude(served):
    with anthropic.Anthropic(base_url=served.url, api_key="none", max_retries=0) as client:
        yield client


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def streamed(request):
    return request.param
