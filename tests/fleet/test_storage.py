"""The database and the artifact store, of each kind."""

import hashlib
import random

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.runtime.migration import MigrationContext

from stoker.config import FleetConfig
from stoker.errors import ConfigError, StokerError
from stoker.fleet import store
from stoker.fleet.artifacts import open_artifacts
from stoker.fleet.database import VERSION_TABLE, database_url, open_database
from stoker.fleet.release import Artifact
from tests.fleet.rig import add_deployed, bare_fleet
from tests.fleet.services import free_ports


def test_the_migrations_give_the_tables(tmp_path, backing):
    with bare_fleet(tmp_path, **backing) as fleet, fleet.store.engine.connect() as connection:
        context = MigrationContext.configure(connection, opts={"version_table": VERSION_TABLE})
        assert compare_metadata(context, store.metadata) == []


def test_state_outlasts_its_process(tmp_path, backing):
    with bare_fleet(tmp_path, **backing) as fleet:
        names = [add_deployed(fleet, "Model #1", formatter={"response_template": "\0é"}) for _ in range(2)]
        fleet.promote(names[1], "live")
        fleet.deactivate(names[0], "behind")
        fleet.store.log(names[0], "deploy", "a\0b\ud800")
        before = fleet.store.releases()
        with pytest.raises(ConfigError, match=r"another .* is using the database"), bare_fleet(tmp_path, **backing):
            pass
    with bare_fleet(tmp_path, **backing) as fleet:
        assert names == ["model-1_v1", "model-1_v2"]
        assert (fleet.store.releases(), fleet.store.aliases) == (before, {"live": names[1]})
        assert [line.text for line in fleet.store.logs(names[0])] == ["a\ufffdb?"]


def test_a_newer_database_is_refused(tmp_path, backing):
    with bare_fleet(tmp_path, **backing) as fleet, fleet.store.engine.begin() as connection:
        connection.execute(sa.text(f"UPDATE {VERSION_TABLE} SET version_num = '9999'"))
    with pytest.raises(ConfigError, match="from a newer stoker"), bare_fleet(tmp_path, **backing):
        pass


@pytest.mark.parametrize("url", ["mysql://a:hunter2@127.0.0.1/b", "hunter2", "postgresql://a:hunter2@127.0.0.1:{}/b"])
def test_a_bad_database_is_reported_without_its_password(url):
    config = FleetConfig(database=url.format(*free_ports(1)))
    with pytest.raises(ConfigError, match="database") as refusal, open_database(database_url(config)):
        pass
    assert "hunter2" not in str(refusal.value)


def test_artifacts_are_stored_checked_and_deleted(tmp_path, backing):
    artifacts = open_artifacts(backing.get("artifacts", str(tmp_path / "store")))
    artifacts.check()
    source, content = tmp_path / "source", random.Random(0).randbytes(17 * 2**20)  # two parts of an upload

    def put(prefix, data, each_chunk=lambda: None):
        source.write_bytes(data)
        file = artifacts.put(prefix, "model/a b%.gguf", source, each_chunk)
        return Artifact(prefix=prefix, files=(file,), model=file.path)

    large, neighbour = put("a_v1", content), put("a_v10", b"")
    assert large.files[0].sha256 == hashlib.sha256(content).hexdigest()
    assert (artifacts.fetch(large, tmp_path / "cache") / large.model).read_bytes() == content
    put("a_v1", b"something else")
    with pytest.raises(StokerError, match="checksum"):
        artifacts.fetch(large, tmp_path / "another cache")

    def interrupt():
        raise StokerError("interrupted")

    with pytest.raises(StokerError, match="interrupted"):
        put("a_v1", content, interrupt)
    for _ in range(2):
        artifacts.delete("a_v1")
    with pytest.raises(StokerError, match=r"a b%\.gguf"):
        artifacts.fetch(large, tmp_path / "a third cache")
    assert (artifacts.fetch(neighbour, tmp_path / "cache") / neighbour.model).read_bytes() == b""
