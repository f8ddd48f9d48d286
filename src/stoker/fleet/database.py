"""Opens SQLite or PostgreSQL for one control process, and brings its tables up to date."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from alembic import command
from alembic.config import Config as AlembicConfig
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory

from stoker.config import FleetConfig
from stoker.errors import ConfigError
from stoker.system.files import try_lock

VERSION_TABLE = "fleet_version"

_ADVISORY_LOCK = int.from_bytes(b"stoker")
_DRIVERS = {"postgres": "postgresql+psycopg", "postgresql": "postgresql+psycopg", "sqlite": "sqlite"}


def database_url(config: FleetConfig) -> sa.URL:
    if config.database is None:
        return sa.URL.create("sqlite", database=str(config.folder / "fleet.sqlite"))
    try:
        url = sa.make_url(config.database)
        url = url.set(drivername=_DRIVERS[url.get_backend_name()])
    except (sa.exc.ArgumentError, KeyError, ValueError):  # their messages could quote a password
        url = sa.URL.create("")
    if url.database in (None, "", ":memory:"):
        raise ConfigError("database must be like postgresql://USER@HOST/NAME or sqlite:///FILE")
    return url


@contextmanager
def open_database(url: sa.URL) -> Iterator[sa.Engine]:
    with ExitStack() as stack:
        engine = _sqlite(url) if url.drivername == "sqlite" else _postgresql(url)
        stack.callback(engine.dispose)
        try:
            if not _claim(engine, stack):
                raise ConfigError(f"another `stoker fleet serve` is using the database {_shown(url)}")
            _migrate(engine)
        except (sa.exc.DBAPIError, OSError) as error:
            cause = str(getattr(error, "orig", error)).strip().splitlines()[0]
            raise ConfigError(f"cannot open the database {_shown(url)}: {cause}") from None
        yield engine


def _shown(url: sa.URL) -> str:
    return url.set(query={}).render_as_string(hide_password=True)


def _postgresql(url: sa.URL) -> sa.Engine:
    return sa.create_engine(url, pool_pre_ping=True, connect_args={"connect_timeout": 10})


def _sqlite(url: sa.URL) -> sa.Engine:
    engine = sa.create_engine(url, connect_args={"timeout": 60, "isolation_level": None})

    @sa.event.listens_for(engine, "connect")
    def configure(connection: Any, _: object) -> None:
        for pragma in ("journal_mode=WAL", "synchronous=FULL", "foreign_keys=ON"):
            connection.execute(f"PRAGMA {pragma}")

    # The driver would leave DDL and reads outside the transaction.
    @sa.event.listens_for(engine, "begin")
    def begin(connection: sa.Connection) -> None:
        connection.exec_driver_sql("BEGIN")

    return engine


def _claim(engine: sa.Engine, stack: ExitStack) -> bool:
    """Either kind of lock ends with the process."""
    if engine.dialect.name == "sqlite":
        lock = try_lock(Path(f"{engine.url.database}.lock"))
        return bool(lock and stack.enter_context(lock))
    connection = stack.enter_context(engine.connect().execution_options(isolation_level="AUTOCOMMIT"))
    return bool(connection.scalar(sa.select(sa.func.pg_try_advisory_lock(_ADVISORY_LOCK))))


def _migrate(engine: sa.Engine) -> None:
    config = AlembicConfig(attributes={"version_table": VERSION_TABLE})
    config.set_main_option("script_location", "stoker.fleet:migrations")
    known = {script.revision for script in ScriptDirectory.from_config(config).walk_revisions()}
    with engine.begin() as connection:
        found = MigrationContext.configure(connection, opts={"version_table": VERSION_TABLE}).get_current_revision()
        if found is not None and found not in known:
            raise ConfigError(f"the database has version {found}, from a newer stoker; upgrade stoker to open it")
        config.attributes["connection"] = connection
        command.upgrade(config, "head")
