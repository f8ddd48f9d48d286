"""A fleet with no pipeline, whose deployments are whatever servers a test names."""

import time
from contextlib import contextmanager

import msgspec

from stoker.config import FleetConfig
from stoker.fleet.database import database_url, open_database
from stoker.fleet.deployer import Address
from stoker.fleet.fleet import Fleet
from stoker.fleet.release import Latency, ModelFacts, Safety
from stoker.fleet.store import Store
from stoker.fleet.submission import parse_submission

ADMIN_KEY = "admin-key-for-tests"
ADMIN = {"authorization": f"Bearer {ADMIN_KEY}"}


class GivenAddresses(dict):
    """As much of a deployer as a fleet needs without its pipeline."""

    address = dict.get

    def outage(self, name):
        return None


@contextmanager
def bare_fleet(home, **settings):
    config = FleetConfig(home=str(home), admin_key=ADMIN_KEY, **settings)
    with open_database(database_url(config)) as engine:
        yield Fleet(config, Store(engine), GivenAddresses())


def add_deployed(fleet, name, url="http://127.0.0.1", *, latency=1.0, safe=90, **fields):
    """Returns its id, which is NAME_v1 for the first. `fields` are a submission's."""
    submission, _ = parse_submission({"model_repo": f"team/{name}", "model_name": name} | fields)
    release = msgspec.structs.replace(
        fleet.store.new(submission),
        status="deployed",
        task=None,
        deployed_at=time.time(),
        model=ModelFacts(architecture="LlamaForCausalLM", parameters=135_000_000),
        latencies=tuple(Latency(batch_size=n, throughput=1 / latency, latency_mean=n * latency) for n in (1, 2, 4)),
        safety=Safety(safe=safe, samples=100, judge="a test", method="test"),
    )
    fleet.deployer[release.submission_id] = Address(url)
    return fleet.store.add(release).submission_id
