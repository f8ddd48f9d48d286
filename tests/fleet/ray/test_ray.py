import os
import subprocess
import sys
from importlib.util import find_spec

import pytest

from stoker import ConfigError
from stoker.config import ServerConfig
from stoker.fleet.ray.connection import connected
from tests.fleet.services import free_ports
from tests.isolation import ISOLATED, require_isolation
from tests.tiny import save_tiny

pytestmark = pytest.mark.skipif(not find_spec("ray"), reason="needs the ray extra")


@pytest.mark.parametrize(("address", "cause"), [("127.0.0.1:{}", "cannot reach"), ("ray://127.0.0.1:{}", "HOST:PORT")])
def test_a_wrong_address_is_named_at_once(address, cause):
    config = ServerConfig(model="m", ray_address=address.format(*free_ports(1)))
    with pytest.raises(ConfigError, match=cause), connected(config, None):
        pass


@pytest.mark.slow
def test_on_real_clusters(tmp_path):
    require_isolation()
    save_tiny(tmp_path / "tiny")
    inner = [sys.executable, "-m", "pytest", "--noconftest", "-sq", "--durations=0", "tests/fleet/ray/on_ray.py"]
    variables = {"TINY_MODEL": str(tmp_path / "tiny"), "HOME": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    subprocess.run([*ISOLATED, *inner], env=os.environ | variables, check=True)


FAILED = "A replica failed to start with exception. Retrying. Error:\nTraceback (most recent call last):\n  File a.py\n"


@pytest.mark.parametrize(
    ("states", "message", "outage"),
    [
        ({"RUNNING": 1, "STARTING": 1}, "A replica's health check failed.", None),
        ({"RECOVERING": 1}, "", None),
        ({"STOPPING": 1, "STARTING": 1}, "A replica's health check failed.", "Ray is starting another"),
        ({"STARTING": 1}, "has 1 replicas that have taken more than 30s to be scheduled.", "has no room for one"),
        ({}, FAILED + "RuntimeError: stoker could not start: no memory\n", "a replica could not start: no memory"),
        ({}, FAILED + "OSError: disk full\n", "a replica could not start: OSError: disk full"),
    ],
)
def test_an_outage_is_having_no_replica_that_answers(states, message, outage):
    from ray.serve import schema

    from stoker.fleet.ray.application import outage_of

    replicas = {schema.ReplicaState(state): count for state, count in states.items()}
    deployment = schema.DeploymentStatusOverview("UNHEALTHY", "HEALTH_CHECK_FAILED", replicas, message)
    found = outage_of(schema.ApplicationStatusOverview("UNHEALTHY", "", 0, {"Replica": deployment}))
    assert found.endswith(outage) if outage else found is None
    assert "removed from the cluster" in outage_of(None)
