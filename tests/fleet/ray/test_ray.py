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
