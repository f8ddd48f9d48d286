"""Rows as CSV that a spreadsheet will not run."""

import csv
import io
import re
from collections.abc import Iterable, Mapping, Sequence

# A spreadsheet may be set to split at any of these separators, whatever the quotes say. Some take full-width signs.
_FORMULA = re.compile(r"""(^|[,;\t\r\n])(?=[\s"]*[-=+@\uff0d\uff1d\uff0b\uff20])""")


def as_csv(columns: Sequence[str], rows: Iterable[Mapping[str, object]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows([columns, *([_cell(row[name]) for name in columns] for row in rows)])
    return text.getvalue()


def _cell(value: object) -> object:
    if isinstance(value, list):
        value = " ".join(value)
    return _FORMULA.sub(r"\1'", value) if isinstance(value, str) else value
