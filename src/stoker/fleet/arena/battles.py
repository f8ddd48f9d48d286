"""Battles and their votes, in the database."""

import re
import secrets
import threading
import time
from collections import Counter
from typing import Any, Literal, NamedTuple

import msgspec
import sqlalchemy as sa

from stoker.fleet.arena.ratings import Outcomes
from stoker.fleet.chat_form import ChatForm
from stoker.fleet.store import battles
from stoker.server.http.errors import HttpError

Source = Literal["human", "model"]
Tally = Source | Literal["trusted"]  # the human battles that trusted callers both staged and decided
Winner = Literal["a", "b", "tie"]

LABELS: dict[Source, str] = {"human": "human", "model": "model-labelled"}
_SCORES: dict[Winner, float] = {"a": 1.0, "b": 0.0, "tie": 0.5}
_WINNERS = {score: winner for winner, score in _SCORES.items()}
_ID = re.compile(r"[0-9a-f]{32}")
_OPEN_SECONDS = 24 * 3600
_OUTCOME = ("submission_a", "submission_b", "score_a", "length_a", "length_b")


class Contest(NamedTuple):
    """Two submissions, and what each replied."""

    submissions: tuple[str, str]
    replies: tuple[str, str]
    conversation: ChatForm | None


class Vote(NamedTuple):
    """A battle's vote. Unless it is `new`, it was cast before."""

    submissions: tuple[str, str]
    winner: Winner
    new: bool


class Battles:
    """Every method blocks, and returns once its change is committed. `counted` is the votes since it was made."""

    def __init__(self, engine: sa.Engine) -> None:
        self._engine, self._counting = engine, threading.Lock()
        self.counted: Counter[Tally] = Counter()

    def issue(self, contest: Contest, *, trusted: bool) -> str:
        """The id cannot be guessed, so it is the right to one vote."""
        return self._add(contest, source="human", trusted=trusted)

    def add_judged(self, contest: Contest, judge: str, winner: Winner) -> str:
        battle_id = self._add(contest, source="model", judge=judge, score_a=_SCORES[winner], voted_at=time.time())
        self._count("model")
        return battle_id

    def vote(self, battle_id: str, winner: Winner, *, trusted: bool) -> Vote:
        """The statement itself finds the battle open, so only one of two racing votes counts."""
        if _ID.fullmatch(battle_id):
            update = battles.update().filter_by(id=battle_id, voted_at=None)
            if not trusted:
                update = update.values(trusted=False)
            with self._engine.begin() as connection:
                counts = connection.execute(update.values(score_a=_SCORES[winner], voted_at=time.time())).rowcount
                columns = (battles.c[name] for name in ("submission_a", "submission_b", "score_a", "trusted"))
                row = connection.execute(sa.select(*columns).filter_by(id=battle_id)).first()
            if row and counts:
                self._count("human")
                if row.trusted:
                    self._count("trusted")
            if row:
                return Vote((row.submission_a, row.submission_b), _WINNERS[row.score_a], new=bool(counts))
        raise HttpError(404, "no such battle was issued, or it is over a day old", code="battle_not_found")

    def outcomes(self, tally: Tally) -> Outcomes:
        with self._engine.connect() as connection:
            return Outcomes.of(connection.execute(_decided(tally, *(battles.c[name] for name in _OUTCOME))).all())

    def trusted_since(self, submission_id: str, since: float) -> int:
        query = _decided("trusted", sa.func.count()).where(battles.c.voted_at >= since, _involves(submission_id))
        with self._engine.connect() as connection:
            return int(connection.execute(query).scalar_one())

    def latest(self, source: Source, submission_id: str | None, limit: int) -> list[dict[str, Any]]:
        query = _decided(source, battles).order_by(battles.c.voted_at.desc()).limit(limit)
        with self._engine.connect() as connection:
            rows = connection.execute(query.where(_involves(submission_id)) if submission_id else query).mappings()
            return [
                {
                    "battle_id": row["id"],
                    "source": LABELS[source],
                    **{name: row[name] for name in ("judge", "voted_at", "conversation")},
                    "winner": _WINNERS[row["score_a"]],
                    "submissions": {side: row[f"submission_{side}"] for side in "ab"},
                    "replies": {side: row[f"reply_{side}"] for side in "ab"},
                }
                for row in rows
            ]

    def expire(self) -> None:
        unanswered = battles.delete().filter_by(source="human", voted_at=None)
        with self._engine.begin() as connection:
            connection.execute(unanswered.where(battles.c.issued_at < time.time() - _OPEN_SECONDS))

    def _add(self, contest: Contest, **row: Any) -> str:
        battle_id = secrets.token_hex(16)
        for side, submission_id, reply in zip("ab", contest.submissions, contest.replies, strict=True):
            row |= {f"submission_{side}": submission_id, f"reply_{side}": reply, f"length_{side}": len(reply)}
        row |= {"id": battle_id, "issued_at": time.time(), "conversation": msgspec.to_builtins(contest.conversation)}
        with self._engine.begin() as connection:
            connection.execute(battles.insert().values(row))
        return battle_id

    def _count(self, tally: Tally) -> None:
        with self._counting:
            self.counted[tally] += 1


def _decided(tally: Tally, *columns: Any) -> sa.Select[Any]:
    if tally == "trusted":
        return _decided("human", *columns).where(battles.c.trusted)
    return sa.select(*columns).where(battles.c.source == tally, battles.c.voted_at.is_not(None))


def _involves(submission_id: str) -> sa.ColumnElement[bool]:
    return sa.or_(battles.c.submission_a == submission_id, battles.c.submission_b == submission_id)
