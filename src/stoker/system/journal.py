"""A journal: an output file that is only appended to, and so is also the record from which a run resumes."""

import hashlib
import json
import os
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from stoker.errors import ConfigError
from stoker.system.files import lock, writing
from stoker.system.textfile import Json


class Journal(ABC):
    """Opening locks the file, and reads what an earlier run left in it. `writer` is what to call such a run."""

    def __init__(self, path: Path, writer: str = "run") -> None:
        self._path = path
        with writing(path):
            self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
            try:
                if path.is_file():
                    if not lock(self._descriptor):
                        raise ConfigError(f"another {writer} is writing to {path}")
                    self._resume()
            except BaseException:
                self.close()
                raise

    def close(self) -> None:
        os.close(self._descriptor)

    @abstractmethod
    def _resume(self) -> None: ...

    def _append(self, data: bytes) -> None:
        with writing(self._path):
            while data:
                data = data[os.write(self._descriptor, data) :]

    def _truncate(self, size: int) -> None:
        os.ftruncate(self._descriptor, size)

    def _objects(self, line_start: bytes, what: str) -> Iterator[tuple[int, Json]]:
        """The lines of JSON, with their numbers. A last line that a kill tore is dropped from the file."""
        with self._path.open("rb") as file:
            for number, raw in enumerate(file, 1):
                data, whole = raw.strip(), raw.endswith(b"\n")
                if not data:
                    continue
                try:
                    parsed = json.loads(data)
                except (ValueError, RecursionError):
                    parsed = None
                if not isinstance(parsed, dict):
                    if whole or not line_start.startswith(data[: len(line_start)]):
                        raise self._foreign(number, f"is not {what}")
                    self._truncate(file.tell() - len(raw))
                    return
                yield number, parsed
                if not whole:
                    self._append(b"\n")
                    return

    def _foreign(self, number: int, problem: str) -> ConfigError:
        return ConfigError(f"{self._path}, line {number} {problem}; choose another output file, or remove that line")


def check_distinct(output: Path, *inputs: Path | None) -> None:
    if output.exists() and any(each and each.exists() and output.samefile(each) for each in inputs):
        raise ConfigError(f"the output {output} is the input file; choose another")


def name_of(content: bytes, copies: Counter[bytes]) -> str:
    """A digest. `copies` counts the contents named so far, so that equal lines get names of their own."""
    digest = hashlib.sha256(content).digest()
    copies[digest] += 1
    return name_of_copy(digest, copies[digest])


def name_of_copy(digest: bytes, number: int) -> str:
    return hashlib.sha256(b"%b%d" % (digest, number)).hexdigest()[:32]
