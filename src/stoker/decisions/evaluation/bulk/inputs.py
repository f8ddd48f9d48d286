"""The requests of a file of JSON lines, or of a table of texts and a file of questions."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from stoker.decisions.evaluation.bulk.table import read_table
from stoker.decisions.evaluation.decider import Json
from stoker.decisions.labelled import request_body
from stoker.decisions.questions import Question, read_questions, read_request
from stoker.errors import ConfigError, RequestError
from stoker.system.textfile import json_lines, read_text
from stoker.tools.batch.lines import name_of


@dataclass(frozen=True, slots=True)
class Item:
    """`echo` is what the output repeats of the input. `key` is how a later run recognises the answer."""

    line: int
    key: str
    body: Json
    echo: Json


@dataclass(frozen=True)
class Inputs:
    """A table also has `columns`, and `questions` that every row is asked."""

    items: list[Item]
    columns: Sequence[str] = ()
    questions: Mapping[str, Question] | None = None


def read_inputs(path: Path, questions: Path | None, columns: Sequence[str], answerer: object) -> Inputs:
    """`answerer` is JSON for whatever else decides the answers, and enters each key."""
    copies: Counter[bytes] = Counter()

    def item(line: int, body: Json, echo: Json) -> Item:
        # Keys are not sorted: the order of options bears on the answer.
        return Item(line, name_of(json.dumps([answerer, body, echo]).encode(), copies)[:16], body, echo)

    def request(line: int, record: Json) -> Item:
        read_request(body := request_body(record))
        return item(line, body, {name: record[name] for name in ("id", "_meta") if name in record})

    if questions is None:
        if columns or path.suffix.lower() in (".csv", ".tsv"):
            raise ConfigError("a table of texts needs --questions, a JSON file of what to ask about each")
        return Inputs(json_lines(path, request))
    if path.suffix.lower() == ".jsonl":
        raise ConfigError(f"--questions is for a CSV file; each line of {path} has its own questions")
    asked, parsed = _read_questions(questions)
    table = read_table(path, columns)
    items = [item(row.line, {"state": row.state, "questions": asked}, {"row": row.cells}) for row in table.rows]
    return Inputs(items, table.header, parsed)


def _read_questions(path: Path) -> tuple[Json, dict[str, Question]]:
    def distinct(pairs: list[tuple[str, object]]) -> Json:
        for name, count in Counter(name for name, _ in pairs).most_common(1):
            if count > 1:
                raise ConfigError(f"{path} has {name!r:.80} twice in one object")
        return dict(pairs)

    try:
        given = json.loads(read_text(path), object_pairs_hook=distinct)
    except (json.JSONDecodeError, RecursionError) as error:
        raise ConfigError(f"{path} is not valid JSON: {error}") from None
    match given:
        case {"questions": dict(inner)} if len(given) == 1 and not isinstance(inner.get("type"), str):
            given = inner
    try:
        return request_body({"questions": given})["questions"], read_questions(given)
    except RequestError as error:
        raise ConfigError(f"{path}: {error}") from None
