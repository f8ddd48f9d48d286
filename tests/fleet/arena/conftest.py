from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from tests.fleet.front import deployment, front
from tests.fleet.rig import add_deployed, bare_fleet


@pytest.fixture(scope="session")
def bots():
    with deployment("ann_v1", "Ahoy there.\nMore.") as ann, deployment("bob_v1", "Hi.") as bob:
        yield SimpleNamespace(ann=ann, bob=bob)


@pytest.fixture
def start(tmp_path, bots):
    """Starts a fleet of `ann_v1` and `bob_v1`, and gives it with a client."""
    with ExitStack() as stack:

        def started(**settings):
            fleet = stack.enter_context(bare_fleet(tmp_path, **settings))
            for name, bot in vars(bots).items():
                add_deployed(fleet, name, bot.url, generation_params={"best_of": 1})
            return fleet, stack.enter_context(front(fleet))

        yield started
