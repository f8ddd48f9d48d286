"""Reading the text files that people type and save, whichever editor wrote them, and writing one whole."""

import io
import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

from stoker.errors import ConfigError, RequestError
from stoker.system.files import write_bytes

Json = dict[str, Any]
S = TypeVar("S")
T = TypeVar("T")

_MOST_PROBLEMS = 5


def read_text(path: Path, *, keep_bad_bytes: bool = False) -> str:
    """Read UTF-8, UTF-16 or UTF-32, with any line ending. A code page is refused, since a file does not say which.

    With `keep_bad_bytes`, bytes that are not UTF-8 come back as lone surrogates, for the caller to report.
    """
    try:
        return decode_text(path.expanduser().read_bytes(), path, keep_bad_bytes=keep_bad_bytes)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None


def decode_text(data: bytes, source: object, *, keep_bad_bytes: bool = False) -> str:
    """As `read_text`, for what came through a pipe."""
    try:
        errors = "surrogateescape" if keep_bad_bytes else "strict"
        text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data), errors).read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ConfigError(
            f'{source}, line {line}: not valid {error.encoding.upper()}; save the file as UTF-8 (in Excel, "CSV UTF-8")'
        ) from None
    return text.replace("\n\ufeff", "\n")  # files that were joined have a mark at each seam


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
