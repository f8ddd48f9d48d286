"""Labelled tables: a column of texts, and a column of labels for each question."""

import json
import logging
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from pathlib import Path

from stoker.decisions.labelled import Example, read_example, read_labelled, request_body
from stoker.decisions.questions import MOST_OPTIONS, Question, read_question, read_questions
from stoker.decisions.tables import Row, Table, composed, find_columns, folded, is_table, read_table
from stoker.errors import ConfigError, RequestError
from stoker.system.progress import Progress, no_progress
from stoker.system.textfile import Json, parse_lines, read_text

logger = logging.getLogger("stoker")

_LABEL_COLUMNS = ("label", "labels", "category", "class", "intent")
_WHOLE = re.compile(r"[0-9]+[.,]0|[1-9](\.[0-9]+)?e\+[0-9]{2}")  # as dataframes and spreadsheets write whole numbers
_MISSING = ("NaN", "#N/A", "#DIV/0!", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#VALUE!")  # where a formula failed


@dataclass(frozen=True)
class Columns:
    """Which of a table's columns hold the texts and the labels, and the file of what is asked about each row."""

    texts: Sequence[str] = ()
    labels: Sequence[str] = ()
    questions: Path | None = None

    def apply_to(self, path: Path) -> bool:
        """Whether `path` is a table."""
        named = bool(self.texts or self.labels or self.questions)
        return is_table(path) or (named and path.suffix.lower() not in (".jsonl", ".json", ".ndjson"))

    def require_table(self, *paths: Path) -> None:
        if (self.texts or self.labels or self.questions) and not any(map(self.apply_to, paths)):
            flag = "--questions" if self.questions else "--column" if self.texts else "--label-column"
            raise ConfigError(f"{flag} is for a CSV or xlsx file; each line of {paths[0]} has its own questions")


def read_examples(
    path: Path, columns: Columns, known: Callable[[], Json] = dict, progress: Progress = no_progress
) -> list[Example]:
    """Of a table or of JSON lines. Without a file of questions, `known` gives those that the labels may answer."""
    if not columns.apply_to(path):
        return read_labelled(path, progress)
    table = read_table(path, columns.texts, progress)
    rows = [row for row in table.rows if row.cells != table.header]  # joined files repeat it
    offered = read_question_file(columns.questions) if columns.questions else known()
    places = _label_columns(path, table, columns, offered)
    for row, place in product(rows, places.values()):
        row.cells[place] = "" if row.cells[place] in _MISSING else row.cells[place]
    whole = [row for row in rows if row.state is not None and any(row.cells[each] for each in places.values())]
    if not whole:
        raise ConfigError(f"{path} has no row with both a text and a label")
    if len(whole) < len(rows):
        first = min({row.line for row in rows} - {row.line for row in whole})
        message = "%s: %d of %d rows have no text or no label, and are skipped (the first is on line %d)"
        logger.warning(message, path, len(rows) - len(whole), len(rows), first)
    values = {id: Counter(filter(None, (row.cells[place] for row in whole))) for id, place in places.items()}
    asked = {id: offered.get(id) or _choice_among(path, id, each) for id, each in values.items() if each}
    labels = {id: _labels(path, read_question(each), values[id]) for id, each in asked.items()}

    @cache  # rows share their questions, which may have hundreds of options
    def labelled(*cells: str) -> Example:
        questions = {id: asked[id] | {"label": labels[id][cell]} for id, cell in zip(asked, cells, strict=True) if cell}
        return read_example(0, {"state": "", "questions": questions})

    def example(line: int, row: Row) -> Example:
        like, state = labelled(*(row.cells[places[id]] for id in asked)), composed(row.state or "")
        return Example(line, replace(like.request, state=state), like.golds, {**like.record, "state": state})

    return parse_lines(path, ((row.line, row) for row in whole), example)


def read_question_file(path: Path) -> Json:
    """A request's `questions`, checked."""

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
        questions: Json = request_body({"questions": given})["questions"]
        read_questions(given)
    except RequestError as error:
        raise ConfigError(f"{path}: {error}") from None
    return questions


def _label_columns(path: Path, table: Table, columns: Columns, offered: Json) -> dict[str, int]:
    """Each question's id, with the place of its labels. A lone column answers a lone question, whatever its name."""
    ids = {folded(id): id for id in offered}
    others = [name for place, name in enumerate(table.header) if name and place not in table.texts]
    names = columns.labels or [name for name in others if folded(name) in ids]
    if not names:
        usual = [name for name in others if folded(name) in _LABEL_COLUMNS]
        if len(names := usual or others) != 1:
            choices = f"give --label-column one of: {', '.join(others):.300}" if others else "it has only texts"
            raise ConfigError(f"{path} has no column that is plainly the labels; {choices}")
        logger.info("%s: the labels are those under %r; see --label-column", path, names[0])
    places = find_columns(path, table.header, names, "--label-column")
    if both := set(places) & set(table.texts):
        raise ConfigError(f"{table.header[min(both)]!r} cannot be both the text and the label")
    if len(places) == len(offered) == 1:
        return dict.fromkeys(offered, places[0])
    found = {ids.get(folded(table.header[place]), table.header[place]): place for place in places}
    if columns.questions and (unknown := found.keys() - offered.keys()):
        raise ConfigError(f"{columns.questions} has no question named {min(unknown)!r}; it has {', '.join(offered)}")
    return found


def _label(text: str) -> str:
    """What two spellings of one label have in common."""
    plain = folded(text).removesuffix(".") or "."
    return f"{float(plain.replace(',', '.')):.15g}" if _WHOLE.fullmatch(plain) else plain


def _spellings(values: Counter[str]) -> dict[str, list[str]]:
    """The commonest first."""
    groups = defaultdict(list)
    for value in sorted(values, key=lambda each: (-values[each], each.isupper(), each)):
        groups[_label(value)].append(value)
    return groups


def _choice_among(path: Path, column: str, values: Counter[str]) -> Json:
    names = [" ".join(unicodedata.normalize("NFC", each[0]).split()) for _, each in sorted(_spellings(values).items())]
    if len(names) > MOST_OPTIONS:
        raise ConfigError(f"{path} has {len(names)} different labels under {column!r}, and the most is {MOST_OPTIONS}")
    return {"type": "choice", "instructions": column, "criteria": dict.fromkeys(names)}


def _labels(path: Path, question: Question, values: Counter[str]) -> Mapping[str, object]:
    """Each cell as a labelled line would give it. One that is no option stays as it is, to be refused by its line."""
    if mixed := [" = ".join(map(repr, each)) for each in _spellings(values).values() if len(each) > 1]:
        logger.info(
            "%s: labels that differ only in case, spaces or the like are one label: %.500s", path, "; ".join(mixed)
        )
    plain = {each: each if each in question.keys else _label(each) for each in values}
    if question.type == "score":
        levels = _by_spelling([(str(text), level) for level, text in enumerate(question.descriptions)])
        if all(_label(each) in levels for each in values) and set(plain.values()) - set(question.keys):
            return {each: levels[_label(each)] for each in values}
    if question.type != "choice":
        return plain
    options = _by_spelling([(key, key) for key in question.keys])
    return {each: options.get(_label(each), each) for each in values}


def _by_spelling(pairs: Sequence[tuple[str, object]]) -> dict[str, object]:
    """Without names that only case or spaces tell apart."""
    counts = Counter(_label(name) for name, _ in pairs)
    return {_label(name): value for name, value in pairs if counts[_label(name)] == 1}
