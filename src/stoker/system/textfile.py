"""Reading the text files that people type and save, whichever editor wrote them, and writing one whole."""

import io
import json
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

from stoker.errors import ConfigError, RequestError
from stoker.system.files import write_bytes
from stoker.system.progress import Progress, no_progress, reading

Json = dict[str, Any]
S = TypeVar("S")
T = TypeVar("T")

_MOST_PROBLEMS = 5
_BAD_BYTE = re.compile("[\udc80-\udcff]")


class TextFile:
    """UTF-8, UTF-16 or UTF-32, with any line ending. A code page is refused, since a file does not say which.

    It is read a line at a time. From the first line on, `encoding` has its byte order, and `marked` says if it has a
    byte-order mark. With `keep_bad_bytes`, bytes that are not UTF-8 come as lone surrogates, for the caller to report.
    """

    def __init__(self, path: Path, *, keep_bad_bytes: bool = False, progress: Progress = no_progress) -> None:
        self.path, self._keep_bad_bytes, self._progress = path, keep_bad_bytes, progress
        self.encoding, self.marked = "utf-8", False

    def __iter__(self) -> Iterator[str]:
        try:
            path = self.path.expanduser()
            with path.open("rb") as file, reading(file, path.stat().st_size, self._progress) as counted:
                yield from self.lines(counted)
        except OSError as error:
            raise ConfigError(f"cannot read {self.path}: {error.strerror}") from None

    def lines(self, file: io.BufferedReader) -> Iterator[str]:
        found = json.detect_encoding(start := file.peek(4)[:4])
        order = "-le" if start.startswith(b"\xff") else "-be"
        self.encoding = found + order if found in ("utf-16", "utf-32") else found.removesuffix("-sig")
        self.marked = self.encoding != found
        try:
            for number, line in enumerate(io.TextIOWrapper(file, self.encoding, "surrogateescape"), 1):
                if not (line.isascii() or self._keep_bad_bytes) and _BAD_BYTE.search(line):
                    raise self._invalid(f", line {number}")
                yield line.removeprefix("\ufeff")  # files that were joined have a mark at each seam
        except UnicodeDecodeError:
            raise self._invalid("") from None

    def _invalid(self, place: str) -> ConfigError:
        return ConfigError(
            f'{self.path}{place}: not valid {self.encoding.upper()}; save the file as UTF-8 (in Excel, "CSV UTF-8")'
        )


def read_text(path: Path, *, keep_bad_bytes: bool = False) -> str:
    return "".join(TextFile(path, keep_bad_bytes=keep_bad_bytes))


def decode_text(data: bytes, source: str) -> str:
    """As `read_text`, for what came through a pipe."""
    return "".join(TextFile(Path(source)).lines(io.BufferedReader(io.BytesIO(data))))


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


def json_lines(path: Path, parse: Callable[[int, Json], T], progress: Progress = no_progress) -> list[T]:
    return list(each_json_line(path, parse, progress))


def each_json_line(path: Path, parse: Callable[[int, Json], T], progress: Progress = no_progress) -> Iterator[T]:
    """Calls `parse` with each line's number and object, as `each_parsed` does. Blank lines are skipped."""
    texts = map(str.strip, TextFile(path, progress=progress))
    lines = ((number, text) for number, text in enumerate(texts, 1) if text)
    if not (first := next(lines, None)):
        raise ConfigError(f"{path} is empty: it must have one JSON object on each line")
    if path.suffix.lower() in (".csv", ".tsv") and not first[1].startswith("{"):
        raise ConfigError(f"{path} is a table: it must have one JSON object on each line")
    if first[1] in ("[", "{"):
        raise ConfigError(f"{path} is one JSON value spread over many lines: it must have one object on each line")
    return each_parsed(path, chain([first], lines), lambda number, text: parse(number, _json_object(text)))


def parse_lines(path: Path, lines: Iterable[tuple[int, S]], parse: Callable[[int, S], T]) -> list[T]:
    return list(each_parsed(path, lines, parse))


def each_parsed(path: Path, lines: Iterable[tuple[int, S]], parse: Callable[[int, S], T]) -> Iterator[T]:
    """A line is bad if `parse` raises RequestError. All are tried, and then one error names the bad ones."""
    problems = []
    for number, line in lines:
        try:
            yield parse(number, line)
        except RequestError as error:
            problems.append(f"line {number}: {error}")
    if len(problems) > _MOST_PROBLEMS:
        problems[_MOST_PROBLEMS:] = [f"and {len(problems) - _MOST_PROBLEMS} more"]
    if problems:
        raise ConfigError(f"{path}, {'; '.join(problems)}")


def _json_object(text: str) -> Json:
    import msgspec

    try:
        value = msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError) as error:
        raise RequestError(f"not valid JSON ({str(error).removeprefix('JSON is malformed: ')})") from None
    if not isinstance(value, dict):
        raise RequestError("each line must be a JSON object")
    return value
