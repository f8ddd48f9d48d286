"""The requests of a file of JSON lines, or of a table of texts and a file of questions."""

import csv
import io
import json
import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from stoker.decisions.labelled import request_body
from stoker.decisions.questions import Question, read_questions, read_request
from stoker.errors import ConfigError, RequestError
from stoker.system.journal import name_of
from stoker.system.textfile import Json, json_lines, parse_lines, read_text

SPREADSHEETS = (".xlsx", ".xls", ".ods", ".numbers")
_TEXT_COLUMNS = ("text", "state")
# The first stands for none: in a file of one column, commas are part of the text.
_DELIMITERS = "\x1f,;\t|"
_HEADER_WITHIN = 20


@dataclass(frozen=True)
class Row:
    """`state` is the text of the chosen column, or an object of several."""

    line: int
    cells: list[str]
    state: str | dict[str, str]


@dataclass(frozen=True)
class Table:
    header: list[str]
    rows: list[Row]


def read_table(path: Path, columns: Sequence[str] = ()) -> Table:
    """The header is the first row that names the `columns`, and its delimiter is the file's."""
    if path.suffix.lower() in SPREADSHEETS:
        raise ConfigError(f"{path} is a spreadsheet; save it as CSV")
    text = read_text(path)
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    start, delimiter, header = _find_header(path, text, columns)
    places = _places(header, columns)
    if "".join(text.split("\n", start - 1)[:-1]).strip():
        logging.getLogger("stoker").info("%s: the header is on line %d, and what is above it is skipped", path, start)
    if not columns and len(header) > 1:
        logging.getLogger("stoker").info("%s: the texts are those under %r; see --column", path, header[places[0]])

    def row(line: int, cells: list[str]) -> Row:
        if len(cells) > len(header):
            raise RequestError(f"{len(cells)} cells for {len(header)} columns; quote a text that has a {delimiter!r}")
        cells = cells + [""] * (len(header) - len(cells))
        state = {header[place]: cells[place] for place in places}
        if not any(state.values()):
            raise RequestError(f"no text under {', '.join(state)}")
        return Row(line, cells, state if len(places) > 1 else cells[places[0]])

    if not (rows := parse_lines(path, islice(_rows(path, text, delimiter, start), 1, None), row)):
        raise ConfigError(f"{path} has no rows under its header")
    return Table(header, rows)


def _find_header(path: Path, text: str, columns: Sequence[str]) -> tuple[int, str, list[str]]:
    widest: list[str] = []
    for number, line in enumerate(text.split("\n", _HEADER_WITHIN)[:_HEADER_WITHIN], 1):
        readings = {each: _cleaned(next(_reader(line, each), [])) for each in _DELIMITERS}
        widest_first = sorted(readings.items(), key=lambda each: -len(each[1]))
        for delimiter, header in widest_first:
            # Under a row that is as wide, this one is data that happens to say "text".
            if _places(header, columns) and (columns or len(widest) < max(len(header), 2)):
                return number, delimiter, header
        widest = max(widest, widest_first[0][1], key=len)
    if not widest:
        raise ConfigError(f"{path} is empty: it must have a header, and a row for each text")
    wanted = " and ".join(columns) or " or ".join(_TEXT_COLUMNS)
    raise ConfigError(f"{path} has no column named {wanted}; give --column one of: {', '.join(widest):.300}")


def _places(header: list[str], columns: Sequence[str]) -> list[int]:
    names = [each.casefold() for each in header]
    wanted = [each.strip().casefold() for each in columns] or [each for each in _TEXT_COLUMNS if each in names][:1]
    return [names.index(each) for each in wanted] if set(wanted) <= set(names) else []


def _rows(path: Path, text: str, delimiter: str, start: int) -> Iterator[tuple[int, list[str]]]:
    """Those that are not blank, from line `start`, each with the line on which it begins."""
    reader = csv.reader(
        io.StringIO(text.split("\n", start - 1)[-1]), delimiter=delimiter, skipinitialspace=True, strict=True
    )
    line = start
    try:
        for cells in reader:
            if cleaned := _cleaned(cells):
                yield line, cleaned
            line = start + reader.line_num
    except csv.Error:
        raise ConfigError(
            f'{path}, line {line}: a quoted cell is not closed at its end; inside one, write " as ""'
        ) from None


def _reader(line: str, delimiter: str) -> Iterator[list[str]]:
    return csv.reader([line], delimiter=delimiter, skipinitialspace=True)


def _cleaned(cells: list[str]) -> list[str]:
    cells = [each.strip() for each in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


@dataclass(frozen=True, slots=True)
class Item:
    """`echo` is what the output repeats of the input."""

    line: int
    body: Json
    echo: Json


@dataclass(frozen=True)
class Inputs:
    """A table also has `columns`, and `questions` that every row is asked."""

    items: list[Item]
    columns: Sequence[str] = ()
    questions: Mapping[str, Question] | None = None

    def keys(self, answerer: object) -> dict[str, int]:
        """Each key by which a later run knows an answer, with its line. `answerer` is JSON for who answers, and how."""
        copies: Counter[bytes] = Counter()
        # Nothing is sorted: the order of options bears on the answer.
        contents = ((json.dumps([answerer, each.body, each.echo]).encode(), each.line) for each in self.items)
        return {name_of(content, copies)[:16]: line for content, line in contents}


def read_inputs(path: Path, questions: Path | None, columns: Sequence[str]) -> Inputs:
    def request(line: int, record: Json) -> Item:
        read_request(body := request_body(record))
        return Item(line, body, {name: record[name] for name in ("id", "_meta") if name in record})

    if questions is None:
        if columns or path.suffix.lower() in (".csv", ".tsv"):
            raise ConfigError("a table of texts needs --questions, a JSON file of what to ask about each")
        return Inputs(json_lines(path, request))
    if path.suffix.lower() == ".jsonl":
        raise ConfigError(f"--questions is for a CSV file; each line of {path} has its own questions")
    asked, parsed = _read_questions(questions)
    table = read_table(path, columns)
    items = [Item(row.line, {"state": row.state, "questions": asked}, {"row": row.cells}) for row in table.rows]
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
