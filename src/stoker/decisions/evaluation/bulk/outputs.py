"""A file's answers, as JSON lines or as CSV. Either file is also the record from which a run resumes."""

import csv
import hashlib
import io
import logging
import re
import unicodedata
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from operator import itemgetter
from os.path import normpath
from pathlib import Path

import msgspec

from stoker.checkpoint.identity import find_identity
from stoker.decisions.answers import confidence
from stoker.decisions.evaluation.bulk.inputs import SPREADSHEETS, Inputs, Item, read_inputs
from stoker.decisions.evaluation.decider import Asking
from stoker.decisions.evaluation.trial import probabilities_of, thinking_of
from stoker.errors import ConfigError
from stoker.system.files import write_bytes
from stoker.system.journal import Journal, check_distinct
from stoker.system.progress import Progress, no_progress
from stoker.system.textfile import Json

_NUMBER = re.compile(r"[-+]?[0-9]+([.,][0-9]+)*")
_ROW_END = b"\r\n"
logger = logging.getLogger("stoker")
_DECISIVE_FILES = ("*.safetensors", "*.gguf", "head.pt", "decisions.json")


class Answers(Journal):
    """`done` has the input's lines. Keys are written for the first of `answerers`, and recognised for any.

    A server's answer has a key that ends with a digest of the model that it names, which may be all that tells two
    models apart.
    """

    def __init__(self, path: Path, inputs: Inputs, answerers: Sequence[object], *, remote: bool) -> None:
        self.done: set[int] = set()
        self._inputs, tables = inputs, [inputs.keys(each) for each in answerers]
        self._keys = {line: key for key, line in tables[0].items()}
        self._lines = {key: line for table in tables for key, line in table.items()}
        self._remote, self._model = remote, ""
        super().__init__(path)

    @abstractmethod
    def add(self, item: Item, response: Json) -> None: ...

    def finish(self) -> None:
        """Once every request has its answer."""

    def _key(self, item: Item, response: Json) -> str:
        name = response.get("model")
        model = f"-{hashlib.sha256(ascii(name).encode()).hexdigest()[:8]}" if self._remote else ""
        if self._model not in ("", model):
            raise ConfigError(f"the server now answers as {name!r:.80}, and {self._path} has another model's answers")
        return self._keys[item.line] + model

    def _recognise(self, key: object, line: int) -> int:
        """Returns the input's line."""
        request, dash, model = str(key).partition("-")
        if request not in self._lines:
            raise self._foreign(line, "is no answer to this input by this model, with these settings")
        self._model = self._model or dash + model
        self.done.add(self._lines[request])
        return self._lines[request]


class AnswerLines(Answers):
    _moved = False

    def add(self, item: Item, response: Json) -> None:
        echo = (
            {"row": dict(zip(self._inputs.columns, item.echo["row"], strict=True))} if "row" in item.echo else item.echo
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


class AnswerRows(Answers):
    """The input's columns, then those of each question, then the key. CRLF ends a row, and is found nowhere else."""

    def __init__(
        self, path: Path, inputs: Inputs, answerers: Sequence[object], *, remote: bool, thinking: bool
    ) -> None:
        if inputs.questions is None:
            raise ConfigError(f"cannot write {path}: only a CSV file with --questions is answered as CSV")
        self._questions, self._thinking = inputs.questions, thinking
        added = []
        for id, question in self._questions.items():
            parts = ["answer", "confidence", *(f"p.{key}" for key in question.keys)]
            parts += ["score"] * (question.type == "score") + ["thinking_tokens"] * thinking
            added += [f"{id}.{part}" for part in parts]
        if taken := set(added) & set(inputs.columns):
            raise ConfigError(f"the input already has a column named {min(taken)}; rename it, or the question")
        self._header = _encoded([*inputs.columns, *added, "_key"])
        self._begun = False
        super().__init__(path, inputs, answerers, remote=remote)

    def add(self, item: Item, response: Json) -> None:
        cells = list(item.echo["row"])
        for id, question in self._questions.items():
            answer = response["answers"][id]
            p, thinking = probabilities_of(question, answer), thinking_of(answer)
            numbers = [confidence(question.type, p), *p] + [p @ range(len(p))] * (question.type == "score")
            cells += [question.keys[p.argmax()], *(round(float(each), 6) for each in numbers)]
            cells += [thinking["tokens"] if thinking else 0] * self._thinking
        self._append((b"" if self._begun else self._header) + _encoded([*cells, self._key(item, response)]))
        self._begun = True

    def _resume(self) -> None:
        data = self._path.read_bytes()
        if not self._header.startswith(data[: len(self._header)]):
            raise ConfigError(f"{self._path} holds something other than these answers; choose another output file")
        *rows, torn = data.split(_ROW_END)
        line = 2
        for row in rows[1:]:
            if row:
                self._recognise(row.rpartition(b",")[2].strip(b'"').decode(errors="replace"), line)
            line += row.count(b"\n") + 1
        self._truncate(len(data) - len(torn))
        self._begun = bool(rows)


def _encoded(cells: Iterable[object]) -> bytes:
    text = io.StringIO()
    # Quoted, so that a spreadsheet which splits at semicolons finds no cell inside a text.
    csv.writer(text, quoting=csv.QUOTE_NONNUMERIC).writerow(
        _inert(each) if isinstance(each, str) else each for each in cells
    )
    return text.getvalue().encode(errors="replace")


def _inert(text: str) -> str:
    """A spreadsheet runs a cell that begins like a formula, unless an apostrophe comes first."""
    text = text.replace("\r", "\n")
    start = unicodedata.normalize("NFKC", text.lstrip()[:1])
    return f"'{text}" if start.startswith(("=", "+", "-", "@")) and not _NUMBER.fullmatch(text) else text


def decide_file(
    asking: Asking,
    source: Path,
    output: Path,
    questions: Path | None = None,
    columns: Sequence[str] = (),
    progress: Progress = no_progress,
) -> None:
    """Every file is checked before a model is loaded. Answers that `output` already holds are not asked for again."""
    inputs = read_inputs(source, questions, columns)
    check_distinct(output, source, questions)
    suffix = output.suffix.lower()
    if suffix in (*SPREADSHEETS, ".json"):
        raise ConfigError(f"cannot write {output}: answers are written as .jsonl or .csv")
    as_rows = suffix == ".csv" or (questions is not None and suffix != ".jsonl")
    thinking = asking.overrides.get("thinking") in ("always", "auto")
    kind = partial(AnswerRows, thinking=thinking) if as_rows else AnswerLines
    with closing(kind(output, inputs, _answerers(asking), remote=asking.is_remote)) as answers:
        pending = [each for each in inputs.items if each.line not in answers.done]
        if answers.done:
            logger.info("Resuming: %d of %d are already done", len(answers.done), len(inputs.items))
        if pending:
            with closing(asking.open()) as decider:
                replies = asking.replies(decider, source, [(each.line, each.body) for each in pending])
                with progress("Deciding", len(pending)) as advance:
                    for item, reply in zip(pending, replies, strict=True):
                        answers.add(item, reply.response)
                        advance(1)
        answers.finish()
    logger.info("The answers to all %d are in %s", len(inputs.items), output)


def _answerers(asking: Asking) -> list[object]:
    """A model goes by its identity. One at another kind of server goes by its name, as all do in the keys of 0.1.0."""
    config, how = asking.config, [asking.name, sorted(asking.overrides.items())]
    files = config.model, *config.adapters.values(), config.decisions, config.chat_template
    by_name = [
        [normpath(config.model), config.revision, config.quant, config.dtype, config.kv_cache_dtype, config.lora],
        how,
        [_stamps(each) for each in files if each],
    ]
    if asking.is_remote:
        from stoker.decisions.evaluation.remote import RemoteDecider

        with closing(RemoteDecider(config.model, asking.name, asking.api_key)) as server:
            identity = server.identity()
        return [[identity, how], by_name] if identity else [by_name]
    return [[find_identity(config), config.dtype, config.kv_cache_dtype, how], by_name]


def _stamps(source: str) -> list[tuple[str, int, int]]:
    """The sizes and times of local weights and calibration."""
    path = Path(source).expanduser()
    files = sorted(each for pattern in _DECISIVE_FILES for each in path.glob(pattern)) if path.is_dir() else [path]
    return [(each.name, each.stat().st_size, each.stat().st_mtime_ns) for each in files if each.is_file()]
