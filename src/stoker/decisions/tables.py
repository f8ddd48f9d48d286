"""Tables of texts, in CSV or xlsx, read a row at a time."""

import csv
import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stoker.errors import ConfigError, RequestError
from stoker.system.progress import Progress, no_progress
from stoker.system.textfile import TextFile, each_parsed

if TYPE_CHECKING:
    from stoker.decisions.workbooks import Numbers

logger = logging.getLogger("stoker")

Cells = tuple[int, list[str], "Numbers | None"]
"""The line on which a row begins, its cells and, in a workbook, those of them that are numbers."""

SPREADSHEETS = (".xlsx", ".xls", ".ods", ".numbers")
_WORKBOOK = re.compile(r"(?is)(?P<file>.*\.xls[xm])(:(?P<sheet>[^/]+))?")
_TEXT_COLUMNS = ("text", "state")
# The first stands for none: in a file of one column, commas are part of the text.
_DELIMITERS = "\x1f,;\t|"
_HEADER_WITHIN, _SAMPLE = 20, 1000
# 1,234 and 1.234 could be either kind of number, so they are no evidence.
_DECIMAL = re.compile(r"[-+]?(?![1-9][0-9]{0,2}[.,][0-9]{3}$)[0-9]+([.,])[0-9]+")
_PLAIN_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)((?P<mark>[.,])(?P<places>[0-9]+))?")
_MOST_DIGITS = 15  # that Excel keeps


@dataclass(frozen=True)
class Dialect:
    """How a CSV file is written. `declared`: its first line is Excel's `sep=`."""

    delimiter: str = ","
    decimal: str = "."
    encoding: str = "utf-8"
    marked: bool = False
    declared: bool = False


@dataclass(frozen=True, slots=True)
class Row:
    """`state` is the text of the chosen column, or an object of several, or None if they are all blank."""

    line: int
    cells: list[str]
    state: str | dict[str, str] | None
    stored_numbers: "Numbers | None"


@dataclass(frozen=True)
class Table:
    """`texts` are the places of the columns that make the state. `rows` can be gone through once."""

    header: list[str]
    texts: list[int]
    dialect: Dialect
    rows: Iterator[Row]

    def numbers(self, row: Row) -> "Numbers":
        """In CSV, the cells beside the texts that a spreadsheet can show digit for digit, so not 007."""
        if row.stored_numbers is not None:
            return row.stored_numbers
        found = {at: _PLAIN_NUMBER.fullmatch(cell) for at, cell in enumerate(row.cells) if at not in self.texts}
        return {
            at: (float(each[0].replace(",", ".")), "0." + "0" * len(each["places"]) if each["mark"] else "0")
            for at, each in found.items()
            if each and each["mark"] in (None, self.dialect.decimal) and sum(map(str.isdigit, each[0])) <= _MOST_DIGITS
        }


def is_table(path: Path) -> bool:
    """Or else it has JSON lines."""
    if _WORKBOOK.fullmatch(str(path)) or path.suffix.lower() in SPREADSHEETS:
        return True
    if path.suffix.lower() not in (".csv", ".tsv", ".txt"):
        return False
    return not next(filter(None, map(str.strip, TextFile(path))), "").startswith("{")


def folded(name: str) -> str:
    """What two spellings of a column's name or of a label have in common."""
    return "".join(unicodedata.normalize("NFKC", name).casefold().replace("\u200b", "").split())


def composed(state: str | dict[str, str]) -> str | dict[str, str]:
    """With each accent joined to its letter, as models have mostly seen it. macOS may store them apart."""
    if isinstance(state, str):
        return unicodedata.normalize("NFC", state)
    return {name: unicodedata.normalize("NFC", text) for name, text in state.items()}


def read_table(path: Path, columns: Sequence[str] = (), progress: Progress = no_progress) -> Table:
    """The header is the first row that names the `columns`."""
    if named := _WORKBOOK.fullmatch(str(path)):
        dialect, cells = Dialect(marked=True), _sheet_cells(Path(named["file"]), named["sheet"], columns, progress)
    elif path.suffix.lower() in SPREADSHEETS:
        raise ConfigError(f"{path} is a kind of spreadsheet that cannot be read; save it as .xlsx or CSV")
    else:
        dialect, cells = _csv_cells(path, columns, progress)
    start, header, _ = next(cells)
    places = _places(header, columns)
    _require_distinct(path, header, places)
    if start > 1 + dialect.declared:
        logger.info("%s: the header is on line %d, and what is above it is skipped", path, start)
    if not columns and len(header) > 1:
        logger.info("%s: the texts are those under %r; see --column", path, header[places[0]])

    def row(line: int, given: Cells) -> Row:
        _, cells, numbers = given
        if len(cells) > len(header):
            advice = "name every column" if named else f"quote a text that has a {dialect.delimiter!r}"
            raise RequestError(f"{len(cells)} cells for {len(header)} columns; {advice}")
        cells = cells + [""] * (len(header) - len(cells))
        texts = {header[place]: cells[place] for place in places}
        state = None if not any(texts.values()) else texts if len(places) > 1 else cells[places[0]]
        return Row(line, cells, state, numbers)

    if not (second := next(cells, None)):
        raise ConfigError(f"{path} has no rows under its header")
    return Table(header, places, dialect, each_parsed(path, ((each[0], each) for each in chain([second], cells)), row))


def find_columns(path: Path, header: list[str], names: Sequence[str], flag: str) -> list[int]:
    if not (places := _places(header, names)):
        raise _no_column(path, " and ".join(names), flag, header)
    _require_distinct(path, header, places)
    return places


def _places(header: list[str], columns: Sequence[str]) -> list[int]:
    names = [folded(each) for each in header]
    wanted = [folded(each) for each in columns] or [each for each in _TEXT_COLUMNS if each in names][:1]
    return [names.index(each) for each in wanted] if set(wanted) <= set(names) else []


def _require_distinct(path: Path, header: list[str], places: list[int]) -> None:
    counts = Counter(map(folded, header))
    for name in (header[place] for place in places if counts[folded(header[place])] > 1):
        raise ConfigError(f"{path} has two columns named {name!r:.80}; rename one")


def _no_column(path: Path, wanted: str, flag: str, header: list[str]) -> ConfigError:
    return ConfigError(f"{path} has no column named {wanted}; give {flag} one of: {', '.join(header):.300}")


def _find_header(path: Path, readings: Iterable[list[list[str]]], columns: Sequence[str]) -> tuple[int, int]:
    """Each of the first lines has several `readings`. Gives the index of the header's line, and of its reading."""
    widest: list[str] = []
    for index, ways in enumerate(readings):
        for way, header in sorted(enumerate(ways), key=lambda each: -len(each[1])):
            # Under a row that is as wide, this one is data that happens to say "text".
            if _places(header, columns) and (columns or sum(map(bool, widest)) < max(len(header), 2)):
                return index, way
        widest = max(widest, *ways, key=len)
    if not widest:
        raise ConfigError(f"{path} is empty: it must have a header, and a row for each text")
    raise _no_column(path, " and ".join(columns) or " or ".join(_TEXT_COLUMNS), "--column", widest)


def _csv_cells(path: Path, columns: Sequence[str], progress: Progress) -> tuple[Dialect, Iterator[Cells]]:
    csv.field_size_limit(2**31 - 1)
    lines = iter(file := TextFile(path, progress=progress))
    top = list(islice(lines, _HEADER_WITHIN))
    readings = ([_cleaned(next(_reader([line.rstrip("\n")], each), [])) for each in _DELIMITERS] for line in top)
    index, way = _find_header(path, readings, columns)
    delimiter = _DELIMITERS[way]

    def rows() -> Iterator[Cells]:
        reader, line = _reader(chain(top[index:], lines), delimiter, strict=True), index + 1
        try:
            for cells in reader:
                if cleaned := _cleaned(cells):
                    yield line, cleaned, None
                line = index + 1 + reader.line_num
        except csv.Error:
            raise ConfigError(
                f'{path}, line {line}: a quoted cell is not closed at its end; inside one, write " as ""'
            ) from None

    sample = list(islice(rest := rows(), _SAMPLE))
    marks = Counter(found[1] for _, cells, _ in sample for cell in cells if (found := _DECIMAL.fullmatch(cell)))
    # Spreadsheets separate cells with semicolons where the comma is the decimal mark.
    decimal = max(",." if delimiter == ";" else ".,", key=marks.__getitem__)
    declared = top[0].strip().strip('"').lower().startswith("sep=")
    return Dialect(delimiter if way else ",", decimal, file.encoding, file.marked, declared), chain(sample, rest)


def _reader(lines: Iterable[str], delimiter: str, *, strict: bool = False) -> Any:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)


def _sheet_cells(path: Path, name: str | None, columns: Sequence[str], progress: Progress) -> Iterator[Cells]:
    """From the header on, in the sheet of that `name`, or else the only visible one that has the `columns`."""
    from stoker.decisions.workbooks import open_sheets

    def rows(title: str, progress: Progress = no_progress) -> Iterator[Cells]:
        found = sheets.rows(title, progress)
        return ((line, cleaned, numbers) for line, cells, numbers in found if (cleaned := _cleaned(cells)))

    with open_sheets(path, progress) as sheets:
        if not (titles := [each for each in sheets.names if (each == name if name else each in sheets.visible)]):
            raise ConfigError(f"{path} has no sheet named {name!r:.80}; it has {', '.join(sheets.names):.300}")
        tops = {title: [cells for _, cells, _ in islice(rows(title), _HEADER_WITHIN)] for title in titles}
        title, start = _find_sheet(path, tops, columns)
        yield from islice(rows(title, progress), start, None)


def _find_sheet(path: Path, tops: dict[str, list[list[str]]], columns: Sequence[str]) -> tuple[str, int]:
    """From the first rows of each. Gives its title, and the index of its header."""
    found, refusals = {}, []
    for title, top in tops.items():
        try:
            found[title] = _find_header(path, ([cells] for cells in top), columns)[0]
        except ConfigError as error:
            refusals.append((len(top), error))
    if len(found) > 1:
        raise ConfigError(
            f"{path} has texts in the sheets {', '.join(found):.300}; name one, as in {path}:{min(found)}"
        )
    if not found:
        raise max(refusals, key=lambda each: each[0])[1]
    return found.popitem()


def _cleaned(given: Iterable[str]) -> list[str]:
    cells = [each.strip() for each in given]
    while cells and not cells[-1]:
        cells.pop()
    return cells
