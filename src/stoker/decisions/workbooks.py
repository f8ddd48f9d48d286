"""xlsx files, read and written a row at a time."""

import re
import sqlite3
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from datetime import date, datetime, time, timedelta
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile

from openpyxl import Workbook
from openpyxl.cell import WriteOnlyCell
from openpyxl.cell.read_only import ReadOnlyCell
from openpyxl.cell.text import Text
from openpyxl.reader.excel import ExcelReader
from openpyxl.styles.stylesheet import apply_stylesheet
from openpyxl.utils.datetime import to_excel
from openpyxl.utils.escape import unescape
from openpyxl.worksheet._reader import WorkSheetParser
from openpyxl.worksheet.worksheet import Worksheet
from openpyxl.xml.constants import SHARED_STRINGS, SHEET_MAIN_NS
from openpyxl.xml.functions import iterparse

from stoker.errors import ConfigError
from stoker.system.files import replacing, writing
from stoker.system.progress import Progress, no_progress, reading

Number = tuple[float, str]
"""A cell's value, and the format in which it is shown. A date is a count of days, and TRUE is True."""
Numbers = Mapping[int, Number]
"""By their places in a row."""

MOST_ROWS, MOST_COLUMNS, LONGEST_CELL = 1 << 20, 1 << 14, 32_767
# What XML cannot hold or would change, and text that would be taken for an escape.
_ESCAPED = re.compile(r"[\x00-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4})")


class Sheets:
    """A workbook's sheets. `load_workbook` would keep every text in memory, and something of every row."""

    def __init__(self, reader: Any, texts: "_Texts") -> None:
        reader.read_manifest()
        reader.read_workbook()
        apply_stylesheet(reader.archive, reader.wb)
        self._archive, self._book, self._texts = reader.archive, reader.wb, texts
        found = [(sheet, link.target) for sheet, link in reader.parser.find_sheets() if "chartsheet" not in link.Type]
        self._parts = {sheet.name: part for sheet, part in found if part in reader.valid_files}
        self.names = list(self._parts)
        self.visible = [sheet.name for sheet, _ in found if sheet.state == "visible" and sheet.name in self._parts]

    def rows(self, name: str, progress: Progress = no_progress) -> Iterator[tuple[int, list[str], Numbers]]:
        """Each row's number, its cells as text, and those of them that are numbers."""
        book, sheet = self._book, Worksheet(self._book)
        parser = WorkSheetParser(None, self._texts, True, book.epoch, book._date_formats, book._timedelta_formats)
        for element in _elements(self._archive, self._parts[name], "row", progress):
            line, found = parser.parse_row(element)
            parser.row_dimensions.clear()
            cells = {each["column"] - 1: ReadOnlyCell(sheet, **each) for each in found if each["value"] is not None}
            texts = [_text(cells[at].value) if at in cells else "" for at in range(max(cells, default=-1) + 1)]
            yield line, texts, {at: _number(each) for at, each in cells.items() if not isinstance(each.value, str)}


class _Texts:
    """The texts that cells name by number, in a temporary database on disk."""

    def __init__(self) -> None:
        self.database = sqlite3.connect("")
        self.database.execute("CREATE TABLE texts (number INTEGER PRIMARY KEY, text TEXT)")

    def read(self, reader: Any, progress: Progress) -> None:
        if part := reader.package.find(SHARED_STRINGS):
            texts = (
                Text.from_tree(each).content for each in _elements(reader.archive, part.PartName[1:], "si", progress)
            )
            self.database.executemany("INSERT INTO texts VALUES (?, ?)", enumerate(texts))

    def __getitem__(self, number: int) -> str:
        return str(self.database.execute("SELECT text FROM texts WHERE number = ?", [number]).fetchone()[0])


@contextmanager
def open_sheets(path: Path, progress: Progress = no_progress) -> Iterator[Sheets]:
    warnings.filterwarnings("ignore", module="openpyxl")  # of styles and extensions, which bear on no value
    try:
        reader, texts = ExcelReader(path.expanduser(), keep_links=False), _Texts()
        with reader.archive, closing(texts.database):
            sheets = Sheets(reader, texts)
            texts.read(reader, progress)
            yield sheets
    except ConfigError:
        raise
    except Exception as error:  # the reader's errors have no common class
        cause = error.strerror if isinstance(error, OSError) else None
        raise ConfigError(f"cannot read {path}: {cause or 'it is damaged, has a password, or is not xlsx'}") from None


def _elements(archive: ZipFile, part: str, name: str, progress: Progress) -> Iterator[Any]:
    """Each is dropped from the tree once it has been seen."""
    tag, parents = f"{{{SHEET_MAIN_NS}}}{name}", []
    with archive.open(part) as file, reading(file, archive.getinfo(part).file_size, progress) as counted:
        for event, element in iterparse(counted, ("start", "end")):
            if event == "start":
                parents.append(element)
            elif parents.pop().tag == tag:
                yield element
                parents[-1].remove(element)


def _text(value: object) -> str:
    match value:
        case float() if value.is_integer():
            return str(int(value))
        case bool():
            return str(value).upper()
        case datetime() if value.time() == time.min:
            return str(value.date())
        case str() if "_x" in value:  # an emoji may be escaped as two halves
            value = unescape(value).encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return re.sub(r"\r\n?", "\n", str(value))


def _number(cell: Any) -> Number:
    return to_excel(cell.value) if isinstance(cell.value, date | time | timedelta) else cell.value, cell.number_format


def write_workbook(path: Path, rows: Iterable[Iterable[str | float | Number]], mark: bytes) -> int:
    """One sheet, whose first row stays in view. It appears whole or not at all. Returns how many cells were cut short.

    `has_mark` finds the `mark` until another program saves the file.
    """
    book, cut = Workbook(write_only=True), 0
    sheet = book.create_sheet("Answers")
    sheet.freeze_panes = "A2"

    def cell(value: str | float | Number) -> object:
        nonlocal cut
        if isinstance(value, tuple):
            made = WriteOnlyCell(sheet, value[0])
            made.number_format = value[1]
            return made
        if not isinstance(value, str) or not value:
            return None if value == "" else value
        if len(units := value.encode("utf-16-le", "surrogatepass")) > 2 * LONGEST_CELL:  # as Excel counts
            value, cut = units[: 2 * LONGEST_CELL].decode("utf-16-le", "ignore"), cut + 1
        # Set directly, or openpyxl would make a formula of =1+1, and count escapes in the length.
        made = WriteOnlyCell(sheet)
        made.data_type, made._value = "s", _ESCAPED.sub(lambda found: f"_x{ord(found[0]):04X}_", value)
        if value.startswith(("=", "+", "-", "@")):
            made.quotePrefix = True  # so that it stays text when it is edited
        return made

    with writing(path), replacing(path.resolve()) as draft:
        for row in rows:
            sheet.append([cell(each) for each in row])
        book.save(draft.path)
        with ZipFile(draft.path, "a") as archive:
            archive.comment = mark
    return cut


def has_mark(path: Path, mark: bytes) -> bool:
    try:
        with ZipFile(path) as archive:
            return archive.comment == mark
    except (OSError, BadZipFile):
        return False
