"""Submissions, aliases, stages and logs."""

import re
import secrets
import threading
import time
from collections.abc import Mapping
from itertools import count
from typing import Any

import msgspec
import sqlalchemy as sa

from stoker.config.sources import closest
from stoker.fleet.release import LogLine, Release, ReleaseStage, Status
from stoker.fleet.submission import Submission
from stoker.server.http.errors import HttpError

metadata = sa.MetaData()
submissions = sa.Table(
    "submissions",
    metadata,
    sa.Column("submission_id", sa.String, primary_key=True),
    sa.Column("submission", sa.JSON, nullable=False),
    sa.Column("created", sa.Double, nullable=False),
    sa.Column("artifact_prefix", sa.String, nullable=False),
    sa.Column("remote", sa.Boolean, nullable=False),
    sa.Column("status", sa.String, nullable=False),
    sa.Column("reason", sa.Text),
    sa.Column("task", sa.String),
    sa.Column("run", sa.Integer, nullable=False),
    sa.Column("deployed_at", sa.Double),
    *(sa.Column(name, sa.JSON) for name in ("model", "quality", "artifact", "stress_check", "latencies", "safety")),
)
stages = sa.Table(
    "stages",
    metadata,
    sa.Column("submission_id", sa.ForeignKey("submissions.submission_id"), primary_key=True),
    sa.Column("run", sa.Integer, primary_key=True),
    sa.Column("name", sa.String, primary_key=True),
    sa.Column("status", sa.String, nullable=False),
    sa.Column("started", sa.Double, nullable=False),
    sa.Column("seconds", sa.Double),
    sa.Column("attempts", sa.Integer, nullable=False),
)
log_lines = sa.Table(
    "log_lines",
    metadata,
    sa.Column("number", sa.Integer, primary_key=True),
    sa.Column("submission_id", sa.ForeignKey("submissions.submission_id"), nullable=False, index=True),
    sa.Column("time", sa.Double, nullable=False),
    sa.Column("stage", sa.String, nullable=False),
    sa.Column("text", sa.Text, nullable=False),
)
# An alias stands for its latest promotion. A rollback deletes that row.
promotions = sa.Table(
    "promotions",
    metadata,
    sa.Column("number", sa.Integer, primary_key=True),
    sa.Column("alias", sa.String, nullable=False),
    sa.Column("submission_id", sa.ForeignKey("submissions.submission_id"), nullable=False),
)
# `score_a` is null until the vote. `trusted` is of both its stager and its voter.
# The index holds all that a rating reads.
battles = sa.Table(
    "battles",
    metadata,
    sa.Column("id", sa.String(32), primary_key=True),
    sa.Column("source", sa.String(8), nullable=False),
    sa.Column("judge", sa.String),
    *(
        sa.Column(f"submission_{side}", sa.String, sa.ForeignKey("submissions.submission_id"), nullable=False)
        for side in "ab"
    ),
    *(sa.Column(f"length_{side}", sa.Integer, nullable=False) for side in "ab"),
    sa.Column("issued_at", sa.Double, nullable=False),
    sa.Column("score_a", sa.Double),
    sa.Column("voted_at", sa.Double),
    *(sa.Column(name, sa.JSON) for name in ("conversation", "reply_a", "reply_b")),
    sa.Column("trusted", sa.Boolean, nullable=False, server_default=sa.false()),
    sa.Index(
        "votes", "source", "voted_at", "submission_a", "submission_b", "score_a", "length_a", "length_b", "trusted"
    ),
)
DEFAULT_ALIAS = "production"


class Store:
    """One process has the database, so submissions and aliases are read from memory, which suits an event loop.

    Every other method blocks. `lock` makes a read and the write that follows from it one step.
    """

    def __init__(self, engine: sa.Engine) -> None:
        self.engine, self.lock = engine, threading.RLock()
        with engine.begin() as connection:
            rows = connection.execute(submissions.select().order_by("created")).mappings()
            self._releases = {row["submission_id"]: msgspec.convert(_plain(row), Release) for row in rows}
        self._read_aliases()

    def releases(self, status: Status | None = None) -> list[Release]:
        """Oldest first."""
        return [each for each in list(self._releases.values()) if status in (None, each.status)]

    def get(self, name: str) -> Release:
        """By id or alias."""
        if release := self._releases.get(self.aliases.get(name, name)):
            return release
        meant = closest(name[:200], [*self._releases, *self.aliases])
        hint = f"; did you mean {meant!r}?" if meant else ""
        raise HttpError(404, f"no submission or alias is named {name!r:.200}{hint}", "model", "model_not_found")

    def aliases_of(self, submission_id: str) -> list[str]:
        return sorted(alias for alias, holder in self.aliases.items() if holder == submission_id)

    def new(self, submission: Submission, *, remote: bool = False) -> Release:
        """With the next free id. It is not kept until it is added, so hold `lock` until then."""
        name = submission.model_name or "/".join(submission.model_repo.rstrip("/").split("/")[-2:])
        if not submission.model_name and submission.model_repo.startswith("/"):
            name = name.rpartition("/")[2].removesuffix(".gguf")
        slug = re.sub(r"[^a-z0-9]+", "-", name.lower())[:60].strip("-") or "model"
        free = next(each for n in count(1) if (each := f"{slug}_v{n}") not in self._releases)
        prefix = f"{free}.{secrets.token_hex(4)}"  # fleets may share a bucket
        return Release(
            submission_id=free, submission=submission, created=time.time(), artifact_prefix=prefix, remote=remote
        )

    def add(self, release: Release) -> Release:
        with self.lock:
            self._write(submissions.insert().values(msgspec.to_builtins(release)))
            self._releases[release.submission_id] = release
        return release

    def update(self, submission_id: str, **changes: Any) -> Release:
        table = submissions
        with self.lock:
            release = msgspec.structs.replace(self._releases[submission_id], **changes)
            self._write(table.update().filter_by(submission_id=submission_id).values(msgspec.to_builtins(changes)))
            self._releases[submission_id] = release
        return release

    def promotions(self, alias: str) -> list[str]:
        """What the alias has stood for, ending with what it does now."""
        return [row["submission_id"] for row in self._read(promotions, "number", alias=alias)]

    def set_promotions(self, alias: str, submission_ids: list[str]) -> None:
        with self.lock:
            rows = [promotions.insert().values(alias=alias, submission_id=each) for each in submission_ids]
            self._write(promotions.delete().filter_by(alias=alias), *rows)
            self._read_aliases()

    def stages(self, submission_id: str) -> list[ReleaseStage]:
        return msgspec.convert(self._read(stages, "started", submission_id=submission_id), list[ReleaseStage])

    def begin_stage(self, release: Release, name: str) -> None:
        key = {"submission_id": release.submission_id, "run": release.run, "name": name}
        attempts = 1 + sum(row["attempts"] for row in self._read(stages, "started", **key))
        self._write(
            stages.delete().filter_by(**key),
            stages.insert().values(**key, status="running", started=time.time(), attempts=attempts),
        )

    def end_stage(self, release: Release, name: str, status: str, seconds: float | None) -> None:
        row = stages.update().filter_by(submission_id=release.submission_id, run=release.run, name=name)
        self._write(row.values(status=status, seconds=seconds))

    def log(self, submission_id: str, stage: str, text: str) -> None:
        row = {"submission_id": submission_id, "time": time.time(), "stage": stage, "text": storable(text)}
        with self.lock:  # so that numbers appear in order
            self._write(log_lines.insert().values(row))

    def logs(self, submission_id: str, after: int = 0) -> list[LogLine]:
        rows = self._read(log_lines, "number", log_lines.c.number > after, submission_id=submission_id)
        return msgspec.convert(rows, list[LogLine])

    def _read_aliases(self) -> None:
        rows = self._read(promotions, "number")
        self.aliases: Mapping[str, str] = {row["alias"]: row["submission_id"] for row in rows}

    def _read(self, table: sa.Table, order: str, *where: sa.ColumnElement[bool], **key: Any) -> list[dict[str, Any]]:
        with self.engine.begin() as connection:
            rows = connection.execute(table.select().where(*where).filter_by(**key).order_by(table.c[order]))
            return list(map(_plain, rows.mappings()))

    def _write(self, *statements: sa.Executable) -> None:
        with self.engine.begin() as connection:
            for statement in statements:
                connection.execute(statement)


def _plain(row: sa.RowMapping) -> dict[str, Any]:
    return {str(name): value for name, value in row.items()}


def storable(text: str) -> str:
    """PostgreSQL's text has no room for NUL, nor either database's for half of a surrogate pair."""
    return text.replace("\0", "\ufffd").encode(errors="replace").decode()
