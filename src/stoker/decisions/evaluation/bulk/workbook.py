"""A table's answers as a workbook. That cannot be appended to, so they gather in a journal beside it."""

import json
import logging
import sqlite3
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path

from stoker.decisions.evaluation.bulk.inputs import Inputs, Item
from stoker.decisions.evaluation.bulk.outputs import AnswerTable
from stoker.decisions.questions import Question
from stoker.decisions.workbooks import (
    LONGEST_CELL,
    MOST_COLUMNS,
    MOST_ROWS,
    Number,
    has_mark,
    open_sheets,
    write_workbook,
)
from stoker.errors import ConfigError
from stoker.system.progress import Progress, tracked
from stoker.system.textfile import Json

_VERSION = 1
_MARK = b"stoker answers, version %d" % _VERSION


class AnswerBook(AnswerTable):
    """A run resumes from both files. The workbook is written anew each time, so an edited one is refused."""

    def __init__(self, path: Path, inputs: Inputs, progress: Progress, **options: bool) -> None:
        self._book, self._progress, self._locked = path, progress, False
        self._kept = sqlite3.connect("")
        self._kept.execute("CREATE TABLE answers (line INTEGER PRIMARY KEY, cells TEXT)")
        super().__init__(path.with_name(f"{path.name}.journal"), inputs, **options)

    def add(self, item: Item, response: Json) -> None:
        cells = self._added(item, response)
        self._append(json.dumps({"version": _VERSION, "cells": cells}).encode() + b"\n")
        self._keep(item.line, cells)

    def finish(self) -> None:
        def rows() -> Iterator[list[str | float | Number]]:
            kept = self._kept.execute("SELECT cells FROM answers ORDER BY line")
            for item, [added] in zip(self._inputs.items(), kept, strict=True):
                yield [item.numbers.get(at, cell) for at, cell in enumerate(item.echo["row"])] + json.loads(added)

        self._require_untouched()
        written = tracked(rows(), "Writing", self._inputs.count(), self._progress)
        if cut := write_workbook(self._book, chain([self._names], written), _MARK):
            message = "%d cells were decided on whole, but are written cut to the %d characters that a cell holds"
            logging.getLogger("stoker").warning(message, cut, LONGEST_CELL)
        self._truncate(0)

    def close(self) -> None:
        if self._locked and self._path.exists() and not self._path.stat().st_size:
            self._path.unlink()
        self._kept.close()
        super().close()

    def _cells(self, question: Question, answer: Json) -> list[str | float]:
        chosen, *others = super()._cells(question, answer)
        return [int(chosen) if question.type == "score" else chosen, *others]

    def _resume(self) -> None:
        self._locked = True
        if self._inputs.count() >= MOST_ROWS or len(self._names) > MOST_COLUMNS:
            most = f"{MOST_ROWS:,} rows and {MOST_COLUMNS:,} columns"
            raise ConfigError(f"cannot write {self._book}: a sheet holds at most {most}; name the output .csv")
        self._require_untouched()
        if self._book.exists():
            self._read_book()
        for number, record in self._objects(b'{"version":', "an answer"):
            match record:
                case {"version": 1, "cells": [*_, key] as cells} if self._fits(cells):
                    self._keep(self._recognise(key, number), cells)
                case _:
                    raise self._foreign(number, "is no answer with these columns, or is from a later stoker")

    def _read_book(self) -> None:
        width = len(self._inputs.header)
        refusal = ConfigError(f"{self._book} holds answers to another input, model or settings; choose another output")
        with open_sheets(self._book) as sheets:
            rows = sheets.rows(sheets.names[0], self._progress)
            if next(rows)[1] != self._names:
                raise refusal
            for number, texts, numbers in rows:
                try:
                    line = self._recognise(texts[-1], number)
                except ConfigError:
                    raise refusal from None
                self._keep(line, [numbers[at][0] if at in numbers else texts[at] for at in range(width, len(texts))])

    def _fits(self, cells: Sequence[object]) -> bool:
        plain = all(isinstance(each, str | int | float) for each in cells)
        return plain and len(self._inputs.header) + len(cells) == len(self._names)

    def _keep(self, line: int, cells: Sequence[object]) -> None:
        self._kept.execute("INSERT OR REPLACE INTO answers VALUES (?, ?)", (line, json.dumps(cells)))

    def _require_untouched(self) -> None:
        if self._book.exists() and not has_mark(self._book, _MARK):
            raise ConfigError(f"{self._book} was last saved by another program; move it, or choose another output")
