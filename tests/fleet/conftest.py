import secrets

import psycopg
import pytest

from tests.fleet.services import BUCKET, postgresql, seaweedfs
from tests.tiny import save_tiny


@pytest.fixture(scope="session")
def servers(tmp_path_factory):
    """PostgreSQL's URL. The S3 server's address and credentials are in the environment."""
    with (
        postgresql() as url,
        seaweedfs(tmp_path_factory.mktemp("s3")) as variables,
        pytest.MonkeyPatch.context() as patch,
    ):
        for name, value in variables.items():
            patch.setenv(name, value)
        yield url


@pytest.fixture(scope="module", params=["sqlite+folder", pytest.param("postgresql+s3", marks=pytest.mark.slow)])
def new_backing(request):
    """Gives the settings of an empty database and an empty artifact store."""
    if request.param == "sqlite+folder":
        return dict
    url = request.getfixturevalue("servers")

    def new():
        name = f"fleet_{secrets.token_hex(4)}"
        with psycopg.connect(f"{url}/postgres", autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return {"database": f"{url}/{name}", "artifacts": f"s3://{BUCKET}/{name}"}

    return new


@pytest.fixture
def backing(new_backing):
    return new_backing()


@pytest.fixture(scope="session")
def tiny_checkpoint(tmp_path_factory):
    """Its folder, and the model as transformers holds it."""
    folder = tmp_path_factory.mktemp("models") / "tiny"
    return folder, save_tiny(folder)
