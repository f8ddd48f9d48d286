"""A file's answers, as JSON lines or as CSV. Either file is also the record from which a run resumes."""

import hashlib
import re
import unicodedata
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from operator import itemgetter
from pathlib import Path
from typing import BinaryIO

import msgspec

from stoker.decisions.answers import confidence
from stoker.decisions.evaluation.bulk.inputs import Inputs, Item
from stoker.decisions.evaluation.trial import probabilities_of, thinking_of
from stoker.decisions.questions import Question
from stoker.decisions.tables import Dialect
from stoker.errors import ConfigError
from stoker.system.files import write_bytes
from stoker.system.journal import Journal
from stoker.system.textfile import Json

_NUMBER = re.compile(r"[-+]?[0-9]+([.,][0-9]+)*")
_ROW_END = "\r\n"


class Answers(Journal):
    """Opening it marks as done those of `inputs` that it holds.

    A server's answer has a key that ends with a digest of the model that it names, which may be all that tells two
    models apart.
    """

    def __init__(self, path: Path, inputs: Inputs, *, remote: bool) -> None:
        self._inputs, self._remote, self._model = inputs, remote, ""
        super().__init__(path)

    @abstractmethod
    def add(self, item: Item, response: Json) -> None:
        """A row without text has an empty `response`."""

    def finish(self) -> None:
        """Once every request has its answer."""

    def _key(self, item: Item, response: Json) -> str:
        if not (self._remote and response):
            return item.key
        name = response.get("model")
        model = f"-{hashlib.sha256(ascii(name).encode()).hexdigest()[:8]}"
        if self._model not in ("", model):
            raise ConfigError(f"the server now answers as {name!r:.80}, and {self._path} has another model's answers")
        return item.key + model

    def _recognise(self, key: object, line: int) -> int:
        """Returns the input's line."""
        request, dash, model = str(key).partition("-")
        if (answered := self._inputs.mark_done(request)) is None:
            raise self._foreign(line, "is no answer to this input by this model, with these settings")
        self._model = self._model or dash + model
        return answered


class AnswerLines(Answers):
    _moved = False

    def add(self, item: Item, response: Json) -> None:
        echo = (
            {"row": dict(zip(self._inputs.header, item.echo["row"], strict=True))} if "row" in item.echo else item.echo
        )
        answer = {"line": item.line, **echo, **response, "key": self._key(item, response)}
        self._append(msgspec.json.encode(answer) + b"\n")

    def finish(self) -> None:
        """Requests may have moved in the input since they were answered."""
        if self._moved:
            answers = [each | {"line": self._recognise(each["key"], number)} for number, each in self._answers()]
            write_bytes(self._path, msgspec.json.Encoder().encode_lines(sorted(answers, key=itemgetter("line"))))

    def _resume(self) -> None:
        for number, answer in self._answers():
            self._moved |= self._recognise(answer.get("key"), number) != answer.get("line")

    def _answers(self) -> Iterator[tuple[int, Json]]:
        return self._objects(b'{"line":', "an answer")


class AnswerTable(Answers):
    """The input's columns, then those of each question, then the key."""

    def __init__(self, path: Path, inputs: Inputs, *, remote: bool, thinking: bool, review: bool) -> None:
        self._thinking, self._review = thinking, review
        added = [f"{id}.{part}" for id, question in inputs.questions.items() for part in self._parts(question)]
        if taken := set(added) & set(inputs.header):
            raise ConfigError(f"the input already has a column named {min(taken)}; rename it, or the question")
        self._names = [*inputs.header, *added, "_key"]
        super().__init__(path, inputs, remote=remote)

    def _added(self, item: Item, response: Json) -> list[str | float]:
        cells: list[str | float] = []
        for id, question in self._inputs.questions.items():
            if response:
                cells += self._cells(question, response["answers"][id])
            else:
                cells += ["true" if part == "review" else "" for part in self._parts(question)]
        return [*cells, self._key(item, response)]

    def _parts(self, question: Question) -> list[str]:
        parts = ["answer", *["review"] * self._review, "confidence", *(f"p.{key}" for key in question.keys)]
        return parts + ["score"] * (question.type == "score") + ["thinking_tokens"] * self._thinking

    def _cells(self, question: Question, answer: Json) -> list[str | float]:
        p, thinking = probabilities_of(question, answer), thinking_of(answer)
        numbers = [confidence(question.type, p), *p.tolist()] + [float(p @ range(len(p)))] * (question.type == "score")
        review = ["true" if answer.get("review", True) else "false"] * self._review
        tokens = [thinking["tokens"] if thinking else 0] * self._thinking
        return [question.keys[p.argmax()], *review, *(round(each, 6) for each in numbers), *tokens]


class AnswerRows(AnswerTable):
    """CSV. CRLF ends a row, and is found nowhere else."""

    def __init__(self, path: Path, inputs: Inputs, **options: bool) -> None:
        self._dialect, self._begun = inputs.dialect, False
        super().__init__(path, inputs, **options)

    def add(self, item: Item, response: Json) -> None:
        row = _encoded([*item.echo["row"], *self._added(item, response)], self._dialect)
        self._append((b"" if self._begun else self._header(self._dialect)) + row)
        self._begun = True

    def _header(self, dialect: Dialect) -> bytes:
        lead = "\ufeff" * dialect.marked + f"sep={dialect.delimiter}{_ROW_END}" * dialect.declared
        return lead.encode(dialect.encoding) + _encoded(self._names, dialect)

    def _resume(self) -> None:
        with self._path.open("rb") as file:
            for dialect in (self._dialect, Dialect()):  # 0.1.0 always wrote the second
                file.seek(0)
                if (header := self._header(dialect)).startswith(start := file.read(len(header))):
                    break
            else:
                raise ConfigError(f"{self._path} holds something other than these answers; choose another output file")
            size, line = 0, 2 + dialect.declared
            if start == header:
                self._dialect, self._begun, size = dialect, True, len(header)
            for data in _whole_rows(file, _ROW_END.encode(dialect.encoding)):
                if (row := data.decode(dialect.encoding, "replace")).strip():
                    self._recognise(row.rpartition(dialect.delimiter)[2].strip().strip('"'), line)
                size, line = size + len(data), line + row.count("\n")
        self._truncate(size)


def _whole_rows(file: BinaryIO, end: bytes) -> Iterator[bytes]:
    torn = b""
    while block := file.read(1 << 20):
        *rows, torn = (torn + block).split(end)
        yield from (row + end for row in rows)


def _encoded(cells: Iterable[object], dialect: Dialect) -> bytes:
    def written(cell: object) -> str:
        # Text is always quoted, so that a spreadsheet which splits at another mark finds no cell inside it.
        if isinstance(cell, str):
            return '"' + _inert(cell).replace('"', '""') + '"'
        number = str(cell).replace(".", dialect.decimal)
        return f'"{number}"' if dialect.delimiter in number else number

    return (dialect.delimiter.join(map(written, cells)) + _ROW_END).encode(dialect.encoding, "replace")


def _inert(text: str) -> str:
    """A spreadsheet runs a cell that begins like a formula, unless an apostrophe comes first."""
    text = text.replace("\r", "\n")
    start = unicodedata.normalize("NFKC", text.lstrip()[:1])
    return f"'{text}" if start.startswith(("=", "+", "-", "@")) and not _NUMBER.fullmatch(text) else text
