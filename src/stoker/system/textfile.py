"""Reading the text files that people type and save, whichever editor wrote them, and writing one whole."""

import io
import logging
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

from stoker.errors import ConfigError, RequestError
from stoker.system.files import write_bytes

Json = dict[str, Any]
S = TypeVar("S")
T = TypeVar("T")

_MOST_PROBLEMS = 5
_UNICODE = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")
# Those in which Windows saves plain text and CSV. With rarer ones allowed, short files are misread.
_CODE_PAGES = (*(f"cp{number}" for number in (*range(1250, 1258), 874, 932, 949)), "gb18030", "big5")


def read_text(path: Path, *, keep_bad_bytes: bool = False) -> str:
    """Read Unicode or a Windows code page, with or without a byte-order mark, and with any line ending.

    With `keep_bad_bytes` it must be Unicode, and other bytes come back as lone surrogates, for the caller to report.
    """
    import chardet  # most commands read no text file

    try:
        data = path.expanduser().read_bytes()
        allowed = _UNICODE if keep_bad_bytes else _UNICODE + _CODE_PAGES
        found = chardet.detect(data, max_bytes=len(data) + 1, include_encodings=allowed, no_match_encoding=None)
        encoding = "utf-8" if _is_damaged_utf8(data, found["encoding"]) else found["encoding"] or "utf-8"
        text = io.TextIOWrapper(io.BytesIO(data), encoding, "surrogateescape" if keep_bad_bytes else "strict").read()
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}, line {line}: not valid {error.encoding.upper()}; save the file as UTF-8") from None
    if encoding.lower() not in _UNICODE:
        logging.getLogger("stoker").warning("%s is read as %s. If that is wrong, save it as UTF-8.", path, encoding)
    return text.replace("\n\ufeff", "\n")  # files that were joined have a mark at each seam


def _is_damaged_utf8(data: bytes, encoding: str | None) -> bool:
    """Read as a code page for the sake of a stray byte, all its other accents would be garbled."""
    if not encoding or encoding.lower() in _UNICODE:
        return False
    text = data.decode(errors="replace")
    return len(text) - len(text.encode("ascii", "ignore")) > 2 * text.count("\ufffd")


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


def json_lines(path: Path, parse: Callable[[int, Json], T]) -> list[T]:
    """Calls `parse` with each line's number and object, as `parse_lines` does. Blank lines are skipped."""
    texts = map(str.strip, read_text(path).split("\n"))
    lines = [(number, text) for number, text in enumerate(texts, 1) if text]
    if not lines:
        raise ConfigError(f"{path} is empty: it must have one JSON object on each line")
    if path.suffix.lower() in (".csv", ".tsv") and not lines[0][1].startswith("{"):
        raise ConfigError(f"{path} is a table: it must have one JSON object on each line")
    if lines[0][1] in ("[", "{") and lines[-1][1] in ("]", "}"):
        raise ConfigError(f"{path} is one JSON value spread over many lines: it must have one object on each line")
    return parse_lines(path, lines, lambda number, text: parse(number, _json_object(text)))


def parse_lines(path: Path, lines: Iterable[tuple[int, S]], parse: Callable[[int, S], T]) -> list[T]:
    """A line is bad if `parse` raises RequestError. All are tried, and then one error names the bad ones."""
    parsed, problems = [], []
    for number, line in lines:
        try:
            parsed.append(parse(number, line))
        except RequestError as error:
            problems.append(f"line {number}: {error}")
    if len(problems) > _MOST_PROBLEMS:
        problems[_MOST_PROBLEMS:] = [f"and {len(problems) - _MOST_PROBLEMS} more"]
    if problems:
        raise ConfigError(f"{path}, {'; '.join(problems)}")
    return parsed


def _json_object(text: str) -> Json:
    import msgspec

    try:
        value = msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError) as error:
        raise RequestError(f"not valid JSON ({str(error).removeprefix('JSON is malformed: ')})") from None
    if not isinstance(value, dict):
        raise RequestError("each line must be a JSON object")
    return value
