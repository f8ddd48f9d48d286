"""The requests of a file of JSON lines, or of a table of texts, and which of them have their answers."""

import hashlib
import json
import marshal
import sqlite3
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from stoker.decisions.labelled import request_body
from stoker.decisions.labelled_table import Columns, read_question_file
from stoker.decisions.questions import Question, read_questions, read_request
from stoker.decisions.tables import Dialect, Row, read_table
from stoker.errors import ConfigError
from stoker.system.journal import name_of_copy
from stoker.system.progress import Progress
from stoker.system.textfile import Json, each_json_line

_SCHEMA = """
    PRAGMA journal_mode = OFF;
    CREATE TABLE items (line INTEGER PRIMARY KEY, item BLOB, blank INTEGER, key TEXT, done INTEGER DEFAULT 0);
    CREATE TABLE keys (key TEXT PRIMARY KEY, line INTEGER) WITHOUT ROWID;
    CREATE TABLE copies (digest BLOB PRIMARY KEY, count INTEGER) WITHOUT ROWID;
"""


@dataclass(frozen=True, slots=True)
class Item:
    """`body` is None for a row without text. `echo` is what the output repeats of the input.

    `numbers` are those of a row's cells that are no text, by place, each with the format in which it is shown.
    """

    line: int
    body: Json | None
    echo: Json
    numbers: Mapping[int, tuple[float, str]] = field(default_factory=dict)
    key: str = ""


class Inputs:
    """A table also has a `header`, a `dialect`, and `questions` that every row is asked.

    The requests wait in a temporary database on disk, so that memory does not grow with the file.
    """

    def __init__(self, path: Path, columns: Columns, known: Callable[[], Json], progress: Progress) -> None:
        """Reads and checks it all. Without a file of questions, a table is asked those that are `known`."""
        self.header: list[str] = []
        self.dialect = Dialect()
        self.questions: Mapping[str, Question] = {}
        self._shared: Json = {}
        columns.require_table(path)
        items = (
            self._rows(path, columns, known, progress)
            if columns.apply_to(path)
            else each_json_line(path, _request, progress)
        )
        self._database = sqlite3.connect("")
        self._database.executescript(_SCHEMA)
        stored = (
            (each.line, marshal.dumps((each.body, each.echo, dict(each.numbers))), each.body is None) for each in items
        )
        self._database.executemany("INSERT INTO items (line, item, blank) VALUES (?, ?, ?)", stored)

    def close(self) -> None:
        self._database.close()

    def count(self, where: str = "1") -> int:
        """`where` may speak of `blank` and `done`."""
        return int(self._database.execute(f"SELECT count(*) FROM items WHERE {where}").fetchone()[0])

    def items(self, where: str = "1") -> Iterator[Item]:
        """In order."""
        for line, stored, key in self._database.execute(f"SELECT line, item, key FROM items WHERE {where}"):
            body, echo, numbers = marshal.loads(stored)
            yield Item(line, body and body | self._shared, echo, numbers, key)

    def pending(self) -> Iterator[Item]:
        return self.items("NOT done")

    def name(self, item: Item, answerers: Sequence[object]) -> None:
        """Gives it a key for each of `answerers`, which are JSON for who answers, and how. The first is its own."""
        run = self._database.execute
        # Nothing is sorted: the order of options bears on the answer.
        digests = [hashlib.sha256(json.dumps([each, item.body, item.echo]).encode()).digest() for each in answerers]
        counting = "INSERT INTO copies VALUES (?, 1) ON CONFLICT (digest) DO UPDATE SET count = count + 1"
        run(counting, digests[:1])
        [copy] = run("SELECT count FROM copies WHERE digest = ?", digests[:1]).fetchone()
        keys = [name_of_copy(each, copy)[:16] for each in digests]
        run("UPDATE items SET key = ? WHERE line = ?", (keys[0], item.line))
        self._database.executemany("INSERT INTO keys VALUES (?, ?)", [(key, item.line) for key in keys])

    def mark_done(self, key: str) -> int | None:
        """Returns the line that has this key, if any does."""
        if found := self._database.execute("SELECT line FROM keys WHERE key = ?", [ascii(key)[1:-1]]).fetchone():
            self._database.execute("UPDATE items SET done = 1 WHERE line = ?", found)
        return int(found[0]) if found else None

    def _rows(self, path: Path, columns: Columns, known: Callable[[], Json], progress: Progress) -> Iterator[Item]:
        def item(row: Row) -> Item:
            return Item(row.line, {"state": row.state} if row.state else None, {"row": row.cells}, table.numbers(row))

        table = read_table(path, columns.texts, progress)
        if not (asked := read_question_file(columns.questions) if columns.questions else known()):
            raise ConfigError("a table of texts needs --questions, a JSON file of what to ask about each")
        self.header, self.dialect, self.questions = table.header, table.dialect, read_questions(asked)
        self._shared = {"questions": asked}
        return map(item, table.rows)


def _request(line: int, record: Json) -> Item:
    read_request(body := request_body(record))
    return Item(line, body, {name: record[name] for name in ("id", "_meta") if name in record})
