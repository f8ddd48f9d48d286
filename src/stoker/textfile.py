"""Reading the text files that people type and save, whichever editor wrote them, and writing one whole."""

import json
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

from stoker.errors import ConfigError, RequestError

S = TypeVar("S")
T = TypeVar("T")

_MOST_PROBLEMS = 5


def read_text(path: Path, *, keep_bad_bytes: bool = False) -> str:
    """Read UTF-8, UTF-16 or UTF-32, with or without a byte-order mark, and with any line ending.

    With `keep_bad_bytes`, bytes that are not UTF-8 come back as lone surrogates, for the caller to report.
    """
    try:
        data = path.expanduser().read_bytes()
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    encoding = json.detect_encoding(data)
    try:
        text = data.decode(encoding, "surrogateescape" if keep_bad_bytes else "strict")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}, line {line}: not valid {error.encoding.upper()}; save the file as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


def write_bytes(path: Path, data: bytes | memoryview) -> None:
    """The file appears whole or not at all."""
    target = path.resolve()
    draft = target.with_name(f".{os.urandom(6).hex()}.partial")
    try:
        if path.exists() and not path.is_file():  # such as /dev/stdout, which must not be replaced
            path.write_bytes(data)
            return
        with draft.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error.strerror}") from None
    finally:
        if draft.exists():
            draft.unlink()


def json_lines(path: Path, parse: Callable[[int, dict[str, Any]], T]) -> list[T]:
    """Calls `parse` with each line's number and object, as `parse_lines` does. Blank lines are skipped."""
    # Files that were joined have a byte-order mark at each seam.
    texts = (text.removeprefix("\ufeff").strip() for text in read_text(path).split("\n"))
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


def _json_object(text: str) -> dict[str, Any]:
    import msgspec

    try:
        value = msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError) as error:
        raise RequestError(f"not valid JSON ({str(error).removeprefix('JSON is malformed: ')})") from None
    if not isinstance(value, dict):
        raise RequestError("each line must be a JSON object")
    return value
